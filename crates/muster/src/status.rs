//! `muster status`: shows whatever an id belongs to.

use std::process::ExitCode;

use clap::Args;
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::SearchRequest;

use crate::connection::Connection;
use crate::listing::Format;
use crate::monitor::Subject;
use crate::output::units::Detail;
use crate::output::{Table, row};
use crate::{alloc, deployment, eval, job, node};

const CONTEXTS: [&str; 5] = ["jobs", "allocs", "nodes", "evals", "deployment"];

#[derive(Args)]
pub(crate) struct Status {
    /// An id, or a prefix of one; without it, the jobs are listed
    id: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    pub connection: Connection,
}

impl Status {
    pub(crate) async fn run(&self, client: &Client) -> Result<ExitCode> {
        let (format, detail) = (self.format.clone(), self.detail);
        let Some(prefix) = &self.id else {
            job::Status::of(None, format, detail).run(client).await?;
            return Ok(ExitCode::SUCCESS);
        };
        let (context, id) = find(client, prefix).await?;
        match context {
            "jobs" => {
                job::Status::of(Some(id), format, detail)
                    .run(client)
                    .await?
            }
            "allocs" => alloc::Status::of(id, format, detail).run(client).await?,
            "nodes" => node::Status::of(id, format, detail).run(client).await?,
            _ => {
                let subject = Subject {
                    id,
                    monitor: false,
                    format,
                    detail,
                };
                if context == "evals" {
                    return eval::status(subject, client).await;
                }
                return deployment::status(subject, client).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub(crate) async fn find(client: &Client, prefix: &str) -> Result<(&'static str, String)> {
    let request = SearchRequest {
        prefix: prefix.into(),
        context: "all".into(),
        ..SearchRequest::default()
    };
    let mut matches = client.search(&request).await?.matches;
    let mut found = Vec::new();
    for context in CONTEXTS {
        let ids = matches.remove(context).flatten().unwrap_or_default();
        found.extend(
            ids.into_iter()
                .filter(|id| id.starts_with(prefix))
                .map(|id| (context, id)),
        );
    }
    match found.iter().position(|(_, id)| id == prefix) {
        Some(exact) => Ok(found.remove(exact)),
        None if found.len() == 1 => Ok(found.remove(0)),
        None if found.is_empty() => bail!(
            "No job, allocation, node, evaluation or deployment with prefix or ID {prefix:?} found"
        ),
        None => {
            let table = Table::new(
                "Kind|ID",
                found.iter().map(|(context, id)| row![context, id]),
            );
            bail!("Prefix {prefix:?} matched more than one thing\n\n{table}")
        }
    }
}

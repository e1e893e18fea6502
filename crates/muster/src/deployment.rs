//! `muster deployment`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::DeploymentRequest;

use crate::listing::Listing;
use crate::monitor::{self, Monitor, Subject};
use crate::output::say;
use crate::output::units::Detail;
use crate::{details, lookup, tables};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List deployments, newest first
    List {
        #[command(flatten)]
        listing: Listing,
        #[command(flatten)]
        detail: Detail,
    },
    /// Show how far a deployment has come
    Status(Subject),
    /// Accept the canaries, so that the rest is updated
    Promote {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        promotion: Promotion,
    },
    /// Place nothing more until resumed
    Pause(Target),
    /// Go on with a paused deployment
    Resume(Target),
    /// Give a deployment up; with auto_revert the job goes back to its stable version
    Fail(Target),
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        let pausing = |pause| DeploymentRequest {
            pause,
            ..DeploymentRequest::default()
        };
        match self {
            Self::List { listing, detail } => {
                let print = |found: Vec<_>| {
                    tables::deployments(&found, detail).print_or("No deployments found")
                };
                listing
                    .show(client.deployments().with("reverse", true), print)
                    .await?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Status(subject) => status(subject, client).await,
            Self::Promote { target, promotion } => target.promote(client, promotion).await,
            Self::Pause(mut target) => {
                target.monitor.detach = true;
                target
                    .change(client, "pause", pausing(true), "paused")
                    .await
            }
            Self::Resume(target) => {
                target
                    .change(client, "pause", pausing(false), "resumed")
                    .await
            }
            Self::Fail(mut target) => {
                // Following the deployment would only report the failure that was asked for.
                target.monitor.detach = true;
                target
                    .change(client, "fail", DeploymentRequest::default(), "failed")
                    .await
            }
        }
    }
}

pub(crate) async fn status(subject: Subject, client: &Client) -> Result<ExitCode> {
    let (client, found) = lookup::deployment(client, &subject.id).await?;
    if subject.monitor {
        return monitor::follow_deployment(&client, &found.id, subject.detail).await;
    }
    let as_text = |deployment| details::print_deployment(&deployment, subject.detail);
    subject
        .format
        .show(client.deployment(&found.id), as_text)
        .await?;
    Ok(ExitCode::SUCCESS)
}

#[derive(Args)]
pub(crate) struct Promotion {
    /// Promote only this group; may be repeated
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Target {
    /// The deployment's id, or a prefix of it
    pub id: String,
    #[command(flatten)]
    pub monitor: Monitor,
}

impl Target {
    pub(crate) async fn promote(self, client: &Client, promotion: Promotion) -> Result<ExitCode> {
        let request = DeploymentRequest {
            all: promotion.groups.is_empty(),
            groups: promotion.groups,
            ..DeploymentRequest::default()
        };
        self.change(client, "promote", request, "promoted").await
    }

    async fn change(
        self,
        client: &Client,
        action: &str,
        mut request: DeploymentRequest,
        done: &str,
    ) -> Result<ExitCode> {
        let (client, found) = lookup::deployment(client, &self.id).await?;
        request.deployment_id = found.id.clone();
        let response = client
            .change_deployment(action, &found.id, &request)
            .await?;
        say!("Deployment {:?} {done}", found.id);
        if let Some(version) = response.reverted_job_version {
            say!("Auto-reverted to job version {version}");
        }
        self.monitor.follow(&client, &response.eval_id).await
    }
}

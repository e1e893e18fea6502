//! `muster eval`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::Evaluation;
use serde_json::{Value, json};

use crate::listing::Listing;
use crate::monitor::{self, Subject};
use crate::output::units::{Detail, counted, date};
use crate::output::{Pairs, heading, say};
use crate::{failures, input, lookup, tables};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List evaluations, newest first
    List(List),
    /// Show what an evaluation placed, and why it could not place the rest
    Status(Subject),
    /// Delete evaluations, while the scheduler is paused
    Delete(Delete),
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::List(list) => list.run(client).await?,
            Self::Delete(delete) => delete.run(client).await?,
            Self::Status(subject) => return status(subject, client).await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub(crate) struct List {
    /// Only this job's
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only those that are pending, blocked, complete or canceled
    #[arg(long)]
    status: Option<String>,
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    detail: Detail,
}

impl List {
    async fn run(self, client: &Client) -> Result<()> {
        let call = client.evaluations().with("reverse", true);
        let call = call
            .optional("job", self.job)
            .optional("status", self.status);
        let print =
            |evals: Vec<_>| tables::evaluations(&evals, self.detail).print_or("No evals found");
        self.listing.show(call, print).await
    }
}

#[derive(Args)]
#[command(
    after_help = "First run:\n  muster operator scheduler set-config -pause-eval-broker=true"
)]
pub(crate) struct Delete {
    /// The evaluation's id, or a prefix of it
    #[arg(required_unless_present = "filter")]
    id: Option<String>,
    /// Delete all that match, as in 'Status == "pending"'
    #[arg(long, value_name = "EXPRESSION", conflicts_with = "id")]
    filter: Option<String>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

impl Delete {
    async fn run(self, client: &Client) -> Result<()> {
        let evaluations = |answer: Value| {
            let count = answer["Count"]
                .as_u64()
                .and_then(|count| count.try_into().ok());
            counted(count.unwrap_or(0), "evaluation")
        };
        let (request, question) = if let Some(prefix) = &self.id {
            let id = lookup::evaluation(client, prefix).await?.1.id;
            let question = (id != *prefix).then(|| format!("Delete evaluation {id}?"));
            (json!({"EvalIDs": [id]}), question)
        } else {
            let count = client
                .count_evaluations()
                .optional("filter", self.filter.as_ref());
            let question = format!("Delete {}?", evaluations(count.await?));
            (json!({"Filter": self.filter}), Some(question))
        };
        if let Some(question) = question.filter(|_| !self.yes) {
            input::confirm(&question)?;
        }
        let deleted = client.delete_evaluations(&request).await?;
        say!("Successfully deleted {}", evaluations(deleted));
        Ok(())
    }
}

pub(crate) async fn status(subject: Subject, client: &Client) -> Result<ExitCode> {
    let (client, found) = lookup::evaluation(client, &subject.id).await?;
    let call = client.evaluation(&found.id).with("related", true);
    if subject.monitor {
        return monitor::follow_evaluation(&client, &found.id, subject.detail).await;
    } else if subject.format.is_data() {
        subject.format.print(&call.raw().await?)?;
    } else {
        print(&call.await?, subject.detail);
        let placed = client.evaluation_allocations(&found.id).await?;
        if !placed.is_empty() {
            heading("Placed Allocations");
            tables::allocations(&placed, subject.detail).print();
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print(eval: &Evaluation, detail: Detail) {
    let description = Some(&eval.status_description).filter(|text| !text.is_empty());
    Pairs::default()
        .with("ID", detail.id(&eval.id))
        .with("Create Time", detail.time(eval.create_time))
        .with("Modify Time", detail.time(eval.modify_time))
        .with("Status", &eval.status)
        .with("Status Description", description.unwrap_or(&eval.status))
        .with("Type", &eval.kind)
        .with("TriggeredBy", &eval.triggered_by)
        .with("Job ID", &eval.job_id)
        .with("Namespace", &eval.namespace)
        .optional("Node ID", Some(detail.id(&eval.node_id)))
        .with("Priority", eval.priority)
        .with("Placement Failures", tables::had_failures(eval))
        .optional("Wait Until", eval.wait_until.0.map(date))
        .with("Previous Eval", detail.id(&eval.previous_eval))
        .with("Next Eval", detail.id(&eval.next_eval))
        .with("Blocked Eval", detail.id(&eval.blocked_eval))
        .print();
    if !eval.related_evals.is_empty() {
        heading("Related Evaluations");
        let related = tables::evaluations(&eval.related_evals, detail);
        related
            .only_if(false, "Job ID|Namespace|Placement Failures")
            .print();
    }
    if !eval.failed_groups.is_empty() {
        heading("Failed Placements");
        failures::print(&eval.failed_groups, "");
    }
}

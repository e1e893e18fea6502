//! `muster deployment`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{Deployment, DeploymentRequest, GroupRollout};

use crate::listing::Listing;
use crate::lookup;
use crate::monitor::{self, Monitor, Subject};
use crate::output::units::{Detail, date};
use crate::output::{Pairs, Table, heading, row, say};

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
                let print = |found: Vec<_>| table(&found, detail).print_or("No deployments found");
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
    let as_text = |deployment| print(&deployment, subject.detail);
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

pub(crate) fn table(deployments: &[Deployment], detail: Detail) -> Table {
    let rows = deployments.iter().map(|found| {
        row![
            detail.id(&found.id),
            found.job_id,
            found.job_version,
            found.status,
            found.status_description
        ]
    });
    Table::new("ID|Job ID|Job Version|Status|Description", rows)
}

pub(crate) fn print(deployment: &Deployment, detail: Detail) {
    Pairs::default()
        .with("ID", detail.id(&deployment.id))
        .with("Job ID", &deployment.job_id)
        .with("Job Version", deployment.job_version)
        .with("Status", &deployment.status)
        .with("Description", &deployment.status_description)
        .print();
    let rows = deployment.task_groups.iter().map(|(name, group)| {
        row![
            name,
            group.auto_revert,
            if group.desired_canaries > 0 {
                group.promoted.to_string()
            } else {
                "N/A".into()
            },
            group.desired_total,
            group.desired_canaries,
            group.placed_allocs,
            group.healthy_allocs,
            group.unhealthy_allocs,
            date(group.require_progress_by),
        ]
    });
    let any = |test: fn(&GroupRollout) -> bool| deployment.task_groups.values().any(test);
    heading("Deployed");
    Table::new("Task Group|Auto Revert|Promoted|Desired|Canaries|Placed|Healthy|Unhealthy|Progress Deadline", rows)
        .only_if(any(|group| group.auto_revert), "Auto Revert")
        .only_if(any(|group| group.desired_canaries > 0), "Promoted|Canaries")
        .only_if(any(|group| group.progress_deadline.0 != 0), "Progress Deadline")
        .print();
}

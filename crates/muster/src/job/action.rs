//! `muster job action`.

use std::process::ExitCode;

use clap::Args;
use miette::{Result, bail, miette};
use muster_api::client::Client;
use muster_model::allocation::ClientStatus;
use muster_model::job::Task;

use crate::lookup;
use crate::session::Streams;

#[derive(Args)]
#[command(after_help = "Example:\n  muster job action -job shop flush-cache")]
pub(crate) struct Action {
    /// The name of the action
    action: String,
    /// The job's id, or a prefix of it
    #[arg(long, required_unless_present = "alloc")]
    job: Option<String>,
    /// The allocation's id, or a prefix of it [default: the group's newest that runs]
    #[arg(long)]
    alloc: Option<String>,
    /// The group, if several have the action
    #[arg(long)]
    group: Option<String>,
    /// The task, if several have the action
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    streams: Streams,
}

impl Action {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let (client, id) = self.allocation(client).await?;
        // The allocation may run an earlier version of the job, whose actions are the ones that count.
        let allocation = client.allocation(&id).await?;
        let groups = allocation.job.iter().flat_map(|job| &job.groups);
        let own = groups.filter(|group| group.name() == allocation.stub.task_group);
        let offers: Vec<_> = own
            .flat_map(|group| &group.tasks)
            .filter_map(|task| Some((task.name.as_str(), self.command_in(task)?)))
            .collect();
        match offers.as_slice() {
            [] => bail!(
                "allocation {id} has no such task with an action {:?}",
                self.action
            ),
            [(task, command)] => self.streams.session(&id, task).run(&client, command).await,
            _ => {
                let names: Vec<_> = offers.iter().map(|(task, _)| *task).collect();
                bail!("name a task; choose from: {}", names.join(", "))
            }
        }
    }

    /// `None` if the task lacks the action, or another task was asked for.
    fn command_in(&self, task: &Task) -> Option<Vec<String>> {
        if self.task.as_ref().is_some_and(|name| *name != task.name) {
            return None;
        }
        let action = task
            .actions
            .iter()
            .find(|action| action.name == self.action)?;
        Some(
            [&action.command]
                .into_iter()
                .chain(&action.args)
                .cloned()
                .collect(),
        )
    }

    async fn allocation(&self, client: &Client) -> Result<(Client, String)> {
        if let Some(prefix) = &self.alloc {
            let (client, found) = lookup::allocation(client, prefix).await?;
            let is_of_job = self
                .job
                .as_ref()
                .is_none_or(|job| found.job_id.starts_with(job));
            if !is_of_job
                || self
                    .group
                    .as_ref()
                    .is_some_and(|group| *group != found.task_group)
            {
                bail!(
                    "allocation {} belongs to group {:?} of job {:?}",
                    found.id,
                    found.task_group,
                    found.job_id
                );
            }
            return Ok((client, found.id));
        }
        let (client, job) = lookup::job(client, self.job.as_deref().unwrap_or_default()).await?;
        let offering = job.groups.iter().filter(|group| {
            group
                .tasks
                .iter()
                .any(|task| self.command_in(task).is_some())
        });
        let names: Vec<_> = offering.map(|group| group.name()).collect();
        if names.is_empty() {
            bail!(
                "job {:?} has no such task with an action {:?}",
                job.id(),
                self.action
            );
        }
        let group = lookup::member("group", self.group.clone(), &names)?;
        let allocations = client.job_allocations(job.id()).await?.into_iter();
        let newest = allocations
            .filter(|found| {
                found.task_group == group
                    && found.desired_status == "run"
                    && found.client_status == ClientStatus::Running.as_str()
            })
            .max_by_key(|found| found.create_index);
        let newest = newest.ok_or_else(|| miette!("group {group:?} has no running allocation"))?;
        Ok((client, newest.id))
    }
}

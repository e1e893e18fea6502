//! `muster job restart`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueEnum};
use futures::{StreamExt, stream};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::{AllocationStub, Evaluation, RestartRequest};
use muster_model::job::Job;
use tokio::time::sleep;

use crate::output::units::{Detail, counted, parse_span};
use crate::output::{self, say};
use crate::{input, lookup};

/// Each allocation takes a connection, and by default an agent allows 100 from one address.
const MAX_AT_ONCE: usize = 64;
const PLACEMENT_POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(after_help = "Example:\n  muster job restart -batch-size 25% -batch-wait 30s shop")]
pub(crate) struct Restart {
    /// The job's id, or a prefix of it
    job: String,
    /// How many allocations to restart at once: a number, or a percentage that is rounded up
    #[arg(long, value_name = "N|N%", default_value = "1", value_parser = BatchSize::parse)]
    batch_size: BatchSize,
    /// How long to wait between batches, or `ask`
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = Pause::parse)]
    batch_wait: Pause,
    /// Only this group's allocations; may be repeated
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// Only this task; may be repeated
    #[arg(long = "task", value_name = "TASK", conflicts_with_all = ["all_tasks", "reschedule"])]
    tasks: Vec<String>,
    /// Include the tasks that have already ended, such as prestart tasks
    #[arg(long)]
    all_tasks: bool,
    /// Stop each allocation and have it replaced, perhaps on another node
    #[arg(long)]
    reschedule: bool,
    /// With -reschedule, signal the tasks at once, whatever their shutdown_delay
    #[arg(long)]
    no_shutdown_delay: bool,
    /// What to do after a batch with an error
    #[arg(long, value_name = "ACTION", default_value = "ask")]
    on_error: OnError,
    /// Answer yes to every question, so also go on after errors unless -on-error=fail
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    detail: Detail,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnError {
    Ask,
    Fail,
}

#[derive(Clone, Copy)]
enum BatchSize {
    Count(usize),
    Percent(usize),
}

impl BatchSize {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match (text.parse(), text.strip_suffix('%').map(str::parse)) {
            (Ok(count @ 1..), _) => Ok(Self::Count(count)),
            (_, Some(Ok(percent @ 1..=100))) => Ok(Self::Percent(percent)),
            _ => Err("write a number above 0, or a percentage from 1% to 100%"),
        }
    }

    fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total * percent).div_ceil(100).max(1),
        }
    }
}

#[derive(Clone, Copy)]
enum Pause {
    Ask,
    For(Duration),
}

impl Pause {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "ask" => Ok(Self::Ask),
            "0" | "0s" => Ok(Self::For(Duration::ZERO)),
            _ => parse_span(text).map(|span| Self::For(span.to_duration())),
        }
    }
}

fn is_running(allocation: &AllocationStub) -> bool {
    allocation.desired_status == "run" && allocation.client_status == "running"
}

impl Restart {
    pub(super) async fn run(mut self, client: &Client) -> Result<ExitCode> {
        let (client, job) = lookup::job(client, &self.job).await?;
        self.check(&job)?;
        if job.id() != self.job && !self.yes {
            input::confirm(&format!("Restart job {:?}?", job.id()))?;
        }
        let mut allocations = client.job_allocations(job.id()).await?;
        allocations.retain(|allocation| is_running(allocation) && self.covers(allocation));
        allocations.sort_by(|a, b| (a.create_index, &a.name).cmp(&(b.create_index, &b.name)));
        let (total, size) = (allocations.len(), self.batch_size.of(allocations.len()));
        if total == 0 {
            say!("No allocations to restart");
            return Ok(ExitCode::SUCCESS);
        }
        let (mut failures, mut left) = (0, total);
        for (number, batch) in allocations.chunks(size).enumerate() {
            say!(
                "==> Batch {} of {}: {}",
                number + 1,
                total.div_ceil(size),
                counted(batch.len(), "allocation")
            );
            let failed = self.restart_batch(&client, batch).await;
            (failures, left) = (failures + failed, left - batch.len());
            if left > 0 && !self.goes_on(failed > 0).await? {
                bail!(
                    "stopped, with {left} of {} not restarted",
                    counted(total, "allocation")
                );
            }
        }
        if failures > 0 {
            bail!(
                "{failures} of {} did not restart",
                counted(total, "allocation")
            );
        }
        say!("Job restarted successfully!");
        Ok(ExitCode::SUCCESS)
    }

    fn check(&self, job: &Job) -> Result<()> {
        let groups: Vec<_> = job.groups.iter().map(|group| group.name()).collect();
        for group in &self.groups {
            lookup::member("group", Some(group.clone()), &groups)?;
        }
        let chosen = job
            .groups
            .iter()
            .filter(|group| self.covers_group(group.name()));
        let tasks: Vec<_> = chosen
            .flat_map(|group| &group.tasks)
            .map(|task| task.name.as_str())
            .collect();
        for task in &self.tasks {
            lookup::member("task", Some(task.clone()), &tasks)?;
        }
        if self.reschedule && job.job_type().as_str() == "sysbatch" {
            bail!("the allocations of a sysbatch job are not replaced, so leave out -reschedule");
        }
        if self.no_shutdown_delay && !self.reschedule {
            output::warn("-no-shutdown-delay has no effect without -reschedule");
        }
        Ok(())
    }

    fn covers_group(&self, name: &str) -> bool {
        self.groups.is_empty() || self.groups.iter().any(|group| group == name)
    }

    fn covers(&self, allocation: &AllocationStub) -> bool {
        let is_there = |task: &String| allocation.task_states.contains_key(task);
        self.covers_group(&allocation.task_group)
            && (self.tasks.is_empty() || self.tasks.iter().any(is_there))
    }

    /// Waits or asks between two batches.
    async fn goes_on(&mut self, after_error: bool) -> Result<bool> {
        if after_error
            && (self.on_error == OnError::Fail
                || !(self.yes || input::agrees("Go on despite the error?")?))
        {
            return Ok(false);
        }
        if matches!(self.batch_wait, Pause::Ask) && !self.yes {
            let answer = input::ask(
                "Go on with the next batch? [y/N, or a wait such as 30s for all the rest]",
            )?;
            match Pause::parse(&answer) {
                Ok(pause @ Pause::For(_)) => self.batch_wait = pause,
                _ => return Ok(matches!(answer.as_str(), "y" | "yes")),
            }
        }
        if let Pause::For(wait) = self.batch_wait {
            sleep(wait).await;
        }
        Ok(true)
    }

    /// Returns how many failed.
    async fn restart_batch(&self, client: &Client, batch: &[AllocationStub]) -> usize {
        let attempts = stream::iter(batch)
            .map(async |allocation| (allocation, self.restart(client, &allocation.id).await));
        let (mut attempts, mut failed) = (attempts.buffer_unordered(MAX_AT_ONCE), 0);
        while let Some((allocation, outcome)) = attempts.next().await {
            let name = format!(
                "Allocation {:?} ({})",
                self.detail.id(&allocation.id),
                allocation.name
            );
            match outcome {
                Ok(outcome) => say!("    {name} {outcome}"),
                Err(error) => {
                    output::report(&error.wrap_err(name));
                    failed += 1;
                }
            }
        }
        failed
    }

    /// Returns what became of the allocation, once it or its replacement runs.
    async fn restart(&self, client: &Client, id: &str) -> Result<String> {
        let allocation = client.allocation(id).await?.stub;
        if allocation.desired_status != "run" || allocation.client_status == "complete" {
            return Ok("has ended meanwhile".into());
        }
        if self.reschedule {
            client
                .stop_allocation(id)
                .with("no_shutdown_delay", self.no_shutdown_delay)
                .await?;
            let next = await_replacement(client, &allocation).await?;
            await_tasks(client, &next, &BTreeMap::new()).await?;
            return Ok(format!("was replaced by {:?}", self.detail.id(&next)));
        }
        let states = allocation.task_states.iter();
        let restarts: BTreeMap<_, _> = states
            .filter(|(name, task)| match self.tasks.is_empty() {
                true => task.state == "running",
                false => self.tasks.contains(name),
            })
            .map(|(name, task)| (name.clone(), task.restarts))
            .collect();
        // An empty name stands for all tasks.
        let names = match self.tasks.is_empty() {
            true => vec![String::new()],
            false => restarts.keys().cloned().collect(),
        };
        for task_name in names {
            let all_tasks = self.all_tasks;
            client
                .restart(
                    id,
                    &RestartRequest {
                        task_name,
                        all_tasks,
                    },
                )
                .await?;
        }
        await_tasks(client, id, &restarts).await?;
        Ok("has restarted".into())
    }
}

/// Waits until an allocation runs, and each task in `restarts` has started again since it had that count.
async fn await_tasks(client: &Client, id: &str, restarts: &BTreeMap<String, u64>) -> Result<()> {
    let mut watch = client.allocation(id).watch();
    loop {
        let allocation = watch.next().await?.stub;
        let tasks = &allocation.task_states;
        if let Some((name, _)) = tasks.iter().find(|(_, task)| task.failed) {
            bail!(
                help = format!("see `muster alloc status {id}`"),
                "task {name:?} has failed"
            );
        }
        let is_back = |(name, before): (&String, &u64)| {
            (tasks.get(name)).is_some_and(|task| task.restarts > *before && task.state != "pending")
        };
        // A short task may have ended by itself before it was told to restart.
        let is_over = |name| {
            restarts.iter().any(is_back) && tasks.get(name).is_some_and(|task| task.state == "dead")
        };
        match allocation.client_status.as_str() {
            _ if allocation.desired_status != "run" => bail!("{id} was stopped meanwhile"),
            "complete" => return Ok(()),
            "running" if restarts.iter().all(|task| is_back(task) || is_over(task.0)) => {
                return Ok(());
            }
            "running" | "pending" => {}
            status => bail!("{id} is {status}"),
        }
    }
}

/// The id of the allocation that takes a stopped one's place. It is an error if the scheduler has placed none.
async fn await_replacement(client: &Client, stopped: &AllocationStub) -> Result<String> {
    loop {
        // Read first, so that what these evaluations have placed is seen below.
        let evaluations = client
            .evaluations()
            .with("job", &stopped.job_id)
            .with("status", "pending")
            .await?;
        let next = client.allocation(&stopped.id).await?.stub.next_allocation;
        if !next.is_empty() {
            return Ok(next);
        }
        let is_due = |evaluation: &Evaluation| evaluation.wait_until.0.is_none();
        if !evaluations.iter().any(is_due) {
            bail!(
                help = format!("see `muster job why {}`", stopped.job_id),
                "it was stopped, but no replacement has been placed yet"
            );
        }
        sleep(PLACEMENT_POLL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_a_count_or_a_percentage_rounded_up() {
        let of_ten = |text| BatchSize::parse(text).ok().map(|size| size.of(10));
        assert_eq!(
            ["3", "1%", "25%", "100%"].map(of_ten),
            [3, 1, 3, 10].map(Some)
        );
        assert_eq!(["0", "0%", "101%", "-1", "%", "1.5"].map(of_ten), [None; 6]);
    }
}

//! Follows an evaluation, and then its deployment, to the end.

use std::fmt::Display;
use std::process::ExitCode;

use clap::Args;
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{Deployment, Evaluation};
use muster_model::deployment::DeploymentStatus;
use muster_model::evaluation::EvalStatus;

use crate::listing::Format;
use crate::output::units::{Detail, date, now};
use crate::output::{say, spinner};
use crate::{details, failures};

/// The exit code when some allocations found no node.
pub(crate) const NOT_ALL_PLACED: u8 = 2;
/// Without `-verbose`, further placements are only counted.
const MAX_LISTED_PLACEMENTS: usize = 50;

#[derive(Args, Clone, Copy)]
pub(crate) struct Monitor {
    /// Print the evaluation's id and return, rather than wait for the result
    #[arg(long)]
    pub detach: bool,
    #[command(flatten)]
    pub detail: Detail,
}

impl Monitor {
    /// `id` is empty if the change needed no evaluation.
    pub(crate) async fn follow(self, client: &Client, id: &str) -> Result<ExitCode> {
        if id.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
        if self.detach {
            say!("Evaluation ID: {id}");
            return Ok(ExitCode::SUCCESS);
        }
        follow_evaluation(client, id, self.detail).await
    }
}

/// An evaluation or a deployment, to be shown or waited for.
#[derive(Args)]
pub(crate) struct Subject {
    /// Its id, or a prefix of it
    pub id: String,
    /// Wait for it to end, and exit as `job run` would
    #[arg(long, conflicts_with_all = ["json", "template"])]
    pub monitor: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub detail: Detail,
}

pub(crate) fn milestone(text: impl Display) {
    say!("==> {}: {text}", date(now()));
}

pub(crate) fn step(text: impl Display) {
    say!("    {}: {text}", date(now()));
}

pub(crate) async fn follow_evaluation(
    client: &Client,
    id: &str,
    detail: Detail,
) -> Result<ExitCode> {
    milestone(format!("Monitoring evaluation {:?}", detail.id(id)));
    let eval = {
        let _spinner = spinner("Waiting for the scheduler");
        outcome(client, id).await?
    };
    step(format!("Evaluation triggered by job {:?}", eval.job_id));
    print_placements(client, &eval, detail).await?;
    let finished = format!(
        "Evaluation {:?} finished with status {:?}",
        detail.id(&eval.id),
        eval.status
    );
    if !eval.failed_groups.is_empty() {
        milestone(format!("{finished} but failed to place all allocations:"));
        failures::print(&eval.failed_groups, "    ");
        if !eval.blocked_eval.is_empty() {
            let blocked = detail.id(&eval.blocked_eval);
            step(format!(
                "Evaluation {blocked:?} waiting for additional capacity to place remainder"
            ));
        }
        return Ok(NOT_ALL_PLACED.into());
    }
    milestone(finished);
    if EvalStatus::from_word(&eval.status).is_none() {
        step(&eval.status_description);
        return Ok(ExitCode::FAILURE);
    }
    if eval.deployment_id.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    follow_deployment(client, &eval.deployment_id, detail).await
}

/// Waits for the evaluation to end. If a later one took over its work, that one is the outcome.
pub(crate) async fn outcome(client: &Client, id: &str) -> Result<Evaluation> {
    let mut watch = client.evaluation(id).watch();
    loop {
        let eval = watch.next().await?;
        match EvalStatus::from_word(&eval.status) {
            Some(status) if status.is_open() => {}
            Some(EvalStatus::Canceled) => match successor(client, &eval).await? {
                Some(later) => watch = client.evaluation(&later.id).watch(),
                None => return Ok(eval),
            },
            _ => return Ok(eval),
        }
    }
}

async fn successor(client: &Client, canceled: &Evaluation) -> Result<Option<Evaluation>> {
    let took_over = |eval: &Evaluation| {
        eval.modify_index >= canceled.create_index
            && eval.wait_until.0.is_none()
            && matches!(
                EvalStatus::from_word(&eval.status),
                Some(EvalStatus::Pending | EvalStatus::Complete)
            )
    };
    let evals = client.job_evaluations(&canceled.job_id).await?;
    Ok(evals
        .into_iter()
        .filter(took_over)
        .max_by_key(|eval| eval.create_index))
}

async fn print_placements(client: &Client, eval: &Evaluation, detail: Detail) -> Result<()> {
    let call = client.evaluation_allocations(&eval.id);
    let placed = call.with("task_states", false).await?;
    let limit = if detail.verbose {
        usize::MAX
    } else {
        MAX_LISTED_PLACEMENTS
    };
    for allocation in placed.iter().take(limit) {
        let is_new = allocation.create_index >= eval.create_index;
        step(format!(
            "Allocation {:?} {}: node {:?}, group {:?}",
            detail.id(&allocation.id),
            if is_new { "created" } else { "modified" },
            detail.id(&allocation.node_id),
            allocation.task_group,
        ));
    }
    if placed.len() > limit {
        step(format!("... and {} more allocations", placed.len() - limit));
    }
    Ok(())
}

pub(crate) async fn follow_deployment(
    client: &Client,
    id: &str,
    detail: Detail,
) -> Result<ExitCode> {
    milestone(format!("Monitoring deployment {:?}", detail.id(id)));
    let mut watch = client.deployment(id).watch();
    let spinner = spinner("");
    let mut shown = String::new();
    let ended = loop {
        let deployment = watch.next().await?;
        if has_ended(&deployment) {
            break deployment;
        }
        let progress = progress(&deployment);
        if spinner.is_hidden() && progress != shown {
            step(&progress);
        }
        spinner.set_message(progress.clone());
        shown = progress;
    };
    drop(spinner);
    milestone(format!("Deployment {:?} {}\n", detail.id(id), ended.status));
    details::print_deployment(&ended, detail);
    let succeeded = ended.status == DeploymentStatus::Successful.as_str();
    Ok(if succeeded {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn has_ended(deployment: &Deployment) -> bool {
    DeploymentStatus::from_word(&deployment.status).is_some_and(|status| !status.is_active())
}

fn progress(deployment: &Deployment) -> String {
    let groups = deployment.task_groups.iter().map(|(name, group)| {
        let unhealthy = match group.unhealthy_allocs {
            0 => String::new(),
            count => format!(", {count} unhealthy"),
        };
        let (placed, healthy, desired) = (
            group.placed_allocs,
            group.healthy_allocs,
            group.desired_total,
        );
        format!("{name:?} has {placed} of {desired} placed, {healthy} healthy{unhealthy}")
    });
    let groups: Vec<String> = groups.collect();
    format!(
        "{}: {}",
        deployment.status_description.escape_debug(),
        groups.join("; ")
    )
}

//! Promoting and failing deployments. Their success is the reconciler's to declare.

use muster_model::deployment::{Cause, Deployment, DeploymentStatus, GroupRollout};
use muster_model::time::{Span, Timestamp};
use muster_state::{Command, State};

use super::Due;
use crate::reconcile::has_attempts_left;

pub(super) fn watch(state: &State, now: Timestamp, due: &mut Due) {
    for deployment in state
        .deployments()
        .range(..)
        .filter(|deployment| deployment.status == DeploymentStatus::Running)
    {
        let command = decide(state, deployment, now, due);
        due.commands.extend(command);
    }
}

fn decide(
    state: &State,
    deployment: &Deployment,
    now: Timestamp,
    due: &mut Due,
) -> Option<Command> {
    let (id, groups) = (deployment.id, || deployment.groups.values());
    let proven =
        |group: &GroupRollout| state.healthy_canaries(group) >= group.desired_canaries as usize;
    let mut ailing = groups().filter(|group| group.unhealthy > 0).peekable();
    if ailing.peek().is_some()
        && (ailing.any(|group| group.progress_deadline == Span::ZERO)
            || is_beyond_repair(state, deployment))
    {
        return Some(Command::FailDeployment {
            id,
            cause: Cause::UnhealthyAllocations,
        });
    }
    if deployment.awaits_promotion()
        && deployment.auto_promotes()
        && groups()
            .filter(|group| group.awaits_promotion())
            .all(proven)
    {
        return Some(Command::PromoteDeployment {
            id,
            groups: Vec::new(),
        });
    }
    // Healthy canaries wait for an operator without a deadline.
    let mut busy =
        groups().filter(|group| !(group.is_done() || (group.awaits_promotion() && proven(group))));
    busy.any(|group| due.has_passed(group.require_progress_by, now))
        .then_some(Command::FailDeployment {
            id,
            cause: Cause::ProgressDeadline,
        })
}

/// With an unhealthy allocation that may not be rescheduled, there is no progress to wait for.
fn is_beyond_repair(state: &State, deployment: &Deployment) -> bool {
    let all = state.allocations().of_job(&deployment.job);
    all.filter(|it| it.is_wanted() && it.template.deployment == Some(deployment.id))
        .any(|member| {
            let verdict = member.progress().health.as_ref();
            verdict.is_some_and(|health| !health.healthy && !has_attempts_left(member, health.time))
        })
}

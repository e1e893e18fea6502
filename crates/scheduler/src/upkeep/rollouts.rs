//! Promoting and failing deployments. Their success is the reconciler's to declare.

use muster_model::deployment::{Cause, Deployment, DeploymentStatus, GroupRollout};
use muster_model::time::{Span, Timestamp};
use muster_state::{Command, State};

use super::Due;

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
    if groups().any(|group| group.progress_deadline == Span::ZERO && group.unhealthy > 0) {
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

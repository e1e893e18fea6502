//! How many copies each service should have, and how many of them serve.

use std::collections::BTreeSet;

use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::job::TaskGroup;
use muster_model::node::NodeStatus;
use muster_model::task_state::TaskPhase;
use muster_state::{JobRecord, State};

/// Groups beyond these are added up under one name.
const MAX_GROUPS: usize = 2000;
const OTHER: &str = "(other)";

pub(crate) struct Service<'a> {
    /// Namespace, job and group.
    pub(crate) labels: [&'a str; 3],
    pub(crate) wanted: usize,
    /// No more than `wanted`, so that one group's canaries hide no other's lack in a sum.
    pub(crate) healthy: usize,
}

/// Of the service and system jobs that nobody has stopped. That includes dead ones, whose copies have all failed.
pub(crate) fn survey(state: &State) -> Vec<Service<'_>> {
    let records = state.jobs(..).filter(|record| {
        let job = record.job();
        !job.job_type().is_batch()
            && !job.is_stopped()
            && !record.is_parent()
            && record.awaits.is_empty()
    });
    let groups = records.flat_map(|record| {
        record
            .job()
            .groups
            .iter()
            .map(move |group| count(state, record, group))
    });
    bounded(groups.collect())
}

/// The groups that lack copies are the last to lose their names.
fn bounded(mut services: Vec<Service<'_>>) -> Vec<Service<'_>> {
    services.sort_by_key(|service| service.healthy == service.wanted);
    for service in services.iter_mut().skip(MAX_GROUPS) {
        service.labels = [OTHER; 3];
    }
    services
}

fn count<'a>(state: &State, record: &'a JobRecord, group: &'a TaskGroup) -> Service<'a> {
    let copies = || {
        state
            .allocations()
            .of_job(&record.key)
            .filter(|allocation| {
                allocation.is_wanted()
                    && allocation.group().name() == group.name()
                    && state
                        .node(allocation.node())
                        .is_none_or(|node| node.status == NodeStatus::Ready)
            })
    };
    let wanted = if record.job().job_type().is_system() {
        let nodes: BTreeSet<_> = copies().map(|allocation| allocation.node()).collect();
        nodes.len()
            + record
                .summary
                .get(group.name())
                .map_or(0, |counts| counts.queued as usize)
    } else {
        group.min_count() as usize
    };
    Service {
        labels: [record.key.namespace(), record.key.id(), group.name()],
        wanted,
        healthy: copies()
            .filter(|allocation| serves(allocation))
            .count()
            .min(wanted),
    }
}

/// An allocation counts as running while only its sidecar does, so each task is looked at.
fn serves(allocation: &Allocation) -> bool {
    let lasting = allocation
        .group()
        .tasks
        .iter()
        .filter(|task| task.is_lasting());
    let mut states = lasting.filter_map(|task| allocation.progress().tasks.get(&task.name));
    allocation.status() == ClientStatus::Running
        && states.all(|state| state.phase == TaskPhase::Running)
        && allocation
            .services()
            .iter()
            .all(|instance| !instance.ailing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_lacks_copies_keeps_its_name_among_too_many() {
        let service = |job, healthy| Service {
            labels: ["default", job, "g"],
            wanted: 1,
            healthy,
        };
        let all = (0..MAX_GROUPS + 9)
            .map(|_| service("well", 1))
            .chain([service("ill", 0)]);
        let shown = bounded(all.collect());
        let named = |job| {
            shown
                .iter()
                .filter(|service| service.labels[1] == job)
                .count()
        };
        assert_eq!(
            [named("ill"), named("well"), named(OTHER)],
            [1, MAX_GROUPS - 1, 10]
        );
    }
}

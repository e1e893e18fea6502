//! System and sysbatch groups: one allocation on each node that qualifies.

use std::cmp::Reverse;
use std::sync::Arc;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::metrics::Metrics;

use super::Reconciler;
use super::condition::{Condition, Replica};
use super::rollout::Scope;
use crate::translate::GroupShape;
use crate::translate::replacement_of;
use muster_engine::count_of;
use muster_engine::workload::CopyRequest;

impl Reconciler<'_> {
    pub(super) fn reconcile_by_node(
        &mut self,
        shape: &Arc<GroupShape>,
        allocations: &[&Arc<Allocation>],
    ) {
        let group = shape.task_group();
        let feasible = self.fleet.feasible(&shape.filters);
        let replicas = self.one_for_each_node(shape, allocations);
        let (staying, vacated): (Vec<Replica<'_>>, Vec<_>) =
            replicas.into_iter().partition(Replica::is_held);

        let mut open = feasible.slots.clone();
        if group.count() == 0 {
            open.clear();
        }
        for slot in staying
            .iter()
            .filter_map(|replica| self.fleet.slot(replica.allocation.node()))
        {
            open.set(slot, false);
        }
        let orphans = self
            .orphans()
            .filter(|orphan| self.record.yields_to(orphan));
        for orphan in orphans.filter(|orphan| orphan.group().name() == group.name()) {
            if let Some(slot) = self.fleet.slot(orphan.node()) {
                open.set(slot, false);
            }
        }
        let mut starts = Vec::with_capacity(open.len());
        for Replica { allocation, .. } in vacated {
            if let Some(slot) = self
                .fleet
                .slot(allocation.node())
                .filter(|slot| open.contains(*slot))
            {
                open.set(slot, false);
                starts.push(CopyRequest {
                    node: Some(allocation.node()),
                    ..replacement_of(allocation, None)
                });
            }
        }
        starts.extend(open.iter().map(|slot| CopyRequest {
            node: Some(self.fleet.node(slot).id()),
            ..CopyRequest::fresh(0)
        }));

        if group.count() > 0
            && staying.is_empty()
            && starts.is_empty()
            && feasible.metrics.nodes_filtered > 0
        {
            let why = Metrics::clone(&feasible.metrics);
            self.out.unmatched.insert(group.name().to_owned(), why);
        }

        let mut outdated = self.outdated(shape, &staying);
        // A node that takes no new work keeps the version that it has.
        outdated.destructive.retain(|replica| {
            self.fleet
                .slot(replica.allocation.node())
                .is_some_and(|slot| feasible.slots.contains(slot))
        });
        let total = outdated.in_place.len() + outdated.destructive.len() + starts.len();
        let percent = group.update().map_or(0, |update| update.canary()) as usize;
        let canaries = count_of(
            (total * percent)
                .div_ceil(100)
                .min(outdated.destructive.len()),
        );
        let pace = self.pace(shape, allocations, &outdated, &Scope { total, canaries });

        // A node has room for only one, so a canary replaces the allocation that is there.
        let placed = staying
            .iter()
            .filter(|replica| replica.allocation.canary && pace.has_member(replica.allocation))
            .count();
        let allowance = match pace.canaries.filter(|_| !pace.halted) {
            Some(wanted) => (wanted as usize).saturating_sub(placed),
            None => pace.allowance(&staying, 0),
        };
        let replaced = &outdated.destructive[..allowance.min(outdated.destructive.len())];

        self.update_in_place(shape, &pace, &outdated.in_place);
        self.note_progress(&pace, &staying, total);
        self.out.step.reconnects.extend(
            staying
                .iter()
                .filter(|replica| replica.condition == Condition::Returned)
                .map(|replica| replica.allocation.id()),
        );

        let counts = self.out.counts_of(group.name());
        counts.ignore = count_of(staying.len() - outdated.in_place.len() - replaced.len());
        counts.place = count_of(starts.len());
        *(if pace.canaries.is_some() {
            &mut counts.canary
        } else {
            &mut counts.destructive
        }) = count_of(replaced.len());

        let replacements = replaced
            .iter()
            .map(|Replica { allocation, .. }| CopyRequest {
                node: Some(allocation.node()),
                ..replacement_of(allocation, Some(StopReason::Updating))
            });
        self.request(
            shape,
            pace.deployment,
            pace.canaries.is_some(),
            replacements.collect(),
        );
        match pace
            .canaries
            .and_then(|_| self.last_promoted(shape, allocations))
        {
            Some(earlier) => self.request(&earlier, None, false, starts),
            None => self.request(shape, pace.deployment, false, starts),
        }
    }

    /// Sorts by node, and stops those that their node should not have.
    fn one_for_each_node<'a>(
        &mut self,
        shape: &GroupShape,
        allocations: &[&'a Arc<Allocation>],
    ) -> Vec<Replica<'a>> {
        let mut replicas: Vec<_> = allocations
            .iter()
            .filter_map(|allocation| self.replica(allocation))
            .collect();
        replicas.sort_by_cached_key(
            |Replica {
                 allocation,
                 condition,
             }| {
                (
                    allocation.node(),
                    *condition,
                    Reverse(allocation.create_index),
                )
            },
        );
        let qualified = self.qualified_nodes(shape);
        let mut last = None;
        replicas.retain(|replica| {
            let node = replica.allocation.node();
            let first = last.replace(node) != Some(node);
            let belongs = shape.task_group().count() > 0
                && self
                    .fleet
                    .slot(node)
                    .is_some_and(|slot| qualified.contains(slot));
            if replica.is_live() && !(first && belongs) {
                self.out.stop(replica.allocation, StopReason::NotNeeded);
            }
            first && belongs
        });
        replicas
    }
}

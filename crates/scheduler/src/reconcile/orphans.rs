//! A job does not start a second copy beside an orphan of the same name, which may be its database.

use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::job::TaskGroup;

use super::Reconciler;
use super::condition::{Condition, Replica};

impl<'a> Reconciler<'a> {
    pub(super) fn orphans(&self) -> impl Iterator<Item = &'a Arc<Allocation>> + use<'a> {
        let allocations = self.inputs.state.allocations();
        (allocations.orphans_of(self.inputs.key)).filter(|orphan| orphan.is_kept_orphan())
    }

    /// Gives orphans the places that would be filled. One that runs or has succeeded holds its place, and one
    /// that was cut short passes its sticky disk on. `replicas` are sorted by index, and stay so.
    pub(super) fn yield_to_orphans<'b>(&self, replicas: &mut Vec<Replica<'b>>, group: &TaskGroup)
    where
        'a: 'b,
    {
        let is_wanted = |orphan: &&Arc<Allocation>| {
            let place = self.record.group_of(orphan);
            place.is_some_and(|place| place.name() == group.name())
                && orphan.index() < group.count()
                && !orphan.is_extra_canary()
        };
        for allocation in self.orphans().filter(is_wanted) {
            let is_sticky = allocation.group().ephemeral_disk().is_sticky();
            let condition = if self.record.yields_to(allocation) {
                Condition::Resting
            } else if is_sticky
                && !allocation.is_live()
                && !allocation.has_succeeded()
                && allocation.holds_disk()
                && allocation.progress().next.is_none()
            {
                Condition::Vacated
            } else {
                continue;
            };
            let orphan = Replica {
                allocation,
                condition,
            };
            match replicas
                .binary_search_by_key(&allocation.index(), |replica| replica.allocation.index())
            {
                Ok(position) => {
                    let replica = &mut replicas[position];
                    let is_newer = allocation.placed() > replica.allocation.placed();
                    let gives_way = match replica.condition {
                        Condition::Live | Condition::Returned | Condition::Resting => false,
                        Condition::Failed { retry: None } => orphan.is_held(),
                        Condition::Failed { .. } | Condition::Vacated => {
                            orphan.is_held() || is_newer
                        }
                    };
                    if gives_way {
                        *replica = orphan;
                    }
                }
                Err(position) if replicas.len() < group.count() as usize => {
                    replicas.insert(position, orphan);
                }
                Err(_) => {}
            }
        }
    }
}

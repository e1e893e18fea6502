//! Who may reclaim, and from whom.

use muster_model::queue::{Fence, PreemptionProtection, Reclaim};
use smallvec::SmallVec;

use crate::fit::Unit;
use crate::ids::{QueueId, ResourceId, WorkloadId};
use crate::ledger::Run;
use crate::queues::{Account, Queues};
use crate::resources::{Amounts, PerResource};

/// The rights of waiting work to evict other leaves' work.
#[derive(Clone, Copy)]
pub(crate) struct ReclaimRights {
    leaf: QueueId,
    priority: i32,
    /// It stays within its guarantee and has waited long enough, so it may take a victim's leaf down to that one's guarantee.
    pub(crate) is_guaranteed: bool,
    /// The subtree that its victims come from.
    pub(crate) subtree: QueueId,
}

/// What each leaf would lose to the victims that have been chosen but not yet told to stop.
#[derive(Default)]
pub(super) struct Losses<'a> {
    by_leaf: SmallVec<[(QueueId, Amounts); 2]>,
    gangs: Vec<&'a WorkloadId>,
}

impl ReclaimRights {
    /// `None` unless a unit stays within its leaf's entitlement, and some leaf has more than its own.
    /// Entitlements have to be fresh.
    pub(crate) fn of(unit: &Unit, has_waited: bool, queues: &Queues) -> Option<Self> {
        let (id, policy, size) = (unit.account.leaf, &unit.workload().policy, &unit.size);
        let may_reclaim = policy.may_reclaim && !policy.class.is_revocable;
        if !(may_reclaim && queues.has_excess && queues.has_preemption(id)) {
            return None;
        }
        let leaf = &queues[id];
        let after = leaf.kept() + size;
        if (size.positive()).any(|(resource, _)| after[resource] > leaf.entitlement[resource]) {
            return None;
        }
        let is_within = |(resource, amount)| size[resource] == 0 || after[resource] <= amount;
        let is_guaranteed =
            has_waited && leaf.guaranteed.limits().all(is_within) && queues.is_guaranteed(id);
        let is_fenced = |id: &QueueId| queues[*id].properties.preemption == Some(Fence::Fenced);
        (is_guaranteed || queues.has_exposed_leaf).then(|| Self {
            leaf: id,
            priority: unit.priority,
            is_guaranteed,
            subtree: (queues.lineage(id).find(is_fenced)).unwrap_or(queues.roots()[leaf.partition]),
        })
    }

    /// Whether work that is `lacking` some resources may take a run, with the rest of its gang, on top
    /// of `losses`. If so, it is added to them.
    pub(super) fn may_take<'a>(
        &self,
        run: &'a Run,
        lacking: &PerResource<bool>,
        losses: &mut Losses<'a>,
        queues: &Queues,
    ) -> bool {
        let (workload, id) = (run.workload(), run.account.leaf);
        let (theirs, own) = ((id, run.template.priority), (self.leaf, self.priority));
        if id == self.leaf
            || !is_evictable(queues, run)
            || !queues.is_within(id, self.subtree)
            || queues.compare_priorities(theirs, own).is_gt()
        {
            return false;
        }
        if losses.gangs.contains(&&workload.id) {
            return true;
        }
        let position = losses.by_leaf.iter().position(|(leaf, _)| *leaf == id);
        let (leaf, size) = (&queues[id], victim_size(queues, &run.account));
        let gives_way = |(resource, amount): (ResourceId, i128)| {
            let lost = position.map_or(0, |at| losses.by_leaf[at].1[resource]);
            let kept = leaf.used.amounts[resource] - leaf.stopping[resource] - lost;
            let entitlement = leaf.entitlement[resource];
            let claimed_at = (run.template.claimed_at).get(queues.resources.name(resource));
            let is_immune = claimed_at.is_some_and(|then| entitlement >= i128::from(*then));
            lacking[resource]
                && kept > entitlement
                && !is_immune
                && (self.floor(id, resource, queues)).is_some_and(|floor| kept - amount >= floor)
        };
        if !size.positive().any(gives_way) {
            return false;
        }
        match position {
            Some(at) => losses.by_leaf[at].1 += size,
            None => losses.by_leaf.push((id, size.clone())),
        }
        (losses.gangs).extend(workload.is_gang().then_some(&workload.id));
        true
    }

    /// How little it may leave a leaf with; `None` if it may take nothing.
    fn floor(&self, id: QueueId, resource: ResourceId, queues: &Queues) -> Option<i128> {
        let leaf = &queues[id];
        if self.is_guaranteed {
            return Some(leaf.assured[resource]);
        }
        let policies = [id, self.leaf].map(|id| queues[id].properties.reclaim);
        let is_exposed = leaf.excess_checks[resource] >= queues.settings().excess_checks;
        (is_exposed && policies.contains(&Some(Reclaim::Entitlement)))
            .then_some(leaf.entitlement[resource])
    }
}

/// Whether anybody at all may evict a run.
pub(super) fn is_evictable(queues: &Queues, run: &Run) -> bool {
    run.account.class().is_preemptible
        && run.status.protection != PreemptionProtection::Total
        && queues[run.account.leaf].properties.preemption != Some(Fence::Disabled)
}

/// What goes when one of the account's runs is evicted.
pub(super) fn victim_size<'a>(queues: &'a Queues, account: &'a Account) -> &'a Amounts {
    (queues.gang_of(account)).map_or(&account.size, |gang| &gang.kept)
}

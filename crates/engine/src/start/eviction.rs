//! Starting a whole unit by eviction. It is tried in each domain to learn the victims there, and placed where they are fewest.

use std::sync::Arc;

use muster_model::allocation::{Placement, StopReason};

use super::Attempt;
use super::trial::{Nodes, PlacedUnit, UnitRequest};
use crate::ids::Slot;
use crate::ledger::Ledger;
use crate::place::Scratch;
use crate::preemption::{Eviction, Scope, free_quota, spare_needless};
use crate::workload::Stop;

impl Attempt {
    /// Changes nothing unless the whole unit then starts.
    pub(super) fn evict_for(
        &self,
        whole: &UnitRequest,
        mut scope: Scope,
        ledger: &mut Ledger,
        scratch: &mut Scratch,
    ) -> Option<PlacedUnit> {
        let (queues, account) = (&ledger.queues, &whole.unit.account);
        let is_over_max = queues.violation(account, &whole.need).is_some();
        if is_over_max {
            // With no shortfall, runs that are stopping will make the room.
            let tightest = queues.shortfalls(account, &whole.need).first()?.queue;
            if let Scope::Reclaim(rights) = &mut scope
                && queues.is_within(tightest, rights.subtree)
            {
                rights.subtree = tightest;
            }
        }
        let domains = whole.unit.domains(ledger).into_iter();
        let found =
            domains.filter_map(|domain| self.try_domain(whole, scope, domain, ledger, scratch));
        let mut eviction = found.min_by_key(|eviction| eviction.victims.len())?;

        let mut trial = ledger.begin();
        (eviction.victims.iter()).for_each(|at| trial.set_stopping(*at, true));
        spare_needless(&mut eviction, (&whole.unit, &whole.need), &mut trial);
        let nodes = Nodes::Pinned(&eviction.nodes);
        let mut placed = self.place_unit(whole, (Scope::Stopping, nodes), &mut trial, scratch)?;
        trial.commit();

        for victim in eviction.victims.into_iter().map(|at| ledger.run(at)) {
            let mut rows: Vec<_> = placed.rows.iter_mut().flatten().collect();
            let heir = (rows.iter()).position(|row| row.origin().waits_for.contains(&victim.id));
            let row = &mut rows[heir.unwrap_or(0)];
            if heir.is_some() || is_over_max {
                let origin = Arc::make_mut(row.origin.get_or_insert_default());
                origin.preempted.push(victim.id);
                origin.waits_for.extend(heir.is_none().then_some(victim.id));
            }
            placed.stops.push(Stop {
                id: victim.id,
                reason: StopReason::Preempted(row.id),
                grace: scope.grace(ledger, victim),
            });
        }
        Some(placed)
    }

    /// Leaves the ledger as it found it.
    fn try_domain(
        &self,
        whole: &UnitRequest,
        scope: Scope,
        domain: Vec<Slot>,
        ledger: &mut Ledger,
        scratch: &mut Scratch,
    ) -> Option<Eviction> {
        let how = (scope, Nodes::Among(&domain));
        let mut placed = self.place_unit(whole, how, &mut ledger.begin(), scratch)?;
        if let Scope::Reclaim(rights) = &scope
            && !free_quota(
                (&whole.unit, &whole.need),
                rights,
                &mut placed.victims,
                ledger,
            )
        {
            return None;
        }
        let slots = |rows: &Vec<Placement>| {
            (rows.iter().filter_map(|row| ledger.fleet.slot(row.node))).collect()
        };
        Some(Eviction {
            nodes: placed.rows.iter().map(slots).collect(),
            victims: placed.victims,
            domain,
        })
    }
}

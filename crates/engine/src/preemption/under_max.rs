//! Completing the victims of a whole unit: adding those that a shared max calls for, and sparing the needless.

use super::ReclaimRights;
use super::laws::Losses;
use super::price::cheapest_first;
use crate::fit::{Layout, Unit};
use crate::ids::Slot;
use crate::ledger::{Ledger, Run, RunAt};
use crate::resources::{Amounts, PerResource};

/// Sparing costs a search for each victim, so with more than this many it is left out.
const MAX_RECONSIDERED: usize = 256;

/// Runs to evict for a unit, and where its copies then go.
pub(crate) struct Eviction {
    /// Gang by gang, the cheapest first.
    pub(crate) victims: Vec<RunAt>,
    /// A node for each copy, by part.
    pub(crate) nodes: Vec<Vec<Slot>>,
    /// All the nodes that the unit was tried on, in order.
    pub(crate) domain: Vec<Slot>,
}

/// A node for each copy, by part.
pub(crate) fn nodes_of(layout: &Layout, unit: &Unit) -> Vec<Vec<Slot>> {
    let mut nodes = vec![Vec::new(); unit.parts.len()];
    (layout.iter()).for_each(|(part, room)| nodes[*part].push(room.slot));
    nodes
}

/// Adds to `victims` until `need` of a unit is within every max that its leaf shares. Says whether it is.
pub(crate) fn free_quota(
    (unit, need): (&Unit, &Amounts),
    rights: &ReclaimRights,
    victims: &mut Vec<RunAt>,
    ledger: &mut Ledger,
) -> bool {
    let mut trial = ledger.begin();
    victims.iter().for_each(|at| trial.set_stopping(*at, true));
    let mut shortfalls = trial.queues.shortfalls(&unit.account, need);
    if shortfalls.is_empty() {
        return true;
    }
    // Nothing can wait for the end of a run that another store keeps.
    let runs = trial.all_runs().filter(|(_, run)| {
        trial.queues.is_within(run.account.leaf, rights.subtree)
            && run.workload().id.store == unit.id().store
    });
    for at in cheapest_first(&trial, runs) {
        let (run, queues) = (trial.run(at), &trial.queues);
        let mut lacking = PerResource::default();
        for shortfall in &shortfalls {
            lacking[shortfall.resource] |= queues.is_within(run.account.leaf, shortfall.queue);
        }
        if !run.is_stopping() && rights.may_take(run, &lacking, &mut Losses::default(), queues) {
            victims.extend(trial.stop_with_gang(at));
            shortfalls = trial.queues.shortfalls(&unit.account, need);
            if shortfalls.is_empty() {
                return true;
            }
        }
    }
    false
}

/// Spares each victim without which the unit still fits, the dearest first. The victims are marked
/// as stopping, before and after.
pub(crate) fn spare_needless(
    eviction: &mut Eviction,
    (unit, need): (&Unit, &Amounts),
    ledger: &mut Ledger,
) {
    let is_one_gang = |one: &RunAt, other: &RunAt| {
        let [one, other] = [one, other].map(|at| ledger.run(*at).workload());
        one.is_gang() && other.is_gang() && one.id == other.id
    };
    let gangs = eviction.victims.chunk_by(is_one_gang);
    let gangs: Vec<_> = gangs.map(<[_]>::to_vec).collect();
    if !(2..=MAX_RECONSIDERED).contains(&gangs.len()) {
        return;
    }
    let mut slots: Vec<_> = eviction.nodes.iter().flatten().copied().collect();
    if unit.is_gang() {
        let homes = eviction.victims.iter().map(|at| at.slot);
        slots.extend(homes.filter(|slot| eviction.domain.binary_search(slot).is_ok()));
    }
    slots.sort_unstable();
    slots.dedup();
    for gang in gangs.iter().rev() {
        let mut trial = ledger.begin();
        gang.iter().for_each(|at| trial.set_stopping(*at, false));
        if trial.queues.shortfalls(&unit.account, need).is_empty()
            && let Ok(layout) = unit.fit_among(&mut trial, &slots, Some(&Run::is_stopping))
        {
            trial.commit();
            eviction.nodes = nodes_of(&layout, unit);
            eviction.victims.retain(|victim| !gang.contains(victim));
        }
    }
}

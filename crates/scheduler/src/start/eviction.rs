//! Choosing the victims for a whole unit: by trial on the nodes, then under the maxes that it
//! shares with other leaves, and then letting off each that proves needless.

use std::cmp::Reverse;
use std::sync::Arc;

use muster_model::allocation::StopReason;
use muster_model::id::AllocId;
use muster_state::Stop;

use super::whole::{Bid, Ground, Trial, pins_of};
use super::{Round, Starter};
use crate::fleet::Slot;
use crate::ledger::{Ledger, Run};
use crate::place::{Claimant, Reach, rank_of_victim};
use crate::queues::{Each, Losses, Standing};

/// Letting off costs a search for each victim, so with more than this many it is left out.
const MAX_RECONSIDERED: usize = 256;

/// Runs to evict, gang by gang and the cheapest first, and where the copies then go.
struct Eviction {
    victims: Vec<(Slot, AllocId)>,
    pins: Vec<Vec<Slot>>,
    domain: Vec<Slot>,
}

impl Starter {
    /// Changes nothing unless the whole bid then starts.
    pub(super) fn evict_for(
        &self,
        bid: &Bid,
        mut reach: Reach,
        round: &mut Round<'_>,
    ) -> Option<Trial> {
        let queues = &round.ledger.queues;
        let is_over_max = queues.refusal(&bid.unit.account, &bid.need).is_some();
        if is_over_max {
            // With no shortfall, runs that are stopping will make the room.
            let tightest = queues
                .shortfalls(&bid.unit.account, &bid.need)
                .first()?
                .queue;
            if let Reach::Claim(standing) = &mut reach
                && queues.is_within(tightest, standing.reach)
            {
                standing.reach = tightest;
            }
        }
        let domains = bid.unit.domains(round.ledger).into_iter();
        let found = domains.filter_map(|domain| self.search(bid, reach, domain, round));
        let mut eviction = found.min_by_key(|it| it.victims.len())?;
        round.ledger.set_all_stopping(&eviction.victims, true);
        let_off(&mut eviction, bid, round.ledger);

        let Some(mut trial) =
            self.try_out(bid, Reach::Stopping, Ground::Pinned(&eviction.pins), round)
        else {
            round.ledger.set_all_stopping(&eviction.victims, false);
            return None;
        };
        let claimant = Claimant {
            reach,
            ..self.tenant.claimant.clone()
        };
        for (slot, id) in eviction.victims {
            let mut rows: Vec<_> = trial.rows.iter_mut().flatten().collect();
            let heir = rows
                .iter()
                .position(|row| row.origin().waits_for.contains(&id));
            let row = &mut rows[heir.unwrap_or(0)];
            if heir.is_some() || is_over_max {
                let origin = Arc::make_mut(row.origin.get_or_insert_default());
                origin.preempted.push(id);
                origin.waits_for.extend(heir.is_none().then_some(id));
            }
            let grace = claimant.grace(round.ledger, run_at(round.ledger, (slot, id))?);
            trial.stops.push(Stop {
                id,
                reason: StopReason::Preempted(row.id),
                grace,
            });
        }
        Some(trial)
    }

    /// Leaves the ledger as it found it.
    fn search(
        &self,
        bid: &Bid,
        reach: Reach,
        domain: Vec<Slot>,
        round: &mut Round<'_>,
    ) -> Option<Eviction> {
        let mut trial = self.try_out(bid, reach, Ground::Among(&domain), round)?;
        let ledger = &mut *round.ledger;
        trial.release(ledger);
        let is_enough = match reach {
            Reach::Claim(standing) => free_quota(bid, &standing, &mut trial.victims, ledger),
            _ => true,
        };
        ledger.set_all_stopping(&trial.victims, false);
        let slots = |rows: &Vec<muster_model::allocation::Placement>| {
            rows.iter()
                .filter_map(|row| ledger.fleet.slot(row.node))
                .collect()
        };
        is_enough.then(|| Eviction {
            pins: trial.rows.iter().map(slots).collect(),
            victims: trial.victims,
            domain,
        })
    }
}

fn run_at(ledger: &Ledger, (slot, id): (Slot, AllocId)) -> Option<&Run> {
    Some(&ledger.runs(slot)[ledger.position(slot, id)?])
}

/// Marks further victims until the bid is within every max. Says whether it is.
fn free_quota(
    bid: &Bid,
    standing: &Standing,
    victims: &mut Vec<(Slot, AllocId)>,
    ledger: &mut Ledger,
) -> bool {
    let shortfalls = |ledger: &Ledger| ledger.queues.shortfalls(&bid.unit.account, &bid.need);
    if shortfalls(ledger).is_empty() {
        return true;
    }
    // Nothing can wait for the end of a run that another system keeps.
    let runs = ledger.all_runs().filter(|(_, run)| {
        ledger.queues.is_within(run.account.leaf, standing.reach)
            && run.account.guest_pool() == bid.unit.account.guest_pool()
    });
    let ranked = runs.map(|(slot, run)| {
        (
            rank_of_victim(ledger, run),
            Reverse(run.since),
            run.id,
            slot,
        )
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_unstable();
    for (.., id, slot) in ranked {
        let Some(position) = ledger.position(slot, id) else {
            continue;
        };
        let (run, shortfalls) = (&ledger.runs(slot)[position], shortfalls(ledger));
        if shortfalls.is_empty() {
            return true;
        }
        let mut lacking = Each::default();
        for shortfall in &shortfalls {
            lacking[shortfall.measure] |=
                ledger.queues.is_within(run.account.leaf, shortfall.queue);
        }
        if !run.is_stopping()
            && (ledger.queues).may_take(standing, &lacking, run, &mut Losses::default())
        {
            victims.extend(ledger.stop_whole(slot, position));
        }
    }
    shortfalls(ledger).is_empty()
}

/// Spares each victim without which the bid still fits, the dearest first. The victims are marked
/// as stopping, before and after.
fn let_off(eviction: &mut Eviction, bid: &Bid, ledger: &mut Ledger) {
    let gang_of = |run| {
        run_at(ledger, run)
            .map(|it| &it.account)
            .filter(|it| it.is_gang)
            .map(|it| &it.key)
    };
    let gangs = eviction
        .victims
        .chunk_by(|a, b| gang_of(*a).is_some() && gang_of(*a) == gang_of(*b));
    let gangs: Vec<_> = gangs.map(<[_]>::to_vec).collect();
    if !(2..=MAX_RECONSIDERED).contains(&gangs.len()) {
        return;
    }
    let mut slots: Vec<_> = eviction.pins.iter().flatten().copied().collect();
    if bid.unit.account.is_gang {
        let homes = eviction.victims.iter().map(|(slot, _)| *slot);
        slots.extend(homes.filter(|slot| eviction.domain.binary_search(slot).is_ok()));
    }
    slots.sort_unstable();
    slots.dedup();
    for gang in gangs.iter().rev() {
        ledger.set_all_stopping(gang, false);
        let is_within_max = ledger
            .queues
            .shortfalls(&bid.unit.account, &bid.need)
            .is_empty();
        match is_within_max.then(|| bid.unit.fit_among(ledger, &slots, Some(&Run::is_stopping))) {
            Some(Ok(layout)) => {
                eviction.pins = pins_of(&layout, &bid.unit);
                eviction.victims.retain(|victim| !gang.contains(victim));
            }
            _ => ledger.set_all_stopping(gang, true),
        }
    }
}

//! The one eviction routine: which runs on a node must end for a copy to fit there.
//!
//! Every run that may be taken is lifted off the ledger. If the copy does not fit even then, nobody
//! is evicted. Otherwise they are put back, dearest first, and those that cannot be are the victims.
//! So no victim is needless, and none is dearer than it has to be. Because it only asks whether the
//! copy fits, it serves CPU, memory, disk, bandwidth, ports, cores and devices alike.

use std::cmp::Reverse;

use super::fit::{Fit, Need};
use crate::fleet::Slot;
use crate::ledger::{Ledger, Run};

/// What it costs to take a run's room. The caller decides, by priority or by queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Price {
    /// It is stopping already, and only has to be waited for.
    Wait,
    Evict {
        /// Outranks priority. Below 8.
        class: u8,
        priority: i32,
        /// How far its group is past the number of runs that it can spare at once.
        overdrawn: u32,
        /// How many go with it, for a gang goes whole.
        runs: u32,
    },
}

pub(crate) struct Claim<T> {
    /// Positions among the node's runs.
    pub(crate) runs: Vec<(usize, Price)>,
    pub(crate) fit: Fit,
    /// What the caller made of the node without those runs.
    pub(crate) seen: T,
}

/// `price` gives `None` for a run that must stay. Leaves the ledger as it found it.
pub(crate) fn claim<T>(
    ledger: &mut Ledger,
    need: &Need,
    slot: Slot,
    price: impl Fn(&Ledger, &Run) -> Option<Price>,
    look: impl FnOnce(&Ledger) -> T,
) -> Option<Claim<T>> {
    let runs = ledger.runs(slot).iter().enumerate();
    let mut candidates: Vec<_> = runs
        .filter_map(|(position, run)| Some((position, price(ledger, run)?, run.is_lifted())))
        .collect();
    if candidates.len() > 1 {
        let shortfall: Vec<_> = need
            .amounts(ledger, slot)
            .map(|(dimension, amount)| {
                (
                    &ledger.stock(dimension).resource,
                    amount,
                    amount.saturating_sub(ledger.stock(dimension).free[slot]),
                )
            })
            .collect();
        // Of equal price, keep those that do least for the copy, which makes the victims few;
        // then the largest, which makes them small; then the oldest.
        candidates.sort_by_cached_key(|&(position, price, _)| {
            let run = &ledger.runs(slot)[position];
            let devices: i64 = run
                .grant
                .iter()
                .flat_map(|grant| &grant.devices)
                .flat_map(|grant| grant.instances.iter().map(|_| i64::from(grant.share())))
                .sum();
            let (mut help, mut size) = (
                if need.shape.devices.is_empty() {
                    0
                } else {
                    devices
                },
                0,
            );
            for &(resource, amount, missing) in &shortfall {
                help += parts(run.holds(resource).min(missing), missing);
                size += parts(run.holds(resource), amount);
            }
            (Reverse(price), help, Reverse(size), run.since)
        });
    }

    if let Some(rules) = need.rules(ledger) {
        let runs = ledger.runs(slot);
        let is_needed = |at: &usize| {
            let profile = runs[candidates[*at].0].template.profile.as_ref();
            profile.is_some_and(|it| rules.needs(it))
        };
        let peers = (0..candidates.len()).filter(is_needed);
        // The dearest of the peers that it needs stays, unless others do anyway.
        if let Some(dearest) = peers.clone().next()
            && peers.count() >= rules.needed_near(slot)
        {
            candidates.remove(dearest);
        }
    }

    candidates
        .iter()
        .for_each(|&(position, ..)| ledger.set_lifted(slot, position, true));
    let claim = need.fit(ledger, slot).ok().map(|mut fit| {
        let mut runs = Vec::new();
        for &(position, price, _) in &candidates {
            ledger.set_lifted(slot, position, false);
            match need.fit(ledger, slot) {
                Ok(tighter) => fit = tighter,
                Err(_) => {
                    ledger.set_lifted(slot, position, true);
                    runs.push((position, price));
                }
            }
        }
        Claim {
            runs,
            fit,
            seen: look(ledger),
        }
    });
    candidates
        .iter()
        .for_each(|&(position, _, lifted)| ledger.set_lifted(slot, position, lifted));
    claim
}

/// Fractions are compared in thousandths, as shares of devices are.
const PARTS: i64 = 1000;

fn parts(some: i64, whole: i64) -> i64 {
    if whole > 0 {
        (some.saturating_mul(PARTS) / whole).min(i32::MAX.into())
    } else {
        0
    }
}

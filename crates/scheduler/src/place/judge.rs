//! Scoring one node for one shape, with and without eviction.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use muster_model::metrics::{Term, Terms};
use muster_model::scheduler_config::Algorithm;

use super::claimant::Claimant;
use super::evict::Price;
use super::fit::{Fit, Need};
use super::ranking::Merit;
use super::score;
use super::tenant::Policy;
use super::topology::Topology;
use crate::fleet::Slot;
use crate::ledger::Ledger;

pub(super) struct Judge {
    pub(super) need: Need,
    pub(super) topology: Topology,
    /// Where the present copy's predecessors failed.
    pub(super) avoided: Vec<Slot>,
    algorithm: Algorithm,
    packs_gpus: bool,
    affinities: Vec<(Arc<FixedBitSet>, f32)>,
    group_count: u32,
}

/// A node's own terms, and what taking it would cost others.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub(super) terms: Terms,
    cost: u32,
}

impl Verdict {
    #[inline]
    pub(super) fn merit(&self) -> Merit {
        Merit {
            cost: self.cost,
            sum: self.terms.sum(),
            terms: self.terms.count(),
        }
    }
}

impl Judge {
    pub(super) fn new(need: Need, topology: Topology, policy: Policy, ledger: &mut Ledger) -> Self {
        let affinities = need
            .shape
            .affinities
            .iter()
            .map(|(filter, weight)| (ledger.fleet.passing(filter), *weight))
            .collect();
        let group_count = need.shape.task_group().count();
        Self {
            need,
            topology,
            avoided: Vec::new(),
            algorithm: policy.algorithm,
            packs_gpus: policy.algorithm == Algorithm::Binpack && !ledger.mix.weights.is_empty(),
            affinities,
            group_count,
        }
    }

    /// `None` unless the copy fits as things are.
    #[inline]
    pub(super) fn as_is(&self, ledger: &Ledger, slot: Slot) -> Option<Verdict> {
        let fit = self
            .need
            .fit(ledger, slot)
            .ok()
            .filter(|_| self.topology.host_is_open(slot))?;
        let mut packing = score::fit(self.algorithm, fit);
        if self.packs_gpus
            && let Some(effect) = self.need.effect_on_gpus(ledger, slot)
        {
            packing = score::fit_beside_gpus(packing, effect);
        }
        Some(Verdict {
            terms: self.terms(slot, fit, packing),
            cost: 0,
        })
    }

    /// `None` unless the copy fits once some runs have ended.
    pub(super) fn evicting(
        &self,
        ledger: &mut Ledger,
        slot: Slot,
        claimant: &Claimant,
    ) -> Option<Verdict> {
        if !self.topology.host_is_open(slot) {
            return None;
        }
        let claim = claimant.claim(ledger, &self.need, (slot, true), |_| ())?;
        let (mut dearest, mut sum, mut victims, mut oldest) = ((0, 0), 0i32, 0u32, ledger.now);
        let mut gangs = Vec::new();
        for (position, price) in claim.runs {
            let Price::Evict {
                class,
                priority,
                runs,
                ..
            } = price
            else {
                continue;
            };
            let run = &ledger.runs(slot)[position];
            if !gangs.contains(&&run.account.key) {
                gangs.extend(run.account.is_gang.then_some(&run.account.key));
                (dearest, oldest) = (dearest.max((class, priority)), oldest.min(run.since));
                (sum, victims) = (sum.saturating_add(priority), victims.saturating_add(runs));
            }
        }
        let mut terms = self.terms(slot, claim.fit, score::fit(self.algorithm, claim.fit));
        if victims > 0 && claimant.reclaims() {
            // Between queues nothing counts but how much work would be lost.
            terms = Terms::default();
            terms.set(Term::Preemption, score::youth(ledger.now - oldest));
        } else if victims > 0 {
            terms.set(Term::Preemption, score::preemption(dearest.1, sum));
        }
        // The dearest victim decides, then their number. Classes fit in 3 bits, priorities in 15.
        let (class, priority) = (u32::from(dearest.0), dearest.1.unsigned_abs());
        Some(Verdict {
            terms,
            cost: (class << 29) | (priority << 14) | victims.min((1 << 14) - 1),
        })
    }

    #[inline]
    fn terms(&self, slot: Slot, fit: Fit, packing: f32) -> Terms {
        let mut terms = Terms::default();
        terms.set(Term::Fit, packing);
        let present = self.topology.group_runs_on(slot);
        if present > 0 {
            terms.set(
                Term::AntiAffinity,
                score::anti_affinity(present, self.group_count),
            );
        }
        if self.avoided.contains(&slot) {
            terms.set(Term::ReschedulePenalty, score::RESCHEDULE_PENALTY);
        }
        if !self.affinities.is_empty() {
            let matched = self
                .affinities
                .iter()
                .filter(|(nodes, _)| nodes.contains(slot));
            terms.set(
                Term::Affinity,
                matched.fold(0.0, |sum, (_, weight)| sum + weight),
            );
        }
        if let Some(affinity) = fit.device_affinity {
            terms.set(Term::Devices, affinity);
        }
        terms
    }
}

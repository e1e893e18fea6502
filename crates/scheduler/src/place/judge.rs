//! Scoring one node for one shape, with and without eviction.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use muster_model::metrics::{Term, Terms};
use muster_model::scheduler_config::Algorithm;

use super::claimant::Claimant;
use super::evict::Price;
use super::fit::{Fit, Need};
use super::preferences::Preferences;
use super::ranking::Merit;
use super::score;
use super::tenant::Policy;
use super::topology::Topology;
use crate::count_of;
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
    /// Present if the shape has a profile.
    preferences: Option<Preferences>,
    /// Those that any run has, in order.
    priorities: OnceCell<Vec<i32>>,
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
            preferences: (need.shape.profile.as_ref())
                .map(|profile| Preferences::new(profile, &mut ledger.fleet)),
            priorities: OnceCell::new(),
            need,
            topology,
            avoided: Vec::new(),
            algorithm: policy.algorithm,
            packs_gpus: policy.algorithm == Algorithm::Binpack && !ledger.mix.weights.is_empty(),
            affinities,
            group_count,
        }
    }

    /// Whether the nodes that have none of the group's runs would score the same for like work of any
    /// job, and at any time at which they held the same.
    pub(super) fn is_impartial(&self) -> bool {
        let has_preferences = !self.affinities.is_empty() || self.topology.has_zones();
        !has_preferences && !self.packs_gpus && self.need.shape.devices.is_empty()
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
            terms: self.terms(ledger, slot, fit, packing),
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
        let (mut dearest, mut sum, mut victims, mut oldest) =
            ((0, i32::MIN), 0i32, 0u32, ledger.now);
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
        let packing = score::fit(self.algorithm, claim.fit);
        let mut terms = self.terms(ledger, slot, claim.fit, packing);
        if victims > 0 && claimant.reclaims() {
            // Between queues nothing counts but how much work would be lost.
            terms = Terms::default();
            terms.set(Term::Preemption, score::youth(ledger.now - oldest));
        } else if victims > 0 {
            terms.set(Term::Preemption, score::preemption(dearest.1, sum));
        }
        // The dearest victim decides, then their number. Classes fit in 3 bits, priorities in 15.
        let (class, priority) = match victims {
            0 => (0, 0),
            _ => (u32::from(dearest.0), self.rank_of(dearest.1, ledger)),
        };
        Some(Verdict {
            terms,
            cost: (class << 29) | (priority << 14) | victims.min((1 << 14) - 1),
        })
    }

    /// A priority in 15 bits. That of a job fits as it is, but that of a guest may be any number.
    fn rank_of(&self, priority: i32, ledger: &Ledger) -> u32 {
        if self.preferences.is_none() {
            return priority.unsigned_abs();
        }
        let all = self.priorities.get_or_init(|| {
            let each = ledger.all_runs().map(|(_, run)| run.template.priority());
            let mut all = BTreeSet::new();
            all.extend(each);
            all.into_iter().collect()
        });
        count_of(all.partition_point(|it| *it < priority)).min((1 << 15) - 1)
    }

    #[inline]
    fn terms(&self, ledger: &Ledger, slot: Slot, fit: Fit, packing: f32) -> Terms {
        let mut terms = Terms::default();
        terms.set(Term::Fit, packing);
        if let Some(preferences) = &self.preferences
            && let Some(rules) = self.need.rules(ledger)
        {
            preferences.add_terms(rules, slot, &mut terms);
            return terms;
        }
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

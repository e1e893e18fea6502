//! Scoring one node for one shape, with and without eviction.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use muster_model::id::JobKey;
use muster_model::metrics::{Term, Terms};
use muster_model::scheduler_config::Algorithm;

use super::evict::{self, Price};
use super::fit::{Fit, Need};
use super::ranking::Merit;
use super::score;
use super::tenant::Policy;
use super::topology::Topology;
use crate::fleet::Slot;
use crate::ledger::{Ledger, Run};

/// A victim's priority is at least this much below its claimant's.
const PRIORITY_GAP: i32 = 10;

/// Who wants room, which decides whose room it may take.
#[derive(Clone)]
pub(crate) struct Claimant {
    pub(crate) job: JobKey,
    pub(crate) priority: i32,
    /// How many runs it has evicted so far from each job's groups.
    pub(crate) evicted: HashMap<(JobKey, usize), u32>,
}

impl Claimant {
    /// Its own stopping runs, which are lifted, it may always wait for.
    pub(crate) fn price(&self, run: &Run, evicting: bool) -> Option<Price> {
        let template = &run.template;
        if run.is_lifted() || (evicting && run.stopping) {
            return Some(Price::Wait);
        }
        let priority = template.job.priority();
        if !evicting
            || self.priority - priority < PRIORITY_GAP
            || template.key == self.job
            || !template.job.is_preemptible()
        {
            return None;
        }
        let spare = template
            .task_group()
            .migrate
            .as_ref()
            .map_or(0, |migrate| migrate.max_parallel());
        let evicted = if self.evicted.is_empty() {
            None
        } else {
            self.evicted.get(&(template.key.clone(), template.group))
        };
        let overdrawn = evicted
            .filter(|_| spare > 0)
            .map_or(0, |evicted| (evicted + 1).saturating_sub(spare));
        Some(Price::Evict {
            priority,
            overdrawn,
        })
    }
}

pub(super) struct Judge {
    pub(super) need: Need,
    pub(super) topology: Topology,
    /// Where the present copy's predecessors failed.
    pub(super) avoided: Vec<Slot>,
    algorithm: Algorithm,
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
        Some(Verdict {
            terms: self.terms(slot, fit),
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
        let claim = evict::claim(
            ledger,
            &self.need,
            slot,
            |run| claimant.price(run, true),
            |_| (),
        )?;
        let (mut highest, mut sum, mut victims) = (0, 0i32, 0u32);
        for (_, price) in claim.runs {
            if let Price::Evict { priority, .. } = price {
                (highest, sum, victims) = (
                    highest.max(priority),
                    sum.saturating_add(priority),
                    victims + 1,
                );
            }
        }
        let mut terms = self.terms(slot, claim.fit);
        if victims > 0 {
            terms.set(Term::Preemption, score::preemption(highest, sum));
        }
        // The lowest priority decides, then the fewest victims. Priorities fit in 15 bits.
        Some(Verdict {
            terms,
            cost: (highest.unsigned_abs() << 16) | victims.min(u16::MAX.into()),
        })
    }

    #[inline]
    fn terms(&self, slot: Slot, fit: Fit) -> Terms {
        let mut terms = Terms::default();
        terms.set(Term::Fit, score::fit(self.algorithm, fit));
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

//! Choosing the best of all nodes for each copy of an ask, and charging it there.

mod claimant;
mod devices;
mod dice;
mod evict;
mod fit;
mod judge;
mod likeness;
mod packer;
mod preferences;
mod ranking;
mod score;
mod shelf;
mod tenant;
mod topology;
mod unit;

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use muster_model::allocation::{Origin, Placement, StopReason, Template};
use muster_model::id::{AllocId, NodeId};
use muster_model::metrics::{Metrics, NodeScore, Term};
use muster_state::Stop;

pub(crate) use claimant::{Claimant, Reach, rank_of_victim};
pub(crate) use dice::Dice;
use dice::Series;
use evict::Price;
pub(crate) use fit::{Lack, Need};
use judge::{Judge, Verdict};
pub(crate) use likeness::Likeness;
use ranking::Ranking;
use shelf::Label;
pub(crate) use shelf::Shelf;
pub(crate) use tenant::Tenant;
use topology::Topology;
pub(crate) use unit::{Layout, Part, Unit, forecast};

use crate::ask::Wish;
use crate::fleet::{self, Feasible, Slot};
use crate::ledger::Ledger;
use crate::shape::Shape;

/// How many nodes' scores an allocation keeps.
const RECORDED_SCORES: usize = 3;
/// Ranking afresh is quicker than scoring more than one node in this many again.
const RESCORED_PART: usize = 2;

/// Places copies of one shape. The job's stopping runs are lifted off the ledger while it lives.
pub(crate) struct Placer<'a> {
    ledger: &'a mut Ledger,
    tenant: &'a mut Tenant,
    feasible: Arc<Feasible>,
    judge: Judge,
    /// Without and with eviction. Each is built when first needed.
    rankings: [Option<Ranking>; 2],
    /// Where runs have come or gone since the rankings were last used, which the rules of a profile
    /// may feel on other nodes; and those rules' horizon at that time.
    stirred: Vec<Slot>,
    horizon: u64,
    series: Series,
    /// How many nodes it has scored in making rankings.
    pub(crate) scored: usize,
    /// The runs that it has evicted, in that order.
    pub(crate) victims: Vec<(Slot, AllocId)>,
}

impl<'a> Placer<'a> {
    pub(crate) fn new(ledger: &'a mut Ledger, tenant: &'a mut Tenant, shape: Arc<Shape>) -> Self {
        let mut feasible = ledger.fleet.feasible(&shape.filters);
        if let Some(domain) = &tenant.domain {
            feasible = Arc::new(Feasible {
                slots: &feasible.slots & domain,
                metrics: feasible.metrics.clone(),
            });
        }
        let topology = Topology::new(&shape, &tenant.residents, &mut ledger.fleet);
        let judge = Judge::new(Need::new(shape, ledger), topology, tenant.policy, ledger);
        let mut placer = Self {
            ledger,
            tenant,
            feasible,
            judge,
            rankings: [None, None],
            stirred: Vec::new(),
            horizon: 0,
            series: Series::default(),
            scored: 0,
            victims: Vec::new(),
        };
        placer.lift_stopping(true);
        placer
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        self.ledger
    }

    fn lift_stopping(&mut self, lifted: bool) {
        self.tenant.stopping.retain(|&(node, id)| {
            let found = self.ledger.find(node, id);
            found
                .inspect(|&(slot, position)| self.ledger.set_lifted(slot, position, lifted))
                .is_some()
        });
    }

    /// Places and charges one copy, adding to `stops` what has to end for it. Changes nothing if it
    /// finds no room.
    pub(crate) fn place(
        &mut self,
        wish: &Wish,
        template: &Arc<Template>,
        dice: &mut Dice,
        stops: &mut Vec<Stop>,
    ) -> Option<Placement> {
        let succession = wish.succeeds.as_deref();
        let replaced = succession.filter(|_| wish.frees_room());
        let replaced = replaced.and_then(|succession| {
            self.ledger
                .find(succession.previous.node(), succession.previous.id())
        });
        let was_stopping =
            replaced.is_some_and(|(slot, position)| self.ledger.runs(slot)[position].is_stopping());
        if let Some((slot, position)) = replaced {
            self.vacate(slot, position, true);
        }
        let failures = succession
            .iter()
            .flat_map(|succession| &succession.reschedules);
        self.avoid(
            failures
                .filter_map(|failure| self.ledger.fleet.slot(failure.node))
                .collect(),
        );

        let placement = self.choose(wish).and_then(|(slots, evicting)| {
            self.settle(wish, &slots, evicting, template, dice, stops)
        });

        self.avoid(Vec::new());
        if let Some((slot, position)) = replaced.filter(|_| placement.is_none()) {
            self.vacate(slot, position, false);
            self.ledger.set_stopping(slot, position, was_stopping);
        }
        if let Some(succession) = succession.filter(|_| placement.is_some()) {
            let previous = &succession.previous;
            stops.extend(
                succession
                    .stop
                    .map(|reason| Stop::new(previous.id(), reason)),
            );
            self.tenant
                .stopping
                .extend(replaced.map(|_| (previous.node(), previous.id())));
        }
        placement
    }

    /// Treats one of the group's own runs as stopping, or again as not.
    fn vacate(&mut self, slot: Slot, position: usize, vacated: bool) {
        self.ledger.set_stopping(slot, position, vacated);
        self.ledger.set_lifted(slot, position, vacated);
        self.count(slot, if vacated { -1 } else { 1 });
    }

    fn count(&mut self, slot: Slot, change: i32) {
        let node = self.ledger.fleet.node(slot).id();
        self.tenant
            .residents
            .add(self.judge.need.shape.task_group().name(), node, change);
        self.judge.topology.add(slot, change);
        self.stir(slot);
    }

    /// Takes note that a node's runs have changed.
    fn stir(&mut self, slot: Slot) {
        if self.judge.need.shape.profile.is_some() {
            self.stirred.push(slot);
        }
        self.rescore(slot);
    }

    fn rescore_neighbours(&mut self) {
        let Some(rules) = self.judge.need.rules(self.ledger) else {
            return;
        };
        let (horizon, width) = (rules.horizon(), self.ledger.fleet.width());
        let stirred = self.stirred.drain(..);
        let neighbours: FixedBitSet = stirred.flat_map(|it| rules.neighbours(it)).collect();
        if std::mem::replace(&mut self.horizon, horizon) != horizon
            || neighbours.count_ones(..) > width / RESCORED_PART
        {
            self.rankings = [None, None];
        } else {
            neighbours.ones().for_each(|slot| self.rescore(slot));
        }
    }

    fn avoid(&mut self, slots: Vec<Slot>) {
        let before = std::mem::replace(&mut self.judge.avoided, slots.clone());
        before
            .into_iter()
            .chain(slots)
            .for_each(|slot| self.rescore(slot));
    }

    fn rescore(&mut self, slot: Slot) {
        for evicting in [false, true] {
            if self.rankings[usize::from(evicting)].is_some() {
                let merit = self.verdict(slot, evicting).map(|verdict| verdict.merit());
                if let Some(ranking) = &mut self.rankings[usize::from(evicting)] {
                    ranking.update(slot, merit, &self.judge.topology);
                }
            }
        }
    }

    fn verdict(&mut self, slot: Slot, evicting: bool) -> Option<Verdict> {
        match (self.feasible.slots.contains(slot), evicting) {
            (false, _) => None,
            (true, false) => self.judge.as_is(self.ledger, slot),
            (true, true) => self
                .judge
                .evicting(self.ledger, slot, &self.tenant.claimant),
        }
    }

    /// The best few nodes, and whether they need eviction, which is tried only when nothing fits.
    fn choose(&mut self, wish: &Wish) -> Option<(Vec<Slot>, bool)> {
        let sticky = self
            .judge
            .need
            .shape
            .task_group()
            .ephemeral_disk()
            .is_sticky();
        let home = wish
            .succeeds
            .as_ref()
            .filter(|_| sticky)
            .map(|succession| succession.previous.node());
        let first = wish
            .node
            .or(home)
            .and_then(|node| self.ledger.fleet.slot(node));
        for evicting in [false, true]
            .into_iter()
            .take(1 + usize::from(self.tenant.claimant.evicts()))
        {
            if let Some(slot) = first
                && self.verdict(slot, evicting).is_some()
                && self.judge.topology.zone_is_open(slot)
            {
                return Some((vec![slot], evicting));
            }
            if wish.node.is_none() {
                let mut best = self.best(evicting);
                // Each victim leaves its queue less to lose, on whichever node.
                while evicting
                    && self.tenant.claimant.reclaims()
                    && let Some(&slot) = best.first()
                {
                    self.rescore(slot);
                    best = self.best(evicting);
                    if best.first() == Some(&slot) {
                        break;
                    }
                }
                if !best.is_empty() {
                    return Some((best, evicting));
                }
            }
        }
        None
    }

    /// `None` unless other searches could use its ranking. Also gives the nodes that it has scored
    /// otherwise than they would.
    fn label(&self) -> Option<(Label, Vec<Slot>)> {
        (self.judge.is_impartial() && self.tenant.domain.is_none()).then_some(())?;
        let (shape, fleet) = (&self.judge.need.shape, &self.ledger.fleet);
        let label = Label {
            likeness: Likeness::of(shape)?,
            feasible: self.feasible.clone(),
            algorithm: self.tenant.policy.algorithm,
        };
        let homes = self.tenant.residents.homes(shape.task_group().name());
        let limit = fleet.width().div_ceil(RESCORED_PART * 2) + 1;
        let mut biased: Vec<_> = homes
            .filter_map(|it| fleet.slot(it))
            .take(limit + 1)
            .collect();
        biased.extend(&self.judge.avoided);
        (biased.len() <= limit).then_some((label, biased))
    }

    fn take_ranking_from_shelf(&mut self) -> Option<()> {
        let (label, biased) = self.label()?;
        let (ranking, stale) = self.ledger.shelf.take(&label)?;
        self.rankings[0] = Some(ranking);
        self.scored += stale.len() + biased.len();
        stale
            .into_iter()
            .chain(biased)
            .for_each(|it| self.rescore(it));
        Some(())
    }

    fn best(&mut self, evicting: bool) -> Vec<Slot> {
        self.rescore_neighbours();
        if !evicting && self.rankings[0].is_none() {
            self.take_ranking_from_shelf();
        }
        let Self {
            ledger,
            tenant,
            feasible,
            judge,
            rankings,
            scored,
            ..
        } = self;
        let ranking = rankings[usize::from(evicting)].get_or_insert_with(|| {
            let (width, slots) = (ledger.fleet.width(), feasible.slots.ones());
            *scored += width;
            if evicting {
                let merits = slots.filter_map(|slot| {
                    Some((
                        slot,
                        judge.evicting(ledger, slot, &tenant.claimant)?.merit(),
                    ))
                });
                Ranking::new(width, &judge.topology, merits)
            } else {
                Ranking::new(
                    width,
                    &judge.topology,
                    slots.filter_map(|slot| Some((slot, judge.as_is(ledger, slot)?.merit()))),
                )
            }
        });
        ranking.best(RECORDED_SCORES, &judge.topology)
    }

    /// Charges the copy to the first of `slots`.
    fn settle(
        &mut self,
        wish: &Wish,
        slots: &[Slot],
        evicting: bool,
        template: &Arc<Template>,
        dice: &mut Dice,
        stops: &mut Vec<Stop>,
    ) -> Option<Placement> {
        let (slot, scores) = (
            slots[0],
            slots
                .iter()
                .filter_map(|slot| self.node_score(*slot, evicting))
                .collect(),
        );
        let (need, claimant) = (&self.judge.need, &self.tenant.claimant);
        let grant = |ledger: &Ledger| need.grant(ledger, slot, || dice.port());
        let claim = if evicting || !self.tenant.stopping.is_empty() || wish.succeeds.is_some() {
            let claim = claimant.claim(self.ledger, need, (slot, evicting), grant)?;
            (claim.runs, claim.seen)
        } else {
            (Vec::new(), { grant }(self.ledger))
        };
        let (taken, grant) = (claim.0, claim.1.ok()?.map(Arc::new));

        let id = dice.allocation_id(&mut self.series);
        let mut origin = wish
            .succeeds
            .as_ref()
            .map_or_else(Origin::default, |succession| Origin {
                previous: Some(succession.previous.id()),
                reschedules: succession.reschedules.clone(),
                ..Origin::default()
            });
        for (position, price) in taken {
            let run = self.ledger.runs(slot)[position].id;
            origin.waits_for.push(run);
            if price != Price::Wait {
                origin.preempted.push(run);
                self.evict(slot, position, id, stops);
            }
        }
        self.ledger.charge(slot, id, template, grant.clone());
        self.count(slot, 1);
        let origin = (origin != Origin::default()).then(|| Arc::new(origin));
        Some(Placement {
            id,
            index: wish.index,
            node: self.ledger.fleet.node(slot).id(),
            grant,
            origin,
            scores,
        })
    }

    /// Stops a run, and the rest of its gang.
    fn evict(&mut self, slot: Slot, position: usize, by: AllocId, stops: &mut Vec<Stop>) {
        let (run, claimant) = (&self.ledger.runs(slot)[position], &mut self.tenant.claimant);
        let (grace, reason) = (claimant.grace(self.ledger, run), StopReason::Preempted(by));
        let group = (run.template.key.clone(), run.template.group);
        *claimant.evicted.entry(group).or_default() += 1;
        for (home, id) in self.ledger.stop_whole(slot, position) {
            stops.push(Stop { id, reason, grace });
            self.victims.push((home, id));
            if home != slot {
                self.stir(home);
            }
        }
    }

    fn node_score(&mut self, slot: Slot, evicting: bool) -> Option<NodeScore> {
        let mut terms = self.verdict(slot, evicting)?.terms;
        if let Some(spread) = self.judge.topology.spread(slot) {
            terms.set(Term::Spread, spread);
        }
        Some(NodeScore {
            node: self.ledger.fleet.node(slot).id(),
            terms,
        })
    }

    /// Whether a filter or `distinct_property` rules a node out. A system job passes over such nodes in silence.
    pub(crate) fn is_ruled_out(&self, node: NodeId) -> bool {
        self.ledger.fleet.slot(node).is_none_or(|slot| {
            !self.feasible.slots.contains(slot) || self.judge.topology.broken(slot).next().is_some()
        })
    }

    /// Adds to `metrics` why there is no room on one node, or with `None` on any.
    pub(crate) fn explain(&self, node: Option<NodeId>, metrics: &mut Metrics) {
        let (fleet, need) = (&self.ledger.fleet, &self.judge.need);
        let mut explain = |slot: Slot| {
            let node = fleet.node(slot);
            if let Some((rule, count)) = self.judge.topology.broken(slot).next() {
                let reason = match (&rule.property, count) {
                    (None, _) => "distinct_hosts".to_owned(),
                    (Some(property), None) => format!("missing property {property:?}"),
                    (Some(property), Some(count)) => {
                        let value = fleet::resolve(property, &node.fingerprint).unwrap_or_default();
                        format!("distinct_property: {property}={value} used by {count} allocs")
                    }
                };
                fleet::count_filtered(metrics, node, &reason);
            } else if let Err(lack) = need.fit(self.ledger, slot) {
                let count = match lack {
                    Lack::Rule(_) => fleet::count_filtered,
                    _ => fleet::count_exhausted,
                };
                count(metrics, node, &need.describe(lack, self.ledger));
            }
        };
        match node {
            Some(node) => fleet.slot(node).into_iter().for_each(&mut explain),
            None => self.feasible.slots.ones().for_each(&mut explain),
        }
    }
}

impl Drop for Placer<'_> {
    fn drop(&mut self) {
        if let Some(ranking) = self.rankings[0].take().filter(|it| !it.is_cluttered())
            && let Some((label, biased)) = self.label()
        {
            self.ledger.shelf.put(label, ranking, biased);
        }
        self.lift_stopping(false);
    }
}

//! What a blocked workload is waiting for, and whether it is worth waking.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::queue::Submitter;
use muster_model::time::{Span, Timestamp};

use crate::fit::{Signature, Unit};
use crate::ids::{QueueId, ResourceId, Slot, WorkloadId};
use crate::ledger::Ledger;
use crate::nodes::Filter;
use crate::preemption::{Preemptor, ReclaimRights};
use crate::queues::{LimitCheck, Queues, Rule};
use crate::reservations::{FreedRoom, Reservations};
use crate::resources::{Amounts, Quantities};
use crate::workload::{Class, Gang};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Room,
    Limit(LimitCheck),
    /// There is room, but it is kept for this workload.
    Reserved(WorkloadId),
}

/// Some units of one kind that could not start.
pub(crate) struct Unmet {
    pub(crate) unit: Arc<Unit>,
    pub(crate) units: u32,
    /// Its copies were tried together, and not one by one.
    pub(crate) is_whole: bool,
    /// What the next one would add to its queue, given the runs that it replaces.
    pub(crate) need: Amounts,
    /// What the live runs have that the next one would stop.
    pub(crate) replaced: Amounts,
    /// Whether a copy would take the place of one of its workload's runs, and so have that room too.
    pub(crate) replaces: bool,
    /// It has its own node or brings its own room, so that reservations are not its concern.
    pub(crate) is_exempt: bool,
    pub(crate) obstacle: Obstacle,
    /// The revision of the fleet in which it could never fit, if that is so.
    pub(crate) hopeless_in: Option<u64>,
    /// Its unit's [`Unit::peers_revision`] when no node had room for it.
    pub(crate) peers_revision: u64,
}

/// What is being offered to the blocked workloads, one after another.
#[derive(Default)]
pub(crate) struct Offer {
    pub(crate) room: FreedRoom,
    /// Those that have a right to reclaim get a turn, whether or not they find room.
    pub(crate) invites_reclaim: bool,
}

pub struct Blocked {
    /// Never empty.
    pub(crate) unmet: Vec<Unmet>,
    pub(crate) preemptor: Preemptor,
    pub(crate) since: Timestamp,
}

/// All that decides whether a workload of one leaf takes an offer.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct EquivalenceClass {
    filters: Vec<Filter>,
    signature: Signature,
    /// With its number of members.
    gang: Option<(Gang, u32)>,
    quota: Quantities,
    duration: Option<Span>,
    priority: i32,
    evicts: bool,
    evicts_by_priority: bool,
    evicts_long_runs: bool,
    class: Class,
    user: String,
    groups: Vec<String>,
}

/// What holds some units back, without the amounts, which change all the time.
#[derive(PartialEq)]
pub(crate) struct BlockedReason {
    is_hopeless: bool,
    limit: Option<(Rule, QueueId, ResourceId)>,
    holder: Option<WorkloadId>,
}

impl Unmet {
    pub(crate) fn reason(&self) -> BlockedReason {
        let (limit, holder) = match &self.obstacle {
            Obstacle::Room => (None, None),
            Obstacle::Limit(check) => (
                Some((check.rule.clone(), check.queue, check.resource)),
                check.held_for.clone(),
            ),
            Obstacle::Reserved(holder) => (None, Some(holder.clone())),
        };
        BlockedReason {
            is_hopeless: self.is_hopeless(),
            limit,
            holder,
        }
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.hopeless_in.is_some()
    }

    pub(crate) fn lacks_only_room(&self) -> bool {
        !self.is_hopeless() && !matches!(self.obstacle, Obstacle::Limit(_))
    }

    /// The limit that its next unit would break now, by itself or beside the room that is held there.
    pub(crate) fn violation(
        &self,
        ledger: &Ledger,
        reservations: &Reservations,
    ) -> Option<LimitCheck> {
        match self.is_exempt {
            true => ledger.queues.violation(&self.unit.account, &self.need),
            false => reservations.violation(&self.unit, &self.need, ledger),
        }
    }

    /// Whether room that is held for another is all that it lacks.
    fn is_behind_another(&self) -> bool {
        match &self.obstacle {
            Obstacle::Room => false,
            Obstacle::Limit(check) => check.held_for.is_some(),
            Obstacle::Reserved(_) => true,
        }
    }

    /// Work that fits lacks nothing, and so may pass another's room only if it is owed on every resource that counts.
    pub(crate) fn has_to_stay_behind(&self, queues: &Queues) -> bool {
        self.is_behind_another()
            && queues
                .owed(self.unit.account.leaf, &self.unit.size)
                .is_none()
    }

    /// Whether other queues have what it lacks.
    pub(crate) fn could_be_given(&self) -> bool {
        let leaf = self.unit.account.leaf;
        !self.is_hopeless()
            && match &self.obstacle {
                Obstacle::Limit(check) => {
                    (check.is_shared(leaf) || check.held_for.is_some()) && !check.is_outright()
                }
                _ => true,
            }
    }

    /// All that it asks for.
    pub(crate) fn size(&self) -> Amounts {
        self.unit.size.times(self.units.into())
    }

    /// What it adds to its queue's demand: not what could never fit, or what the queue's own rules
    /// would hold back.
    pub(crate) fn demand(&self, queues: &Queues) -> Amounts {
        if !self.could_be_given() {
            return Amounts::default();
        }
        let allowed = queues.allowance(&self.unit.account, &self.unit.size).max(1);
        self.unit.size.times(allowed.min(self.units.into()))
    }

    pub(crate) fn reclaim_rights(
        &self,
        ledger: &Ledger,
        since: Timestamp,
    ) -> Option<ReclaimRights> {
        if !self.could_be_given() {
            return None;
        }
        let delay = (ledger.queues[self.unit.account.leaf].properties).preemption_delay();
        ReclaimRights::of(
            (&self.unit, &self.replaced),
            ledger.now >= since + delay,
            &ledger.queues,
        )
    }

    /// May say yes wrongly, for it leaves some things to the search; never no. `offered` is `None`
    /// for all nodes.
    pub(crate) fn has_room(
        &self,
        preemptor: &Preemptor,
        ledger: &mut Ledger,
        offered: Option<&BTreeSet<Slot>>,
    ) -> bool {
        let unit = &self.unit;
        if !preemptor.evicts() && !unit.is_within_free_room(ledger) {
            return false;
        }
        let some_copy_fits = unit.parts.iter().any(|part| {
            let requirements = &part.requirements;
            let filters = &requirements.shape.filters;
            let fits = |slot, ledger: &mut Ledger| {
                preemptor.could_take(ledger, requirements, slot, self.replaces)
            };
            match offered {
                Some(slots) => (ledger.fleet.feasible_among(filters, slots).into_iter())
                    .any(|slot| fits(slot, ledger)),
                None => {
                    (ledger.fleet.feasible(filters).slots.iter()).any(|slot| fits(slot, ledger))
                }
            }
        });
        some_copy_fits && (!unit.is_gang() || preemptor.could_take_all(ledger, unit))
    }

    /// Says whether it could now start, and if not brings its obstacle up to date. If it could, it may be asked again
    /// before it has had its turn, and has to answer the same.
    fn is_clear(
        &mut self,
        preemptor: &Preemptor,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
        freed: &FreedRoom,
    ) -> bool {
        let peers_revision = self.unit.peers_revision(ledger);
        let peers_moved = peers_revision != self.peers_revision;
        if (self.hopeless_in).is_some_and(|then| then != ledger.fleet_revision || peers_moved) {
            self.hopeless_in = (!self.unit.could_ever_fit(ledger)).then_some(ledger.fleet_revision);
        }
        if let Some(check) = self.violation(ledger, reservations) {
            self.obstacle = Obstacle::Limit(check);
            return preemptor.could_free_quota((&self.unit, &self.need), ledger)
                && self.has_room(preemptor, ledger, None);
        }
        if !self.is_exempt
            && let Some(head) = reservations.head_of_line(&self.unit, &ledger.queues)
        {
            if !matches!(&self.obstacle, Obstacle::Reserved(holder) if holder == head) {
                self.obstacle = Obstacle::Reserved(head.clone());
            }
            return false;
        }
        // It has passed over whatever was offered while a limit held it.
        let was_held = matches!(self.obstacle, Obstacle::Limit(_));
        let offered = Some(&freed.slots).filter(|_| !freed.everywhere && !was_held && !peers_moved);
        if !self.has_room(preemptor, ledger, offered) {
            self.peers_revision = peers_revision;
            if was_held {
                self.obstacle = Obstacle::Room;
            }
            return false;
        }
        if self.is_exempt {
            return true;
        }
        let mut trial = ledger.begin();
        let holder = reservations.impose(&self.unit, &mut trial);
        let Some(holder) = holder.filter(|_| !self.has_room(preemptor, &mut trial, offered)) else {
            return true;
        };
        self.obstacle = Obstacle::Reserved(holder);
        false
    }
}

impl Blocked {
    pub(crate) fn id(&self) -> &WorkloadId {
        &self.preemptor.id
    }

    pub(crate) fn first(&self) -> &Unmet {
        &self.unmet[0]
    }

    pub(crate) fn leaf(&self) -> QueueId {
        self.first().unit.account.leaf
    }

    /// Since when it has had work that could not start.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    /// For a workload whose copies are all alike: more of them, or fewer, would fail as these did.
    pub fn set_copies(&mut self, copies: u32) {
        self.unmet[0].units = copies;
    }

    pub(crate) fn demand(&self, queues: &Queues) -> Amounts {
        self.unmet.iter().map(|unmet| unmet.demand(queues)).sum()
    }

    /// Makes what it waits for its workload's part of its queue's demand.
    pub fn count_as_demand(&self, queues: &mut Queues) {
        queues.set_pending(self.id(), Some((self.leaf(), self.demand(queues))));
    }

    /// Whether one of its own runs may keep it off other nodes than the run's own.
    pub fn is_limited_by_zone(&self) -> bool {
        let shapes = self.unmet.iter().flat_map(|unmet| unmet.unit.shapes());
        let mut rules = shapes.flat_map(|shape| &shape.distinct);
        rules.any(|rule| rule.property.is_some())
    }

    /// `None` for a workload that is like no other, as is one that has runs of its own to reckon with.
    pub(crate) fn equivalence_class(&self, ledger: &Ledger) -> Option<EquivalenceClass> {
        let queues = &ledger.queues;
        let [unmet] = &self.unmet[..] else {
            return None;
        };
        let (unit, preemptor) = (&unmet.unit, &self.preemptor);
        let is_special = unit.parts.len() > 1
            || unmet.replaces
            || unmet.is_exempt
            || ledger.restrictions.single_out(self.id())
            || queues.seesaws.forbids_partial_claim(self.id());
        if is_special || unmet.need != unit.size || queues.has_runs(self.id()) {
            return None;
        }
        let shape = unit.shapes().next()?;
        let Submitter { user, groups } = &unit.workload().membership.as_ref()?.submitter;
        Some(EquivalenceClass {
            signature: Signature::of(shape)?,
            gang: (unit.workload().policy.gang.clone()).map(|gang| (gang, unit.copies())),
            filters: shape.filters.clone(),
            quota: shape.template.quota.clone(),
            duration: unit.duration(),
            priority: preemptor.priority,
            evicts: preemptor.evicts(),
            evicts_by_priority: preemptor.evicts_by_priority(),
            evicts_long_runs: preemptor.evicts_long_runs,
            class: unit.account.class(),
            user: user.clone(),
            groups: groups.clone(),
        })
    }

    /// Whether it has a right to reclaim, if it has waited `since` then.
    pub(crate) fn may_reclaim(&self, ledger: &Ledger, since: Timestamp) -> bool {
        (self.unmet.iter()).any(|unmet| unmet.reclaim_rights(ledger, since).is_some())
    }

    /// The deepest queue at which any of it is owed.
    pub(crate) fn owed_at(&self, queues: &Queues) -> Option<QueueId> {
        let units = (self.unmet.iter())
            .filter(|unmet| !unmet.is_hopeless() && !unmet.unit.account.class().is_revocable);
        let owed = units.filter_map(|unmet| queues.owed(self.leaf(), &unmet.unit.size));
        // Children come after their parents.
        owed.map(|(queue, _)| queue).max()
    }

    /// Has it hold room, on nodes or under a limit, if any is to be had; and takes away what it has no use for.
    pub(crate) fn seek_reservation(&self, reservations: &mut Reservations, ledger: &mut Ledger) {
        let mut hopeful = self
            .unmet
            .iter()
            .filter(|unmet| !unmet.is_hopeless() && !unmet.is_exempt);
        if let Some(unmet) = hopeful.clone().find(|unmet| unmet.lacks_only_room()) {
            return reservations.consider(&unmet.unit, ledger);
        }
        reservations.release_nodes(self.id());
        match hopeful.next().map(|unmet| (unmet, &unmet.obstacle)) {
            Some((unmet, Obstacle::Limit(check))) if check.held_for.is_none() => {
                reservations.consider_under(check, &unmet.unit, &unmet.need, ledger);
            }
            Some(_) => (),
            None => reservations.release_limits(self.id()),
        }
    }

    /// For checks: whether a limit or a lack of room keeps it from the offer. It learns nothing by that.
    pub(crate) fn is_kept_from(
        &self,
        room: &FreedRoom,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let (unmet, mut trial) = (self.first(), ledger.begin());
        if matches!(unmet.obstacle, Obstacle::Limit(_)) {
            return unmet.violation(&trial, reservations).is_some();
        }
        reservations.impose(&unmet.unit, &mut trial);
        !unmet.has_room(
            &self.preemptor,
            &mut trial,
            Some(&room.slots).filter(|_| !room.everywhere),
        )
    }

    /// Whether it could now start. If not, it may get a reservation instead.
    pub(crate) fn takes(
        &mut self,
        room: &FreedRoom,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let (preemptor, mut has_changed) = (&self.preemptor, false);
        let is_clear = self.unmet.iter_mut().any(|unmet| {
            let before = (unmet.could_be_given(), unmet.lacks_only_room());
            let is_clear = unmet.is_clear(preemptor, ledger, reservations, room);
            has_changed |= before != (unmet.could_be_given(), unmet.lacks_only_room());
            is_clear
        });
        if has_changed {
            self.count_as_demand(&mut ledger.queues);
        }
        if !is_clear {
            self.seek_reservation(reservations, ledger);
        }
        is_clear
    }
}

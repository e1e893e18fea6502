//! What a blocked workload is waiting for, and whether it is worth waking.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::queue::Submitter;
use muster_model::time::{Span, Timestamp};

use crate::fit::{Signature, Unit};
use crate::ids::{QueueId, ResourceId, Slot, WorkloadId};
use crate::ledger::Ledger;
use crate::nodes::Filter;
use crate::preemption::{Preemptor, ReclaimRights, Scope};
use crate::queues::{LimitCheck, Queues, Rule};
use crate::reservations::{FreedRoom, Reservations};
use crate::resources::Amounts;
use crate::workload::Class;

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
    duration: Option<Span>,
    priority: i32,
    evicts: bool,
    evicts_by_priority: bool,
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
                None,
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

    /// The limit that its next unit would break now.
    pub(crate) fn violation(&self, queues: &Queues) -> Option<LimitCheck> {
        queues.violation(&self.unit.account, &self.need)
    }

    /// Whether other queues have what it lacks.
    fn could_be_given(&self) -> bool {
        let leaf = self.unit.account.leaf;
        !self.is_hopeless()
            && match &self.obstacle {
                Obstacle::Limit(check) => check.is_shared(leaf) && !check.is_outright(),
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
        ReclaimRights::of(&self.unit, ledger.now >= since + delay, &ledger.queues)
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
            let feasible = &ledger.fleet.feasible(&requirements.shape.filters).slots;
            let mut fits = |slot| preemptor.could_take(ledger, requirements, slot, self.replaces);
            match offered {
                Some(slots) => (slots.iter()).any(|slot| feasible.contains(*slot) && fits(*slot)),
                None => feasible.iter().any(fits),
            }
        });
        some_copy_fits && (!unit.is_gang() || preemptor.could_take_all(ledger, unit))
    }

    /// Brings its obstacle up to date, and says whether it could now start.
    fn is_clear(
        &mut self,
        preemptor: &Preemptor,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
        freed: &FreedRoom,
    ) -> bool {
        if let Some(check) = self.violation(&ledger.queues) {
            self.obstacle = Obstacle::Limit(check);
            return false;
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
        let peers_revision = self.unit.peers_revision(ledger);
        let peers_moved = peers_revision != self.peers_revision;
        let offered = Some(&freed.slots).filter(|_| !freed.everywhere && !was_held && !peers_moved);
        if was_held {
            self.obstacle = Obstacle::Room;
        }
        if (self.hopeless_in).is_some_and(|then| then != ledger.fleet_revision || peers_moved) {
            self.hopeless_in = (!self.unit.could_ever_fit(ledger)).then_some(ledger.fleet_revision);
        }
        if !self.has_room(preemptor, ledger, offered) {
            self.peers_revision = peers_revision;
            return false;
        }
        if self.is_exempt {
            return true;
        }
        let mut trial = ledger.begin();
        let Some(holder) = reservations.impose(&self.unit, &mut trial) else {
            return true;
        };
        self.obstacle = Obstacle::Reserved(holder);
        self.has_room(preemptor, &mut trial, offered)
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
    pub(crate) fn equivalence_class(&self, queues: &Queues) -> Option<EquivalenceClass> {
        let [unmet] = &self.unmet[..] else {
            return None;
        };
        let (unit, preemptor) = (&unmet.unit, &self.preemptor);
        let is_special = unit.is_gang() || unmet.replaces || unmet.is_exempt;
        if is_special || unmet.need != unit.size || queues.has_runs(self.id()) {
            return None;
        }
        let shape = unit.shapes().next()?;
        let Submitter { user, groups } = &unit.workload().membership.as_ref()?.submitter;
        Some(EquivalenceClass {
            signature: Signature::of(shape)?,
            filters: shape.filters.clone(),
            duration: unit.duration(),
            priority: preemptor.priority,
            evicts: preemptor.evicts(),
            evicts_by_priority: matches!(preemptor.scope, Scope::Leaf { by_priority, .. } if by_priority),
            class: unit.account.class(),
            user: user.clone(),
            groups: groups.clone(),
        })
    }

    /// Whether it has a right to reclaim, if it has waited `since` then.
    pub(crate) fn may_reclaim(&self, ledger: &Ledger, since: Timestamp) -> bool {
        (self.unmet.iter()).any(|unmet| unmet.reclaim_rights(ledger, since).is_some())
    }

    /// Gets it a reservation if it lacks only room and one is to be had, and takes away one that it has no use for.
    pub(crate) fn seek_reservation(&self, reservations: &mut Reservations, ledger: &mut Ledger) {
        let mut all = self.unmet.iter();
        match all.find(|unmet| unmet.lacks_only_room() && !unmet.is_exempt) {
            Some(unmet) => reservations.consider(&unmet.unit, ledger),
            None => reservations.release(self.id()),
        }
    }

    /// Whether it should have a turn. If not, it may get a reservation instead.
    pub(crate) fn takes(
        &mut self,
        offer: &Offer,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let (preemptor, mut has_changed) = (&self.preemptor, false);
        let is_clear = self.unmet.iter_mut().any(|unmet| {
            let before = (unmet.could_be_given(), unmet.lacks_only_room());
            let is_clear = unmet.is_clear(preemptor, ledger, reservations, &offer.room);
            has_changed |= before != (unmet.could_be_given(), unmet.lacks_only_room());
            is_clear
        });
        if has_changed {
            self.count_as_demand(&mut ledger.queues);
        }
        if is_clear || (offer.invites_reclaim && self.may_reclaim(ledger, self.since)) {
            return true;
        }
        self.seek_reservation(reservations, ledger);
        false
    }
}

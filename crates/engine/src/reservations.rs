//! Room that is kept for the first units that wait for it, so that small work cannot starve them.
//!
//! A reservation is some room and the time at which time limits will have freed it. Other work
//! may start if it ends by then, or if it fits beside that room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::queue::Backfill;
use muster_model::time::Timestamp;

use crate::fit::{Layout, Unit};
use crate::ids::{Slot, WorkloadId};
use crate::ledger::{HeldRoom, Ledger, Run, Transaction};
use crate::queues::Queues;

/// How many workloads may be tried in vain for a vacant reservation, each time that room is offered.
const MAX_TRIES: u32 = 32;

/// Room that has come free, or is no longer reserved.
#[derive(Clone, Default)]
pub(crate) struct FreedRoom {
    pub(crate) slots: BTreeSet<Slot>,
    /// Any node may have room for work that was kept from it.
    pub(crate) everywhere: bool,
}

#[derive(Clone)]
pub struct Reservation {
    pub(crate) unit: Arc<Unit>,
    /// `None` if time limits give none. The room is then that which is closest to being free.
    pub start: Option<Timestamp>,
    /// Empty without backfill, where nothing may start behind it anywhere.
    rooms: Vec<HeldRoom>,
    /// Since when it has had no start.
    open_since: Timestamp,
    /// The ledger's `outlook_revision` when it was worked out.
    revision: u64,
}

#[derive(Clone, Default)]
pub struct Reservations {
    held: Vec<Reservation>,
    /// Workloads whose reservation timed out, and when they may have another.
    resting: HashMap<WorkloadId, Timestamp>,
    failed_tries: u32,
    /// What is no longer reserved, and has yet to be offered to others.
    vacated: Option<FreedRoom>,
}

fn compare(one: &Unit, other: &Unit, queues: &Queues) -> std::cmp::Ordering {
    let rank = |unit: &Unit| (unit.account.leaf, unit.priority);
    queues.compare_priorities(rank(one), rank(other))
}

impl Reservation {
    fn holder(&self) -> &WorkloadId {
        self.unit.id()
    }

    fn pool(&self) -> &str {
        &self.unit.workload().pool
    }

    /// It holds room, and nobody knows until when.
    fn is_open_ended(&self) -> bool {
        self.start.is_none() && !self.rooms.is_empty()
    }

    /// Plain work that waits for an unknown time must not idle the cluster, so it holds back only lower priorities.
    fn is_weak(&self) -> bool {
        self.is_open_ended() && !self.unit.is_gang()
    }

    fn binds(&self, applicant: &Unit, queues: &Queues) -> bool {
        let order = compare(&self.unit, applicant, queues);
        let is_revocable = |unit: &Unit| unit.account.class().is_revocable;
        let is_behind = is_revocable(applicant) && !is_revocable(&self.unit);
        self.holder() != applicant.id()
            && (is_behind || order.is_gt() || (order.is_eq() && !self.is_weak()))
    }

    /// Whether its room will still be free at its start, or without one still exists.
    fn is_sound(&self, ledger: &mut Ledger) -> bool {
        let is_usable = usable_by(&self.unit, ledger);
        let is_free = |room: &HeldRoom| {
            let mut amounts = room.amounts.iter();
            amounts.all(|&(id, amount)| amount <= ledger.column(id).free[room.slot].max(0))
        };
        let will_be_free = |start| start >= ledger.now && net(&[self], ledger).iter().all(is_free);
        self.rooms.iter().all(is_usable) && self.start.is_none_or(will_be_free)
    }
}

fn usable_by(unit: &Unit, ledger: &mut Ledger) -> impl Fn(&HeldRoom) -> bool + use<> {
    let feasible = (unit.shapes()).map(|shape| ledger.fleet.feasible(&shape.filters));
    let feasible: Vec<_> = feasible.collect();
    move |room| feasible.iter().any(|nodes| nodes.slots.contains(room.slot))
}

/// What has to stay free now on each node: the most that the room due by any one time exceeds what
/// will have ended by then.
fn net(reservations: &[&Reservation], ledger: &Ledger) -> Vec<HeldRoom> {
    let rooms = (reservations.iter())
        .flat_map(|reservation| (reservation.rooms.iter()).map(|room| (room, reservation.start)));
    let mut rooms: Vec<_> = rooms.collect();
    rooms.sort_by_key(|(room, start)| (room.slot, *start));
    let on_each_node = rooms.chunk_by(|a, b| a.0.slot == b.0.slot).map(|rooms| {
        let slot = rooms[0].0.slot;
        // By resource: what is due so far, and what is held.
        let mut sums = BTreeMap::<_, (i64, i64)>::new();
        for together in rooms.chunk_by(|a, b| a.1 == b.1) {
            for &(resource, amount) in together.iter().flat_map(|(room, _)| &room.amounts) {
                sums.entry(resource).or_default().0 += amount;
            }
            let has_ended = |run: &&Run| run.end().is_some_and(|end| Some(end) <= together[0].1);
            for (resource, (due, held)) in &mut sums {
                let ended = ledger.runs(slot).iter().filter(has_ended);
                let freed: i64 = ended.map(|run| run.holds(*resource)).sum();
                *held = (*held).max(*due - freed);
            }
        }
        let rooms = rooms.iter().map(|(room, _)| room);
        HeldRoom {
            slot,
            amounts: sums.into_iter().map(|(id, (_, held))| (id, held)).collect(),
            grants: rooms.clone().flat_map(|room| room.grants.clone()).collect(),
            profiles: rooms.flat_map(|room| room.profiles.clone()).collect(),
        }
    });
    on_each_node.collect()
}

fn rooms_of(layout: Layout) -> Vec<HeldRoom> {
    layout.into_iter().map(|(_, room)| room).collect()
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn of(&self, id: &WorkloadId) -> Option<&Reservation> {
        self.held.iter().find(|held| held.holder() == id)
    }

    /// Whether a workload has one, or may not have one for a while.
    pub(crate) fn concerns(&self, id: &WorkloadId) -> bool {
        self.of(id).is_some() || self.resting.contains_key(id)
    }

    /// Without backfill: the workload that a unit has to wait behind.
    pub(crate) fn head_of_line(&self, unit: &Unit, queues: &Queues) -> Option<&WorkloadId> {
        let mut heads = self.held.iter().filter(|held| held.rooms.is_empty());
        let head =
            heads.find(|held| held.pool() == unit.workload().pool && held.binds(unit, queues));
        head.map(Reservation::holder)
    }

    /// Whether a unit would start ahead of one that has a reservation.
    pub(crate) fn is_backfill(&self, unit: &Unit, queues: &Queues) -> bool {
        self.of(unit.id()).is_none() && self.is_any_binding(unit, queues)
    }

    fn is_any_binding(&self, unit: &Unit, queues: &Queues) -> bool {
        self.held.iter().any(|held| held.binds(unit, queues))
    }

    /// Holds the room that a unit has to leave intact, if there is any. Returns whom the first of it is for.
    pub(crate) fn impose(
        &mut self,
        unit: &Unit,
        trial: &mut Transaction<'_>,
    ) -> Option<WorkloadId> {
        if !self.is_any_binding(unit, &trial.queues) {
            return None;
        }
        self.refresh(trial);
        let end = unit.duration().map(|duration| trial.now + duration);
        let binding = self.held.iter().filter(|held| {
            held.binds(unit, &trial.queues) && end.is_none_or(|end| Some(end) > held.start)
        });
        let mut binding: Vec<_> = binding.collect();
        if binding.len() > 1 {
            // The first is named as what holds the unit up, so it has to be on nodes that the unit could use.
            let is_usable = usable_by(unit, trial);
            binding.sort_by_cached_key(|held| !held.rooms.iter().any(&is_usable));
        }
        let holder = binding.first()?.holder().clone();
        for room in net(&binding, trial) {
            trial.hold(&room);
        }
        Some(holder)
    }

    /// Works out anew those that runs or nodes may have moved.
    pub(crate) fn refresh(&mut self, ledger: &mut Ledger) {
        let mut position = 0;
        while let Some(old) = self.held.get(position) {
            if old.revision != ledger.outlook_revision && !old.rooms.is_empty() {
                let old = self.held.remove(position);
                let Some(new) = self.replan(old, ledger) else {
                    continue;
                };
                self.held.insert(position, new);
            }
            position += 1;
        }
    }

    /// A start never moves later while the old one still stands. `None` if there is no longer any room to reserve.
    fn replan(&mut self, mut old: Reservation, ledger: &mut Ledger) -> Option<Reservation> {
        old.revision = ledger.outlook_revision;
        let timed = self.plan_by_limits(&old.unit, ledger);
        let is_later = (timed.as_ref())
            .is_none_or(|(start, _)| old.start.is_some_and(|before| *start > before));
        if is_later && old.is_sound(ledger) {
            return Some(old);
        }
        let (start, rooms) = match timed {
            Some((start, rooms)) => (Some(start), Some(rooms)),
            None => (None, self.plan_by_closeness(&old.unit, ledger)),
        };
        let slots = |rooms: &[HeldRoom]| rooms.iter().map(|room| room.slot).collect::<Vec<_>>();
        let is_same = start <= old.start && rooms.as_deref().map(slots) == Some(slots(&old.rooms));
        if !is_same {
            self.vacate(&old);
        }
        let rooms = rooms?;
        let is_due = |start: Option<Timestamp>| start.is_some_and(|start| start <= ledger.now);
        if is_due(start) && !(is_same && is_due(old.start)) {
            // Another reservation has moved out of its way. Saying so again would never end
            // for a gang that still cannot start, since its failed trial brings us back here.
            (self.vacated.get_or_insert_default().slots).extend(slots(&rooms));
        }
        Some(Reservation {
            start,
            rooms,
            open_since: old.start.map_or(old.open_since, |_| ledger.now),
            ..old
        })
    }

    /// Supposes that every other reservation's unit were there for good.
    fn beside_others<'a>(&self, ledger: &'a mut Ledger) -> Transaction<'a> {
        let mut trial = ledger.begin();
        let strong = self.held.iter().filter(|held| !held.is_weak());
        (strong.flat_map(|held| &held.rooms)).for_each(|room| trial.hold(room));
        trial
    }

    fn plan_by_limits(
        &self,
        unit: &Unit,
        ledger: &mut Ledger,
    ) -> Option<(Timestamp, Vec<HeldRoom>)> {
        let mut trial = self.beside_others(ledger);
        // With no time limit anywhere, the only start that could be computed is now.
        if trial.timed().is_empty() && !(unit.is_gang() && unit.is_within_free_room(&trial)) {
            return None;
        }
        let (start, layout) = unit.earliest(&mut trial)?;
        Some((start, rooms_of(layout)))
    }

    /// Without queues, plain workloads hold nothing against each other, as in Nomad.
    fn plan_by_closeness(&self, unit: &Unit, ledger: &mut Ledger) -> Option<Vec<HeldRoom>> {
        if !unit.is_gang() && !ledger.queues.config.has_tree {
            return None;
        }
        unit.closest(&mut self.beside_others(ledger)).map(rooms_of)
    }

    /// Gives a unit that lacks only room a reservation, if one is to be had. Units come here in their order.
    pub(crate) fn consider(&mut self, unit: &Arc<Unit>, ledger: &mut Ledger) {
        let settings = *ledger.queues.settings();
        let is_strict = settings.backfill == Backfill::None;
        let is_possible = is_strict
            || unit.is_gang()
            || ledger.queues.config.has_tree
            || !ledger.timed().is_empty();
        if !is_possible
            || unit.account.class().is_revocable
            || self.failed_tries >= MAX_TRIES
            || self.concerns(unit.id())
            || !goes_where_reservations_hold(unit, ledger)
        {
            return;
        }
        let depth = if is_strict {
            1
        } else {
            settings.reservation_depth
        };
        let rivals = self.held.iter().enumerate().filter(|(_, held)| {
            held.pool() == unit.workload().pool && !(held.is_weak() && unit.is_gang())
        });
        let mut displaced = None;
        if rivals.clone().count() >= depth {
            let is_lower = |held: &Reservation| compare(unit, &held.unit, &ledger.queues).is_gt();
            let Some((position, _)) = rivals.rev().find(|(_, held)| is_lower(held)) else {
                return;
            };
            displaced = Some((position, self.held.remove(position)));
        }
        let found = match is_strict {
            true => Some((None, Vec::new())),
            false => (self.plan_by_limits(unit, ledger))
                .map(|(start, rooms)| (Some(start), rooms))
                .or_else(|| Some((None, self.plan_by_closeness(unit, ledger)?))),
        };
        let Some((start, rooms)) = found else {
            self.failed_tries += 1;
            if let Some((position, reservation)) = displaced {
                self.held.insert(position, reservation);
            }
            return;
        };
        displaced.inspect(|(_, reservation)| self.vacate(reservation));
        self.held.push(Reservation {
            unit: unit.clone(),
            start,
            rooms,
            open_since: ledger.now,
            revision: ledger.outlook_revision,
        });
    }

    pub fn release(&mut self, id: &WorkloadId) {
        self.release_where(|held| held.holder() == id);
    }

    pub fn release_pool(&mut self, pool: &str) {
        self.release_where(|held| held.pool() == pool);
    }

    /// For a node that is about to leave the ledger.
    pub(crate) fn release_node(&mut self, slot: Slot) {
        self.release_where(|held| held.rooms.iter().any(|room| room.slot == slot));
    }

    fn release_where(&mut self, chosen: impl Fn(&Reservation) -> bool) {
        while let Some(position) = self.held.iter().position(&chosen) {
            let released = self.held.remove(position);
            self.vacate(&released);
        }
    }

    fn vacate(&mut self, reservation: &Reservation) {
        let freed = self.vacated.get_or_insert_default();
        freed.everywhere |= reservation.rooms.is_empty();
        (freed.slots).extend(reservation.rooms.iter().map(|room| room.slot));
    }

    pub(crate) fn take_vacated(&mut self) -> Option<FreedRoom> {
        self.vacated.take()
    }

    /// Room is being offered from the head of the line again.
    pub(crate) fn start_over(&mut self) {
        self.failed_tries = 0;
    }

    /// When [`Self::expire`] next has something to do.
    pub(crate) fn next_deadline(&self, queues: &Queues) -> Option<Timestamp> {
        let open = self.held.iter().filter(|held| held.is_open_ended());
        let ends = open.map(|held| held.open_since + queues.settings().reservation_timeout);
        ends.chain(self.resting.values().copied()).min()
    }

    /// Releases those that have gone too long without a start. Their workloads rest for as long again.
    pub(crate) fn expire(&mut self, ledger: &mut Ledger) {
        let (now, timeout) = (ledger.now, ledger.queues.settings().reservation_timeout);
        if (self.next_deadline(&ledger.queues)).is_none_or(|deadline| deadline > now) {
            return;
        }
        self.refresh(ledger);
        self.vacated.get_or_insert_default();
        self.resting.retain(|_, until| *until > now);
        let is_over = |held: &Reservation| held.is_open_ended() && held.open_since + timeout <= now;
        let over = self.held.iter().filter(|held| is_over(held));
        (self.resting).extend(over.map(|held| (held.holder().clone(), now + timeout)));
        self.release_where(is_over);
    }
}

fn goes_where_reservations_hold(unit: &Unit, ledger: &mut Ledger) -> bool {
    let shape = unit.shapes().next();
    let first = shape.and_then(|shape| ledger.fleet.feasible(&shape.filters).slots.iter().next());
    first.is_none_or(|slot| ledger.fleet.node(slot).takes_reservations)
}

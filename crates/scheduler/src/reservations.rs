//! Room that is kept for the first gangs that wait for it, so that small work cannot starve them.
//!
//! A reservation is some seats and the time at which time limits will have freed them. Other work
//! may start if it ends by then, or if it fits beside the seats.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::id::JobKey;
use muster_model::queue::Backfill;
use muster_model::time::Timestamp;

use crate::fleet::Slot;
use crate::ledger::{Ledger, Run, Seat};
use crate::place::{Layout, Unit};
use crate::queues::Queues;
use crate::waiting::{Offer, Waiting};

/// How many jobs may be tried in vain for a vacant reservation, each time that room is offered.
const MAX_TRIES: u32 = 32;

pub(crate) struct Reservation {
    pub(crate) unit: Arc<Unit>,
    /// `None` if time limits give none. The seats are then those closest to being free.
    pub(crate) start: Option<Timestamp>,
    /// Empty without backfill, where nothing may start behind it anywhere.
    pub(crate) seats: Vec<Seat>,
    /// Since when it has had no start.
    open_since: Timestamp,
    /// The ledger's `outlook_revision` when it was worked out.
    revision: u64,
}

#[derive(Default)]
pub(crate) struct Reservations {
    held: Vec<Reservation>,
    /// Jobs whose reservation timed out, and when they may have another.
    resting: HashMap<JobKey, Timestamp>,
    failed_tries: u32,
    /// What is no longer reserved, and has yet to be offered to others.
    vacated: Option<Offer>,
}

/// Reservations that have been entered in the ledger, for one applicant.
#[must_use]
pub(crate) struct Holds {
    seats: Vec<Seat>,
    first_holder: JobKey,
}

impl Holds {
    /// Returns the job that the first of them is for.
    pub(crate) fn lift(self, ledger: &mut Ledger) -> JobKey {
        (self.seats.iter()).for_each(|seat| ledger.set_occupied(seat, false));
        self.first_holder
    }
}

fn compare(one: &Unit, other: &Unit, queues: &Queues) -> std::cmp::Ordering {
    let standing = |unit: &Unit| (unit.account.leaf, unit.priority);
    queues.compare_priorities(standing(one), standing(other))
}

impl Reservation {
    fn job(&self) -> &JobKey {
        &self.unit.account.key
    }

    fn pool(&self) -> &str {
        self.unit.account.job.pool()
    }

    /// A plain job that waits for nobody knows how long must not idle the cluster.
    fn is_weak(&self) -> bool {
        self.start.is_none() && !self.unit.account.is_gang && !self.seats.is_empty()
    }

    fn binds(&self, applicant: &Unit, queues: &Queues) -> bool {
        let order = compare(&self.unit, applicant, queues);
        let is_behind = applicant.account.job.revocable && !self.unit.account.job.revocable;
        *self.job() != applicant.account.key
            && (is_behind || order.is_gt() || (order.is_eq() && !self.is_weak()))
    }

    /// Whether its seats will still be free at its start, or without one still exist.
    fn is_sound(&self, ledger: &mut Ledger) -> bool {
        let parts = self.unit.parts.iter();
        let feasible: Vec<_> = parts
            .map(|it| ledger.fleet.feasible(&it.need.shape.filters))
            .collect();
        let exists = |seat: &Seat| feasible.iter().any(|it| it.slots.contains(seat.slot));
        let is_free = |seat: &Seat| {
            let mut amounts = seat.amounts.iter();
            amounts.all(|&(it, amount)| amount <= ledger.stock(it).free[seat.slot].max(0))
        };
        self.seats.iter().all(exists)
            && self
                .start
                .is_none_or(|it| it >= ledger.now && net(&[self], ledger).iter().all(is_free))
    }
}

/// What has to stay free now on each node: the most that the seats due by any one time exceed what
/// will have ended by then.
fn net(reservations: &[&Reservation], ledger: &Ledger) -> Vec<Seat> {
    let seats = reservations
        .iter()
        .flat_map(|it| it.seats.iter().map(|seat| (seat, it.start)));
    let mut seats: Vec<_> = seats.collect();
    seats.sort_by_key(|(seat, start)| (seat.slot, *start));
    let on_each_node = seats.chunk_by(|a, b| a.0.slot == b.0.slot).map(|seats| {
        let slot = seats[0].0.slot;
        // By dimension: what is due so far, and what is held.
        let mut sums = BTreeMap::<_, (i64, i64)>::new();
        for together in seats.chunk_by(|a, b| a.1 == b.1) {
            for &(dimension, amount) in together.iter().flat_map(|(seat, _)| &seat.amounts) {
                sums.entry(dimension).or_default().0 += amount;
            }
            let has_ended = |run: &&Run| run.end().is_some_and(|end| Some(end) <= together[0].1);
            for (dimension, (due, held)) in &mut sums {
                let ended = ledger.runs(slot).iter().filter(has_ended);
                let freed: i64 = ended
                    .map(|run| run.holds(&ledger.stock(*dimension).resource))
                    .sum();
                *held = (*held).max(*due - freed);
            }
        }
        Seat {
            slot,
            amounts: sums.into_iter().map(|(it, (_, held))| (it, held)).collect(),
            grants: seats
                .iter()
                .flat_map(|(seat, _)| seat.grants.clone())
                .collect(),
            profiles: seats
                .iter()
                .flat_map(|(seat, _)| seat.profiles.clone())
                .collect(),
        }
    });
    on_each_node.collect()
}

fn seats_of(layout: Layout) -> Vec<Seat> {
    layout.into_iter().map(|(_, seat)| seat).collect()
}

impl Reservations {
    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(crate) fn of(&self, job: &JobKey) -> Option<&Reservation> {
        self.held.iter().find(|it| it.job() == job)
    }

    /// Whether a job has one, or may not have one for a while.
    pub(crate) fn concerns(&self, job: &JobKey) -> bool {
        self.of(job).is_some() || self.resting.contains_key(job)
    }

    /// Without backfill: the job that a unit has to wait behind.
    pub(crate) fn head_of_line(&self, unit: &Unit, queues: &Queues) -> Option<&JobKey> {
        let mut lines = self.held.iter().filter(|it| it.seats.is_empty());
        let head = lines.find(|it| it.pool() == unit.account.job.pool() && it.binds(unit, queues));
        head.map(Reservation::job)
    }

    /// Whether a unit would start ahead of a gang that has a reservation.
    pub(crate) fn is_backfill(&self, unit: &Unit, queues: &Queues) -> bool {
        self.of(&unit.account.key).is_none() && self.held.iter().any(|it| it.binds(unit, queues))
    }

    /// Takes from the ledger what a unit would have to leave intact, if there is anything.
    pub(crate) fn impose(&mut self, unit: &Unit, ledger: &mut Ledger) -> Option<Holds> {
        self.is_any_binding(unit, &ledger.queues).then_some(())?;
        self.refresh(ledger);
        let end = unit.duration().map(|duration| ledger.now + duration);
        let binding = self.held.iter().filter(|it| {
            it.binds(unit, &ledger.queues) && end.is_none_or(|end| Some(end) > it.start)
        });
        let mut binding: Vec<_> = binding.collect();
        if binding.len() > 1 {
            // The first is named as what holds the unit up, so it has to be on nodes that the unit could use.
            let filters = unit.parts.iter().map(|it| &it.need.shape.filters);
            let usable: Vec<_> = filters.map(|it| ledger.fleet.feasible(it)).collect();
            let is_usable = |seat: &Seat| usable.iter().any(|it| it.slots.contains(seat.slot));
            binding.sort_by_cached_key(|it| !it.seats.iter().any(is_usable));
        }
        hold(&binding, ledger)
    }

    fn is_any_binding(&self, unit: &Unit, queues: &Queues) -> bool {
        self.held.iter().any(|it| it.binds(unit, queues))
    }

    /// Works out anew those that runs or nodes may have moved. A start never moves later while the
    /// old one still stands.
    pub(crate) fn refresh(&mut self, ledger: &mut Ledger) {
        let mut position = 0;
        while let Some(old) = self.held.get(position) {
            position += 1;
            if old.revision == ledger.outlook_revision || old.seats.is_empty() {
                continue;
            }
            let mut old = self.held.remove(position - 1);
            old.revision = ledger.outlook_revision;
            let timed = self.beside_others(ledger, |ledger| plan_by_limits(&old.unit, ledger));
            let is_later = timed
                .as_ref()
                .is_none_or(|(start, _)| old.start.is_some_and(|it| *start > it));
            if is_later && old.is_sound(ledger) {
                self.held.insert(position - 1, old);
                continue;
            }
            let (start, seats) = match timed {
                Some((start, seats)) => (Some(start), Some(seats)),
                None => (None, self.plan_by_closeness(&old.unit, ledger)),
            };
            let is_same = seats.as_ref().is_some_and(|seats| {
                start <= old.start
                    && seats
                        .iter()
                        .map(|it| it.slot)
                        .eq(old.seats.iter().map(|it| it.slot))
            });
            if !is_same {
                self.vacate(&old);
            }
            let Some(seats) = seats else {
                position -= 1;
                continue;
            };
            let is_due = |start: Option<Timestamp>| start.is_some_and(|it| it <= ledger.now);
            if is_due(start) && !(is_same && is_due(old.start)) {
                // Another reservation has moved out of its way. Saying so again would never end
                // for a gang that still cannot start, since its failed trial brings us back here.
                let slots = seats.iter().map(|seat| seat.slot);
                self.vacated.get_or_insert_default().slots.extend(slots);
            }
            let open_since = if old.start.is_some() {
                ledger.now
            } else {
                old.open_since
            };
            self.held.insert(
                position - 1,
                Reservation {
                    start,
                    seats,
                    open_since,
                    ..old
                },
            );
        }
    }

    /// Looks for room as if every other reservation's gang were there for good.
    fn beside_others<T>(&self, ledger: &mut Ledger, look: impl FnOnce(&mut Ledger) -> T) -> T {
        let seats = || {
            self.held
                .iter()
                .filter(|it| !it.is_weak())
                .flat_map(|it| &it.seats)
        };
        seats().for_each(|seat| ledger.set_occupied(seat, true));
        let found = look(ledger);
        seats().for_each(|seat| ledger.set_occupied(seat, false));
        found
    }

    /// Without queues, plain jobs hold nothing against each other, as in Nomad.
    fn plan_by_closeness(&self, unit: &Unit, ledger: &mut Ledger) -> Option<Vec<Seat>> {
        (unit.account.is_gang || ledger.queues.config.has_tree).then_some(())?;
        self.beside_others(ledger, |ledger| unit.closest(ledger))
            .map(seats_of)
    }

    /// Gives a blocked job a reservation if it lacks only room and one is to be had. Jobs come here
    /// in their order.
    pub(crate) fn consider(&mut self, waiting: &Waiting, ledger: &mut Ledger) {
        let (job, settings) = (&waiting.claimant.job, *ledger.queues.settings());
        let Some(want) = (waiting.wants.iter()).find(|it| it.lacks_only_room() && !it.is_exempt)
        else {
            return self.release(job);
        };
        let (unit, is_line) = (&want.unit, settings.backfill == Backfill::None);
        let is_possible = is_line
            || unit.account.is_gang
            || ledger.queues.config.has_tree
            || !ledger.timed().is_empty();
        if !is_possible || unit.account.job.revocable || self.failed_tries >= MAX_TRIES {
            return;
        }
        if crate::pools::is_for_batch_system(unit, &mut ledger.fleet) {
            return;
        }
        let depth = if is_line {
            1
        } else {
            settings.reservation_depth
        };
        let rivals = self.held.iter().filter(|it| {
            it.pool() == unit.account.job.pool() && !(it.is_weak() && unit.account.is_gang)
        });
        let displaced = match rivals.clone().count() < depth {
            true => None,
            false => match rivals
                .rev()
                .find(|it| compare(unit, &it.unit, &ledger.queues).is_gt())
            {
                Some(lower) => Some(lower.job().clone()),
                None => return,
            },
        };
        if self.concerns(job) {
            return;
        }
        let position = self
            .held
            .iter()
            .position(|it| Some(it.job()) == displaced.as_ref());
        let displaced = position.map(|position| (position, self.held.remove(position)));
        let found = match is_line {
            true => Some((None, Vec::new())),
            false => (self.beside_others(ledger, |ledger| plan_by_limits(unit, ledger)))
                .map(|(start, seats)| (Some(start), seats))
                .or_else(|| Some((None, self.plan_by_closeness(unit, ledger)?))),
        };
        let Some((start, seats)) = found else {
            self.failed_tries += 1;
            return displaced
                .into_iter()
                .for_each(|(position, it)| self.held.insert(position, it));
        };
        displaced.inspect(|(_, it)| self.vacate(it));
        self.held.push(Reservation {
            unit: unit.clone(),
            start,
            seats,
            open_since: ledger.now,
            revision: ledger.outlook_revision,
        });
    }

    pub(crate) fn release(&mut self, job: &JobKey) {
        self.release_where(|it| it.job() == job);
    }

    pub(crate) fn release_pool(&mut self, pool: &str) {
        self.release_where(|it| it.pool() == pool);
    }

    /// For a node that is about to leave the ledger.
    pub(crate) fn release_slot(&mut self, slot: Slot) {
        self.release_where(|it| it.seats.iter().any(|seat| seat.slot == slot));
    }

    fn release_where(&mut self, chosen: impl Fn(&Reservation) -> bool) {
        while let Some(position) = self.held.iter().position(&chosen) {
            let released = self.held.remove(position);
            self.vacate(&released);
        }
    }

    fn vacate(&mut self, reservation: &Reservation) {
        let offer = self.vacated.get_or_insert_default();
        offer.everywhere |= reservation.seats.is_empty();
        offer
            .slots
            .extend(reservation.seats.iter().map(|seat| seat.slot));
    }

    pub(crate) fn take_vacated(&mut self) -> Option<Offer> {
        self.vacated.take()
    }

    /// Room is being offered from the head of the line again.
    pub(crate) fn start_over(&mut self) {
        self.failed_tries = 0;
    }

    /// When [`Self::expire`] next has something to do.
    pub(crate) fn next_deadline(&self, queues: &Queues) -> Option<Timestamp> {
        let open = self
            .held
            .iter()
            .filter(|it| it.start.is_none() && !it.seats.is_empty());
        let ends = open.map(|it| it.open_since + queues.settings().reservation_timeout);
        ends.chain(self.resting.values().copied()).min()
    }

    /// Releases those that have gone too long without a start. Their jobs rest for as long again.
    pub(crate) fn expire(&mut self, ledger: &mut Ledger) {
        let (now, timeout) = (ledger.now, ledger.queues.settings().reservation_timeout);
        if self.next_deadline(&ledger.queues).is_none_or(|it| it > now) {
            return;
        }
        self.refresh(ledger);
        self.vacated.get_or_insert_default();
        self.resting.retain(|_, until| *until > now);
        let is_over = |it: &Reservation| {
            it.start.is_none() && !it.seats.is_empty() && it.open_since + timeout <= now
        };
        let over = self.held.iter().filter(|it| is_over(it));
        self.resting
            .extend(over.map(|it| (it.job().clone(), now + timeout)));
        self.release_where(is_over);
    }
}

fn plan_by_limits(unit: &Unit, ledger: &mut Ledger) -> Option<(Timestamp, Vec<Seat>)> {
    // With no time limit anywhere, the only start that could be computed is now.
    let may_be_found =
        !ledger.timed().is_empty() || (unit.account.is_gang && unit.is_within_free_room(ledger));
    let (start, layout) = may_be_found.then(|| unit.earliest(ledger))??;
    Some((start, seats_of(layout)))
}

fn hold(reservations: &[&Reservation], ledger: &mut Ledger) -> Option<Holds> {
    let first_holder = reservations.first()?.job().clone();
    let seats = net(reservations, ledger);
    seats
        .iter()
        .for_each(|seat| ledger.set_occupied(seat, true));
    Some(Holds {
        seats,
        first_holder,
    })
}

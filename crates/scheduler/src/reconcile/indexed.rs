//! Service and batch groups: `count` allocations, told apart by index.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashSet;
use muster_model::allocation::{Allocation, ClientStatus, StopReason};
use muster_model::evaluation::Trigger;
use muster_model::job::Reconcile;
use muster_state::Revision;

use super::rollout::{Pace, Scope};
use super::standing::{Seat, Standing};
use super::{Reconciler, reschedule};
use crate::ask::Wish;
use crate::count_of;
use crate::shape::Shape;

impl Reconciler<'_> {
    pub(super) fn reconcile_by_index(
        &mut self,
        shape: &Arc<Shape>,
        allocations: &[&Arc<Allocation>],
    ) {
        let group = shape.task_group();
        let count = group.count() as usize;
        let seats: Vec<_> = allocations
            .iter()
            .filter_map(|allocation| self.seat(allocation))
            .collect();
        let (canaries, regular) = seats.into_iter().partition(|seat| seat.allocation.canary);
        let canaries = self.current_canaries(canaries);
        let (canaries, mut regular) = (
            self.one_for_each_name(canaries),
            self.one_for_each_name(regular),
        );
        self.trim(&mut regular, count);
        self.yield_to_orphans(&mut regular, group);

        // A failed allocation whose time has come is replaced whatever the pace of the rollout.
        let (due, staying): (Vec<Seat<'_>>, Vec<_>) =
            regular.iter().partition(|seat| self.needs_successor(seat));
        let outdated = self.outdated(shape, &staying);
        let missing = count - staying.len();
        let total = outdated.in_place.len() + outdated.destructive.len() + missing;
        let scope = Scope {
            total,
            canaries: group.update().map_or(0, |update| update.canary()),
        };
        let pace = self.pace(shape, allocations, &outdated, &scope);

        let mut starts: Vec<_> = due.iter().map(|seat| self.successor(seat)).collect();
        if !pace.halted && pace.canaries.is_none() {
            starts.extend(
                free_indexes(regular.iter())
                    .take(count - regular.len())
                    .map(Wish::fresh),
            );
        }
        let replaced = &outdated.destructive[..pace
            .allowance(&staying, starts.len())
            .min(outdated.destructive.len())];
        let new_canaries = self.missing_canaries(&pace, &canaries, &regular, &outdated.destructive);

        self.update_in_place(shape, &pace, &outdated.in_place);
        self.note_progress(&pace, &staying, total);
        self.follow_up_failures(staying.iter().chain(&canaries), replaced);
        self.out.step.reconnects.extend(
            regular
                .iter()
                .chain(&canaries)
                .filter(|seat| seat.standing == Standing::Returned)
                .map(|seat| seat.allocation.id()),
        );

        let counts = self.out.counts_of(group.name());
        counts.ignore =
            count_of(staying.len() + canaries.len() - outdated.in_place.len() - replaced.len());
        counts.place = count_of(starts.len()).saturating_sub(counts.migrate);
        (counts.destructive, counts.canary) =
            (count_of(replaced.len()), count_of(new_canaries.len()));

        let replacements = replaced
            .iter()
            .map(|seat| Wish::after(seat.allocation, Some(StopReason::Updating)));
        self.ask(shape, pace.deployment, false, replacements.collect());
        self.ask(shape, pace.deployment, true, new_canaries);
        match pace
            .canaries
            .and_then(|_| self.last_promoted(shape, allocations))
        {
            Some(earlier) => self.ask(&earlier, None, false, starts),
            None => self.ask(shape, pace.deployment, false, starts),
        }
    }

    /// Stops the canaries of deployments that failed or were superseded.
    fn current_canaries<'a>(&mut self, mut canaries: Vec<Seat<'a>>) -> Vec<Seat<'a>> {
        let active = self
            .deployment
            .filter(|deployment| deployment.status.is_active())
            .map(|deployment| deployment.id);
        for seat in canaries.extract_if(.., |seat| {
            active.is_none() || seat.allocation.template.deployment != active
        }) {
            self.dismiss(&seat, StopReason::NotNeeded);
        }
        canaries
    }

    /// Sorts by index. Two share a name when a canary is promoted or a disconnected node returns.
    fn one_for_each_name<'a>(&mut self, mut seats: Vec<Seat<'a>>) -> Vec<Seat<'a>> {
        seats.sort_by_key(
            |Seat {
                 allocation,
                 standing,
             }| {
                (
                    allocation.index(),
                    *standing,
                    Reverse((allocation.job().version(), allocation.placed())),
                )
            },
        );
        let mut kept: Vec<Seat<'a>> = Vec::with_capacity(seats.len());
        for mut seat in seats {
            match kept
                .last_mut()
                .filter(|first| first.allocation.index() == seat.allocation.index())
            {
                None => kept.push(seat),
                Some(first) if seat.standing == Standing::Returned => {
                    if outlasts(seat.allocation, first.allocation) {
                        std::mem::swap(first, &mut seat);
                    }
                    self.dismiss(&seat, StopReason::Reconnected);
                }
                // It may yet return, and be the one that is kept.
                Some(_) if seat.allocation.status() == ClientStatus::Unknown => (),
                Some(_) if self.leaves_data_behind(&seat) => {
                    self.dismiss(&seat, StopReason::Superseded);
                }
                Some(_) => self.dismiss(&seat, StopReason::NotNeeded),
            }
        }
        kept
    }

    /// For one whose name another has, such as a promoted canary, which started with an empty disk.
    fn leaves_data_behind(&self, seat: &Seat<'_>) -> bool {
        self.occasion.state.revision() >= Revision::Second
            && seat.allocation.group().ephemeral_disk().is_sticky()
    }

    /// Leaves `count` seats at most. Vacated ones go first, then the highest indexes.
    fn trim(&mut self, seats: &mut Vec<Seat<'_>>, count: usize) {
        // A batch copy's index says which piece of the work it is, so no other can stand in for it.
        if self.record.job().job_type().is_batch() {
            let is_surplus = |seat: &mut Seat<'_>| seat.allocation.is_scaled_away(count_of(count));
            for seat in seats.extract_if(.., is_surplus) {
                self.dismiss(&seat, StopReason::NotNeeded);
            }
        }
        if seats.len() > count {
            seats.sort_by_key(|seat| !seat.is_held());
            for seat in seats.split_off(count) {
                self.dismiss(&seat, StopReason::NotNeeded);
            }
            seats.sort_by_key(|seat| seat.allocation.index());
        }
    }

    fn dismiss(&mut self, seat: &Seat<'_>, reason: StopReason) {
        // Finished batch work takes its place again if the count goes back up.
        let is_finished = seat.allocation.has_ended() && self.record.job().job_type().is_batch();
        if seat.is_held() && seat.allocation.is_wanted() && !is_finished {
            self.out.stop(seat.allocation, reason);
        }
    }

    pub(super) fn needs_successor(&self, seat: &Seat<'_>) -> bool {
        !seat.is_held()
            || seat.standing
                == Standing::Failed {
                    retry: Some(self.occasion.now),
                }
    }

    pub(super) fn successor(&self, seat: &Seat<'_>) -> Wish {
        if !seat.is_held() {
            return Wish::after(seat.allocation, None);
        }
        let mut wish = Wish::after(seat.allocation, Some(StopReason::Rescheduled));
        if let Some(succession) = &mut wish.succeeds {
            succession.reschedules = reschedule::history_after(seat.allocation, self.occasion.now);
        }
        wish
    }

    /// New canaries take the names of allocations that await replacement, then free ones.
    fn missing_canaries(
        &self,
        pace: &Pace,
        canaries: &[Seat<'_>],
        regular: &[Seat<'_>],
        awaiting: &[Seat<'_>],
    ) -> Vec<Wish> {
        let Some(wanted) = pace.canaries.filter(|_| !pace.halted) else {
            return Vec::new();
        };
        let taken: HashSet<_> = canaries
            .iter()
            .map(|seat| seat.allocation.index())
            .collect();
        let twins = awaiting
            .iter()
            .map(|seat| seat.allocation.index())
            .filter(|index| !taken.contains(index));
        let names = twins.chain(free_indexes(regular.iter().chain(canaries)));
        let successors = canaries
            .iter()
            .filter(|seat| self.needs_successor(seat))
            .map(|seat| self.successor(seat));
        successors
            .chain(
                names
                    .take((wanted as usize).saturating_sub(canaries.len()))
                    .map(Wish::fresh),
            )
            .collect()
    }

    pub(super) fn follow_up_failures<'a>(
        &mut self,
        seats: impl Iterator<Item = &'a Seat<'a>>,
        replaced: &[Seat<'_>],
    ) {
        let replaced: HashSet<_> = replaced.iter().map(|seat| seat.allocation.id()).collect();
        for Seat {
            allocation,
            standing,
        } in seats
        {
            if let Standing::Failed { retry: Some(at) } = *standing
                && at > self.occasion.now
                && !replaced.contains(&allocation.id())
                && self
                    .follow_up_time(allocation, Trigger::AllocReschedule)
                    .is_none()
            {
                self.follow_ups
                    .push((Trigger::AllocReschedule, at, allocation.id()));
            }
        }
    }
}

fn free_indexes<'a, 'b: 'a, I: Iterator<Item = &'a Seat<'b>>>(
    seats: I,
) -> impl Iterator<Item = u32> + use<I> {
    let taken: HashSet<_> = seats.map(|seat| seat.allocation.index()).collect();
    (0..).filter(move |index| !taken.contains(index))
}

/// Whether an allocation whose node is back is kept, and its replacement stopped.
fn outlasts(original: &Allocation, replacement: &Allocation) -> bool {
    let score = |allocation: &Allocation| {
        allocation
            .placement
            .scores
            .first()
            .map_or(0.0, |best| best.terms.mean())
    };
    let started = |allocation: &Allocation| {
        allocation
            .progress()
            .tasks
            .values()
            .filter_map(|task| task.started)
            .max()
    };
    if replacement.job().version() > original.job().version() {
        return false;
    }
    match original.group().disconnect().reconcile() {
        Reconcile::KeepOriginal => true,
        Reconcile::KeepReplacement => false,
        _ if replacement.status() != ClientStatus::Running => true,
        Reconcile::BestScore => score(original) >= score(replacement),
        Reconcile::LongestRunning => {
            started(original).is_some() && started(original) <= started(replacement)
        }
    }
}

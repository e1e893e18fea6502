//! A gang runs whole or not at all. One that loses a member, or changes, stops and starts again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use muster_model::allocation::{Allocation, ClientStatus, StopReason};

use super::Reconciler;
use super::standing::{Seat, Standing};
use crate::ask::{Cohesion, Wish};
use crate::count_of;
use crate::shape::Shape;

/// The newest seat of each index, by group.
type Members<'a> = Vec<BTreeMap<u32, Seat<'a>>>;

impl<'a> Reconciler<'a> {
    pub(super) fn reconcile_gang(&mut self, groups: &[Vec<&'a Arc<Allocation>>]) {
        let job = self.record.job().clone();
        let mut members: Members<'_> = groups.iter().map(|it| self.newest_seats(it)).collect();
        for (group, seats) in job.groups.iter().zip(&mut members) {
            // Those of a larger version, which a new start stops with the rest.
            seats.retain(|index, _| *index < group.count());
        }
        let seats = || members.iter().flat_map(BTreeMap::values);
        let is_complete = (job.groups.iter().zip(&members))
            .all(|(group, seats)| seats.keys().copied().eq(0..group.count()));
        let is_empty = job.groups.iter().all(|group| group.count() == 0);

        if seats().any(|seat| self.dooms_gang(seat)) {
            return self.stop_members(groups, StopReason::GangFailed);
        }
        if is_empty {
            return self.stop_members(groups, StopReason::NotNeeded);
        }
        if is_complete && seats().all(|seat| self.keeps_place(seat)) {
            let returned = seats().filter(|seat| seat.standing == Standing::Returned);
            (self.out.step.reconnects).extend(returned.map(|seat| seat.allocation.id()));
            for (group, seats) in job.groups.iter().zip(&members) {
                self.out.counts_of(group.name()).ignore = count_of(seats.len());
            }
            return;
        }
        self.stop_members(groups, StopReason::Requeued);
        self.follow_up_failures(seats(), &[]);
        if seats().any(|seat| self.delays_gang(seat)) {
            return;
        }
        self.out.gang.cohesion = Cohesion::Whole;
        for (position, (group, seats)) in job.groups.iter().zip(&members).enumerate() {
            let wishes = (0..group.count()).map(|index| match seats.get(&index) {
                Some(seat) if self.needs_successor(seat) => self.successor(seat),
                Some(seat) => Wish::after(seat.allocation, None),
                None => Wish::fresh(index),
            });
            let wishes = wishes.collect();
            self.out.counts_of(group.name()).place = group.count();
            self.ask(&Arc::new(Shape::of(&job, position)), None, false, wishes);
        }
    }

    fn newest_seats(&mut self, allocations: &[&'a Arc<Allocation>]) -> BTreeMap<u32, Seat<'a>> {
        let mut seats: Vec<_> = allocations.iter().filter_map(|it| self.seat(it)).collect();
        seats.sort_by_key(|seat| Reverse(seat.allocation.create_index));
        let newest = seats.first().map(|seat| seat.allocation.create_index);
        // All members of one start come from one plan, so any that is older is from another. It may
        // be from before the job was a gang, and is stopped all the same.
        let of_last_start = seats
            .into_iter()
            .filter(|it| Some(it.allocation.create_index) == newest);
        of_last_start
            .map(|seat| (seat.allocation.index(), seat))
            .collect()
    }

    fn keeps_place(&self, seat: &Seat<'_>) -> bool {
        let allocation = seat.allocation;
        self.is_current(allocation)
            && allocation.is_wanted()
            && (seat.is_live() || seat.standing == Standing::Resting)
    }

    /// Whether a member has ended in a way that allows no other start.
    fn dooms_gang(&self, seat: &Seat<'_>) -> bool {
        let is_final = match seat.standing {
            Standing::Failed { retry } => retry.is_none(),
            Standing::Resting => {
                (seat.allocation.progress().stop).is_some_and(|it| it != StopReason::Lost)
            }
            _ => false,
        };
        is_final && self.is_current(seat.allocation)
    }

    /// Whether a member may not be replaced yet.
    fn delays_gang(&self, seat: &Seat<'_>) -> bool {
        match seat.standing {
            Standing::Failed { retry } => {
                self.is_current(seat.allocation) && retry > Some(self.occasion.now)
            }
            Standing::Resting => seat.allocation.status() != ClientStatus::Complete,
            _ => false,
        }
    }

    fn stop_members(&mut self, groups: &[Vec<&'a Arc<Allocation>>], reason: StopReason) {
        let stopped: HashSet<_> = self.out.step.stops.iter().map(|stop| stop.id).collect();
        for allocation in groups.iter().flatten() {
            if allocation.is_live() && !stopped.contains(&allocation.id()) {
                self.out.stop(allocation, reason);
            }
        }
    }
}

//! A gang runs whole or not at all. One that loses a member, or whose tasks are to run or see
//! something else, stops and starts again. No other change interrupts it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use muster_model::allocation::{Allocation, ClientStatus, StopReason};

use super::standing::{Seat, Standing};
use super::{InPlace, Reconciler};
use crate::ask::{Cohesion, Wish};
use crate::count_of;
use crate::pools::is_same_request;
use crate::queues::needs_admission;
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

        let is_retried = seats().any(|seat| self.gets_another_try(seat.allocation));
        if !is_retried && seats().any(|seat| self.dooms_gang(seat)) {
            return self.stop_members(groups, StopReason::GangFailed);
        }
        if is_empty {
            return self.stop_members(groups, StopReason::NotNeeded);
        }
        if is_complete && seats().all(|seat| self.keeps_place(seat)) {
            let returned = seats().filter(|seat| seat.standing == Standing::Returned);
            (self.out.step.reconnects).extend(returned.map(|seat| seat.allocation.id()));
            return self.update_members(&members);
        }
        self.stop_members(groups, StopReason::Requeued);
        self.follow_up_failures(seats(), &[]);
        let has_orphans = self.orphans().any(|orphan| self.record.yields_to(orphan));
        if has_orphans || seats().any(|seat| self.delays_gang(seat)) {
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
        seats.sort_by_key(|seat| Reverse(seat.allocation.placed()));
        let newest = seats.first().map(|seat| seat.allocation.placed());
        // All members of one start come from one plan, so any that is older is from another. It may
        // be from before the job was a gang, and is stopped all the same.
        let of_last_start = seats
            .into_iter()
            .filter(|it| Some(it.allocation.placed()) == newest);
        of_last_start
            .map(|seat| (seat.allocation.index(), seat))
            .collect()
    }

    fn keeps_place(&self, seat: &Seat<'_>) -> bool {
        let allocation = seat.allocation;
        // Nothing is lost by placing it anew while it still waits in a batch system's queue.
        let is_queued = self.is_in_batch_system(allocation)
            && allocation.progress().began.is_none()
            && !allocation.has_ended();
        self.record.is_current_work(allocation)
            && allocation.is_wanted()
            && (seat.is_live() || seat.standing == Standing::Resting)
            && (!is_queued || self.is_current(allocation) || self.may_stay_queued(allocation))
    }

    fn is_in_batch_system(&self, allocation: &Allocation) -> bool {
        self.occasion.state.partition(allocation.node()).is_some()
    }

    fn may_stay_queued(&self, allocation: &Allocation) -> bool {
        let job = self.record.job();
        let group = job.group(allocation.group().name());
        self.may_take_new_version(allocation)
            && group.is_some_and(|group| is_same_request(allocation, job, group))
    }

    /// If not, the gang runs on as its own version, and the new one holds from its next start.
    fn may_take_new_version(&self, allocation: &Allocation) -> bool {
        let (old, new) = (allocation.job(), self.record.job());
        // A batch system ends the run at the limit that it was told. The longer one then gives the
        // gang another try.
        let outlasts_request = self.is_in_batch_system(allocation)
            && (new.group(allocation.group().name()))
                .is_some_and(|group| group.allows_longer_than(allocation.group()));
        old.pool() == new.pool() && !needs_admission(old, new) && !outlasts_request
    }

    /// Moves running members to the current version where they are, for its priority and time limit.
    fn update_members(&mut self, members: &Members<'_>) {
        let job = self.record.job();
        let mut seats = members.iter().flat_map(BTreeMap::values);
        let may_update = seats.all(|seat| self.may_take_new_version(seat.allocation));
        for (position, seats) in members.iter().enumerate() {
            let outdated: Vec<_> = (seats.values())
                .filter(|seat| may_update && seat.is_live() && !self.is_current(seat.allocation))
                .map(|seat| seat.allocation)
                .collect();
            let counts = self.out.counts_of(job.groups[position].name());
            counts.in_place = count_of(outdated.len());
            counts.ignore = count_of(seats.len() - outdated.len());
            self.out
                .in_place
                .extend(outdated.first().map(|first| InPlace {
                    shape: Arc::new(Shape::of(job, position)),
                    deployment: None,
                    placed_as: Some(first.template.clone()),
                    ids: outdated.iter().map(|member| member.id()).collect(),
                }));
        }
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
        is_final && self.record.is_current_work(seat.allocation)
    }

    /// Whether a member may not be replaced yet.
    fn delays_gang(&self, seat: &Seat<'_>) -> bool {
        match seat.standing {
            Standing::Failed { retry } => {
                self.record.is_current_work(seat.allocation) && retry > Some(self.occasion.now)
            }
            Standing::Resting => {
                seat.allocation.status() != ClientStatus::Complete
                    && !(seat.allocation.progress().stop).is_some_and(StopReason::is_failure)
            }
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

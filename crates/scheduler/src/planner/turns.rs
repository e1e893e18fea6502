//! Filling one plan with the turns of jobs.

use foldhash::HashMap;
use muster_model::id::JobKey;
use muster_state::Step;

use super::Planner;
use crate::guests::is_guest;
use crate::order::Turn;
use crate::start::{Round, overflow_time};
use crate::waiting::Waiting;
use crate::work::Work;

/// What a reconcile costs by itself.
const RECONCILE_UNITS: usize = 4;
/// Of one blocked job in one slice. A retry that fails may move a reservation, and so make a new offer
/// to the jobs that are blocked, itself included.
const MAX_RETRIES: u32 = 16;

impl Planner {
    pub(super) fn fill_slice(&mut self, steps: &mut Vec<Step>) {
        let (mut budget, mut retries) = (self.slice, HashMap::<JobKey, u32>::default());
        self.offer_peers();
        // Retries that come to nothing make no plan, and so must not end the slice.
        while budget > 0 || steps.is_empty() {
            let is_busy = |job: &JobKey| {
                self.tracks
                    .get(job)
                    .is_some_and(|it| it.plans_in_flight > 0)
            };
            let Some(turn) = self
                .order
                .next(&mut self.ledger, &mut self.reservations, is_busy)
            else {
                match self.offer_peers() {
                    true => continue,
                    false => break,
                }
            };
            let has_news = (self.tracks.get(&turn.job)).is_some_and(|it| it.wanted);
            if !has_news && self.order.waiting(&turn.job).is_some() {
                let count = retries.entry(turn.job.clone()).or_default();
                *count += 1;
                if *count > MAX_RETRIES {
                    continue;
                }
            }
            budget = budget.max(1);
            if is_guest(&turn.job) {
                self.take_guest_turn(&turn, &mut budget);
                match budget {
                    0 => break,
                    _ => continue,
                }
            }
            steps.extend(self.take_turn(&turn, &mut budget));
            self.line_up(&turn.job);
        }
    }

    /// A run that starts frees no room, and yet may be what others wait for.
    fn offer_peers(&mut self) -> bool {
        let has_news = self.ledger.census.take_news();
        if has_news {
            self.order.widen(|_| ());
        }
        has_news
    }

    fn take_turn(&mut self, turn: &Turn, budget: &mut usize) -> Option<Step> {
        let job = &turn.job;
        let track = self.tracks.entry(job.clone()).or_default();
        if track.penalty > 0 || (track.work.is_none() && track.plans_in_flight > 0) {
            track.wanted |= track.work.is_none();
            return None;
        }
        let begin = || {
            track.wanted = false;
            self.order.unblock(job);
            let work = Work::begin(&self.state, job, &mut self.ledger, &mut self.dice)?;
            Some((Box::new(work), None))
        };
        let Some((mut work, mut failed_at)) = track.work.take().or_else(begin) else {
            self.ledger.queues.set_pending(job, None);
            self.stop_waiting(job);
            return None;
        };
        if self.ledger.queues.has_static() {
            self.ledger.queues.refresh_now_and_then();
        }
        let since = self
            .waiting_since
            .get(job)
            .copied()
            .unwrap_or(self.ledger.now);
        let mut round = Round {
            since,
            rivals: self.order.rivals(turn.leaf, &self.ledger.queues),
            ledger: &mut self.ledger,
            dice: &mut self.dice,
            reservations: &mut self.reservations,
        };
        let step = work.advance(&self.state, &mut round, budget);
        *budget = budget.saturating_sub(RECONCILE_UNITS);
        track.plans_in_flight += usize::from(step.is_some());
        if step.as_ref().is_some_and(|step| !step.starts.is_empty()) {
            self.reservations.release(job);
        }
        let demand = work.demand(&self.ledger.queues);
        self.ledger.queues.set_pending(job, demand);
        if work.starter.as_ref().is_some_and(|it| !it.wants.is_empty()) {
            failed_at.get_or_insert(self.order.generation());
        }
        if !work.is_done() {
            track.work = Some((work, failed_at));
        } else if let Some((generation, starter)) = failed_at.zip(work.starter) {
            // Room that was freed between its steps has not been offered to it.
            track.wanted |= generation != self.order.generation();
            let (wants, claimant) = (starter.wants, starter.tenant.claimant);
            self.block(Waiting {
                wants,
                claimant,
                since,
            });
        } else {
            self.stop_waiting(job);
        }
        step
    }

    fn block(&mut self, waiting: Waiting) {
        let turn = Turn::of(&self.state, &waiting.claimant.job, &mut self.ledger.queues);
        self.waiting_since.insert(turn.job.clone(), waiting.since);
        if let Some(record) = self.state.job(&turn.job)
            && let Some(at) =
                overflow_time(record, waiting.since).filter(|at| *at > self.ledger.now)
        {
            self.timers.insert((at, turn.job.clone()));
        }
        self.chores
            .expect_claim(turn.leaf, waiting.since, &self.ledger);
        self.reservations.consider(&waiting, &mut self.ledger);
        self.order.block(turn, waiting);
    }

    fn stop_waiting(&mut self, job: &JobKey) {
        self.waiting_since.remove(job);
        self.reservations.release(job);
    }
}

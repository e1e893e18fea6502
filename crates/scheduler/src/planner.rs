//! The one planner. It owns the ledger and runs ahead of the log.
//!
//! Its owner feeds it every applied entry, in order ([`Planner::observe`]), and submits the plans
//! that it makes, in order ([`Planner::next_plan`]).

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::allocation::Allocation;
use muster_model::evaluation::{EvalStatus, Evaluation};
use muster_model::id::{JobKey, NodeId};
use muster_model::time::Timestamp;
use muster_state::{Change, Delta, Epoch, JobRecord, Plan, Refusal, Stale, State, Step};

use crate::chores::Chores;
use crate::guests::{Pool, is_guest};
use crate::ledger::Ledger;
use crate::order::{Order, Turn};
use crate::place::Dice;
use crate::reservations::Reservations;
use crate::start::{Round, overflow_time};
use crate::waiting::Waiting;
use crate::work::Work;

/// The work in one plan, in units of about one allocation. Urgent work waits for at most
/// `MAX_IN_FLIGHT` such plans.
const SLICE: usize = 512;
const MAX_IN_FLIGHT: usize = 4;
/// What a reconcile costs by itself.
const RECONCILE_UNITS: usize = 4;
/// How many plans others may make before a job that has spoiled one has its next turn.
const PENALTY_PLANS: u32 = 4;
/// Of one blocked job in one slice. A retry that fails may move a reservation, and so make a new offer
/// to the jobs that are blocked, itself included.
const MAX_RETRIES: u32 = 16;

/// What the planner has under way for one job.
#[derive(Default)]
struct Track {
    /// A reconcile with steps still to make, and the generation of freed room when it first failed.
    work: Option<(Box<Work>, Option<u64>)>,
    plans_in_flight: usize,
    /// It has to be reconciled, once its work is done and committed.
    wanted: bool,
    /// The plans that it has yet to sit out.
    penalty: u32,
}

pub struct Planner {
    pub(crate) state: Arc<State>,
    pub(crate) ledger: Ledger,
    pub(crate) dice: Dice,
    epoch: Epoch,
    in_flight: VecDeque<Arc<Plan>>,
    pub(crate) order: Order,
    pub(crate) reservations: Reservations,
    pub(crate) chores: Chores,
    pub(crate) guests: Vec<Pool>,
    /// Since when each job has had work that could not start.
    waiting_since: HashMap<JobKey, Timestamp>,
    tracks: HashMap<JobKey, Track>,
    penalized: Vec<JobKey>,
    /// Delayed evaluations.
    timers: BTreeSet<(Timestamp, JobKey)>,
    pub(crate) slice: usize,
}

impl Planner {
    /// Recovers in two phases. It charges every run before it returns, and then takes up the waiting
    /// jobs in their order, as it is asked for plans. Their delays before reclaiming begin anew.
    ///
    /// `seed` must never be used twice in one cluster, because the ids of allocations are drawn from it.
    pub fn new(state: Arc<State>, term: u64, seed: [u8; 32]) -> Self {
        let mut planner = Self {
            ledger: Ledger::of(&state),
            dice: Dice::new(seed),
            epoch: Epoch { term, number: 0 }.max(state.epoch().next()),
            in_flight: VecDeque::new(),
            order: Order::default(),
            reservations: Reservations::default(),
            chores: Chores::default(),
            guests: Vec::new(),
            waiting_since: HashMap::default(),
            tracks: HashMap::default(),
            penalized: Vec::new(),
            timers: BTreeSet::new(),
            slice: SLICE,
            state: state.clone(),
        };
        for (pool, _) in state.checkpoints() {
            planner.find_or_add_pool(pool);
        }
        for eval in state
            .evaluations()
            .by_age(..)
            .filter(|eval| eval.status.is_open())
        {
            planner.schedule(eval);
        }
        planner
    }

    /// Takes in one applied entry: its changes and, if it was a plan, the plan and any refusal.
    /// `state` includes the entry. It may include later ones too, if they are all observed before the
    /// next plan is asked for.
    pub fn observe(
        &mut self,
        state: &Arc<State>,
        changes: &[Change],
        plan: Option<(&Plan, Option<&Refusal>)>,
    ) {
        self.state = state.clone();
        self.stir_guests();
        changes.iter().for_each(|change| self.take_change(change));
        match plan.filter(|(plan, _)| plan.epoch == self.epoch) {
            Some((_, None)) => self.plan_committed(),
            Some((_, Some(refusal))) => self.plan_refused(refusal),
            None => (),
        }
    }

    fn take_change(&mut self, change: &Change) {
        match change {
            Change::Allocation(delta) => self.take_allocation(delta),
            Change::Node(Delta::Removed(node)) => {
                if let Some(slot) = self.ledger.fleet.slot(node.id()) {
                    self.reservations.release_slot(slot);
                }
                // What it ran no longer counts against any limit.
                self.room_freed(node.id());
                self.ledger.remove_node(node.id());
            }
            Change::Slack(node) => {
                if let Some(slot) = self.ledger.fleet.slot(*node) {
                    self.ledger.set_slack(slot, self.state.slack(*node));
                    self.chores.slack_changed(slot);
                    self.order.widen(|offer| offer.slots.extend([slot]));
                }
            }
            Change::Node(delta) => {
                let slot = self.ledger.put_node(delta.latest(), &self.state);
                self.room_freed(delta.latest().id());
                // Its runs may now count towards another value of a distinct property.
                let jobs = self.ledger.runs(slot).iter().map(|run| &run.template.key);
                let limited: Vec<_> = jobs
                    .filter(|job| self.waits_on_itself(job))
                    .cloned()
                    .collect();
                limited.iter().for_each(|job| self.want(job));
            }
            Change::Evaluation(Delta::Created(eval)) if eval.status == EvalStatus::Pending => {
                self.schedule(eval)
            }
            Change::Job(delta)
                if delta.before().map(|old| old.fence) != delta.after().map(|new| new.fence) =>
            {
                self.take_new_fence(delta)
            }
            Change::SchedulerConfig | Change::Pool(_) => {
                self.order.jobs().iter().for_each(|job| self.want(job))
            }
            Change::Queues => self.rebuild_queues(),
            Change::Job(_)
            | Change::Evaluation(_)
            | Change::Deployment(_)
            | Change::Access
            | Change::Variable(_)
            | Change::Namespace(_) => (),
        }
    }

    fn take_allocation(&mut self, delta: &Delta<Allocation>) {
        let allocation = delta.latest();
        // Room is as good as freed for a job that may now wait for the run, or evict it.
        let yields = delta.before().is_some_and(|old| {
            (old.is_wanted() && !allocation.is_wanted())
                || old.template.priority() > allocation.template.priority()
                || old.job().is_preemptible() != allocation.job().is_preemptible()
        });
        if self.ledger.observe(allocation) || yields {
            self.room_freed(allocation.node());
            if self.waits_on_itself(allocation.key()) {
                self.want(allocation.key());
            }
        }
        if delta.before().is_none()
            && let Some(slot) = self.ledger.fleet.slot(allocation.node())
        {
            self.ledger.learn(slot, &allocation.template);
        }
    }

    /// Whatever moved the fence has also made an evaluation.
    fn take_new_fence(&mut self, delta: &Delta<JobRecord>) {
        let record = delta.latest();
        self.order.unblock(&record.key);
        self.reservations.release(&record.key);
        if record.moved_to.is_some() || record.set_priority.is_some() {
            // An operator's order outranks who came first.
            self.reservations.release_pool(record.job().pool());
        }
        if let Some(track) = self.tracks.get_mut(&record.key) {
            track.wanted |= track.work.take().is_some();
        }
    }

    /// Everything that holds a queue's number is dropped, and worked out again.
    fn rebuild_queues(&mut self) {
        self.ledger.rebuild_queues(&self.state);
        self.reservations = Reservations::default();
        self.chores.start_over();
        let mut jobs = std::mem::take(&mut self.order).jobs();
        let tracks = self.tracks.iter_mut();
        jobs.extend(tracks.filter_map(|(job, track)| track.work.take().map(|_| job.clone())));
        self.enrol_guests_again();
        jobs.iter().for_each(|job| self.want(job));
    }

    fn room_freed(&mut self, node: NodeId) {
        let slot = self.ledger.fleet.slot(node);
        self.order.widen(|offer| offer.slots.extend(slot));
        self.chores.room_freed();
    }

    /// Whether the end of one of a job's runs may let it start another on some other node.
    fn waits_on_itself(&self, job: &JobKey) -> bool {
        let waiting = self.order.waiting(job);
        waiting.is_some_and(|(_, waiting)| waiting.is_limited_by_zone())
    }

    fn schedule(&mut self, eval: &Evaluation) {
        match eval.wait_until {
            Some(at) => drop(self.timers.insert((at, eval.job.clone()))),
            None => self.want(&eval.job),
        }
    }

    fn want(&mut self, job: &JobKey) {
        if is_guest(job) {
            return self.wake_line(job);
        }
        self.tracks.entry(job.clone()).or_default().wanted = true;
        self.line_up(job);
    }

    /// Puts a job in line if it can act, and forgets it if it has nothing under way.
    fn line_up(&mut self, job: &JobKey) {
        let Some(track) = self.tracks.get(job).filter(|track| track.penalty == 0) else {
            return;
        };
        if track.work.is_some() || (track.wanted && track.plans_in_flight == 0) {
            let turn = Turn::of(&self.state, job, &mut self.ledger.queues);
            self.order.make_ready(turn);
        } else if track.plans_in_flight == 0 {
            self.tracks.remove(job);
        }
    }

    fn plan_committed(&mut self) {
        let Some(plan) = self.in_flight.pop_front() else {
            return;
        };
        for Step { job, .. } in &plan.steps {
            if let Some(track) = self.tracks.get_mut(job) {
                track.plans_in_flight -= 1;
            }
            self.line_up(job);
        }
    }

    /// The plans behind a refused one will be refused too, so all are undone at once.
    fn plan_refused(&mut self, refusal: &Refusal) {
        self.epoch = self.epoch.next();
        if let Refusal::Stale(Stale::Job(job)) = refusal {
            // If it keeps changing, the work that it has just spoiled must get ahead of it.
            self.tracks.entry(job.clone()).or_default().penalty = PENALTY_PLANS;
            self.penalized.push(job.clone());
        }
        for plan in std::mem::take(&mut self.in_flight) {
            for step in &plan.steps {
                self.undo(step);
                let track = self.tracks.entry(step.job.clone()).or_default();
                (track.work, track.plans_in_flight) = (None, 0);
                self.want(&step.job);
            }
        }
    }

    fn undo(&mut self, step: &Step) {
        for row in step.starts.iter().flat_map(|starts| &starts.rows) {
            self.ledger.release(row.node, row.id);
            self.room_freed(row.node);
        }
        for allocation in step
            .stops
            .iter()
            .filter_map(|stop| self.state.allocations().get(stop.id))
        {
            if let Some((slot, position)) = self.ledger.find(allocation.node(), allocation.id()) {
                self.ledger
                    .set_stopping(slot, position, !allocation.is_wanted());
            }
        }
    }

    /// When something falls due, and so [`Self::next_plan`] has to be called.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let evaluation = self.timers.first().map(|(at, _)| *at);
        let reservation = self.reservations.next_deadline(&self.ledger.queues);
        let (chores, guests) = (self.chores.next_deadline(), self.next_guest_deadline());
        [evaluation, reservation, chores, guests]
            .into_iter()
            .flatten()
            .min()
    }

    /// `None` when there is nothing to do until more is observed or the deadline comes.
    pub fn next_plan(&mut self, now: Timestamp) -> Option<Arc<Plan>> {
        self.ledger.now = now;
        self.mind_guests();
        let plan = self.plan_slice(now);
        self.answer_guests();
        plan
    }

    fn plan_slice(&mut self, now: Timestamp) -> Option<Arc<Plan>> {
        if self.ledger.queues.needs_rebuilding() {
            self.rebuild_queues();
        }
        self.reservations.expire(&mut self.ledger);
        self.chores.run(&mut self.ledger, &mut self.order);
        while self.timers.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.want(&job);
        }
        if self.in_flight.len() >= MAX_IN_FLIGHT || self.state.scheduler_config().pause_eval_broker
        {
            return None;
        }
        let mut steps = self.unclaimed_evictions();
        self.fill_slice(&mut steps);
        if steps.is_empty() && self.serve_penalties(PENALTY_PLANS) {
            self.fill_slice(&mut steps);
        }
        let usage = self.chores.usage.take().map(Arc::new);
        if steps.is_empty() && usage.is_none() {
            return None;
        }
        self.serve_penalties(1);
        let plan = Arc::new(Plan {
            epoch: self.epoch,
            seen: self.state.index(),
            steps,
            usage,
        });
        self.in_flight.push_back(plan.clone());
        Some(plan)
    }

    /// Says whether any job was serving one.
    fn serve_penalties(&mut self, plans: u32) -> bool {
        let penalized = std::mem::take(&mut self.penalized);
        for job in &penalized {
            let Some(track) = self.tracks.get_mut(job) else {
                continue;
            };
            track.penalty = track.penalty.saturating_sub(plans);
            if track.penalty > 0 {
                self.penalized.push(job.clone());
            }
            self.line_up(job);
        }
        !penalized.is_empty()
    }

    fn unclaimed_evictions(&mut self) -> Vec<Step> {
        let stops = std::mem::take(&mut self.chores.stops).into_iter();
        let (of_guests, of_jobs): (Vec<_>, Vec<_>) = stops.partition(|(job, _)| is_guest(job));
        (of_guests.iter()).for_each(|(_, stops)| self.evict_guests(stops));
        let steps = of_jobs.into_iter().map(|(job, stops)| {
            self.tracks.entry(job.clone()).or_default().plans_in_flight += 1;
            let fence = self.state.job(&job).map_or(0, |record| record.fence);
            Step {
                stops,
                ..Step::new(job, fence)
            }
        });
        steps.collect()
    }

    fn fill_slice(&mut self, steps: &mut Vec<Step>) {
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

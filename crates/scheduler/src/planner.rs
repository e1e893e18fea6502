//! The one planner. It owns the ledger and runs ahead of the log.
//!
//! Its owner feeds it every applied entry, in order ([`Planner::observe`]), and submits the plans
//! that it makes, in order ([`Planner::next_plan`]).

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::evaluation::{EvalStatus, Evaluation};
use muster_model::id::JobKey;
use muster_model::time::Timestamp;
use muster_state::{Change, Delta, Epoch, Plan, Refusal, Stale, State, Step};

use crate::ledger::Ledger;
use crate::order::{Order, Turn};
use crate::place::Dice;
use crate::work::Work;

/// The work in one plan, in units of about one allocation. Urgent work waits for at most
/// `MAX_IN_FLIGHT` such plans.
const SLICE: usize = 512;
const MAX_IN_FLIGHT: usize = 4;
/// What a reconcile costs by itself.
const RECONCILE_UNITS: usize = 4;
/// How many plans others may make before a job that has spoiled one has its next turn.
const PENALTY_PLANS: u32 = 4;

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
    state: Arc<State>,
    pub(crate) ledger: Ledger,
    dice: Dice,
    epoch: Epoch,
    in_flight: VecDeque<Arc<Plan>>,
    order: Order,
    tracks: HashMap<JobKey, Track>,
    penalized: Vec<JobKey>,
    /// Delayed evaluations.
    timers: BTreeSet<(Timestamp, JobKey)>,
    pub(crate) slice: usize,
}

impl Planner {
    /// Rebuilds the ledger and the line from the state. `seed` must never be used twice in one
    /// cluster, because the ids of allocations are drawn from it.
    pub fn new(state: Arc<State>, term: u64, seed: [u8; 32]) -> Self {
        let mut planner = Self {
            ledger: Ledger::of(&state),
            dice: Dice::new(seed),
            epoch: Epoch { term, number: 0 }.max(state.epoch().next()),
            in_flight: VecDeque::new(),
            order: Order::default(),
            tracks: HashMap::default(),
            penalized: Vec::new(),
            timers: BTreeSet::new(),
            slice: SLICE,
            state: state.clone(),
        };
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
        changes.iter().for_each(|change| self.take_change(change));
        match plan.filter(|(plan, _)| plan.epoch == self.epoch) {
            Some((_, None)) => self.plan_committed(),
            Some((_, Some(refusal))) => self.plan_refused(refusal),
            None => (),
        }
    }

    fn take_change(&mut self, change: &Change) {
        match change {
            Change::Allocation(delta) => {
                let allocation = delta.latest();
                // Room is as good as freed for a job that may now wait for the run, or evict it.
                let yields = delta.before().is_some_and(|old| {
                    (old.is_wanted() && !allocation.is_wanted())
                        || old.job().priority() > allocation.job().priority()
                });
                if self.ledger.observe(allocation) || yields {
                    self.order.room_freed(allocation.node());
                    if self.order.waits_on_itself(allocation.key()) {
                        self.want(allocation.key());
                    }
                }
            }
            Change::Node(Delta::Removed(node)) => self.ledger.remove_node(node.id()),
            Change::Node(delta) => {
                let slot = self.ledger.put_node(delta.latest(), &self.state);
                self.order.room_freed(delta.latest().id());
                // Its runs may now count towards another value of a distinct property.
                let jobs = self.ledger.runs(slot).iter().map(|run| &run.template.key);
                let limited: Vec<_> = jobs
                    .filter(|job| self.order.waits_on_itself(job))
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
                // Whatever moved the fence has also made an evaluation.
                let key = &delta.latest().key;
                self.order.unblock(key);
                if let Some(track) = self.tracks.get_mut(key) {
                    track.wanted |= track.work.take().is_some();
                }
            }
            Change::SchedulerConfig | Change::Pool(_) => self
                .order
                .blocked_jobs()
                .iter()
                .for_each(|job| self.want(job)),
            Change::Job(_)
            | Change::Evaluation(_)
            | Change::Deployment(_)
            | Change::Access
            | Change::Variable(_)
            | Change::Namespace(_) => (),
        }
    }

    fn schedule(&mut self, eval: &Evaluation) {
        match eval.wait_until {
            Some(at) => drop(self.timers.insert((at, eval.job.clone()))),
            None => self.want(&eval.job),
        }
    }

    fn want(&mut self, job: &JobKey) {
        self.tracks.entry(job.clone()).or_default().wanted = true;
        self.line_up(job);
    }

    /// Puts a job in line if it can act, and forgets it if it has nothing under way.
    fn line_up(&mut self, job: &JobKey) {
        let Some(track) = self.tracks.get(job).filter(|track| track.penalty == 0) else {
            return;
        };
        if track.work.is_some() || (track.wanted && track.plans_in_flight == 0) {
            self.order.make_ready(Turn::of(&self.state, job));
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
            self.order.room_freed(row.node);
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

    /// When a delayed evaluation falls due, and so [`Self::next_plan`] has to be called.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// `None` when there is nothing to do until more is observed or the deadline comes.
    pub fn next_plan(&mut self, now: Timestamp) -> Option<Arc<Plan>> {
        while self.next_deadline().is_some_and(|at| at <= now)
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.want(&job);
        }
        if self.in_flight.len() >= MAX_IN_FLIGHT || self.state.scheduler_config().pause_eval_broker
        {
            return None;
        }
        let mut steps = self.fill_slice(now);
        if steps.is_empty() && self.serve_penalties(PENALTY_PLANS) {
            steps = self.fill_slice(now);
        }
        if steps.is_empty() {
            return None;
        }
        self.serve_penalties(1);
        let plan = Arc::new(Plan {
            epoch: self.epoch,
            seen: self.state.index(),
            steps,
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

    fn fill_slice(&mut self, now: Timestamp) -> Vec<Step> {
        let (mut steps, mut budget) = (Vec::new(), self.slice);
        // Retries that come to nothing make no plan, and so must not end the slice.
        while budget > 0 || steps.is_empty() {
            // A job that is woken may not be able to act yet, and then the room is offered onwards.
            while let Some(woken) = self.order.next_woken(&mut self.ledger) {
                self.want(&woken);
            }
            let Some(job) = self.order.next_ready() else {
                break;
            };
            budget = budget.max(1);
            steps.extend(self.take_turn(&job, now, &mut budget));
            self.line_up(&job);
        }
        steps
    }

    fn take_turn(&mut self, job: &JobKey, now: Timestamp, budget: &mut usize) -> Option<Step> {
        let track = self
            .tracks
            .get_mut(job)
            .filter(|track| track.penalty == 0)?;
        let (mut work, mut failed_at) = match track.work.take() {
            Some(unfinished) => unfinished,
            None if track.plans_in_flight > 0 => return None,
            None => {
                track.wanted = false;
                self.order.unblock(job);
                (
                    Box::new(Work::begin(
                        &self.state,
                        job,
                        now,
                        &mut self.ledger,
                        &mut self.dice,
                    )?),
                    None,
                )
            }
        };
        let step = work.advance(&self.state, &mut self.ledger, &mut self.dice, budget);
        *budget = budget.saturating_sub(RECONCILE_UNITS);
        track.plans_in_flight += usize::from(step.is_some());
        if !work.unmet.is_empty() {
            failed_at.get_or_insert(self.order.generation());
        }
        if !work.is_done() {
            track.work = Some((work, failed_at));
        } else if let Some(generation) = failed_at {
            // Room that was freed between its steps has not been offered to it.
            track.wanted |= generation != self.order.generation();
            self.order.block(Turn::of(&self.state, job), work.unmet);
        }
        step
    }
}

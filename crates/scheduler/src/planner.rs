//! The one planner. It owns the engine, gives jobs and pods their turns, and runs ahead of the log.
//!
//! Its owner feeds it every applied entry, in order ([`Planner::observe`]), and submits the plans
//! that it makes, in order ([`Planner::next_plan`]).

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use muster_engine::Engine;
use muster_engine::ids::WorkloadId;
use muster_engine::workload::Stop;
use muster_model::allocation::Allocation;
use muster_model::evaluation::EvalStatus;
use muster_model::external::{self, Checkpoint};
use muster_model::id::JobKey;
use muster_model::node::Node;
use muster_model::rebalance::Rebalance;
use muster_model::restriction::NodeRef;
use muster_model::time::Timestamp;
use muster_state::{
    Change, Delta, Epoch, Order, Plan, Refusal, Revision, Stale, State, Step, Usage,
};

use crate::explain::Explainer;
use crate::jobs::{Jobs, Mirror, mirror_gpu_time, new_engine};
use crate::pods::{Answers, Pods};
use crate::quarantine::Warden;
use crate::rebalance::{Proposal, Rebalancing, StartError, Survey};
use crate::restrictions;
use crate::translate::{STATE, decayed_usage, is_for_pod};

/// The work in one plan, in units of about one allocation. Urgent work waits for at most
/// `MAX_IN_FLIGHT` such plans.
const SLICE: usize = 256;
const MAX_IN_FLIGHT: usize = 4;
const MAX_ORDERS: usize = 4096;
/// Of one blocked workload in one slice. A retry that fails may move a reservation, and so make a new offer
/// to the workloads that are blocked, itself included.
const MAX_RETRIES: u32 = 16;

/// Turns that come to nothing make no plan. After so much work of that kind the slice ends all the same, so that urgent work is heard of.
const MAX_FRUITLESS: usize = 4 * SLICE;

pub struct Planner {
    pub(crate) state: Arc<State>,
    pub(crate) engine: Engine,
    mirror: Mirror,
    pub(crate) jobs: Jobs,
    pub(crate) pods: Pods,
    pub(crate) warden: Warden,
    rebalancing: Rebalancing,
    /// Decided, and waiting for the plans in flight to commit.
    orders: Vec<Order>,
    has_stale_restrictions: bool,
    pub(crate) epoch: Epoch,
    in_flight: VecDeque<Arc<Plan>>,
    pub(crate) slice: usize,
    is_cut_short: bool,
}

impl Planner {
    /// Recovers in two phases. It charges every run before it returns, and then takes up the waiting
    /// jobs in their order, as it is asked for plans. Their delays before reclaiming begin anew.
    ///
    /// `seed` must never be used twice in one cluster, because the ids of allocations are drawn from it.
    pub fn new(state: Arc<State>, term: u64, seed: [u8; 32]) -> Self {
        let mut planner = Self::of_what_runs(&state, term, seed);
        planner.warden = Warden::new(&state);
        planner.take_up_waiting_jobs(|_| true);
        planner
    }

    pub(crate) fn take_up_waiting_jobs(&mut self, is_chosen: impl Fn(&JobKey) -> bool) {
        for eval in self
            .state
            .evaluations()
            .by_age(..)
            .filter(|eval| eval.status.is_open() && is_chosen(&eval.job))
        {
            self.jobs.schedule(eval, &self.state, &mut self.engine);
        }
    }

    /// With pods charged as their last checkpoints say, and nothing waiting.
    pub(crate) fn of_what_runs(state: &Arc<State>, term: u64, seed: [u8; 32]) -> Self {
        Self::with_nodes(state, state.nodes(..), term, seed)
    }

    /// The same. The order of the state's `nodes` breaks ties between them.
    pub(crate) fn with_nodes<'a>(
        state: &Arc<State>,
        nodes: impl Iterator<Item = &'a Arc<Node>>,
        term: u64,
        seed: [u8; 32],
    ) -> Self {
        let (mut engine, mut mirror, mut pods) =
            (new_engine(state, seed), Mirror::default(), Pods::default());
        for node in nodes {
            mirror.put_node(node, state, &mut engine.ledger);
        }
        for record in state.jobs(..) {
            mirror_gpu_time(record, false, &mut engine.ledger);
        }
        for (pool, _) in state.checkpoints() {
            pods.open(pool, state, &mut engine);
        }
        engine.restrict(restrictions::of_state(state, &pods));
        Self {
            warden: Warden::default(),
            rebalancing: Rebalancing::default(),
            orders: Vec::new(),
            has_stale_restrictions: false,
            state: state.clone(),
            engine,
            mirror,
            jobs: Jobs::default(),
            pods,
            epoch: Epoch { term, number: 0 }.max(state.epoch().next()),
            in_flight: VecDeque::new(),
            slice: SLICE,
            is_cut_short: false,
        }
    }

    /// Answers questions, which change nothing.
    pub fn explainer(&self) -> Explainer<'_> {
        Explainer::new(&self.state, &self.engine, &self.pods)
    }

    /// Gives a pool's decisions about its pods to `listener` from now on. It should only pass them on.
    pub fn host(&mut self, pool: &str, listener: impl FnMut(Answers) + Send + 'static) {
        (self.pods.open(pool, &self.state, &mut self.engine)).listen(Box::new(listener));
    }

    /// Takes in what a pool's system says. No pod is placed between two of these changes.
    pub fn observe_pods(&mut self, pool: &str, changes: Vec<external::Change>, now: Timestamp) {
        self.engine.ledger.now = now;
        let is_about_nodes = |change: &_| {
            matches!(
                change,
                external::Change::Node(_)
                    | external::Change::NodeGone(_)
                    | external::Change::Listed
            )
        };
        if changes.iter().any(is_about_nodes) {
            self.has_stale_restrictions = true;
            self.warden.look_again();
        }
        (self.pods.open(pool, &self.state, &mut self.engine)).take_all(changes);
        for pool in &mut self.pods.pools {
            self.warden.take_milestones(pool, &self.state, now);
        }
    }

    /// Whether a pool of pods has a node of that name.
    pub fn has_node(&self, pool: &str, name: &str) -> bool {
        self.pods
            .named(pool)
            .is_some_and(|pool| pool.has_node(name))
    }

    /// What a rebalance is planned on.
    pub fn survey(&self) -> Survey {
        Survey::new(self.state.clone(), self.engine.rebalancer(), &self.pods)
    }

    /// Keeps it for [`Self::start_rebalance`].
    pub fn remember(&mut self, proposal: Proposal) {
        self.rebalancing.remember(proposal);
    }

    pub fn start_rebalance(&mut self, id: &str) -> Result<(), StartError> {
        self.has_stale_restrictions = true;
        self.rebalancing.start(id, self.engine.ledger.now)
    }

    pub fn cancel_rebalance(&mut self) {
        self.has_stale_restrictions = true;
        self.rebalancing.end();
    }

    /// The one that is under way, or the last of this leadership term.
    pub fn rebalance(&self) -> Option<&Rebalance> {
        self.rebalancing.report()
    }

    /// Asks its system to end an application. Says whether there is one.
    pub fn kill_app(&mut self, pool: &str, name: &str) -> bool {
        self.pods.kill_app(pool, name)
    }

    /// `None` until the pool's listing is complete.
    pub fn checkpoint(&self, pool: &str) -> Option<Checkpoint> {
        self.pods.named(pool)?.checkpoint(&self.engine.ledger)
    }

    /// For a pool that the cluster no longer has.
    pub fn drop_checkpoint(&mut self, pool: &str) {
        if let Some(pool) = self.pods.named(pool) {
            self.engine.remove_node(pool.checkpoint_node);
        }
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
        self.pods.note_reasons_may_differ();
        changes.iter().for_each(|change| self.take_change(change));
        match plan.filter(|(plan, _)| plan.epoch == self.epoch) {
            Some((_, None)) => self.plan_committed(),
            Some((_, Some(refusal))) => self.plan_refused(refusal),
            None => (),
        }
    }

    fn take_change(&mut self, change: &Change) {
        let (state, engine) = (&*self.state, &mut self.engine);
        match change {
            Change::Allocation(delta) => {
                self.jobs.memory.take_allocation(delta);
                self.warden.take_allocation(delta, state);
            }
            Change::Node(delta) => {
                self.jobs.memory.take_node(delta, state);
                self.warden.take_node(delta.latest());
                self.has_stale_restrictions |= delta.before().is_none();
                if state
                    .quarantines_on(NodeRef::Own(delta.latest().id()))
                    .next()
                    .is_some()
                {
                    self.warden.look_again();
                }
            }
            Change::SchedulerConfig => self.warden.look_again(),
            Change::Job(delta) => {
                self.jobs.memory.take_job(delta);
                let version =
                    |record: &Arc<muster_state::JobRecord>| record.job().job_modify_index();
                if let Some(new) = delta
                    .after()
                    .filter(|new| delta.before().map(version) != Some(version(new)))
                {
                    self.warden.back_offs.take_job(new);
                }
            }
            _ => {}
        }
        match change {
            Change::Allocation(delta) => {
                if makes_way_for_next_pod(delta) {
                    self.jobs.wake(delta.latest().key(), state, engine);
                }
                if self.mirror.take_allocation(delta, engine) {
                    let run = delta.latest();
                    match (run.job().array.as_ref()).and_then(|array| array.max_parallel()) {
                        Some(_) => self.jobs.wake(run.key(), state, engine),
                        None => self.jobs.wake_if_limited_by_zone(run.key(), state, engine),
                    }
                    if !run.group().volumes.is_empty() {
                        self.wake_users_of_volumes();
                    }
                }
            }
            Change::Node(Delta::Removed(node)) => engine.remove_node(node.id()),
            Change::Slack(node) => engine.set_slack(*node, state.slack(*node)),
            Change::Node(delta) => {
                let slot = (self.mirror).put_node(delta.latest(), state, &mut engine.ledger);
                engine.offer_node(delta.latest().id());
                // Its runs may now count towards another value of a distinct property.
                let runs = engine.ledger.runs(slot).iter();
                let jobs: Vec<_> = runs.map(|run| run.workload().id.name.clone()).collect();
                for job in &jobs {
                    self.jobs.wake_if_limited_by_zone(job, state, engine);
                }
                // A pool of pods takes jobs a moment before it has its partition.
                if delta.before().is_none() && delta.latest().fingerprint.partition.is_some() {
                    (self.engine.order.workloads().iter()).for_each(|id| self.wake(id));
                }
            }
            Change::Evaluation(Delta::Created(eval)) if eval.status == EvalStatus::Pending => {
                self.jobs.schedule(eval, state, engine);
            }
            Change::Job(delta) => {
                mirror_gpu_time(delta.latest(), delta.after().is_none(), &mut engine.ledger);
                if delta.before().map(|old| old.fence) != delta.after().map(|new| new.fence) {
                    self.jobs.take_new_fence(delta.latest(), engine);
                }
                self.jobs.wake_counterparts(delta, state, engine);
            }
            Change::SchedulerConfig | Change::Pool(_) => {
                (self.engine.order.workloads().iter()).for_each(|id| self.wake(id));
            }
            Change::Volumes => self.wake_users_of_volumes(),
            Change::Queues => self.rebuild_queues(),
            Change::Restrictions => {
                self.has_stale_restrictions = true;
                self.warden.look_again();
                self.pods.reconsider_maintenance(engine.ledger.now);
            }
            Change::Collected(..)
            | Change::Runs(_)
            | Change::Evaluation(_)
            | Change::Deployment(_)
            | Change::Access
            | Change::Trust
            | Change::Variable(_)
            | Change::Namespace(_) => (),
        }
    }

    fn wake(&mut self, id: &WorkloadId) {
        let (state, engine) = (&*self.state, &mut self.engine);
        match id.store {
            STATE => self.jobs.wake(&id.name, state, engine),
            store => self.pods.pool_of(store, state, engine).wake(id),
        }
    }

    /// Their shapes say where their volumes could be had when they were last reconciled.
    fn wake_users_of_volumes(&mut self) {
        for id in self
            .engine
            .order
            .workloads()
            .iter()
            .filter(|id| id.store == STATE)
        {
            let groups = self
                .state
                .job(&id.name)
                .into_iter()
                .flat_map(|record| &record.job().groups);
            if groups.into_iter().any(|group| !group.volumes.is_empty()) {
                self.wake(id);
            }
        }
    }

    fn rebuild_queues(&mut self) {
        let (state, engine) = (&*self.state, &mut self.engine);
        let mut dropped = engine.rebuild_queues(state.queues().clone(), decayed_usage(state));
        dropped.extend((self.jobs.drop_work()).map(|job| crate::translate::workload_id(&job)));
        self.pods.enrol_again(state, engine);
        dropped.iter().for_each(|id| self.wake(id));
    }

    fn plan_committed(&mut self) {
        let Some(plan) = self.in_flight.pop_front() else {
            return;
        };
        for step in &plan.steps {
            (self.jobs).step_committed(&step.job, &self.state, &mut self.engine);
        }
    }

    /// The plans behind a refused one will be refused too, so all are undone at once.
    fn plan_refused(&mut self, refusal: &Refusal) {
        self.epoch = self.epoch.next();
        if let Refusal::Stale(Stale::Job(job)) = refusal {
            self.jobs.penalize(job);
        }
        (self.orders).extend(self.in_flight.iter().flat_map(|plan| plan.orders.clone()));
        for step in (std::mem::take(&mut self.in_flight).iter()).flat_map(|plan| &plan.steps) {
            Mirror::undo(step, &self.state, &mut self.engine);
            (self.jobs).step_refused(&step.job, &self.state, &mut self.engine);
        }
    }

    /// When something falls due, and so [`Self::next_plan`] has to be called.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let of_pods = self.pods.next_deadline(self.engine.ledger.now);
        let all = [
            self.jobs.next_deadline(),
            self.engine.next_deadline(),
            of_pods,
            self.warden.next_deadline().filter(|_| self.may_order()),
            self.rebalancing
                .next_deadline()
                .filter(|_| self.may_order()),
            self.is_cut_short.then_some(self.engine.ledger.now),
        ];
        all.into_iter().flatten().min()
    }

    /// Whether the last slice made no plan, but left turns to take.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// `None` when there is nothing to commit until more is observed or the deadline comes.
    pub fn next_plan(&mut self, now: Timestamp) -> Option<Arc<Plan>> {
        self.engine.ledger.now = now;
        self.jobs.begin_slice();
        self.is_cut_short = false;
        self.pods.begin_slice(&self.state, &mut self.engine);
        self.run_timers();
        let is_paused = self.state.scheduler_config().pause_eval_broker;
        let may_plan = self.in_flight.len() < MAX_IN_FLIGHT && !is_paused;
        self.take_orders();
        let plan = match self.in_flight.back() {
            _ if !may_plan => None,
            // Later plans have to reckon with orders, and those with earlier plans.
            Some(last) if !(last.orders.is_empty() && self.orders.is_empty()) => None,
            None if !self.orders.is_empty() => {
                let orders = self
                    .orders
                    .drain(..self.orders.len().min(MAX_ORDERS))
                    .collect();
                Some(self.submit(Vec::new(), None, orders))
            }
            _ => self.plan_slice(),
        };
        self.pods.end_slice(&self.state, &mut self.engine);
        plan
    }

    /// A server of the first release would pass over orders.
    fn may_order(&self) -> bool {
        self.state.revision() >= Revision::Second
            && !self.state.scheduler_config().pause_eval_broker
            && self.orders.is_empty()
            && self.in_flight.iter().all(|plan| plan.orders.is_empty())
    }

    fn take_orders(&mut self) {
        if self.may_order() {
            let was_rebalancing = self.rebalancing.is_under_way();
            self.orders = self
                .warden
                .look(&self.state, &self.engine.ledger, &self.pods);
            (self.orders).extend(self.rebalancing.look(
                &self.state,
                &mut self.engine,
                &mut self.pods,
            ));
            self.has_stale_restrictions |= was_rebalancing != self.rebalancing.is_under_way();
        }
        self.has_stale_restrictions |= self.warden.review_holds(&self.state, &self.engine.ledger);
        if std::mem::take(&mut self.has_stale_restrictions) {
            let mut all = restrictions::of_state(&self.state, &self.pods);
            all.extend(self.warden.holds.restrictions());
            all.extend(self.warden.back_offs.restrictions(&self.state));
            all.extend(self.rebalancing.restrictions());
            self.engine.restrict(all);
        }
    }

    fn run_timers(&mut self) {
        if self.engine.ledger.queues.needs_rebuilding() {
            self.rebuild_queues();
        }
        self.jobs.wake_recovered(&self.state, &mut self.engine);
        self.engine.run_timers();
        self.jobs.wake_due(&self.state, &mut self.engine);
    }

    fn plan_slice(&mut self) -> Option<Arc<Plan>> {
        let (due, mut steps) = (self.engine.take_due(), Vec::new());
        self.evict(due.stops, &mut steps);
        self.take_turns(&mut steps);
        // With nothing else to do, nobody gains by a penalty.
        if steps.is_empty()
            && !self.is_cut_short
            && (self.jobs).serve_penalties(u32::MAX, &self.state, &mut self.engine)
        {
            self.take_turns(&mut steps);
        }
        let elsewhere = self.engine.take_stops_elsewhere();
        self.evict(elsewhere, &mut steps);
        if steps.is_empty() && due.usage.is_none() {
            return None;
        }
        self.jobs.serve_penalties(1, &self.state, &mut self.engine);
        let usage = due.usage.map(|usage| Usage {
            time: usage.time,
            queues: usage.queues,
        });
        Some(self.submit(steps, usage, Vec::new()))
    }

    fn submit(&mut self, steps: Vec<Step>, usage: Option<Usage>, orders: Vec<Order>) -> Arc<Plan> {
        let plan = Arc::new(Plan {
            epoch: self.epoch,
            seen: self.state.index(),
            steps,
            usage: usage.map(Arc::new),
            orders,
        });
        self.in_flight.push_back(plan.clone());
        plan
    }

    /// For victims that nobody is placed behind.
    fn evict(&mut self, stops: BTreeMap<WorkloadId, Vec<Stop>>, steps: &mut Vec<Step>) {
        for (id, stops) in stops {
            match id.store {
                STATE => steps.push(self.jobs.evict(id.name, stops, &self.state)),
                store => {
                    (self.pods.pool_of(store, &self.state, &mut self.engine)).evict_over_max(&stops)
                }
            }
        }
    }

    /// Gives workloads their turns, in the engine's order, until one slice's budget is spent.
    fn take_turns(&mut self, steps: &mut Vec<Step>) {
        let (state, engine) = (&*self.state, &mut self.engine);
        let (mut budget, mut retries) = (self.slice, HashMap::<WorkloadId, u32>::default());
        engine.offer_peers();
        let mut fruitless = 0;
        while budget > 0 || steps.is_empty() {
            if fruitless > MAX_FRUITLESS {
                self.is_cut_short = true;
                break;
            }
            let is_busy =
                |id: &WorkloadId| id.store == STATE && self.jobs.has_plan_in_flight(&id.name);
            let Some(turn) = engine.next_turn(is_busy) else {
                break;
            };
            let has_news = turn.id.store == STATE && self.jobs.has_news(&turn.id.name);
            if !has_news && engine.order.blocked(&turn.id).is_some() {
                let count = retries.entry(turn.id.clone()).or_default();
                *count += 1;
                if *count > MAX_RETRIES {
                    continue;
                }
            }
            if budget == 0 {
                (budget, fruitless) = (self.slice, fruitless + self.slice);
            }
            if turn.id.store == STATE {
                steps.extend(self.jobs.take_turn(&turn, &mut budget, state, engine));
            } else {
                (self.pods.pool_of(turn.id.store, state, engine)).take_turn(&turn, &mut budget);
                // What pods start goes into no plan, and is answered at the end of the slice.
                if budget == 0 {
                    break;
                }
            }
        }
    }
}

/// Whether an element of an array has stopped waiting as a pod.
fn makes_way_for_next_pod(delta: &Delta<Allocation>) -> bool {
    let waits = |run: &Arc<Allocation>| run.progress().began.is_none() && !run.has_ended();
    let run = delta.latest();
    run.job().array.is_some()
        && is_for_pod(&run.template.demand)
        && delta.before().is_some_and(waits)
        && !delta.after().is_some_and(waits)
}

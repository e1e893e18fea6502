//! One leadership term: the real duties' decisions, with simulated timers and sockets around them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_api::link::{Registration, ToNode, ToServer};
use muster_model::external;
use muster_model::id::NodeId;
use muster_model::node::{NodeStatus, SecretHash};
use muster_model::recovery::{Affiliation, Holding};
use muster_model::time::{Span, Timestamp};
use muster_scheduler::{Planner, upkeep};
use muster_server::decisions::{Calendar, Deadlines, Orders, garbage, is_recovery_over};
use muster_server::{Collection, Heartbeats};
use muster_state::{Change, Command, Entry, Inventory, Plan, Reception, State};
use rand::Rng;
use tokio::time::Instant;

use super::Flaw;
use super::clock::{Clock, Connection, Event, START, milliseconds};
use super::conditions::Conditions;
use super::log::Applied;
use super::violation::{Checked, ensure};

const HEARTBEATS: Heartbeats = Heartbeats {
    min_ttl: Duration::from_secs(10),
    grace: Duration::from_secs(10),
    failover_ttl: Duration::from_secs(45),
    max_per_second: 50.0,
};
pub(super) const KEPT_FOR: Duration = Duration::from_secs(40);
const COLLECTION: Collection = Collection {
    interval: Duration::from_secs(30),
    jobs: KEPT_FOR,
    failed_jobs: KEPT_FOR,
    evaluations: KEPT_FOR,
    batch_evaluations: KEPT_FOR,
    deployments: KEPT_FOR,
    nodes: KEPT_FOR,
    tokens: KEPT_FOR,
};

const SECRET: SecretHash = SecretHash([0; 32]);

/// What the leader does once a proposal has been applied.
pub(super) enum OnCommit {
    Nothing,
    Upkeep,
    Answer(Connection, ToNode),
    /// The dispatcher may poll again.
    Dispatch,
    /// The plan is checked against the millicores that pods had in the capped queue when it was made.
    CheckPlan(i64),
}

impl OnCommit {
    pub(super) fn capped_pod_cpu(&self) -> i64 {
        match self {
            Self::CheckPlan(cpu) => *cpu,
            _ => 0,
        }
    }
}

struct Session {
    connection: Connection,
    registration: Registration,
    /// Set while the node hands in its inventory.
    holdings: Option<Vec<Holding>>,
    /// `None` until the node is welcome.
    orders: Option<Orders>,
    /// When the last message that was sent arrives.
    sent_until: Timestamp,
}

pub(super) struct Leader {
    pub(super) term: u64,
    pub(super) proposals: VecDeque<(Entry, OnCommit)>,
    /// What it adds to the true time, to compare that with the state's timestamps.
    pub(super) offset: Span,
    /// The part of that which the state has not been moved by. It is zero unless there is a flaw.
    entry_error: Span,
    elected: Timestamp,
    is_ending_recovery: bool,
    is_slow: bool,
    planner: Planner,
    /// The planner has a thread of its own, and lags.
    unobserved: Vec<Applied>,
    plan_at: Option<Timestamp>,
    upkeep_at: Option<Timestamp>,
    upkeep_in_flight: usize,
    collect_at: Timestamp,
    calendar: Calendar,
    deadlines: Deadlines,
    /// What the monotonic clock showed at [`START`].
    origin: Instant,
    /// Kept apart from `deadlines`, to check them: before when no node may be called silent.
    earliest_silence: BTreeMap<NodeId, Timestamp>,
    sessions: BTreeMap<usize, Session>,
}

/// Moves a timer forward to `time`, never back.
fn advance(timer: &mut Option<Timestamp>, time: Timestamp, event: Event, clock: &mut Clock) {
    let time = time.max(clock.now);
    if timer.is_none_or(|set| time < set) {
        *timer = Some(time);
        clock.at(time, event);
    }
}

/// What a user might do just before a plan reaches the log, and just after, so that it is stale.
fn racing_commands(plan: &Plan, clock: &mut Clock) -> [Option<Command>; 2] {
    let starts = plan.steps.iter().flat_map(|step| &step.starts);
    let mut rows =
        starts.filter_map(|starts| Some((&starts.template.key, starts.rows.first()?.node)));
    match rows.next() {
        Some((job, _)) if clock.one_in(5) => [Some(super::users::stop(job.clone(), false)), None],
        Some((_, node)) => {
            [false, true].map(|eligible| Some(Command::SetEligibility { node, eligible }))
        }
        None => [None, None],
    }
}

impl Leader {
    pub(super) fn new(
        state: &Arc<State>,
        (term, clock_error): (u64, Span),
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Self {
        let (origin, now) = (Instant::now(), clock.now);
        let mut settings = HEARTBEATS;
        if conditions.flaw == Some(Flaw::LeadersBlameNodesForTheirAbsence) {
            settings.failover_ttl = Duration::ZERO;
        }
        let doubted_until = now + HEARTBEATS.failover_ttl.into();
        let mut leader = Self {
            term,
            proposals: VecDeque::new(),
            planner: Planner::new(state.clone(), term, clock.rng.random()),
            offset: clock_error,
            entry_error: Span(clock_error.0 - state.clock().offset.0),
            elected: now,
            is_ending_recovery: false,
            is_slow: false,
            unobserved: Vec::new(),
            plan_at: None,
            upkeep_at: None,
            upkeep_in_flight: 0,
            collect_at: now + COLLECTION.interval.into(),
            calendar: Calendar::of(state),
            deadlines: Deadlines::inherit(settings, state, origin + (now - START).to_duration()),
            origin,
            earliest_silence: state
                .nodes(..)
                .map(|node| (node.id(), doubted_until))
                .collect(),
            sessions: BTreeMap::new(),
        };
        advance(&mut leader.plan_at, now, Event::Plan, clock);
        advance(&mut leader.upkeep_at, now, Event::Upkeep, clock);
        leader
    }

    pub(super) fn now(&self, clock: &Clock) -> Timestamp {
        clock.now + self.offset
    }

    fn true_time(&self, of_state: Timestamp) -> Timestamp {
        of_state + Span(-self.offset.0)
    }

    fn instant(&self, clock: &Clock) -> Instant {
        self.origin + (clock.now - START).to_duration()
    }

    /// A user's command, as the routes admit it.
    pub(super) fn request(&mut self, mut command: Command, state: &State, clock: &mut Clock) {
        if let Command::RegisterJob(registration) = &mut command {
            let Ok(membership) = state.enrol(&registration.job, &Default::default()) else {
                return;
            };
            registration.membership = Some(membership);
            registration.adopts = state.orphans_doing(&registration.job);
        }
        self.propose(command, OnCommit::Nothing, clock);
    }

    pub(super) fn dispatch(&mut self, commands: Vec<Command>, clock: &mut Clock) {
        for command in commands {
            self.propose(command, OnCommit::Dispatch, clock);
        }
    }

    pub(super) fn is_dispatching(&self) -> bool {
        (self.proposals.iter()).any(|(_, on_commit)| matches!(on_commit, OnCommit::Dispatch))
    }

    fn propose(&mut self, command: Command, on_commit: OnCommit, clock: &mut Clock) {
        let entry = Entry {
            time: clock.now + self.entry_error,
            seed: clock.rng.random(),
            command,
        };
        if self.proposals.is_empty() {
            clock.soon(if self.is_slow { 8000 } else { 30 }, Event::Commit);
        }
        self.proposals.push_back((entry, on_commit));
    }

    /// Tells the duties of an entry that has been applied.
    pub(super) fn observe(
        &mut self,
        state: &State,
        applied: Applied,
        on_commit: OnCommit,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        match on_commit {
            OnCommit::Nothing | OnCommit::Dispatch | OnCommit::CheckPlan(_) => {}
            OnCommit::Upkeep => self.upkeep_in_flight -= 1,
            OnCommit::Answer(connection, message) => {
                self.answer(connection, message, state, clock, conditions)
            }
        }
        for change in &applied.changes {
            if let Change::Job(delta) = change {
                delta.after().inspect(|record| self.calendar.note(record));
            }
        }
        if applied.changes.iter().any(|change| {
            matches!(
                change,
                Change::Allocation(_) | Change::Job(_) | Change::Node(_)
            )
        }) {
            for session in self.sessions.values_mut() {
                session.push(state, clock, conditions);
            }
        }
        let is_missed = conditions.flaw == Some(Flaw::ThePlannerMissesEntries) && clock.one_in(20);
        if !is_missed {
            self.unobserved.push(applied);
        }
        let is_slow = conditions.has_faults && clock.one_in(20);
        let lag = clock.within(if is_slow { 3000 } else { 20 });
        advance(&mut self.plan_at, lag, Event::Plan, clock);
        advance(
            &mut self.upkeep_at,
            clock.now + milliseconds(250),
            Event::Upkeep,
            clock,
        );
    }

    /// The planner, once it has observed every entry of `state`.
    pub(super) fn planner(&mut self, state: &Arc<State>) -> &mut Planner {
        for entry in self.unobserved.drain(..) {
            let plan = entry
                .plan
                .as_deref()
                .map(|plan| (plan, entry.refusal.as_ref()));
            self.planner.observe(state, &entry.changes, plan);
        }
        &mut self.planner
    }

    /// Gives the planner news of a pool whose work another system stores.
    pub(super) fn tell_planner(
        &mut self,
        pool: &str,
        changes: Vec<external::Change>,
        state: &Arc<State>,
        clock: &mut Clock,
    ) {
        let now = self.now(clock);
        self.planner(state).observe_pods(pool, changes, now);
        advance(&mut self.plan_at, clock.within(20), Event::Plan, clock);
    }

    pub(super) fn plan(
        &mut self,
        state: &Arc<State>,
        capped_pod_cpu: i64,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        if self.plan_at.take_if(|due| *due == clock.now).is_none() {
            return;
        }
        let now = self.now(clock);
        let next = match self.planner(state).next_plan(now) {
            Some(plan) => {
                let races = conditions.has_faults && clock.one_in(4);
                let [before, after] = if races {
                    racing_commands(&plan, clock)
                } else {
                    [None, None]
                };
                // Further plans pile up behind the one that will be refused.
                self.is_slow = before.is_some();
                for command in [before, Some(Command::Plan(plan)), after]
                    .into_iter()
                    .flatten()
                {
                    self.propose(command, OnCommit::CheckPlan(capped_pod_cpu), clock);
                }
                self.is_slow = false;
                Some(clock.within(10))
            }
            None => self.planner.next_deadline().map(|at| self.true_time(at)),
        };
        if let Some(next) = next {
            let next = next.max(clock.now + milliseconds(1));
            advance(&mut self.plan_at, next, Event::Plan, clock);
        }
    }

    pub(super) fn run_upkeep(&mut self, state: &State, clock: &mut Clock) {
        let is_due = self.upkeep_at.take_if(|due| *due == clock.now).is_some();
        if !is_due || self.upkeep_in_flight > 0 || state.is_recovering() {
            return;
        }
        let due = upkeep::due(state, self.now(clock));
        self.upkeep_in_flight = due.commands.len();
        for command in due.commands {
            self.propose(command, OnCommit::Upkeep, clock);
        }
        if let Some(next) = due.next.map(|at| self.true_time(at)) {
            advance(&mut self.upkeep_at, next, Event::Upkeep, clock);
        }
    }

    /// Heartbeats, the end of a recovery, periodic jobs, collection and time-outs.
    pub(super) fn tick(
        &mut self,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        let (now, mut commands) = (self.now(clock), Vec::new());
        let silent = self.deadlines.take_overdue(self.instant(clock));
        for node in &silent {
            let is_early =
                (self.earliest_silence.get(node)).is_some_and(|until| clock.now < *until);
            ensure!(
                NoEarlyTimer,
                !is_early,
                "node {node} is called silent too early"
            );
        }
        commands.extend((!silent.is_empty()).then_some(Command::NodesSilent(silent)));
        if state.is_recovering() {
            let waited = (clock.now - self.elected).to_duration();
            let is_over = is_recovery_over(state, waited, &HEARTBEATS)
                || conditions.has(Flaw::LeadersDoNotWaitForNodes);
            if is_over && !std::mem::replace(&mut self.is_ending_recovery, true) {
                commands.push(Command::EndRecovery);
            }
        } else {
            let launches = self.calendar.launches(state, now).into_iter();
            commands.extend(launches.map(|(_, command)| command));
            if clock.now >= self.collect_at {
                self.collect_at = clock.now + COLLECTION.interval.into();
                commands.extend(garbage(state, now, &COLLECTION));
                commands.extend(upkeep::overdue(state, now).commands);
            }
        }
        for command in commands {
            self.propose(command, OnCommit::Nothing, clock);
        }
        Ok(())
    }

    pub(super) fn hear(
        &mut self,
        connection: Connection,
        message: ToServer,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let earlier = self
            .sessions
            .get(&connection.machine)
            .map(|session| session.connection.number);
        if let ToServer::Register(registration) = &message
            && earlier < Some(connection.number)
        {
            return self.receive(connection, registration.clone(), state, clock, conditions);
        }
        let session = self.sessions.get_mut(&connection.machine);
        let Some(session) = session.filter(|session| session.connection == connection) else {
            return;
        };
        let node = session.registration.fingerprint.id;
        match message {
            ToServer::Reports { sequence, reports } => {
                let on_commit =
                    OnCommit::Answer(connection, ToNode::Committed { sequence, index: 0 });
                self.propose(
                    Command::ReportAllocations(vec![(node, reports)]),
                    on_commit,
                    clock,
                );
            }
            ToServer::Holding(holding) => session.holdings.get_or_insert_default().push(holding),
            ToServer::InventoryDone { unreadable } => {
                let mut holdings = session.holdings.take().unwrap_or_default();
                let affiliation = session.registration.affiliation;
                state.drop_collected(&affiliation.unwrap_or(Affiliation::BLANK), &mut holdings);
                let entries = Inventory::entries(state, node, holdings, Some(unreadable));
                self.keep_ready(connection, entries, state, clock, conditions);
            }
            ToServer::Register(registration) => {
                session.registration = registration;
                if session.holdings.is_none() {
                    self.keep_ready(connection, Vec::new(), state, clock, conditions);
                }
            }
            ToServer::Heartbeat => {
                let heartbeat = self.heard(node, clock);
                self.register(
                    connection,
                    ToNode::Alive { heartbeat },
                    Vec::new(),
                    state,
                    clock,
                    conditions,
                );
            }
            ToServer::Lookups(_) | ToServer::Strays(_) | ToServer::Leave(_) | ToServer::Return => {}
        }
    }

    fn receive(
        &mut self,
        connection: Connection,
        registration: Registration,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let (node, affiliation) = (registration.fingerprint.id, registration.affiliation);
        let reception = state.reception(node, SECRET, &affiliation.unwrap_or(Affiliation::BLANK));
        let mut session = Session {
            connection,
            registration,
            holdings: None,
            orders: None,
            sent_until: clock.now,
        };
        let entries = match reception {
            Reception::Foreign(_) => {
                let reason = String::new();
                session.send(ToNode::Refused { reason }, clock, conditions);
                session.holdings = Some(Vec::new());
                None
            }
            Reception::AfterInventory if affiliation.is_some() => {
                session.send(ToNode::TakeInventory, clock, conditions);
                session.holdings = Some(Vec::new());
                None
            }
            Reception::AfterInventory => Some(Inventory::entries(state, node, Vec::new(), None)),
            Reception::Welcome => Some(Vec::new()),
        };
        self.sessions.insert(connection.machine, session);
        if let Some(entries) = entries {
            self.keep_ready(connection, entries, state, clock, conditions);
        }
    }

    fn heard(&mut self, node: NodeId, clock: &Clock) -> Span {
        let patience = Span::from(HEARTBEATS.min_ttl + HEARTBEATS.grace);
        self.earliest_silence.insert(node, clock.now + patience);
        self.deadlines.heard(node, self.instant(clock)).into()
    }

    /// Welcomes a node, once it is registered and `entries` are committed.
    fn keep_ready(
        &mut self,
        connection: Connection,
        entries: Vec<Command>,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let node = self.sessions[&connection.machine]
            .registration
            .fingerprint
            .id;
        let welcome = ToNode::Welcome {
            heartbeat: self.heard(node, clock),
            region: String::new(),
            identity: None,
        };
        self.register(connection, welcome, entries, state, clock, conditions);
    }

    fn register(
        &mut self,
        connection: Connection,
        answer: ToNode,
        entries: Vec<Command>,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let fingerprint = self.sessions[&connection.machine]
            .registration
            .fingerprint
            .clone();
        let is_known = (state.node(fingerprint.id)).is_some_and(|node| {
            node.status == NodeStatus::Ready && node.fingerprint == fingerprint
        });
        // A session handles one message at a time, so none overtakes a registration that is under way.
        let is_busy = (self.proposals.iter()).any(|(_, on_commit)| {
            matches!(on_commit, OnCommit::Answer(to, ToNode::Welcome { .. }) if *to == connection)
        });
        if is_known && entries.is_empty() && !is_busy {
            return self.answer(connection, answer, state, clock, conditions);
        }
        let mut last = Command::RegisterNode {
            fingerprint,
            secret_hash: SECRET,
        };
        for next in entries {
            self.propose(std::mem::replace(&mut last, next), OnCommit::Nothing, clock);
        }
        self.propose(last, OnCommit::Answer(connection, answer), clock);
    }

    fn answer(
        &mut self,
        connection: Connection,
        mut message: ToNode,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let session = self.sessions.get_mut(&connection.machine);
        if let Some(session) = session.filter(|session| session.connection == connection) {
            if matches!(message, ToNode::Committed { .. }) {
                session.push(state, clock, conditions);
            }
            match &mut message {
                ToNode::Welcome { identity, .. } => {
                    *identity = state
                        .lineage()
                        .map(|lineage| lineage.cluster)
                        .zip(state.position());
                }
                ToNode::Committed { index, .. } => *index = state.index(),
                _ => {}
            }
            let is_welcome = matches!(message, ToNode::Welcome { .. }) && session.orders.is_none();
            session.send(message, clock, conditions);
            if is_welcome {
                session.orders = Some(Orders::new(&session.registration));
                session.push(state, clock, conditions);
            }
        }
    }
}

impl Session {
    fn push(&mut self, state: &State, clock: &mut Clock, conditions: &Conditions) {
        if let Some(assignments) = self.orders.as_mut().and_then(|orders| orders.next(state)) {
            self.send(ToNode::Assignments(assignments), clock, conditions);
        }
    }

    fn send(&mut self, message: ToNode, clock: &mut Clock, conditions: &Conditions) {
        self.sent_until = conditions.arrival(clock, self.sent_until);
        clock.at(self.sent_until, Event::ToNode(self.connection, message));
    }
}

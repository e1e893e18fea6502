//! One reign: the real duties' decisions, with simulated timers and sockets around them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_api::link::{Registration, ToNode, ToServer};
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
use super::clock::{Clock, Event, Line, START, milliseconds};
use super::judge::{Verdict, ensure};
use super::log::Applied;
use super::machine::Weather;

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

/// Who waits for a proposal.
pub(super) enum Sequel {
    Nobody,
    Upkeep,
    Answer(Line, ToNode),
}

struct Session {
    line: Line,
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
    pub(super) proposals: VecDeque<(Entry, Sequel)>,
    /// What it adds to the true time, to compare that with the state's timestamps.
    offset: Span,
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
    benefit_of_doubt: BTreeMap<NodeId, Timestamp>,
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
fn spoilers(plan: &Plan, clock: &mut Clock) -> [Option<Command>; 2] {
    let starts = plan.steps.iter().flat_map(|step| &step.starts);
    let mut rows = starts.filter_map(|it| Some((&it.template.key, it.rows.first()?.node)));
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
        weather: &Weather,
    ) -> Self {
        let (origin, now) = (Instant::now(), clock.now);
        let mut settings = HEARTBEATS;
        if weather.flaw == Some(Flaw::LeadersBlameNodesForTheirAbsence) {
            settings.failover_ttl = Duration::ZERO;
        }
        let doubted_until = now + HEARTBEATS.failover_ttl.into();
        let mut leader = Self {
            term,
            proposals: VecDeque::new(),
            planner: Planner::new(state.clone(), term, clock.dice.random()),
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
            benefit_of_doubt: state.nodes(..).map(|it| (it.id(), doubted_until)).collect(),
            sessions: BTreeMap::new(),
        };
        advance(&mut leader.plan_at, now, Event::Plan, clock);
        advance(&mut leader.upkeep_at, now, Event::Upkeep, clock);
        leader
    }

    fn now(&self, clock: &Clock) -> Timestamp {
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
        self.propose(command, Sequel::Nobody, clock);
    }

    fn propose(&mut self, command: Command, sequel: Sequel, clock: &mut Clock) {
        let entry = Entry {
            time: clock.now + self.entry_error,
            seed: clock.dice.random(),
            command,
        };
        if self.proposals.is_empty() {
            clock.soon(if self.is_slow { 8000 } else { 30 }, Event::Commit);
        }
        self.proposals.push_back((entry, sequel));
    }

    /// Tells the duties of an entry that has been applied.
    pub(super) fn take_in(
        &mut self,
        state: &State,
        applied: Applied,
        sequel: Sequel,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        match sequel {
            Sequel::Nobody => {}
            Sequel::Upkeep => self.upkeep_in_flight -= 1,
            Sequel::Answer(line, message) => self.answer(line, message, state, clock, weather),
        }
        for change in &applied.changes {
            if let Change::Job(delta) = change {
                delta.after().inspect(|record| self.calendar.note(record));
            }
        }
        if applied
            .changes
            .iter()
            .any(|it| matches!(it, Change::Allocation(_) | Change::Job(_) | Change::Node(_)))
        {
            for session in self.sessions.values_mut() {
                session.push(state, clock, weather);
            }
        }
        let is_missed = weather.flaw == Some(Flaw::ThePlannerMissesEntries) && clock.one_in(20);
        if !is_missed {
            self.unobserved.push(applied);
        }
        let is_slow = weather.is_stormy && clock.one_in(20);
        let lag = clock.within(if is_slow { 3000 } else { 20 });
        advance(&mut self.plan_at, lag, Event::Plan, clock);
        advance(
            &mut self.upkeep_at,
            clock.now + milliseconds(250),
            Event::Upkeep,
            clock,
        );
    }

    pub(super) fn plan(&mut self, state: &Arc<State>, clock: &mut Clock, weather: &Weather) {
        if self.plan_at.take_if(|due| *due == clock.now).is_none() {
            return;
        }
        for entry in self.unobserved.drain(..) {
            let plan = entry
                .plan
                .as_deref()
                .map(|plan| (plan, entry.refusal.as_ref()));
            self.planner.observe(state, &entry.changes, plan);
        }
        let next = match self.planner.next_plan(self.now(clock)) {
            Some(plan) => {
                let races = weather.is_stormy && clock.one_in(4);
                let [before, after] = if races {
                    spoilers(&plan, clock)
                } else {
                    [None, None]
                };
                // Further plans pile up behind the one that will be refused.
                self.is_slow = before.is_some();
                for command in [before, Some(Command::Plan(plan)), after]
                    .into_iter()
                    .flatten()
                {
                    self.propose(command, Sequel::Nobody, clock);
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

    pub(super) fn keep_up(&mut self, state: &State, clock: &mut Clock) {
        let is_due = self.upkeep_at.take_if(|due| *due == clock.now).is_some();
        if !is_due || self.upkeep_in_flight > 0 || state.is_recovering() {
            return;
        }
        let due = upkeep::due(state, self.now(clock));
        self.upkeep_in_flight = due.commands.len();
        for command in due.commands {
            self.propose(command, Sequel::Upkeep, clock);
        }
        if let Some(next) = due.next.map(|at| self.true_time(at)) {
            advance(&mut self.upkeep_at, next, Event::Upkeep, clock);
        }
    }

    /// Heartbeats, the end of a recovery, periodic jobs, collection and time-outs.
    pub(super) fn tick(&mut self, state: &State, clock: &mut Clock, weather: &Weather) -> Verdict {
        let (now, mut commands) = (self.now(clock), Vec::new());
        let silent = self.deadlines.take_overdue(self.instant(clock));
        for node in &silent {
            let is_early = (self.benefit_of_doubt.get(node)).is_some_and(|it| clock.now < *it);
            ensure!(!is_early, "node {node} is called silent too early");
        }
        commands.extend((!silent.is_empty()).then_some(Command::NodesSilent(silent)));
        if state.is_recovering() {
            let waited = (clock.now - self.elected).to_duration();
            let is_over = is_recovery_over(state, waited, &HEARTBEATS)
                || weather.has(Flaw::LeadersDoNotWaitForNodes);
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
            self.propose(command, Sequel::Nobody, clock);
        }
        Ok(())
    }

    pub(super) fn hear(
        &mut self,
        line: Line,
        message: ToServer,
        state: &State,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        let earlier = self.sessions.get(&line.machine).map(|it| it.line.number);
        if let ToServer::Register(registration) = &message
            && earlier < Some(line.number)
        {
            return self.receive(line, registration.clone(), state, clock, weather);
        }
        let session = self.sessions.get_mut(&line.machine);
        let Some(session) = session.filter(|it| it.line == line) else {
            return;
        };
        let node = session.registration.fingerprint.id;
        match message {
            ToServer::Reports { sequence, reports } => {
                let sequel = Sequel::Answer(line, ToNode::Committed { sequence, index: 0 });
                self.propose(
                    Command::ReportAllocations(vec![(node, reports)]),
                    sequel,
                    clock,
                );
            }
            ToServer::Holding(holding) => session.holdings.get_or_insert_default().push(holding),
            ToServer::InventoryDone { unreadable } => {
                let mut holdings = session.holdings.take().unwrap_or_default();
                let affiliation = session.registration.affiliation;
                state.drop_collected(&affiliation.unwrap_or(Affiliation::BLANK), &mut holdings);
                let entries = Inventory::entries(state, node, holdings, Some(unreadable));
                self.keep_ready(line, entries, state, clock, weather);
            }
            ToServer::Register(registration) => {
                session.registration = registration;
                if session.holdings.is_none() {
                    self.keep_ready(line, Vec::new(), state, clock, weather);
                }
            }
            ToServer::Heartbeat => {
                let heartbeat = self.heard(node, clock);
                self.register(
                    line,
                    ToNode::Alive { heartbeat },
                    Vec::new(),
                    state,
                    clock,
                    weather,
                );
            }
            ToServer::Lookups(_) | ToServer::Strays(_) => {}
        }
    }

    fn receive(
        &mut self,
        line: Line,
        registration: Registration,
        state: &State,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        let (node, affiliation) = (registration.fingerprint.id, registration.affiliation);
        let reception = state.reception(node, SECRET, &affiliation.unwrap_or(Affiliation::BLANK));
        let mut session = Session {
            line,
            registration,
            holdings: None,
            orders: None,
            sent_until: clock.now,
        };
        let entries = match reception {
            Reception::Foreign(_) => {
                let reason = String::new();
                session.send(ToNode::Refused { reason }, clock, weather);
                session.holdings = Some(Vec::new());
                None
            }
            Reception::AfterInventory if affiliation.is_some() => {
                session.send(ToNode::TakeInventory, clock, weather);
                session.holdings = Some(Vec::new());
                None
            }
            Reception::AfterInventory => Some(Inventory::entries(state, node, Vec::new(), None)),
            Reception::Welcome => Some(Vec::new()),
        };
        self.sessions.insert(line.machine, session);
        if let Some(entries) = entries {
            self.keep_ready(line, entries, state, clock, weather);
        }
    }

    fn heard(&mut self, node: NodeId, clock: &Clock) -> Span {
        let patience = Span::from(HEARTBEATS.min_ttl + HEARTBEATS.grace);
        self.benefit_of_doubt.insert(node, clock.now + patience);
        self.deadlines.heard(node, self.instant(clock)).into()
    }

    /// Welcomes a node, once it is registered and `entries` are committed.
    fn keep_ready(
        &mut self,
        line: Line,
        entries: Vec<Command>,
        state: &State,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        let node = self.sessions[&line.machine].registration.fingerprint.id;
        let welcome = ToNode::Welcome {
            heartbeat: self.heard(node, clock),
            region: String::new(),
            identity: None,
        };
        self.register(line, welcome, entries, state, clock, weather);
    }

    fn register(
        &mut self,
        line: Line,
        answer: ToNode,
        entries: Vec<Command>,
        state: &State,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        let fingerprint = self.sessions[&line.machine]
            .registration
            .fingerprint
            .clone();
        let is_known = (state.node(fingerprint.id))
            .is_some_and(|it| it.status == NodeStatus::Ready && it.fingerprint == fingerprint);
        // A session handles one message at a time, so none overtakes a registration that is under way.
        let is_busy = (self.proposals.iter()).any(|(_, sequel)| {
            matches!(sequel, Sequel::Answer(to, ToNode::Welcome { .. }) if *to == line)
        });
        if is_known && entries.is_empty() && !is_busy {
            return self.answer(line, answer, state, clock, weather);
        }
        let mut last = Command::RegisterNode {
            fingerprint,
            secret_hash: SECRET,
        };
        for next in entries {
            self.propose(std::mem::replace(&mut last, next), Sequel::Nobody, clock);
        }
        self.propose(last, Sequel::Answer(line, answer), clock);
    }

    fn answer(
        &mut self,
        line: Line,
        mut message: ToNode,
        state: &State,
        clock: &mut Clock,
        weather: &Weather,
    ) {
        let session = self.sessions.get_mut(&line.machine);
        if let Some(session) = session.filter(|it| it.line == line) {
            if matches!(message, ToNode::Committed { .. }) {
                session.push(state, clock, weather);
            }
            match &mut message {
                ToNode::Welcome { identity, .. } => {
                    *identity = state.lineage().map(|it| it.cluster).zip(state.position());
                }
                ToNode::Committed { index, .. } => *index = state.index(),
                _ => {}
            }
            let is_welcome = matches!(message, ToNode::Welcome { .. }) && session.orders.is_none();
            session.send(message, clock, weather);
            if is_welcome {
                session.orders = Some(Orders::new(&session.registration));
                session.push(state, clock, weather);
            }
        }
    }
}

impl Session {
    fn push(&mut self, state: &State, clock: &mut Clock, weather: &Weather) {
        if let Some(assignments) = self.orders.as_mut().and_then(|it| it.next(state)) {
            self.send(ToNode::Assignments(assignments), clock, weather);
        }
    }

    fn send(&mut self, message: ToNode, clock: &mut Clock, weather: &Weather) {
        self.sent_until = weather.arrival(clock, self.sent_until);
        clock.at(self.sent_until, Event::ToNode(self.line, message));
    }
}

//! One run: a period of faults, and then one without, in which the cluster has to recover.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use muster_api::link::ToServer;
use muster_model::allocation::StopReason;
use muster_model::id::{ClusterId, NodeId, TermId};
use muster_model::node::NodeStatus;
use muster_model::time::{Span, Timestamp};
use muster_server::decisions::clock_setting;
use muster_state::{Change, Command, Delta, Entry, NewTerm, Revision, State};
use rand::Rng;

use super::clock::{Clock, Connection, Event, START, TICK};
use super::conditions::Conditions;
use super::describe;
use super::history::History;
use super::judge;
use super::kubernetes::Kubernetes;
use super::leader::Leader;
use super::log::{Applied, Log};
use super::machine::{self, Machine};
use super::slurm::Slurm;
use super::users::{self, Users};
use super::violation::{Checked, Failure, Violation, ensure};
use super::{Backends, Flaw, Tally};

const FAULT_PERIOD: Span = Span::seconds(150);
/// Longer than any timer in the jobs and the duties.
const QUIET: Span = Span::seconds(100);
const LONGEST_RECOVERY: Span = Span::minutes(40);
/// Two periods of the periodic job, after the longest wait for a leader and for its nodes.
const LAUNCH_PATIENCE: Span = Span::seconds(270);
const SPARE_MACHINES: usize = 4;
/// More evictions than there are copies of all the jobs, with nothing new to cause them.
const MAX_CASCADE: u64 = 40;

pub(super) struct World<'a> {
    pub(super) clock: Clock,
    pub(super) conditions: Conditions,
    pub(super) log: Log,
    leader: Option<Leader>,
    term: u64,
    /// The number of the last connection, and of the first under this leader.
    connections: u64,
    first_connection: u64,
    pub(super) machines: Vec<Machine>,
    backends: Backends,
    kubernetes: Option<Kubernetes>,
    pub(super) slurm: Option<Slurm>,
    users: Users,
    pub(super) history: History,
    pub(super) backup: Option<Arc<State>>,
    /// The servers have started empty, and have yet to be given the backup.
    pub(super) is_rebuilt: bool,
    /// The next leader has only just started.
    pub(super) is_cold: bool,
    /// The machines whose inventory the servers have taken in since they last lost history.
    pub(super) heard: BTreeSet<NodeId>,
    /// How far the servers' wall clock is from the true time.
    pub(super) clock_error: Span,
    /// When an allocation, a deployment or a node last changed.
    last_change: Timestamp,
    /// The number of evictions when the log last took in anything but a plan.
    evictions_before_plans: u64,
    pub(super) tally: Tally,
    trace: Option<&'a mut dyn FnMut(&str)>,
}

impl<'a> World<'a> {
    pub(super) fn new(
        seed: u64,
        backends: Backends,
        flaw: Option<Flaw>,
        trace: Option<&'a mut dyn FnMut(&str)>,
    ) -> Self {
        let mut clock = Clock::new(seed);
        Self {
            conditions: Conditions {
                has_faults: true,
                flaw,
            },
            log: Log::new(clock.one_in(5)),
            leader: None,
            term: 0,
            connections: 0,
            first_connection: 0,
            machines: Vec::new(),
            backends,
            kubernetes: None,
            slurm: None,
            users: Users::new(backends.slurm),
            history: History::default(),
            backup: None,
            is_rebuilt: false,
            is_cold: true,
            heard: BTreeSet::new(),
            clock_error: Span::ZERO,
            last_change: START,
            evictions_before_plans: 0,
            tally: Tally::default(),
            trace,
            clock,
        }
    }

    pub(super) fn run(mut self) -> Result<Tally, Failure> {
        let outcome = self.inject_faults().and_then(|()| self.recover());
        if outcome.is_err() && self.trace.is_some() {
            let mut lines = describe::everything(&self.log.state);
            lines.extend(self.kubernetes.iter().flat_map(Kubernetes::describe));
            lines.extend(self.slurm.iter().flat_map(Slurm::describe));
            for line in lines {
                self.say(format_args!("{line}"));
            }
        }
        let elapsed = self.clock.now - START;
        outcome.map_err(|violation| Failure::Violation { elapsed, violation })?;
        self.tally += self
            .kubernetes
            .map(|kubernetes| kubernetes.tally)
            .unwrap_or_default();
        self.tally += self.slurm.as_ref().map(Slurm::tally).unwrap_or_default();
        Ok(self.tally)
    }

    pub(super) fn say(&mut self, text: fmt::Arguments) {
        if let Some(trace) = &mut self.trace {
            let seconds = (self.clock.now - START).to_duration().as_secs_f64();
            trace(&format!("{seconds:8.3}  {text}"));
        }
    }

    fn inject_faults(&mut self) -> Checked {
        for _ in 0..2 + self.clock.below(4) {
            self.add_machine(false);
        }
        for event in [Event::Elect, Event::Tick, Event::UserActs] {
            self.clock.at(START, event);
        }
        self.clock.soon(20_000, Event::Fault);
        for (second, command) in (0..).zip(self.users.set_up(&mut self.clock)) {
            let time = START + Span::seconds(second);
            self.clock.at(time, Event::Request(command.into()));
        }
        let (backends, clock) = (self.backends, &mut self.clock);
        self.kubernetes = backends
            .kubernetes
            .then(|| Kubernetes::new(self.users.has_queues, clock));
        self.slurm = backends.slurm.then(|| Slurm::new(clock));
        self.run_for(FAULT_PERIOD)
    }

    /// First with the machines that there are, and then with more than enough.
    fn recover(&mut self) -> Checked {
        self.say(format_args!("the faults stop"));
        self.conditions.has_faults = false;
        for machine in &mut self.machines {
            machine.cut_off_until = START;
        }
        self.await_launches()?;
        self.come_to_rest(false)?;
        judge::machines_match_the_state(&self.log.state, &self.machines)?;
        judge::all_that_fits_runs(&self.log.state)?;
        self.check_backends_at_rest(false)?;

        self.say(format_args!("spare machines arrive"));
        for _ in 0..SPARE_MACHINES {
            self.add_machine(true);
        }
        if let Some(kubernetes) = &self.kubernetes {
            kubernetes.add_spare_node(&mut self.clock);
        }
        if let Some(slurm) = &mut self.slurm {
            slurm.lift_capacity_limit();
        }
        self.come_to_rest(true)?;
        judge::machines_match_the_state(&self.log.state, &self.machines)?;
        judge::everything_runs(&self.log.state)?;
        self.check_backends_at_rest(true)?;
        self.log.change_places()
    }

    fn check_backends_at_rest(&mut self, has_room: bool) -> Checked {
        if let Some(kubernetes) = &self.kubernetes {
            kubernetes.check_at_rest(&self.log.state, has_room)?;
        }
        // Collection goes on at rest, and the dispatcher may not have seen the last one yet.
        let spent = Slurm::spent_records(&self.log.state);
        if !spent.is_empty() {
            self.run_for(TICK + TICK)?;
        }
        (self.slurm.as_ref()).map_or(Ok(()), |slurm| slurm.check_at_rest(&self.log.state, &spent))
    }

    /// Whatever the clocks have done, each periodic job goes on. Users then stop them.
    fn await_launches(&mut self) -> Checked {
        while self.is_rebuilt {
            self.run_for(TICK)?;
        }
        let began = self.clock.now;
        loop {
            let is_silent = |key| self.history.launches.get(key).is_none_or(|at| *at < began);
            let mut periodic = (self.log.state.jobs(..))
                .filter(|record| record.job().is_periodic() && !record.job().is_stopped());
            let Some(silent) = periodic.find(|record| is_silent(&record.key)) else {
                return Ok(());
            };
            let name = silent.key.id().to_owned();
            drop(periodic);
            ensure!(
                Progress,
                self.clock.now < began + LAUNCH_PATIENCE,
                "{name} is not launched any more"
            );
            self.run_for(Span::seconds(10))?;
        }
    }

    fn come_to_rest(&mut self, has_room: bool) -> Checked {
        let limit = self.clock.now + LONGEST_RECOVERY;
        self.last_change = self.clock.now;
        while self.clock.now < self.last_change + QUIET {
            ensure!(
                Progress,
                self.clock.now < limit,
                "the cluster does not come to rest"
            );
            self.run_for(Span::seconds(20))?;
            if let Some(kubernetes) = &self.kubernetes {
                self.last_change = self.last_change.max(kubernetes.last_change());
            }
            // Until there is a leader, and it has caught up.
            if self
                .leader
                .as_ref()
                .is_none_or(|leader| !leader.proposals.is_empty())
                || self.log.state.is_recovering()
            {
                self.last_change = self.clock.now;
                continue;
            }
            let admissions = self
                .foreign_machines()
                .map(|id| Command::AdmitNodes(vec![id]));
            let admissions: Vec<_> = admissions.collect();
            for command in admissions
                .into_iter()
                .chain(self.users.tidy(&self.log.state, has_room))
            {
                self.clock.soon(100, Event::Request(command.into()));
                self.last_change = self.clock.now;
            }
        }
        Ok(())
    }

    /// They joined servers that had started empty, and those were lost in their turn.
    fn foreign_machines(&self) -> impl Iterator<Item = NodeId> {
        let lineage = self.log.state.lineage();
        let is_foreign = move |cluster| lineage.is_some_and(|lineage| !lineage.is_of(cluster));
        let machines = self.machines.iter();
        (machines.filter(move |machine| machine.affiliation.cluster.is_some_and(is_foreign)))
            .map(|machine| machine.fingerprint.id)
    }

    fn add_machine(&mut self, is_spare: bool) {
        let number = self.machines.len();
        let fingerprint = users::machine(number, is_spare, &mut self.clock);
        self.machines.push(Machine::new(number, fingerprint));
        self.clock.soon(3000, Event::Dial(number));
    }

    fn run_for(&mut self, span: Span) -> Checked {
        let end = self.clock.now + span;
        while let Some(event) = self.clock.next_until(end) {
            self.handle(event)?;
            let of_slurm = self.slurm.as_mut().map(Slurm::take_actions);
            (self.history).see_actions(&mut self.machines, of_slurm.unwrap_or_default())?;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Checked {
        match &event {
            Event::Kubernetes(event) => self.say(format_args!("Kubernetes: {event:?}")),
            Event::Slurm(event) => self.say(format_args!("Slurm: {event:?}")),
            _ => {}
        }
        let Self {
            clock,
            conditions,
            log: Log { state, .. },
            leader,
            machines,
            kubernetes,
            slurm,
            ..
        } = self;
        match (event, leader) {
            (Event::UserActs, _) if conditions.has_faults => self.let_a_user_act(),
            (Event::Fault, _) if conditions.has_faults => self.inject_fault()?,
            (Event::Elect, _) => self.elect()?,
            (Event::Commit, _) => self.commit()?,
            (Event::Request(command), Some(leader)) => leader.request(*command, state, clock),
            (Event::Plan, Some(leader)) => {
                let capped_pod_cpu = kubernetes.as_ref().map_or(0, Kubernetes::capped_cpu);
                leader.plan(state, capped_pod_cpu, clock, conditions);
                if let Some(kubernetes) = kubernetes {
                    kubernetes.forward_decisions(state, clock, conditions)?;
                }
            }
            (Event::Kubernetes(event), leader) => {
                if let Some(kubernetes) = kubernetes {
                    kubernetes.handle(event, leader.as_mut(), state, clock, conditions)?;
                }
            }
            (Event::Slurm(event), _) => {
                if let Some(slurm) = slurm {
                    slurm.handle(event, clock, conditions)?;
                }
            }
            (Event::Upkeep, Some(leader)) => leader.run_upkeep(state, clock),
            (Event::Tick, _) => self.tick()?,
            (Event::Dial(machine), Some(_)) if machines[machine].cut_off_until <= clock.now => {
                self.connections += 1;
                let number = self.connections;
                machines[machine].connect(Connection { machine, number }, clock, conditions);
            }
            (Event::Dial(machine), _) => clock.soon(6000, Event::Dial(machine)),
            (Event::Heartbeat(connection), _)
                if machines[connection.machine].connection == Some(connection) =>
            {
                machines[connection.machine].send(ToServer::Heartbeat, clock, conditions);
                if clock.one_in(4) {
                    machines[connection.machine].collect(conditions);
                }
            }
            (Event::ToServer(connection, message), Some(leader))
                if connection.number >= self.first_connection =>
            {
                let is_broken = machines[connection.machine].connection != Some(connection);
                if !is_broken || clock.one_in(2) {
                    leader.hear(connection, message, state, clock, conditions);
                }
            }
            (Event::ToNode(connection, message), _)
                if machines[connection.machine].connection == Some(connection) =>
            {
                machines[connection.machine].hear(connection, message, clock, conditions);
                machines[connection.machine].settle(clock, conditions)?;
            }
            (Event::Task(machine, id), _) => {
                machines[machine].wake(id, clock, conditions);
                machines[machine].settle(clock, conditions)?;
            }
            (Event::Fetch(number, id), _) => {
                machine::fetch(machines, number, id, clock);
                machines[number].settle(clock, conditions)?;
            }
            (Event::RoomOnDisk(machine), _) => machines[machine].set_full(false, clock, conditions),
            (Event::Restore, _) => self.restore()?,
            // It was for a leader or a connection that is no more.
            _ => {}
        }
        Ok(())
    }

    fn tick(&mut self) -> Checked {
        let (state, clock, conditions) = (&self.log.state, &mut self.clock, &self.conditions);
        clock.at(clock.now + TICK, Event::Tick);
        if let Some(kubernetes) = &mut self.kubernetes {
            kubernetes.tick(self.leader.as_mut(), state, clock, conditions);
        }
        let Some(leader) = &mut self.leader else {
            return Ok(());
        };
        leader.tick(state, clock, conditions)?;
        // Servers that started empty are another installation, which does not see this one's directories.
        if let Some(slurm) = self.slurm.as_mut().filter(|_| !self.is_rebuilt) {
            slurm.poll(leader, state, &self.history, clock, conditions)?;
        }
        self.back_up_now_and_then();
        Ok(())
    }

    /// A client that hears no answer sends its request again, and the first may arrive after all.
    fn let_a_user_act(&mut self) {
        let clock = &mut self.clock;
        let pause = clock.pick(&[30, 8000, 15_000]);
        clock.soon(pause, Event::UserActs);
        if let Some(command) = self.users.random_command(&self.log.state, clock) {
            if clock.one_in(8) {
                clock.soon(10_000, Event::Request(command.clone().into()));
            }
            clock.soon(20, Event::Request(command.into()));
        }
    }

    /// Not before the cluster is set up, whose queues the users' jobs name.
    fn back_up_now_and_then(&mut self) {
        let is_set_up = self.clock.now > START + Span::seconds(10);
        if is_set_up && !self.is_rebuilt && self.clock.one_in(12) {
            self.backup = Some(self.log.state.clone());
        }
    }

    /// Of what the leader had proposed, some first part commits all the same.
    pub(super) fn depose(&mut self) -> Checked {
        let Some(mut leader) = self.leader.take() else {
            return Ok(());
        };
        self.say(format_args!("the leader is gone"));
        let kept = self.clock.below(leader.proposals.len() + 1);
        self.tally.lost_proposals += leader.proposals.split_off(kept).len() as u64;
        for (entry, on_commit) in leader.proposals {
            self.apply(leader.term, entry, on_commit.capped_pod_cpu())?;
        }
        for machine in &mut self.machines {
            machine.hang_up(&mut self.clock, &self.conditions);
        }
        let absence = self.clock.pick(&[100, 2000, 40_000]);
        self.clock.soon(absence, Event::Elect);
        self.tally.leader_changes += 1;
        Ok(())
    }

    /// A leader that was out of touch for a moment starts anew within its term.
    fn elect(&mut self) -> Checked {
        if self.term == 0 || !self.clock.one_in(4) {
            self.term += 1;
            self.log.change_places()?;
        }
        let term = self.term;
        self.say(format_args!("a leader starts in term {term}"));
        self.first_connection = self.connections + 1;
        self.begin_term()?;
        let (state, clock, conditions) = (&self.log.state, &mut self.clock, &self.conditions);
        let mut leader = Leader::new(state, (term, self.clock_error), clock, conditions);
        if let Some(kubernetes) = &mut self.kubernetes {
            kubernetes.follow(&mut leader, state, clock, conditions);
        }
        self.leader = Some(leader);
        Ok(())
    }

    /// What a leader commits before its duties start.
    fn begin_term(&mut self) -> Checked {
        let (state, now) = (self.log.state.clone(), self.clock.now);
        let jump = now + self.clock_error - state.clock().wall(now);
        let is_set = jump != Span::ZERO && !self.conditions.has(Flaw::TimersFollowTheWallClock);
        let term = NewTerm {
            id: TermId::from_bits(self.clock.rng.random()),
            after: state.index(),
            cluster: ClusterId::from_bits(self.clock.rng.random()),
            is_cold_start: std::mem::take(&mut self.is_cold),
        };
        let commands = [
            is_set.then(|| Command::SetClock(clock_setting(&state, now, jump))),
            (state.revision() < Revision::CURRENT)
                .then_some(Command::AdoptRevision(Revision::CURRENT)),
            Some(Command::BeginTerm(term)),
        ];
        for command in commands.into_iter().flatten() {
            let seed = self.clock.rng.random();
            let entry = Entry {
                time: now,
                seed,
                command,
            };
            self.apply(self.term, entry, 0)?;
        }
        if !self.log.state.is_recovering() {
            self.excuse_unheard();
        }
        Ok(())
    }

    fn excuse_unheard(&mut self) {
        if !self.is_rebuilt {
            (self.history).end_recovery(&self.log.state, &self.machines, &self.heard);
        }
    }

    fn commit(&mut self) -> Checked {
        let has_faults = self.conditions.has_faults;
        let Some(leader) = self
            .leader
            .as_mut()
            .filter(|leader| !leader.proposals.is_empty())
        else {
            return Ok(());
        };
        // Most of the time nothing is in flight, and the moments when something is matter most.
        if has_faults && leader.proposals.len() > 1 && self.clock.one_in(40) {
            return self.depose();
        }
        let (term, first) = (leader.term, leader.proposals.pop_front());
        if !leader.proposals.is_empty() {
            let is_slow = has_faults && self.clock.one_in(15);
            self.clock
                .soon(if is_slow { 3000 } else { 10 }, Event::Commit);
        }
        let Some((entry, on_commit)) = first else {
            return Ok(());
        };
        let applied = self.apply(term, entry, on_commit.capped_pod_cpu())?;
        if let Some(leader) = &mut self.leader {
            leader.observe(
                &self.log.state,
                applied,
                on_commit,
                &mut self.clock,
                &self.conditions,
            );
        }
        Ok(())
    }

    fn apply(
        &mut self,
        term: u64,
        entry: Entry,
        capped_pod_cpu: i64,
    ) -> Result<Applied, Violation> {
        let is_collection = matches!(entry.command, Command::Collect(_));
        if self.trace.is_some() {
            let (index, command) = (
                self.log.state.index() + 1,
                self.users.describe(&entry.command),
            );
            self.say(format_args!("entry {index}: {command}"));
        }
        match &entry.command {
            Command::Recover(part) if part.is_last => drop(self.heard.insert(part.node)),
            Command::EndRecovery if !self.conditions.has(Flaw::LeadersDoNotWaitForNodes) => {
                self.excuse_unheard();
            }
            _ => {}
        }
        // Timers count from when an entry was proposed, which its time says unless that follows the wall clock.
        let proposed = match self.conditions.has(Flaw::TimersFollowTheWallClock) {
            true => self.clock.now,
            false => entry.time,
        };
        let applied = self.log.apply(term, entry)?;
        if let Some(refusal) = &applied.refusal {
            self.say(format_args!("    refused: {refusal}"));
            self.tally.refused_plans += u64::from(applied.plan.is_some());
        }
        self.tally.entries += 1;
        for change in &applied.changes {
            let is_planned = applied.plan.is_some();
            (self.history).see_change(change, is_planned, &self.machines, proposed)?;
            judge::step(&self.log.state, change, is_planned)?;
            self.count(change);
            if !is_collection && !matches!(change, Change::Evaluation(_) | Change::Job(_)) {
                self.last_change = self.clock.now;
            }
            if self.trace.is_some()
                && let Some(line) = describe::change(&self.log.state, change)
            {
                self.say(format_args!("    {line}"));
            }
        }
        if self.conditions.has_faults && applied.plan.is_some() {
            judge::plan_keeps_to_the_max(&self.log.state, &applied.changes, capped_pod_cpu)?;
        }
        if applied.plan.is_none() {
            self.evictions_before_plans = self.tally.evictions;
        }
        ensure!(
            Progress,
            self.tally.evictions - self.evictions_before_plans <= MAX_CASCADE,
            "evictions go round in circles"
        );
        Ok(applied)
    }

    fn count(&mut self, change: &Change) {
        match change {
            Change::Allocation(Delta::Created(new)) if new.is_orphan() => self.tally.orphans += 1,
            Change::Allocation(Delta::Created(_)) => self.tally.allocations += 1,
            Change::Allocation(Delta::Updated { old, new }) if old.is_wanted() => {
                let is_evicted = matches!(new.progress().stop, Some(StopReason::Preempted(_)));
                self.tally.evictions += u64::from(is_evicted);
            }
            Change::Node(Delta::Updated { old, new }) if old.status == NodeStatus::Ready => {
                self.tally.nodes_lost += u64::from(new.status != NodeStatus::Ready);
            }
            _ => {}
        }
    }
}

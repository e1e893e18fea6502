//! One story: a storm, and then the calm in which everything has to come right.

use std::fmt;

use muster_api::link::ToServer;
use muster_model::allocation::StopReason;
use muster_model::node::NodeStatus;
use muster_model::time::{Span, Timestamp};
use muster_state::{Change, Command, Delta, Entry};

use super::clock::{Clock, Event, Line, START};
use super::describe;
use super::judge::{self, Verdict, ensure};
use super::leader::Leader;
use super::log::{Applied, Log};
use super::machine::{Machine, Weather};
use super::users::{self, Users};
use super::{Flaw, Tally};

const STORM: Span = Span::seconds(150);
const TICK: Span = Span::seconds(2);
/// Longer than any timer in the jobs and the duties.
const QUIET: Span = Span::seconds(100);
const LONGEST_RECOVERY: Span = Span::minutes(40);
const SPARE_MACHINES: usize = 4;
/// More evictions than there are copies of all the jobs, with nothing new to cause them.
const MAX_CASCADE: u64 = 40;

pub(super) struct World<'a> {
    clock: Clock,
    weather: Weather,
    log: Log,
    leader: Option<Leader>,
    term: u64,
    /// The number of the last connection, and of the first in this reign.
    lines: u64,
    first_line: u64,
    machines: Vec<Machine>,
    users: Users,
    /// When an allocation, a deployment or a node last changed.
    stirred: Timestamp,
    /// The number of evictions when the log last took in anything but a plan.
    evictions_at_last_news: u64,
    tally: Tally,
    trace: Option<&'a mut dyn FnMut(&str)>,
}

impl<'a> World<'a> {
    pub(super) fn new(
        seed: u64,
        flaw: Option<Flaw>,
        trace: Option<&'a mut dyn FnMut(&str)>,
    ) -> Self {
        let mut clock = Clock::new(seed);
        Self {
            weather: Weather {
                is_stormy: true,
                flaw,
            },
            log: Log::new(clock.one_in(5)),
            leader: None,
            term: 0,
            lines: 0,
            first_line: 0,
            machines: Vec::new(),
            users: Users::default(),
            stirred: START,
            evictions_at_last_news: 0,
            tally: Tally::default(),
            trace,
            clock,
        }
    }

    pub(super) fn live(mut self) -> Result<Tally, String> {
        let verdict = self.weather_the_storm().and_then(|()| self.recover());
        if verdict.is_err() && self.trace.is_some() {
            for line in describe::everything(&self.log.state) {
                self.say(format_args!("{line}"));
            }
        }
        let seconds = (self.clock.now - START).to_duration().as_secs_f64();
        verdict.map_err(|broken| format!("at {seconds:.3} s, {broken}"))?;
        Ok(self.tally)
    }

    fn say(&mut self, text: fmt::Arguments) {
        if let Some(trace) = &mut self.trace {
            let seconds = (self.clock.now - START).to_duration().as_secs_f64();
            trace(&format!("{seconds:8.3}  {text}"));
        }
    }

    fn weather_the_storm(&mut self) -> Verdict {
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
        self.run_for(STORM)
    }

    /// First with the machines that there are, and then with more than enough.
    fn recover(&mut self) -> Verdict {
        self.say(format_args!("the faults stop"));
        self.weather.is_stormy = false;
        for machine in &mut self.machines {
            machine.cut_off_until = START;
        }
        self.come_to_rest(false)?;
        judge::machines_match_the_state(&self.log.state, &self.machines)?;
        judge::all_that_fits_runs(&self.log.state)?;

        self.say(format_args!("spare machines arrive"));
        for _ in 0..SPARE_MACHINES {
            self.add_machine(true);
        }
        self.come_to_rest(true)?;
        judge::machines_match_the_state(&self.log.state, &self.machines)?;
        judge::everything_runs(&self.log.state)?;
        self.log.change_places()
    }

    fn come_to_rest(&mut self, has_room: bool) -> Verdict {
        let limit = self.clock.now + LONGEST_RECOVERY;
        self.stirred = self.clock.now;
        while self.clock.now < self.stirred + QUIET {
            ensure!(self.clock.now < limit, "the cluster does not come to rest");
            self.run_for(Span::seconds(20))?;
            // Until there is a leader, and it has caught up.
            if self
                .leader
                .as_ref()
                .is_none_or(|it| !it.proposals.is_empty())
            {
                continue;
            }
            for command in self.users.tidy(&self.log.state, has_room) {
                self.clock.soon(100, Event::Request(command.into()));
                self.stirred = self.clock.now;
            }
        }
        Ok(())
    }

    fn add_machine(&mut self, is_spare: bool) {
        let number = self.machines.len();
        let fingerprint = users::machine(number, is_spare, &mut self.clock);
        self.machines.push(Machine::new(number, fingerprint));
        self.clock.soon(3000, Event::Dial(number));
    }

    fn run_for(&mut self, span: Span) -> Verdict {
        let end = self.clock.now + span;
        while let Some(event) = self.clock.next_until(end) {
            self.handle(event)?;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Verdict {
        let Self {
            clock,
            weather,
            log: Log { state, .. },
            leader,
            machines,
            ..
        } = self;
        match (event, leader) {
            (Event::UserActs, _) if weather.is_stormy => self.let_a_user_act(),
            (Event::Fault, _) if weather.is_stormy => self.go_wrong()?,
            (Event::Elect, _) => self.elect()?,
            (Event::Commit, _) => self.commit()?,
            (Event::Request(command), Some(leader)) => leader.request(*command, state, clock),
            (Event::Plan, Some(leader)) => leader.plan(state, clock, weather),
            (Event::Upkeep, Some(leader)) => leader.keep_up(state, clock),
            (Event::Tick, leader) => {
                clock.at(clock.now + TICK, Event::Tick);
                leader.as_mut().map_or(Ok(()), |it| it.tick(state, clock))?;
            }
            (Event::Dial(machine), Some(_)) if machines[machine].cut_off_until <= clock.now => {
                self.lines += 1;
                let number = self.lines;
                machines[machine].connect(Line { machine, number }, clock, weather);
            }
            (Event::Dial(machine), _) => clock.soon(6000, Event::Dial(machine)),
            (Event::Beat(line), _) if machines[line.machine].line == Some(line) => {
                machines[line.machine].send(ToServer::Heartbeat, clock, weather);
            }
            (Event::ToServer(line, message), Some(leader)) if line.number >= self.first_line => {
                let is_broken = machines[line.machine].line != Some(line);
                if !is_broken || clock.one_in(2) {
                    leader.hear(line, message, state, clock, weather);
                }
            }
            (Event::ToNode(line, message), _) if machines[line.machine].line == Some(line) => {
                machines[line.machine].hear(line, message, clock);
                machines[line.machine].settle(clock, weather)?;
            }
            (Event::Task(machine, id), _) => {
                machines[machine].wake(id, clock, weather);
                machines[machine].settle(clock, weather)?;
            }
            // It was for a leader or a connection that is no more.
            _ => {}
        }
        Ok(())
    }

    /// A client that hears no answer sends its request again, and the first may arrive after all.
    fn let_a_user_act(&mut self) {
        let clock = &mut self.clock;
        let pause = clock.pick(&[30, 8000, 15_000]);
        clock.soon(pause, Event::UserActs);
        if let Some(command) = self.users.wish(&self.log.state, clock) {
            if clock.one_in(8) {
                clock.soon(10_000, Event::Request(command.clone().into()));
            }
            clock.soon(20, Event::Request(command.into()));
        }
    }

    fn go_wrong(&mut self) -> Verdict {
        self.clock.soon(25_000, Event::Fault);
        let (number, fault) = (self.clock.below(self.machines.len()), self.clock.below(7));
        if fault < 2 {
            return self.depose();
        }
        let (clock, machine) = (&mut self.clock, &mut self.machines[number]);
        machine.hang_up(clock, &self.weather);
        self.tally.broken_connections += 1;
        if fault >= 3 {
            machine.cut_off_until = clock.within(90_000);
        }
        if fault == 6 {
            machine.lose_power(clock.now);
            machine.settle(clock, &self.weather)?;
        }
        let what = ["loses its connection", "is cut off", "loses power"][fault / 3];
        self.say(format_args!("n{number} {what}"));
        Ok(())
    }

    /// Of what the leader had proposed, some first part commits all the same.
    fn depose(&mut self) -> Verdict {
        let Some(mut leader) = self.leader.take() else {
            return Ok(());
        };
        self.say(format_args!("the leader is gone"));
        let kept = self.clock.below(leader.proposals.len() + 1);
        self.tally.lost_proposals += leader.proposals.split_off(kept).len() as u64;
        for (entry, _) in leader.proposals {
            self.apply(leader.term, entry)?;
        }
        for machine in &mut self.machines {
            machine.hang_up(&mut self.clock, &self.weather);
        }
        let absence = self.clock.pick(&[100, 2000, 40_000]);
        self.clock.soon(absence, Event::Elect);
        self.tally.leader_changes += 1;
        Ok(())
    }

    /// A leader that was out of touch for a moment starts anew within its term.
    fn elect(&mut self) -> Verdict {
        if self.term == 0 || !self.clock.one_in(4) {
            self.term += 1;
            self.log.change_places()?;
        }
        let term = self.term;
        self.say(format_args!("a leader starts in term {term}"));
        self.first_line = self.lines + 1;
        self.leader = Some(Leader::new(
            &self.log.state,
            term,
            &mut self.clock,
            &self.weather,
        ));
        Ok(())
    }

    fn commit(&mut self) -> Verdict {
        let is_stormy = self.weather.is_stormy;
        let Some(leader) = self.leader.as_mut().filter(|it| !it.proposals.is_empty()) else {
            return Ok(());
        };
        // Most of the time nothing is in flight, and the moments when something is matter most.
        if is_stormy && leader.proposals.len() > 1 && self.clock.one_in(40) {
            return self.depose();
        }
        let (term, first) = (leader.term, leader.proposals.pop_front());
        if !leader.proposals.is_empty() {
            let is_slow = is_stormy && self.clock.one_in(15);
            self.clock
                .soon(if is_slow { 3000 } else { 10 }, Event::Commit);
        }
        let Some((entry, sequel)) = first else {
            return Ok(());
        };
        let applied = self.apply(term, entry)?;
        if let Some(leader) = &mut self.leader {
            leader.take_in(
                &self.log.state,
                applied,
                sequel,
                &mut self.clock,
                &self.weather,
            );
        }
        Ok(())
    }

    fn apply(&mut self, term: u64, entry: Entry) -> Result<Applied, String> {
        let is_collection = matches!(entry.command, Command::Collect(_));
        if self.trace.is_some() {
            let (index, command) = (
                self.log.state.index() + 1,
                self.users.describe(&entry.command),
            );
            self.say(format_args!("entry {index}: {command}"));
        }
        let applied = self.log.apply(term, entry)?;
        if let Some(refusal) = &applied.refusal {
            self.say(format_args!("    refused: {refusal}"));
            self.tally.refused_plans += u64::from(applied.plan.is_some());
        }
        self.tally.entries += 1;
        for change in &applied.changes {
            judge::step(&self.log.state, change)?;
            if self.weather.is_stormy {
                judge::start_keeps_to_the_cap(&self.log.state, change)?;
            }
            self.count(change);
            if !is_collection && !matches!(change, Change::Evaluation(_) | Change::Job(_)) {
                self.stirred = self.clock.now;
            }
            if self.trace.is_some()
                && let Some(line) = describe::change(&self.log.state, change)
            {
                self.say(format_args!("    {line}"));
            }
        }
        if applied.plan.is_none() {
            self.evictions_at_last_news = self.tally.evictions;
        }
        ensure!(
            self.tally.evictions - self.evictions_at_last_news <= MAX_CASCADE,
            "evictions go round in circles"
        );
        Ok(applied)
    }

    fn count(&mut self, change: &Change) {
        match change {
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

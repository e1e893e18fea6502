//! A machine and its agent. It follows the agent's rules, and knows what is really running.

mod disks;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_api::link::{Assignments, Registration, Secret, ToNode, ToServer};
use muster_model::Index;
use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::id::AllocId;
use muster_model::job::packed::Packed;
use muster_model::node::Fingerprint;
use muster_model::recovery::{Affiliation, Holding, Receipt};
use muster_model::time::{Span, Timestamp};

pub(super) use self::disks::fetch;
use self::tasks::Task;
use super::Flaw;
use super::clock::{Clock, Connection, Event};
use super::conditions::Conditions;
use super::history::Action;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Due,
    Sent,
    Committed,
}

pub(super) struct Machine {
    pub(super) fingerprint: Arc<Fingerprint>,
    number: usize,
    /// Until then it reaches no server. Its tasks go on.
    pub(super) cut_off_until: Timestamp,
    pub(super) connection: Option<Connection>,
    /// How far its wall clock is from the true time.
    pub(super) clock_error: Span,
    pub(super) affiliation: Affiliation,
    /// What it has done that is not yet in the [`History`](super::history::History).
    pub(super) actions: Vec<Action>,
    /// When the last message that it sent arrives.
    sent_until: Timestamp,
    is_welcome: bool,
    is_reporting: bool,
    /// It has had a complete list of its allocations since it booted.
    is_confirmed: bool,
    tasks: BTreeMap<AllocId, Task>,
    /// Of batch tasks whose records are gone.
    results: Vec<Receipt>,
    /// Tasks whose records are gone, and which the servers still list.
    collected: BTreeSet<AllocId>,
    ended_elsewhere: BTreeSet<AllocId>,
}

impl Machine {
    pub(super) fn new(number: usize, fingerprint: Fingerprint) -> Self {
        Self {
            fingerprint: Arc::new(fingerprint),
            number,
            cut_off_until: Timestamp(0),
            connection: None,
            clock_error: Span::ZERO,
            affiliation: Affiliation::default(),
            actions: Vec::new(),
            sent_until: Timestamp(0),
            is_welcome: false,
            is_reporting: false,
            is_confirmed: false,
            tasks: BTreeMap::new(),
            results: Vec::new(),
            collected: BTreeSet::new(),
            ended_elsewhere: BTreeSet::new(),
        }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Allocation> {
        let running = (self.tasks.values()).filter(|task| task.status == ClientStatus::Running);
        running.map(|task| &task.allocation)
    }

    pub(super) fn connect(
        &mut self,
        connection: Connection,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        (self.connection, self.sent_until) = (Some(connection), clock.now);
        self.register(clock, conditions);
    }

    fn register(&mut self, clock: &mut Clock, conditions: &Conditions) {
        let affiliation = Affiliation {
            is_empty: self.tasks.is_empty() && self.results.is_empty(),
            ..self.affiliation
        };
        let registration = Registration {
            fingerprint: self.fingerprint.clone(),
            secret: Secret::new(String::new()),
            open_api: false,
            affiliation: Some(affiliation).filter(|_| !conditions.has(Flaw::NodesTrustAnyServers)),
        };
        self.send(ToServer::Register(registration), clock, conditions);
    }

    /// What is on its way to the server may still arrive.
    pub(super) fn hang_up(&mut self, clock: &mut Clock, conditions: &Conditions) {
        if self.connection.take().is_some() {
            (self.is_welcome, self.is_reporting) = (false, false);
            self.mark_sent(match conditions.has(Flaw::NodesDoNotRepeatReports) {
                true => Delivery::Committed,
                false => Delivery::Due,
            });
            clock.soon(2000, Event::Dial(self.number));
        }
    }

    /// The agent starts anew, with only what it had on disk.
    fn restart_agent(&mut self) {
        self.is_confirmed = false;
        self.collected.clear();
        for task in self.tasks.values_mut() {
            (task.delivery, task.succession) = (Delivery::Due, Default::default());
        }
    }

    pub(super) fn send(&mut self, message: ToServer, clock: &mut Clock, conditions: &Conditions) {
        if let Some(connection) = self.connection {
            self.sent_until = conditions.arrival(clock, self.sent_until);
            clock.at(self.sent_until, Event::ToServer(connection, message));
        }
    }

    pub(super) fn hear(
        &mut self,
        connection: Connection,
        message: ToNode,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        match message {
            ToNode::Welcome {
                heartbeat,
                identity,
                ..
            } => {
                (self.affiliation.cluster, self.affiliation.position) = identity.unzip();
                if !std::mem::replace(&mut self.is_welcome, true) {
                    clock.at(clock.now + heartbeat, Event::Heartbeat(connection));
                }
            }
            ToNode::Alive { heartbeat } => {
                clock.at(clock.now + heartbeat, Event::Heartbeat(connection))
            }
            ToNode::Refused { .. } => self.hang_up(clock, conditions),
            ToNode::TakeInventory => self.list_holdings(clock, conditions),
            ToNode::Committed { index, .. } => {
                self.advance(index);
                self.is_reporting = false;
                self.mark_sent(Delivery::Committed);
            }
            ToNode::Assignments(assignments) => {
                self.advance(assignments.index);
                self.assign(assignments);
            }
            ToNode::Answers(..) | ToNode::Strays(_) | ToNode::Leaving { .. } | ToNode::Returned => {
            }
        }
    }

    fn advance(&mut self, index: Index) {
        if let Some(position) = &mut self.affiliation.position {
            position.index = position.index.max(index);
        }
    }

    fn list_holdings(&mut self, clock: &mut Clock, conditions: &Conditions) {
        let mut holdings = Vec::new();
        for task in self.tasks.values_mut().filter(|task| !task.removed) {
            task.delivery = Delivery::Due;
            holdings.push(Holding {
                job: (task.has_directory).then(|| Packed(task.allocation.job().clone())),
                receipts: vec![task.receipt()],
            });
        }
        let mut receipts = self.results.clone();
        receipts.retain(|receipt| !self.tasks.contains_key(&receipt.id()));
        if !conditions.has(Flaw::NodesForgetResults) {
            for receipt in &mut receipts {
                receipt.was_collected = !self.collected.contains(&receipt.id());
            }
            holdings.extend(Holding::of_results(receipts));
        }
        let done = ToServer::InventoryDone {
            unreadable: Vec::new(),
        };
        // One delay for all of them, or a large inventory would hardly ever arrive.
        self.sent_until = conditions.arrival(clock, self.sent_until);
        for message in holdings.into_iter().map(ToServer::Holding).chain([done]) {
            let event = self
                .connection
                .map(|connection| Event::ToServer(connection, message));
            event
                .into_iter()
                .for_each(|event| clock.at(self.sent_until, event));
        }
    }

    fn assign(&mut self, assignments: Assignments) {
        let finished = assignments.finished.iter().map(|(id, _)| *id);
        let whole = assignments.allocations.iter().map(Allocation::id);
        let listed: BTreeSet<_> = whole.chain(finished).collect();
        let is_removed = |id: &AllocId| {
            assignments.removed.contains(id) || (assignments.complete && !listed.contains(id))
        };
        self.is_confirmed |= assignments.complete;
        self.collected.retain(|id| !is_removed(id));
        for (id, task) in &mut self.tasks {
            if is_removed(id) && !std::mem::replace(&mut task.removed, true) && task.has_directory {
                self.actions.push(Action::WasForgotten(*id));
            }
            if assignments.complete {
                task.succession = Default::default();
            }
        }
        for (id, status) in assignments.finished {
            if let Some(task) = self.tasks.get_mut(&id) {
                task.allocation.progress_mut().status = status;
            }
        }
        self.ended_elsewhere.extend(assignments.ended);
        for allocation in assignments.allocations {
            if let Some(task) = self.tasks.get_mut(&allocation.id()) {
                task.obey(allocation);
            } else if !allocation.has_ended() && !self.collected.contains(&allocation.id()) {
                self.tasks.insert(allocation.id(), Task::new(allocation));
            }
        }
        for (id, succession) in assignments.successions {
            if let Some(task) = self.tasks.get_mut(&id) {
                task.succession = succession;
            }
        }
    }

    fn report(&mut self, clock: &mut Clock, conditions: &Conditions) {
        if !self.is_welcome || self.is_reporting {
            return;
        }
        let tasks = self.tasks.values_mut();
        let due = tasks.filter(|task| task.delivery == Delivery::Due && !task.removed);
        let take = |task: &mut Task| {
            task.delivery = Delivery::Sent;
            task.report()
        };
        let reports: Vec<_> = due.map(take).collect();
        if !reports.is_empty() {
            self.is_reporting = true;
            let sequence = 0;
            self.send(ToServer::Reports { sequence, reports }, clock, conditions);
        }
    }

    fn mark_sent(&mut self, delivery: Delivery) {
        let tasks = self.tasks.values_mut();
        for task in tasks.filter(|task| task.delivery == Delivery::Sent) {
            task.delivery = delivery;
        }
    }
}

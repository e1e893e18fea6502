//! What is known of one pool of guests.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::Index;
use muster_model::guest::{self, AppId, Change, Decision, Status, TaskId};
use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::queue::Membership;
use muster_model::time::{Span, Timestamp};

use super::kind::{Kind, Likeness};
use super::promises::Promise;
use super::survey::Reason;
use crate::place::Dice;
use crate::queues::Amounts;

type Listener = Box<dyn FnMut(Answers) + Send>;
/// Why a task waits, and the words for it.
type Notice = (Reason, Arc<str>);

/// What has been decided for one pool since it was last told.
#[derive(Debug, Default)]
pub struct Answers {
    pub decisions: Vec<Decision>,
    /// Of the tasks that they place.
    pub longest_wait: Span,
    /// How many of their evictions are for a lowered max.
    pub over_quota: usize,
}

pub(crate) struct Pool {
    pub(crate) name: String,
    /// Its position among the pools, which keeps its keys apart from theirs.
    pub(super) number: usize,
    /// What has been told so far; `None` once the listing is complete.
    pub(super) backlog: Option<Vec<Change>>,
    pub(crate) is_paused: bool,
    pub(super) nodes: HashMap<Arc<str>, NodeId>,
    /// A node without room, where the tasks are charged that have no known node.
    pub(super) nowhere: NodeId,
    /// A node that has the checkpoint's capacity and usage, until the listing is complete.
    pub(super) stand_in: NodeId,
    pub(crate) apps: HashMap<AppId, App>,
    pub(crate) tasks: HashMap<TaskId, Task>,
    pub(crate) runs: HashMap<AllocId, TaskId>,
    pub(super) kinds: HashMap<Likeness, Arc<Kind>>,
    /// Only those in which something waits.
    pub(crate) lines: HashMap<JobKey, Line>,
    /// The lines that tasks have joined or left, until the order is told.
    pub(super) changed: BTreeSet<JobKey>,
    /// The applications whose usage has changed, likewise.
    pub(super) touched: BTreeSet<AppId>,
    pub(super) promises: HashMap<u64, Promise>,
    /// The promises that wait for each run to end.
    pub(super) awaited: HashMap<AllocId, Vec<u64>>,
    /// When each stopping task is taken to be stuck.
    pub(super) deadlines: BTreeSet<(Timestamp, TaskId)>,
    /// No task of a lower priority has run, so those of this one need not look for victims.
    pub(super) lowest_priority: i32,
    /// A slice of work has ended with more to do.
    pub(super) has_more: bool,
    pub(super) is_stirred: bool,
    pub(super) next_survey: Timestamp,
    pub(super) answers: Answers,
    pub(super) listener: Option<Listener>,
    serial: u64,
}

pub(crate) struct App {
    pub(crate) told: guest::App,
    /// Its key in the queues' books.
    pub(crate) key: JobKey,
    /// That of `root.@recovery@` if it is rejected, for what is bound all the same.
    pub(crate) membership: Arc<Membership>,
    pub(crate) rejection: Option<String>,
    /// The index of the state when it came, which places it among the jobs.
    pub(super) arrival: Index,
    pub(crate) tasks: BTreeSet<TaskId>,
    pub(crate) lines: BTreeSet<JobKey>,
    pub(super) minimums: HashMap<Arc<str>, u32>,
    /// How many of its tasks are charged, and what for.
    pub(crate) running: u32,
    pub(crate) used: Amounts,
    /// What `running` was when its lines were last ranked.
    pub(super) ranked_at: u32,
}

pub(crate) struct Task {
    pub(crate) told: guest::Task,
    pub(crate) kind: Arc<Kind>,
    pub(crate) charge: Option<Charge>,
}

/// A task's run in the ledger.
pub(crate) struct Charge {
    pub(super) run: AllocId,
    /// The name of its node, if it has one.
    pub(crate) home: Option<Arc<str>>,
    /// That node, if it is known, and otherwise [`Pool::nowhere`].
    pub(crate) node: NodeId,
    pub(crate) stage: Stage,
    pub(crate) end: End,
    /// Why it was evicted, if it was.
    pub(crate) evicted: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// By this promise. The other system has not been told.
    Promised(u64),
    /// The other system has been told, and has not yet confirmed it.
    Assumed,
    Confirmed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    NotAsked,
    /// Until this time others may count on its room.
    Due(Timestamp),
    Overdue,
}

/// Waiting tasks of one application that are alike, or of one gang.
pub(crate) struct Line {
    pub(crate) app: AppId,
    pub(super) gang: Option<Arc<str>>,
    /// Oldest first, each with what it was last told.
    pub(super) waiting: BTreeMap<(Timestamp, TaskId), Option<Notice>>,
    /// When it was first tried.
    pub(super) since: Option<Timestamp>,
    /// Its gang lacks its minimum, so its first tasks start together, and the rest only after them.
    pub(super) is_forming: bool,
    /// Why it is not even tried.
    pub(crate) shortage: Option<String>,
}

impl Pool {
    /// The newest of that name.
    pub(crate) fn app_named(&self, name: &str) -> Option<AppId> {
        let named = self.apps.iter().filter(|(_, app)| app.told.name == name);
        named.map(|(id, _)| *id).max()
    }

    pub(super) fn new(name: &str, number: usize, dice: &mut Dice) -> Self {
        Self {
            name: name.to_owned(),
            number,
            backlog: Some(Vec::new()),
            is_paused: false,
            nodes: HashMap::default(),
            nowhere: NodeId::from_bits(dice.id()),
            stand_in: NodeId::from_bits(dice.id()),
            apps: HashMap::default(),
            tasks: HashMap::default(),
            runs: HashMap::default(),
            kinds: HashMap::default(),
            lines: HashMap::default(),
            changed: BTreeSet::new(),
            touched: BTreeSet::new(),
            promises: HashMap::default(),
            awaited: HashMap::default(),
            deadlines: BTreeSet::new(),
            lowest_priority: i32::MAX,
            has_more: false,
            is_stirred: false,
            next_survey: Timestamp::default(),
            answers: Answers::default(),
            listener: None,
            serial: 0,
        }
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.backlog.is_none()
    }

    #[cfg(test)]
    pub(crate) fn is_vacant(&self) -> bool {
        let of_tasks = self.tasks.len() + self.runs.len() + self.kinds.len() + self.lines.len();
        of_tasks + self.promises.len() + self.awaited.len() + self.deadlines.len() == 0
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn announce(&mut self, decision: Decision) {
        self.answers.decisions.push(decision);
    }

    pub(crate) fn flush(&mut self) {
        if let Some(listener) = self
            .listener
            .as_mut()
            .filter(|_| !self.answers.decisions.is_empty())
        {
            listener(std::mem::take(&mut self.answers));
        }
    }

    pub(super) fn charge_of(&mut self, id: TaskId) -> Option<&mut Charge> {
        self.tasks.get_mut(&id)?.charge.as_mut()
    }

    /// Why a task waits, in the words that it was last told.
    pub(crate) fn last_told(&self, id: TaskId) -> Option<&str> {
        let task = self.tasks.get(&id)?;
        let told = (self.lines.get(task.kind.line())?.waiting).get(&(task.told.created, id))?;
        told.as_ref().map(|(_, words)| &**words)
    }

    /// Puts a task in its line, if it asks for anything and is not there.
    pub(super) fn join_line(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get(&id).filter(|task| task.asks()) else {
            return;
        };
        let Some((app_id, app)) = (task.told.app)
            .and_then(|id| Some((id, self.apps.get_mut(&id)?)))
            .filter(|(_, app)| app.rejection.is_none())
        else {
            return;
        };
        let key = task.kind.line();
        let line = self.lines.entry(key.clone()).or_insert_with(|| {
            app.lines.insert(key.clone());
            Line {
                app: app_id,
                gang: task.told.gang.clone(),
                waiting: BTreeMap::new(),
                since: None,
                is_forming: false,
                shortage: None,
            }
        });
        if let Entry::Vacant(place) = line.waiting.entry((task.told.created, id)) {
            place.insert(None);
            self.changed.insert(key.clone());
        }
    }

    /// A line that this empties stays until the order has been told.
    pub(super) fn leave_line(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.get(&id)
            && let Some(line) = self.lines.get_mut(task.kind.line())
            && line.waiting.remove(&(task.told.created, id)).is_some()
        {
            self.changed.insert(task.kind.line().clone());
        }
    }
}

impl Task {
    pub(crate) fn asks(&self) -> bool {
        self.charge.is_none() && matches!(self.told.status, Status::Waiting | Status::Gated)
    }

    pub(super) fn promise(&self) -> Option<u64> {
        match self.charge.as_ref()?.stage {
            Stage::Promised(number) => Some(number),
            Stage::Assumed | Stage::Confirmed => None,
        }
    }
}

impl Charge {
    pub(crate) fn is_stopping(&self) -> bool {
        self.end != End::NotAsked
    }
}

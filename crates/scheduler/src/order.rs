//! Whose turn it is: the jobs that have something to do, and those that wait for room.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use foldhash::HashMap;
use muster_model::Index;
use muster_model::id::{JobKey, NodeId};
use muster_model::queue::QueuePath;
use muster_state::State;

use crate::ledger::Ledger;
use crate::place::Unmet;

/// A job's place in line. The tree has one leaf, in which the order is by priority and then by
/// submission.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    queue: QueuePath,
    priority: Reverse<i32>,
    submitted: Index,
    job: JobKey,
}

impl Turn {
    pub(crate) fn of(state: &State, job: &JobKey) -> Self {
        let Some(record) = state.job(job) else {
            // A purged job only gives room back.
            return Self {
                queue: QueuePath::DEFAULT,
                priority: Reverse(i32::MAX),
                submitted: 0,
                job: job.clone(),
            };
        };
        let spec = record.job();
        // A submission may set its evaluation's priority apart from the job's.
        let evals = state.evaluations().open_of_job(job);
        let asked = evals
            .filter(|eval| eval.job_modify_index == spec.job_modify_index())
            .map(|eval| eval.priority)
            .max();
        Self {
            queue: spec.queue(),
            priority: Reverse(asked.unwrap_or(spec.priority())),
            submitted: spec.job_modify_index(),
            job: job.clone(),
        }
    }
}

/// Jobs in order, each at most once.
struct Line<T> {
    by_turn: BTreeMap<Turn, T>,
    turns: HashMap<JobKey, Turn>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self {
            by_turn: BTreeMap::new(),
            turns: HashMap::default(),
        }
    }
}

impl<T> Line<T> {
    fn insert(&mut self, turn: Turn, value: T) {
        self.remove(&turn.job);
        self.turns.insert(turn.job.clone(), turn.clone());
        self.by_turn.insert(turn, value);
    }

    fn remove(&mut self, job: &JobKey) {
        if let Some(turn) = self.turns.remove(job) {
            self.by_turn.remove(&turn);
        }
    }
}

#[derive(Default)]
pub(crate) struct Order {
    ready: Line<()>,
    blocked: Line<Vec<Unmet>>,
    /// Nodes that have gained room, which is being offered to the blocked jobs in turn.
    freed: BTreeSet<NodeId>,
    /// The last blocked job that has had the offer.
    offered: Option<Turn>,
    /// Counts the times that room was freed.
    generation: u64,
}

impl Order {
    pub(crate) fn make_ready(&mut self, turn: Turn) {
        self.ready.insert(turn, ());
    }

    pub(crate) fn block(&mut self, turn: Turn, unmet: Vec<Unmet>) {
        self.blocked.insert(turn, unmet);
    }

    pub(crate) fn unblock(&mut self, job: &JobKey) {
        self.blocked.remove(job);
    }

    /// Whether the end of one of a job's runs may let it start another on some other node.
    pub(crate) fn waits_on_itself(&self, job: &JobKey) -> bool {
        let turn = self.blocked.turns.get(job);
        turn.and_then(|turn| self.blocked.by_turn.get(turn))
            .is_some_and(|unmet| unmet.iter().any(Unmet::is_limited_by_zone))
    }

    pub(crate) fn blocked_jobs(&self) -> Vec<JobKey> {
        self.blocked
            .by_turn
            .keys()
            .map(|turn| turn.job.clone())
            .collect()
    }

    pub(crate) fn room_freed(&mut self, node: NodeId) {
        self.generation += 1;
        if !self.blocked.turns.is_empty() {
            self.freed.insert(node);
            self.offered = None;
        }
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// A blocked job that could use the freed room, and whose turn comes before any ready job's.
    /// Each is asked only once those before it have taken their share, so one freed slot wakes one job.
    pub(crate) fn next_woken(&mut self, ledger: &mut Ledger) -> Option<JobKey> {
        if self.freed.is_empty() {
            return None;
        }
        let first_ready = self.ready.by_turn.keys().next();
        let after = self
            .offered
            .clone()
            .map_or(Bound::Unbounded, Bound::Excluded);
        for (turn, unmet) in self.blocked.by_turn.range((after, Bound::Unbounded)) {
            if first_ready.is_some_and(|ready| ready < turn) {
                return None;
            }
            self.offered = Some(turn.clone());
            if unmet
                .iter()
                .any(|unmet| unmet.could_use(ledger, &self.freed))
            {
                return Some(turn.job.clone());
            }
        }
        (self.freed, self.offered) = (BTreeSet::new(), None);
        None
    }

    pub(crate) fn next_ready(&mut self) -> Option<JobKey> {
        let job = self.ready.by_turn.keys().next()?.job.clone();
        self.ready.remove(&job);
        Some(job)
    }
}

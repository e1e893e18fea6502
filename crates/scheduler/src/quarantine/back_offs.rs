//! Keeping one kind of work away from a node on which it keeps failing, for longer each time, while that node cannot be judged
//! or cannot be taken out. Other work still runs there, so no tenant can do harm with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_engine::ids::WorkloadId;
use muster_engine::ledger::{Admits, Ledger, Restriction};
use muster_engine::suspicion::{Caution, Sighting};
use muster_model::id::NodeId;
use muster_model::time::{Span, Timestamp};
use muster_state::{JobRecord, JobStatus, State};

use super::sightings::kinds_of;
use crate::translate::workload_id;

const FIRST_PAUSE: Span = Span::seconds(5);
const MAX_PAUSE: Span = Span::minutes(10);
/// Work that has run nowhere else may be able to run nowhere else. Its pauses add up to about this, and then it is left to fail.
const MAX_PAUSE_UNTRIED: Span = Span::minutes(5);
/// After this long without a failure, the next pause is the first again.
const MEMORY: Span = Span::hours(1);
/// Of one kind of work. Each is offered room by itself, and not as one of a class.
const MAX_JOBS: usize = 2000;

/// A node, and a kind of work.
type Key = (NodeId, u64);

struct BackOff {
    pause: Span,
    until: Timestamp,
    /// The jobs that are kept away. `None` once the pause is over.
    jobs: Option<Arc<BTreeSet<WorkloadId>>>,
}

#[derive(Default)]
pub(crate) struct BackOffs {
    /// The last failures since the last review.
    failed: BTreeMap<Key, Arc<Sighting>>,
    all: BTreeMap<Key, BackOff>,
    has_changed: bool,
}

impl BackOffs {
    pub(super) fn note_failure(&mut self, sighting: &Arc<Sighting>) {
        self.failed
            .insert((sighting.node, sighting.kind), sighting.clone());
    }

    /// A success beside a broken device ends no pause, but the next one is short again.
    pub(super) fn note_success(&mut self, node: NodeId, kind: u64) {
        if let Some(back_off) = self.all.get_mut(&(node, kind)) {
            back_off.pause = Span::ZERO;
        }
    }

    /// For a job that has just been submitted.
    pub(crate) fn take_job(&mut self, record: &JobRecord) {
        for ((_, kind), back_off) in &mut self.all {
            if let Some(jobs) = back_off.jobs.as_mut().filter(|jobs| jobs.len() < MAX_JOBS)
                && kinds_of(record).any(|own| own == *kind)
            {
                self.has_changed |= Arc::make_mut(jobs).insert(workload_id(&record.key));
            }
        }
    }

    /// For a node that has been found guilty, but has to stay in.
    pub(super) fn ban(&mut self, key: Key, state: &State, now: Timestamp) {
        self.begin(key, MAX_PAUSE, state, now);
    }

    fn begin(&mut self, key: Key, pause: Span, state: &State, now: Timestamp) {
        let unended = state
            .jobs(..)
            .filter(|record| record.status != JobStatus::Dead);
        let alike = unended.filter(|record| kinds_of(record).any(|kind| kind == key.1));
        let jobs = alike
            .take(MAX_JOBS)
            .map(|record| workload_id(&record.key))
            .collect();
        self.all.insert(
            key,
            BackOff {
                pause,
                until: now + pause,
                jobs: Some(Arc::new(jobs)),
            },
        );
        self.has_changed = true;
    }

    /// For a node whose quarantine says what may run there.
    pub(super) fn forget(&mut self, node: NodeId) {
        let before = self.all.len();
        self.all.retain(|(own, _), _| *own != node);
        self.failed.retain(|(own, _), _| *own != node);
        self.has_changed |= self.all.len() != before;
    }

    pub(super) fn next_end(&self) -> Option<Timestamp> {
        self.all
            .values()
            .filter(|back_off| back_off.jobs.is_some())
            .map(|back_off| back_off.until)
            .min()
    }

    /// Says whether anything has changed.
    pub(super) fn review(
        &mut self,
        state: &State,
        ledger: &Ledger,
        caution: impl Fn(&Sighting) -> Option<Caution>,
    ) -> bool {
        let now = ledger.now;
        for back_off in self
            .all
            .values_mut()
            .filter(|back_off| back_off.until <= now)
        {
            self.has_changed |= back_off.jobs.take().is_some();
        }
        self.all.retain(|_, back_off| now < back_off.until + MEMORY);
        for (key, sighting) in std::mem::take(&mut self.failed) {
            let last = self.all.get(&key);
            let pause = last.map_or(FIRST_PAUSE, |last| {
                (last.pause + last.pause).clamp(FIRST_PAUSE, MAX_PAUSE)
            });
            let is_called_for = last.is_none_or(|last| last.jobs.is_none())
                && match caution(&sighting) {
                    Some(Caution::DoesWellElsewhere) => true,
                    Some(Caution::UntriedElsewhere) => {
                        pause <= MAX_PAUSE_UNTRIED && has_neighbour(key.0, ledger)
                    }
                    None => false,
                };
            if is_called_for {
                self.begin(key, pause, state, now);
            }
        }
        std::mem::take(&mut self.has_changed)
    }

    pub(crate) fn restrictions(
        &self,
        state: &State,
    ) -> impl Iterator<Item = (NodeId, Restriction)> {
        self.all.iter().filter_map(move |((node, _), back_off)| {
            let name = &state.node(*node)?.fingerprint.name;
            let restriction = Restriction {
                admits: Admits::AllBut(back_off.jobs.clone()?),
                reason: format!(
                    "such work keeps failing on node {name}, and is kept off it for a while"
                ),
                remedy:
                    "read the logs of the runs that failed there; or wait, for ten minutes at most"
                        .into(),
            };
            Some((*node, restriction))
        })
    }
}

/// Whether another node of its pool takes work.
fn has_neighbour(node: NodeId, ledger: &Ledger) -> bool {
    ledger.fleet.slot(node).is_some_and(|slot| {
        let pool = &ledger.fleet.node(slot).fingerprint.pool;
        (ledger.fleet.occupied())
            .any(|(other, node)| other != slot && node.takes_work() && node.pools.contains(pool))
    })
}

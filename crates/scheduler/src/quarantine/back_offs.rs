//! Keeping one kind of work away from a node on which it keeps failing, for longer each time, while that node cannot be judged
//! or cannot be taken out. Other work still runs there, so no tenant can do harm with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_engine::ids::WorkloadId;
use muster_engine::ledger::{Admits, Ledger, Restriction};
use muster_engine::suspicion::{Caution, Sighting};
use muster_model::id::NodeId;
use muster_model::job::JobType;
use muster_model::time::{Span, Timestamp};
use muster_state::{JobRecord, JobStatus, State};

use super::sightings::kinds_of;
use crate::translate::workload_id;

const FIRST_PAUSE: Span = Span::seconds(5);
const MAX_PAUSE: Span = Span::minutes(10);
/// Work that has run nowhere else may be able to run nowhere else. Its pauses add up to about this, and then it is left to
/// fail, unless room that it has not been offered will yet come free.
const MAX_PAUSE_UNTRIED: Span = Span::minutes(5);
/// How long the first job after a pause has the node to itself, beyond twice as long as the last failure took.
const PROBE: Span = Span::seconds(3);
/// After this long without a failure, the next pause is the first again.
const MEMORY: Span = Span::hours(1);
/// Of one kind of work. Each is offered room by itself, and not as one of a class.
const MAX_JOBS: usize = 2000;

/// A node, and a kind of work.
type Key = (NodeId, u64);

struct BackOff {
    pause: Span,
    /// The workload whose failure began the pause, until it has been tried on another node.
    untried: Option<u64>,
    /// When the first pause began.
    since: Timestamp,
    until: Timestamp,
    /// Set during the pause: for how long, after it, only one job is let in. A single job that fails gets no attempt back.
    probe: Option<Span>,
    /// The jobs that are kept away. `None` once the pause and the probe are over.
    jobs: Option<Arc<BTreeSet<WorkloadId>>>,
}

impl BackOff {
    fn advance(&mut self, state: &State, now: Timestamp) {
        let (probe, jobs) = (self.probe.take(), self.jobs.take());
        let Some((probe, mut jobs)) = probe.zip(jobs).filter(|(_, jobs)| jobs.len() > 1) else {
            return;
        };
        let waiting = state
            .jobs(..)
            .filter(|record| record.status == JobStatus::Pending);
        let first = waiting
            .map(|record| workload_id(&record.key))
            .find(|id| jobs.contains(id));
        if let Some(first) = first {
            Arc::make_mut(&mut jobs).remove(&first);
            (self.jobs, self.until) = (Some(jobs), now + probe);
        }
    }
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

    /// Once a sweep runs elsewhere, one more try tells a broken node from bad inputs. It has to come while some of the sweep is left.
    pub(super) fn note_start(&mut self, started: &Sighting, now: Timestamp) {
        for ((node, _), back_off) in &mut self.all {
            let is_news =
                |workload: &mut u64| *node != started.node && *workload == started.workload;
            if back_off.untried.take_if(is_news).is_some() && back_off.probe.is_some() {
                back_off.until = back_off.until.min(now);
            }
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
        self.begin(key, MAX_PAUSE, PROBE, state, now);
    }

    fn begin(
        &mut self,
        key: Key,
        pause: Span,
        probe: Span,
        state: &State,
        now: Timestamp,
    ) -> &mut BackOff {
        let unended = state
            .jobs(..)
            .filter(|record| record.status != JobStatus::Dead);
        let alike = unended.filter(|record| kinds_of(record).any(|kind| kind == key.1));
        let jobs = alike
            .take(MAX_JOBS)
            .map(|record| workload_id(&record.key))
            .collect();
        let since = self
            .all
            .get(&key)
            .filter(|last| last.pause > Span::ZERO)
            .map_or(now, |last| last.since);
        self.has_changed = true;
        let back_off = BackOff {
            pause,
            untried: None,
            since,
            probe: Some(probe),
            until: now + pause,
            jobs: Some(Arc::new(jobs)),
        };
        self.all.entry(key).insert_entry(back_off).into_mut()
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
            .filter(|back_off| back_off.until <= now && back_off.jobs.is_some())
        {
            back_off.advance(state, now);
            self.has_changed = true;
        }
        self.all.retain(|_, back_off| now < back_off.until + MEMORY);
        for (key, sighting) in std::mem::take(&mut self.failed) {
            let last = self.all.get(&key);
            let pause = last.map_or(FIRST_PAUSE, |last| {
                (last.pause + last.pause).clamp(FIRST_PAUSE, MAX_PAUSE)
            });
            if last.is_some_and(|last| last.probe.is_some()) {
                continue;
            }
            let caution = caution(&sighting);
            let pause = match caution {
                Some(Caution::DoesWellElsewhere) => Some(pause),
                Some(Caution::UntriedElsewhere) => {
                    let is_worth_it = |other| {
                        pause <= MAX_PAUSE_UNTRIED
                            || last.is_some_and(|last| {
                                has_batch_work_from_before(other, last.since, state)
                            })
                    };
                    neighbours(key.0, ledger)
                        .any(is_worth_it)
                        .then_some(pause.min(MAX_PAUSE_UNTRIED))
                }
                None => None,
            };
            if let Some(pause) = pause {
                let took = (now - sighting.placed).max(Span::ZERO);
                self.begin(
                    key,
                    pause,
                    (took + took + PROBE).min(MAX_PAUSE_UNTRIED),
                    state,
                    now,
                )
                .untried =
                    (caution == Some(Caution::UntriedElsewhere)).then_some(sighting.workload);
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
                    "read the logs of the runs that failed there; or wait: it is tried there again within ten minutes"
                        .into(),
            };
            Some((*node, restriction))
        })
    }
}

/// The other nodes of its pool that take work.
fn neighbours(node: NodeId, ledger: &Ledger) -> impl Iterator<Item = NodeId> {
    ledger.fleet.slot(node).into_iter().flat_map(|slot| {
        let pool = &ledger.fleet.node(slot).fingerprint.pool;
        let others = (ledger.fleet.occupied()).filter(move |(other, node)| {
            *other != slot && node.takes_work() && node.pools.contains(pool)
        });
        others.map(|(_, node)| node.id())
    })
}

fn has_batch_work_from_before(node: NodeId, time: Timestamp, state: &State) -> bool {
    (state.allocations().unretired_on(node)).any(|run| {
        run.is_live() && run.create_time <= time && run.job().job_type() == JobType::Batch
    })
}

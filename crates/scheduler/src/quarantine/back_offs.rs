//! Keeping a job away from a node on which it keeps failing, for longer each time, while that node cannot be judged or cannot
//! be taken out. Other work still runs there, so no tenant can do harm with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_engine::ledger::{Admits, Ledger, Restriction};
use muster_engine::suspicion::{Caution, Sighting};
use muster_model::id::{JobKey, NodeId};
use muster_model::time::{Span, Timestamp};

use crate::translate::workload_id;

const FIRST_PAUSE: Span = Span::seconds(5);
const MAX_PAUSE: Span = Span::minutes(10);
/// A job that has run nowhere else may be able to run nowhere else. Its pauses add up to about this, and then it is left to fail.
const MAX_PAUSE_UNTRIED: Span = Span::minutes(5);
/// After this long without a failure, the next pause is the first again.
const MEMORY: Span = Span::hours(1);

struct BackOff {
    pause: Span,
    until: Timestamp,
    is_in_force: bool,
}

#[derive(Default)]
pub(crate) struct BackOffs {
    /// The last failure of each job on each node since the last review.
    failed: BTreeMap<(NodeId, JobKey), Arc<Sighting>>,
    all: BTreeMap<(NodeId, JobKey), BackOff>,
    has_changed: bool,
}

impl BackOffs {
    pub(super) fn note_failure(&mut self, sighting: &Arc<Sighting>, job: &JobKey) {
        self.failed
            .insert((sighting.node, job.clone()), sighting.clone());
    }

    /// A success beside a broken device ends no pause, but the next one is short again.
    pub(super) fn note_success(&mut self, node: NodeId, job: &JobKey) {
        if !self.all.is_empty()
            && let Some(back_off) = self.all.get_mut(&(node, job.clone()))
        {
            back_off.pause = Span::ZERO;
        }
    }

    /// For a node that has been found guilty, but has to stay in.
    pub(super) fn ban(&mut self, node: NodeId, job: &JobKey, now: Timestamp) {
        let back_off = BackOff {
            pause: MAX_PAUSE,
            until: now + MAX_PAUSE,
            is_in_force: true,
        };
        self.all.insert((node, job.clone()), back_off);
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
            .filter(|back_off| back_off.is_in_force)
            .map(|back_off| back_off.until)
            .min()
    }

    /// Says whether anything has changed.
    pub(super) fn review(
        &mut self,
        ledger: &Ledger,
        caution: impl Fn(&Sighting) -> Option<Caution>,
    ) -> bool {
        let now = ledger.now;
        self.all
            .retain(|_, back_off| back_off.is_in_force || now < back_off.until + MEMORY);
        for back_off in self
            .all
            .values_mut()
            .filter(|back_off| back_off.is_in_force && back_off.until <= now)
        {
            (back_off.is_in_force, self.has_changed) = (false, true);
        }
        for (key, sighting) in std::mem::take(&mut self.failed) {
            let last = self.all.get(&key);
            let pause = last.map_or(FIRST_PAUSE, |last| {
                (last.pause + last.pause).clamp(FIRST_PAUSE, MAX_PAUSE)
            });
            let is_called_for = !last.is_some_and(|last| last.is_in_force)
                && match caution(&sighting) {
                    Some(Caution::DoesWellElsewhere) => true,
                    Some(Caution::UntriedElsewhere) => {
                        pause <= MAX_PAUSE_UNTRIED && has_neighbour(key.0, ledger)
                    }
                    None => false,
                };
            if is_called_for {
                self.all.insert(
                    key,
                    BackOff {
                        pause,
                        until: now + pause,
                        is_in_force: true,
                    },
                );
                self.has_changed = true;
            }
        }
        std::mem::take(&mut self.has_changed)
    }

    pub(crate) fn restrictions(&self) -> impl Iterator<Item = (NodeId, Restriction)> {
        let in_force = self.all.iter().filter(|(_, back_off)| back_off.is_in_force);
        in_force.map(|((node, job), _)| {
            let restriction = Restriction {
                admits: Admits::AllBut(workload_id(job)),
                reason: "it keeps failing on a node that would do, and is kept off that node for a while".into(),
                remedy: "read the logs of its failed runs; or wait, for ten minutes at most".into(),
            };
            (*node, restriction)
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

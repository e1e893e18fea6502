//! Whose turn it is: the jobs that have something to do, and those that wait for room.
//!
//! Freed room is offered to the blocked jobs in order. Each is asked only once those before it have
//! taken their share, so one freed slot wakes one job.

mod descent;
mod line;
mod turn;

use std::collections::BTreeSet;
use std::ops::Bound::{self, Excluded, Unbounded};

use foldhash::{HashMap, HashSet};
use muster_model::id::JobKey;
use muster_model::queue::{Backfill, Ordering};

use self::descent::Descent;
use self::line::Line;
pub(crate) use self::turn::Turn;
use crate::ledger::Ledger;
use crate::queues::{QueueId, Queues};
use crate::reservations::Reservations;
use crate::waiting::{Offer, Waiting};

/// The jobs of one leaf.
#[derive(Default)]
struct Lane {
    ready: BTreeSet<Turn>,
    blocked: Line,
    /// Where the blocked jobs begin that have yet to have the offer.
    unasked: Option<Bound<Turn>>,
}

impl Lane {
    fn next_to_ask(&self) -> Option<&Turn> {
        self.blocked.next_to_ask(self.unasked.as_ref()?.as_ref())
    }

    fn next_priority(&self) -> Option<i32> {
        let first = self
            .ready
            .first()
            .into_iter()
            .chain(self.next_to_ask())
            .min();
        first.map(|turn| turn.priority)
    }
}

#[derive(Default)]
pub(crate) struct Order {
    lanes: HashMap<QueueId, Lane>,
    ready: HashMap<JobKey, Turn>,
    blocked: HashMap<JobKey, Turn>,
    descent: Descent,
    /// The lanes whose next job may have changed.
    changed: BTreeSet<QueueId>,
    /// The revision of the entitlements that the leaves are ranked by.
    revision: u64,
    offer: Offer,
    /// The offer has grown, and goes to the head of each lane again.
    starts_over: bool,
    /// The jobs that have had this offer out of turn, for being short.
    jumped: HashSet<JobKey>,
    /// Counts the times that room was freed.
    generation: u64,
}

impl Order {
    pub(crate) fn make_ready(&mut self, turn: Turn) {
        self.make_unready(&turn.job);
        self.lane(turn.leaf).ready.insert(turn.clone());
        self.ready.insert(turn.job.clone(), turn);
    }

    fn make_unready(&mut self, job: &JobKey) -> Option<Turn> {
        let turn = self.ready.remove(job)?;
        self.lane(turn.leaf).ready.remove(&turn);
        Some(turn)
    }

    pub(crate) fn remove(&mut self, job: &JobKey) {
        self.make_unready(job);
        self.unblock(job);
    }

    pub(crate) fn block(&mut self, turn: Turn, waiting: Waiting) {
        self.unblock(&turn.job);
        self.lane(turn.leaf).blocked.insert(turn.clone(), waiting);
        self.blocked.insert(turn.job.clone(), turn);
    }

    pub(crate) fn unblock(&mut self, job: &JobKey) -> Option<(Turn, Waiting)> {
        let turn = self.blocked.remove(job)?;
        self.lane(turn.leaf).blocked.remove(&turn)
    }

    fn lane(&mut self, leaf: QueueId) -> &mut Lane {
        self.changed.insert(leaf);
        self.lanes.entry(leaf).or_default()
    }

    pub(crate) fn waiting(&self, job: &JobKey) -> Option<(&Turn, &Waiting)> {
        let turn = self.blocked.get(job)?;
        self.lanes.get(&turn.leaf)?.blocked.get(turn)
    }

    /// A leaf's blocked jobs, in order.
    pub(crate) fn line(&self, leaf: QueueId) -> impl Iterator<Item = (&Turn, &Waiting)> {
        self.lanes
            .get(&leaf)
            .into_iter()
            .flat_map(|lane| lane.blocked.iter())
    }

    pub(crate) fn leaves_with_blocked_jobs(&self) -> impl Iterator<Item = QueueId> {
        let lanes = self
            .lanes
            .iter()
            .filter(|(_, lane)| !lane.blocked.is_empty());
        lanes.map(|(leaf, _)| *leaf)
    }

    /// Every job that is ready or blocked.
    pub(crate) fn jobs(&self) -> Vec<JobKey> {
        self.blocked
            .keys()
            .chain(self.ready.keys())
            .cloned()
            .collect()
    }

    /// Widens the offer, which then goes to every blocked job again.
    pub(crate) fn widen(&mut self, widen: impl FnOnce(&mut Offer)) {
        self.generation += 1;
        if !self.blocked.is_empty() {
            widen(&mut self.offer);
            self.starts_over = true;
        }
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// How many others could lose by it if a leaf's job took all that it asks for in one turn.
    pub(crate) fn rivals(&self, leaf: QueueId, queues: &Queues) -> usize {
        let is_fair = queues[leaf].properties.ordering == Some(Ordering::Fair);
        let lane = self.lanes.get(&leaf).filter(|_| is_fair);
        let unasked = |lane: &Lane| lane.unasked.as_ref().map_or(0, |_| lane.blocked.len());
        let others = self.descent.active_leaves() - usize::from(self.descent.is_active(leaf));
        others + lane.map_or(0, |lane| lane.ready.len() + unasked(lane))
    }

    fn catch_up(&mut self, queues: &mut Queues, reservations: &mut Reservations) {
        if let Some(vacated) = reservations.take_vacated() {
            self.widen(|offer| {
                offer.everywhere |= vacated.everywhere;
                offer.slots.extend(vacated.slots);
            });
        }
        let (leaves, jobs) = queues.take_touched();
        for job in &jobs {
            if let Some(turn) = self.make_unready(job) {
                self.make_ready(turn.with_present_usage(queues));
            }
            if let Some((turn, waiting)) = self.unblock(job) {
                self.block(turn.with_present_usage(queues), waiting);
            }
        }
        if std::mem::take(&mut self.starts_over) {
            reservations.start_over();
            self.jumped.clear();
            for (leaf, lane) in self.lanes.iter_mut().filter(|it| !it.1.blocked.is_empty()) {
                lane.unasked = Some(Unbounded);
                self.changed.insert(*leaf);
            }
        }
        for leaf in leaves.into_iter().filter(|it| !self.changed.contains(it)) {
            self.descent.rerank(leaf, queues);
        }
        while let Some(leaf) = self.changed.pop_first() {
            let priority = self.lanes.get(&leaf).and_then(Lane::next_priority);
            self.descent.relist(leaf, priority, queues);
            match self.lanes.get_mut(&leaf).filter(|_| priority.is_none()) {
                Some(lane) if lane.blocked.is_empty() => drop(self.lanes.remove(&leaf)),
                Some(lane) => lane.unasked = None,
                None => (),
            }
        }
        if self.descent.active_leaves() > 1 {
            queues.refresh_now_and_then();
            if std::mem::replace(&mut self.revision, queues.revision) != queues.revision {
                self.descent.rerank_all(queues);
            }
        }
    }

    /// The job whose turn it is. If that is a blocked one that `is_busy`, the line waits for it:
    /// otherwise the room that is its due would go to those behind it.
    pub(crate) fn next(
        &mut self,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
        is_busy: impl Fn(&JobKey) -> bool,
    ) -> Option<Turn> {
        loop {
            self.catch_up(&mut ledger.queues, reservations);
            let Some(leaf) = self.descent.first_leaf(&ledger.queues) else {
                self.offer = Offer::default();
                return None;
            };
            if self.offer.claims {
                ledger.queues.refresh_now_and_then();
            }
            self.changed.insert(leaf);
            let lane = self.lanes.get_mut(&leaf)?;
            let (first_ready, priority) = (lane.ready.first().cloned(), lane.next_priority());
            let is_next = |turn: &Turn| {
                Some(turn.priority) == priority && first_ready.as_ref().is_none_or(|it| turn < it)
            };
            let Some(turn) = lane.next_to_ask().filter(|it| is_next(it)).cloned() else {
                return self.make_unready(&first_ready?.job);
            };
            let mut asked = Some(turn);
            while let Some(turn) =
                asked.take_if(|it| !lane.blocked.ask(it, &self.offer, ledger, reservations))
            {
                lane.unasked = Some(Excluded(turn));
                asked = lane.next_to_ask().filter(|it| is_next(it)).cloned();
            }
            let Some(turn) = asked else { continue };

            let mut chosen = turn.clone();
            let unit = |line: &Line, it: &Turn| Some(line.get(it)?.1.wants[0].unit.clone());
            let duration = |line: &Line, it: &Turn| unit(line, it)?.duration();
            if ledger.queues.settings().backfill == Backfill::Shortest
                && unit(&lane.blocked, &turn)
                    .is_some_and(|it| reservations.is_backfill(&it, &ledger.queues))
            {
                let (line, mut last) = (&mut lane.blocked, turn.clone());
                while let Some(other) = line.next_to_ask(Excluded(&last)).filter(|it| is_next(it)) {
                    last = other.clone();
                    let shortest = duration(line, &chosen);
                    let is_shorter =
                        duration(line, &last).is_some_and(|own| shortest.is_none_or(|it| own < it));
                    if is_shorter
                        && !self.jumped.contains(&last.job)
                        && line.ask(&last, &self.offer, ledger, reservations)
                    {
                        chosen = last.clone();
                    }
                }
            }
            let (is_in_turn, is_busy) = (chosen == turn, is_busy(&chosen.job));
            if is_in_turn && !is_busy {
                lane.unasked = Some(Excluded(turn));
            }
            if is_busy {
                return None;
            }
            self.jumped
                .extend((!is_in_turn).then(|| chosen.job.clone()));
            self.make_unready(&chosen.job);
            return Some(chosen);
        }
    }
}

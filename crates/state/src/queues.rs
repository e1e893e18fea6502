//! Which queue a job is in, its place there, and what is stored about queues besides their file.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::guest::Checkpoint;
use muster_model::job::Job;
use muster_model::queue::{Membership, Queue, QueueConfig, QueuePath, Submitter};
use muster_model::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{JobRecord, JobStatus, State};

/// Each queue's decayed usage at one time, by partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub time: Timestamp,
    pub queues: BTreeMap<String, BTreeMap<QueuePath, f64>>,
}

/// A job's place among those of its priority. Lower goes first.
///
/// It ends in `u64::MAX`, so that there is always a free place just before any other: the same
/// numbers with one more before that end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(Arc<[u64]>);

impl Position {
    /// How long a chain of jobs, each moved before the last, may grow.
    pub(crate) const MAX_DEPTH: usize = 1000;

    pub fn of_submission(index: u64) -> Self {
        Self([index, u64::MAX].into())
    }

    /// For work that is in no log: after what was submitted up to `index`, and then by `rank`.
    pub fn of_guest(index: u64, rank: &[u64]) -> Self {
        Self([&[index + 1, 0], rank, &[u64::MAX]].concat().into())
    }

    pub fn numbers(&self) -> Arc<[u64]> {
        self.0.clone()
    }

    /// Ahead of every submission, and of whatever was put first earlier.
    pub(crate) fn first(index: u64) -> Self {
        Self([0, u64::MAX - index, u64::MAX].into())
    }

    pub(crate) fn just_before(&self, index: u64) -> Option<Self> {
        let (end, stem) = self.0.split_last()?;
        let numbers = stem.iter().copied().chain([index, *end]);
        (stem.len() < Self::MAX_DEPTH).then(|| Self(numbers.collect()))
    }
}

impl State {
    pub fn queues(&self) -> &Arc<QueueConfig> {
        &self.queues
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// `None` unless the pool is one of guests.
    pub fn checkpoint(&self, pool: &str) -> Option<&Arc<Checkpoint>> {
        self.guests.get(pool)
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = (&str, &Arc<Checkpoint>)> {
        self.guests.iter().map(|(pool, it)| (pool.as_str(), it))
    }

    /// The queue and the owner of a job that is being submitted. One that is under way keeps its
    /// own, unless it now names another queue.
    pub fn enrol(&self, job: &Job, submitter: &Submitter) -> Result<Arc<Membership>, String> {
        let partition = self.queues.partition_of(job.pool());
        let old = self.job(&job.key());
        let old = old.filter(|old| old.status != JobStatus::Dead);
        if let Some(old) = old
            && old.job().requested_queue() == job.requested_queue()
            && self.queues.partition_of(old.job().pool()) == partition
        {
            return Ok(old.membership.clone());
        }
        let placed = self.queues.partitions[partition].place(job, submitter);
        let placed = placed.map_err(|why| format!("job {:?} has no queue: {why}", job.id()))?;
        match old.filter(|old| old.live > 0 && old.membership.queue != placed.queue) {
            Some(old) => Err(format!(
                "job {:?} is running in queue \"{}\"; stop it before moving it to \"{}\"",
                job.id(),
                old.membership.queue,
                placed.queue
            )),
            None => Ok(Arc::new(placed)),
        }
    }

    /// `config`, with the present queues that it drops but that still have work, as draining.
    pub fn with_draining_queues(&self, mut config: QueueConfig) -> QueueConfig {
        let jobs = (self.unfinished_jobs()).map(|it| (it.job().pool(), &it.membership.queue));
        let guests = self.checkpoints().flat_map(|(pool, checkpoint)| {
            (checkpoint.holdings.iter()).map(move |it| (pool, &it.membership.queue))
        });
        for (pool, leaf) in jobs.chain(guests) {
            let old = &self.queues.partitions[self.queues.partition_of(pool)];
            let position = config.partition_of(pool);
            let new = &mut config.partitions[position];
            // Below what is now a leaf there is no place to drain in.
            let has_place = new.lineage(leaf).next().is_some_and(|it| it.is_parent);
            if !has_place || old.name != new.name {
                continue;
            }
            for (path, queue) in leaf.lineage().filter_map(|it| old.queues.get_key_value(it)) {
                new.queues.entry(path.clone()).or_insert_with(|| Queue {
                    draining: true,
                    // Its parent may have promised that to others by now.
                    guaranteed: BTreeMap::new(),
                    ..queue.clone()
                });
            }
        }
        config
    }

    /// The configuration without the draining queues that have no work left, if there are any.
    pub fn without_drained_queues(&self) -> Option<QueueConfig> {
        let mut queues = (self.queues.partitions.iter()).flat_map(|it| it.queues.values());
        queues.any(|queue| queue.draining).then_some(())?;
        let mut config = QueueConfig::clone(&self.queues);
        for partition in &mut config.partitions {
            partition.queues.retain(|_, queue| !queue.draining);
        }
        Some(self.with_draining_queues(config)).filter(|config| *config != *self.queues)
    }

    pub fn unfinished_jobs(&self) -> impl Iterator<Item = &Arc<JobRecord>> {
        self.jobs(..)
            .filter(|record| record.status != JobStatus::Dead)
    }
}

//! Changing the queues, and the order of the work that waits in them.

use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::dispatch::Phase;
use muster_model::evaluation::Trigger;
use muster_model::external::Checkpoint;
use muster_model::id::{JobKey, NodeId};
use muster_model::pool::Pool;
use muster_model::queue::QueueConfig;

use super::Transaction;
use crate::{Change, JobRecord, JobStatus, Position, Refusal};

impl Transaction<'_> {
    pub(super) fn set_queues(&mut self, config: QueueConfig) -> Result<(), Refusal> {
        if config.partitions.is_empty() {
            return Err(Refusal::Invalid("there is no partition".into()));
        }
        self.put_queues(self.state.with_draining_queues(config));
        Ok(())
    }

    pub(super) fn drop_drained_queues(&mut self) {
        if let Some(config) = self.state.without_drained_queues() {
            self.put_queues(config);
        }
    }

    fn put_queues(&mut self, mut config: QueueConfig) {
        config.modify_index = self.index;
        self.state.queues = Arc::new(config);
        self.changes.push(Change::Queues);
    }

    pub(super) fn record_slack(&mut self, amounts: &[(NodeId, i64)]) {
        for &(node, mhz) in amounts {
            if self.state.node(node).is_some() {
                match mhz {
                    ..=0 => self.state.slack.remove(&node),
                    _ => self.state.slack.insert(node, mhz),
                };
                self.changes.push(Change::Slack(node));
            }
        }
    }

    pub(super) fn record_checkpoint(
        &mut self,
        name: String,
        checkpoint: Option<Arc<Checkpoint>>,
    ) -> Result<(), Refusal> {
        let Some(checkpoint) = checkpoint else {
            self.state.checkpoints.remove(&name);
            return Ok(());
        };
        if !self.state.checkpoints.contains_key(&name) {
            let pool = self.state.pool(&name).map(|it| Pool::clone(it));
            self.put_pool(pool.unwrap_or_else(|| Pool {
                name: name.clone(),
                description: "Its nodes and its work belong to another system.".into(),
                ..Pool::default()
            }))?;
        }
        self.state.checkpoints.insert(name, checkpoint);
        Ok(())
    }

    /// The job also takes the priority of the place that it moves to.
    pub(super) fn move_job(
        &mut self,
        key: &JobKey,
        before: Option<&JobKey>,
    ) -> Result<(), Refusal> {
        let record = self.waiting_job(key)?;
        let (priority, position) = match before {
            None => {
                let peers = self.state.unfinished_jobs();
                let peers = peers.filter(|it| self.shares_line(it, &record) && self.waits(it));
                let highest = peers.map(|it| it.priority()).max();
                (
                    highest.unwrap_or(record.priority()),
                    Position::first(self.index),
                )
            }
            Some(other) => {
                let other = self.waiting_job(other)?;
                let problem = if other.key == *key {
                    "a job cannot move before itself".to_owned()
                } else if !self.shares_line(&other, &record) {
                    format!(
                        "job {:?} waits in \"{}\", and job {:?} in \"{}\"; jobs move only within a queue",
                        key.id(),
                        record.membership.queue,
                        other.key.id(),
                        other.membership.queue
                    )
                } else if let Some(position) = other.position().just_before(self.index) {
                    self.reorder(&record, other.priority(), Some(position));
                    return Ok(());
                } else {
                    format!(
                        "at most {} jobs can each be moved before the last; use -first",
                        Position::MAX_DEPTH
                    )
                };
                return Err(Refusal::Invalid(problem));
            }
        };
        self.reorder(&record, priority, Some(position));
        Ok(())
    }

    pub(super) fn set_priority(&mut self, key: &JobKey, priority: i32) -> Result<(), Refusal> {
        let record = self.waiting_job(key)?;
        self.reorder(&record, priority, record.moved_to.clone());
        Ok(())
    }

    fn reorder(&mut self, record: &JobRecord, priority: i32, position: Option<Position>) {
        let index = self.index;
        if let Some(record) = self.job_mut(&record.key) {
            record.set_priority = Some(priority).filter(|it| *it != record.job().priority());
            record.moved_to = position;
            (record.modify_index, record.fence) = (index, index);
        }
        self.outcome.job_modify_index = record.job().job_modify_index();
        self.evaluate(&record.key, record.job(), Trigger::QueuedAllocs, |eval| {
            eval.priority = priority;
        });
    }

    fn waits(&self, record: &JobRecord) -> bool {
        let mut open = self.state.evaluations.open_of_job(&record.key);
        let mut allocations = self.state.allocations.of_job(&record.key);
        let waits_in_batch_system = |it: &Arc<Allocation>| {
            let dispatch = self.state.dispatches.of(it.id());
            it.is_live()
                && self.state.partition(it.node()).is_some()
                && dispatch.is_none_or(|it| it.phase <= Phase::Queued)
        };
        record.status != JobStatus::Dead
            && (open.next().is_some()
                || (!self.state.partitions.is_empty() && allocations.any(waits_in_batch_system)))
    }

    fn waiting_job(&self, key: &JobKey) -> Result<Arc<JobRecord>, Refusal> {
        let missing = |_| Refusal::NotFound(format!("job {:?}", key.id()));
        let record = self.job(key).map_err(missing)?;
        if self.waits(&record) {
            return Ok(record);
        }
        Err(Refusal::Invalid(format!(
            "job {:?} has no work that waits",
            key.id()
        )))
    }

    fn shares_line(&self, one: &JobRecord, other: &JobRecord) -> bool {
        let partition = |record: &JobRecord| self.state.queues.partition_of(record.job().pool());
        one.membership.queue == other.membership.queue && partition(one) == partition(other)
    }
}

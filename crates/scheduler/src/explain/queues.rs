//! The queues, with what only the state and the pools of pods know about their work.

use std::sync::Arc;

use muster_engine::explain::{longest_waits, queue_reports};
use muster_model::allocation::StopReason;
use muster_model::queue::report::{PendingGang, QueueReport, QueueStatus};
use muster_model::queue::{QueueConfig, QueuePath};

use super::apps::victim_report;
use super::{Explainer, LongestWait, run_report};
use crate::translate::decayed_usage;

/// The most that a queue's status lists of pending gangs, of running jobs and of victims.
const MAX_LISTED: usize = 1000;

impl Explainer<'_> {
    /// Every queue, each followed by those below it.
    pub fn queue_reports(&self) -> Vec<QueueReport> {
        queue_reports(&self.engine.ledger.queues, &self.engine.order)
    }

    /// The same for the present work under another configuration.
    pub fn queue_reports_under(&self, config: QueueConfig) -> Vec<QueueReport> {
        let config = Arc::new(self.state.with_draining_queues(config));
        (self.present_view()).queue_reports_under(config, decayed_usage(self.state))
    }

    /// Of the leaves that have blocked work.
    pub fn longest_waits(&self) -> Vec<LongestWait> {
        longest_waits(&self.engine.ledger.queues, &self.engine.order)
    }

    /// Without a partition's name, of the first partition that has such a queue.
    pub fn queue_status(&self, partition: Option<&str>, path: &QueuePath) -> Option<QueueStatus> {
        let details = (self.present_view()).queue_details(partition, path, MAX_LISTED)?;
        let victims = details.stopping.iter().filter_map(|&(store, id)| {
            if let Some(pool) = self.pods.of_store(store) {
                return victim_report(pool, id);
            }
            let allocation = self.state.allocations().get(id)?;
            let is_victim = (allocation.progress().stop).is_some_and(StopReason::is_eviction);
            is_victim.then(|| run_report(allocation))
        });
        let dependents = self.dependents_in(details.partition, path);
        Some(QueueStatus {
            queue: details.report,
            pending: (details.pending.into_iter().chain(dependents))
                .take(MAX_LISTED)
                .collect(),
            running: details.running,
            victims: victims.take(MAX_LISTED).collect(),
        })
    }

    /// They have no place in the order until their dependencies have succeeded.
    fn dependents_in(
        &self,
        partition: usize,
        path: &QueuePath,
    ) -> impl Iterator<Item = PendingGang> {
        let config = &self.engine.ledger.queues.config;
        let records = self.state.unfinished_jobs().filter(move |record| {
            !record.awaits.is_empty()
                && record.membership.queue.is_within(path.as_str())
                && config.partition_of(record.job().pool()) == partition
        });
        records.map(|record| PendingGang {
            namespace: record.key.namespace().to_owned(),
            job: record.key.id().to_owned(),
            queue: record.membership.queue.clone(),
            priority: record.priority(),
            copies: record.job().groups.iter().map(|group| group.count()).sum(),
            since: record.submit_time(),
            reason: format!("after {}", Vec::from_iter(record.awaits.clone()).join(", ")),
            ..PendingGang::default()
        })
    }
}

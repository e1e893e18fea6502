//! What queues keep track of over time: decayed usage, and lasting excess.

use std::collections::BTreeMap;

use muster_model::queue::{QueuePath, Reclaim};
use muster_model::time::{Span, Timestamp};

use super::{Queue, Queues, queues_in};

/// Each queue's decayed usage at one time, by partition. The caller stores it, so that it outlives the engine.
#[derive(Clone, Default)]
pub struct DecayedUsage {
    pub time: Timestamp,
    pub queues: BTreeMap<String, BTreeMap<QueuePath, f64>>,
}

impl Queues {
    pub(crate) fn decays_usage(&self) -> bool {
        queues_in(&self.config).any(|queue| queue.properties.half_life.is_some())
    }

    pub(crate) fn checks_excess(&self) -> bool {
        queues_in(&self.config).any(|queue| queue.properties.reclaim == Some(Reclaim::Entitlement))
    }

    pub(super) fn stored_usage_of(&self, queue: &Queue) -> f64 {
        let partition = &self.config.partitions[queue.partition].name;
        let stored = self.stored_usage.queues.get(partition);
        (stored.and_then(|queues| queues.get(&queue.path)).copied()).unwrap_or(0.0)
    }

    /// Decays each queue's usage up to `now`, and adds what it has for that time. Returns what is to
    /// be stored, unless there was nothing and still is.
    pub(crate) fn advance_usage(&mut self, now: Timestamp) -> Option<DecayedUsage> {
        let seconds = |span: Span| span.to_duration().as_secs_f64();
        let is_first = self.stored_usage.time == Timestamp::default();
        let elapsed = if is_first {
            0.0
        } else {
            seconds(now - self.stored_usage.time)
        };
        // What happened while no leader was counting is unknown.
        let counted = elapsed.min(2.0 * seconds(self.settings().usage_interval));
        let mut usage = DecayedUsage {
            time: now,
            ..DecayedUsage::default()
        };
        for queue in &mut self.queues {
            let Some(half_life) = queue.properties.half_life else {
                continue;
            };
            let fraction = queue
                .used
                .amounts
                .dominant_share(&self.capacity[queue.partition]);
            queue.decayed_usage *= (-elapsed / seconds(half_life)).exp2();
            queue.decayed_usage += fraction.min(1.0) * counted;
            if queue.decayed_usage > 1e-3 {
                let partition = self.config.partitions[queue.partition].name.clone();
                let of_partition = usage.queues.entry(partition).or_default();
                of_partition.insert(queue.path.clone(), queue.decayed_usage);
            }
        }
        self.revision += 1;
        let before = std::mem::replace(&mut self.stored_usage, usage.clone());
        Some(usage).filter(|usage| !(usage.queues.is_empty() && before.queues.is_empty()))
    }

    /// One of the checks after several of which any queue may reclaim from a leaf.
    pub(crate) fn check_excess(&mut self) {
        self.refresh();
        let enough = self.settings().excess_checks;
        self.has_exposed_leaf = false;
        for leaf in self
            .queues
            .iter_mut()
            .filter(|queue| !queue.config.is_parent)
        {
            let once_more = |(id, _)| (id, leaf.excess_checks[id].saturating_add(1));
            leaf.excess_checks = leaf.excess().positive().map(once_more).collect();
            let mut counts = leaf.excess_checks.entries();
            self.has_exposed_leaf |= enough == 0 || counts.any(|(_, checks)| checks >= enough);
        }
    }
}

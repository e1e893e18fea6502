//! What queues keep track of over time: decayed usage, and lasting excess.

use muster_model::queue::{Properties, Reclaim};
use muster_model::time::{Span, Timestamp};
use muster_state::Usage;

use super::{Each, Queue, Queues};

impl Queues {
    /// Whether any queue or template has a property.
    fn any_has(&self, property: impl Fn(&Properties) -> bool) -> bool {
        let written = self
            .config
            .partitions
            .iter()
            .flat_map(|it| it.queues.values());
        let mut all = written.flat_map(|it| [Some(it), it.child_template.as_deref()]);
        all.any(|queue| queue.is_some_and(|it| property(&it.properties)))
    }

    pub(crate) fn decays_usage(&self) -> bool {
        self.any_has(|it| it.half_life.is_some())
    }

    pub(crate) fn checks_excess(&self) -> bool {
        self.any_has(|it| it.reclaim == Some(Reclaim::Entitlement))
    }

    /// Takes what is stored for the queues that exist. Others get theirs when they are created.
    pub(crate) fn restore_usage(&mut self, stored: &Usage) {
        self.stored_usage = stored.clone();
        for id in 0..self.queues.len() {
            self.queues[id].usage = self.stored_usage_of(&self[id]);
        }
    }

    pub(super) fn stored_usage_of(&self, queue: &Queue) -> f64 {
        let partition = &self.config.partitions[queue.partition].name;
        let stored = self.stored_usage.queues.get(partition);
        stored
            .and_then(|it| it.get(&queue.path))
            .map_or(0.0, |it| *it)
    }

    /// Decays each queue's usage up to `now`, and adds what it has for that time. Returns what is to
    /// be stored, unless there was nothing and still is.
    pub(crate) fn advance_usage(&mut self, now: Timestamp) -> Option<Usage> {
        let seconds = |span: Span| span.to_duration().as_secs_f64();
        let is_first = self.stored_usage.time == Timestamp::default();
        let elapsed = if is_first {
            0.0
        } else {
            seconds(now - self.stored_usage.time)
        };
        // What happened while no leader was counting is unknown.
        let counted = elapsed.min(2.0 * seconds(self.settings().usage_interval));
        let mut usage = Usage {
            time: now,
            ..Usage::default()
        };
        for queue in &mut self.queues {
            let Some(half_life) = queue.properties.half_life else {
                continue;
            };
            let fraction = queue.all.amounts.dominant(&self.capacity[queue.partition]);
            queue.usage *= (-elapsed / seconds(half_life)).exp2();
            queue.usage += fraction.min(1.0) * counted;
            if queue.usage > 1e-3 {
                let partition = self.config.partitions[queue.partition].name.clone();
                let of_partition = usage.queues.entry(partition).or_default();
                of_partition.insert(queue.path.clone(), queue.usage);
            }
        }
        self.revision += 1;
        let before = std::mem::replace(&mut self.stored_usage, usage.clone());
        Some(usage).filter(|usage| !(usage.queues.is_empty() && before.queues.is_empty()))
    }

    /// One of the checks after several of which any claimant may take from a leaf.
    pub(crate) fn check_excess(&mut self) {
        self.refresh();
        let enough = self.settings().excess_checks;
        self.exposed = false;
        for leaf in self.queues.iter_mut().filter(|it| !it.config.is_parent) {
            let excess = leaf.kept() - leaf.entitlement;
            leaf.excess_checks = Each::from_fn(|measure| match excess[measure] {
                ..=0 => 0,
                _ => leaf.excess_checks[measure].saturating_add(1),
            });
            self.exposed |= leaf
                .excess_checks
                .iter()
                .any(|(_, checks)| checks >= enough);
        }
    }
}

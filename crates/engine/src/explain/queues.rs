//! The queues as they are, and as another configuration would make them.

use std::sync::Arc;

use foldhash::HashSet;
use muster_model::id::AllocId;
use muster_model::metrics::Metrics;
use muster_model::queue::report::{Holding, PendingGang, QueueReport};
use muster_model::queue::{QueueConfig, QueuePath};
use muster_model::time::Timestamp;

use super::View;
use crate::blocked::{Blocked, Obstacle, Unmet};
use crate::count_of;
use crate::ids::{QueueId, StoreId};
use crate::order::{Order, Turn};
use crate::queues::{DecayedUsage, Queues};

/// One queue, with the work in and below it.
pub struct QueueDetails {
    pub report: QueueReport,
    /// Its partition's position in the configuration.
    pub partition: usize,
    pub pending: Vec<PendingGang>,
    pub running: Vec<Holding>,
    pub stopping: Vec<(StoreId, AllocId)>,
}

pub struct LongestWait {
    pub partition: String,
    pub queue: QueuePath,
    pub since: Timestamp,
}

/// Every queue, each followed by those below it. It copies the queues, but needs no [`View`].
pub fn queue_reports(queues: &Queues, order: &Order) -> Vec<QueueReport> {
    let mut queues = queues.clone();
    queues.refresh();
    reports(&queues, &waiting_counts(&queues, order))
}

/// Of the leaves that have blocked work.
pub fn longest_waits(queues: &Queues, order: &Order) -> Vec<LongestWait> {
    let of_leaf = |leaf: QueueId| {
        let times = order.blocked_in(leaf).map(|(_, blocked)| blocked.since);
        Some(LongestWait {
            since: times.min()?,
            partition: partition_name(queues, leaf).to_owned(),
            queue: queues[leaf].path.clone(),
        })
    };
    let leaves = order.leaves_with_blocked_work();
    leaves.filter_map(of_leaf).collect()
}

impl View<'_> {
    /// [`queue_reports`] for the present work under another configuration.
    pub fn queue_reports_under(
        &self,
        config: Arc<QueueConfig>,
        usage: DecayedUsage,
    ) -> Vec<QueueReport> {
        let mut queues = self.ledger.queues_under(config, usage);
        let leaves = self.order.leaves_with_blocked_work();
        for (turn, blocked) in leaves.flat_map(|leaf| self.order.blocked_in(leaf)) {
            let workload = blocked.first().unit.workload();
            let possible = blocked.unmet.iter().filter(|unmet| !unmet.is_hopeless());
            if let Some(membership) = &workload.membership {
                let leaf = queues.leaf_of(&workload.pool, membership);
                queues.set_pending(&turn.id, Some((leaf, possible.map(Unmet::size).sum())));
            }
        }
        queues.refresh();
        reports(&queues, &vec![0; queues.len()])
    }

    /// Without a partition's name, of the first partition that has such a queue. It lists at most `limit`
    /// pending and running workloads.
    pub fn queue_details(
        &self,
        partition: Option<&str>,
        path: &QueuePath,
        limit: usize,
    ) -> Option<QueueDetails> {
        let queues = &self.ledger.queues;
        let counts = waiting_counts(queues, self.order);
        let mut all = descend(queues, queues.roots(), &counts).into_iter();
        let id = all.find(|id| {
            queues[*id].path == *path
                && partition.is_none_or(|name| name == partition_name(queues, *id))
        })?;
        let runs = self.ledger.all_runs().map(|(_, run)| run);
        let runs = runs.filter(|run| queues.is_within(run.account.leaf, id));
        let kept = runs.clone().filter(|run| !run.is_stopping());
        let leaves = descend(queues, &[id], &counts).into_iter();
        let blocked = leaves.flat_map(|leaf| self.order.blocked_in(leaf));
        Some(QueueDetails {
            report: report(queues, id, &counts),
            partition: queues[id].partition,
            pending: (blocked.take(limit))
                .map(|(turn, blocked)| self.pending(turn, blocked))
                .collect(),
            running: self.holdings(kept, |size| size.dominant_share(queues.capacity(id)), limit),
            stopping: (runs.filter(|run| run.is_stopping()))
                .map(|run| (run.workload().id.store, run.id))
                .collect(),
        })
    }

    fn pending(&self, turn: &Turn, blocked: &Blocked) -> PendingGang {
        let (queues, first) = (&self.ledger.queues, blocked.first());
        let (all, reservation) = (blocked.unmet.iter(), self.reservations.of(&turn.id));
        let mut pending = PendingGang {
            namespace: turn.id.name.namespace().to_owned(),
            job: turn.id.name.id().to_owned(),
            app_pool: self.vocabulary.listed_under(first.unit.workload()),
            queue: queues[turn.leaf].path.clone(),
            priority: turn.priority,
            copies: (all.clone().map(|unmet| unmet.units * unmet.unit.copies())).sum(),
            asks: queues.resources.usage(&all.map(Unmet::size).sum()),
            since: blocked.since,
            reason: match &first.obstacle {
                _ if first.is_hopeless() => muster_model::metrics::Metrics::NEVER_FITS.to_owned(),
                Obstacle::Room => "no room".to_owned(),
                Obstacle::Limit(earlier) => (first
                    .violation(&self.ledger, &self.reservations)
                    .as_ref()
                    .unwrap_or(earlier))
                .describe(queues),
                Obstacle::Reserved(holder) => {
                    let name = holder.name_for(&turn.id).unwrap_or(Metrics::UNNAMED_HOLDER);
                    format!("room is reserved for {name}")
                }
            },
            reserved: self.reservations.holder(&turn.id).is_some(),
            expected_start: reservation.and_then(|reservation| reservation.start),
        };
        if let Some(merit) = turn.merit.as_ref().filter(|_| !first.is_hopeless()) {
            pending.reason += &format!("; {}", merit.describe(queues));
        }
        pending
    }
}

fn partition_name(queues: &Queues, id: QueueId) -> &str {
    &queues.config.partitions[queues[id].partition].name
}

/// How many applications are blocked in each queue.
fn waiting_counts(queues: &Queues, order: &Order) -> Vec<u32> {
    let mut counts = vec![0; queues.len()];
    for leaf in order.leaves_with_blocked_work() {
        let units = (order.blocked_in(leaf)).map(|(_, blocked)| &blocked.first().unit);
        let applications: HashSet<_> = units.map(|unit| unit.workload().application()).collect();
        let count = count_of(applications.len());
        queues.lineage(leaf).for_each(|id| counts[id] += count);
    }
    counts
}

/// Some queues, each followed by those below it, without created ones that have no work.
fn descend(queues: &Queues, from: &[QueueId], waiting: &[u32]) -> Vec<QueueId> {
    let (mut found, mut stack) = (Vec::new(), Vec::from_iter(from.iter().rev().copied()));
    while let Some(id) = stack.pop() {
        if !(queues[id].created && queues[id].is_idle()) || waiting[id.index()] > 0 {
            found.push(id);
            stack.extend(queues[id].children.iter().rev());
        }
    }
    found
}

fn reports(queues: &Queues, waiting: &[u32]) -> Vec<QueueReport> {
    let ids = descend(queues, queues.roots(), waiting).into_iter();
    ids.map(|id| report(queues, id, waiting)).collect()
}

fn report(queues: &Queues, id: QueueId, waiting: &[u32]) -> QueueReport {
    let (queue, resources) = (&queues[id], &queues.resources);
    QueueReport {
        partition: partition_name(queues, id).to_owned(),
        name: queue.path.clone(),
        leaf: !queue.config.is_parent,
        draining: queue.config.draining,
        created: queue.created,
        guaranteed: resources.quota(queue.guaranteed.limits()),
        max: resources.quota(queue.max.limits()),
        used: resources.usage(&queue.used.amounts),
        entitlement: resources.usage(&queue.entitlement),
        demand: resources.usage(&queue.demand()),
        running_jobs: queue.used.applications,
        waiting_jobs: waiting[id.index()],
        decayed_usage: queue.properties.half_life.map(|_| queue.decayed_usage),
    }
}

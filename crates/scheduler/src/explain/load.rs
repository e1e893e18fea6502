//! Figures for monitoring: how full each pool is, and how long each queue has kept work waiting.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::node::Node;
use muster_model::queue::{QueuePath, Quota};
use muster_model::time::Timestamp;

use crate::Planner;
use crate::guests::is_nowhere;
use crate::queues::Amounts;

/// Amounts are in the queues' units.
pub struct PoolLoad {
    pub pool: String,
    pub nodes: usize,
    pub nodes_taking_work: usize,
    pub capacity: Quota,
    pub used: Quota,
}

/// One of the nodes that guests run on, which the state does not have. Memory is in bytes, and CPU and
/// GPUs are in thousandths.
pub struct GuestNodeLoad {
    pub node: Arc<Node>,
    /// Other schedulers' runs count too.
    pub runs: usize,
    pub used: Quota,
}

pub struct LongestWait {
    pub partition: String,
    pub queue: QueuePath,
    pub since: Timestamp,
}

impl Planner {
    /// Of the pools that have a node.
    pub fn pool_loads(&self) -> Vec<PoolLoad> {
        let ledger = &self.ledger;
        let mut pools = BTreeMap::<&str, (usize, usize, Amounts, Amounts)>::new();
        for (slot, node) in ledger.fleet.occupied().filter(|(_, it)| !is_nowhere(it)) {
            let (nodes, open, capacity, used) = pools.entry(&node.fingerprint.pool).or_default();
            *nodes += 1;
            *open += usize::from(node.takes_work());
            *capacity += ledger.capacity(slot, &ledger.queues);
            (ledger.runs(slot).iter()).for_each(|run| *used += run.account.size);
        }
        let load =
            |(pool, (nodes, open, capacity, used)): (&str, (_, _, Amounts, Amounts))| PoolLoad {
                pool: pool.to_owned(),
                nodes,
                nodes_taking_work: open,
                capacity: ledger.queues.names.usage(capacity),
                used: ledger.queues.names.usage(used),
            };
        pools.into_iter().map(load).collect()
    }

    /// Without those that only stand for a pool, which have no name.
    pub fn guest_node_loads(&self) -> Vec<GuestNodeLoad> {
        let nodes = self.ledger.fleet.occupied();
        let real = nodes
            .filter(|(_, it)| it.fingerprint.traits.is_some() && !it.fingerprint.name.is_empty());
        let loads = real.map(|(slot, node)| {
            let (runs, mut used) = (self.ledger.runs(slot), Quota::new());
            for (resource, amount) in runs.iter().flat_map(|run| run.template.demand.iter()) {
                let sum = used.entry(resource.clone()).or_default();
                *sum = sum.saturating_add(amount);
            }
            GuestNodeLoad {
                node: node.clone(),
                runs: runs.len(),
                used,
            }
        });
        loads.collect()
    }

    /// Of the leaves that have blocked jobs.
    pub fn longest_waits(&self) -> Vec<LongestWait> {
        let queues = &self.ledger.queues;
        let of_leaf = |leaf| {
            let since = self.order.line(leaf).map(|(_, it)| it.since).min()?;
            let queue = &queues[leaf];
            Some(LongestWait {
                partition: queues.config.partitions[queue.partition].name.clone(),
                queue: queue.path.clone(),
                since,
            })
        };
        let leaves = self.order.leaves_with_blocked_jobs();
        leaves.filter_map(of_leaf).collect()
    }
}

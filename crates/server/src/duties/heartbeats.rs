//! Notices nodes that fall silent. Heartbeats live in the leader's memory, never in the log.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashMap;
use muster_model::id::NodeId;
use muster_model::node::NodeStatus;
use muster_state::{Command, State};
use tokio::time::{Instant, sleep};

use crate::Heartbeats;
use crate::locking::Lock;
use crate::store::Store;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A check that comes this late means that the server was not running, and so not listening.
const STALL: Duration = Duration::from_secs(1);
const MAX_NODES_PER_ENTRY: usize = 256;
/// Keeps any setting from overflowing the clock.
const MAX_WAIT: Duration = Duration::from_hours(24 * 365);

/// By when each node must be heard from.
pub struct Deadlines {
    settings: Heartbeats,
    by_node: HashMap<NodeId, Instant>,
    by_time: BTreeSet<(Instant, NodeId)>,
}

impl Deadlines {
    fn new(settings: Heartbeats) -> Self {
        Self {
            settings,
            by_node: HashMap::default(),
            by_time: BTreeSet::new(),
        }
    }

    /// Nodes cannot be blamed for the time without a leader: each gets the failover TTL.
    pub fn inherit(settings: Heartbeats, state: &State, now: Instant) -> Self {
        let mut deadlines = Self::new(settings);
        let deadline = now + settings.failover_ttl.min(MAX_WAIT);
        let machines = state
            .nodes(..)
            .filter(|it| it.fingerprint.partition.is_none());
        for node in machines.filter(|it| it.status == NodeStatus::Ready) {
            deadlines.expect(node.id(), deadline);
        }
        deadlines
    }

    fn expect(&mut self, node: NodeId, deadline: Instant) {
        if let Some(old) = self.by_node.insert(node, deadline) {
            self.by_time.remove(&(old, node));
        }
        self.by_time.insert((deadline, node));
    }

    /// The time between heartbeats, which grows with the fleet.
    fn ttl(&self) -> Duration {
        let seconds = self.by_node.len() as f64 / self.settings.max_per_second;
        let paced = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        paced.max(self.settings.min_ttl).min(MAX_WAIT)
    }

    /// Returns how soon the node should be heard from again.
    pub fn heard(&mut self, node: NodeId, now: Instant) -> Duration {
        let ttl = self.ttl();
        self.expect(node, now + ttl + self.settings.grace.min(MAX_WAIT));
        ttl
    }

    fn postpone(&mut self, by: Duration) {
        self.by_node
            .values_mut()
            .for_each(|deadline| *deadline += by);
        self.by_time = self
            .by_node
            .iter()
            .map(|(node, deadline)| (*deadline, *node))
            .collect();
    }

    pub fn take_overdue(&mut self, now: Instant) -> Vec<NodeId> {
        let mut overdue = Vec::new();
        while let Some(&(_, node)) = self
            .by_time
            .first()
            .filter(|(deadline, _)| *deadline <= now)
        {
            self.by_time.pop_first();
            self.by_node.remove(&node);
            overdue.push(node);
        }
        overdue
    }
}

pub(super) struct Monitor(Mutex<Deadlines>);

impl Monitor {
    pub(super) fn new(settings: Heartbeats, state: &State) -> Self {
        Self(Deadlines::inherit(settings, state, Instant::now()).into())
    }

    /// Returns how soon the node should be heard from again.
    pub(super) fn heard(&self, node: NodeId) -> Duration {
        self.0.locked().heard(node, Instant::now())
    }

    pub(super) async fn run(&self, store: &Store) {
        loop {
            let due = Instant::now() + CHECK_INTERVAL;
            sleep(CHECK_INTERVAL).await;
            // Submitting under the lock puts a returning node's registration after its verdict.
            let mut deadlines = self.0.locked();
            if due.elapsed() > STALL {
                deadlines.postpone(due.elapsed());
            }
            declare_silent(store, &deadlines.take_overdue(Instant::now()));
        }
    }
}

fn declare_silent(store: &Store, nodes: &[NodeId]) {
    for nodes in nodes.chunks(MAX_NODES_PER_ENTRY) {
        tracing::warn!(?nodes, "nodes missed their heartbeats");
        store.submit(Command::NodesSilent(nodes.to_vec()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const NODE: NodeId = NodeId::from_bits(1);

    #[test]
    fn a_node_is_overdue_once_after_its_ttl_and_grace() {
        let (mut deadlines, start) = (Deadlines::new(Heartbeats::default()), Instant::now());
        assert_eq!(deadlines.heard(NODE, start), 10 * SECOND);
        deadlines.heard(NODE, start + 5 * SECOND);
        assert_eq!(deadlines.take_overdue(start + 24 * SECOND), []);
        assert_eq!(deadlines.take_overdue(start + 25 * SECOND), [NODE]);
        assert_eq!(deadlines.take_overdue(start + 99 * SECOND), []);
    }

    #[test]
    fn a_stall_of_the_server_is_not_held_against_nodes() {
        let (mut deadlines, start) = (Deadlines::new(Heartbeats::default()), Instant::now());
        deadlines.heard(NODE, start);
        deadlines.postpone(60 * SECOND);
        assert_eq!(deadlines.take_overdue(start + 79 * SECOND), []);
        assert_eq!(deadlines.take_overdue(start + 80 * SECOND), [NODE]);
    }

    #[test]
    fn a_large_fleet_beats_more_slowly() {
        let (mut deadlines, start) = (Deadlines::new(Heartbeats::default()), Instant::now());
        for node in 0..5000 {
            deadlines.heard(NodeId::from_bits(node), start);
        }
        assert_eq!(deadlines.heard(NODE, start), 100 * SECOND);
    }
}

//! How far each server has got, as the leader sees it.

use std::time::Duration;

use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;

use super::{Cluster, ClusterServer};

pub(crate) struct Progress {
    pub(crate) server: ClusterServer,
    /// Since its last answer; `None` if it has given this leader none.
    pub(crate) silence: Option<Duration>,
    pub(crate) term: u64,
    pub(crate) index: u64,
}

impl Cluster {
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        Duration::from_millis(self.raft.config().heartbeat_interval)
    }

    pub(crate) fn progress(&self) -> Vec<Progress> {
        let metrics = self.raft.data_metrics().borrow_watched().clone();
        let of = |server: ClusterServer| {
            let (silence, last) = match server.id == self.id() {
                true => (Some(Duration::ZERO), metrics.last_log),
                false => (
                    (metrics.heartbeat.as_ref())
                        .and_then(|all| Some((*all.get(&server.id)?)?.elapsed())),
                    (metrics.replication.as_ref()).and_then(|all| *all.get(&server.id)?),
                ),
            };
            let (term, index) = last.map_or((0, 0), |entry| (entry.leader_id.term, entry.index));
            Progress {
                server,
                silence,
                term,
                index,
            }
        };
        self.servers().into_iter().map(of).collect()
    }
}

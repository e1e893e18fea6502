//! Whether ACLs are on. That is the cluster's state: a configuration can turn them on, but only a
//! command turns them off.

use std::sync::Arc;
use std::time::Duration;

use muster_state::State;
use tokio::time::sleep;

use crate::Config;
use crate::publisher::Topic;
use crate::raft::Cluster;
use crate::store::Store;

const CATCH_UP_POLL: Duration = Duration::from_millis(50);

impl Config {
    pub(crate) fn has_acls(&self, state: &State) -> bool {
        self.acl.enabled || state.access().is_enabled() || *self.cluster_has_acls.borrow()
    }

    /// Brings [`Self::cluster_has_acls`] up to date. The server must have caught up with the log.
    pub(crate) fn learn_acls(&self, store: &Store) {
        self.cluster_has_acls.send_if_modified(|known| {
            let enabled = self.acl.enabled || store.state().access().is_enabled();
            std::mem::replace(known, enabled) != enabled
        });
    }
}

/// Keeps [`Config::cluster_has_acls`] up to date. Until the log has been replayed, the state may not
/// show that ACLs are on, so what the agent remembered stands.
pub(crate) async fn follow_acls(config: Arc<Config>, cluster: Arc<Cluster>, store: Store) {
    while cluster.staleness().is_none() {
        sleep(CATCH_UP_POLL).await;
    }
    let watch = store.watch([Topic::Access]);
    loop {
        config.learn_acls(&store);
        watch.changed().await;
    }
}

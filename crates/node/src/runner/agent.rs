//! What a runner asks of the node that runs it.

use std::sync::Arc;

use futures::future::BoxFuture;
use muster_model::allocation::Report;

pub(crate) trait Agent: Send + Sync {
    /// Passes the allocation's new state on to the servers.
    fn report(&self, report: Report);

    /// Stops the tasks without a record that the servers have given up. They may hold the ports and
    /// devices of a task that is about to start.
    fn stop_strays(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

//! Simulations, all of which run the production code.
//!
//! Simulated nodes speak the real node protocol, and only pretend to run their tasks. [`faults`]
//! puts a whole cluster through failures on a simulated clock. [`replay`] and [`pack`] feed traces
//! to the planner, and [`entitlement`] works out the shares of a tree of queues.

pub mod entitlement;
mod error;
pub mod faults;
mod fleet;
mod harness;
mod node;
pub mod pack;
pub mod replay;
mod table;
mod text;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use muster_model::node::Fingerprint;
use tokio::task::JoinSet;

pub use error::{CellError, ConnectError, Error, FileError};
pub use fleet::{generate, load};

use crate::node::FakeNode;

/// How many nodes register at a time.
const CONCURRENCY: usize = 64;

/// Registers each node at a server's RPC address and hangs up, which leaves it ready but silent.
pub async fn register(address: &str, nodes: Vec<Fingerprint>) -> Result<(), Error> {
    join(address, nodes, |_, _| ()).await
}

/// Registers the nodes, which then live until the returned set is dropped.
/// Their batch work takes `batch_time`.
pub async fn launch(
    address: &str,
    nodes: Vec<Fingerprint>,
    batch_time: Duration,
) -> Result<JoinSet<()>, Error> {
    let mut living = JoinSet::new();
    let keep = |node: FakeNode, link| drop(living.spawn(node.live(link, batch_time)));
    join(address, nodes, keep).await?;
    Ok(living)
}

async fn join(
    address: &str,
    nodes: Vec<Fingerprint>,
    mut joined: impl FnMut(FakeNode, node::Connection),
) -> Result<(), Error> {
    let address: Arc<str> = address.into();
    let attempts = stream::iter(nodes).map(|fingerprint| async {
        let name = fingerprint.name.clone();
        let node = FakeNode::new(address.clone(), fingerprint);
        match node.connect().await {
            Ok(connection) => Ok((node, connection)),
            Err(problem) => Err(Error::Register {
                node: name,
                address: address.to_string(),
                problem,
            }),
        }
    });
    let mut attempts = attempts.buffer_unordered(CONCURRENCY);
    while let Some((node, connection)) = attempts.try_next().await? {
        joined(node, connection);
    }
    Ok(())
}

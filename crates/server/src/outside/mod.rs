//! Pools whose machines belong to another system, such as Kubernetes or Slurm.

pub mod dispatch;
mod guests;
mod meter;
mod queue_file;

use std::fmt::Debug;
use std::sync::Arc;

use futures::future::BoxFuture;
use muster_state::State;

pub(crate) use self::guests::keep_checkpoints;
pub use self::guests::{GuestReceiver, GuestSender};
pub use self::meter::Meter;
use crate::duties::Tools;

/// All that a server knows of another system.
pub trait Outside: Debug + Send + Sync {
    /// The label of its block in the configuration.
    fn name(&self) -> &str;

    /// A leader's duty: it runs for one reign, and is dropped when that ends.
    fn lead(self: Arc<Self>, lead: Lead) -> BoxFuture<'static, ()>;

    /// What keeps it from working, while this server leads.
    fn trouble(&self) -> Option<String>;

    /// `None` unless work is dispatched to it.
    fn batch_system(&self) -> Option<&dyn dispatch::BatchSystem> {
        None
    }

    /// Whether it is a pool, of its name, whose work it stores itself: see [`Lead::guests`].
    fn hosts_guests(&self) -> bool {
        false
    }

    /// Whether it keeps the file of the queues. At most one system may.
    fn sources_queues(&self) -> bool {
        false
    }

    /// Replaces that file with one that is valid, and about to be committed.
    fn store_queues(self: Arc<Self>, _text: String) -> BoxFuture<'static, Result<(), String>> {
        Box::pin(async { Ok(()) })
    }
}

/// What an outside system may do during one reign.
#[derive(Clone)]
pub struct Lead {
    tools: Tools,
    term: u64,
}

impl Lead {
    pub(crate) fn new(tools: Tools, term: u64) -> Self {
        Self { tools, term }
    }

    pub fn state(&self) -> Arc<State> {
        self.tools.store.state()
    }
}

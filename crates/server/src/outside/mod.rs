//! Pools whose machines belong to another system, such as Kubernetes or Slurm.

pub mod dispatch;
mod meter;

use std::fmt::Debug;
use std::sync::Arc;

use futures::future::BoxFuture;
use muster_state::State;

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
}

/// What an outside system may do during one reign.
#[derive(Clone)]
pub struct Lead {
    tools: Tools,
}

impl Lead {
    pub(crate) fn new(tools: Tools) -> Self {
        Self { tools }
    }

    pub fn state(&self) -> Arc<State> {
        self.tools.store.state()
    }
}

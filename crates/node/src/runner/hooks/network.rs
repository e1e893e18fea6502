//! Sets up the group's own network, if it has one.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::BoxFuture;
use muster_model::id::AllocId;
use muster_model::job::Task;

use super::{Hook, HookFuture, Readiness};
use crate::context::NodeContext;
use crate::process::Failure;
use crate::runner::state::AllocState;
use crate::sandbox;

#[derive(Default)]
pub(super) struct Network {
    /// The tasks that have been prepared. Their artifacts and templates may name the network's address.
    prepared: BTreeSet<String>,
}

impl Hook for Network {
    fn prepare<'a>(
        &'a mut self,
        state: &'a mut AllocState,
        task: &'a Task,
    ) -> HookFuture<'a, Readiness> {
        async move {
            if !self.prepared.contains(&task.name) {
                establish(state).await?;
                self.prepared.insert(task.name.clone());
            }
            Ok(Readiness::Ready)
        }
        .boxed()
    }

    /// The namespace may have gone since, with the container engine that held it.
    fn start<'a>(&'a mut self, state: &'a mut AllocState, _: &'a Task) -> HookFuture<'a, ()> {
        establish(state).boxed()
    }

    fn task_dead(&mut self, _: &mut AllocState, task: &Task) {
        self.prepared.remove(&task.name);
    }

    fn stop<'a>(&'a self, node: &'a NodeContext, id: AllocId) -> BoxFuture<'a, ()> {
        async move { sandbox::release(&node.config, id, &node.drivers.namespace_owners()).await }
            .boxed()
    }
}

async fn establish(state: &AllocState) -> Result<(), Failure> {
    let (node, allocation) = (&state.node, &state.desired.allocation);
    let owner = node.drivers.namespace_owner(&allocation.group().tasks);
    let established =
        sandbox::establish(&node.config, &state.fingerprint(), allocation, owner).await;
    established.map_err(Failure::setup)
}

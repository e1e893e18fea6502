//! Allocations, the newest first.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::response::Response;
use muster_model::allocation::Allocation;
use muster_model::id::{AllocId, DeploymentId, NodeId};
use muster_state::State;
use serde_json::{Value, json};

use super::page::Search;
use super::survey;
use crate::http::call::Call;
use crate::http::list::Rows;
use crate::http::{Error, Result};

pub(super) async fn list(call: Call) -> Result<Response> {
    let search = Search::of(&call)?;
    let job = call.text("job").map(|id| call.job_key(id));
    if job.is_some() && call.scope().only.is_none() {
        return Err(Error::bad_request("job needs one namespace, not *"));
    }
    let node = call.parsed::<NodeId>("node")?;
    let deployment = call.parsed::<DeploymentId>("deployment")?;
    survey(&call, move |state, scope| {
        let table = state.allocations();
        let all: Rows<'_, Allocation> = match (&job, node) {
            (Some(job), _) => Box::new(table.of_job(job)),
            (None, Some(node)) => Box::new(table.on_node(node)),
            (None, None) => Box::new(table.range(..)),
        };
        let ids = AllocId::with_prefix(search.text());
        let is_named = |it: &Allocation| {
            ids.as_ref().is_some_and(|ids| ids.contains(&it.id())) || search.finds(&it.name())
        };
        let found = all.filter(|it| {
            node.is_none_or(|node| node == it.node())
                && deployment.is_none_or(|id| Some(id) == it.template.deployment)
                && scope.covers(it.key())
                && search.covers(&it.template.membership.queue)
                && is_named(it)
        });
        let candidates = found.map(|it| {
            let place = (Reverse(it.create_index), it.index(), it.id());
            (it.run_state().as_str(), place, it)
        });
        search.page(candidates, |condition, it| row(state, condition, it))
    })
    .await
}

fn row(state: &State, condition: &str, allocation: &Arc<Allocation>) -> Value {
    let (node, progress) = (state.node(allocation.node()), allocation.progress());
    json!({
        "ID": allocation.id().to_string(),
        "Name": allocation.name(),
        "Namespace": allocation.key().namespace(),
        "JobID": allocation.key().id(),
        "JobVersion": allocation.job().version(),
        "Queue": allocation.template.membership.queue,
        "NodeID": allocation.node().to_string(),
        "NodeName": node.map_or("", |it| &it.fingerprint.name),
        "State": condition,
        "Description": progress.stop.map(|it| it.description()).unwrap_or_default(),
        "Canary": allocation.canary,
        "Healthy": allocation.is_healthy(),
        "Restarts": progress.tasks.values().map(|it| it.restarts).sum::<u64>(),
        "CreateTime": allocation.create_time,
    })
}

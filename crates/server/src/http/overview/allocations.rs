//! Allocations, the newest first.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::response::Response;
use muster_api::view::BatchJob;
use muster_model::allocation::Allocation;
use muster_model::id::{AllocId, DeploymentId, NodeId};
use muster_state::State;
use serde_json::{Value, json};

use super::page::Search;
use super::survey;
use crate::http::call::Call;
use crate::http::hpc::machines;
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
    let is_dispatched = call.flag("dispatched")?;
    let machine = node.and_then(|id| machines::names(&call.api.config, &call.state(), id));
    survey(&call, move |state, scope| {
        let table = state.allocations();
        let all: Rows<'_, Allocation> = match (machine, node, &job) {
            (Some(names), ..) => Box::new(machines::allocations(state, names)),
            (None, Some(node), _) => Box::new(table.on_node(node)),
            (None, None, Some(job)) => Box::new(table.of_job(job)),
            (None, None, None) => Box::new(table.range(..)),
        };
        let ids = AllocId::with_prefix(search.text());
        let is_named = |it: &Allocation| {
            ids.as_ref().is_some_and(|ids| ids.contains(&it.id())) || search.finds(&it.name())
        };
        let found = all.filter(|it| {
            job.as_ref().is_none_or(|job| job == it.key())
                && (!is_dispatched || state.partition(it.node()).is_some())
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
    let dispatch = state.dispatches().of(allocation.id());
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
        "BatchJob": dispatch.map(|it| BatchJob::new(it, allocation.id())),
    })
}

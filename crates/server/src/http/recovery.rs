//! `/v1/operator/cluster` and `/v1/orphans`: what is left for an operator to decide after a recovery.

use axum::response::Response;
use muster_api::view::{AdmitRequest, ClusterIdentity, ReleaseRequest};
use muster_model::acl::Capability::{AllocLifecycle, ReadJob};
use muster_model::acl::Level;
use muster_state::Command;

use super::call::{Call, done, parse_id};
use super::gate::Gate;
use super::{Error, Result, allocations, list};
use crate::access::Rule;
use crate::duties::MAX_COLLECTED_PER_ENTRY;
use crate::publisher::Topic;

pub(super) async fn route_cluster(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        [] => Ok(identity(&gate.get(Rule::Node(Level::Read))?)),
        ["admit"] => admit(gate.put(Rule::Management)?).await,
        _ => Err(Error::no_route()),
    }
}

pub(super) async fn route_orphans(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        [] => orphans(gate.get(Rule::Listing(ReadJob))?).await,
        ["release"] => release(gate.put(Rule::Somewhere(AllocLifecycle))?).await,
        _ => Err(Error::no_route()),
    }
}

fn identity(call: &Call) -> Response {
    let state = call.state();
    let id = state.lineage().map(|lineage| lineage.cluster.to_string());
    let awaited = state.awaited_nodes();
    call.json(&ClusterIdentity {
        id: id.unwrap_or_default(),
        recovering: state.is_recovering(),
        awaited_nodes: awaited.map(|node| node.fingerprint.name.clone()).collect(),
        foreign_nodes: call.api.foreign_nodes.list(),
    })
}

async fn admit(mut call: Call) -> Result<Response> {
    let request: AdmitRequest = call.body().await?;
    let nodes = parse_ids(&request.node_ids, "NodeIDs")?;
    Ok(done(&call.write(Command::AdmitNodes(nodes)).await?))
}

async fn orphans(call: Call) -> Result<Response> {
    let scope = call.scope();
    let reading = call.read(Topic::Allocations, |state| state.indexes().allocations);
    let reading = reading.await?;
    let rows = list::rows(move |state| {
        let orphans = state.allocations().orphans();
        Box::new(orphans.filter(move |it| it.is_kept_orphan() && scope.covers(it.key())))
    });
    Ok(list::answer_whole(&call, reading, rows, allocations::stub))
}

async fn release(mut call: Call) -> Result<Response> {
    let request: ReleaseRequest = call.body().await?;
    let ids = parse_ids(&request.alloc_ids, "AllocIDs")?;
    for id in &ids {
        call.require(Rule::Allocation(*id, AllocLifecycle))?;
    }
    let state = call.state();
    let mut orphans = ids.iter().filter_map(|id| state.allocations().get(*id));
    if !request.force
        && let Some(orphan) =
            orphans.find(|orphan| !orphan.is_live() && state.is_in_the_way(orphan))
    {
        return Err(Error::bad_request(format!(
            "releasing {} ({}) would let the backup's version of job {:?} run or count in its place. \
             Submit the job as it should be, or stop it; or use -force",
            orphan.id().short(),
            orphan.name(),
            orphan.key().id(),
        )));
    }
    let written = call.write(Command::ReleaseOrphans(ids)).await;
    Ok(done(&written.map_err(Error::blaming_request)?))
}

fn parse_ids<T: std::str::FromStr>(texts: &[String], key: &str) -> Result<Vec<T>> {
    if !(1..=MAX_COLLECTED_PER_ENTRY).contains(&texts.len()) {
        let message = format!("{key} must list between 1 and {MAX_COLLECTED_PER_ENTRY} ids");
        return Err(Error::bad_request(message));
    }
    texts.iter().map(|text| parse_id(text)).collect()
}

//! `/v1/client/...`: requests that only a node can answer, passed down its connection.

use axum::http::{StatusCode, Uri};
use axum::response::Response;
use muster_model::id::{AllocId, NodeId};
use serde::Deserialize;

use super::call::{Call, Verb, parse_id, parse_json};
use super::{Error, Result};

#[derive(Deserialize)]
struct Addressed {
    #[serde(rename = "NodeID")]
    node: Option<String>,
}

pub(super) async fn route(mut call: Call, path: &str) -> Result<Response> {
    let node = match path.split('/').collect::<Vec<_>>().as_slice() {
        ["fs", _, id, ..] | ["allocation", id, ..] => home_of(&call, parse_id(id)?)?,
        _ => named_node(&mut call).await?,
    };
    forward(call, node).await
}

/// `/v1/allocation/:id/checks` is another name for a node's route.
pub(super) async fn checks(mut call: Call, id: AllocId) -> Result<Response> {
    let path = Uri::try_from(format!("/v1/client/allocation/{id}/checks"));
    *call.request().uri_mut() = path.map_err(Error::refused)?;
    let node = home_of(&call, id)?;
    forward(call, node).await
}

fn home_of(call: &Call, id: AllocId) -> Result<NodeId> {
    let home = call.state().allocations().get(id).map(|it| it.node());
    home.ok_or_else(|| {
        Error::new(
            StatusCode::NOT_FOUND,
            format!("Unknown allocation \"{id}\""),
        )
    })
}

/// The node in `?node_id=`, or else in the body's `NodeID`.
async fn named_node(call: &mut Call) -> Result<NodeId> {
    let mut name = call.text("node_id").map(str::to_owned);
    if name.is_none() && call.verb == Verb::Put {
        let body = call.bytes().await?;
        name = parse_json::<Addressed>(&body)?.and_then(|body| body.node);
        *call.request().body_mut() = body.into();
    }
    let name = name.filter(|name| !name.is_empty());
    parse_id(&name.ok_or_else(|| Error::bad_request("No local Node and node_id not provided"))?)
}

async fn forward(mut call: Call, node: NodeId) -> Result<Response> {
    let Some(tunnel) = call.api.tunnels.to(node) else {
        let message = match call.state().node(node) {
            Some(_) => format!("No path to node {node}: it is not connected"),
            None => format!("Unknown node {node}"),
        };
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    };
    let answer = tunnel.forward(std::mem::take(call.request())).await;
    answer.map_err(|error| {
        Error::new(
            StatusCode::BAD_GATEWAY,
            format!("node {node} did not answer: {error}"),
        )
    })
}

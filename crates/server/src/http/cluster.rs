//! The servers, and housekeeping on request.

use axum::response::Response;
use muster_api::view::{Member, Members};
use muster_model::id::NodeId;
use serde_json::{Value, json};

use super::call::{Call, Verb};
use super::{Api, Error, Result};
use crate::duties::{self, Cutoffs};

/// The version of Raft's protocol that Nomad's tools expect of a current server.
const RAFT_PROTOCOL: &str = "3";

pub(super) fn describe(call: Call, first: &str, rest: &[&str]) -> Result<Response> {
    let config = &call.api.config;
    let value = match (first, rest) {
        ("status", ["leader"]) => json!(config.rpc_address),
        ("status", ["peers"]) => json!([config.rpc_address]),
        ("regions", []) => json!([config.region]),
        ("agent", ["members"]) => json!(members(&call.api)),
        ("operator", ["raft", "configuration"]) => raft_configuration(&call.api),
        _ => return Err(Error::no_route()),
    };
    Ok(call.only(Verb::Get)?.json(&value))
}

fn member_name(api: &Api) -> String {
    format!("{}.{}", api.config.name, api.config.region)
}

/// Nomad's tools expect a server's id to look like a UUID.
fn member_id(api: &Api) -> String {
    NodeId::from_bits(u128::from(api.server_id) << 64).to_string()
}

fn members(api: &Api) -> Members {
    let config = &api.config;
    let tags = [
        ("role", "nomad".to_owned()),
        ("region", config.region.clone()),
        ("dc", config.datacenter.clone()),
        ("id", member_id(api)),
        ("build", env!("CARGO_PKG_VERSION").to_owned()),
        ("raft_vsn", RAFT_PROTOCOL.to_owned()),
        ("rpc_addr", config.rpc_address.ip().to_string()),
        ("port", config.rpc_address.port().to_string()),
    ];
    Members {
        server_name: config.name.clone(),
        server_region: config.region.clone(),
        server_datacenter: config.datacenter.clone(),
        members: vec![Member {
            name: member_name(api),
            addr: config.serf_address.ip().to_string(),
            port: config.serf_address.port(),
            tags: tags.map(|(key, value)| (key.to_owned(), value)).into(),
            status: "alive".into(),
        }],
    }
}

fn raft_configuration(api: &Api) -> Value {
    let server = json!({
        "ID": member_id(api),
        "Node": member_name(api),
        "Address": api.config.rpc_address,
        "Leader": true,
        "Voter": true,
        "RaftProtocol": RAFT_PROTOCOL,
    });
    json!({"Index": 0, "Servers": [server]})
}

pub(super) async fn maintain(call: Call, rest: &[&str]) -> Result<Response> {
    match rest {
        ["gc"] => duties::collect(&call.api.store, Cutoffs::ANY_AGE).await?,
        // A summary changes in the same entry as its allocations, so it cannot have drifted.
        ["reconcile", "summaries"] => {}
        _ => return Err(Error::no_route()),
    }
    Ok(Response::default())
}

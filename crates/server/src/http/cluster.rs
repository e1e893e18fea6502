//! The servers, and housekeeping on request.

use axum::response::Response;
use muster_api::view::{Member, Members};
use muster_model::acl::Level;
use muster_model::id::NodeId;
use serde_json::{Value, json};

use super::call::Call;
use super::gate::Gate;
use super::{Api, Error, Result};
use crate::access::Rule;
use crate::duties::{self, Cutoffs};

/// The version of Raft's protocol that Nomad's tools expect of a current server.
const RAFT_PROTOCOL: &str = "3";

pub(super) fn describe(gate: Gate, first: &str, rest: &[&str]) -> Result<Response> {
    let (rule, value): (_, fn(&Api) -> Value) = match (first, rest) {
        ("status", ["leader"]) => (Rule::Anyone, |api| json!(api.config.rpc_address)),
        ("status", ["peers"]) => (Rule::Anyone, |api| json!([api.config.rpc_address])),
        ("regions", []) => (Rule::Anyone, |api| json!([api.config.region])),
        ("agent", ["members"]) => (Rule::Node(Level::Read), |api| json!(members(api))),
        ("operator", ["raft", "configuration"]) => (Rule::Management, raft_configuration),
        _ => return Err(Error::no_route()),
    };
    let call = gate.get(rule)?;
    Ok(call.json(&value(&call.api)))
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

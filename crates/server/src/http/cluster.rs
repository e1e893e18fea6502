//! The servers, and housekeeping on request.

use axum::http::StatusCode;
use axum::response::Response;
use futures::future::join_all;
use muster_api::view::{self, JoinResponse, Members, RaftConfiguration, RaftServer};
use muster_model::acl::Level;
use muster_model::id::NodeId;

use super::call::{Call, Verb};
use super::gate::Gate;
use super::{Api, Error, Result, backups};
use crate::access::Rule;
use crate::duties::{self, Cutoffs};
use crate::raft::{ClusterServer, MAX_SERVERS};

/// The version of Raft's protocol that Nomad's tools expect of a current server.
const RAFT_PROTOCOL: &str = "3";
const SERF_PORT: u16 = 4648;

pub(super) async fn route(gate: Gate, first: &str, rest: &[&str]) -> Result<Response> {
    match (first, rest) {
        ("status", ["leader"]) => Ok(leader(&gate.get(Rule::Anyone)?)),
        ("status", ["peers"]) => Ok(peers(&gate.get(Rule::Anyone)?)),
        ("regions", []) => Ok(regions(&gate.get(Rule::Anyone)?)),
        ("agent", ["members"]) => Ok(members(gate.get(Rule::Node(Level::Read))?).await),
        ("agent", ["join"]) => join(gate.put(Rule::Agent(Level::Write))?).await,
        ("agent", ["force-leave"]) => force_leave(gate.put(Rule::Management)?).await,
        ("operator", ["raft", "configuration"]) => {
            Ok(raft_configuration(&gate.get(Rule::Management)?))
        }
        ("operator", ["raft", "peer"]) => {
            remove_peer(gate.only(Verb::Delete)?.allow(Rule::Management)?).await
        }
        ("operator", ["snapshot"]) if gate.verb() == Verb::Put => {
            backups::restore(gate.put(Rule::Management)?).await
        }
        ("operator", ["snapshot"]) => {
            backups::save(gate.get(Rule::Operator(Level::SnapshotSave))?).await
        }
        _ => Err(Error::no_route()),
    }
}

fn leader(call: &Call) -> Response {
    call.json(&call.api.cluster.leader_address().unwrap_or_default())
}

fn peers(call: &Call) -> Response {
    let servers = call.api.cluster.servers().into_iter();
    let voters = servers.filter(|server| server.votes);
    call.json(
        &voters
            .map(|server| server.member.address)
            .collect::<Vec<_>>(),
    )
}

fn regions(call: &Call) -> Response {
    call.json(&[&call.api.config.region])
}

pub(super) fn full_name(api: &Api, server: &ClusterServer) -> String {
    format!("{}.{}", server.member.name, api.config.region)
}

/// Nomad's tools expect a server's id to look like a UUID.
pub(super) fn id_of(server: &ClusterServer) -> String {
    NodeId::from_bits(u128::from(server.id) << 64).to_string()
}

fn host_and_port(address: &str) -> (String, String) {
    let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
    (host.trim_matches(['[', ']']).into(), port.into())
}

async fn members(call: Call) -> Response {
    let (api, config) = (&call.api, &call.api.config);
    let describe = |(server, answers): (ClusterServer, bool)| {
        let (host, rpc_port) = host_and_port(&server.member.address);
        let (addr, port) = host_and_port(&server.member.serf_address);
        let tags = [
            ("role", "nomad".to_owned()),
            ("region", config.region.clone()),
            ("dc", server.member.datacenter.clone()),
            ("id", id_of(&server)),
            ("build", server.member.build.clone()),
            ("raft_vsn", RAFT_PROTOCOL.to_owned()),
            ("rpc_addr", host),
            ("port", rpc_port),
        ];
        view::Member {
            name: full_name(api, &server),
            addr,
            port: port.parse().unwrap_or_default(),
            tags: tags.map(|(key, value)| (key.to_owned(), value)).into(),
            status: if answers { "alive" } else { "failed" }.into(),
        }
    };
    let present = api.cluster.roll_call().await;
    call.json(&Members {
        server_name: config.name.clone(),
        server_region: config.region.clone(),
        server_datacenter: config.datacenter.clone(),
        members: present.into_iter().map(describe).collect(),
    })
}

fn raft_configuration(call: &Call) -> Response {
    let (api, leader) = (&call.api, call.api.cluster.leader_address());
    let describe = |server: ClusterServer| RaftServer {
        id: id_of(&server),
        node: full_name(api, &server),
        leader: leader.as_ref() == Some(&server.member.address),
        address: server.member.address,
        voter: server.votes,
        raft_protocol: RAFT_PROTOCOL.into(),
    };
    call.json(&RaftConfiguration {
        index: call.state().index(),
        servers: api.cluster.servers().into_iter().map(describe).collect(),
    })
}

async fn join(call: Call) -> Result<Response> {
    let addresses: Vec<_> = call.all("address").filter(|it| !it.is_empty()).collect();
    if !(1..=MAX_SERVERS).contains(&addresses.len()) {
        let message = format!("name between 1 and {MAX_SERVERS} addresses to join");
        return Err(Error::bad_request(message));
    }
    let introduce = async |address: String| {
        let introduced = call.api.cluster.introduce_to(&address).await;
        introduced.err().map(|error| format!("{address}: {error}"))
    };
    let with_port = |address: &&str| match address.parse::<std::net::IpAddr>() {
        Ok(ip) => std::net::SocketAddr::new(ip, SERF_PORT).to_string(),
        Err(_) if address.contains(':') => (*address).to_owned(),
        Err(_) => format!("{address}:{SERF_PORT}"),
    };
    let addresses: Vec<String> = addresses.iter().map(with_port).collect();
    let mut attempts = Vec::new();
    for address in addresses {
        attempts.push(introduce(address));
    }
    let outcomes = join_all(attempts).await;
    let errors: Vec<_> = outcomes.iter().flatten().cloned().collect();
    Ok(call.json(&JoinResponse {
        joined: outcomes.len() - errors.len(),
        error: errors.join("; "),
    }))
}

/// What `?id` or `?address` says, and the server that it names.
pub(super) fn named_peer(call: &Call) -> Result<(&str, Option<ClusterServer>)> {
    let mut servers = call.api.cluster.servers().into_iter();
    match (call.text("id"), call.text("address")) {
        (Some(id), None) => Ok((id, servers.find(|server| id_of(server) == id))),
        (None, Some(address)) => Ok((
            address,
            servers.find(|server| server.member.address == address),
        )),
        _ => Err(Error::bad_request(
            "give either ?id or ?address of the peer",
        )),
    }
}

async fn remove_peer(call: Call) -> Result<Response> {
    let (named, server) = named_peer(&call)?;
    remove(&call, named, server.as_ref()).await
}

async fn force_leave(call: Call) -> Result<Response> {
    let name = call.text("node");
    let name = name.ok_or_else(|| Error::bad_request("missing node to force leave"))?;
    let mut servers = call.api.cluster.servers();
    servers.retain(|server| server.member.name == name || full_name(&call.api, server) == name);
    if servers.len() > 1 {
        let message = format!(
            "{} servers are called {name:?}: remove one by its id",
            servers.len()
        );
        return Err(Error::bad_request(message));
    }
    remove(&call, name, servers.first()).await
}

async fn remove(call: &Call, named: &str, server: Option<&ClusterServer>) -> Result<Response> {
    let unknown = || {
        Error::new(
            StatusCode::NOT_FOUND,
            format!("no server is known as {named:?}"),
        )
    };
    let removed = call
        .api
        .cluster
        .remove(server.ok_or_else(unknown)?.id)
        .await;
    removed.map_err(|reason| Error::refused(format!("cannot remove {named}: {reason}")))?;
    Ok(Response::default())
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

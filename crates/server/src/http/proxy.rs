//! `/v1/client/...`: requests that only a node can answer, passed down its connection.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use muster_api::identity::TOKEN_HEADER;
use muster_api::link::Until;
use muster_backend::Binder;
use muster_model::acl::{Capability, Level};
use muster_model::allocation::Allocation;
use muster_model::id::{AllocId, NodeId};
use muster_state::State;
use serde::Deserialize;

use super::call::{Call, Verb, parse_id};
use super::gate::Gate;
use super::{Error, Result, hpc, pod_tasks};
use crate::access::{Caller, Rule};

/// Of the headers of a node's answer.
const PASSED_ON: [HeaderName; 5] = [
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::CONTENT_TYPE,
    header::SEC_WEBSOCKET_ACCEPT,
    header::UPGRADE,
];
/// A command inside a task of any other driver has the run of the node.
const ISOLATING_DRIVERS: [&str; 3] = ["docker", "exec", "host"];
/// A browser can give a WebSocket no header but its list of subprotocols. It offers this one
/// and [`TOKEN_PROTOCOL`], and the answer names this one, so that it does not repeat the token.
const EXEC_PROTOCOL: &str = "muster.exec";
/// Followed by the token, in unpadded base64url.
const TOKEN_PROTOCOL: &str = "muster.token.";

#[derive(Deserialize)]
struct Addressed {
    #[serde(rename = "NodeID")]
    node: Option<String>,
}

pub(super) async fn route(gate: Gate, path: &str) -> Result<Response> {
    if gate.verb() != Verb::Get || !path.ends_with("/exec") {
        return authorize_and_forward(gate, path).await;
    }
    // A gate reads the token when it is made, so the request goes through a second one.
    let call = gate.get(Rule::Anyone)?;
    let api = call.api.clone();
    let mut request = call.into_request();
    let is_offered = adopt_subprotocol_token(request.headers_mut());
    let gate = Gate::new(api, request)?;
    let ending = gate.ending();
    let mut response = authorize_and_forward(gate, path).await.into_response();
    if let Some(ending) = ending {
        ending.answered(&response);
    }
    if is_offered && response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let chosen = HeaderValue::from_static(EXEC_PROTOCOL);
        (response.headers_mut()).insert(header::SEC_WEBSOCKET_PROTOCOL, chosen);
    }
    Ok(response)
}

/// Moves a token from the subprotocols to its usual header, which no node is sent. Says whether
/// [`EXEC_PROTOCOL`] was offered.
fn adopt_subprotocol_token(headers: &mut HeaderMap) -> bool {
    let lists = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
    let offered: Vec<_> = (lists.filter_map(|list| list.to_str().ok()))
        .flat_map(|list| list.split(',').map(str::trim))
        .collect();
    let is_offered = offered.contains(&EXEC_PROTOCOL);
    let token = (offered.iter())
        .find_map(|protocol| protocol.strip_prefix(TOKEN_PROTOCOL))
        .and_then(|encoded| BASE64_URL_SAFE_NO_PAD.decode(encoded).ok())
        .and_then(|token| HeaderValue::from_bytes(&token).ok());
    headers.remove(header::SEC_WEBSOCKET_PROTOCOL);
    if let Some(token) = token {
        headers.entry(TOKEN_HEADER).or_insert(token);
    }
    is_offered
}

/// A node trusts what comes down its connection, so its routes have their rules here.
async fn authorize_and_forward(gate: Gate, path: &str) -> Result<Response> {
    let route = path.split('/').nth(1).unwrap_or_default();
    let verb = if path.starts_with("fs/") {
        route
    } else {
        path.rsplit('/').next().unwrap_or_default()
    };
    let (id, capability) = match *path.split('/').collect::<Vec<_>>() {
        ["fs", "logs", id] => (id, Capability::ReadLogs),
        ["fs", "ls" | "stat" | "cat" | "readat" | "stream", id] => (id, Capability::ReadFs),
        ["allocation", id, "stats" | "checks"] => (id, Capability::ReadJob),
        ["allocation", id, "signal" | "restart"] => (id, Capability::AllocLifecycle),
        ["allocation", id, "gc"] => (id, Capability::AllocGc),
        ["allocation", id, "exec"] => (id, Capability::AllocExec),
        // The node that has the disk checks the request's own token.
        ["allocation", id, "disk"] => {
            let call = gate.put(Rule::Anyone)?;
            let node = home_of(&call, parse_id(id)?)?;
            return forward(call, node).await;
        }
        ["metrics"] => return to_named_node(gate.get(Rule::Agent(Level::Read))?).await,
        ["stats" | "metadata"] if gate.verb() == Verb::Get => {
            return to_named_node(gate.allow(Rule::Node(Level::Read))?).await;
        }
        ["stats" | "metadata" | "gc"] => {
            return to_named_node(gate.allow(Rule::Node(Level::Write))?).await;
        }
        _ => return Err(Error::no_route()),
    };
    let id = parse_id(id)?;
    let rule = Rule::Allocation(id, capability);
    let call = gate.allow(rule)?;
    let state = call.state();
    let allocation = state.allocations().get(id).cloned();
    let dispatched = allocation.filter(|it| state.partition(it.node()).is_some());
    drop(state);
    match dispatched {
        Some(allocation) => match binder_of(&call, &allocation) {
            Some(binder) => pod_tasks::answer(call, binder, &allocation, (verb, rule)).await,
            None => hpc::files::answer(call, &allocation, route, rule).await,
        },
        None => to_home(call, id, capability).await,
    }
}

fn binder_of(call: &Call, allocation: &Allocation) -> Option<Arc<dyn Binder>> {
    let state = call.state();
    let system = &state.partition(allocation.node())?.system;
    call.api.config.backends.binder(system).cloned()
}

/// `/v1/job/:id/action` is `alloc exec` of a command that the job names.
pub(super) async fn action(mut call: Call) -> Result<Response> {
    let id = parse_id(call.text("allocID").unwrap_or_default())?;
    call.require(Rule::Allocation(id, Capability::AllocExec))?;
    let query = call.request().uri().query().unwrap_or_default();
    let path = Uri::try_from(format!("/v1/client/allocation/{id}/exec?{query}"));
    *call.request().uri_mut() = path.map_err(Error::refused)?;
    let allocation = call.state().allocations().get(id).cloned();
    match allocation.and_then(|it| Some((binder_of(&call, &it)?, it))) {
        Some((binder, allocation)) => {
            let rule = Rule::Allocation(id, Capability::AllocExec);
            pod_tasks::answer(call, binder, &allocation, ("exec", rule)).await
        }
        None => to_home(call, id, Capability::AllocExec).await,
    }
}

/// The caller is known to have `capability`.
async fn to_home(mut call: Call, id: AllocId, capability: Capability) -> Result<Response> {
    let rule = Rule::Allocation(id, capability);
    let node = home_of(&call, id)?;
    let on_node = (capability == Capability::AllocExec && !is_isolated(&call, id))
        .then_some(Rule::Allocation(id, Capability::AllocNodeExec));
    on_node.map_or(Ok(()), |rule| call.require(rule))?;
    let holds = move |caller: &Caller, state: &State| {
        let mut rules = [rule].into_iter().chain(on_node);
        rules.all(|rule| caller.may(state, "", rule))
    };
    if let Some(lapse) = call.lapse(holds) {
        call.request().extensions_mut().insert(Until::new(lapse));
    }
    forward(call, node).await
}

/// Of every task that the request could be taken to name.
fn is_isolated(call: &Call, id: AllocId) -> bool {
    let named = |name: &str| {
        call.text("task").is_none() || call.all("task").any(|it| it == name || it.is_empty())
    };
    call.state()
        .allocations()
        .get(id)
        .is_some_and(|allocation| {
            let mut tasks = allocation.group().tasks.iter();
            tasks
                .all(|task| !named(&task.name) || ISOLATING_DRIVERS.contains(&task.driver_family()))
        })
}

async fn to_named_node(mut call: Call) -> Result<Response> {
    let node = named_node(&mut call).await?;
    call.concerns("node", &node.to_string());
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
        let body: Option<Addressed> = call.optional_body().await?;
        name = body.and_then(|body| body.node);
    }
    let name = name.filter(|name| !name.is_empty());
    parse_id(&name.ok_or_else(|| Error::bad_request("No local Node and node_id not provided"))?)
}

/// A node's answer comes under the server's name. It must not send the caller, and the caller's
/// token, elsewhere, nor act as one of the server's pages.
fn disarmed(mut answer: Response) -> Response {
    let given = std::mem::take(answer.headers_mut());
    let headers = answer.headers_mut();
    for name in PASSED_ON {
        headers.extend(given.get(&name).cloned().map(|value| (name, value)));
    }
    headers.insert(
        header::CONTENT_SECURITY_POLICY,
        HeaderValue::from_static("sandbox"),
    );
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    answer
}

pub(super) async fn forward(call: Call, node: NodeId) -> Result<Response> {
    let Some(tunnel) = call.api.tunnels.to(node) else {
        let message = match call.state().node(node) {
            Some(_) => format!("No path to node {node}: it is not connected"),
            None => match hpc::machines::names(&call.api.config, &call.state(), node) {
                Some((system, _)) => format!("No path to node {node}: it belongs to {system:?}"),
                None => format!("Unknown node {node}"),
            },
        };
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    };
    let mut request = call.into_request();
    // A node must not come by its callers' tokens.
    request.headers_mut().remove(TOKEN_HEADER);
    request.headers_mut().remove(header::AUTHORIZATION);
    let answer = tunnel.forward(request).await;
    answer.map(disarmed).map_err(|error| {
        Error::new(
            StatusCode::BAD_GATEWAY,
            format!("node {node} did not answer: {error}"),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_leaves_the_subprotocols_whether_or_not_it_can_be_read() {
        for (offered, token, is_offered) in [
            ("muster.exec, muster.token.c2VjcmV0", Some("secret"), true),
            ("muster.token.c2VjcmV0", Some("secret"), false),
            ("muster.exec, muster.token.!", None, true),
            ("muster.exec, muster.token.Cg", None, true),
        ] {
            let offer = HeaderValue::from_static(offered);
            let mut headers = HeaderMap::from_iter([(header::SEC_WEBSOCKET_PROTOCOL, offer)]);
            assert_eq!(adopt_subprotocol_token(&mut headers), is_offered);
            let adopted = headers.remove(TOKEN_HEADER);
            assert_eq!(adopted, token.map(HeaderValue::from_static), "{offered}");
            assert!(headers.is_empty(), "{offered}");
        }
    }
}

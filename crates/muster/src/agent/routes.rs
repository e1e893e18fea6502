//! Who answers a request: the agent itself, its node, or a server.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use muster_api::agent_log::{self, Target};
use muster_node::Node;
use serde_json::{Map, Value, json};

use super::roles::Roles;
use super::{guard, metrics};
use crate::left_out;

/// How long a request waits for a client to find a server.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn router(roles: Arc<Roles>) -> Router {
    let own = Router::new()
        .route("/v1/agent/self", get(describe))
        .route("/v1/agent/servers", get(servers))
        .route(agent_log::PATH, get(stream_log))
        .route("/v1/metrics", get(metrics::serve))
        // The routes above need a token, and those below none.
        .route_layer(middleware::from_fn_with_state(roles.clone(), guard::agent))
        .route("/v1/agent/health", get(health));
    let own = match roles.settings.serves_console {
        true => own.merge(muster_ui::router()),
        false => own,
    };
    let mut router = match &roles.server {
        Some(server) => own.fallback_service(server.router()),
        None => own.fallback(forward),
    };
    if let Some(node) = &roles.node {
        let state = (roles.clone(), node.router());
        router = router.layer(middleware::from_fn_with_state(state, divert_to_node));
    }
    let names = roles.settings.host_names();
    router
        .layer(middleware::from_fn(refuse_left_out))
        .layer(middleware::from_fn_with_state(
            names,
            muster_server::refuse_browsers,
        ))
        .with_state(roles)
}

async fn refuse_left_out(request: Request, next: Next) -> Response {
    match left_out::route(request.method(), request.uri().path()) {
        Some(sentence) => (StatusCode::NOT_IMPLEMENTED, sentence).into_response(),
        None => next.run(request).await,
    }
}

/// An agent without a server streams its own log, also while it can reach none. A server sees to all else.
async fn stream_log(State(roles): State<Arc<Roles>>, request: Request) -> Response {
    let is_own = match (agent_log::target(request.uri()), &roles.node) {
        (Ok(Target::Node(id)), Some(node)) => id.parse() == Ok(node.id()),
        (target, _) => target == Ok(Target::ThisAgent),
    };
    if roles.server.is_some() || !is_own {
        return ask_server(roles, request).await;
    }
    agent_log::serve(request.uri(), guard::lapse(&roles, &request)).into_response()
}

/// A node answers for itself and its allocations, even when no server can be reached. With ACLs
/// the request goes by way of a server, since only those know the tokens.
async fn divert_to_node(
    State((roles, node_router)): State<(Arc<Roles>, Router)>,
    request: Request,
    next: Next,
) -> Response {
    match roles.node.as_ref().filter(|it| it.answers(request.uri())) {
        Some(node) if roles.settings.has_acls() && !Node::checks_token(request.uri()) => {
            next.run(guard::addressed_to(node.id(), request)).await
        }
        Some(_) => {
            let answered = TowerToHyperService::new(node_router).call(request);
            answered.await.into_response()
        }
        None => next.run(request).await,
    }
}

/// Has the agent's own server answer, or else one that its node knows.
pub(super) async fn ask_server(roles: Arc<Roles>, request: Request) -> Response {
    match &roles.server {
        Some(server) => {
            let answered = TowerToHyperService::new(server.router()).call(request);
            answered.await.into_response()
        }
        None => forward(State(roles), request).await,
    }
}

async fn forward(State(roles): State<Arc<Roles>>, request: Request) -> Response {
    let forwarded = async {
        let node = roles.node.as_ref().ok_or("no servers")?;
        let tunnel = tokio::time::timeout(SERVER_TIMEOUT, node.tunnel()).await;
        let tunnel = tunnel.map_err(|_| match node.refusal() {
            Some(reason) => format!("the servers refuse this agent's node: {reason}"),
            None => "no server can be reached".into(),
        })?;
        let response = tunnel.forward(request).await;
        response.map_err(|error| format!("cannot pass the request to a server: {error}"))
    };
    let again = [("retry-after", "1")];
    let unavailable = |problem| (StatusCode::SERVICE_UNAVAILABLE, again, problem);
    forwarded.await.map_err(unavailable).into_response()
}

/// A node that is cut off still keeps its tasks going, so that does not make it unhealthy.
async fn health(State(roles): State<Arc<Roles>>, uri: Uri) -> Response {
    let pairs = uri.query().unwrap_or("").split('&');
    let asked: Vec<_> = pairs
        .filter_map(|pair| pair.strip_prefix("type="))
        .collect();
    let server = roles.server.as_ref().map(muster_server::Server::is_healthy);
    let refusal = roles.node.as_ref().and_then(Node::refusal);
    let (mut report, mut status) = (Map::new(), StatusCode::OK);
    for (role, healthy) in [
        ("client", roles.node.as_ref().map(|_| true)),
        ("server", server),
    ] {
        let message = match healthy {
            _ if !asked.is_empty() && !asked.contains(&role) => continue,
            None if asked.is_empty() => continue,
            None => format!("{role} not enabled"),
            Some(false) => "no leader".into(),
            Some(true) => match refusal.as_ref().filter(|_| role == "client") {
                Some(reason) => format!("the servers refuse it: {reason}"),
                None => "ok".into(),
            },
        };
        let ok = healthy == Some(true);
        report.insert(role.into(), json!({"ok": ok, "message": message}));
        if !ok {
            status = StatusCode::INTERNAL_SERVER_ERROR;
        }
    }
    // Restarting this server would not mend another system, so that fails only a check that asks for it.
    let asks_for_pools = asked.contains(&"pools");
    let systems = roles.server.iter().flat_map(|it| it.backend_health());
    for (name, trouble) in systems.filter(|_| asked.is_empty() || asks_for_pools) {
        if trouble.is_some() && asks_for_pools {
            status = StatusCode::INTERNAL_SERVER_ERROR;
        }
        let health =
            json!({"ok": trouble.is_none(), "message": trouble.as_deref().unwrap_or("ok")});
        report.entry("pools").or_insert_with(|| json!({}))[name] = health;
    }
    (status, Json(report)).into_response()
}

async fn servers(State(roles): State<Arc<Roles>>) -> Response {
    let servers = roles.node.as_ref().map(Node::servers).map(Json);
    let refusal = (StatusCode::NOT_IMPLEMENTED, "this agent is not a client");
    servers.ok_or(refusal).into_response()
}

/// The parts of Nomad's answer that tools read.
async fn describe(State(roles): State<Arc<Roles>>) -> Json<Value> {
    let (settings, config) = (&roles.settings, &roles.settings.server);
    let mut stats = json!({});
    let mut member = json!({"Name": config.name, "Status": "none", "Tags": {}});
    if let Some(server) = &roles.server {
        stats["nomad"] = json!({
            "server": "true", "known_regions": "1",
            "bootstrap": (config.servers.expect == 1).to_string(),
            "leader": server.leads().to_string(),
            "leader_addr": server.leader().unwrap_or_default(),
        });
        stats["raft"] = json!({"term": server.term().to_string()});
        member = json!({
            "Name": format!("{}.{}", config.name, config.region), "Status": "alive",
            "Addr": config.serf_address.ip(), "Port": config.serf_address.port(),
            "Tags": {"region": config.region, "dc": config.datacenter, "role": "nomad"},
        });
    }
    if let Some(node) = &roles.node {
        stats["client"] = json!({
            "node_id": node.id(), "known_servers": node.servers().join(","),
            "num_allocations": node.allocation_count().to_string(),
        });
    }
    let config = json!({
        "NodeName": config.name, "Region": config.region, "Datacenter": config.datacenter,
        "DataDir": settings.data_dir.as_ref().map(|path| path.to_string_lossy()),
        "DevMode": settings.dev, "BindAddr": roles.http_address.ip(),
        "LogLevel": settings.log_level.to_string().to_uppercase(),
        "Ports": {
            "HTTP": roles.http_address.port(), "RPC": config.rpc_address.port(),
            "Serf": config.serf_address.port(),
        },
        "Server": {"Enabled": settings.runs_server}, "Client": {"Enabled": settings.runs_node},
        "TLSConfig": {"EnableHTTP": settings.security.tls.http, "EnableRPC": settings.security.tls.rpc},
        "ACL": {"Enabled": settings.has_acls()},
        "UI": {"Enabled": settings.serves_console, "ShowCLIHints": settings.hints_at_console},
        "Version": {"Version": env!("CARGO_PKG_VERSION")},
    });
    Json(json!({"config": config, "member": member, "stats": stats}))
}

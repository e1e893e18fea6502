//! Nomad's HTTP API.

mod acl;
mod agent_log;
mod allocations;
mod apps;
mod autopilot;
mod backups;
mod browsers;
mod call;
mod cluster;
mod deployments;
mod error;
mod evaluations;
mod event_stream;
mod forward;
mod gate;
mod history;
mod hpc;
mod identities;
mod jobs;
mod kv;
mod list;
mod nodes;
mod overload;
mod overview;
mod pod_tasks;
mod proxy;
mod queues;
mod rebalance;
mod recovery;
mod restrictions;
mod scaling;
mod scrape_targets;
mod search;
mod services;
mod settings;
mod trust;
mod variables;
mod volumes;
mod what_if;

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use muster_model::acl::Capability::ReadJob;
use muster_model::acl::Level;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

pub use self::browsers::{HostNames, refuse_browsers};
use self::call::decode;
use self::error::{Error, Result};
pub(crate) use self::forward::Forwarder;
use self::gate::Gate;
use crate::Config;
use crate::access::{AuditLog, Rule};
use crate::autopilot::Autopilot;
use crate::certificates::Certificates;
use crate::duties::storage::Storage;
use crate::duties::{ForeignNodes, Inquiries, Restore, Tunnels};
use crate::events::Events;
use crate::raft::Cluster;
use crate::store::Store;
use crate::usage_history::UsageHistory;

/// How many plans, parses, filters and searches are worked on at once; more wait their turn.
pub(crate) const MAX_COMPUTATIONS: usize = 4;

/// Where a request came from, as the agent that it first reached saw it.
pub const CALLER_HEADER: &str = "x-muster-caller";

/// What every route may use.
pub(crate) struct Api {
    pub(crate) store: Store,
    pub(crate) config: Arc<Config>,
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) foreign_nodes: Arc<ForeignNodes>,
    pub(crate) inquiries: Arc<Inquiries>,
    pub(crate) events: Arc<Events>,
    pub(crate) usage_history: Arc<UsageHistory>,
    pub(crate) audit: Option<Arc<AuditLog>>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) autopilot: Arc<Autopilot>,
    pub(crate) certificates: Arc<Certificates>,
    /// Has room for one.
    pub(crate) restores: mpsc::Sender<Restore>,
    /// Ends blocking queries and streams.
    pub(crate) stopping: CancellationToken,
    /// Has [`MAX_COMPUTATIONS`] permits.
    pub(crate) computing: Arc<Semaphore>,
    /// Held while a what-if is worked out.
    pub(crate) forecasting: Arc<tokio::sync::Mutex<()>>,
    /// The last that this server has given a job, which may not have been stored yet.
    pub(crate) last_number: Mutex<u64>,
    /// Held while the first signing key is made, which many tasks may need at once.
    pub(crate) making_key: tokio::sync::Mutex<()>,
}

/// Paths are matched here rather than by axum, because a job's id may contain slashes.
pub(crate) fn router(api: Api, forwarder: Arc<Forwarder>) -> Router {
    let limits = Arc::new(overload::Limits::new(&api.config));
    Router::new()
        .fallback(answer)
        .with_state(Arc::new(api))
        .layer(from_fn_with_state(forwarder, forward::route))
        .layer(from_fn_with_state(limits, overload::admit))
}

async fn answer(State(api): State<Arc<Api>>, mut request: Request) -> Result<Response> {
    let uri = request.uri().clone();
    if let Some(name) = uri.path().strip_prefix("/.well-known/") {
        return identities::route_well_known(Gate::new(api, request)?, name).await;
    }
    let path = uri
        .path()
        .strip_prefix("/v1/")
        .ok_or_else(Error::no_route)?;
    if path.starts_with("kv/") {
        kv::adopt_token(request.headers_mut());
    }
    let (ending, response) = loop {
        let gate = Gate::new(api.clone(), request)?;
        let ending = gate.ending();
        match route(gate, path).await {
            Err(Error {
                repeat: Some(again),
                ..
            }) => request = again.map(Body::from),
            answer => break (ending, answer.into_response()),
        }
    };
    if let Some(ending) = ending {
        ending.answered(&response);
    }
    Ok(response)
}

async fn route(gate: Gate, path: &str) -> Result<Response> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    match first {
        "job" => return jobs::route(gate, rest).await,
        "client" => return proxy::route(gate, rest).await,
        "kv" => return kv::route(gate, &decode(rest)?).await,
        _ => {}
    }
    let segments: Vec<_> = rest
        .split_terminator('/')
        .map(decode)
        .collect::<Result<_>>()?;
    let rest: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    match (first, rest.as_slice()) {
        ("jobs", rest) => jobs::route_all(gate, rest).await,
        ("validate", ["job"]) => jobs::validate(gate.put(Rule::Somewhere(ReadJob))?).await,
        ("allocations", []) => allocations::list(gate.get(Rule::Listing(ReadJob))?).await,
        ("allocation", [id, rest @ ..]) => allocations::route(gate, id, rest).await,
        ("evaluations", rest) => evaluations::route_all(gate, rest).await,
        ("evaluation", [id, rest @ ..]) => evaluations::route(gate, id, rest).await,
        ("deployments", []) => deployments::list(gate.get(Rule::Listing(ReadJob))?).await,
        ("deployment", rest) => deployments::route(gate, rest).await,
        ("nodes", []) => nodes::list(gate.get(Rule::Node(Level::Read))?, None).await,
        ("nodes", ["cheapest"]) => queues::cheapest(gate.get(Rule::Node(Level::Read))?).await,
        ("nodes", ["targets"]) => Ok(scrape_targets::list(&gate.get(Rule::Agent(Level::Read))?)),
        ("queues", rest) => queues::route(gate, rest).await,
        ("queue", [name]) => queues::status(gate.get(Rule::Somewhere(ReadJob))?, name).await,
        ("apps", []) => apps::list(gate.get(Rule::Somewhere(ReadJob))?).await,
        ("app", [name, rest @ ..]) => apps::route(gate, name, rest).await,
        ("hpc", rest) => hpc::route(gate, rest).await,
        ("history", []) => history::list(gate.get(Rule::Listing(ReadJob))?).await,
        ("usage", []) => history::usage(gate.get(Rule::Listing(ReadJob))?).await,
        ("runs", []) => queues::runs(gate.get(Rule::Listing(ReadJob))?).await,
        ("node", ["pools" | "pool", rest @ ..]) => settings::route_pools(gate, rest).await,
        ("node", [id, rest @ ..]) => nodes::route(gate, id, rest).await,
        ("namespaces" | "namespace", rest) => settings::route_namespaces(gate, rest).await,
        ("operator", ["scheduler", "configuration"]) => settings::route_scheduler(gate).await,
        ("operator", ["cluster", rest @ ..]) => recovery::route_cluster(gate, rest).await,
        ("operator", ["keyring", rest @ ..]) => identities::route_keyring(gate, rest).await,
        ("operator", ["autopilot", rest @ ..]) => autopilot::route(gate, rest).await,
        ("operator", ["raft", "transfer-leadership"]) => {
            autopilot::transfer_leadership(gate.put(Rule::Management)?).await
        }
        ("agent", ["monitor"]) => agent_log::stream(gate.get(Rule::Agent(Level::Read))?).await,
        ("trust", rest) => trust::route(gate, rest).await,
        ("identity", ["sign"]) => identities::sign(gate.put(Rule::Anyone)?).await,
        ("operator", ["rebalance", rest @ ..]) => rebalance::route(gate, rest).await,
        ("quarantines", rest) => restrictions::route_quarantines(gate, rest).await,
        ("maintenance", rest) => restrictions::route_maintenance(gate, rest).await,
        ("what-if", []) => what_if::answer(gate.put(Rule::Somewhere(ReadJob))?).await,
        ("orphans", rest) => recovery::route_orphans(gate, rest).await,
        ("overview", rest) => overview::route(gate, rest).await,
        ("scaling", rest) => scaling::route(gate, rest).await,
        ("search", []) => search::by_prefix(gate.put(Rule::Filtered)?).await,
        ("search", ["fuzzy"]) => search::fuzzy(gate.put(Rule::Filtered)?).await,
        ("event", ["stream"]) => event_stream::subscribe(&gate.get(Rule::Filtered)?),
        ("system", rest) => cluster::maintain(gate.put(Rule::Management)?, rest).await,
        ("acl", rest) => acl::route(gate, rest).await,
        ("services", []) => services::list(gate.get(Rule::Services)?).await,
        ("service", [name]) => services::instances(gate.get(Rule::Services)?, name).await,
        ("service", [_, _]) => gate
            .allow(Rule::Services)
            .and(Err(services::refuse_deletion())),
        ("vars", []) => variables::list(gate.get(Rule::Filtered)?).await,
        ("var", path) => variables::route(gate, &path.join("/")).await,
        ("volumes", rest) => volumes::route_all(gate, rest).await,
        ("volume", ["csi", id, rest @ ..]) => volumes::csi::route(gate, id, rest).await,
        ("volume", ["host", id, rest @ ..]) => volumes::host::route(gate, id, rest).await,
        ("plugins", []) => volumes::plugins::list(gate.get(Rule::Plugins)?).await,
        ("plugin", ["csi", id]) => volumes::plugins::read(gate.get(Rule::Plugins)?, id).await,
        (first, rest) => cluster::route(gate, first, rest).await,
    }
}

//! Nomad's HTTP API.

mod allocations;
mod browsers;
mod call;
mod cluster;
mod deployments;
mod error;
mod evaluations;
mod event_stream;
mod jobs;
mod list;
mod nodes;
mod proxy;
mod scaling;
mod search;
mod settings;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::browsers::refuse_browsers;
use self::call::{Call, Verb, decode};
use self::error::{Error, Result};
use crate::Config;
use crate::duties::Tunnels;
use crate::events::Events;
use crate::raft::ServerId;
use crate::store::Store;

/// How many plans, parses, filters and searches are worked on at once; more wait their turn.
pub(crate) const MAX_COMPUTATIONS: usize = 4;

/// What every route may use.
pub(crate) struct Api {
    pub(crate) store: Store,
    pub(crate) config: Arc<Config>,
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) events: Arc<Events>,
    pub(crate) server_id: ServerId,
    /// Ends blocking queries and streams.
    pub(crate) stopping: CancellationToken,
    /// Has [`MAX_COMPUTATIONS`] permits.
    pub(crate) computing: Arc<Semaphore>,
}

/// Paths are matched here rather than by axum, because a job's id may contain slashes.
pub(crate) fn router(api: Api) -> Router {
    Router::new().fallback(answer).with_state(Arc::new(api))
}

async fn answer(State(api): State<Arc<Api>>, request: Request) -> Result<Response> {
    let uri = request.uri().clone();
    let path = uri
        .path()
        .strip_prefix("/v1/")
        .ok_or_else(Error::no_route)?;
    let call = Call::new(api, request)?;
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    match first {
        "job" => return jobs::route(call, rest).await,
        "client" => return proxy::route(call, rest).await,
        _ => {}
    }
    let segments: Vec<_> = rest
        .split_terminator('/')
        .map(decode)
        .collect::<Result<_>>()?;
    let rest: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    match (first, rest.as_slice()) {
        ("jobs", rest) => jobs::route_all(call, rest).await,
        ("validate", ["job"]) => jobs::validate(call.only(Verb::Put)?).await,
        ("allocations", []) => allocations::list(call.only(Verb::Get)?).await,
        ("allocation", [id, rest @ ..]) => allocations::route(call, id, rest).await,
        ("evaluations", rest) => evaluations::route_all(call, rest).await,
        ("evaluation", [id, rest @ ..]) => {
            evaluations::route(call.only(Verb::Get)?, id, rest).await
        }
        ("deployments", []) => deployments::list(call.only(Verb::Get)?).await,
        ("deployment", rest) => deployments::route(call, rest).await,
        ("nodes", []) => nodes::list(call.only(Verb::Get)?, None).await,
        ("node", ["pools" | "pool", rest @ ..]) => settings::route_pools(call, rest).await,
        ("node", [id, rest @ ..]) => nodes::route(call, id, rest).await,
        ("namespaces" | "namespace", rest) => settings::route_namespaces(call, rest).await,
        ("operator", ["scheduler", "configuration"]) => settings::route_scheduler(call).await,
        ("scaling", rest) => scaling::route(call.only(Verb::Get)?, rest).await,
        ("search", []) => search::by_prefix(call.only(Verb::Put)?).await,
        ("search", ["fuzzy"]) => search::fuzzy(call.only(Verb::Put)?).await,
        ("event", ["stream"]) => event_stream::subscribe(&call.only(Verb::Get)?),
        ("system", rest) => cluster::maintain(call.only(Verb::Put)?, rest).await,
        // Nomad's command line asks for these beside nodes and allocations.
        ("volumes" | "plugins" | "services", []) => Ok(call.only(Verb::Get)?.nothing()),
        (first, rest) => cluster::describe(call, first, rest),
    }
}

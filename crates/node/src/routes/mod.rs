//! The HTTP routes under `/v1/client/`, which servers reach through the node's link.

mod disk;
mod exec;
mod follow;
mod fs;
mod slack;
mod stats;
mod storage;

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post, put};
use axum::{Json, Router};
use muster_api::agent_log;
use muster_api::view::{NodeMeta, NodeMetaRequest, RestartRequest, SignalRequest};
use muster_model::id::AllocId;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::alloc_dir::{AccessError, AllocDir};
use crate::allocations::Allocations;
use crate::context::NodeContext;
use crate::meta::MetaError;
use crate::runner::{Request, RestartScope, TaskError};

#[derive(Clone)]
struct RouteState {
    node: Arc<NodeContext>,
    allocations: Arc<Allocations>,
}

type NodeState = State<RouteState>;
type HttpResult<T = Json<Value>> = Result<T, HttpError>;

pub(crate) fn router(node: Arc<NodeContext>, allocations: Arc<Allocations>) -> Router {
    let routes = Router::new()
        .route("/fs/ls/{id}", get(fs::list))
        .route("/fs/stat/{id}", get(fs::stat))
        .route("/fs/cat/{id}", get(fs::read))
        .route("/fs/readat/{id}", get(fs::read))
        .route("/fs/stream/{id}", get(fs::stream))
        .route("/fs/logs/{id}", get(fs::logs))
        .route("/allocation/{id}/stats", get(stats::allocation))
        .route("/allocation/{id}/checks", get(checks))
        .route("/allocation/{id}/signal", post(signal).put(signal))
        .route("/allocation/{id}/restart", post(restart).put(restart))
        .route("/allocation/{id}/gc", any(collect_one))
        .route("/allocation/{id}/exec", any(exec::exec))
        .route("/allocation/{id}/disk", put(disk::serve))
        .route("/stats", get(stats::host))
        .route("/metrics", get(stats::for_prometheus))
        .route("/slack", get(slack::measure))
        .route("/gc", any(collect_all))
        .route("/metadata", get(meta).post(apply_meta).put(apply_meta));
    Router::new()
        .nest("/v1/client", routes)
        .route(muster_api::link::STORAGE_PATH, put(storage::serve))
        .route(
            agent_log::PATH,
            get(async |uri: Uri| agent_log::serve(&uri, std::future::pending())),
        )
        .with_state(RouteState { node, allocations })
}

pub(crate) fn is_local(node: &NodeContext, allocations: &Allocations, uri: &Uri) -> bool {
    let Some(route) = uri.path().strip_prefix("/v1/client/") else {
        return false;
    };
    if let Some(id) = route.split('/').find_map(|part| part.parse().ok()) {
        return allocations.contains(id);
    }
    let Query(query) = Query::<HashMap<String, String>>::try_from_uri(uri).unwrap_or_default();
    let named = query.get("node_id").filter(|id| !id.is_empty());
    named.is_none_or(|id| id.parse() == Ok(node.fingerprint.borrow().id))
}

struct HttpError(StatusCode, String);

impl HttpError {
    fn bad_request(message: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, message.to_string())
    }

    fn internal(message: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, message.to_string())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

impl From<TaskError> for HttpError {
    fn from(error: TaskError) -> Self {
        Self::bad_request(error)
    }
}

impl From<MetaError> for HttpError {
    fn from(error: MetaError) -> Self {
        match error {
            MetaError::TooLarge => Self::bad_request(error),
            MetaError::File(_) => Self::internal(error),
        }
    }
}

impl From<AccessError> for HttpError {
    fn from(error: AccessError) -> Self {
        let status = match error {
            AccessError::Escapes | AccessError::Secret(_) => StatusCode::FORBIDDEN,
            AccessError::Missing(_) => StatusCode::NOT_FOUND,
            AccessError::NotRegular(_) | AccessError::Io(..) => StatusCode::BAD_REQUEST,
        };
        Self(status, error.to_string())
    }
}

/// The allocation that a request's path names, which is known to be on this node.
struct Target {
    node: Arc<NodeContext>,
    allocations: Arc<Allocations>,
    id: AllocId,
}

impl FromRequestParts<RouteState> for Target {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, state: &RouteState) -> HttpResult<Self> {
        let path = Path::<String>::from_request_parts(parts, state).await;
        let Path(text) = path.map_err(HttpError::bad_request)?;
        let id = text.parse().ok();
        let unknown = || {
            HttpError(
                StatusCode::NOT_FOUND,
                format!("Unknown allocation {text:?}"),
            )
        };
        Ok(Self {
            id: (id.filter(|id| state.allocations.contains(*id))).ok_or_else(unknown)?,
            node: state.node.clone(),
            allocations: state.allocations.clone(),
        })
    }
}

impl Target {
    fn dir(&self) -> AllocDir {
        self.allocations.restore_directory(self.id);
        AllocDir::new(&self.node.config.alloc_dir, self.id)
    }

    /// `None` if the allocation has ended.
    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        let requests = self.allocations.requests(self.id)?;
        requests.send(request(reply)).await.ok()?;
        answer.await.ok()
    }

    async fn order(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<(), TaskError>>) -> Request,
    ) -> HttpResult {
        self.ask(request).await.ok_or(TaskError::NotRunning)??;
        Ok(Json(json!({"Index": 0})))
    }
}

/// A request's body. It is JSON whatever its content type says, and an empty one means the defaults.
struct JsonBody<T>(T);

impl<T: DeserializeOwned + Default, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = HttpError;

    async fn from_request(request: axum::extract::Request, state: &S) -> HttpResult<Self> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|error| HttpError(error.status(), error.body_text()))?;
        let invalid = |error| HttpError::bad_request(format!("cannot read the request: {error}"));
        let given = muster_model::json::from_body(&bytes).map_err(invalid)?;
        Ok(Self(given.unwrap_or_default()))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> HttpResult<T> + Send + 'static,
) -> HttpResult<T> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(HttpError::internal)?
}

async fn signal(target: Target, JsonBody(body): JsonBody<SignalRequest>) -> HttpResult {
    let SignalRequest {
        task,
        mut signal,
        reach,
    } = body;
    if signal.is_empty() {
        signal = "SIGKILL".into();
    }
    let task = Some(task).filter(|name| !name.is_empty());
    let request = |reply| Request::Signal {
        task,
        signal,
        reach,
        reply,
    };
    target.order(request).await
}

async fn restart(target: Target, JsonBody(body): JsonBody<RestartRequest>) -> HttpResult {
    let scope = match (body.task_name.is_empty(), body.all_tasks) {
        (true, true) => RestartScope::All,
        (true, false) => RestartScope::Running,
        (false, false) => RestartScope::Task(body.task_name),
        (false, true) => {
            return Err(HttpError::bad_request(
                "give TaskName or AllTasks, not both",
            ));
        }
    };
    target
        .order(|reply| Request::Restart { scope, reply })
        .await
}

async fn checks(target: Target) -> Json<Value> {
    Json(json!(target.ask(Request::Checks).await.unwrap_or_default()))
}

async fn collect_one(target: Target) -> HttpResult<()> {
    if target.allocations.collect(Some(target.id)).await {
        return Ok(());
    }
    Err(HttpError::bad_request(
        "the allocation has not ended, or its disk is still to be handed over, so it is not eligible for GC",
    ))
}

async fn collect_all(State(state): NodeState) {
    state.allocations.collect(None).await;
}

async fn meta(State(RouteState { node, .. }): NodeState) -> Json<NodeMeta> {
    let dynamic = node.dynamic_meta.changes();
    Json(NodeMeta {
        dynamic,
        meta: node.fingerprint.borrow().meta.to_tree(),
        configured: node.config.meta.clone(),
    })
}

async fn apply_meta(
    State(state): NodeState,
    JsonBody(body): JsonBody<NodeMetaRequest>,
) -> HttpResult<Json<NodeMeta>> {
    let changes = body.meta;
    if changes.is_empty() {
        return Err(HttpError::bad_request("missing required Meta object"));
    }
    if let Some(key) = changes.keys().find(|key| !is_meta_key(key)) {
        return Err(HttpError::bad_request(format!(
            "{key:?} is invalid; metadata keys must be valid dotted hcl identifiers"
        )));
    }
    let node = state.node.clone();
    blocking(move || {
        Ok(node
            .dynamic_meta
            .apply(changes, &node.config, &node.fingerprint)?)
    })
    .await?;
    Ok(meta(State(state)).await)
}

/// A key that `${meta.…}` can name.
fn is_meta_key(key: &str) -> bool {
    key.split('.').all(|part| {
        part.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && part
                .chars()
                .all(|c| c.is_alphanumeric() || "_-".contains(c))
    })
}

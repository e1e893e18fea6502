//! Access control for what an agent answers itself. Only servers know tokens, so they are asked.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use muster_api::identity::TOKEN_HEADER;
use muster_model::id::NodeId;

use super::roles::Roles;
use super::routes::ask_server;

/// `stale`, because an agent is looked into most when there is no leader.
const CHECK: &str = "/v1/acl/check/agent?stale";
/// How often the token of a stream is checked again.
const RECHECK: Duration = Duration::from_secs(10);

/// Middleware that requires agent:read of a GET, and agent:write of anything else.
pub(super) async fn agent(
    State(roles): State<Arc<Roles>>,
    request: Request,
    next: Next,
) -> Response {
    if roles.settings.has_acls() {
        let mut question = question(CHECK, &request);
        if request.method() != Method::GET {
            *question.method_mut() = Method::PUT;
        }
        let verdict = ask_server(roles, question).await;
        if !verdict.status().is_success() {
            return verdict;
        }
    }
    next.run(request).await
}

/// Ends once the servers say that a request's token no longer has agent:read.
pub(super) fn lapse(
    roles: &Arc<Roles>,
    request: &Request,
) -> impl Future<Output = ()> + Send + use<> {
    let (roles, (head, _)) = (Arc::downgrade(roles), question(CHECK, request).into_parts());
    async move {
        loop {
            tokio::time::sleep(RECHECK).await;
            let Some(roles) = roles.upgrade() else { return };
            if roles.settings.has_acls() {
                let question = Request::from_parts(head.clone(), Default::default());
                if ask_server(roles, question).await.status() == StatusCode::FORBIDDEN {
                    return;
                }
            }
        }
    }
}

/// Middleware for tasks' sockets. They need a token even without ACLs, since a task may have no other way to the API.
pub(super) async fn task(
    State(roles): State<Arc<Roles>>,
    request: Request,
    next: Next,
) -> Response {
    let verdict = ask_server(roles, question("/v1/acl/check/token", &request)).await;
    match verdict.status().is_success() {
        true => next.run(request).await,
        false => verdict,
    }
}

/// A request with the token of another.
fn question(path: &'static str, about: &Request) -> Request {
    let mut question = Request::default();
    *question.uri_mut() = Uri::from_static(path);
    for (name, value) in about.headers() {
        if name == TOKEN_HEADER || name == header::AUTHORIZATION {
            question.headers_mut().append(name, value.clone());
        }
    }
    question
}

/// So that a server knows which node was meant.
pub(super) fn addressed_to(node: NodeId, mut request: Request) -> Request {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or(""));
    if let Ok(uri) = format!("{path}?node_id={node}&{query}").parse() {
        *request.uri_mut() = uri;
    }
    request
}

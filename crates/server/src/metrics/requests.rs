//! Counts and times requests to the HTTP API.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;

use super::Meters;

/// The first segments of paths. Callers must not be able to make up labels.
const ROUTES: &str = "job jobs allocation allocations evaluation evaluations node nodes client \
    deployment deployments queue queues runs app apps namespace namespaces service services var vars \
    acl agent event operator scaling search status system validate";

/// Middleware, for [`axum::middleware::from_fn_with_state`].
pub(crate) async fn count(
    State(meters): State<Arc<Meters>>,
    request: Request,
    next: Next,
) -> Response {
    let first = request.uri().path().split('/').nth(2);
    let mut routes = ROUTES.split(' ');
    let route = routes.find(|it| Some(*it) == first).unwrap_or("other");
    let method = match *request.method() {
        Method::GET => "GET",
        Method::PUT | Method::POST => "PUT",
        Method::DELETE => "DELETE",
        _ => "other",
    };
    let mut pairs = request.uri().query().unwrap_or_default().split('&');
    let (blocks, began) = (pairs.any(|it| it.starts_with("index=")), Instant::now());
    let response = next.run(request).await;
    let status = response.status();
    let labels = [route, method, status.as_str()];
    meters.requests.with_label_values(&labels).inc();
    if !blocks {
        let times = meters.request_times.with_label_values(&[route, method]);
        times.observe(began.elapsed().as_secs_f64());
    }
    response
}

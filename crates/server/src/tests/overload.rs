//! More requests than a server takes on.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::Request;
use axum::response::Response;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use serde_json::json;
use tempfile::tempdir;
use tower::ServiceExt;

use super::nodes::FakeNode;
use super::{config, job};
use crate::{Load, Server};

type Underway = BoxFuture<'static, Result<Response, Infallible>>;

/// Takes a request as far as it goes without waiting.
async fn begin(server: &Server, request: Request<Body>) -> Underway {
    let mut answer = server.router().oneshot(request).boxed();
    assert!(futures::poll!(&mut answer).is_pending());
    answer
}

/// A write that sends so many bytes, and then never the rest.
fn stalled(bytes: usize) -> Request<Body> {
    let first = stream::iter([Ok::<_, Infallible>(Bytes::from(vec![b' '; bytes]))]);
    let body = Body::from_stream(first.chain(stream::pending()));
    Request::put("/v1/jobs").body(body).unwrap()
}

#[tokio::test]
async fn excess_is_turned_away_and_nodes_are_still_heard() {
    let directory = tempdir().unwrap();
    let mut config = config(directory.path());
    config.load = Load {
        reads: 1,
        writes: 2,
        body_bytes: 10_000,
    };
    let server = Server::start(config).await.unwrap();
    let write = async || {
        server
            .send("PUT", "/v1/jobs", json!({"Job": job("a")}))
            .await
    };

    let too_long = server.router().oneshot(stalled(10_001)).await;
    assert_eq!(too_long.unwrap().status(), 429);
    let mut underway = vec![begin(&server, stalled(9_990)).await];
    assert!(write().await.text.contains("too many bytes"));
    underway.push(begin(&server, stalled(1)).await);
    let refused = write().await;
    assert!(refused.text.contains("too many writes"), "{}", refused.text);
    assert_eq!(
        (refused.status, refused.header("retry-after")),
        (429, Some("1"))
    );

    let _node = FakeNode::join(&server).await;
    assert_eq!(server.get("/v1/nodes").await[0]["Status"], "ready");

    let blocking = Request::get("/v1/jobs?index=9999").body(Body::empty());
    underway.push(begin(&server, blocking.unwrap()).await);
    assert_eq!(server.send("GET", "/v1/jobs", "").await.status, 429);

    drop(underway);
    assert_eq!(write().await.status, 200);
    assert_eq!(server.send("GET", "/v1/jobs", "").await.status, 200);
}

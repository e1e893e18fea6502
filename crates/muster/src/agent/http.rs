//! The agent's HTTP port.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Accepting fails while the process is out of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a connection over the limit is kept, to be told so.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns after `stop`, once every connection is closed. A `limit` of zero is none.
pub(super) async fn serve(
    listener: TcpListener,
    router: Router,
    limit: usize,
    stop: CancellationToken,
) {
    let mut connections = JoinSet::new();
    // Each open connection holds a clone of its client's token.
    let mut tokens = HashMap::<IpAddr, Arc<()>>::new();
    let refusal = Router::new().fallback(move || async move {
        let message = format!(
            "more than {limit} connections from one address (limits.http_max_conns_per_client)"
        );
        (
            StatusCode::TOO_MANY_REQUESTS,
            [(header::CONNECTION, "close")],
            message,
        )
    });
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, client) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        while connections.try_join_next().is_some() {}
        tokens.retain(|_, token| Arc::strong_count(token) > 1);
        let token = tokens.entry(client.ip()).or_default();
        if limit == 0 || Arc::strong_count(token) <= limit {
            let (token, answering) = (token.clone(), answer(socket, router.clone()));
            connections.spawn(async move {
                answering.await;
                drop(token);
            });
        } else {
            let refusing = timeout(REFUSAL_TIMEOUT, answer(socket, refusal.clone()));
            connections.spawn(async { refusing.await.unwrap_or(()) });
        }
    }
    connections.shutdown().await;
}

/// A client that hangs up or speaks nonsense is no news.
async fn answer(socket: TcpStream, router: Router) {
    let _ = socket.set_nodelay(true);
    let _ = http1::Builder::new()
        .title_case_headers(true)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router))
        .with_upgrades()
        .await;
}

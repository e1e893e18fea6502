//! Followers learn the steady time from the leader, so that whichever leads next carries it on,
//! whatever its own wall clock says.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::routing::get;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use muster_api::link::{self, Purpose};
use muster_api::transport::{Socket, Transport};
use muster_model::time::Timestamp;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::clock::SteadyClock;
use crate::raft::{Cluster, Leader};

const PATH: &str = "/steady-time";
/// These calls also show the leader that it can be reached.
const INTERVAL: Duration = Duration::from_secs(2);
/// Without a reading, a server that came to lead would take its own clock's error for downtime.
const FIRST_INTERVAL: Duration = Duration::from_millis(50);
/// An answer that took longer would set the clock too far behind.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 32;

/// For the port on which other servers call. The answer is empty unless this server leads.
pub(crate) fn route(cluster: Arc<Cluster>, clock: Arc<SteadyClock>) -> Router {
    let answer = move || async move {
        let steady = clock.reading().filter(|_| cluster.leads());
        steady.map(|time| time.0.to_string()).unwrap_or_default()
    };
    Router::new().route(PATH, get(answer))
}

pub(crate) async fn follow(cluster: Arc<Cluster>, transport: Transport, clock: Arc<SteadyClock>) {
    let mut leaders = cluster.leader();
    loop {
        let leader = leaders.borrow_and_update().clone();
        if let Leader::There { address, term } = leader
            // A slow look-up of its name makes the answer no older.
            && let Some(socket) = dial_unless_replaced(&transport, &address, leaders.clone()).await
            && let Ok(Some(steady)) = timeout(ANSWER_TIMEOUT, ask(socket)).await
            && cluster.term() == term
        {
            clock.set(steady);
        }
        let pause = clock.reading().map_or(FIRST_INTERVAL, |_| INTERVAL);
        if let Ok(Err(_closed)) = timeout(pause, leaders.changed()).await {
            return;
        }
    }
}

async fn dial_unless_replaced(
    transport: &Transport,
    address: &str,
    mut leaders: watch::Receiver<Leader>,
) -> Option<Socket> {
    tokio::select! {
        socket = link::dial(transport, address, Purpose::Forward) => socket.ok(),
        _ = leaders.changed() => None,
    }
}

async fn ask(socket: Socket) -> Option<Timestamp> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await.ok()?;
    tokio::spawn(connection);
    let request = Request::get(PATH).body(Body::empty()).ok()?;
    let body = sender.send_request(request).await.ok()?.into_body();
    let text = to_bytes(Body::new(body), MAX_ANSWER_BYTES).await.ok()?;
    str::from_utf8(&text).ok()?.parse().ok().map(Timestamp)
}

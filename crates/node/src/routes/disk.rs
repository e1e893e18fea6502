//! `PUT /v1/client/allocation/:id/disk?heir=ID`: a pass, for the holder of that pair's token.

use std::convert::Infallible;
use std::io::{self, BufWriter, ErrorKind, Write};

use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use futures::StreamExt;
use muster_api::identity::hash_secret;
use muster_api::link::DiskGrant;
use muster_model::id::AllocId;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::{NodeState, RouteState};
use crate::alloc_dir::{AllocDir, MOVED};
use crate::disk::{CHUNKS_IN_FLIGHT, Inventory, PassRequest, TOKEN_HEADER, send};
use crate::files::Dir;

const MAX_REQUEST_BYTES: usize = 512 << 20;
const CHUNK_BYTES: usize = 256 << 10;

/// A destination that reads nothing for so long would keep a thread here.
const MAX_STALL: Duration = Duration::from_mins(5);

#[derive(Deserialize)]
pub(super) struct DiskQuery {
    heir: String,
}

pub(super) async fn serve(
    State(RouteState { node, allocations }): NodeState,
    Path(id): Path<String>,
    Query(query): Query<DiskQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Body, (StatusCode, String)> {
    let token = headers
        .get(TOKEN_HEADER)
        .map_or(&[][..], |token| token.as_bytes());
    let pair: Option<(AllocId, AllocId)> = id.parse().ok().zip(query.heir.parse().ok());
    let grant = pair.map(|(source, heir)| DiskGrant {
        key: hash_secret(node.secret.as_bytes()),
        source,
        heir,
    });
    let refusal = |status, problem: &dyn ToString| (status, problem.to_string());
    let grant = grant.filter(|grant| grant.accepts(token));
    let id = grant
        .ok_or_else(|| refusal(StatusCode::FORBIDDEN, &"the token is not for this disk"))?
        .source;

    let unreadable = |error: &dyn ToString| refusal(StatusCode::BAD_REQUEST, error);
    let body = to_bytes(body, MAX_REQUEST_BYTES)
        .await
        .map_err(|error| unreadable(&error))?;
    let pass_request =
        spawn_blocking(move || rmp_serde::from_slice::<PassRequest<Inventory>>(&body)).await;
    let pass_request = pass_request
        .map_err(|error| unreadable(&error))?
        .map_err(|error| unreadable(&error))?;
    if !pass_request.tasks.iter().all(|task| AllocDir::admits(task)) {
        return Err(unreadable(&"no task can have such a name"));
    }
    let is_final = allocations.has_stopped_writing(id);
    let root = Dir::open(AllocDir::new(&node.config.alloc_dir, id).root());
    let (root, is_final) = match (root, is_final) {
        (Err(error), _) if error.kind() != ErrorKind::NotFound => {
            return Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, &error));
        }
        (Ok(root), Some(is_final)) => (root, is_final),
        _ => {
            return Err(refusal(
                StatusCode::GONE,
                &"its node no longer has its directory",
            ));
        }
    };
    let has_moved = |root: &Dir| root.at(MOVED).exists();
    if has_moved(&root) {
        return Err(refusal(
            StatusCode::CONFLICT,
            &"the data has passed to a later allocation on its node",
        ));
    }

    let (sender, mut chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let (onward, mut sent) = mpsc::channel(1);
    spawn_blocking(move || {
        let is_intact = || allocations.has_stopped_writing(id).is_some() && !has_moved(&root);
        send(
            &root,
            pass_request,
            is_final,
            is_intact,
            BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender)),
        )
    });
    tokio::spawn(async move {
        while let Some(chunk) = chunks.recv().await
            && onward.send_timeout(chunk, MAX_STALL).await.is_ok()
        {}
    });
    let stream = futures::stream::poll_fn(move |context| sent.poll_recv(context));
    Ok(Body::from_stream(stream.map(Ok::<_, Infallible>)))
}

struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(bytes));
        sent.map(|()| bytes.len())
            .map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Turns requests away at the door, rather than let them pile up in memory and in the log.
//!
//! Heartbeats, reports and plans do not come through here, and so never wait behind more than
//! these few writes.

use std::sync::{Arc, Mutex};

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Error, Result};
use crate::Config;
use crate::locking::Lock;

pub(crate) struct Limits {
    reads: Semaphore,
    writes: Semaphore,
    body_bytes: Arc<Semaphore>,
    max_request_bytes: usize,
}

/// The bytes that one request holds. `None` once it has been denied more.
type Share = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

impl Limits {
    pub(crate) fn new(config: &Config) -> Self {
        let load = config.load;
        Self {
            reads: Semaphore::new(load.reads),
            writes: Semaphore::new(load.writes),
            body_bytes: Arc::new(Semaphore::new(load.body_bytes)),
            max_request_bytes: config.max_request_bytes,
        }
    }

    /// A longer body is refused before it is read any further.
    fn take_bytes(&self, count: usize) -> Option<OwnedSemaphorePermit> {
        let count = u32::try_from(count.min(self.max_request_bytes)).ok()?;
        self.body_bytes.clone().try_acquire_many_owned(count).ok()
    }
}

/// Middleware, for [`axum::middleware::from_fn_with_state`].
pub(super) async fn admit(
    State(limits): State<Arc<Limits>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let is_read = request.method() == Method::GET;
    let (slots, what) = match is_read {
        true => (&limits.reads, "reads"),
        false => (&limits.writes, "writes"),
    };
    let _slot = slots.try_acquire().map_err(|_| Error::overloaded(what))?;
    // These bodies pass through, or are taken one at a time.
    let path = request.uri().path();
    if is_read || path.starts_with("/v1/client/") || path == "/v1/operator/snapshot" {
        return Ok(next.run(request).await);
    }
    let too_much = || Error::overloaded("bytes of requests");
    let length = request.body().size_hint().exact();
    let known = length.map_or(0, |it| usize::try_from(it).unwrap_or(usize::MAX));
    let share = limits.take_bytes(known).ok_or_else(too_much)?;
    if length.is_some() {
        return Ok(next.run(request).await);
    }
    let share = Arc::new(Mutex::new(Some(share)));
    let request = request.map(|body| metered(body, limits.clone(), share.clone()));
    let response = next.run(request).await;
    let was_granted = share.locked().is_some();
    was_granted.then_some(response).ok_or_else(too_much)
}

/// Counts a body of unknown length as it arrives.
fn metered(body: Body, limits: Arc<Limits>, share: Share) -> Body {
    Body::from_stream(body.into_data_stream().map(move |piece| {
        let (piece, mut share) = (piece?, share.locked());
        let (Some(mut held), Some(more)) = (share.take(), limits.take_bytes(piece.len())) else {
            return Err(axum::Error::new("the server is overloaded"));
        };
        held.merge(more);
        *share = Some(held);
        Ok(piece)
    }))
}

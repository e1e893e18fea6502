//! `/v1/operator/snapshot`: saving the whole state, and putting it back.

use std::time::Duration;

use axum::http::{HeaderValue, header};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::call::{Call, done, read_at_most, with_index};
use super::{Error, Result};
use crate::duties::Restore;
use crate::raft::backup::{self, MAX_BACKUP_BYTES};

const UPLOAD_TIMEOUT: Duration = Duration::from_mins(10);

/// Built in memory, so that it works on a full disk, and because its digest goes first.
pub(super) async fn save(call: Call) -> Result<Response> {
    let state = call.state();
    let index = state.index();
    let encode = move || {
        let mut bytes = Vec::new();
        backup::write(&mut bytes, &state)?;
        let digest = format!("sha-256={}", STANDARD.encode(Sha256::digest(&bytes)));
        std::io::Result::Ok((bytes, digest))
    };
    let (bytes, digest) = call.compute(encode).await?.map_err(Error::refused)?;
    if bytes.len() > MAX_BACKUP_BYTES {
        return Err(Error::refused(format!(
            "the snapshot would have {} bytes, and at most {MAX_BACKUP_BYTES} can be restored; \
            collect garbage, or copy a stopped server's data directory",
            bytes.len()
        )));
    }
    let mut response = with_index(Response::new(bytes.into()), index);
    let headers = response.headers_mut();
    let binary = HeaderValue::from_static("application/octet-stream");
    headers.insert(header::CONTENT_TYPE, binary);
    headers.insert("digest", digest.try_into().map_err(Error::refused)?);
    Ok(response)
}

pub(super) async fn restore(mut call: Call) -> Result<Response> {
    let turn = call.api.restores.clone().try_reserve_owned();
    let turn = turn.map_err(|_| Error::overloaded("snapshots being restored"))?;
    let body = std::mem::take(call.request().body_mut());
    let upload = timeout(UPLOAD_TIMEOUT, read_at_most(body, MAX_BACKUP_BYTES)).await;
    let bytes = upload.map_err(|_| Error::bad_request("the snapshot did not arrive in time"))??;
    let checked = call.compute(|| backup::read(bytes.as_slice()).map(drop).map(|()| bytes));
    let unfit = |error| Error::bad_request(format!("cannot restore this snapshot: {error}"));
    let backup = checked.await?.map_err(unfit)?;
    let (reply, outcome) = oneshot::channel();
    turn.send(Restore { backup, reply });
    Ok(done(&outcome.await.map_err(|_| Error::outcome_unknown())??))
}

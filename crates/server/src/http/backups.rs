//! `/v1/operator/snapshot`: saving the whole state, and putting it back.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::{TryStreamExt, stream};
use ring::digest::{Context, SHA256};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::call::{Call, done, with_index};
use super::{Error, Result};
use crate::duties::Restore;
use crate::raft::StageError;
use crate::raft::WriteError;
use crate::raft::backup::{self, Export};

/// A transfer may take any time, but is given up once no byte has moved for this long.
const MAX_STALL: Duration = Duration::from_mins(2);
const PIECE_BYTES: usize = 256 << 10;
const PIECES_IN_FLIGHT: usize = 4;

/// The digest goes before the body, so the state is encoded twice. That takes no room on the
/// disk, which may be full, and next to none in memory.
pub(super) async fn save(call: Call) -> Result<Response> {
    let state = call.state();
    let index = state.index();
    let cluster = call.api.cluster.clone();
    let measure = move || {
        let export = Export::take(&cluster, &state)?;
        let mut measure = Measure {
            digest: Context::new(&SHA256),
            bytes: 0,
        };
        export.write(&mut measure).map(|()| (export, measure))
    };
    let (export, measure) = call.compute(measure).await?.map_err(Error::refused)?;
    let (sender, mut pieces) = mpsc::channel(PIECES_IN_FLIGHT);
    // If this fails, the body is shorter than its length, which tells the caller.
    spawn_blocking(move || export.write(BufWriter::with_capacity(PIECE_BYTES, Download(sender))));
    let pieces =
        stream::poll_fn(move |cx| pieces.poll_recv(cx).map(|piece| piece.map(io::Result::Ok)));

    let mut response = with_index(Response::new(Body::from_stream(pieces)), index);
    let headers = response.headers_mut();
    let binary = HeaderValue::from_static("application/octet-stream");
    let digest = format!("sha-256={}", STANDARD.encode(measure.digest.finish()));
    headers.insert(header::CONTENT_TYPE, binary);
    headers.insert(header::CONTENT_LENGTH, measure.bytes.into());
    headers.insert("digest", digest.try_into().map_err(Error::refused)?);
    Ok(response)
}

struct Measure {
    digest: Context,
    bytes: usize,
}

impl Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.digest.update(bytes);
        self.bytes += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Feeds a response's body from a thread that may block.
struct Download(mpsc::Sender<Vec<u8>>);

impl Write for Download {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = Handle::current().block_on(self.0.send_timeout(bytes.to_vec(), MAX_STALL));
        sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) async fn restore(mut call: Call) -> Result<Response> {
    let turn = call.api.restores.clone().try_reserve_owned();
    let turn = turn.map_err(|_| Error::overloaded("snapshots being restored"))?;
    let (force, body) = (
        call.flag("force")?,
        std::mem::take(call.request().body_mut()),
    );
    let mut file = receive(body, &call.api.config.data_dir).await?;
    let read = move || {
        file.rewind()?;
        backup::read(&file).map(|state| (file, state))
    };
    let unfit = |problem| Error::bad_request(format!("cannot restore this snapshot: {problem}"));
    let read = call.compute(read).await?;
    let (file, state) = read.map_err(|error| unfit(error.to_string()))?;
    if !force && let Err(problem) = call.api.config.keyring.check_opens(&state) {
        return Err(unfit(format!(
            "{problem}. Add that key to the file on every server. If it is lost, -force restores the rest"
        )));
    }
    let staged = call.api.cluster.stage(file, state).await;
    let backup = staged.map_err(|error| match error {
        StageError::Write(WriteError::NoLeader) => Error::no_leader(),
        error => Error::refused(error),
    })?;
    let (reply, outcome) = oneshot::channel();
    turn.send(Restore { backup, reply });
    Ok(done(&outcome.await.map_err(|_| Error::outcome_unknown())??))
}

/// Puts the upload into a file without a name, of which a crash leaves nothing.
async fn receive(body: Body, directory: &Path) -> Result<File> {
    let unwritable = |error| {
        let directory = directory.display();
        Error::refused(format!("cannot keep the snapshot in {directory}: {error}"))
    };
    let stalled = |_| {
        let message = format!("no more of the snapshot has arrived for {MAX_STALL:?}");
        Error::new(StatusCode::REQUEST_TIMEOUT, message)
    };
    let mut file = tokio::fs::File::from(tempfile::tempfile_in(directory).map_err(unwritable)?);
    let mut pieces = body.into_data_stream();
    loop {
        let piece = timeout(MAX_STALL, pieces.try_next())
            .await
            .map_err(stalled)?;
        let Some(piece) = piece.map_err(Error::bad_request)? else {
            file.flush().await.map_err(unwritable)?;
            return Ok(file.into_std().await);
        };
        file.write_all(&piece).await.map_err(unwritable)?;
    }
}

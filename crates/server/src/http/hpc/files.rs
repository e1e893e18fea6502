//! `/v1/client/fs/` for an allocation in a batch system, whose dispatcher reads the files.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::{Either, pending};
use futures::{StreamExt, stream};
use muster_api::view::FileInfo;
use muster_backend::{Chunk, Dispatcher, Start, TaskPath};
use muster_model::allocation::Allocation;
use muster_model::dispatch::Phase;
use muster_model::id::AllocId;
use muster_state::State;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::access::{Caller, Rule};
use crate::http::call::Call;
use crate::http::{Api, Error, Result};

const CHUNK_BYTES: usize = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// Each look at a quiet file may be a command over ssh, so the pauses grow long.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// An empty frame this often keeps proxies from closing a quiet stream.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// `route` is the word after `fs/`. The caller is known to keep to `rule`.
pub(in crate::http) async fn answer(
    call: Call,
    allocation: &Allocation,
    route: &str,
    rule: Rule<'static>,
) -> Result<Response> {
    let path = match route {
        "logs" => log_path(&call, allocation)?,
        "ls" | "stat" | "cat" | "readat" | "stream" => inner_path(call.text("path").unwrap_or(""))?,
        _ => {
            let pool = call.state().pool_of(allocation).to_owned();
            return Err(Error::bad_request(format!(
                "the allocation is in {pool:?}, a batch system's pool, where only its files and logs can be reached"
            )));
        }
    };
    let file = File {
        api: call.api.clone(),
        allocation: allocation.id(),
        path,
    };
    match route {
        "ls" => return Ok(call.json(&file.list(&file.path).await?)),
        "stat" => return Ok(call.json(&file.describe().await?)),
        _ => (),
    }
    let is_stream = matches!(route, "logs" | "stream");
    let offset = call.parsed("offset")?.unwrap_or(0);
    let mut reader = Reader {
        start: match call.text("origin") {
            None | Some("start") => Start::After(offset),
            Some("end") => Start::BeforeEnd(offset),
            Some(_) => return Err(Error::bad_request("origin must be start or end")),
        },
        left: (call.parsed::<i64>("limit")?).and_then(|it| it.try_into().ok().filter(|it| *it > 0)),
        follows: is_stream && call.flag_or("follow", route == "stream")?,
        is_framed: is_stream && !call.flag("plain")?,
        is_complete: false,
        file,
    };
    // Failures have a status only before the answer has begun.
    let first = match reader.read().await {
        Ok(data) => data.map(|data| Ok(reader.frame(data))),
        Err(_) if reader.follows && route == "logs" => None,
        Err(error) if error.kind() == ErrorKind::NotFound && route == "logs" => {
            let task = call.text("task").unwrap_or_default();
            let message = format!("task {task:?} not started yet. No logs available");
            return Err(Error::new(StatusCode::NOT_FOUND, message));
        }
        Err(error) => return Err(refusal(&reader.file.path, &error)),
    };
    let kind = match reader.is_framed {
        true => "application/json",
        false => "text/plain; charset=utf-8",
    };
    let rest = stream::unfold(Some(reader), async |reader| {
        let mut reader = reader?;
        let piece = reader.next().await?;
        let reader = piece.is_ok().then_some(reader);
        Some((piece, reader))
    });
    let lapse = call.lapse(move |it: &Caller, state: &State| it.may(state, "", rule));
    let lapse = lapse.map_or(Either::Right(pending()), Either::Left);
    let stopping = call.api.stopping.clone().cancelled_owned();
    let pieces = stream::iter(first)
        .chain(rest)
        .take_until(lapse)
        .take_until(stopping);
    // A task chooses what its files hold, so no browser may take them for a page.
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

fn log_path(call: &Call, allocation: &Allocation) -> Result<String> {
    let task = (call.text("task")).ok_or_else(|| Error::bad_request("must provide task name"))?;
    let Some(kind @ ("stdout" | "stderr")) = call.text("type") else {
        return Err(Error::bad_request("must provide log type (stdout/stderr)"));
    };
    match allocation.group().task(task) {
        Some(_) => Ok(format!("alloc/logs/{task}.{kind}.0")),
        None => Err(Error::bad_request(format!("unknown task name {task:?}"))),
    }
}

fn inner_path(given: &str) -> Result<String> {
    if given.len() > MAX_PATH_BYTES || given.contains('\0') {
        let rule = format!("a path has at most {MAX_PATH_BYTES} bytes, and no NUL");
        return Err(Error::bad_request(rule));
    }
    let forbidden = |message: &str| Error::new(StatusCode::FORBIDDEN, message);
    let mut parts = Vec::new();
    for part in given.split('/') {
        match part {
            "" | "." => (),
            ".." if parts.is_empty() => return Err(forbidden("Path escapes the alloc directory")),
            ".." => parts.truncate(parts.len() - 1),
            _ => parts.push(part),
        }
    }
    match parts[..] {
        [task, "secrets", ..] if task != "alloc" => {
            Err(forbidden("Reading secret file prohibited"))
        }
        _ => Ok(parts.join("/")),
    }
}

fn refusal(path: &str, error: &io::Error) -> Error {
    let status = match error.kind() {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        ErrorKind::InvalidInput | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::BAD_GATEWAY,
    };
    Error::new(status, format!("cannot read {path:?}: {error}"))
}

struct File {
    api: Arc<Api>,
    allocation: AllocId,
    path: String,
}

impl File {
    fn locate(&self, path: &str) -> io::Result<(&dyn Dispatcher, TaskPath)> {
        let record = self
            .api
            .store
            .state()
            .dispatches()
            .of(self.allocation)
            .cloned();
        let missing = || io::Error::new(ErrorKind::NotFound, "the allocation has no directory");
        let record = record.ok_or_else(missing)?;
        let system = self.api.config.backends.dispatcher(&record.system);
        let system =
            system.ok_or_else(|| io::Error::other("its batch system is not configured"))?;
        let (allocation, path) = (self.allocation, path.to_owned());
        Ok((
            system,
            TaskPath {
                record,
                allocation,
                path,
            },
        ))
    }

    async fn list(&self, path: &str) -> Result<Vec<FileInfo>> {
        let (system, directory) = self.locate(path).map_err(|it| refusal(path, &it))?;
        let mut entries = system
            .list(&directory)
            .await
            .map_err(|it| refusal(path, &it))?;
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    async fn describe(&self) -> Result<FileInfo> {
        let (parent, name) = self.path.rsplit_once('/').unwrap_or(("", &self.path));
        let mut entries = self.list(parent).await?.into_iter();
        if name.is_empty() {
            return Ok(FileInfo {
                name: self.allocation.to_string(),
                is_dir: true,
                ..FileInfo::default()
            });
        }
        let entry = entries.find(|entry| entry.name == name);
        entry.ok_or_else(|| refusal(&self.path, &ErrorKind::NotFound.into()))
    }

    /// Whether nothing writes to it any more.
    fn is_final(&self) -> bool {
        let state = self.api.store.state();
        match state.dispatches().of(self.allocation) {
            Some(record) => record.phase == Phase::Ended,
            None => (state.allocations().get(self.allocation)).is_none_or(|it| it.has_ended()),
        }
    }
}

struct Reader {
    file: File,
    start: Start,
    /// Of the bytes that were asked for.
    left: Option<usize>,
    follows: bool,
    /// JSON frames rather than bare bytes.
    is_framed: bool,
    /// All that will be sent has been read.
    is_complete: bool,
}

impl Reader {
    /// `None` at the end of the file.
    async fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let is_last_look = !self.follows || self.file.is_final();
        let most = self.left.map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES));
        let read = match self.file.locate(&self.file.path) {
            Ok((system, file)) => system.read(&file, self.start, most).await,
            Err(error) => Err(error),
        };
        let Chunk { offset, data } = read.inspect_err(|error| {
            if error.kind() == ErrorKind::NotFound {
                self.is_complete = is_last_look;
                // All of a file that appears later is news.
                if let Start::BeforeEnd(_) = self.start {
                    self.start = Start::After(0);
                }
            }
        })?;
        self.start = Start::After(offset + data.len() as u64);
        self.left = self.left.map(|left| left.saturating_sub(data.len()));
        self.is_complete = (is_last_look && data.is_empty()) || self.left == Some(0);
        Ok(Some(data).filter(|data| !data.is_empty()))
    }

    fn frame(&self, data: Vec<u8>) -> Vec<u8> {
        match (self.is_framed, self.start) {
            (true, Start::After(offset)) => {
                let (data, file) = (BASE64_STANDARD.encode(data), &self.file.path);
                format!(
                    "{}\n",
                    json!({"Data": data, "File": file, "Offset": offset})
                )
                .into()
            }
            _ => data,
        }
    }

    /// Whoever follows a file waits out failures to read it.
    async fn next(&mut self) -> Option<io::Result<Vec<u8>>> {
        let (began, mut pause) = (Instant::now(), SHORTEST_PAUSE);
        loop {
            if !self.is_complete {
                match self.read().await {
                    Ok(Some(data)) => return Some(Ok(self.frame(data))),
                    Err(error) if !self.follows => return Some(Err(error)),
                    _ => (),
                }
            }
            // Nomad's CLI reads frames, and spins if the streams that it follows come to an end.
            let stays_open = self.follows && self.is_framed && self.left != Some(0);
            if self.is_complete && !stays_open {
                return None;
            }
            if self.is_framed && began.elapsed() > KEEP_ALIVE {
                return Some(Ok(b"{}\n".into()));
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

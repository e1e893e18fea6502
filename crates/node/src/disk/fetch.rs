//! Asking another node for passes until one is final: ahead of time, after breaks, and for as long as that node is up.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{Request, Response, StatusCode, header};
use bytes::{Buf, Bytes};
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use muster_api::link::DiskSource;
use muster_model::allocation::Allocation;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::{Instant, interval_at, timeout};

use super::frames::StreamError;
use super::receive::ReceiveError;
use super::{CHUNKS_IN_FLIGHT, PassProgress, PassRequest, Staging, TOKEN_HEADER};
use crate::Cause;
use crate::alloc_dir::AllocDir;
use crate::context::NodeContext;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A source sends something every second unless it waits for its own disk.
const MAX_SILENCE: Duration = Duration::from_mins(1);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// A pass ahead that takes longer leaves enough changes behind to be worth another.
const QUICK_PASS: Duration = Duration::from_secs(1);
const MAX_PASSES_AHEAD: u32 = 3;
const MAX_REFUSAL_BYTES: usize = 1024;

#[derive(Clone, PartialEq)]
pub(crate) struct FetchTarget {
    pub(crate) source: DiskSource,
    /// The predecessors have ended, so the source is the right one and should have stopped writing.
    pub(crate) settled: bool,
}

pub(crate) enum FetchEvent {
    /// What has crossed the network so far.
    Moving { files: u64, bytes: u64 },
    /// Nothing more is gained by the predecessor's running on.
    CopiedAhead,
    /// It is being tried again.
    Interrupted(PassError),
    /// All is staged and synced. `last_bytes` of `bytes` were sent after the predecessor's end.
    Arrived {
        files: usize,
        bytes: u64,
        last_bytes: u64,
        relayed: bool,
    },
    /// The source's node is down. It may still have the data.
    Unavailable(String),
    /// The source's node says that it no longer has the data.
    Gone(String),
    /// This node cannot store it.
    Failed(StagingError),
}

pub(crate) struct Fetch {
    node: Arc<NodeContext>,
    replacement: Allocation,
    files: u64,
    bytes: u64,
    last_bytes: u64,
    /// The last pass went through a server.
    relayed: bool,
    /// The last pass was direct and broke, so the next tries a server.
    avoids_direct: bool,
}

/// Why one pass did not bring the whole disk.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PassError {
    #[error("its tasks are still running")]
    StillRunning,
    #[error("no server can be reached")]
    NoServer,
    #[error("its node does not answer")]
    Silent,
    #[error("the connection broke: {0}")]
    Broken(hyper::Error),
    #[error(transparent)]
    Unreachable(Cause),
    /// With the source's own words.
    #[error("{0}")]
    Refused(String),
    /// The source says that it no longer has the data.
    #[error("{0}")]
    Gone(String),
    #[error(transparent)]
    Stream(StreamError),
}

/// A failure on this node, which no further pass would mend.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StagingError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Encode(#[from] rmp_serde::encode::Error),
    #[error(transparent)]
    Panicked(#[from] JoinError),
    #[error(transparent)]
    Cancelled(#[from] watch::error::RecvError),
}

impl Fetch {
    pub(crate) fn new(node: Arc<NodeContext>, replacement: Allocation) -> Self {
        Self {
            node,
            replacement,
            files: 0,
            bytes: 0,
            last_bytes: 0,
            relayed: false,
            avoids_direct: false,
        }
    }

    pub(crate) async fn run<F: Future<Output = ()>>(
        mut self,
        target: watch::Receiver<FetchTarget>,
        report: impl Fn(FetchEvent) -> F,
    ) {
        let end = self.fetch_until_final(target, &report).await;
        report(end.unwrap_or_else(FetchEvent::Failed)).await;
    }

    async fn fetch_until_final<F: Future<Output = ()>>(
        &mut self,
        mut watched: watch::Receiver<FetchTarget>,
        report: &impl Fn(FetchEvent) -> F,
    ) -> Result<FetchEvent, StagingError> {
        let path = AllocDir::new(&self.node.config.alloc_dir, self.replacement.id()).staging();
        let mut staging = spawn_blocking(move || Staging::open(&path)).await??;
        let migrate_timeout = self.replacement.group().ephemeral_disk().migrate_timeout();
        let (mut passes_ahead, mut retry) = (0, FIRST_RETRY);
        // The allocation of which the staged copy is a final one, and since when its node has been down and silent.
        let (mut whole, mut stalled) = (None, None);
        loop {
            let FetchTarget { source, settled } = watched.borrow_and_update().clone();
            let is_whole = whole == Some(source.allocation);
            if settled && is_whole {
                return Ok(FetchEvent::Arrived {
                    files: staging.inventory.len(),
                    bytes: self.bytes,
                    last_bytes: self.last_bytes,
                    relayed: self.relayed,
                });
            }
            if !settled && (is_whole || passes_ahead >= MAX_PASSES_AHEAD) {
                report(FetchEvent::CopiedAhead).await;
                watched.changed().await?;
                continue;
            }
            let (began, progress) = (Instant::now(), Arc::new(PassProgress::default()));
            let result;
            (staging, result) = self.pass(staging, &source, &progress, report).await?;
            let (is_final, files, bytes) = (
                progress.is_final.load(Relaxed),
                progress.files.load(Relaxed),
                progress.bytes.load(Relaxed),
            );
            self.files += files;
            self.bytes += bytes;
            self.last_bytes += if is_final { bytes } else { 0 };
            whole = (is_final && result.is_ok()).then_some(source.allocation);
            let problem = match result {
                Ok(()) if is_final => continue,
                Ok(()) if !settled => {
                    passes_ahead += if began.elapsed() < QUICK_PASS {
                        MAX_PASSES_AHEAD
                    } else {
                        1
                    };
                    continue;
                }
                Ok(()) => PassError::StillRunning,

                Err(PassError::Gone(problem)) if settled => return Ok(FetchEvent::Gone(problem)),
                Err(problem) => problem,
            };
            if is_final && files + bytes > 0 {
                (stalled, retry) = (Some(Instant::now()), FIRST_RETRY);
            }
            // The node may have come back during the pass.
            let is_up = source.is_up || watched.borrow().source.is_up;
            if is_up {
                stalled = None;
            }
            if !settled {
                // The predecessor is not kept running for a copy that does not work.
                report(FetchEvent::CopiedAhead).await;
            } else if !is_up
                && stalled.get_or_insert(began).elapsed() >= migrate_timeout.to_duration()
            {
                return Ok(FetchEvent::Unavailable(format!(
                    "its node is down, and nothing came within the migrate_timeout of {migrate_timeout}: {problem}"
                )));
            } else {
                report(FetchEvent::Interrupted(problem)).await;
            }
            let _ = timeout(retry, watched.changed()).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    async fn pass<F: Future<Output = ()>>(
        &mut self,
        staging: Staging,
        source: &DiskSource,
        progress: &Arc<PassProgress>,
        report: &impl Fn(FetchEvent) -> F,
    ) -> Result<(Staging, Result<(), PassError>), StagingError> {
        let tasks = self
            .replacement
            .group()
            .tasks
            .iter()
            .map(|task| task.name.clone())
            .collect();
        let encode = move || {
            (
                rmp_serde::to_vec_named(&PassRequest {
                    tasks,
                    inventory: &staging.inventory,
                }),
                staging,
            )
        };
        let (pass_request, mut staging) = spawn_blocking(encode).await?;
        let body = match self.ask(source, pass_request?.into()).await {
            Ok(body) => body,
            Err(error) => return Ok((staging, Err(error))),
        };
        let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let silence = self.silence();
        let feed = async move {
            let mut body = body.into_data_stream();
            while let Ok(Some(Ok(chunk))) = timeout(silence, body.next()).await
                && sender.send(chunk).await.is_ok()
            {}
        };
        let report_progress = async {
            let mut ticks = interval_at(Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
            loop {
                ticks.tick().await;
                let (files, bytes) = (
                    self.files + progress.files.load(Relaxed),
                    self.bytes + progress.bytes.load(Relaxed),
                );
                report(FetchEvent::Moving { files, bytes }).await;
            }
        };
        let shared = progress.clone();
        let receive = spawn_blocking(move || {
            (
                staging.receive(Chunks(chunks, Bytes::new()), &shared),
                staging,
            )
        });
        let (received, staging) = tokio::select! {
            received = receive => received?,
            ((), never) = futures::future::join(feed, report_progress) => never,
        };
        self.avoids_direct = received.is_err() && !self.relayed;
        match received {
            Ok(()) => Ok((staging, Ok(()))),
            Err(ReceiveError::Stream(error)) => Ok((staging, Err(PassError::Stream(error)))),
            Err(ReceiveError::Disk(error)) => Err(error.into()),
        }
    }

    fn silence(&self) -> Duration {
        let migrate_timeout = self.replacement.group().ephemeral_disk().migrate_timeout();
        migrate_timeout
            .to_duration()
            .clamp(CONNECT_TIMEOUT, MAX_SILENCE)
    }

    /// Straight from the source if it can be reached, or else through a server.
    async fn ask(&mut self, source: &DiskSource, pass_request: Bytes) -> Result<Body, PassError> {
        let request = || {
            Request::put(format!(
                "/v1/client/allocation/{}/disk?heir={}",
                source.allocation,
                self.replacement.id()
            ))
            .header(header::HOST, &source.address)
            .header(TOKEN_HEADER, source.token.as_bytes())
            .body(Body::from(pass_request.clone()))
            .map_err(|error| PassError::Unreachable(error.into()))
        };
        let direct = async {
            let dialled = timeout(
                CONNECT_TIMEOUT,
                self.node.config.transport.dial_node(&source.address),
            )
            .await;
            let socket = dialled
                .map_err(io::Error::from)
                .flatten()
                .map_err(|error| PassError::Unreachable(error.into()))?;
            exchange(socket, request()?).await
        };
        let relayed = async {
            let tunnel = self
                .node
                .tunnel
                .borrow()
                .clone()
                .ok_or(PassError::NoServer)?;
            tunnel
                .forward(request()?)
                .await
                .map_err(|error| PassError::Unreachable(error.into()))
        };
        let has_server = self.node.tunnel.borrow().is_some();
        let direct = match self.avoids_direct && has_server {
            true => None,
            false => self.answer(direct).await.ok(),
        };
        let (answer, is_relayed) = match direct {
            Some(body) => (Ok(body), false),
            None => (self.answer(relayed).await, true),
        };
        (self.relayed, self.avoids_direct) = (is_relayed, false);
        answer
    }

    async fn answer(
        &self,
        asking: impl Future<Output = Result<Response<Body>, PassError>>,
    ) -> Result<Body, PassError> {
        let answered = async {
            let response = asking.await?;
            let status = response.status();
            if status == StatusCode::OK {
                return Ok(response.into_body());
            }
            let reason = to_bytes(response.into_body(), MAX_REFUSAL_BYTES)
                .await
                .unwrap_or_default();
            let reason = String::from_utf8_lossy(&reason).into_owned();
            Err(if status == StatusCode::GONE {
                PassError::Gone(reason)
            } else {
                PassError::Refused(reason)
            })
        };
        let answered = timeout(self.silence(), answered).await;
        answered.unwrap_or(Err(PassError::Silent))
    }
}

/// One request on a socket that the cluster's transport has opened, and so has authenticated.
async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> Result<Response<Body>, PassError> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(PassError::Broken)?;
    // It ends when the answer is read or dropped.
    tokio::spawn(connection);
    let response = sender.send_request(request).await;
    Ok(response.map_err(PassError::Broken)?.map(Body::new))
}

/// What has arrived, and the rest of the chunk that is being read.
struct Chunks(mpsc::Receiver<Bytes>, Bytes);

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            match self.0.blocking_recv() {
                Some(chunk) => self.1 = chunk,
                None => return Ok(0),
            }
        }
        (&mut self.1).reader().read(buffer)
    }
}

//! Takes each request to the server that can answer it, which is nearly always the leader.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::future::FusedFuture;
use futures::{FutureExt, StreamExt, stream};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use muster_api::agent_log::{self, Target};
use muster_api::link::{self, Purpose};
use muster_api::transport::Transport;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::call::{KNOWN_LEADER, LAST_CONTACT};
use super::error::Error;
use crate::locking::Lock;
use crate::raft::LEADER_TIMEOUT;
use crate::raft::{Cluster, Leader};

/// How long an answer may still come from a server that has ceased to lead.
const LATE_ANSWER: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(100);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// Servers may briefly disagree about who leads.
const MAX_HOPS: u32 = 4;
const HOPS: HeaderName = HeaderName::from_static("x-muster-hops");

/// What any server can tell from its own copy of the state, by the first segment of the path.
const READ_FROM_STATE: &str = "acl allocation allocations deployment deployments evaluation \
    evaluations event job jobs namespace namespaces node nodes operator scaling service services \
    var vars";
/// The exceptions, by the last: these ask a node, the planner or the other servers, or may make a key.
const ASKED_OF_THE_LEADER: [&str; 5] = ["checks", "cheapest", "health", "keys", "why"];

pub(crate) struct Forwarder {
    cluster: Arc<Cluster>,
    transport: Transport,
    /// Connections to one leader in one term. Those from before a partition may only look alive.
    idle: Mutex<(Option<Leader>, Vec<SendRequest<Body>>)>,
    /// The writes that this server has taken on as the leader.
    writing: TaskTracker,
    stopping: CancellationToken,
}

enum Attempt {
    Answered(Response),
    /// Nothing came of it, and it can be made again.
    Returned(Box<Request>),
    /// A write may or may not have taken effect.
    Lost,
}

/// Middleware, for [`axum::middleware::from_fn_with_state`].
pub(super) async fn route(
    State(all): State<Arc<Forwarder>>,
    request: Request,
    next: Next,
) -> Response {
    let response = find_answer(&all, request, next).await;
    let is_unavailable = response.status() == StatusCode::SERVICE_UNAVAILABLE;
    match is_unavailable.then(|| all.cluster.failure()).flatten() {
        Some(reason) => Error::log_failed(&reason).into_response(),
        None => response,
    }
}

async fn find_answer(all: &Forwarder, request: Request, next: Next) -> Response {
    let cluster = &all.cluster;
    if (cluster.is_alone() && cluster.leads()) || is_about_this_server(request.uri()) {
        return next.run(request).await;
    }
    if may_be_stale(&request) && cluster.staleness().is_some() {
        let mut response = next.run(request).await;
        let age = cluster.staleness().unwrap_or_default().as_millis();
        let known = HeaderValue::from_static(match cluster.leader_address() {
            Some(_) => "true",
            None => "false",
        });
        let headers = response.headers_mut();
        headers.insert(LAST_CONTACT, u64::try_from(age).unwrap_or(u64::MAX).into());
        headers.insert(KNOWN_LEADER, known);
        return response;
    }
    // Boxed, so that the common paths above do not pay for its size.
    Box::pin(all.deliver(request, next)).await.into_response()
}

fn is_about_this_server(uri: &Uri) -> bool {
    let path = uri.path();
    path.starts_with("/v1/status/")
        // Only the leader has connections to nodes.
        || (path == agent_log::PATH && !matches!(agent_log::target(uri), Ok(Target::Node(_))))
        || ["/v1/regions", "/v1/agent/members", "/v1/agent/join"].contains(&path)
        || (path == "/v1/operator/raft/configuration" && asks_for_stale(uri))
}

fn asks_for_stale(uri: &Uri) -> bool {
    let mut parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    parameters.any(|(name, value)| name == "stale" && ["", "1", "true"].contains(&&*value))
}

fn may_be_stale(request: &Request) -> bool {
    let path = request.uri().path().trim_end_matches('/');
    let (first, last) = (path.split('/').nth(2), path.rsplit('/').next());
    request.method() == Method::GET
        && asks_for_stale(request.uri())
        && READ_FROM_STATE.split(' ').any(|it| Some(it) == first)
        && !ASKED_OF_THE_LEADER.iter().any(|it| Some(*it) == last)
}

/// A read has no effect and no body, so it can be asked again of the next leader.
fn copy_of_read(request: &Request) -> Option<Request> {
    (request.method() == Method::GET).then(|| {
        let mut copy = Request::new(Body::empty());
        *copy.uri_mut() = request.uri().clone();
        *copy.headers_mut() = request.headers().clone();
        *copy.extensions_mut() = request.extensions().clone();
        copy
    })
}

/// Makes a blocking query answer at once.
fn stop_waiting(request: &mut Request) {
    let uri = request.uri();
    let parameters = uri.query().unwrap_or_default().split('&');
    let kept: Vec<_> = parameters.filter(|it| !it.starts_with("index=")).collect();
    if let Ok(uri) = format!("{}?{}", uri.path(), kept.join("&")).parse() {
        *request.uri_mut() = uri;
    }
}

impl Forwarder {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        transport: Transport,
        stopping: CancellationToken,
    ) -> Self {
        let writing = TaskTracker::new();
        writing.close();
        Self {
            cluster,
            transport,
            idle: Mutex::default(),
            writing,
            stopping,
        }
    }

    /// Ends once no write is under way here.
    pub(crate) async fn settled(&self) {
        self.writing.wait().await;
    }

    async fn deliver(&self, mut request: Request, next: Next) -> Result<Response, Error> {
        let (mut leader, mut deadline) = (self.cluster.leader(), None);
        loop {
            let (current, is_stopping) = (
                leader.borrow_and_update().clone(),
                self.stopping.is_cancelled(),
            );
            if is_stopping {
                stop_waiting(&mut request);
            }
            let (spare, began) = (copy_of_read(&request), Instant::now());
            let may_block = spare.is_some() && !is_stopping;
            let given_up = async {
                tokio::select! {
                    () = next_change(leader.clone()) => {}
                    () = self.stopping.cancelled(), if may_block => {}
                }
            };
            let attempt = match &current {
                Leader::Unknown => Attempt::Returned(request.into()),
                Leader::Here(_) => self.answer_here(request, next.clone(), given_up).await,
                Leader::There { address, .. } => {
                    self.send(&current, address, request, given_up).await
                }
            };
            // A query that blocked for minutes has had its leader all that time.
            if matches!(attempt, Attempt::Lost) && began.elapsed() > LEADER_TIMEOUT {
                deadline = None;
            }
            request = match (attempt, spare) {
                (Attempt::Answered(response), _) if matches!(current, Leader::There { .. }) => {
                    return Ok(ended_with_the_leader(response, leader.clone()));
                }
                (Attempt::Answered(response), _) => return Ok(response),
                (Attempt::Returned(request), _) => *request,
                (Attempt::Lost, Some(spare)) => spare,
                (Attempt::Lost, None) => return Err(Error::outcome_unknown()),
            };
            tokio::select! {
                biased;
                () = sleep_until(*deadline.get_or_insert_with(|| Instant::now() + LEADER_TIMEOUT)) => {
                    return Err(Error::no_leader());
                }
                () = next_change(leader.clone()) => {}
                () = self.stopping.cancelled(), if current == Leader::Unknown => {
                    return Err(Error::no_leader());
                }
                () = sleep(RETRY), if current != Leader::Unknown => {}
            }
        }
    }

    async fn answer_here(&self, request: Request, next: Next, given_up: impl Future) -> Attempt {
        let is_read = request.method() == Method::GET;
        // A write proves by committing that this server led.
        let path = request.uri().path();
        let avoids_log =
            is_read || path.starts_with("/v1/search") || path.starts_with("/v1/client/");
        let _writing = (!is_read).then(|| self.writing.token());
        let answered = async {
            if avoids_log && !self.cluster.confirm_leadership().await {
                return Attempt::Returned(request.into());
            }
            Attempt::Answered(next.run(request).await)
        };
        unless(answered, given_up, is_read).await
    }

    async fn send(
        &self,
        leader: &Leader,
        address: &str,
        mut request: Request,
        given_up: impl Future,
    ) -> Attempt {
        let hops = request.headers().get(HOPS);
        let hops: u32 = hops
            .and_then(|it| it.to_str().ok()?.parse().ok())
            .unwrap_or(0);
        if hops >= MAX_HOPS {
            return Attempt::Answered(Error::no_leader().into_response());
        }
        let mut given_up = std::pin::pin!(given_up);
        let sender = tokio::select! {
            connected = self.connect(leader, address) => connected.ok(),
            _ = &mut given_up => None,
        };
        let Some(mut sender) = sender else {
            return Attempt::Returned(request.into());
        };
        request.headers_mut().insert(HOPS, (hops + 1).into());
        let is_read = request.method() == Method::GET;
        let caller = request.extensions().get::<OnUpgrade>().cloned();
        let answered = async {
            let mut response = match sender.try_send_request(request).await {
                Ok(response) => response,
                Err(mut error) => {
                    return error.take_message().map_or(Attempt::Lost, |mut unsent| {
                        unsent.headers_mut().insert(HOPS, hops.into());
                        Attempt::Returned(unsent.into())
                    });
                }
            };
            match caller.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
                Some(caller) => {
                    let relay = link::relay(caller, hyper::upgrade::on(&mut response));
                    let gone = leader_gone(self.cluster.leader());
                    tokio::spawn(async {
                        tokio::select! {
                            () = relay => {}
                            () = gone => {}
                        }
                    });
                }
                None => {
                    response.headers_mut().remove(header::CONNECTION);
                    self.keep(leader, sender);
                }
            }
            Attempt::Answered(response.map(Body::new))
        };
        unless(answered, given_up, is_read).await
    }

    async fn connect(&self, leader: &Leader, address: &str) -> std::io::Result<SendRequest<Body>> {
        if let Some(sender) = self.take_idle(leader) {
            return Ok(sender);
        }
        let socket = link::dial(&self.transport, address, Purpose::Forward).await?;
        let shaken = http1::handshake(TokioIo::new(socket)).await;
        let (sender, connection) = shaken.map_err(std::io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    /// One whose last answer is still streaming is not ready.
    fn take_idle(&self, leader: &Leader) -> Option<SendRequest<Body>> {
        let (known, idle) = &mut *self.idle.locked();
        if known.as_ref() != Some(leader) {
            *known = Some(leader.clone());
            idle.clear();
        }
        idle.retain(|sender| !sender.is_closed());
        let ready = idle.iter().rposition(SendRequest::is_ready)?;
        Some(idle.remove(ready))
    }

    fn keep(&self, leader: &Leader, sender: SendRequest<Body>) {
        let (known, idle) = &mut *self.idle.locked();
        if known.as_ref() == Some(leader) {
            if idle.len() == MAX_IDLE_CONNECTIONS {
                idle.remove(0);
            }
            idle.push(sender);
        }
    }
}

async fn next_change(mut leader: watch::Receiver<Leader>) {
    if leader.changed().await.is_err() {
        std::future::pending().await
    }
}

/// A write cannot be repeated, so it is given a little longer.
async fn unless(
    answered: impl Future<Output = Attempt>,
    given_up: impl Future,
    is_read: bool,
) -> Attempt {
    let abandoned = async {
        given_up.await;
        if !is_read {
            sleep(LATE_ANSWER).await;
        }
    };
    tokio::select! {
        biased;
        attempt = answered => attempt,
        () = abandoned => Attempt::Lost,
    }
}

async fn leader_gone(leader: watch::Receiver<Leader>) {
    next_change(leader).await;
    sleep(LATE_ANSWER).await;
}

/// The body from a leader that is frozen or cut off would look merely slow for ever. A stream ends
/// with its leader. A body of known length, such as a backup, goes on for as long as bytes come.
fn ended_with_the_leader(response: Response, leader: watch::Receiver<Leader>) -> Response {
    let length = response.body().size_hint().exact();
    if length == Some(0) {
        return response;
    }
    let gone = Box::pin(leader_gone(leader).fuse());
    response.map(|body| {
        let pieces = stream::unfold(
            Some((body.into_data_stream(), gone)),
            move |open| async move {
                let (mut pieces, mut gone) = open?;
                if !gone.is_terminated() {
                    tokio::select! {
                        biased;
                        piece = pieces.next() => return Some((piece?, Some((pieces, gone)))),
                        () = &mut gone => {}
                    }
                }
                if length.is_some()
                    && let Ok(piece) = timeout(LATE_ANSWER, pieces.next()).await
                {
                    return Some((piece?, Some((pieces, gone))));
                }
                Some((Err(axum::Error::new("the leader has changed")), None))
            },
        );
        Body::from_stream(pieces)
    })
}

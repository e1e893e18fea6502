//! The ports on which other agents call: nodes, and servers that replicate, forward or join.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use muster_api::link::{self, Directions, Purpose, Route, check_in};
use muster_api::transport::{Socket, Transport};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::certificates::{Certificates, distrust};
use crate::locking::Lock;
use crate::publisher::Topic;
use crate::raft::{Cluster, LEADER_TIMEOUT, Leader};
use crate::store::Store;

/// Accepting fails while the process is out of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Hands nodes' connections to the duty that serves them, while there is one.
#[derive(Default)]
pub(crate) struct SessionQueue(Mutex<Option<mpsc::UnboundedSender<Socket>>>);

impl SessionQueue {
    /// It closes when the receiver is dropped.
    pub(crate) fn open(&self) -> mpsc::UnboundedReceiver<Socket> {
        let (sender, arrivals) = mpsc::unbounded_channel();
        *self.0.locked() = Some(sender);
        arrivals
    }

    fn pass(&self, socket: Socket) {
        if let Some(sender) = &*self.0.locked() {
            sender.send(socket).ok();
        }
    }
}

pub(crate) struct RpcServer {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) transport: Transport,
    pub(crate) store: Store,
    pub(crate) certificates: Arc<Certificates>,
    pub(crate) session_queue: Arc<SessionQueue>,
    /// Answers the requests that other servers forward.
    pub(crate) router: Router,
    pub(crate) forwarding: TaskTracker,
    pub(crate) stopping: CancellationToken,
}

impl RpcServer {
    pub(crate) async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut calls = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((tcp, peer)) => {
                        let rpc_server = self.clone();
                        calls.spawn(async move {
                            if let Err(error) = rpc_server.receive(tcp).await {
                                tracing::debug!(%peer, %error, "refused a connection");
                            }
                        });
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept an agent's connection");
                        sleep(ACCEPT_RETRY).await;
                    }
                },
                Some(_) = calls.join_next() => {}
            }
        }
    }

    async fn receive(&self, tcp: TcpStream) -> Result<(), link::Error> {
        let mut socket = self.transport.accept(tcp).await?;
        let purpose = link::greet(&mut socket).await?;
        if matches!(purpose, Purpose::Raft | Purpose::Forward) {
            self.cluster.was_called.store(true, Ordering::Relaxed);
        }
        match purpose {
            Purpose::Node if self.direct(&mut socket).await? => self.session_queue.pass(socket),
            Purpose::CheckIn if self.direct(&mut socket).await? => self.check_in(socket).await?,
            Purpose::Node | Purpose::CheckIn => {}
            Purpose::Raft => self.replicate(socket).await,
            Purpose::Forward => self.answer(socket).await?,
        }
        Ok(())
    }

    /// A busy connection would otherwise outlast the trust in the certificate that opened it.
    async fn replicate(&self, socket: Socket) {
        let Some(shown) = socket.certificate() else {
            return self.cluster.serve(socket).await;
        };
        let changes = self.store.watch([Topic::Trust]);
        let distrusted = async {
            while distrust(self.store.state().trust(), &shown).is_none() {
                changes.changed().await;
            }
        };
        tokio::select! {
            biased;
            () = distrusted => {}
            () = self.cluster.serve(socket) => {}
        }
    }

    async fn check_in(&self, socket: Socket) -> Result<(), link::Error> {
        let shown = socket.certificate().ok_or(link::Error::Foreign)?;
        // A leader that has been replaced may not know of a revocation.
        if !self.cluster.confirm_leadership().await {
            return Err(link::Error::NoLeader);
        }
        check_in::serve(socket, |request| {
            self.certificates.check_in(
                &self.store.state(),
                &self.cluster.agent_names(),
                shown,
                request,
            )
        })
        .await
    }

    /// Says whether this server leads. During an election the caller is kept waiting, so that it is the first to know.
    async fn direct(&self, socket: &mut Socket) -> Result<bool, link::Error> {
        let mut leader = self.cluster.leader();
        let elected = leader.wait_for(|leader| *leader != Leader::Unknown);
        let route = match timeout(LEADER_TIMEOUT, elected)
            .await
            .ok()
            .and_then(Result::ok)
            .as_deref()
        {
            Some(Leader::Here(_)) => Route::Here,
            Some(Leader::There { address, .. }) => Route::There(address.to_string()),
            _ => Route::NoLeader,
        };
        let directions = Directions {
            route,
            servers: self.cluster.addresses(),
        };
        link::direct(socket, &directions).await?;
        Ok(directions.route == Route::Here)
    }

    async fn answer(&self, socket: Socket) -> hyper::Result<()> {
        let _open = self.forwarding.token();
        let service = TowerToHyperService::new(self.router.clone());
        let connection = http1::Builder::new().serve_connection(TokioIo::new(socket), service);
        let mut connection = std::pin::pin!(connection.with_upgrades());
        if let Some(ended) = self.stopping.run_until_cancelled(connection.as_mut()).await {
            return ended;
        }
        connection.as_mut().graceful_shutdown();
        connection.await
    }
}

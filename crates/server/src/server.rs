//! A running server: its storage, its duties and its routes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::from_fn_with_state;
use prometheus::proto::MetricFamily;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::Config;
use crate::access::{AuditLog, follow_acls};
use crate::autopilot::Autopilot;
use crate::certificates::Certificates;
use crate::duties::{self, Failure, ForeignNodes, Inquiries, Tools, Tunnels};
use crate::events::Events;
use crate::http::{self, Api, Forwarder};
use crate::metrics::{Meters, requests};
use crate::publisher::{Topic, Watch};
use crate::raft::{Leader, Member, Replica};
use crate::rpc::{RpcServer, SessionQueue};
use crate::start_error::StartError;
use crate::store::Store;
use crate::time_sharing;
use crate::usage_history::UsageHistory;
use crate::{scheduled_backups, scrape};

/// A whole fleet reconnects at once after a restart.
const BACKLOG: u32 = 4096;
/// How long a server that is shutting down waits for the requests that it has taken on.
const LAST_REQUESTS: Duration = Duration::from_secs(2);

pub struct Server {
    replica: Replica,
    tools: Tools,
    rpc_address: SocketAddr,
    forwarder: Arc<Forwarder>,
    /// Other servers' connections for forwarded requests.
    forwarding: TaskTracker,
    /// The listeners, and whatever runs the duties.
    tasks: JoinSet<()>,
    /// Set when the duties have ended for good, to the reason if they failed.
    ending: watch::Receiver<Option<Result<(), Failure>>>,
    /// Ends the duties.
    retiring: CancellationToken,
    /// Ends blocking queries and streams.
    stopping: CancellationToken,
    _stop: DropGuard,
}

impl Server {
    /// A cluster's only server returns once it has replayed its log and leads. One of several
    /// returns at once, and finds the others in the background.
    pub async fn start(mut config: Config) -> Result<Self, StartError> {
        let listeners = bind(&mut config)?;
        let me = Member::of(&config);
        Self::start_as(me, config, listeners).await
    }

    pub(crate) async fn start_as(
        me: Member,
        config: Config,
        listeners: Vec<TcpListener>,
    ) -> Result<Self, StartError> {
        let mut keepers = config
            .backends
            .queue_file_keepers()
            .map(|keeper| keeper.name().to_owned());
        if let Some((one, other)) = keepers.next().zip(keepers.next()) {
            return Err(StartError::QueueSources(one, other));
        }
        drop(keepers);
        let open = |audit: &crate::Audit| {
            AuditLog::open(audit.clone()).map_err(|cause| StartError::storage(&audit.path, cause))
        };
        let audit = config.audit.as_ref().map(open).transpose()?.map(Arc::new);
        let (config, tunnels) = (Arc::new(config), Arc::new(Tunnels::default()));
        let replica = Replica::start(config.clone(), me).await?;
        let cluster = replica.cluster.clone();
        let store = Store::new(cluster.proposer.clone(), cluster.publisher.clone());
        let (stop, session_queue) = (CancellationToken::new(), Arc::new(SessionQueue::default()));
        let (retiring, stopping) = (stop.child_token(), stop.child_token());
        let transport = config.transport.clone();
        let forwarder = Forwarder::new(cluster.clone(), transport.clone(), stopping.clone());
        let (forwarder, (restores, backups)) = (Arc::new(forwarder), mpsc::channel(1));
        let inquiries = Arc::new(Inquiries::default());
        let usage_history = Arc::new(UsageHistory::default());
        let foreign_nodes = Arc::new(ForeignNodes::default());
        let storage = Arc::new(duties::storage::Storage::new(
            config.clone(),
            tunnels.clone(),
        ));
        let autopilot = Arc::new(Autopilot::new(cluster.clone(), config.clone()));
        let certificates = Arc::new(Certificates::new(config.clone()));
        let api = Api {
            autopilot: autopilot.clone(),
            certificates: certificates.clone(),
            storage: storage.clone(),
            foreign_nodes: foreign_nodes.clone(),
            usage_history: usage_history.clone(),
            inquiries: inquiries.clone(),
            events: Events::record(&store, config.event_buffer_size),
            store: store.clone(),
            config: config.clone(),
            tunnels: tunnels.clone(),
            cluster: cluster.clone(),
            audit,
            restores,
            stopping: stopping.clone(),
            computing: Arc::new(Semaphore::new(http::MAX_COMPUTATIONS)),
            last_number: 0.into(),
            forecasting: Arc::default(),
            making_key: tokio::sync::Mutex::default(),
        };
        let meters = Arc::new(Meters::new(config.backups.directory.is_some()));
        let router = http::router(api, forwarder.clone())
            .layer(from_fn_with_state(meters.clone(), requests::count));

        let (mut tasks, forwarding) = (JoinSet::new(), TaskTracker::new());
        let rpc_server = Arc::new(RpcServer {
            cluster: cluster.clone(),
            transport: transport.clone(),
            store: store.clone(),
            certificates,
            session_queue: session_queue.clone(),
            router: time_sharing::route(cluster.clone(), store.clock.clone()).merge(router.clone()),
            forwarding: forwarding.clone(),
            stopping: stopping.clone(),
        });
        for listener in listeners {
            tasks.spawn(rpc_server.clone().listen(listener));
        }
        tasks.spawn(usage_history.keep(inquiries.clone(), store.clone()));
        tasks.spawn(time_sharing::follow(
            cluster.clone(),
            transport,
            store.clock.clone(),
        ));
        tasks.spawn(follow_acls(config.clone(), cluster.clone(), store.clone()));
        let (settings, last_backup) = (config.backups.clone(), meters.last_backup.clone());
        tasks.spawn(scheduled_backups::run(
            settings,
            cluster.clone(),
            store.clone(),
            last_backup,
        ));
        let rpc_address = config.rpc_address;
        let tools = Tools {
            autopilot,
            storage,
            store,
            cluster: cluster.clone(),
            config,
            tunnels,
            inquiries,
            meters,
            router,
            foreign_nodes,
            planning: CancellationToken::new(),
            recovered: CancellationToken::new(),
        };
        let (report, ending) = watch::channel(None);
        let performing = duties::perform(
            cluster.clone(),
            tools.clone(),
            session_queue,
            backups,
            retiring.clone(),
        );
        tasks.spawn(async move { drop(report.send_replace(Some(performing.await))) });
        let server = Self {
            replica,
            tools,
            rpc_address,
            forwarder,
            forwarding,
            tasks,
            ending,
            retiring,
            stopping,
            _stop: stop.drop_guard(),
        };
        if cluster.is_alone() {
            let mut leader = cluster.leader();
            tokio::select! {
                _ = leader.wait_for(|leader| *leader != Leader::Unknown) => {}
                reason = server.failed() => return Err(StartError::raft(reason)),
            }
        }
        Ok(server)
    }

    /// The HTTP API. It has no routes but a fallback, so any other router can be merged with it.
    pub fn router(&self) -> Router {
        self.tools.router.clone()
    }

    pub async fn metrics(&self) -> Vec<MetricFamily> {
        let mut families = self.tools.meters.gather();
        families.extend(scrape::gather(&self.replica.cluster, &self.tools).await);
        families
    }

    /// While this server leads: each back end's name, and what keeps it from working.
    pub fn backend_health(&self) -> Vec<(String, Option<String>)> {
        let backends = self.tools.config.backends.all().filter(|_| self.leads());
        backends
            .map(|backend| (backend.name().to_owned(), backend.trouble()))
            .collect()
    }

    #[cfg(test)]
    pub(crate) fn cluster(&self) -> &crate::raft::Cluster {
        &self.replica.cluster
    }

    pub fn trust_news(&self) -> TrustNews {
        TrustNews {
            leader: self.replica.cluster.leader(),
            trust: self.tools.store.watch([Topic::Trust]),
        }
    }

    /// Where this server's own agent can call on it.
    pub fn advertised_rpc_address(&self) -> &str {
        &self.replica.cluster.me.address
    }

    /// As it is bound.
    pub fn rpc_address(&self) -> SocketAddr {
        self.rpc_address
    }

    /// The leader's RPC address, while this server is in touch with one.
    pub fn leader(&self) -> Option<String> {
        self.replica.cluster.leader_address()
    }

    /// It rises with each election.
    pub fn term(&self) -> u64 {
        self.replica.cluster.term()
    }

    pub fn leads(&self) -> bool {
        self.replica.cluster.leads()
    }

    /// Whether writes can be committed and scheduled.
    pub fn is_healthy(&self) -> bool {
        self.ending.borrow().is_none() && self.leader().is_some()
    }

    /// Ends, with the reason, if the server can no longer do its job, as when its disk is full.
    pub async fn failed(&self) -> Failure {
        let mut ending = self.ending.clone();
        let failure = ending.wait_for(|it| matches!(it, Some(Err(_)))).await;
        let reason = failure.ok().and_then(|it| it.clone()?.err());
        reason.unwrap_or(Failure::Ended)
    }

    /// The first half of shutting down, while requests are still answered: hands the lead over to
    /// another server, and ends blocking queries.
    pub async fn retire(&self) {
        let cluster = &self.replica.cluster;
        if !cluster.is_alone() {
            self.retiring.cancel();
            self.ending.clone().wait_for(Option::is_some).await.ok();
            timeout(LAST_REQUESTS, self.forwarder.settled()).await.ok();
            cluster.hand_over().await;
        }
        self.stopping.cancel();
    }

    /// Retires, hangs up on other agents and unlocks the data directory.
    pub async fn shutdown(mut self) {
        if !self.stopping.is_cancelled() {
            self.retire().await;
        }
        self.retiring.cancel();
        self.ending.wait_for(Option::is_some).await.ok();
        self.forwarding.close();
        timeout(LAST_REQUESTS, self.forwarding.wait()).await.ok();
        self.tasks.shutdown().await;
        self.replica.shutdown().await;
    }
}

/// Tells a server's agent when to check in about its certificate.
pub struct TrustNews {
    leader: watch::Receiver<Leader>,
    trust: Watch,
}

impl TrustNews {
    pub async fn next(&mut self) {
        tokio::select! {
            Ok(()) = self.leader.changed() => {}
            () = self.trust.changed() => {}
        }
    }
}

/// Both ports speak the same protocol; the second is where Nomad's configurations point joins.
/// Any port 0 in `config` is replaced by the one that was picked.
pub(crate) fn bind(config: &mut Config) -> Result<Vec<TcpListener>, StartError> {
    let open = |address: &mut SocketAddr| {
        let bound = listen(*address).and_then(|it| Ok((it.local_addr()?, it)));
        let (local, listener) = bound.map_err(|cause| StartError::Listen {
            address: *address,
            cause,
        })?;
        *address = local;
        Ok(listener)
    };
    let mut listeners = vec![open(&mut config.rpc_address)?];
    match open(&mut config.serf_address) {
        Ok(listener) => listeners.push(listener),
        Err(error) if config.servers.expect == 1 => {
            tracing::info!("{error}; a server that wants to join has to name the RPC port");
        }
        Err(error) => return Err(error),
    }
    Ok(listeners)
}

/// Binds a port that can be bound again at once after a restart.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

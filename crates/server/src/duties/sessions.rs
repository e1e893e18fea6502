//! The server's end of each node's connection.

mod leaving;
mod strays;

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesOrdered;
use muster_api::identity::hash_secret;
use muster_api::link::{self, Registration, ServerEnd, ToNode, ToServer, Tunnel};
use muster_api::transport::{Certificate, Peer, Socket};
use muster_model::id::{AllocId, NodeId, TermId};
use muster_model::node::{Fingerprint, SecretHash};
use muster_model::recovery::{Affiliation, Holding};
use muster_state::{Command, Inventory, Reception};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::Tools;
use super::heartbeats::Monitor;
use super::lookups::Lookups;
use super::orders::Orders;
use super::reports::Mailbox;
use crate::certificates::{Distrust, distrust};
use crate::locking::Lock;
use crate::publisher::{Topic, Watch};
use crate::raft::WriteError;

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection is kept beyond a missed heartbeat. A machine that is switched off closes nothing.
const MAX_SILENCE: Duration = Duration::from_mins(10);
/// A node with this many messages of reports outstanding is not read until one commits.
const MAX_UNCOMMITTED: usize = 16;

/// The way to each connected node's own HTTP routes.
#[derive(Default)]
pub(crate) struct Tunnels(Mutex<HashMap<NodeId, (Tunnel, CancellationToken)>>);

impl Tunnels {
    pub(crate) fn to(&self, node: NodeId) -> Option<Tunnel> {
        self.0.locked().get(&node).map(|(tunnel, _)| tunnel.clone())
    }

    /// A node has one session: this ends the earlier one, whose connection may only look alive.
    fn enter(self: &Arc<Self>, node: NodeId, tunnel: Tunnel) -> Presence {
        let replaced = CancellationToken::new();
        let mut tunnels = self.0.locked();
        if let Some((_, earlier)) = tunnels.insert(node, (tunnel, replaced.clone())) {
            earlier.cancel();
        }
        Presence {
            tunnels: self.clone(),
            node,
            replaced,
        }
    }
}

struct Presence {
    tunnels: Arc<Tunnels>,
    node: NodeId,
    replaced: CancellationToken,
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut tunnels = self.tunnels.0.locked();
        if !self.replaced.is_cancelled() {
            tunnels.remove(&self.node);
        }
    }
}

/// Why a session ended. None of these makes its node down: only a missed heartbeat does.
#[derive(Debug, thiserror::Error)]
enum End {
    #[error(transparent)]
    Link(#[from] link::Error),
    #[error("{0}")]
    Refused(String),
    #[error("it did not register")]
    Unregistered,
    #[error("it fell silent")]
    Silent,
    #[error("the log is not taking writes")]
    NoLeader,
    /// Unlike a refusal, this is logged once and not at each of the node's attempts.
    #[error("{0}")]
    Foreign(String),
    #[error("it sent a message out of turn")]
    Unasked,
    #[error("a new leadership term has begun")]
    NewTerm,
    #[error(transparent)]
    Distrusted(Distrust),
}

impl From<WriteError> for End {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::Refused(refusal) => Self::Refused(refusal.to_string()),
            WriteError::NoLeader => Self::NoLeader,
        }
    }
}

struct Shared {
    tools: Tools,
    monitor: Monitor,
    mailbox: Mailbox,
    /// Rung when the authorities or the revoked agents change.
    trust: watch::Sender<()>,
}

pub(super) async fn run(tools: Tools, arrivals: mpsc::UnboundedReceiver<Socket>) {
    let (mailbox, committing) = Mailbox::new(tools.store.clone());
    let monitor = Monitor::new(tools.config.heartbeats, &tools.store.state());
    let shared = Arc::new(Shared {
        tools,
        monitor,
        mailbox,
        trust: watch::Sender::new(()),
    });
    let trust = shared.tools.store.watch([Topic::Trust]);
    let ringing = async {
        loop {
            trust.changed().await;
            shared.trust.send_replace(());
        }
    };
    let monitoring = shared.monitor.run(&shared.tools.store);
    tokio::join!(accept(&shared, arrivals), committing, monitoring, ringing);
}

async fn accept(shared: &Arc<Shared>, mut arrivals: mpsc::UnboundedReceiver<Socket>) {
    let mut sessions = JoinSet::new();
    while let Some(socket) = arrivals.recv().await {
        while sessions.try_join_next().is_some() {}
        sessions.spawn(serve(shared.clone(), socket));
    }
}

async fn serve(shared: Arc<Shared>, socket: Socket) {
    let (peer, certificate) = (socket.peer().clone(), socket.certificate());
    let mut link = match link::accept(socket, shared.tools.router.clone()).await {
        Ok(link) => link,
        Err(error) => return tracing::debug!(?peer, %error, "refused a connection"),
    };
    match converse(&shared, &mut link, certificate).await {
        Ok(()) => {}
        Err(End::Refused(reason)) => {
            tracing::warn!(?peer, reason, "refused a node");
            link.sender.send(&ToNode::Refused { reason }).await.ok();
        }
        Err(End::Distrusted(why @ Distrust::Revoked)) => drop(
            link.sender
                .send(&ToNode::Refused {
                    reason: why.to_string(),
                })
                .await,
        ),
        Err(End::Foreign(reason)) => drop(link.sender.send(&ToNode::Refused { reason }).await),
        Err(End::Link(error @ (link::Error::TooLarge(..) | link::Error::Decode(_)))) => {
            tracing::warn!(?peer, %error, "hung up on a node");
        }
        Err(end) => tracing::debug!(?peer, %end, "a node's session ended"),
    }
}

async fn converse(
    shared: &Shared,
    link: &mut ServerEnd,
    certificate: Option<Certificate>,
) -> Result<(), End> {
    let first = timeout(REGISTRATION_TIMEOUT, link.receiver.receive()).await;
    let ToServer::Register(registration) = first.map_err(|_| End::Unregistered)?? else {
        return Err(End::Unregistered);
    };
    let mut session = Session::new(shared, link, &registration, certificate);
    session.check(&registration)?;
    session.receive(registration.affiliation).await?;
    let welcome = session.register(registration).await?;
    let presence = shared
        .tools
        .tunnels
        .enter(session.node(), session.link.tunnel.clone());
    session.link.sender.send(&welcome).await?;
    presence
        .replaced
        .run_until_cancelled(session.run())
        .await
        .unwrap_or(Ok(()))
}

struct Session<'a> {
    shared: &'a Shared,
    link: &'a mut ServerEnd,
    /// The one that opened the connection.
    certificate: Option<Certificate>,
    trust: watch::Receiver<()>,
    /// Once the node has asked to be drained: whether that made it ineligible.
    was_eligible: Option<bool>,
    fingerprint: Arc<Fingerprint>,
    secret_hash: SecretHash,
    orders: Orders,
    /// The term in which the node was welcomed, if the cluster had an identity then.
    term: Option<TermId>,
    watch: Watch,
    lookups: Lookups,
    heartbeat_due: Instant,
    /// Each yields its sequence number once its reports are durable.
    uncommitted: FuturesOrdered<BoxFuture<'static, Option<u64>>>,
}

impl<'a> Session<'a> {
    fn new(
        shared: &'a Shared,
        link: &'a mut ServerEnd,
        registration: &Registration,
        certificate: Option<Certificate>,
    ) -> Self {
        let node = registration.fingerprint.id;
        Self {
            shared,
            link,
            certificate,
            trust: shared.trust.subscribe(),
            was_eligible: None,
            fingerprint: registration.fingerprint.clone(),
            secret_hash: hash_secret(registration.secret.as_bytes()),
            orders: Orders::new(registration),
            term: None,
            watch: shared.tools.store.watch([Topic::Orders(node)]),
            lookups: Lookups::new(node, &shared.tools.store),
            heartbeat_due: Instant::now(),
            uncommitted: FuturesOrdered::new(),
        }
    }

    fn node(&self) -> NodeId {
        self.fingerprint.id
    }

    async fn run(&mut self) -> Result<(), End> {
        self.push().await?;
        let mut reconciled = Instant::now();
        let mut look_again = pin!(sleep_until((self.heartbeat_due + MAX_SILENCE).into()));
        loop {
            let has_room = self.uncommitted.len() < MAX_UNCOMMITTED;
            tokio::select! {
                message = self.link.receiver.receive(), if has_room => {
                    self.handle(message?).await?;
                    self.reconcile_if_due(&mut reconciled).await?;
                }
                () = &mut look_again => {
                    let limit: tokio::time::Instant = (self.heartbeat_due + MAX_SILENCE).into();
                    if limit <= look_again.deadline() {
                        return Err(End::Silent);
                    }
                    look_again.as_mut().reset(limit);
                }
                () = self.watch.changed() => self.push().await?,
                // A node checks in about its certificate after each welcome.
                Ok(()) = self.trust.changed(), if self.certificate.is_some() => {
                    self.check_trust()?;
                    let welcome = self.welcome().await?;
                    self.link.sender.send(&welcome).await?;
                }
                () = self.lookups.changed() => self.answer_lookups().await?,
                Some(sequence) = self.uncommitted.next() => {
                    let sequence = sequence.ok_or(End::NoLeader)?;
                    // The reports may have called off an allocation that waits for this answer.
                    self.push().await?;
                    let index = self.shared.tools.store.state().index();
                    self.link.sender.send(&ToNode::Committed { sequence, index }).await?;
                }
            }
        }
    }

    /// Sends the node its whole list, as after a reconnection. It answers with what it knows better.
    async fn reconcile_if_due(&mut self, last: &mut Instant) -> Result<(), End> {
        let interval = self
            .shared
            .tools
            .store
            .state()
            .queues()
            .settings
            .reconcile_interval;
        if last.elapsed() >= interval.to_duration() {
            *last = Instant::now();
            self.orders.start_over();
            self.push().await?;
        }
        Ok(())
    }

    async fn handle(&mut self, message: ToServer) -> Result<(), End> {
        let answer = match message {
            ToServer::Register(registration) => self.register(registration).await?,
            ToServer::Holding(_) | ToServer::InventoryDone { .. } => return Err(End::Unasked),
            // The last server has been upgraded, and the node is to learn the cluster's identity.
            ToServer::Heartbeat if self.term != self.current_term() => return Err(End::NewTerm),
            ToServer::Heartbeat => ToNode::Alive {
                heartbeat: self.keep_ready().await?.into(),
            },
            ToServer::Strays(allocations) => {
                let state = self.shared.tools.store.state();
                let judge = |id| (id, strays::judge(&state, self.node(), id));
                ToNode::Strays(allocations.into_iter().map(judge).collect())
            }
            ToServer::Leave(spec) => self.leave(spec).await?,
            ToServer::Return => self.readmit().await?,
            ToServer::Lookups(changes) => {
                self.lookups
                    .subscribe(&self.shared.tools.store.state(), changes);
                return self.answer_lookups().await;
            }
            ToServer::Reports { sequence, reports } => {
                let receipt = self.shared.mailbox.deliver(self.node(), reports);
                let committed = async move { receipt.await.ok().map(|()| sequence) };
                self.uncommitted.push_back(Box::pin(committed));
                return Ok(());
            }
        };
        Ok(self.link.sender.send(&answer).await?)
    }

    fn current_term(&self) -> Option<TermId> {
        let position = self.shared.tools.store.state().position();
        position.map(|position| position.term)
    }

    /// Turns away a node of another cluster, and takes in what one of this cluster knows better.
    async fn receive(&mut self, affiliation: Option<Affiliation>) -> Result<(), End> {
        let (tools, node) = (&self.shared.tools, self.node());
        self.term = self.current_term();
        let state = tools.store.state();
        let inventory = match state.reception(
            node,
            self.secret_hash,
            &affiliation.unwrap_or(Affiliation::BLANK),
        ) {
            Reception::Welcome => None,
            Reception::Foreign(cluster) => {
                let reason = tools.foreign_nodes.note(&self.fingerprint, cluster, &state);
                return Err(End::Foreign(reason));
            }
            Reception::AfterInventory if affiliation.is_none() => Some((Vec::new(), None)),
            Reception::AfterInventory => Some(self.take_inventory().await?),
        };
        tools.foreign_nodes.forget(node);
        let Some((mut holdings, unreadable)) = inventory else {
            return Ok(());
        };
        self.check_trust()?;
        self.shared.monitor.heard(node);
        let registration = Command::RegisterNode {
            fingerprint: self.fingerprint.clone(),
            secret_hash: self.secret_hash,
        };
        let state = tools.store.state();
        state.drop_collected(&affiliation.unwrap_or(Affiliation::BLANK), &mut holdings);
        let entries = Inventory::entries(&state, node, holdings, unreadable);
        // Proposed together, so that no plan for the node comes between them.
        let commands = std::iter::once(registration).chain(entries);
        let writes: Vec<_> = commands.map(|command| tools.store.write(command)).collect();
        for write in writes {
            write.await?;
        }
        Ok(())
    }

    async fn take_inventory(&mut self) -> Result<(Vec<Holding>, Option<Vec<AllocId>>), End> {
        self.link.sender.send(&ToNode::TakeInventory).await?;
        let mut holdings = Vec::new();
        loop {
            self.shared.monitor.heard(self.node());
            let next = timeout(REGISTRATION_TIMEOUT, self.link.receiver.receive()).await;
            match next.map_err(|_| End::Silent)?? {
                ToServer::Holding(holding) => holdings.push(holding),
                ToServer::InventoryDone { unreadable } => return Ok((holdings, Some(unreadable))),
                ToServer::Register(changed) => self.check(&changed)?,
                _ => return Err(End::Unasked),
            }
        }
    }

    fn check_trust(&self) -> Result<(), End> {
        let state = self.shared.tools.store.state();
        let why = (self.certificate.as_ref()).and_then(|shown| distrust(state.trust(), shown));
        why.map_or(Ok(()), |why| Err(End::Distrusted(why)))
    }

    fn check(&self, registration: &Registration) -> Result<(), End> {
        self.check_trust()?;
        if let Some(pool) =
            (self.certificate.as_ref()).and_then(|shown| shown.subject.pool.as_ref())
            && *pool != registration.fingerprint.pool
        {
            return Err(End::Refused(format!(
                "its certificate admits it only to the pool {pool:?}"
            )));
        }
        let state = self.shared.tools.store.state();
        if (state.node(self.node())).is_some_and(|node| !node.secret_hash.matches(self.secret_hash))
        {
            let reason = format!("node {} is registered with another secret", self.node());
            return Err(End::Refused(reason));
        }
        if registration.fingerprint.id != self.node() {
            return Err(End::Refused("a node cannot change its id".into()));
        }
        if let Peer::Node(Some(certified)) = &self.link.peer
            && !certified.eq_ignore_ascii_case(&registration.fingerprint.name)
        {
            let reason = format!("its certificate is for the node {certified:?}");
            return Err(End::Refused(reason));
        }
        if registration.open_api && self.shared.tools.config.acl.enabled {
            let reason = "the cluster has ACLs, so the node must set acl.enabled too";
            return Err(End::Refused(reason.into()));
        }
        Ok(())
    }

    async fn register(&mut self, registration: Registration) -> Result<ToNode, End> {
        self.check(&registration)?;
        self.fingerprint = registration.fingerprint;
        self.welcome().await
    }

    async fn welcome(&mut self) -> Result<ToNode, End> {
        let heartbeat = self.keep_ready().await?.into();
        let state = self.shared.tools.store.state();
        let cluster = state.lineage().map(|lineage| lineage.cluster);
        Ok(ToNode::Welcome {
            heartbeat,
            identity: cluster.zip(state.position()),
            region: self.shared.tools.config.region.clone(),
        })
    }

    /// Counts as a heartbeat, and writes to the log only if the state is out of date about the node.
    async fn keep_ready(&mut self) -> Result<Duration, End> {
        let store = &self.shared.tools.store;
        let known = store.state().node(self.node()).cloned();
        if known
            .as_ref()
            .is_some_and(|node| !node.secret_hash.matches(self.secret_hash))
        {
            let reason = format!("node {} is registered with another secret", self.node());
            return Err(End::Refused(reason));
        }
        let ttl = self.shared.monitor.heard(self.node());
        self.heartbeat_due = Instant::now() + ttl;
        match known {
            Some(node) if node.is_registered_as(&self.fingerprint, self.secret_hash) => {
                self.fingerprint = node.fingerprint.clone();
            }
            _ => {
                self.check_trust()?;
                let (fingerprint, secret_hash) = (self.fingerprint.clone(), self.secret_hash);
                let registration = Command::RegisterNode {
                    fingerprint,
                    secret_hash,
                };
                store.write(registration).await?;
            }
        }
        Ok(ttl)
    }

    async fn push(&mut self) -> Result<(), End> {
        loop {
            let assignments = self.orders.next(&self.shared.tools.store.state());
            if let Some(message) = assignments.map(ToNode::Assignments) {
                self.link.sender.send(&message).await?;
            }
            // Once more if there are new topics, for what changed before they were watched.
            if !self.watch.replace(self.orders.topics()) {
                return Ok(());
            }
        }
    }

    async fn answer_lookups(&mut self) -> Result<(), End> {
        let tools = &self.shared.tools;
        let news = self.lookups.news(&tools.store.state(), &tools.config);
        for (asker, answers) in news {
            self.link
                .sender
                .send(&ToNode::Answers(asker, answers))
                .await?;
        }
        Ok(())
    }
}

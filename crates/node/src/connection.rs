//! Staying in touch with a server: registering, heartbeats, reports, and finding another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use muster_api::link::{self, NodeEnd, Registration, ToNode, ToServer};
use muster_model::allocation::DiskStage;
use muster_model::time::Span;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::affiliation::AffiliationFiles;
use crate::allocations::Allocations;
use crate::clock::Uptime;
use crate::context::NodeContext;
use crate::known_servers::KnownServers;
use crate::lock;

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// How long a server may take over an answer before another is tried.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Where heartbeats are frequent, a silent server is left sooner, but not sooner than this.
const SHORTEST_ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the servers may take to store an inventory.
const INVENTORY_TIMEOUT: Duration = Duration::from_mins(2);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(50);
/// Even where servers ask for less, so that a dead connection is noticed.
const LONGEST_HEARTBEAT: Duration = Duration::from_mins(5);

#[derive(Debug, thiserror::Error)]
enum ConnectionError {
    #[error(transparent)]
    Link(#[from] link::Error),
    #[error("it refused this node: {0}")]
    Refused(String),
    #[error("it is in region {0:?}, and this node is not")]
    Region(String),
    #[error("it has no cluster identity, so it is not of the cluster that this node belongs to")]
    NoClusterId,
    #[error("it did not answer in time")]
    Silent,
}

/// What is remembered from one connection to the next.
struct Contact {
    node: Arc<NodeContext>,
    allocations: Arc<Allocations>,
    affiliation: AffiliationFiles,
    /// If the connection turns out to be dead after this, it counts as dead since then.
    heartbeat_due: Uptime,
    retry: Duration,
    has_unsaved_servers: bool,
}

pub(crate) async fn maintain(
    node: Arc<NodeContext>,
    allocations: Arc<Allocations>,
    affiliation: AffiliationFiles,
    router: Router,
) {
    let mut contact = Contact {
        node: node.clone(),
        allocations: allocations.clone(),
        affiliation,
        heartbeat_due: node.clock.uptime(),
        retry: FIRST_RETRY,
        has_unsaved_servers: false,
    };
    *lock(&node.learnt_servers) = KnownServers::recall(&node.config);
    let mut last_errors = BTreeMap::new();
    for turn in usize::from(rand::random::<u16>()).. {
        let learnt = lock(&node.learnt_servers).clone();
        let servers: BTreeSet<_> = node.config.servers.iter().chain(&learnt).collect();
        let Some(server) = servers.iter().cycle().nth(turn % servers.len().max(1)) else {
            return;
        };
        let server = String::clone(server);
        let Err(problem) = contact.run_session(&server, router.clone()).await;
        if node.tunnel.send_replace(None).is_some() {
            allocations.set_contact(Some(contact.heartbeat_due.min(node.clock.uptime())));
            last_errors.clear();
        }
        if let ConnectionError::Refused(reason) = &problem {
            *lock(&node.refusal) = Some(reason.clone());
        }
        if last_errors.insert(server.clone(), problem.to_string()) != Some(problem.to_string()) {
            tracing::warn!("no contact with the servers through {server}: {problem}");
        }
        sleep(contact.retry.mul_f64(rand::random_range(0.5..1.0))).await;
        contact.retry = (contact.retry * 2).min(LONGEST_RETRY);
    }
}

/// The timers and counters of one connection.
struct Session {
    link: NodeEnd,
    /// When to send the next heartbeat or, while `awaiting`, to give up on the server.
    deadline: Instant,
    awaiting: bool,
    answer_timeout: Duration,
    sequence: u64,
    /// Reports that arise while others are in flight go together in the next message.
    in_flight: bool,
    has_told_of_return: bool,
}

impl Contact {
    async fn run_session(
        &mut self,
        address: &str,
        router: Router,
    ) -> Result<std::convert::Infallible, ConnectionError> {
        let (node, allocations) = (self.node.clone(), self.allocations.clone());
        let (link, servers) = link::connect(&node.config.transport, address, router).await?;
        *lock(&node.last_server) = Some(address.into());
        let is_news =
            std::mem::replace(&mut *lock(&node.learnt_servers), servers.clone()) != servers;
        self.has_unsaved_servers |= is_news;
        let mut session = Session {
            link,
            answer_timeout: ANSWER_TIMEOUT,
            deadline: Instant::now() + ANSWER_TIMEOUT,
            awaiting: true,
            sequence: 0,
            in_flight: false,
            has_told_of_return: false,
        };
        let mut fingerprint = node.fingerprint.subscribe();
        fingerprint.mark_changed();
        let mut report_at = None;
        loop {
            tokio::select! {
                biased;
                Ok(()) = fingerprint.changed() => {
                    let registration = Registration {
                        fingerprint: fingerprint.borrow_and_update().clone(),
                        secret: node.secret.clone(),
                        open_api: false,
                        affiliation: Some(self.affiliation.affiliation(allocations.is_empty())),
                    };
                    session.send(&ToServer::Register(registration)).await?;
                }
                () = sleep_until(session.deadline), if !session.awaiting => session.send_heartbeat().await?,
                message = session.link.receiver.receive() => self.receive(message?, &mut session).await?,
                () = sleep_until(session.deadline), if session.awaiting => return Err(ConnectionError::Silent),
                () = allocations.reported.notified() => {}
                () = sleep_until(report_at.unwrap_or(session.deadline)), if report_at.is_some() => {}
                () = node.lookups.changed.notified() => {}
                () = allocations.strays.asked.notified() => {}
                () = node.self_drain.asked.notified() => {}
            }
            if node.tunnel.borrow().is_some() {
                session.look_up(&node).await?;
            }
            // Until the cluster has an identity, some of its servers may be of a release that has neither
            // strays nor disks that start empty, and that stops at what it cannot read.
            let is_upgraded = self.affiliation.has_cluster();
            if node.tunnel.borrow().is_some() && is_upgraded {
                session.ask_about_strays(&allocations).await?;
                if node.self_drain.is_returning() {
                    if !std::mem::replace(&mut session.has_told_of_return, true) {
                        session.send(&ToServer::Return).await?;
                    }
                } else if let Some(question) = node.self_drain.take_question() {
                    session.send(&question).await?;
                }
            }
            report_at = allocations.gathers_until();
            if !session.in_flight && report_at.is_none() && node.tunnel.borrow().is_some() {
                session.report(&allocations, is_upgraded).await?;
            }
        }
    }

    async fn receive(
        &mut self,
        message: ToNode,
        session: &mut Session,
    ) -> Result<(), ConnectionError> {
        let (node, allocations) = (&self.node, &self.allocations);
        match message {
            ToNode::Refused { reason } => return Err(ConnectionError::Refused(reason)),
            ToNode::Welcome { region, .. } if region != node.config.region => {
                return Err(ConnectionError::Region(region));
            }
            ToNode::Welcome { identity: None, .. } if self.affiliation.has_cluster() => {
                return Err(ConnectionError::NoClusterId);
            }
            ToNode::TakeInventory => session.send_inventory(node, allocations.clone()).await?,
            ToNode::Welcome {
                heartbeat,
                identity,
                ..
            } => {
                if let Some((cluster, position)) = identity {
                    self.affiliation.join(cluster, position);
                }
                *lock(&node.refusal) = None;
                if std::mem::take(&mut self.has_unsaved_servers) {
                    KnownServers::note(&node.config, &lock(&node.learnt_servers));
                }
                self.heartbeat_due = session.schedule(heartbeat, node.clock.uptime());
                if (node.tunnel.send_replace(Some(session.link.tunnel.clone()))).is_none() {
                    tracing::info!("node is registered");
                    allocations.set_contact(None);
                    node.lookups.reconnected();
                }
            }
            ToNode::Alive { heartbeat } => {
                self.heartbeat_due = session.schedule(heartbeat, node.clock.uptime())
            }
            ToNode::Committed { sequence, index } if sequence == session.sequence => {
                self.affiliation.advance(index);
                session.in_flight = false;
                allocations.committed();
            }
            ToNode::Committed { .. } => {}
            ToNode::Answers(asker, answers) => node.lookups.receive(&asker, answers),
            ToNode::Strays(verdicts) => allocations.strays.receive(verdicts),
            ToNode::Leaving {
                was_eligible,
                is_done,
            } => node.self_drain.hear(was_eligible, is_done),
            ToNode::Returned => node.self_drain.has_returned(),
            ToNode::Assignments(assignments) => {
                self.retry = FIRST_RETRY;
                self.affiliation.advance(assignments.index);
                allocations.assign(assignments);
            }
        }
        Ok(())
    }
}

impl Session {
    async fn send(&mut self, message: &ToServer) -> Result<(), ConnectionError> {
        let sent = timeout(ANSWER_TIMEOUT, self.link.send(message)).await;
        Ok(sent.map_err(|_| ConnectionError::Silent)??)
    }

    async fn send_inventory(
        &mut self,
        node: &NodeContext,
        allocations: Arc<Allocations>,
    ) -> Result<(), ConnectionError> {
        tracing::info!("the servers may not know all that this node holds, and are told");

        let take = move || allocations.inventory();
        let inventory = node.tasks.spawn_blocking(take).await;
        let inventory = inventory.map_err(|panic| link::Error::Io(panic.into()))?;
        for holding in inventory.holdings {
            self.send(&ToServer::Holding(holding)).await?;
        }
        let unreadable = inventory.unreadable;
        self.deadline = Instant::now() + INVENTORY_TIMEOUT;
        self.send(&ToServer::InventoryDone { unreadable }).await
    }

    /// Returns when the next heartbeat is due.
    fn schedule(&mut self, heartbeat: Span, now: Uptime) -> Uptime {
        let interval = heartbeat
            .to_duration()
            .clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT);
        self.deadline = Instant::now() + interval;
        self.answer_timeout = interval.clamp(SHORTEST_ANSWER_TIMEOUT, ANSWER_TIMEOUT);
        self.awaiting = false;
        now + interval.into()
    }

    async fn send_heartbeat(&mut self) -> Result<(), ConnectionError> {
        self.deadline = Instant::now() + self.answer_timeout;
        self.awaiting = true;
        self.send(&ToServer::Heartbeat).await
    }

    async fn look_up(&mut self, node: &NodeContext) -> Result<(), ConnectionError> {
        let changes = node.lookups.take_changes();
        if changes.is_empty() {
            return Ok(());
        }
        self.send(&ToServer::Lookups(changes)).await
    }

    async fn ask_about_strays(&mut self, allocations: &Allocations) -> Result<(), ConnectionError> {
        let ids = allocations.strays.take_question();
        if ids.is_empty() {
            return Ok(());
        }
        self.send(&ToServer::Strays(ids)).await
    }

    async fn report(
        &mut self,
        allocations: &Allocations,
        is_upgraded: bool,
    ) -> Result<(), ConnectionError> {
        let mut reports = allocations.take_reports();
        for hand_over in reports
            .iter_mut()
            .filter_map(|report| report.hand_over.as_mut())
        {
            if hand_over.disk == DiskStage::StartedEmpty && !is_upgraded {
                hand_over.disk = DiskStage::Inherited;
            }
        }
        if reports.is_empty() {
            return Ok(());
        }
        self.sequence += 1;
        self.in_flight = true;
        let sequence = self.sequence;
        self.send(&ToServer::Reports { sequence, reports }).await
    }
}

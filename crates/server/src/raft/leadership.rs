//! Who leads: this server's own leadership terms, and its view of everyone else's.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::{Instant as _, ReadPolicy};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Cluster, LeaderId, Proposal, ServerId, Vote};
use crate::locking::Lock;

/// How long a request or a node waits for there to be a leader.
pub(crate) const LEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(10);
/// Survivors stand one after another, so that their votes do not split.
const CANDIDATES_APART: Duration = Duration::from_millis(40);
const EARLY_CAMPAIGNS: usize = 4;
const PROBES: usize = 3;
/// How long a read waits for a leader that is heard, but does not get on with its log.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Leader {
    Unknown,
    /// This server, since the barrier at this index.
    Here(u64),
    There {
        address: Arc<str>,
        term: u64,
    },
}

/// An unbroken stretch of leadership: all that its duties propose reaches the log, in order, up
/// to some point, and nothing after it. One Raft term may hold several of these.
#[derive(Clone)]
pub(crate) struct LeadershipTerm {
    pub(super) leader: LeaderId,
    over: CancellationToken,
}

impl LeadershipTerm {
    pub(crate) fn term(&self) -> u64 {
        self.leader.term
    }

    pub(crate) fn end(&self) {
        self.over.cancel();
    }

    pub(super) fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }
}

impl Cluster {
    /// Where requests should go.
    pub(crate) fn leader(&self) -> watch::Receiver<Leader> {
        self.leader.subscribe()
    }

    pub(crate) fn leads(&self) -> bool {
        matches!(*self.leader.borrow(), Leader::Here(_))
    }

    pub(crate) fn term(&self) -> u64 {
        let metrics = self.raft.server_metrics();
        metrics.borrow_watched().vote.leader_id.term
    }

    pub(crate) fn leader_address(&self) -> Option<String> {
        match &*self.leader.borrow() {
            Leader::Unknown => None,
            Leader::Here(_) => Some(self.me.address.clone()),
            Leader::There { address, .. } => Some(address.to_string()),
        }
    }

    /// Whether the cluster has no other server, not even one that is joining.
    pub(crate) fn is_alone(&self) -> bool {
        self.alone.load(Ordering::Relaxed)
    }

    /// Whether the state here holds every write that any server has answered so far.
    pub(crate) async fn confirm_leadership(&self) -> bool {
        let confirmed = self.raft.ensure_linearizable(ReadPolicy::ReadIndex);
        matches!(timeout(CONFIRMATION_TIMEOUT, confirmed).await, Ok(Ok(_)))
    }

    /// How long ago this server was last in touch with a leader, itself included. `None` until it
    /// has caught up with one: before that it may lack even what it showed before it was restarted.
    pub(crate) fn staleness(&self) -> Option<Duration> {
        if self.leads() {
            return Some(Duration::ZERO);
        }
        let contact = *self.contact.locked();
        let since = contact.filter(|_| self.publisher.is_open())?;
        Some(since.elapsed())
    }

    pub(super) fn heard_from_leader(&self) {
        *self.contact.locked() = Some(Instant::now());
        if *self.leader.borrow() == Leader::Unknown {
            self.leader_spoke.notify_one();
        }
    }

    /// The vote that made this server Raft's leader, while it is.
    fn mandate(&self) -> Option<Vote> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        metrics.state.is_leader().then_some(metrics.vote)
    }

    /// Waits until this server leads and has applied all that was proposed before.
    /// `None` means that Raft has stopped.
    pub(crate) async fn win(&self) -> Option<(LeadershipTerm, u64)> {
        let mut metrics = self.raft.server_metrics();
        loop {
            let Some(vote) = self.mandate() else {
                metrics.changed().await.ok()?;
                continue;
            };
            let leadership = LeadershipTerm {
                leader: vote.leader_id,
                over: CancellationToken::new(),
            };
            let barrier = self
                .proposer
                .during(&leadership)
                .propose(Proposal::barrier());
            let passed = tokio::select! {
                biased;
                passed = barrier => passed.ok(),
                () = self.deposed(&leadership) => None,
            };
            if let Some(outcome) = passed {
                self.publisher.open();
                if let Err(error) = self.rollback.note_caught_up(None).await {
                    tracing::warn!(%error, "cannot update server.json");
                }
                // Only now is the state known to hold every variable.
                if self.review_keys() {
                    return Some((leadership, outcome.index));
                }
                self.pass_the_lead_on(&leadership).await;
            }
            leadership.end();
            if self.failure().is_some() {
                return None;
            }
            sleep(RETRY).await;
        }
    }

    /// For a server that has won an election, but must not lead.
    async fn pass_the_lead_on(&self, leadership: &LeadershipTerm) {
        self.keys.stand_aside();
        while self.keys.is_odd(self.id())
            && self
                .mandate()
                .is_some_and(|vote| vote.leader_id == leadership.leader)
        {
            match self.successor() {
                Some((_, matched)) if matched >= self.extent().last => self.hand_over().await,
                _ => sleep(CHECK_INTERVAL).await,
            }
        }
    }

    /// Draws requests and nodes to this server.
    pub(crate) fn proclaim(&self, since: u64) {
        self.leader.send_replace(Leader::Here(since));
    }

    pub(crate) fn abdicate(&self) {
        *self.contact.locked() = Some(Instant::now());
        self.leader.send_replace(Leader::Unknown);
        self.leader_spoke.notify_one();
    }

    /// Ends when another server leads, when this one is out of touch with the majority, when its
    /// keys have become the odd ones, or when one of the leadership term's proposals has failed.
    pub(crate) async fn lost(&self, leadership: &LeadershipTerm) {
        let out_of_touch = async {
            let mut heard = Instant::now();
            while heard.elapsed() < 2 * self.lease() && !self.keys.is_odd(self.id()) {
                sleep(if self.is_alone() {
                    self.lease()
                } else {
                    CHECK_INTERVAL
                })
                .await;
                let metrics = self.raft.data_metrics();
                let acknowledged = metrics.borrow_watched().last_quorum_acked;
                heard = match acknowledged {
                    _ if self.is_alone() => Instant::now(),
                    Some(time) => heard.max(Instant::now() - time.elapsed()),
                    None => heard,
                };
            }
        };
        tokio::select! {
            () = leadership.over.cancelled() => {}
            () = self.deposed(leadership) => {}
            () = out_of_touch => {}
        }
    }

    pub(super) async fn deposed(&self, leadership: &LeadershipTerm) {
        let mut metrics = self.raft.server_metrics();
        while self
            .mandate()
            .is_some_and(|it| it.leader_id == leadership.leader)
            && metrics.changed().await.is_ok()
        {}
    }

    /// For how long after a leader's last word no other can be elected.
    pub(super) fn lease(&self) -> Duration {
        Duration::from_millis(self.raft.config().election_timeout_max)
    }

    /// Why Raft stopped, if it has.
    pub(crate) fn failure(&self) -> Option<String> {
        if let Some(reason) = self.rollback.divergence.get() {
            return Some(reason.clone());
        }
        let metrics = self.raft.metrics();
        let state = &metrics.borrow_watched().running_state;
        state.as_ref().err().map(ToString::to_string)
    }

    /// Makes the most up-to-date of the others the leader, and waits a while for it to take over.
    pub(crate) async fn hand_over(&self) {
        if let Some((successor, _)) = self.successor() {
            self.hand_over_to(successor).await;
        }
    }

    /// Returns the address of the server that has taken over, if one has in time.
    pub(crate) async fn hand_over_to(&self, successor: ServerId) -> Option<Arc<str>> {
        self.raft.trigger().transfer_leader(successor).await.ok()?;
        let mut leader = self.leader();
        let taken_over = leader.wait_for(|leader| matches!(leader, Leader::There { .. }));
        match timeout(2 * self.lease(), taken_over)
            .await
            .ok()
            .and_then(Result::ok)
            .as_deref()
        {
            Some(Leader::There { address, .. }) => {
                tracing::info!("handed the lead over");
                Some(address.clone())
            }
            _ => {
                tracing::warn!("no other server took the lead over");
                None
            }
        }
    }

    /// Whether a voter's keys let it lead.
    pub(crate) fn may_lead(&self, id: ServerId) -> bool {
        !self.keys.is_odd(id)
    }

    /// The most up-to-date of the other servers that may lead, and how far its log is known to go.
    fn successor(&self) -> Option<(ServerId, u64)> {
        let progress = self
            .raft
            .data_metrics()
            .borrow_watched()
            .replication
            .clone()?;
        let in_touch = self.in_touch();
        let others = self.other_voters().into_iter().map(|entry| entry.id);
        let candidates = others.filter(|id| in_touch.contains(id) && !self.keys.is_odd(*id));
        let matched = |id| Some((id, progress.get(&id).copied()??.index));
        candidates
            .filter_map(matched)
            .max_by_key(|(_, index)| *index)
    }

    /// On the leader: itself, and the servers that have answered it lately.
    pub(crate) fn in_touch(&self) -> BTreeSet<ServerId> {
        let heard = self.raft.data_metrics().borrow_watched().heartbeat.clone();
        let heard = heard.into_iter().flatten();
        let recent = heard.filter_map(|(id, time)| (time?.elapsed() < self.lease()).then_some(id));
        recent.chain([self.id()]).collect()
    }

    /// The other server that Raft takes for the leader, whether or not it has been heard lately.
    fn followed(&self) -> Option<(Vote, ServerId, String)> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let id = metrics.current_leader.filter(|id| *id != self.id())?;
        let address = metrics.membership_config.get_node(&id)?.address.clone();
        Some((metrics.vote, id, address))
    }

    /// Keeps this server's view of the cluster up to date.
    pub(super) async fn track(self: Arc<Self>) {
        let mut metrics = self.raft.server_metrics();
        loop {
            self.note_membership();
            self.note_leader();
            tokio::select! {
                changed = metrics.changed() => if changed.is_err() { break },
                () = self.leader_spoke.notified() => {}
                () = sleep(CHECK_INTERVAL), if !self.is_alone() => {}
            }
        }
        self.leader.send_replace(Leader::Unknown);
    }

    fn note_leader(&self) {
        let recent = (self.contact.locked()).is_some_and(|it| it.elapsed() < 2 * self.lease());
        let now = match self.followed().filter(|_| recent) {
            Some((vote, _, address)) => Leader::There {
                address: address.into(),
                term: vote.leader_id.term,
            },
            None => Leader::Unknown,
        };
        if now != Leader::Unknown && !self.publisher.is_open() && self.has_caught_up() {
            self.publisher.open();
        }
        self.leader.send_if_modified(|known| {
            let is_news = !matches!(known, Leader::Here(_)) && *known != now;
            if is_news {
                match &now {
                    Leader::There { address, term } => {
                        tracing::info!(term, "following the leader at {address}")
                    }
                    _ => tracing::warn!("the leader is not heard from"),
                }
                *known = now;
            }
            is_news
        });
    }

    /// On a busy cluster there is always more to apply, so the goal is the leader's first entry
    /// or whatever this server had at its start, whichever is later.
    fn has_caught_up(&self) -> bool {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        metrics.last_applied.is_some_and(|applied| {
            applied.leader_id == metrics.vote.leader_id
                && (Some(applied) >= self.last_at_start
                    || Some(applied) >= metrics.cluster_committed)
        })
    }

    /// When a leader's process ends, its machine closes its connections and refuses new ones.
    /// There is then no doubt to wait out. A majority has to have seen the same, or it would not
    /// vote; and nothing relies on the leader's lease but the avoidance of needless elections.
    pub(super) async fn replace_dead_leaders(self: Arc<Self>) {
        loop {
            self.leader_hung_up.notified().await;
            let Some((vote, id, address)) = self.followed() else {
                continue;
            };
            if !self.refuses_connections(id, &address).await {
                continue;
            }
            let void_lease = TransferLeaderRequest::new(vote, id, None);
            self.raft.handle_transfer_leader(void_lease).await.ok();
            let voters: Vec<_> = self.raft.voter_ids().filter(|it| *it != id).collect();
            for voter in voters.iter().cycle().take(voters.len() * EARLY_CAMPAIGNS) {
                if self.followed().is_none_or(|(now, ..)| now != vote) {
                    break;
                }
                if *voter == self.id() {
                    self.raft.trigger().elect(true).await.ok();
                }
                sleep(CANDIDATES_APART).await;
            }
        }
    }

    /// A dying process may still accept one.
    async fn refuses_connections(&self, id: ServerId, address: &str) -> bool {
        for _ in 0..PROBES {
            match self.peers.ping(id, address).await.map_err(|it| it.kind()) {
                Err(std::io::ErrorKind::ConnectionRefused) => return true,
                Ok(_) | Err(std::io::ErrorKind::TimedOut) => break,
                Err(_) => sleep(RETRY).await,
            }
        }
        false
    }
}

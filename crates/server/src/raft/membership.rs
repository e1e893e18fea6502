//! The list of servers, and the leader's changes to it.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;
use tokio::time::timeout;

use super::wire::{Hello, JoinStatus};
use super::{Cluster, Member, Proposal, ServerId};
use crate::locking::Lock;

pub const MAX_SERVERS: usize = 9;
/// A new server gets its vote once it lacks no more entries than this.
const MAX_LAG: u64 = 256;
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);

type Change = ChangeMembers<ServerId, Member>;

pub(crate) struct ClusterServer {
    pub(crate) id: ServerId,
    pub(crate) member: Member,
    pub(crate) votes: bool,
}

/// Why the leader does not let a server join.
#[derive(Debug, thiserror::Error)]
enum JoinError {
    #[error("a cluster has at most {MAX_SERVERS} servers")]
    Full,
    #[error("its data directory is a copy of that of {original}; start it with an empty one")]
    Copy { original: String },
    #[error("its data belongs to another cluster; start it with an empty data directory")]
    OtherCluster,
    #[error("it runs an older release, which lacks the command {lacks}")]
    OlderRelease { lacks: String },
    #[error("it cannot be reached at {address} (advertise.rpc): {source}")]
    Unreachable { address: String, source: io::Error },
}

/// Why the list of servers was not changed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error("it is not one of the servers")]
    UnknownServer,
    #[error("that would leave no majority: {answering} of the {remaining} other voters answer")]
    LeavesNoMajority { answering: usize, remaining: usize },
    #[error("a majority of the servers does not answer")]
    TimedOut,
    #[error(transparent)]
    Failed(Box<dyn Error + Send + Sync>),
}

impl Cluster {
    /// As this server's log has them, by name.
    pub(crate) fn servers(&self) -> Vec<ClusterServer> {
        let metrics = self.raft.server_metrics();
        let stored = metrics.borrow_watched().membership_config.clone();
        let server = |(id, member): (&ServerId, &Member)| ClusterServer {
            id: *id,
            member: if *id == self.id() { &self.me } else { member }.clone(),
            votes: stored.voter_ids().any(|voter| voter == *id),
        };
        let mut servers: Vec<_> = stored.nodes().map(server).collect();
        servers.sort_by(|a, b| a.member.name.cmp(&b.member.name));
        servers
    }

    /// The servers' names, as their certificates have them.
    pub(crate) fn agent_names(&self) -> Vec<String> {
        self.servers()
            .iter()
            .map(|server| server.member.name.to_lowercase())
            .collect()
    }

    pub(super) fn other_voters(&self) -> Vec<ClusterServer> {
        let mut servers = self.servers();
        servers.retain(|server| server.votes && server.id != self.id());
        servers
    }

    pub(crate) fn addresses(&self) -> Vec<String> {
        self.peers.addresses.locked().values().cloned().collect()
    }

    /// Each server, and whether it answers just now. One that is in no cluster lists itself.
    pub(crate) async fn roll_call(&self) -> Vec<(ClusterServer, bool)> {
        let mut servers = self.servers();
        if servers.iter().all(|server| server.id != self.id()) {
            servers.push(ClusterServer {
                id: self.id(),
                member: self.me.clone(),
                votes: false,
            });
        }
        let call = async |server: ClusterServer| {
            let present = server.id == self.id()
                || (self.peers.ping(server.id, &server.member.address).await).is_ok();
            (server, present)
        };
        join_all(servers.into_iter().map(call)).await
    }

    pub(super) fn note_membership(&self) {
        let metrics = self.raft.server_metrics();
        let stored = metrics.borrow_watched().membership_config.clone();
        let mut noted = self.noted_membership.locked();
        if noted.as_ref() == Some(&stored) {
            return;
        }
        let servers = self.servers();
        let is_alone = matches!(&servers[..], [only] if only.id == self.id());
        self.alone.store(is_alone, Ordering::Relaxed);
        let address = |server: &ClusterServer| (server.id, server.member.address.clone());
        *self.peers.addresses.locked() = servers.iter().map(address).collect();
        let lacks = |ClusterServer { member, .. }: &ClusterServer| {
            let kinds = self.me.commands.difference(&member.commands);
            let lack = |kind: &String| (kind.clone(), member.name.clone());
            kinds.map(lack).collect::<Vec<_>>()
        };
        *self.unknown_commands.locked() = servers.iter().flat_map(lacks).collect();
        *noted = Some(stored);
        self.keys.review_due.notify_one();
    }

    /// Why a proposal must not reach the log.
    pub(super) fn objection_to(&self, proposal: &Proposal) -> Option<String> {
        if proposal.stores_a_secret()
            && let Some(reason) = self.objection_to_sealing()
        {
            return Some(reason);
        }
        // A server that met a command it cannot read would have to stop.
        let unknown = self.unknown_commands.locked();
        if unknown.is_empty() {
            return None;
        }
        let kinds = proposal.kinds();
        let (kind, server) = kinds.iter().find_map(|kind| unknown.get_key_value(kind))?;
        Some(format!(
            "this needs the command {kind}, which server {server} does not know: upgrade or remove it first"
        ))
    }

    /// On the leader: takes a server one step towards being a voter with an up-to-date record.
    pub(super) async fn consider(&self, hello: Hello) -> JoinStatus {
        let Ok(_one_at_a_time) = self.changing.try_lock() else {
            return JoinStatus::Underway;
        };
        match self.next_step(&hello).await {
            Ok(None) => JoinStatus::Admitted,
            Ok(Some(changes)) => {
                for change in changes {
                    if let Err(reason) = self.change(change).await {
                        tracing::debug!(%reason, "cannot change the list of servers");
                        break;
                    }
                }
                JoinStatus::Underway
            }
            Err(reason) => JoinStatus::Refused(reason.to_string()),
        }
    }

    async fn next_step(&self, hello: &Hello) -> Result<Option<Vec<Change>>, JoinError> {
        let (id, member) = (hello.id, &hello.member);
        let metrics = self.raft.metrics().borrow_watched().clone();
        let stored = &metrics.membership_config;
        let recorded = stored.get_node(&id);
        if recorded == Some(member) {
            if stored.voter_ids().any(|voter| voter == id) {
                return Ok(None);
            }
            let matched = (metrics.replication.as_ref()).and_then(|all| *all.get(&id)?);
            if matched.is_none_or(|it| Some(it.index + MAX_LAG) < metrics.last_log_index) {
                return Ok(Some(Vec::new()));
            }
            tracing::info!("server {} has caught up, and gets a vote", member.name);
            return Ok(Some(vec![Change::AddVoterIds([id].into())]));
        }
        if id != self.id() || *member != self.me {
            self.vet(hello, recorded).await?;
        }
        // It answers at that address, so whichever server was there before is gone for good.
        let servers = self.servers();
        let evicted =
            (servers.iter()).filter(|it| it.id != id && it.member.address == member.address);
        let mut changes: Vec<_> = evicted.map(removal).collect();
        if recorded.is_none() {
            if servers.len() - changes.len() >= MAX_SERVERS {
                return Err(JoinError::Full);
            }
            tracing::info!("server {} joins from {}", member.name, member.address);
        }
        changes.push(Change::SetNodes(BTreeMap::from([(id, member.clone())])));
        Ok(Some(changes))
    }

    async fn vet(&self, hello: &Hello, recorded: Option<&Member>) -> Result<(), JoinError> {
        let (servers, address) = (self.servers(), &hello.member.address);
        if let Some(earlier) = recorded.filter(|it| it.address != *address)
            && let Ok(twin) = self.peers.ping(hello.id, &earlier.address).await
            && twin.address != *address
        {
            return Err(JoinError::Copy {
                original: twin.name,
            });
        }
        let is_ours =
            hello.cluster.is_empty() || servers.iter().any(|it| hello.cluster.contains(&it.id));
        if recorded.is_none() && !is_ours {
            return Err(JoinError::OtherCluster);
        }
        let in_use = |kind: &&String| servers.iter().all(|it| it.member.commands.contains(*kind));
        if let Some(kind) = self
            .me
            .commands
            .difference(&hello.member.commands)
            .find(in_use)
            && recorded.is_none()
        {
            return Err(JoinError::OlderRelease {
                lacks: kind.clone(),
            });
        }
        let reached = self.peers.ping(hello.id, address).await;
        let unreachable = |source| JoinError::Unreachable {
            address: address.clone(),
            source,
        };
        reached.map(drop).map_err(unreachable)
    }

    /// An operator's `remove-peer`, on the leader.
    pub(crate) async fn remove(self: &Arc<Self>, id: ServerId) -> Result<(), ChangeError> {
        let cluster = self.clone();
        // A change of voters is two entries, and the second must follow even if the caller leaves.
        let removing = tokio::spawn(async move {
            let _one_at_a_time = cluster.changing.lock().await;
            let (servers, in_touch) = (cluster.servers(), cluster.in_touch());
            let server = servers.iter().find(|it| it.id == id);
            let server = server.ok_or(ChangeError::UnknownServer)?;
            let remaining = || servers.iter().filter(|it| it.votes && it.id != id);
            let answering = remaining().filter(|it| in_touch.contains(&it.id)).count();
            if 2 * answering <= remaining().count() {
                return Err(ChangeError::LeavesNoMajority {
                    answering,
                    remaining: remaining().count(),
                });
            }
            cluster.change(removal(server)).await?;
            tracing::info!("removed server {}", server.member.name);
            Ok(())
        });
        removing
            .await
            .map_err(|error| ChangeError::Failed(error.into()))?
    }

    /// Completes a change of voters that an earlier leader left half done.
    pub(crate) async fn finish_change(self: Arc<Self>) {
        let _one_at_a_time = self.changing.lock().await;
        let metrics = self.raft.server_metrics();
        let stored = metrics.borrow_watched().membership_config.clone();
        if stored.get_joint_config().len() > 1 {
            self.change(Change::AddVoterIds(BTreeSet::new())).await.ok();
        }
    }

    async fn change(&self, change: Change) -> Result<(), ChangeError> {
        let changed = timeout(CHANGE_TIMEOUT, self.raft.change_membership(change, false)).await;
        self.note_membership();
        let changed = changed.map_err(|_| ChangeError::TimedOut)?;
        changed
            .map(drop)
            .map_err(|error| ChangeError::Failed(error.into()))
    }
}

fn removal(server: &ClusterServer) -> Change {
    match server.votes {
        true => Change::RemoveVoters([server.id].into()),
        false => Change::RemoveNodes([server.id].into()),
    }
}

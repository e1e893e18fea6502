//! The replicated log: openraft, its storage, and the servers that share it.

pub(crate) mod backup;
mod directory;
mod frame;
mod history_gaps;
mod joining;
mod keys;
mod leadership;
mod log;
mod machine;
mod member;
mod membership;
mod network;
mod progress;
mod proposal;
mod proposer;
mod recovery;
mod restore;
mod rollback;
mod service;
mod snapshot;
mod tail;
mod wire;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use muster_state::{Outcome, Refusal};
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias;
use openraft::{SnapshotPolicy, impls};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};

use self::directory::Directory;
use self::joining::KnownServers;
use self::keys::KeyCheck;
pub(crate) use self::leadership::{LEADER_TIMEOUT, Leader, LeadershipTerm};
use self::log::Log;
use self::machine::{Compaction, Machine};
pub(crate) use self::member::Member;
pub(crate) use self::membership::ClusterServer;
pub use self::membership::MAX_SERVERS;
use self::network::{Network, Peers};
pub(crate) use self::progress::Progress;
pub(crate) use self::proposal::Proposal;
pub(crate) use self::proposer::{Proposer, WriteError};
pub use self::recovery::Recovery;
pub(crate) use self::restore::{StageError, StagedBackup};
use self::rollback::RollbackGuard;
use crate::Config;
use crate::history::History;
use crate::publisher::Publisher;
use crate::start_error::StartError;

/// With `raft_multiplier = 1`. A follower stands for election once the leader has been silent for
/// the lease and then for between half of it and all of it again.
const HEARTBEAT_MILLISECONDS: u64 = 200;
const LEASE_MILLISECONDS: u64 = 1000;
/// Entries outlast their snapshot by this long, so that a follower a moment behind needs none.
const PURGE_DELAY: Duration = Duration::from_secs(2);
/// The thread that syncs the log also deletes its files, so it is given only a few at a time.
const PURGE_STEP_BYTES: u64 = 8 << 20;
const PURGE_PAUSE: Duration = Duration::from_millis(20);

pub(crate) type ServerId = u64;
/// `None` for Raft's own entries.
type Reply = Option<Result<Outcome, Refusal>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Types;

impl openraft::RaftTypeConfig for Types {
    type D = Proposal;
    type R = Reply;
    type NodeId = ServerId;
    type Node = Member;
    type Term = u64;
    type LeaderId = LeaderId;
    type Vote = impls::Vote<LeaderId>;
    type Membership = impls::Membership<ServerId, Member>;
    type MembershipEdit = impls::ChangeMembers<ServerId, Member>;
    type Payload = openraft::EntryPayload<Proposal, Self::Membership>;
    type Entry = openraft::Entry<LeaderId, Self::Payload>;
    type Responder<T: Send + 'static> = proposer::Callback<T>;
    type Batch<T: Send + 'static> = impls::InlineBatch<T>;
    type AsyncRuntime = impls::TokioRuntime;
    type ErrorSource = impls::BoxedErrorSource;
}

type Raft = openraft::Raft<Types, Machine>;
type LeaderId = impls::leader_id_adv::LeaderId<u64, ServerId>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Payload = alias::PayloadOf<Types>;
type Vote = alias::VoteOf<Types>;
type Membership = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, File>;

/// This server's part in the cluster. Its methods are spread over the modules here, by subject.
pub(crate) struct Cluster {
    raft: Raft,
    config: Arc<Config>,
    pub(crate) me: Member,
    pub(crate) proposer: Proposer,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) history: Arc<History>,
    peers: Arc<Peers>,
    rollback: Arc<RollbackGuard>,
    keys: Arc<KeyCheck>,

    leader: watch::Sender<Leader>,
    contact: Mutex<Option<Instant>>,
    last_at_start: Option<LogId>,
    leader_spoke: Notify,
    leader_hung_up: Notify,
    /// Set whenever another server opens a connection to this one.
    pub(crate) was_called: AtomicBool,

    known_servers: Mutex<KnownServers>,
    met_someone: Notify,
    /// Held through a change to the list of servers.
    changing: tokio::sync::Mutex<()>,
    /// What the next two were worked out from.
    noted_membership: Mutex<Option<Arc<Membership>>>,
    alone: AtomicBool,
    /// Each kind of command that some server lacks, and that server's name.
    unknown_commands: Mutex<BTreeMap<String, String>>,
}

/// The last entry that each part of this server has; 0 for none.
pub(crate) struct Extent {
    pub(crate) last: u64,
    pub(crate) applied: u64,
    pub(crate) snapshot: u64,
    pub(crate) purged: u64,
}

impl Cluster {
    pub(crate) fn id(&self) -> ServerId {
        *self.raft.node_id()
    }

    pub(crate) fn extent(&self) -> Extent {
        let metrics = self.raft.data_metrics();
        let log = metrics.borrow_watched();
        let index = |entry: Option<LogId>| entry.map_or(0, |it| it.index);
        Extent {
            last: index(log.last_log),
            applied: index(log.last_applied),
            snapshot: index(log.snapshot),
            purged: index(log.purged),
        }
    }
}

/// This server's copy of the log and the state.
pub(crate) struct Replica {
    pub(crate) cluster: Arc<Cluster>,
    directory: Weak<Directory>,
    /// Tasks that hold a handle to the cluster, and so would not end by themselves.
    helpers: JoinSet<()>,
}

impl Replica {
    pub(crate) async fn start(config: Arc<Config>, me: Member) -> Result<Self, StartError> {
        let (path, min_log_bytes) = (config.data_dir.clone(), config.min_snapshot_log_bytes);
        let retention = config.history_retention;
        let opened = spawn_blocking(move || {
            let existed = Directory::exists(&path);
            let (directory, log, mut machine) =
                open_storage(Directory::open(&path)?, min_log_bytes)?;
            let history = machine.open_history(&path, retention);
            let history =
                history.map_err(|error| StartError::storage(&History::path_in(&path), error))?;
            // This may be the disk of a member, from before it joined. With a new id it joins
            // anew, and cannot vote in that member's name.
            if existed && log.is_blank() {
                let renamed = directory.update(|identity| identity.id = rand::random());
                renamed.map_err(|error| StartError::storage(&path, error))?;
            }
            Ok::<_, StartError>((directory, log, machine, history))
        });
        let (directory, log, machine, history) = opened.await.map_err(StartError::raft)??;
        let (publisher, compaction) = (machine.publisher(), machine.compaction.clone());
        let (peers, last_at_start) = (Arc::new(Peers::new(config.transport.clone())), log.last());
        let (rollback, keys) = (
            Arc::new(RollbackGuard::new(&directory)),
            Arc::<KeyCheck>::default(),
        );
        let network = Network {
            peers: peers.clone(),
            rollback: rollback.clone(),
            keys: keys.clone(),
        };
        let raft = Raft::new(
            directory.identity().id,
            settings(&config),
            network,
            log,
            machine,
        );
        let (proposer, queue) = Proposer::new();
        let cluster = Arc::new(Cluster {
            raft: raft.await.map_err(StartError::raft)?,
            config,
            me,
            proposer,
            publisher,
            history,
            peers,
            rollback,
            keys,
            leader: watch::Sender::new(Leader::Unknown),
            contact: Mutex::default(),
            last_at_start,
            leader_spoke: Notify::new(),
            leader_hung_up: Notify::new(),
            was_called: AtomicBool::new(false),
            known_servers: Mutex::default(),
            met_someone: Notify::new(),
            changing: tokio::sync::Mutex::default(),
            noted_membership: Mutex::default(),
            alone: AtomicBool::new(false),
            unknown_commands: Mutex::default(),
        });
        cluster.wake().await?;

        let mut helpers = JoinSet::new();
        helpers.spawn(proposer::append_in_order(cluster.clone(), queue));
        helpers.spawn(snapshot_when_due(cluster.clone(), compaction.clone()));
        helpers.spawn(purge_after_snapshots(cluster.clone(), compaction));
        helpers.spawn(cluster.clone().track());
        helpers.spawn(cluster.clone().replace_dead_leaders());
        helpers.spawn(cluster.clone().survey_voters());
        helpers.spawn(cluster.clone().watch_keys());
        helpers.spawn(cluster.clone().call_on_silent_servers());
        helpers.spawn(cluster.clone().join());
        helpers.spawn(cluster.clone().fill_history_gaps());
        Ok(Self {
            cluster,
            directory: Arc::downgrade(&directory),
            helpers,
        })
    }

    /// Returns once the files are closed and the directory is unlocked.
    pub(crate) async fn shutdown(mut self) {
        self.cluster.history.stop_waiting();
        self.helpers.shutdown().await;
        self.cluster.raft.shutdown().await.ok();
        self.cluster.leader.send_replace(Leader::Unknown);
        let history = self.cluster.history.clone();
        spawn_blocking(move || history.flush()).await.ok();
        Directory::released(&self.directory).await;
    }
}

impl Cluster {
    /// A server that is on its own has nobody to wait for.
    async fn wake(&self) -> Result<(), StartError> {
        let is_new = !self.raft.is_initialized().await.map_err(StartError::raft)?;
        let servers = &self.config.servers;
        if is_new && servers.expect == 1 && servers.join.is_empty() {
            let alone = BTreeMap::from([(self.id(), self.me.clone())]);
            let founded = self.raft.initialize(alone).await;
            founded.map_err(StartError::raft)?;
        }
        // Raft publishes its view between two messages.
        let published = self
            .raft
            .with_raft_state(|it| it.membership_state.effective().clone());
        let members = published.await.map_err(StartError::raft)?.nodes().count();
        let waiting = self.raft.wait(None);
        let has_them = waiting.metrics(
            |it| it.membership_config.nodes().count() == members,
            "its members",
        );
        has_them.await.map_err(StartError::raft)?;
        self.note_membership();
        if !is_new && self.is_alone() {
            let elected = self.raft.trigger().elect(false).await;
            elected.map_err(StartError::raft)?;
        }
        Ok(())
    }
}

fn settings(config: &Config) -> Arc<openraft::Config> {
    let multiplier = u64::from(config.servers.raft_multiplier);
    Arc::new(openraft::Config {
        heartbeat_interval: HEARTBEAT_MILLISECONDS * multiplier,
        election_timeout_min: LEASE_MILLISECONDS * multiplier / 2,
        election_timeout_max: LEASE_MILLISECONDS * multiplier,
        // A server that was cut off must not depose a leader with which the others are content.
        enable_pre_vote: Some(true),
        // A leader that can send but not hear must let the others replace it.
        quorum_loss_probe_interval: Some(3 * LEASE_MILLISECONDS * multiplier),
        backoff: Some("50ms 100ms 200ms ...500ms".into()),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // A new term for each start, so that a restarted leader is not taken for the earlier one.
        enable_leader_restore: Some(false),
        // A follower whose disk has gone back in time is sent again what it has lost.
        allow_log_reversion: Some(true),
        ..openraft::Config::default()
    })
}

/// Checks the snapshot first, because opening the log may already repair its tail.
fn open_storage(
    directory: Directory,
    min_log_bytes: u64,
) -> Result<(Arc<Directory>, Log, Machine), StartError> {
    let directory = Arc::new(directory);
    let in_snapshot = |error| StartError::storage(&directory.snapshot(), error);
    let in_log = |error| StartError::storage(&directory.log(), error);
    let machine = Machine::load(directory.clone(), min_log_bytes).map_err(in_snapshot)?;
    if machine.last_applied().is_some() && !Log::exists(&directory.log()) {
        return Err(in_log(frame::damaged(
            "it is missing, but the snapshot is not",
        )));
    }
    let has_log = directory.identity().has_log;
    if has_log && !Log::exists(&directory.log()) {
        return Err(in_log(frame::damaged("its files are missing")));
    }
    let (log, syncing) = Log::open(&directory).map_err(in_log)?;
    let held = directory.clone();
    tokio::spawn(async move {
        syncing.await;
        drop(held);
    });
    if has_log && log.is_blank() {
        return Err(in_log(frame::damaged("it is empty, but has held entries")));
    }
    if !log.continues_from(machine.last_applied()).map_err(in_log)? {
        let gap = "it starts after the snapshot ends: the snapshot or a log file is missing";
        return Err(in_log(frame::damaged(gap)));
    }
    Ok((directory, log, machine))
}

async fn snapshot_when_due(cluster: Arc<Cluster>, compaction: Arc<Compaction>) {
    loop {
        compaction.due.notified().await;
        cluster.raft.trigger().snapshot().await.ok();
    }
}

async fn purge_after_snapshots(cluster: Arc<Cluster>, compaction: Arc<Compaction>) {
    let mut snapshots = cluster.raft.watch_snapshot_progress();
    while let Ok(snapshot) = snapshots.next().await {
        if !cluster.is_alone() {
            sleep(PURGE_DELAY).await;
        }
        let Some(last) = snapshot else { continue };
        let steps = compaction.limit().div_ceil(PURGE_STEP_BYTES).max(1);
        let stride = last.index.saturating_sub(cluster.extent().purged) / steps;
        for steps_left in (0..steps).rev() {
            let upto = last.index - steps_left * stride;
            cluster.raft.trigger().purge_log(upto).await.ok();
            sleep(PURGE_PAUSE).await;
        }
    }
}

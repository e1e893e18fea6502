//! The replicated log: openraft, its storage, and starting it from a data directory.

mod directory;
mod frame;
mod log;
mod machine;
mod network;
mod proposal;
mod snapshot;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use muster_state::{Outcome, Refusal};
use openraft::async_runtime::WatchReceiver;
use openraft::impls::ProgressResponder;
use openraft::raft::ClientWriteResult;
use openraft::type_config::alias;
use openraft::{BasicNode, ReadPolicy, SnapshotPolicy};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use self::directory::Directory;
use self::log::Log;
use self::machine::{Compaction, Machine};
pub(crate) use self::proposal::Proposal;
use crate::Config;
use crate::server::StartError;
use crate::store::{Publisher, WriteError};

pub(crate) type ServerId = u64;
/// `None` for Raft's own entries.
type Reply = Option<Result<Outcome, Refusal>>;

openraft::declare_raft_types!(Types: D = Proposal, R = Reply);

type Raft = openraft::Raft<Types, Machine>;
type LogEntry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Payload = alias::PayloadOf<Types>;
type Vote = alias::VoteOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, File>;
type Queued = (Proposal, ProgressResponder<Types, ClientWriteResult<Types>>);

/// The way into the log. Proposals are appended in the order in which they are made.
#[derive(Clone)]
pub(crate) struct Proposer(mpsc::UnboundedSender<Queued>);

impl Proposer {
    /// The proposal is on its way whether or not the future is awaited.
    pub(crate) fn propose(
        &self,
        proposal: Proposal,
    ) -> impl Future<Output = Result<Outcome, WriteError>> + use<> {
        let (responder, reply) = ProgressResponder::complete_only();
        self.0.send((proposal, responder)).ok();
        async {
            match reply.await.ok().and_then(|reply| reply.ok()?.data) {
                Some(result) => Ok(result?),
                None => Err(WriteError::NoLeader),
            }
        }
    }
}

/// This server's copy of the log and the state.
pub(crate) struct Replica {
    raft: Raft,
    pub(crate) proposer: Proposer,
    pub(crate) publisher: Arc<Publisher>,
    directory: Weak<Directory>,
    /// Tasks that hold a handle to `raft`, and so would not end by themselves.
    helpers: JoinSet<()>,
}

impl Replica {
    /// Returns once the log is replayed.
    pub(crate) async fn start(config: &Config) -> Result<Self, StartError> {
        let (path, min_log_bytes) = (config.data_dir.clone(), config.min_snapshot_log_bytes);
        let opened = spawn_blocking(move || open_storage(Directory::open(&path)?, min_log_bytes));
        let (directory, log, machine) = opened.await.map_err(StartError::raft)??;
        let (publisher, compaction) = (machine.publisher(), machine.compaction.clone());
        let raft = Raft::new(directory.id, settings(), network::NoPeers, log, machine);
        let raft = raft.await.map_err(StartError::raft)?;

        let (proposals, queue) = mpsc::unbounded_channel();
        let mut helpers = JoinSet::new();
        helpers.spawn(append_in_order(raft.clone(), queue));
        helpers.spawn(snapshot_when_due(raft.clone(), compaction));
        let replica = Self {
            raft,
            proposer: Proposer(proposals),
            publisher,
            directory: Arc::downgrade(&directory),
            helpers,
        };
        replica.elect_self(config).await?;
        let leading = replica.leadership().won().await;
        leading.ok_or_else(|| StartError::raft(replica.leadership().failure()))?;
        replica.publisher.open();
        Ok(replica)
    }

    /// The only voter has nobody to wait for.
    async fn elect_self(&self, config: &Config) -> Result<(), StartError> {
        if self.raft.is_initialized().await.map_err(StartError::raft)? {
            let elected = self.raft.trigger().elect(false).await;
            return elected.map_err(StartError::raft);
        }
        let members = BTreeMap::from([(self.id(), BasicNode::new(config.rpc_address))]);
        self.raft
            .initialize(members)
            .await
            .map_err(StartError::raft)
    }

    pub(crate) fn id(&self) -> ServerId {
        *self.raft.node_id()
    }

    pub(crate) fn leadership(&self) -> Leadership {
        Leadership(self.raft.clone())
    }

    /// Returns once the files are closed and the directory is unlocked.
    pub(crate) async fn shutdown(mut self) {
        self.helpers.shutdown().await;
        self.raft.shutdown().await.ok();
        drop(self.raft);
        // openraft cannot be asked when its workers, one of which may be writing a snapshot, end.
        while self.directory.strong_count() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Tells when this server leads.
#[derive(Clone)]
pub(crate) struct Leadership(Raft);

impl Leadership {
    /// The term, while this server leads.
    pub(crate) fn term(&self) -> Option<u64> {
        let metrics = self.0.server_metrics();
        let metrics = metrics.borrow_watched();
        metrics
            .state
            .is_leader()
            .then_some(metrics.vote.leader_id.term)
    }

    /// Waits until this server leads and has applied all that earlier leaders committed.
    /// `None` means that Raft has stopped.
    pub(crate) async fn won(&self) -> Option<u64> {
        let mut metrics = self.0.server_metrics();
        loop {
            if let Some(term) = self.term()
                && self
                    .0
                    .ensure_linearizable(ReadPolicy::ReadIndex)
                    .await
                    .is_ok()
            {
                return Some(term);
            }
            metrics.changed().await.ok()?;
        }
    }

    pub(crate) async fn lost(&self, term: u64) {
        let mut metrics = self.0.server_metrics();
        while self.term() == Some(term) && metrics.changed().await.is_ok() {}
    }

    /// Why Raft stopped.
    pub(crate) fn failure(&self) -> String {
        match &self.0.metrics().borrow_watched().running_state {
            Ok(()) => "it stopped".to_owned(),
            Err(fatal) => fatal.to_string(),
        }
    }
}

fn settings() -> Arc<openraft::Config> {
    Arc::new(openraft::Config {
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // A new term for each start, so that a restarted leader is not taken for the earlier one.
        enable_leader_restore: Some(false),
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
    let (log, syncing) = Log::open(&directory.log()).map_err(in_log)?;
    let held = directory.clone();
    tokio::spawn(async move {
        syncing.await;
        drop(held);
    });
    if !log.continues_from(machine.last_applied()).map_err(in_log)? {
        let gap = "it starts after the snapshot ends: the snapshot or a log file is missing";
        return Err(in_log(frame::damaged(gap)));
    }
    Ok((directory, log, machine))
}

async fn append_in_order(raft: Raft, mut queue: mpsc::UnboundedReceiver<Queued>) {
    while let Some((proposal, responder)) = queue.recv().await {
        // If Raft has stopped, dropping the responder tells the writer.
        raft.client_write_ff(proposal, Some(responder)).await.ok();
    }
}

async fn snapshot_when_due(raft: Raft, compaction: Arc<Compaction>) {
    loop {
        compaction.due.notified().await;
        raft.trigger().snapshot().await.ok();
    }
}

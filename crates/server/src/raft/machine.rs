//! Applies committed entries to the state, publishes the result, and asks for snapshots.

use std::fs::File;
use std::io::{self, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{Stream, TryStreamExt};
use muster_state::{Command, State};
use openraft::storage::{ApplyResponder, EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::directory::{self, Directory};
use super::{LogEntry, LogId, Reply, Snapshot, SnapshotMeta, Types, snapshot};
use crate::events;
use crate::store::{Applied, Publisher};

/// A long run of entries is published in pieces, so that its first writers need not wait for it all.
const MAX_BATCH_CHANGES: usize = 8192;

/// Decides when a snapshot is worth its cost: once the log has outgrown the last one.
pub(super) struct Compaction {
    min_log_bytes: u64,
    snapshot_bytes: AtomicU64,
    pub(super) due: Notify,
}

impl Compaction {
    fn limit(&self) -> u64 {
        let snapshot_bytes = self.snapshot_bytes.load(Ordering::Relaxed);
        snapshot_bytes.max(self.min_log_bytes)
    }
}

pub(super) struct Machine {
    state: State,
    /// The last entry that was applied, and the membership as of then.
    position: SnapshotMeta,
    directory: Arc<Directory>,
    publisher: Arc<Publisher>,
    pub(super) compaction: Arc<Compaction>,
    bytes_since_snapshot: u64,
}

/// Entries that are applied but not yet visible.
#[derive(Default)]
struct Unpublished {
    entries: Vec<Applied>,
    changes: usize,
    replies: Vec<(ApplyResponder<Types>, Reply)>,
}

impl Machine {
    /// Starts from the directory's snapshot, if it has one.
    pub(super) fn load(directory: Arc<Directory>, min_log_bytes: u64) -> io::Result<Self> {
        let (position, state, bytes) = match snapshot::open(&directory.snapshot())? {
            Some((meta, file)) => (meta, snapshot::load(&file)?, file.metadata()?.len()),
            None => (SnapshotMeta::default(), State::new(), 0),
        };
        Ok(Self {
            publisher: Arc::new(Publisher::new(state.clone())),
            state,
            position,
            directory,
            compaction: Arc::new(Compaction {
                min_log_bytes,
                snapshot_bytes: bytes.into(),
                due: Notify::new(),
            }),
            bytes_since_snapshot: 0,
        })
    }

    pub(super) fn publisher(&self) -> Arc<Publisher> {
        self.publisher.clone()
    }

    pub(super) fn last_applied(&self) -> Option<LogId> {
        self.position.last_log_id
    }

    fn apply_one(&mut self, entry: LogEntry) -> io::Result<Option<Applied>> {
        let id = entry.log_id;
        self.position.last_log_id = Some(id);
        let proposal = match entry.payload {
            EntryPayload::Normal(proposal) => proposal,
            EntryPayload::Membership(members) => {
                self.position.last_membership = StoredMembership::new(Some(id), members);
                return Ok(None);
            }
            EntryPayload::Blank => return Ok(None),
        };
        self.bytes_since_snapshot += proposal.size();
        let entry = proposal.into_entry()?;
        let plan = match &entry.command {
            Command::Plan(plan) => Some(plan.clone()),
            _ => None,
        };
        let event_type = events::type_of(&entry.command);
        let mut changes = Vec::new();
        let result = self
            .state
            .apply(id.index, id.leader_id.term, entry, &mut changes);
        Ok(Some(Applied {
            index: id.index,
            plan,
            event_type,
            result,
            changes,
        }))
    }

    /// Writers are answered last, so that each can read what it wrote.
    fn publish(&self, batch: Unpublished) {
        self.publisher.publish(self.state.clone(), batch.entries);
        for (responder, reply) in batch.replies {
            responder.send(reply);
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = File;
    type SnapshotBuilder = Frozen;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        Ok((self.last_applied(), self.position.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut batch = Unpublished::default();
        while let Some((entry, responder)) = entries.try_next().await? {
            // Raft would not notice a panic here, and writers would wait for ever.
            let index = entry.log_id.index;
            let applied = catch_unwind(AssertUnwindSafe(|| self.apply_one(entry)))
                .map_err(|_| io::Error::other(format!("applying entry {index} panicked")))??;
            if let Some(responder) = responder {
                let reply = applied.as_ref().map(|applied| applied.result.clone());
                batch.replies.push((responder, reply));
            }
            // While the log is replayed nobody listens, and publishing would only slow it down.
            if let Some(applied) = applied.filter(|_| self.publisher.is_open()) {
                batch.changes += applied.changes.len();
                batch.entries.push(applied);
            }
            if batch.changes >= MAX_BATCH_CHANGES {
                self.publish(std::mem::take(&mut batch));
                tokio::task::yield_now().await;
            }
        }
        self.publish(batch);
        if self.bytes_since_snapshot >= self.compaction.limit() {
            self.compaction.due.notify_one();
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Frozen {
        self.bytes_since_snapshot = 0;
        Frozen {
            state: self.state.clone(),
            meta: self.position.clone(),
            directory: self.directory.clone(),
            compaction: self.compaction.clone(),
        }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, mut file: File) -> io::Result<()> {
        let path = self.directory.snapshot();
        let install = move || {
            let state = snapshot::load(&file)?;
            file.rewind()?;
            directory::replace(&path, |copy| io::copy(&mut file, copy).map(drop))?;
            io::Result::Ok(state)
        };
        self.state = spawn_blocking(install).await??;
        self.position = meta.clone();
        self.bytes_since_snapshot = 0;
        self.publisher.reset(self.state.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let found = snapshot::open(&self.directory.snapshot())?;
        Ok(found.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

/// The state at one index, to be written out while later entries are applied.
#[derive(Clone)]
pub(super) struct Frozen {
    state: State,
    meta: SnapshotMeta,
    directory: Arc<Directory>,
    compaction: Arc<Compaction>,
}

impl Frozen {
    fn save(self) -> io::Result<Snapshot> {
        let path = self.directory.snapshot();
        snapshot::save(&path, &self.meta, &self.state)?;
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        self.compaction
            .snapshot_bytes
            .store(bytes, Ordering::Relaxed);
        tracing::info!(index = self.state.index(), bytes, "saved a snapshot");
        Ok(Snapshot {
            meta: self.meta,
            snapshot: file,
        })
    }
}

impl RaftSnapshotBuilder<Types> for Frozen {
    type SnapshotData = File;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let frozen = self.clone();
        spawn_blocking(|| frozen.save()).await?
    }
}

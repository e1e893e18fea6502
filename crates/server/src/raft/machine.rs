//! Applies committed entries to the state, publishes the result, and asks for snapshots.

use std::fs::File;
use std::io::{self, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{Stream, TryStreamExt};
use muster_model::Index;
use muster_state::{Command, Entry, Outcome, Refusal, State};
use openraft::storage::{ApplyResponder, EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::directory::{self, Directory};
use super::proposal::Content;
use super::restore::{Progress, Staging};
use super::snapshot::{self, Paced, Position};
use super::{LogEntry, LogId, Membership, Reply, Snapshot, SnapshotMeta, Types, backup};
use crate::history::{History, News};
use crate::locking::Lock;
use crate::publisher::{Applied, Publisher, event_type};

/// A long run of entries is published in pieces, so that its first writers need not wait for it all.
const MAX_BATCH_CHANGES: usize = 8192;
const RESTORE_INTERRUPTED: &str = "the leader changed during the restore, and nothing was restored";

/// Decides when a snapshot is worth its cost: once the log has outgrown the last one.
pub(super) struct Compaction {
    min_log_bytes: u64,
    snapshot_bytes: AtomicU64,
    pub(super) due: Notify,
    /// Held while the file is replaced: one from the leader may arrive while another is written.
    saving: Mutex<()>,
}

impl Compaction {
    /// About how large the log grows between two snapshots.
    pub(super) fn limit(&self) -> u64 {
        let snapshot_bytes = self.snapshot_bytes.load(Ordering::Relaxed);
        snapshot_bytes.max(self.min_log_bytes)
    }

    /// Replaces the snapshot, unless it is a later one than `meta`. Returns the one that stands.
    fn save(
        &self,
        directory: &Directory,
        meta: &SnapshotMeta,
        fill: impl FnOnce(Paced) -> io::Result<()>,
    ) -> io::Result<Snapshot> {
        let (_saving, path) = (self.saving.locked(), directory.snapshot());
        let saved = snapshot::open(&path)?.and_then(|(saved, _)| saved.meta.last_log_id);
        if saved <= meta.last_log_id {
            directory::replace(&path, |file| fill(Paced::new(file)))?;
        }
        let (Position { meta, .. }, snapshot) =
            snapshot::open(&path)?.ok_or(io::ErrorKind::NotFound)?;
        let bytes = snapshot.metadata()?.len();
        self.snapshot_bytes.store(bytes, Ordering::Relaxed);
        tracing::info!(bytes, "saved a snapshot");
        Ok(Snapshot { meta, snapshot })
    }
}

pub(super) struct Machine {
    state: State,
    /// The last entry that was applied, and the membership as of then.
    position: Position,
    directory: Arc<Directory>,
    publisher: Arc<Publisher>,
    pub(super) compaction: Arc<Compaction>,
    bytes_since_snapshot: u64,
    staging: Staging,
    /// `None` until the server starts: recovery opens the storage too, and applies nothing.
    history: Option<Arc<History>>,
}

/// Entries that are applied but not yet visible.
#[derive(Default)]
struct Unpublished {
    entries: Vec<Applied>,
    changes: usize,
    news: News,
    replies: Vec<(ApplyResponder<Types>, Reply)>,
}

impl Machine {
    /// Starts from the directory's snapshot, if it has one.
    pub(super) fn load(directory: Arc<Directory>, min_log_bytes: u64) -> io::Result<Self> {
        let (position, state, bytes) = match snapshot::open(&directory.snapshot())? {
            Some((position, file)) => (position, snapshot::read(&file)?.1, file.metadata()?.len()),
            None => (Position::default(), State::new(), 0),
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
                saving: Mutex::default(),
            }),
            bytes_since_snapshot: 0,
            staging: Staging::default(),
            history: None,
        })
    }

    pub(super) fn open_history(
        &mut self,
        directory: &Path,
        retention: Duration,
    ) -> io::Result<Arc<History>> {
        let history = Arc::new(History::open(directory, retention, &self.state)?);
        Ok(self.history.insert(history).clone())
    }

    pub(super) fn publisher(&self) -> Arc<Publisher> {
        self.publisher.clone()
    }

    pub(super) fn last_applied(&self) -> Option<LogId> {
        self.position.meta.last_log_id
    }

    /// `None` for Raft's own entries.
    fn advance(&mut self, entry: LogEntry) -> io::Result<Option<Content>> {
        let meta = &mut self.position.meta;
        meta.last_log_id = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Normal(proposal) => {
                self.bytes_since_snapshot += proposal.size();
                return proposal.into_content().map(Some);
            }
            EntryPayload::Membership(members) => {
                meta.last_membership = StoredMembership::new(Some(entry.log_id), members);
            }
            // A new leader's first entry.
            EntryPayload::Blank => self.staging.clear(),
        }
        Ok(None)
    }

    /// Indexes go on from the higher of the two states', so that they never go back.
    fn adopt(&mut self, mut restored: State, id: LogId) -> Index {
        let index = (id.index + self.position.index_offset).max(restored.index() + 1);
        self.position.index_offset = index - id.index;
        restored.keep_acls_of(&self.state);
        restored.keep_servers_of(&self.state);
        self.state = restored.resumed_at(index, &self.state);
        self.history
            .iter()
            .for_each(|history| history.survey(&self.state));
        self.publisher.reset(self.state.clone());
        index
    }

    fn apply_command(&mut self, index: Index, term: u64, entry: Entry) -> Applied {
        let plan = match &entry.command {
            Command::Plan(plan) => Some(plan.clone()),
            _ => None,
        };
        let event_type = event_type(&entry.command);
        let mut changes = Vec::new();
        let result = self.state.apply(index, term, entry, &mut changes);
        Applied {
            index,
            plan,
            event_type,
            result,
            changes,
        }
    }

    /// Writers are answered last, so that each can read what it wrote.
    fn publish(&self, batch: Unpublished) {
        if let Some(history) = &self.history {
            history.record(batch.news, &self.state);
        }
        self.publisher.publish(self.state.clone(), batch.entries);
        for (responder, reply) in batch.replies {
            responder.send(reply);
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = File;
    type SnapshotBuilder = Frozen;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Membership)> {
        let meta = self.position.meta.clone();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut batch = Unpublished::default();
        while let Some((entry, responder)) = entries.try_next().await? {
            let id = entry.log_id;
            let index = id.index + self.position.index_offset;
            let done_at = |index| {
                Some(Ok(Outcome {
                    index,
                    ..Outcome::default()
                }))
            };
            let reply = match self.advance(entry)? {
                Some(Content::Command(entry)) => {
                    // Raft would not notice a panic here, and writers would wait for ever.
                    let apply = || self.apply_command(index, id.leader_id.term, entry);
                    let applied = catch_unwind(AssertUnwindSafe(apply)).map_err(|_| {
                        io::Error::other(format!("applying entry {index} panicked"))
                    })?;
                    let reply = responder.is_some().then(|| applied.result.clone());
                    let clock = self.state.clock();
                    batch
                        .news
                        .note(index, clock.wall(clock.latest), &applied.changes);
                    // While the log is replayed nobody listens, and publishing would slow it down.
                    if self.publisher.is_open() {
                        batch.changes += applied.changes.len();
                        batch.entries.push(applied);
                    }
                    reply
                }
                Some(Content::Restore(step, read)) => match self.staging.apply(step, read)? {
                    Progress::Accepted => {
                        tokio::task::yield_now().await;
                        done_at(index)
                    }
                    Progress::History(rows) => {
                        if let Some(history) = self.history.clone() {
                            history.import(rows, index);
                            spawn_blocking(move || history.flush_patiently()).await??;
                        }
                        done_at(index)
                    }
                    Progress::Interrupted => {
                        Some(Err(Refusal::Conflict(RESTORE_INTERRUPTED.into())))
                    }
                    Progress::Complete(restored) => {
                        self.publish(std::mem::take(&mut batch));
                        done_at(self.adopt(*restored, id))
                    }
                },
                Some(Content::Backup(bytes)) => {
                    self.publish(std::mem::take(&mut batch));
                    let restored = spawn_blocking(move || backup::read(&*bytes)).await??;
                    done_at(self.adopt(restored, id))
                }
                Some(Content::Barrier) => {
                    self.staging.clear();
                    done_at(index)
                }
                None => None,
            };
            batch.replies.extend(responder.map(|to| (to, reply)));
            if batch.changes >= MAX_BATCH_CHANGES {
                self.publish(std::mem::take(&mut batch));
                tokio::task::yield_now().await;
            }
        }
        self.publish(batch);
        if self.bytes_since_snapshot >= self.compaction.limit() && !self.staging.is_under_way() {
            self.compaction.due.notify_one();
        }
        Ok(())
    }

    /// A snapshot does not hold the parts of a restore, so it must not take their place in the log.
    async fn try_create_snapshot_builder(&mut self, _force: bool) -> Option<Frozen> {
        match self.staging.is_under_way() {
            true => None,
            false => Some(self.get_snapshot_builder().await),
        }
    }

    async fn get_snapshot_builder(&mut self) -> Frozen {
        self.bytes_since_snapshot = 0;
        Frozen {
            state: self.state.clone(),
            position: self.position.clone(),
            directory: self.directory.clone(),
            compaction: self.compaction.clone(),
            history: self.history.clone(),
        }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, mut file: File) -> io::Result<()> {
        let (directory, compaction) = (self.directory.clone(), self.compaction.clone());
        let (meta, history, reached) = (meta.clone(), self.history.clone(), self.state.index());
        self.staging.clear();
        let install = move || {
            let content = snapshot::read(&file)?;
            if let Some(history) = history {
                history.jump(reached, &content.1);
                history.flush_patiently()?;
            }
            file.rewind()?;
            let copy = |mut out: Paced| io::copy(&mut file, &mut out).map(drop);
            compaction.save(&directory, &meta, copy).map(|_| content)
        };
        (self.position, self.state) = spawn_blocking(install).await??;
        tracing::info!(index = self.state.index(), "took in the leader's snapshot");
        self.bytes_since_snapshot = 0;
        self.publisher.reset(self.state.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let found = snapshot::open(&self.directory.snapshot())?;
        Ok(found.map(|(Position { meta, .. }, snapshot)| Snapshot { meta, snapshot }))
    }
}

/// The state at one index, to be written out while later entries are applied.
#[derive(Clone)]
pub(super) struct Frozen {
    state: State,
    position: Position,
    directory: Arc<Directory>,
    compaction: Arc<Compaction>,
    history: Option<Arc<History>>,
}

impl Frozen {
    fn save(self) -> io::Result<Snapshot> {
        // The entries that the snapshot replaces will not be applied again.
        self.history
            .iter()
            .try_for_each(|history| history.flush_patiently())?;
        let write = |out: Paced| snapshot::write(out, &self.position, &self.state);
        (self.compaction).save(&self.directory, &self.position.meta, write)
    }
}

impl RaftSnapshotBuilder<Types> for Frozen {
    type SnapshotData = File;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let frozen = self.clone();
        spawn_blocking(|| frozen.save()).await?
    }
}

//! The way back from a lost majority: one stopped server is made a cluster of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use openraft::EntryPayload;
use tokio::task::spawn_blocking;

use super::directory::Directory;
use super::log::Log;
use super::{LeaderId, LogEntry, LogId, Member, Vote, open_storage};
use crate::start_error::StartError;

/// A stopped server's data, locked.
pub struct Recovery {
    directory: Arc<Directory>,
    log: Log,
    last: LogId,
}

impl Recovery {
    /// `path` is the server's own directory.
    pub async fn open(path: &Path) -> Result<Self, StartError> {
        let nothing =
            || StartError::storage(path, std::io::Error::other("it holds no server's log"));
        if !Directory::exists(path) {
            return Err(nothing());
        }
        let owned = path.to_owned();
        let opened = spawn_blocking(move || open_storage(Directory::open(&owned)?, u64::MAX));
        let (directory, log, machine) = opened.await.map_err(StartError::raft)??;
        Ok(Self {
            last: log.last().max(machine.last_applied()).ok_or_else(nothing)?,
            directory,
            log,
        })
    }

    /// The term and index of the last entry. Of several survivors, the highest has the most.
    pub fn position(&self) -> (u64, u64) {
        (self.last.leader_id.term, self.last.index)
    }

    /// Keeps every entry, committed or not. The server takes a new id, so that those of the old
    /// cluster can never again treat it as one of theirs. If this is cut short, do it again.
    pub async fn go_alone(self) -> Result<(), StartError> {
        let id = rand::random();
        let term = self.log.vote().map_or(0, |vote| vote.leader_id.term);
        let leader_id = LeaderId {
            term: term.max(self.last.leader_id.term) + 1,
            node_id: id,
        };
        // The server fills its record in when it starts.
        let members = BTreeMap::from([(id, Member::default())]);
        let members = openraft::Membership::new(vec![BTreeSet::from([id])], members);
        let entry = LogEntry {
            log_id: LogId::new(leader_id, self.last.index + 1),
            payload: EntryPayload::Membership(members.map_err(StartError::raft)?),
        };
        let unusable = |error| StartError::storage(&self.directory.log(), error);
        let vote = Vote::new(leader_id.term, id);
        let added = self.log.force(self.last, vote, entry).await;
        added.map_err(unusable)?;
        let renamed = (self.directory).update(|own| (own.id, own.must_reach) = (id, None));
        renamed.map_err(unusable)?;
        let directory = Arc::downgrade(&self.directory);
        drop(self);
        Directory::released(&directory).await;
        Ok(())
    }
}

//! One cluster: its configuration, the way to it, and what the leader last learnt of it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_backend::TaskPath;
use muster_model::inventory::Inventory;
use muster_model::queue::Submitter;
use tokio::sync::{Semaphore, watch};

use crate::config::{Config, ConfigError};
use crate::shell::{Output, Shell};
use crate::system::System;

/// More reads of logs and files wait their turn.
const MAX_READS: usize = 4;

/// A Slurm or PBS cluster.
#[derive(Debug)]
pub struct Cluster {
    pub(crate) config: Config,
    pub(crate) shell: Shell,
    has_acls: watch::Receiver<bool>,
    known: Mutex<Known>,
    reads: Semaphore,
}

#[derive(Debug, Default)]
pub(crate) struct Known {
    pub(crate) inventory: Option<Arc<Inventory>>,
    pub(crate) mhz_per_core: i64,
    /// By what was being done.
    pub(crate) troubles: BTreeMap<String, String>,
}

/// Why a submitter's work has no Unix user to run as.
#[derive(Debug, thiserror::Error)]
pub(crate) enum UserError {
    #[error("{name:?} has no Unix user: the server's {block} block needs one in `users`")]
    Unmapped { name: String, block: String },
    #[error("it would run as root, which needs allow_root = true in the server's {block} block")]
    Root { block: String },
}

impl Cluster {
    /// Contacts nothing until the server leads.
    pub fn new(config: Config, has_acls: watch::Receiver<bool>) -> Result<Self, ConfigError> {
        config.check()?;
        Ok(Self {
            shell: Shell::new(&config)?,
            config,
            has_acls,
            known: Mutex::default(),
            reads: Semaphore::new(MAX_READS),
        })
    }

    pub(crate) fn system(&self) -> &'static dyn System {
        crate::system::of(self.config.kind)
    }

    pub(crate) fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps how `doing` last went for the health check, and logs each change.
    pub(crate) fn note<T>(&self, doing: &str, outcome: Result<T, impl Display>) -> Option<T> {
        match &outcome {
            Ok(_) => self.note_success(doing),
            Err(why) => self.note_trouble(doing, why),
        }
        outcome.ok()
    }

    pub(crate) fn note_success(&self, doing: &str) {
        if self.known().troubles.remove(doing).is_some() {
            tracing::info!("{}: {doing} works again", self.config.name);
        }
    }

    pub(crate) fn note_trouble(&self, doing: &str, why: impl Display) {
        let why = why.to_string();
        let earlier = self.known().troubles.insert(doing.into(), why.clone());
        if earlier.as_ref() != Some(&why) {
            tracing::warn!("{}: {doing}: {why}", self.config.name);
        }
    }

    pub(crate) fn unix_user(&self, submitter: &Submitter) -> Result<String, UserError> {
        let block = format!("{} {:?}", self.config.kind.word(), self.config.name);
        let (name, own) = (submitter.name(), self.shell.own_user());
        let user = match self.config.users.get(name) {
            _ if !*self.has_acls.borrow() => own,
            Some(user) => user,
            None => {
                return Err(UserError::Unmapped {
                    name: name.to_owned(),
                    block,
                });
            }
        };
        if !self.config.allow_root && self.shell.is_root(user) {
            return Err(UserError::Root { block });
        }
        Ok(user.to_owned())
    }

    pub(crate) async fn look(&self, file: &TaskPath, command: String) -> io::Result<Output> {
        let _turn = self.reads.acquire().await;
        let outputs = self.shell.run(&file.record.user, &[command]).await;
        let mut outputs = outputs.map_err(io::Error::other)?;
        Ok(outputs.remove(0))
    }
}

//! One cluster: its configuration, the way to it, and what the leader last learnt of it.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_backend::TaskPath;
use muster_model::inventory::Inventory;
use muster_model::queue::Submitter;

use tokio::sync::{Semaphore, watch};

use crate::config::Config;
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

impl Cluster {
    /// Contacts nothing until the server leads. The error says what is wrong with the configuration.
    pub fn new(config: Config, has_acls: watch::Receiver<bool>) -> Result<Self, String> {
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
    pub(crate) fn note<T>(&self, doing: &str, outcome: Result<T, String>) -> Option<T> {
        let (name, troubles) = (&self.config.name, &mut self.known().troubles);
        match &outcome {
            Ok(_) if troubles.remove(doing).is_some() => {
                tracing::info!("{name}: {doing} works again")
            }
            Err(why) if troubles.insert(doing.into(), why.clone()).as_ref() != Some(why) => {
                tracing::warn!("{name}: {doing}: {why}");
            }
            _ => {}
        }
        outcome.ok()
    }

    pub(crate) fn unix_user(&self, submitter: &Submitter) -> Result<String, String> {
        let block = format!("{} {:?}", self.config.kind.word(), self.config.name);
        let (name, own) = (submitter.name(), self.shell.own_user());
        let user = match self.config.users.get(name) {
            _ if !*self.has_acls.borrow() => own,
            Some(user) => user,
            None => {
                return Err(format!(
                    "{name:?} has no Unix user: the server's {block} block needs one in `users`"
                ));
            }
        };
        if !self.config.allow_root && self.shell.is_root(user) {
            return Err(format!(
                "it would run as root, which needs allow_root = true in the server's {block} block"
            ));
        }
        Ok(user.to_owned())
    }

    pub(crate) async fn look(&self, file: &TaskPath, command: String) -> io::Result<Output> {
        let _turn = self.reads.acquire().await;
        let outputs = self.shell.run(&file.record.user, &[command]).await;
        let mut outputs = outputs.map_err(|silence| io::Error::other(silence.why))?;
        Ok(outputs.remove(0))
    }
}

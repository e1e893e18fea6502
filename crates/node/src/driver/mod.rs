//! The ways of running a task.

mod raw_exec;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use muster_model::allocation::Allocation;
use muster_model::id::AllocId;
use muster_model::job::Task;
use muster_model::node::Fingerprint;
use muster_model::time::Timestamp;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::alloc_dir::AllocDir;
use crate::config::Config;
use crate::processes;
use crate::supervisor::Account;

pub(crate) type Drivers = BTreeMap<&'static str, Box<dyn Driver>>;

pub(crate) fn enabled(config: &Config) -> Drivers {
    let mut drivers = Drivers::new();
    if config.raw_exec {
        drivers.insert("raw_exec", Box::new(raw_exec::RawExec));
    }
    drivers
}

pub(crate) trait Driver: Send + Sync {
    fn start<'a>(&'a self, launch: Launch<'a>) -> BoxFuture<'a, Result<Arc<dyn Process>, Failure>>;

    /// Finds a task that an earlier agent started, if it still runs or its exit is on record.
    fn recover(&self, allocation: AllocId, run_dir: &Path) -> Option<Arc<dyn Process>>;
}

/// One run of a task.
pub(crate) trait Process: Send + Sync {
    fn start_time(&self) -> Timestamp;

    fn signal(&self, signal: i32);

    /// Sends `signal`, and kills the task if it still runs after `timeout`.
    fn stop(&self, signal: i32, timeout: Duration);

    /// Ends once nothing of the task is left. `None` if its exit status was lost.
    fn wait(&self) -> BoxFuture<'_, Option<Exit>>;

    /// The host processes that make up the task now.
    fn members(&self) -> Vec<processes::Entry>;
}

pub(crate) struct Launch<'a> {
    pub(crate) config: &'a Config,
    pub(crate) node: &'a Fingerprint,
    pub(crate) allocation: &'a Allocation,
    pub(crate) task: &'a Task,
    /// Whom to run as, if not the agent's own user.
    pub(crate) login: Option<Login>,
    pub(crate) dir: &'a AllocDir,
    /// The driver's own, to keep what `recover` needs. It is removed before each new run.
    pub(crate) run_dir: &'a Path,
}

pub(crate) struct Login {
    pub(crate) account: Account,
    pub(crate) name: String,
    pub(crate) home: String,
}

/// Why a task did not start. Trying again on this node would not help.
pub(crate) enum Failure {
    Setup(String),
    Config(String),
    Driver(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Exit {
    /// 128 plus the signal, if one ended the task.
    pub(crate) code: i32,
    pub(crate) signal: i32,
    pub(crate) time: Timestamp,
}

/// Takes `SIGTERM`, `sigterm` or `TERM`.
pub(crate) fn signal_number(name: &str) -> Option<i32> {
    let name = name.to_uppercase();
    match name.strip_prefix("SIG").unwrap_or(&name) {
        "NULL" => Some(0),
        "IOT" => Some(Signal::SIGABRT as i32),
        bare => Some(format!("SIG{bare}").parse::<Signal>().ok()? as i32),
    }
}

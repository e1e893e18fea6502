//! One run of a task, as drivers, supervisors and runners all see it.

pub(crate) mod command;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures::future::BoxFuture;
use muster_api::view::Reach;
use muster_model::id::AllocId;
use muster_model::task_state::Consumed;
use muster_model::time::Timestamp;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use self::command::{Command, CommandError, Session};
use crate::Cause;

/// One run of a task.
pub(crate) trait Process: Send + Sync {
    fn start_time(&self) -> Timestamp;

    /// Its address on a network that the driver itself attached it to.
    fn address(&self) -> Option<IpAddr> {
        None
    }

    /// What asks it to end, unless the task has a `kill_signal`.
    fn stop_signal(&self) -> i32 {
        Signal::SIGINT as i32
    }

    fn signal(&self, signal: i32);

    fn signal_to(&self, signal: i32, _: Reach) {
        self.signal(signal);
    }

    /// Sends `signal`, and kills the task if it still runs after `timeout`.
    fn stop(&self, signal: i32, timeout: Duration);

    /// Ends once nothing of the task is left. `None` if its exit status was lost.
    fn wait(&self) -> BoxFuture<'_, Option<Exit>>;

    fn usage(&self) -> BoxFuture<'_, Usage>;

    /// Starts a command inside the task: with its user, variables, view of files and limits.
    fn enter(&self, command: Command) -> BoxFuture<'_, Result<Session, CommandError>>;
}

/// Why a task did not start.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureKind {
    /// The node could not provide something that the task needs.
    Setup,
    /// The task's `config` is wrong, or asks for what the node does not allow.
    Config,
    Driver,
    /// The only kind that may not happen again, and so the only one to which the restart policy applies.
    Transient,
}

impl Failure {
    fn new(kind: FailureKind, cause: impl Into<Cause>) -> Self {
        let cause = cause.into();
        Self { kind, cause }
    }

    pub(crate) fn setup(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Setup, cause)
    }

    pub(crate) fn config(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Config, cause)
    }

    pub(crate) fn driver(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Driver, cause)
    }

    pub(crate) fn transient(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Transient, cause)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Exit {
    /// 128 plus the signal, if one ended the task.
    pub(crate) code: i32,
    pub(crate) signal: i32,
    pub(crate) time: Timestamp,
    #[serde(default)]
    pub(crate) oom_killed: bool,
    /// The task had been asked to end, so even a code of 0 does not mean that its work is done.
    #[serde(default)]
    pub(crate) interrupted: bool,
    #[serde(default)]
    pub(crate) consumed: Option<Consumed>,
}

/// What a task has used since it started, and the memory that it holds now, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) user: Duration,
    pub(crate) system: Duration,
    pub(crate) throttled: Duration,
    pub(crate) throttled_periods: u64,
    pub(crate) resident: u64,
    pub(crate) cache: u64,
    /// The part of `cache` that the kernel cannot drop: shared memory, and files in memory.
    pub(crate) shared: u64,
    /// What counts against its limit. Zero if it has no cgroup, and then so are `cache` and `throttled`.
    pub(crate) charged: u64,
}

/// The user and the groups that a task runs as.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) user: u32,
    pub(crate) group: u32,
    pub(crate) groups: Vec<u32>,
}

/// A file or directory of the host, and where a task sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) source: PathBuf,
    /// Absolute, and without `..`.
    pub(crate) target: PathBuf,
    pub(crate) read_only: bool,
    pub(crate) propagation: Propagation,
    pub(crate) selinux_label: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Propagation {
    Private,
    HostToTask,
    Bidirectional,
}

impl Mount {
    pub(crate) fn new(source: PathBuf, target: impl Into<PathBuf>, read_only: bool) -> Self {
        Self {
            source,
            target: target.into(),
            read_only,
            propagation: Propagation::Private,
            selinux_label: String::new(),
        }
    }
}

/// Sends the signal, or the driver's default, kills the task after the timeout, and waits for its end.
pub(crate) type Stop = Box<dyn FnOnce(Option<i32>, Duration) -> BoxFuture<'static, ()> + Send>;

/// A task that still runs although its record is gone from the data directory.
pub(crate) struct Stray {
    pub(crate) allocation: AllocId,
    pub(crate) task: String,
    /// Its files no longer exist anywhere, so no agent can ever take it back.
    pub(crate) is_wiped: bool,
    pub(crate) stop: Stop,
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

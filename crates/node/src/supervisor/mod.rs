//! The small process that stands between the agent and each task, so that the task outlives it.
//!
//! A supervisor is this same program in a hidden mode. It owns the task's output, and it and the
//! agent meet in a directory of their own. There the supervisor holds the only reading end of a
//! named pipe: the agent sends [`Order`]s through it, and knows that the supervisor is gone when
//! the pipe breaks. No process id is trusted for this, so none can be mistaken after reuse.

mod handle;
mod launch;
mod watch;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_model::time::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use handle::{Supervised, Tether};

use crate::driver::Exit;
use crate::log_files::Limits;

const HIDDEN_MODE: &str = "--supervise-task";

// The files in the shared directory. Supervisors outlive upgrades, so their formats must stay readable.
const CONTROL: &str = "control";
const SPEC: &str = "spec";
const STARTED: &str = "started";
const OUTCOME: &str = "outcome";

/// Becomes a supervisor, and never returns, if this process was started as one.
/// Call it first in `main`: every thread and allocation before it is paid for by each task.
pub fn run_if_requested() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|mode| mode == HIDDEN_MODE)
        && let Some(directory) = arguments.next()
    {
        let recorded = watch::supervise(Path::new(&directory));
        std::process::exit(i32::from(recorded.is_err()));
    }
}

/// What to run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) task: String,
    pub(crate) program: OsString,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) work_dir: PathBuf,
    pub(crate) account: Option<Account>,
    pub(crate) log_dir: PathBuf,
    /// `None` discards the output.
    pub(crate) log_limits: Option<Limits>,
    /// The soft limit on open files, where it differs from the agent's.
    pub(crate) open_files: Option<u64>,
    pub(crate) oom_score_adjustment: Option<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) user: u32,
    pub(crate) group: u32,
    pub(crate) groups: Vec<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Started {
    supervisor: i32,
    /// Also the id of the task's session and process group.
    task: i32,
    time: Timestamp,
}

#[derive(Serialize, Deserialize)]
enum Outcome {
    NotStarted(String),
    Exited(Exit),
}

/// Sent as a line of JSON, which is short enough for a pipe to deliver whole.
#[derive(Serialize, Deserialize)]
enum Order {
    Signal(i32),
    /// The supervisor keeps the deadline, so that a stop completes without the agent.
    Stop {
        signal: i32,
        timeout: Duration,
    },
}

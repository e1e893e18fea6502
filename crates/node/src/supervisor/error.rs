//! Why a supervisor could not start a task, or a command inside one.

use std::ffi::OsString;
use std::io;

use crate::files::FileError;

#[derive(Debug, thiserror::Error)]
pub(super) enum LaunchError {
    #[error("the supervisor was given no task")]
    NoTask,
    #[error("the task is not running")]
    NotRunning,
    #[error("the supervisor ended before it started the task")]
    EndedEarly,
    #[error("cannot open the task's {0} log: {1}")]
    Log(&'static str, io::Error),
    #[error("cannot start {0:?}: {1}")]
    Spawn(OsString, io::Error),
    #[error("cannot {0}: {1}")]
    Step(&'static str, io::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    System(#[from] nix::Error),
    #[error(transparent)]
    Wait(io::Error),
    /// One of the others, as text from the process in which it happened.
    #[error("{0}")]
    Reported(String),
}

pub(super) fn failed_to(step: &'static str) -> impl FnOnce(io::Error) -> LaunchError {
    move |cause| LaunchError::Step(step, cause)
}

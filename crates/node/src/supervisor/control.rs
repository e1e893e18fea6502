//! The named pipe between the agent and a process that outlives it.
//!
//! That process has the only reading end, as its standard input, so the pipe breaks when it is gone.
//! The agent holds a lock on the pipe, by which the process knows that an agent is there.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::files::{FileError, failed, pinned};

/// What becomes of a task whose agent dies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lifetime {
    Outlive,
    DieWithAgent,
}

/// The agent's end.
pub(crate) struct Control(AsyncFd<File>);

impl Control {
    /// Also returns the other end.
    pub(crate) fn create(path: &Path, lifetime: Lifetime) -> Result<(Self, File), FileError> {
        let open_ends = || {
            mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
            // A reader that is also a writer never sees the pipe close.
            let reader = nonblocking()
                .read(true)
                .write(lifetime == Lifetime::Outlive)
                .open(path)?;
            Ok((Self::open(path)?, reader))
        };
        open_ends().map_err(failed("create", path))
    }

    /// Fails unless a process holds the other end.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let pipe = nonblocking().write(true).open(path)?;
        // Without the lock the other side only waits a little longer before it exits.
        let _ = pipe.try_lock_shared();
        let interest = Interest::WRITABLE | Interest::ERROR;
        // SAFETY: a `File` owns its descriptor, and never changes it.
        let pipe = unsafe { AsyncFd::register_with_interest(pipe, interest) }?;
        Ok(Self(pipe))
    }

    pub(super) fn send(&self, message: &impl Serialize) {
        write_line(self.0.get_ref(), message);
    }

    /// Ends when the other process is gone.
    pub(crate) async fn closed(&self) {
        if self.0.ready(Interest::ERROR).await.is_err() {
            // The runtime is shutting down, which says nothing about that process.
            std::future::pending::<()>().await;
        }
    }

    /// What the other process left in the pipe with [`leave_message`].
    pub(super) fn message_left<T: DeserializeOwned>(&self) -> Option<T> {
        let mut pipe = nonblocking().read(true).open(pinned(&self.0)).ok()?;
        let mut unread = Vec::new();
        // This ends with an error once the pipe is empty.
        let _ = pipe.read_to_end(&mut unread);
        let mut lines = unread.split(|byte| *byte == b'\n');
        lines.find_map(|line| serde_json::from_slice(line).ok())
    }
}

/// For the process at the other end: whether an agent has the pipe open.
pub(crate) fn is_agent_present() -> bool {
    own_end().is_ok_and(|pipe| pipe.try_lock().map(|()| pipe.unlock()).is_err())
}

/// For the process at the other end, just before it exits. The message lasts as long as the agent.
pub(super) fn leave_message(message: &impl Serialize) {
    if let Ok(pipe) = own_end() {
        write_line(&pipe, message);
    }
}

fn own_end() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A line of JSON is short enough for a pipe to deliver whole.
fn write_line(mut pipe: &File, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        // A broken pipe means that the other side is gone, which `closed` reports.
        let _ = pipe.write_all((line + "\n").as_bytes());
    }
}

fn nonblocking() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(libc::O_NONBLOCK);
    options
}

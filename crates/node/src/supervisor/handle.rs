//! Inside the agent: starting a supervisor, or finding it again, and talking to it.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use muster_model::id::AllocId;
use muster_model::time::Timestamp;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::process::Command;

use super::{CONTROL, HIDDEN_MODE, OUTCOME, Order, Outcome, SPEC, STARTED, Spec, Started};
use crate::driver::command::{self, Session};
use crate::driver::{Exit, Process, Usage};
use crate::files::{self, FileError, Outlast, PRIVATE, failed};
use crate::{now, processes};

/// What becomes of a task whose agent dies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tether {
    Outlive,
    DieWithAgent,
}

pub(crate) struct Supervised {
    allocation: AllocId,
    directory: PathBuf,
    /// `None` if the supervisor had already ended when it was found.
    control: Option<AsyncFd<File>>,
}

impl Supervised {
    pub(crate) async fn start(
        allocation: AllocId,
        directory: &Path,
        spec: &Spec,
        tether: Tether,
    ) -> Result<Self, String> {
        let (reader, control) = lay_out(directory, spec, tether).map_err(|e| e.to_string())?;
        let mut child = own_program(HIDDEN_MODE, directory)
            .stdin(reader)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| format!("cannot start a supervisor: {error}"))?;
        if let Some(mut ready) = child.stdout.take() {
            // A byte or the end of the pipe: either way the directory has the answer.
            let _ = ready.read_u8().await;
        }
        tokio::spawn(async move { child.wait().await });
        let supervised = Self {
            allocation,
            directory: directory.to_owned(),
            control: Some(control),
        };
        match (supervised.started(), supervised.outcome()) {
            (Some(_), _) => Ok(supervised),
            (None, Some(Outcome::NotStarted(reason))) => Err(reason),
            (None, _) => Err("the supervisor ended before it started the task".into()),
        }
    }

    /// A task that still runs, or whose exit status is on record.
    pub(crate) fn find(allocation: AllocId, directory: &Path) -> Option<Self> {
        let found = Self {
            allocation,
            directory: directory.to_owned(),
            control: open_control(directory).ok(),
        };
        (found.control.is_some() || found.exit().is_some()).then_some(found)
    }

    fn started(&self) -> Option<Started> {
        files::load(&self.directory.join(STARTED)).ok()?
    }

    fn outcome(&self) -> Option<Outcome> {
        files::load(&self.directory.join(OUTCOME)).ok()?
    }

    /// To be asked once the supervisor is gone. If it was killed, this does its sweeping for it.
    fn exit(&self) -> Option<Exit> {
        if let Some(Outcome::Exited(exit)) = self.outcome() {
            return Some(exit);
        }
        let started = self.started()?;
        if let Some(cgroup) = started.cgroup {
            cgroup.remove();
            return None;
        }
        let session = Pid::from_raw(started.task);
        let mark = format!("NOMAD_ALLOC_ID={}", self.allocation);
        for stray in processes::all().filter(|each| each.session == session) {
            if processes::has_variable(stray.pid, &mark) {
                let _ = kill(stray.pid, Signal::SIGKILL);
            }
        }
        None
    }

    fn send(&self, order: &Order) {
        if let (Some(control), Ok(line)) = (&self.control, serde_json::to_string(order)) {
            // A broken pipe means that the task has ended, which `wait` reports.
            let _ = control.get_ref().write_all((line + "\n").as_bytes());
        }
    }
}

impl Process for Supervised {
    fn start_time(&self) -> Timestamp {
        self.started().map_or_else(now, |started| started.time)
    }

    fn signal(&self, signal: i32) {
        self.send(&Order::Signal(signal));
    }

    fn stop(&self, signal: i32, timeout: Duration) {
        self.send(&Order::Stop { signal, timeout });
    }

    fn wait(&self) -> BoxFuture<'_, Option<Exit>> {
        async {
            if let Some(control) = &self.control
                && control.ready(Interest::ERROR).await.is_err()
            {
                // The runtime is shutting down, which says nothing about the task.
                std::future::pending::<()>().await;
            }
            self.exit()
        }
        .boxed()
    }

    fn usage(&self) -> BoxFuture<'_, Usage> {
        let started = self.started();
        let measure = || {
            let started = started?;
            Some(match started.cgroup {
                Some(cgroup) => cgroup.usage(),
                None => processes::usage_below(Pid::from_raw(started.supervisor)),
            })
        };
        let measured = tokio::task::spawn_blocking(measure);
        async { measured.await.ok().flatten().unwrap_or_default() }.boxed()
    }

    fn enter(&self, command: command::Command) -> BoxFuture<'_, Result<Session, String>> {
        let begun = super::visit::begin(&self.directory, command);
        let begun = begun.map_err(|error| format!("cannot start the command: {error}"));
        async { begun }.boxed()
    }
}

pub(super) fn own_program(mode: &str, directory: &Path) -> Command {
    // Not `current_exe`, which names a file that an upgrade may have replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("muster").arg(mode).arg(directory);
    // Or else the allocator's first page alone takes 2 MiB.
    command.env("MIMALLOC_ALLOW_THP", "0");
    command
}

/// Makes the directory afresh, and returns both ends of its pipe.
fn lay_out(
    directory: &Path,
    spec: &Spec,
    tether: Tether,
) -> Result<(File, AsyncFd<File>), FileError> {
    files::remove_tree(directory)?;
    files::create_dir(directory, PRIVATE)?;
    files::save(&directory.join(SPEC), spec, Outlast::Process)?;
    let path = directory.join(CONTROL);
    let open_ends = || {
        mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        // A reader that is also a writer never sees the pipe close.
        let reader = OpenOptions::new()
            .read(true)
            .write(tether == Tether::Outlive)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path)?;
        Ok((reader, open_control(directory)?))
    };
    open_ends().map_err(failed("create", &path))
}

/// Fails unless a supervisor holds the other end.
fn open_control(directory: &Path) -> io::Result<AsyncFd<File>> {
    let pipe = OpenOptions::new()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(directory.join(CONTROL))?;
    // SAFETY: a `File` owns its descriptor, and never changes it.
    Ok(unsafe { AsyncFd::register_with_interest(pipe, Interest::WRITABLE | Interest::ERROR) }?)
}

//! Inside the supervisor: starting the task's process.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Gid, Pid, Uid, setgid, setgroups, setsid, setuid};

use super::Spec;
use crate::log_files::{Rotator, Series};

const READ_BYTES: usize = 16 * 1024;

/// The pipe from one of the task's output streams to its log files.
pub(super) struct Output {
    pipe: PipeReader,
    rotator: Rotator,
}

#[derive(PartialEq)]
pub(super) enum Flow {
    Moved,
    Idle,
    Closed,
}

impl Output {
    fn open(spec: &Spec, stream: &str, outputs: &mut Vec<Self>) -> io::Result<Stdio> {
        let Some(limits) = spec.log_limits else {
            return Ok(File::options().write(true).open("/dev/null")?.into());
        };
        let rotator = Rotator::open(Series::new(&spec.log_dir, &spec.task, stream), limits)?;
        let (pipe, writer) = io::pipe()?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(account) = &spec.account {
            // Or else the task could not open `/dev/stdout`.
            std::os::unix::fs::fchown(&writer, Some(account.user), None)?;
        }
        outputs.push(Self { pipe, rotator });
        Ok(writer.into())
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    pub(super) fn pump(&mut self) -> Flow {
        let mut buffer = [0; READ_BYTES];
        match self.pipe.read(&mut buffer) {
            Ok(0) => Flow::Closed,
            Ok(length) => {
                // On a full disk, losing output beats stalling the task.
                let _ = self.rotator.write(&buffer[..length]);
                Flow::Moved
            }
            Err(_) => Flow::Idle,
        }
    }
}

pub(super) fn launch(spec: &Spec) -> Result<(Pid, Vec<Output>), String> {
    let mut outputs = Vec::new();
    let mut output = |stream| {
        Output::open(spec, stream, &mut outputs)
            .map_err(|error| format!("cannot open the task's {stream} log: {error}"))
    };
    let mut command = Command::new(&spec.program);
    command
        .args(&spec.arguments)
        .env_clear()
        .envs(spec.environment.iter().cloned())
        .current_dir(&spec.work_dir)
        .stdin(Stdio::null())
        .stdout(output("stdout")?)
        .stderr(output("stderr")?);
    let settle = settling(spec);
    // SAFETY: the supervisor has one thread, so the forked child may do all that its parent may.
    unsafe { command.pre_exec(settle) };
    let child = command
        .spawn()
        .map_err(|error| format!("cannot start {:?}: {error}", spec.program))?;
    Ok((Pid::from_raw(child.id().cast_signed()), outputs))
}

/// What the new process does to itself before it becomes the task.
fn settling(spec: &Spec) -> impl FnMut() -> io::Result<()> + use<> {
    let (account, open_files) = (spec.account.clone(), spec.open_files);
    let oom_score_adjustment = spec.oom_score_adjustment;
    move || {
        setsid()?;
        // The supervisor turns these off for itself, and the setting is inherited.
        let _ = prctl::set_thp_disable(false);
        for each in Signal::iterator() {
            // SAFETY: this installs no handler. It fails only for signals that cannot be changed.
            let _ = unsafe { signal(each, SigHandler::SigDfl) };
        }
        SigSet::empty().thread_set_mask()?;
        if let Some(soft) = open_files {
            let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
            setrlimit(Resource::RLIMIT_NOFILE, soft.min(hard), hard)?;
        }
        if let Some(adjustment) = oom_score_adjustment {
            fs::write("/proc/self/oom_score_adj", adjustment.to_string())?;
        }
        if let Some(account) = &account {
            let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
            setgroups(&groups)?;
            setgid(Gid::from_raw(account.group))?;
            setuid(Uid::from_raw(account.user))?;
        }
        // Nobody could stop a task, or learn its end, without its supervisor.
        Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
    }
}

//! The signals that ask a process to stop or to reload. Once listened for, they no longer end it.

use std::io;
use std::sync::LazyLock;

use nix::sys::signal::SigHandler;
use tokio::signal::unix::{Signal, SignalKind, signal};

const HANGUP_EXIT: u8 = 129;
pub(crate) const INTERRUPT_EXIT: u8 = 130;

pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
    /// The process was started with that signal ignored, as `nohup` does.
    ignores_hangup: bool,
}

impl Signals {
    pub(crate) fn listen() -> io::Result<Self> {
        static IGNORES_HANGUP: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: this installs no handler. The first listener below does, at once.
            let before =
                unsafe { nix::sys::signal::signal(nix::sys::signal::SIGHUP, SigHandler::SigIgn) };
            matches!(before, Ok(SigHandler::SigIgn))
        });
        Ok(Self {
            ignores_hangup: *IGNORES_HANGUP,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// The exit code that a shell would report for the next signal.
    pub(crate) async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.hangup.recv(), if !self.ignores_hangup => HANGUP_EXIT,
            _ = self.interrupt.recv() => INTERRUPT_EXIT,
            _ = self.terminate.recv() => 143,
        }
    }

    /// A hangup only reloads. Returns what [`Self::next`] does.
    pub(crate) async fn stop_request(&mut self, reload: impl Fn()) -> u8 {
        self.ignores_hangup = false;
        loop {
            match self.next().await {
                HANGUP_EXIT => reload(),
                other => return other,
            }
        }
    }
}

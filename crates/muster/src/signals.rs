//! The signals that ask a process to stop or to reload. Once listened for, they no longer end it.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

const HANGUP_EXIT: u8 = 129;

pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
}

impl Signals {
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// The exit code that a shell would report for the next signal.
    pub(crate) async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.hangup.recv() => HANGUP_EXIT,
            _ = self.interrupt.recv() => 130,
            _ = self.terminate.recv() => 143,
        }
    }

    /// A hangup only reloads.
    pub(crate) async fn stop_request(&mut self, reload: impl Fn()) {
        while self.next().await == HANGUP_EXIT {
            reload();
        }
    }
}

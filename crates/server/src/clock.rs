//! This server's reading of the cluster's steady time, which no change to a wall clock affects.

use std::sync::Mutex;
use std::time::SystemTime;

use muster_model::time::{Span, Timestamp};
use muster_state::State;
use nix::libc;

use crate::locking::Lock;

/// The wall clock, which may jump. It is for times that are only shown; timers use `Store::now`.
pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// A steady time, and the uptime at which it was that time. It is empty until this server leads or hears a leader.
#[derive(Default)]
pub(crate) struct SteadyClock(Mutex<Option<(Timestamp, Span)>>);

impl SteadyClock {
    pub(crate) fn set(&self, steady: Timestamp) {
        *self.0.locked() = Some((steady, uptime()));
    }

    /// For a state that comes from a backup, and has a steady time of its own.
    pub(crate) fn forget(&self) {
        *self.0.locked() = None;
    }

    pub(crate) fn reading(&self) -> Option<Timestamp> {
        (self.0.locked()).map(|(steady, since)| steady + Span(uptime().0 - since.0))
    }

    /// Goes by the wall clock while there is no reading.
    pub(crate) fn steady(&self, state: &State) -> Timestamp {
        (self.reading()).unwrap_or_else(|| state.clock().steady(now()))
    }

    /// The time to compare the state's timestamps with.
    pub(crate) fn now(&self, state: &State) -> Timestamp {
        state.clock().wall(self.steady(state))
    }
}

/// Unlike `Instant`, it goes on while the machine is suspended, so a sleep is not taken for a jump.
fn uptime() -> Span {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place to write. Every Linux has this clock, so the call cannot fail.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &raw mut time) };
    Span::seconds(time.tv_sec) + Span(time.tv_nsec)
}

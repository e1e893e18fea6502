//! The clock that timers run on. It counts from the machine's boot, so it never jumps and outlasts the agent.

use std::ops::{Add, Sub};

use muster_model::time::{Span, Timestamp};
use nix::libc;
use serde::{Deserialize, Serialize};

/// Nanoseconds since boot. A stored one means something only in the boot that wrote it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Uptime(pub(crate) i64);

/// The time, as a runner is told it. Tests supply a clock that they move by hand.
pub(crate) trait Clock: Send + Sync {
    /// For timers.
    fn uptime(&self) -> Uptime;

    /// For what users read. It can jump, so no timer uses it.
    fn wall(&self) -> Timestamp;

    /// Identifies the boot from which [`Self::uptime`] counts.
    fn boot_id(&self) -> String;
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn uptime(&self) -> Uptime {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: `time` is a valid place to write. Every Linux has this clock, so the call cannot fail.
        unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &raw mut time) };
        Uptime(time.tv_nsec) + Span::seconds(time.tv_sec)
    }

    fn wall(&self) -> Timestamp {
        crate::now()
    }

    fn boot_id(&self) -> String {
        crate::host::boot()
    }
}

impl Add<Span> for Uptime {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Sub for Uptime {
    type Output = Span;

    fn sub(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::lock;

    /// Stands still until it is moved.
    #[derive(Default)]
    pub(crate) struct ManualClock(Mutex<Readings>);

    #[derive(Default)]
    struct Readings {
        uptime: Uptime,
        wall: Timestamp,
        boots: u32,
    }

    impl ManualClock {
        pub(crate) fn advance(&self, span: Span) {
            let mut readings = lock(&self.0);
            readings.uptime = readings.uptime + span;
            readings.wall += span;
        }

        pub(crate) fn set_wall(&self, time: Timestamp) {
            lock(&self.0).wall = time;
        }

        pub(crate) fn reboot(&self) {
            let mut readings = lock(&self.0);
            readings.uptime = Uptime(0);
            readings.boots += 1;
        }
    }

    impl Clock for ManualClock {
        fn uptime(&self) -> Uptime {
            lock(&self.0).uptime
        }

        fn wall(&self) -> Timestamp {
            lock(&self.0).wall
        }

        fn boot_id(&self) -> String {
            lock(&self.0).boots.to_string()
        }
    }
}

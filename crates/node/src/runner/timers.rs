//! A runner's deadlines.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Clock, Uptime};

/// A sleep does not count the time for which the machine is suspended, as deadlines do.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);

/// Remembers the earliest deadline that has been asked about and has not come.
pub(super) struct Timers {
    clock: Arc<dyn Clock>,
    earliest: Option<Uptime>,
}

impl Timers {
    pub(super) fn new(clock: Arc<dyn Clock>) -> Self {
        Self {
            clock,
            earliest: None,
        }
    }

    pub(super) fn now(&self) -> Uptime {
        self.clock.uptime()
    }

    /// Whether `time` has come. If not, the runner wakes when it does.
    pub(super) fn is_due(&mut self, time: Uptime) -> bool {
        let due = time <= self.now();
        if !due {
            self.wake_at(time);
        }
        due
    }

    pub(super) fn wake_at(&mut self, time: Uptime) {
        self.earliest = Some(self.earliest.map_or(time, |earliest| earliest.min(time)));
    }

    /// How long the runner may sleep, or `None` if nothing is due. Each pass asks about its deadlines anew.
    pub(super) fn take_sleep(&mut self) -> Option<Duration> {
        let remaining = self.earliest.take()? - self.now();
        Some(remaining.to_duration().min(LONGEST_SLEEP))
    }
}

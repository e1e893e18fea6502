//! The `restart` block: whether and when a task that has ended runs again on this node.

use muster_model::job::{RestartMode, RestartPolicy};
use muster_model::time::Span;
use serde::{Deserialize, Serialize};

use crate::clock::Uptime;

const NO_RESTARTS: &str = "Policy allows no restarts";

/// The attempts made in the current interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Attempts {
    pub(super) since: Uptime,
    count: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// After the policy's delay.
    Retry,
    /// The attempts are used up until this much later.
    Pause(Span),
    GiveUp(String),
}

impl Attempts {
    pub(super) fn new(since: Uptime) -> Self {
        Self { since, count: 0 }
    }

    pub(super) fn decide(&mut self, policy: &RestartPolicy, now: Uptime) -> Decision {
        let (attempts, interval) = (policy.attempts(), policy.interval());
        if attempts == 0 {
            return Decision::GiveUp(NO_RESTARTS.into());
        }
        if now > self.since + interval {
            *self = Self::new(now);
        }
        self.count = self.count.saturating_add(1);
        match policy.mode() {
            _ if self.count <= attempts => Decision::Retry,
            RestartMode::Delay => Decision::Pause(self.since + interval - now),
            RestartMode::Fail => Decision::GiveUp(format!(
                "Exceeded allowed attempts {attempts} in interval {interval} and mode is \"fail\""
            )),
        }
    }

    /// For a poststop task. Its allocation cannot end before it does, so no interval renews its attempts.
    pub(super) fn decide_for_poststop(&mut self, policy: &RestartPolicy) -> Decision {
        self.count = self.count.saturating_add(1);
        match policy.attempts() {
            0 => Decision::GiveUp(NO_RESTARTS.into()),
            attempts if self.count <= attempts => Decision::Retry,
            attempts => Decision::GiveUp(format!(
                "Exceeded allowed attempts {attempts} of a poststop task"
            )),
        }
    }
}

/// Up to a quarter longer, so that tasks that failed together do not come back together.
pub(super) fn with_jitter(delay: Span) -> Span {
    delay + Span(rand::random_range(0..=delay.0.max(0) / 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decisions(mode: &str, seconds: &[i64]) -> Vec<Decision> {
        let policy = RestartPolicy {
            attempts: Some(1),
            interval: Some(Span::minutes(1)),
            mode: Some(mode.into()),
            ..RestartPolicy::default()
        };
        let mut attempts = Attempts::default();
        let decide = |at: &i64| attempts.decide(&policy, Uptime(0) + Span::seconds(*at));
        seconds.iter().map(decide).collect()
    }

    #[test]
    fn attempts_are_counted_per_interval() {
        let reason = "Exceeded allowed attempts 1 in interval 1m0s and mode is \"fail\"";
        assert_eq!(
            decisions("fail", &[10, 70, 80]),
            [
                Decision::Retry,
                Decision::Retry,
                Decision::GiveUp(reason.into())
            ]
        );
    }

    #[test]
    fn delay_mode_waits_out_the_interval() {
        assert_eq!(
            decisions("delay", &[10, 20, 61]),
            [
                Decision::Retry,
                Decision::Pause(Span::seconds(40)),
                Decision::Retry
            ]
        );
    }
}

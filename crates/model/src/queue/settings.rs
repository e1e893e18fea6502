//! The settings that all queues share.

use serde::{Deserialize, Serialize};

use crate::time::Span;
use crate::word::words;

words! {
    /// What may start ahead of a gang that waits for room.
    pub enum Backfill {
        None = "none",
        /// Whatever does not delay it, in order of submission.
        Easy = "easy",
        /// The same, shortest time limit first.
        Shortest = "shortest",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// What a queue's `vcore` is worth in a job's `cpu`.
    pub mhz_per_core: i64,
    pub backfill: Backfill,
    /// How many gangs of one pool hold a reservation at a time.
    pub reservation_depth: usize,
    /// How long nodes are held for a gang whose start cannot be computed.
    pub reservation_timeout: Span,
    pub launch_timeout: Span,
    /// Counted from when a run's own delays and time-outs have passed.
    pub stop_timeout: Span,
    /// A claim that fails is tried again after this, and then ever less often.
    pub backoff: Span,
    pub max_backoff: Span,
    /// How often leaves are checked for being over their entitlement.
    pub excess_interval: Span,
    /// How many such checks in a row expose a leaf to any claimant.
    pub excess_checks: u32,
    /// How often decayed usage is brought up to date and stored.
    pub usage_interval: Span,
    /// How often what nodes measure is stored as slack.
    pub slack_interval: Span,
    /// How often each node is asked for a full account of its runs.
    pub reconcile_interval: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mhz_per_core: 2500,
            backfill: Backfill::Easy,
            reservation_depth: 1,
            reservation_timeout: Span::minutes(30),
            launch_timeout: Span::minutes(20),
            stop_timeout: Span::minutes(10),
            backoff: Span::seconds(1),
            max_backoff: Span::seconds(30),
            excess_interval: Span::minutes(1),
            excess_checks: 5,
            usage_interval: Span::minutes(1),
            slack_interval: Span::seconds(10),
            reconcile_interval: Span::hours(1),
        }
    }
}

//! How a seed fails.

use muster_model::time::Span;
use muster_state::BrokenSnapshot;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("at {:.3} s, {violation}", elapsed.to_duration().as_secs_f64())]
    Violation {
        /// In simulated time.
        elapsed: Span,
        violation: Violation,
    },
    #[error("a panic: {0}")]
    Panic(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("{detail}")]
    Broken {
        invariant: Invariant,
        detail: String,
    },
    #[error(transparent)]
    Encode(#[from] rmp_serde::encode::Error),
    #[error("cannot read a record back: {0}")]
    Decode(#[from] rmp_serde::decode::Error),
    #[error(transparent)]
    Snapshot(#[from] BrokenSnapshot),
}

/// What must hold, whatever the faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The state passes the scheduler's checker, and is the same on every server.
    ConsistentState,
    /// Work starts only for a job that wants it, on a node that takes it.
    ValidStart,
    /// No node or partition is given more than it holds.
    Capacity,
    /// No start takes a queue past its max.
    QueueMax,
    /// A gang starts whole.
    WholeGang,
    /// Nothing is bound twice, runs twice or comes back from its end.
    AtMostOnce,
    /// Work counts as finished only if it has run to its end.
    TrueResult,
    /// No task or disk is removed while it is wanted.
    NoLoss,
    /// No timer fires before its time.
    NoEarlyTimer,
    /// At rest, the servers' records and what really exists are the same.
    NoLeak,
    /// The cluster comes to rest, and whatever fits runs.
    Progress,
}

pub(super) type Checked = Result<(), Violation>;

/// Returns a [`Violation`] of the named [`Invariant`].
macro_rules! violated {
    ($invariant:ident, $($detail:tt)+) => {
        return Err($crate::faults::Violation::Broken {
            invariant: $crate::faults::Invariant::$invariant,
            detail: format!($($detail)+),
        })
    };
}

/// Returns a [`Violation`] of the named [`Invariant`] unless the condition holds.
macro_rules! ensure {
    ($invariant:ident, $holds:expr, $($detail:tt)+) => {
        if !$holds {
            $crate::faults::violation::violated!($invariant, $($detail)+);
        }
    };
}
pub(super) use {ensure, violated};

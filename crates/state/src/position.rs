//! The order of waiting work within a queue.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A job's place among those of its priority. Lower goes first.
///
/// It ends in `u64::MAX`, so that there is always a free place just before any other: the same
/// numbers with one more before that end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(Arc<[u64]>);

impl Position {
    /// How long a chain of jobs, each moved before the last, may grow.
    pub(crate) const MAX_DEPTH: usize = 1000;

    pub fn of_submission(index: u64) -> Self {
        Self([index, u64::MAX].into())
    }

    /// For work that is in no log: after what was submitted up to `index`, and then by `rank`.
    pub fn of_external(index: u64, rank: &[u64]) -> Self {
        Self([&[index + 1, 0], rank, &[u64::MAX]].concat().into())
    }

    pub fn numbers(&self) -> Arc<[u64]> {
        self.0.clone()
    }

    /// Ahead of every submission, and of whatever was put first earlier.
    pub(crate) fn first(index: u64) -> Self {
        Self([0, u64::MAX - index, u64::MAX].into())
    }

    pub(crate) fn just_before(&self, index: u64) -> Option<Self> {
        let (end, stem) = self.0.split_last()?;
        let numbers = stem.iter().copied().chain([index, *end]);
        (stem.len() < Self::MAX_DEPTH).then(|| Self(numbers.collect()))
    }
}

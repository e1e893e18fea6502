//! What every back end may ask of the leader.

use std::sync::Arc;
use std::time::Duration;

use muster_state::{Refusal, State};

/// A handle is good for one leadership term. After that its commits fail.
pub trait LeaderHandle: Send + Sync {
    /// A snapshot that includes every commit that has succeeded.
    fn state(&self) -> Arc<State>;

    /// Counts a call to the other system in the server's metrics. `call` becomes a label, so it is a
    /// kind of request or a command's name, and never comes from a user.
    fn record_call(&self, call: &'static str, succeeded: bool, took: Duration);
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// The commit may or may not take effect, and the back end's duty is about to be dropped.
    #[error("this server no longer leads")]
    NotLeader,
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

//! Why a command changed nothing. Refusals pass between servers by name: add, never rename.

use muster_model::id::{JobKey, NodeId};
use serde::{Deserialize, Serialize};

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    /// The thing that is missing, such as `job`.
    #[error("{0} not found")]
    NotFound(String),
    /// A check-and-set lost.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the plan is stale: {0:?}")]
    Stale(Stale),
}

/// What had changed under a plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stale {
    /// An earlier plan of its epoch was refused, or it came from another term.
    Epoch,
    Job(JobKey),
    Node(NodeId),
}

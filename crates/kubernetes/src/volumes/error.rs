//! Why a pod does not get its volumes.

use super::binding::PATIENCE;
use crate::api::ApiError;

/// Claims are named as `namespace/name`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ClaimError {
    #[error("claim {0} does not exist")]
    Missing(String),
    #[error("claim {0} was not made for this pod")]
    NotOwned(String),
    #[error("claim {0} is being deleted")]
    BeingDeleted(String),
    #[error("claim {0} was deleted")]
    Deleted(String),
    #[error("claim {claim} has lost its volume {volume}")]
    Lost { claim: String, volume: String },
    #[error("claim {claim} is not bound, and its class {class} does not exist")]
    NoClass { claim: String, class: String },
    #[error("claim {0} is not bound yet")]
    Unbound(String),
    #[error("claim {claim} can have no volume on {node}")]
    NoVolume { claim: String, node: String },
    #[error("claim {claim} got a volume that {node} cannot reach")]
    Unreachable { claim: String, node: String },
    #[error("volume {volume} changed before claim {claim} got it")]
    VolumeChanged { claim: String, volume: String },
    #[error("no volume was made on {node} for claim {claim}")]
    NotProvisioned { claim: String, node: String },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BindError {
    #[error(transparent)]
    Claim(#[from] ClaimError),
    #[error("cannot write to {path}: {source}")]
    Write { path: String, source: ApiError },
    #[error("its placement was undone")]
    Undone,
    #[error("its claims were not bound within {} minutes", PATIENCE.as_secs() / 60)]
    TimedOut,
}

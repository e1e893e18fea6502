//! What can be wrong with an annotation.

use muster_model::resources::Resource;

use super::task_groups::{MAX_GROUPS, MAX_MEMBERS};
use crate::quantity::QuantityError;

#[derive(Debug, thiserror::Error)]
#[error("{name}: {text:?} {source}")]
pub(super) struct BadAmount {
    pub(super) name: String,
    pub(super) text: String,
    pub(super) source: QuantityError,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it must be true or false")]
pub(crate) struct NotBoolean;

#[derive(Debug, thiserror::Error)]
pub(super) enum QuotaError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Amount(#[from] BadAmount),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum PlanError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("it has more than {MAX_GROUPS} groups")]
    TooManyGroups,
    #[error("it has more than {MAX_MEMBERS} members")]
    TooManyMembers,
    #[error("group {position}: {source}")]
    Group { position: usize, source: GroupError },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum GroupError {
    #[error("it needs a name")]
    NoName,
    #[error("the name {0:?} is taken")]
    NameTaken(String),
    #[error("minMember must be from 1 to {MAX_MEMBERS}")]
    MinMember,
    #[error("minResource is missing")]
    NoResources,
    #[error("minResource {0}")]
    Amount(#[from] BadAmount),
    #[error("the sum of {} is too large", .0.name())]
    SumTooLarge(Resource),
    #[error("{0} must be an object")]
    NotObject(&'static str),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ParameterError {
    #[error("it must be a whole number of seconds")]
    Timeout,
    #[error("it must be Soft or Hard")]
    Style,
    #[error("there are placeholderTimeoutInSeconds=N and gangSchedulingStyle=S")]
    Unknown,
}

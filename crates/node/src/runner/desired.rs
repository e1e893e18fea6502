//! What the node wants of an allocation, which is all that a runner is told of the world outside it.

use muster_api::link::Succession;
use muster_model::allocation::Allocation;
use muster_model::id::AllocId;

use crate::clock::Uptime;

#[derive(Clone)]
pub(crate) struct DesiredState {
    pub(crate) allocation: Allocation,
    pub(crate) succession: Succession,
    pub(crate) conditions: Conditions,
    /// The allocations that it waits for, and that have not ended.
    pub(crate) awaited: Vec<AllocId>,
}

/// What the node knows, beyond the allocation itself, that decides whether it may run.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Conditions {
    /// A server has vouched for the allocation since the agent started.
    pub(crate) confirmed: bool,
    /// Everything whose room it takes has ended.
    pub(crate) cleared: bool,
    /// The servers have forgotten it, or the node is going away for good.
    pub(crate) abandoned: bool,
    /// When contact was lost, while there is no connection.
    pub(crate) cut_off_since: Option<Uptime>,
}

//! Wishes for room: what reconciling hands to placement.

use std::collections::VecDeque;
use std::sync::Arc;

use muster_model::allocation::{Allocation, Reschedule, StopReason};
use muster_model::id::{DeploymentId, NodeId};

use crate::shape::Shape;

/// Asks that the planner takes up together.
#[derive(Default)]
pub(crate) struct Gang {
    pub(crate) cohesion: Cohesion,
    pub(crate) asks: VecDeque<Ask>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Cohesion {
    /// Each copy is a gang of one, so the work may be cut between any two.
    #[default]
    None,
    /// `all_at_once`: whatever is placed commits in one plan.
    OnePlan,
    /// A declared gang: every copy is placed, or none.
    Whole,
}

/// A wish for some copies of one shape, in its job's queue.
pub(crate) struct Ask {
    pub(crate) shape: Arc<Shape>,
    pub(crate) deployment: Option<DeploymentId>,
    pub(crate) canary: bool,
    pub(crate) copies: VecDeque<Wish>,
}

/// One copy that is asked for.
#[derive(Clone)]
pub(crate) struct Wish {
    /// The number in its name.
    pub(crate) index: u32,
    /// A system job's copy is for one node, and no other will do.
    pub(crate) node: Option<NodeId>,
    pub(crate) succeeds: Option<Box<Succession>>,
}

impl Wish {
    pub(crate) fn fresh(index: u32) -> Self {
        Self {
            index,
            node: None,
            succeeds: None,
        }
    }

    /// Whether placing it stops a run that holds room.
    pub(crate) fn frees_room(&self) -> bool {
        self.succeeds
            .as_ref()
            .is_some_and(|succession| succession.stop.is_some() && succession.previous.is_live())
    }

    /// Takes the name and the failure history of `previous`.
    pub(crate) fn after(previous: &Arc<Allocation>, stop: Option<StopReason>) -> Self {
        let reschedules = match stop {
            // A new version starts with a clean record.
            Some(StopReason::Updating) => Vec::new(),
            _ => previous.origin().reschedules.clone(),
        };
        let succeeds = Some(Box::new(Succession {
            previous: previous.clone(),
            stop,
            reschedules,
        }));
        Self {
            index: previous.index(),
            node: None,
            succeeds,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Succession {
    pub(crate) previous: Arc<Allocation>,
    /// Stops `previous` if, and only if, the copy is placed.
    pub(crate) stop: Option<StopReason>,
    /// Earlier failures in this slot. Their nodes are avoided.
    pub(crate) reschedules: Vec<Reschedule>,
}

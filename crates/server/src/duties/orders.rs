//! Works out what a node has not been told yet.

use std::collections::BTreeSet;

use muster_api::link::Assignments;
use muster_model::Index;
use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::id::{AllocId, NodeId};
use muster_state::State;

/// What one connection has carried so far.
pub(super) struct Orders {
    node: NodeId,
    /// `None` until the first, complete, message.
    sent_index: Option<Index>,
    /// In order of id.
    sent: Vec<AllocId>,
    /// Allocations that the node's own wait for, and whose end it has yet to hear of.
    awaited: BTreeSet<AllocId>,
}

impl Orders {
    pub(super) fn new(node: NodeId) -> Self {
        Self {
            node,
            sent_index: None,
            sent: Vec::new(),
            awaited: BTreeSet::new(),
        }
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = AllocId> {
        self.awaited.iter().copied()
    }

    /// The message that brings the node up to date with `state`, unless it already is.
    pub(super) fn next(&mut self, state: &State) -> Option<Assignments> {
        let mut message = Assignments {
            index: state.index(),
            complete: self.sent_index.is_none(),
            ..Assignments::default()
        };
        let mut present = Vec::with_capacity(self.sent.len());
        for allocation in state.allocations().on_node(self.node) {
            present.push(allocation.id());
            if Some(allocation.order_index) > self.sent_index {
                self.awaited.extend(waits_for(allocation));
                message.allocations.push(Allocation::clone(allocation));
            }
        }
        message.removed = std::mem::replace(&mut self.sent, present);
        message
            .removed
            .retain(|id| self.sent.binary_search(id).is_err());
        message.ended = self
            .awaited
            .extract_if(.., |id| is_over(state, *id))
            .collect();
        self.sent_index = Some(state.index());

        let no_news = message.allocations.is_empty()
            && message.removed.is_empty()
            && message.ended.is_empty();
        (message.complete || !no_news).then_some(message)
    }
}

fn waits_for(allocation: &Allocation) -> impl Iterator<Item = AllocId> {
    let origin = allocation.origin();
    let all = origin.previous.iter().chain(&origin.waits_for).copied();
    all.filter(|_| !allocation.has_ended())
}

fn is_over(state: &State, id: AllocId) -> bool {
    let allocation = state.allocations().get(id);
    allocation.is_none_or(|it| it.has_ended() || it.status() == ClientStatus::Unknown)
}

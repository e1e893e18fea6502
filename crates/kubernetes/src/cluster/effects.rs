//! All that a change to the cache can set off.

use std::sync::Arc;

use muster_model::external::Change;

use super::agenda::Agenda;
use super::write_queue::WriteQueue;
use crate::clock::Clock;
use crate::events::Backlog;

pub(super) struct Effects {
    /// For the planner.
    pub(super) changes: Vec<Change>,
    pub(super) writes: WriteQueue,
    pub(super) events: Backlog,
    pub(super) agenda: Agenda,
}

impl Effects {
    pub(super) fn new(clock: Arc<dyn Clock>) -> Self {
        Self {
            changes: Vec::new(),
            writes: WriteQueue::default(),
            events: Backlog::new(clock.clone()),
            agenda: Agenda::new(clock),
        }
    }
}

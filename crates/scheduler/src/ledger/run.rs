//! What takes room on a node: runs, and seats that are kept for runs to come.

use std::sync::Arc;

use muster_model::allocation::Template;
use muster_model::guest::Shelter;
use muster_model::id::AllocId;
use muster_model::resources::{Grant, Resource};
use muster_model::rules::{Profile, Shared};
use muster_model::time::Timestamp;
use smallvec::SmallVec;

use super::Dimension;
use crate::fleet::Slot;
use crate::queues::Account;

/// One placed copy. It is charged from its placement until it ends, also while it stops.
pub(crate) struct Run {
    pub(crate) id: AllocId,
    pub(crate) template: Arc<Template>,
    pub(crate) account: Arc<Account>,
    pub(crate) grant: Option<Arc<Grant>>,
    /// When it began to run, or until then when it was placed.
    pub(crate) since: Timestamp,
    pub(crate) has_begun: bool,
    pub(crate) shelter: Shelter,
    pub(super) stopping: bool,
    /// Taken off the books for a trial: what would fit once this run has ended?
    pub(super) lifted: bool,
}

impl Run {
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub(crate) fn is_lifted(&self) -> bool {
        self.lifted
    }

    /// When its time limit ends it. Without one it never ends.
    pub(crate) fn end(&self) -> Option<Timestamp> {
        Some(self.since + self.template.task_group().max_run_duration?)
    }

    pub(crate) fn holds(&self, resource: &Resource) -> i64 {
        let cores = self.grant.as_ref().filter(|_| *resource == Resource::CPU);
        self.template.demand.get(resource) + cores.map_or(0, |grant| grant.core_mhz())
    }
}

/// Room on one node that is taken for a while, by no run and in no queue.
#[derive(Clone)]
pub(crate) struct Seat {
    pub(crate) slot: Slot,
    pub(crate) amounts: SmallVec<[(Dimension, i64); 4]>,
    pub(crate) grants: SmallVec<[Arc<Grant>; 1]>,
    pub(crate) profiles: SmallVec<[Shared<Profile>; 1]>,
}

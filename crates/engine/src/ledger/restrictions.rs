//! Nodes that take only some of the work that would fit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_model::id::NodeId;
use muster_model::queue::QueuePath;
use muster_model::time::{Span, Timestamp};

use super::Ledger;
use crate::ids::{Slot, SlotSet, WorkloadId};
use crate::workload::RunTemplate;

/// For a run to be launched, and to stop after its time limit.
const MARGIN: Span = Span::minutes(1);

#[derive(Clone, PartialEq)]
pub struct Restriction {
    pub admits: Admits,
    /// Both name the node.
    pub reason: String,
    pub remedy: String,
}

#[derive(Clone, PartialEq)]
pub enum Admits {
    Nothing,
    /// One run at a time, or the members of one gang, beside those from before.
    OneRunSince(Timestamp),
    /// What ends by then, and any work of the queue.
    EndingBy(Timestamp, Option<QueuePath>),
    Only(WorkloadId),
    AllBut(Arc<BTreeSet<WorkloadId>>),
}

impl Admits {
    /// What the failure metrics call a node that it keeps work off.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Nothing | Self::OneRunSince(_) | Self::AllBut(_) => "quarantine",
            Self::EndingBy(..) => "maintenance",
            Self::Only(_) => "rebalancing",
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Restrictions {
    covered: SlotSet,
    by_slot: Arc<BTreeMap<Slot, Vec<Restriction>>>,
}

impl Restrictions {
    #[inline]
    pub(crate) fn cover(&self, slot: Slot) -> bool {
        self.covered.contains(slot)
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.by_slot.keys().copied()
    }

    pub(super) fn forget(&mut self, slot: Slot) {
        if self.cover(slot) {
            self.covered.set(slot, false);
            Arc::make_mut(&mut self.by_slot).remove(&slot);
        }
    }

    fn on(&self, slot: Slot) -> &[Restriction] {
        self.by_slot.get(&slot).map_or(&[], Vec::as_slice)
    }

    /// Whether some node is closed to this workload, and open to others.
    pub(crate) fn single_out(&self, id: &WorkloadId) -> bool {
        let mut all = self.by_slot.values().flatten();
        all.any(
            |restriction| matches!(&restriction.admits, Admits::AllBut(ids) if ids.contains(id)),
        )
    }

    /// Whether a node takes no more than one run, which room that is only held does not show.
    pub(crate) fn allow_one_run(&self, slot: Slot) -> bool {
        self.cover(slot)
            && self
                .on(slot)
                .iter()
                .any(|it| matches!(it.admits, Admits::OneRunSince(_)))
    }
}

impl Ledger {
    /// Replaces them all. Returns the nodes for which that changes anything.
    pub(crate) fn restrict(&mut self, all: Vec<(NodeId, Restriction)>) -> Vec<NodeId> {
        let mut by_slot = BTreeMap::<_, Vec<_>>::new();
        for (node, restriction) in all {
            if let Some(slot) = self.fleet.slot(node) {
                by_slot.entry(slot).or_default().push(restriction);
            }
        }
        let new = Restrictions {
            covered: by_slot.keys().copied().collect(),
            by_slot: Arc::new(by_slot),
        };
        let old = std::mem::replace(&mut self.restrictions, new);
        let slots = old.slots().chain(self.restrictions.slots());
        let changed: SlotSet = slots
            .filter(|slot| old.on(*slot) != self.restrictions.on(*slot))
            .collect();
        if !changed.is_empty() {
            self.fleet_revision += 1;
            self.outlook_revision += 1;
        }
        changed
            .iter()
            .map(|slot| self.fleet.node(slot).id())
            .collect()
    }

    /// The first that keeps such a run off a node.
    #[inline(never)]
    pub(crate) fn restriction(&self, slot: Slot, template: &RunTemplate) -> Option<&Restriction> {
        let workload = &template.workload;
        let admits = |restriction: &&Restriction| match &restriction.admits {
            _ if workload.policy.is_per_node => true,
            Admits::Nothing => false,
            Admits::OneRunSince(since) => !self
                .runs(slot)
                .iter()
                .filter(|run| !run.is_lifted && run.is_trial(*since))
                .any(|run| workload.policy.gang.is_none() || run.workload().id != workload.id),
            Admits::EndingBy(start, queue) => {
                let both = queue.as_ref().zip(workload.membership.as_ref());
                both.is_some_and(|(queue, membership)| membership.queue.is_within(queue.as_str()))
                    || template
                        .time_limit
                        .is_some_and(|limit| self.now + limit + MARGIN <= *start)
            }
            Admits::Only(id) => workload.id == *id,
            Admits::AllBut(ids) => !ids.contains(&workload.id),
        };
        self.restrictions.on(slot).iter().find(|it| !admits(it))
    }
}

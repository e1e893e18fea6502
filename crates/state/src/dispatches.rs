//! Batch systems, and the records of the work that is handed to them.

use std::sync::Arc;

use imbl::OrdMap;
use muster_model::allocation::{Allocation, Report};
use muster_model::dispatch::{BatchPartition, BatchSystem, Dispatch};
use muster_model::id::{AllocId, NodeId};
use muster_model::node::{Fingerprint, Node};
use serde::{Deserialize, Serialize};

use crate::{State, Stop};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DispatchCommand {
    /// Replaces a system's pools and partitions. One that is known keeps its installation and its
    /// exclude list.
    Announce {
        system: BatchSystem,
        #[serde(rename = "stand_ins")]
        partitions: Vec<Arc<Fingerprint>>,
    },
    Exclude {
        system: String,
        machine: String,
        excluded: bool,
    },
    /// Refused unless each of its allocations is live and has no record yet.
    Open(Arc<Dispatch>),
    Update(DispatchUpdate),
}

/// Applied in the order of its fields. What no longer exists is passed over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DispatchUpdate {
    /// Records that the state has lost, whatever has become of their allocations. One is passed over
    /// if its first allocation is unknown, or any has a record.
    pub reopened: Vec<Arc<Dispatch>>,
    /// Each replaces the open record with its id. A job id or a cancel that is known stays.
    pub records: Vec<Arc<Dispatch>>,
    /// The ids of records to mark as overdue.
    pub overdue: Vec<AllocId>,
    pub stops: Vec<Stop>,
    pub reports: Vec<Report>,
    /// The ids of records to remove.
    pub closed: Vec<AllocId>,
}

#[derive(Clone, Default)]
pub struct Dispatches {
    pub(crate) systems: OrdMap<String, Arc<BatchSystem>>,
    by_id: OrdMap<AllocId, Arc<Dispatch>>,
    by_allocation: OrdMap<AllocId, AllocId>,
}

impl Dispatches {
    pub fn systems(&self) -> impl Iterator<Item = &Arc<BatchSystem>> {
        self.systems.values()
    }

    pub fn system(&self, name: &str) -> Option<&Arc<BatchSystem>> {
        self.systems.get(name)
    }

    /// `None` for a pool that is no batch system's.
    pub fn system_of_pool(&self, pool: &str) -> Option<&Arc<BatchSystem>> {
        self.systems().find(|it| it.pools.contains_key(pool))
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Dispatch>> {
        self.by_id.values()
    }

    /// The record that an allocation is in, whatever its rank.
    pub fn of(&self, allocation: AllocId) -> Option<&Arc<Dispatch>> {
        self.by_id.get(self.by_allocation.get(&allocation)?)
    }

    pub(crate) fn put(&mut self, record: Arc<Dispatch>) {
        if !self.by_id.contains_key(&record.id) {
            let members = record.allocations.iter().map(|it| (*it, record.id));
            self.by_allocation.extend(members);
        }
        self.by_id.insert(record.id, record);
    }

    pub(crate) fn remove(&mut self, id: AllocId) {
        for member in self.by_id.remove(&id).iter().flat_map(|it| &it.allocations) {
            self.by_allocation.remove(member);
        }
    }
}

impl State {
    pub fn dispatches(&self) -> &Dispatches {
        &self.dispatches
    }

    /// `None` for a node that is a machine.
    pub fn partition(&self, node: NodeId) -> Option<&BatchPartition> {
        self.node(node)?.fingerprint.partition.as_deref()
    }

    pub fn partitions(&self) -> impl Iterator<Item = (&Arc<Node>, &BatchPartition)> {
        let ids = self.partitions.iter();
        ids.filter_map(|id| Some((self.node(*id)?, self.partition(*id)?)))
    }

    /// The pool that an allocation was admitted to: its job's, unless it has overflowed.
    pub fn pool_of<'a>(&self, allocation: &'a Allocation) -> &'a str {
        let job = allocation.job();
        let has_left_for = |pool: &&str| {
            let node = self.node(allocation.node()).map(|it| &it.fingerprint);
            node.is_some_and(|it| !it.is_in(job.pool()) && it.is_in(pool))
        };
        (job.overflow_pool().filter(has_left_for)).unwrap_or(job.pool())
    }

    /// For listings only: a copy that has a batch system's machines in place of the partitions.
    pub fn showing(&self, machines: impl IntoIterator<Item = Arc<Node>>) -> Self {
        let mut shown = self.clone();
        for id in std::mem::take(&mut shown.partitions) {
            shown.nodes.remove(&id);
        }
        (shown.nodes).extend(machines.into_iter().map(|node| (node.id(), node)));
        shown
    }
}

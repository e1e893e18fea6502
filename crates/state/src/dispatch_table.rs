//! The stored batch systems, and the records of the work that is handed to them.

use std::sync::Arc;

use imbl::OrdMap;
use muster_model::dispatch::{BatchSystem, Dispatch};
use muster_model::id::AllocId;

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
        self.systems()
            .find(|system| system.pools.contains_key(pool))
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
            let members = record.allocations.iter().map(|member| (*member, record.id));
            self.by_allocation.extend(members);
        }
        self.by_id.insert(record.id, record);
    }

    pub(crate) fn remove(&mut self, id: AllocId) {
        for member in self
            .by_id
            .remove(&id)
            .iter()
            .flat_map(|record| &record.allocations)
        {
            self.by_allocation.remove(member);
        }
    }
}

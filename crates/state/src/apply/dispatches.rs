//! What a batch system's dispatcher commits.

use std::sync::Arc;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::dispatch::{BatchPartition, BatchSystem, Dispatch};
use muster_model::evaluation::Trigger;
use muster_model::id::NodeId;
use muster_model::node::{Fingerprint, Node, SecretHash, Subsystem};
use muster_model::pool::{ALL_POOLS, DEFAULT_POOL, Pool};

use super::{Transaction, not_found};
use crate::{DispatchCommand, DispatchUpdate, Refusal, Stop};

impl Transaction<'_> {
    pub(super) fn dispatch(&mut self, command: DispatchCommand) -> Result<(), Refusal> {
        match command {
            DispatchCommand::Announce { system, partitions } => self.announce(system, partitions),
            DispatchCommand::Exclude {
                system,
                machine,
                excluded,
            } => self.exclude(&system, machine, excluded),
            DispatchCommand::Open(record) => self.open_dispatch(record),
            DispatchCommand::Update(update) => {
                self.update_dispatches(update);
                Ok(())
            }
        }
    }

    fn announce(
        &mut self,
        mut system: BatchSystem,
        partitions: Vec<Arc<Fingerprint>>,
    ) -> Result<(), Refusal> {
        for pool in system.pools.keys() {
            if let Some(holder) = self.holder_of_pool(pool, &system.name) {
                let problem = format!("the name of the pool {pool:?} is taken by {holder}");
                return Err(Refusal::Invalid(problem));
            }
        }
        let old = self.state.dispatches.systems.remove(&system.name);
        if let Some(old) = &old {
            system.installation.clone_from(&old.installation);
            system.excluded.clone_from(&old.excluded);
        }
        for (name, description) in &system.pools {
            let known = self.state.pool(name).map(|it| Pool::clone(it));
            if known
                .as_ref()
                .is_none_or(|it| it.description != *description)
            {
                self.put_pool(Pool {
                    name: name.clone(),
                    description: description.clone(),
                    ..known.unwrap_or_default()
                })?;
            }
        }
        for id in self.partitions_of(&system.name) {
            if partitions.iter().all(|it| it.id != id) {
                self.retire_partition(id);
            }
        }
        for fingerprint in partitions {
            self.put_partition(fingerprint);
        }
        for name in old.iter().flat_map(|old| old.pools.keys()) {
            if !system.pools.contains_key(name) {
                // One that still has jobs stays, as a pool without nodes.
                self.delete_pool(name).ok();
            }
        }
        let systems = &mut self.state.dispatches.systems;
        systems.insert(system.name.clone(), Arc::new(system));
        Ok(())
    }

    fn holder_of_pool(&self, pool: &str, claimant: &str) -> Option<String> {
        if let Some(system) = self.state.dispatches.system_of_pool(pool) {
            return (system.name != claimant).then(|| format!("{:?}", system.name));
        }
        let mut nodes = self.state.nodes(..).map(|it| &it.fingerprint);
        let is_own = [ALL_POOLS, DEFAULT_POOL].contains(&pool)
            || nodes.any(|it| it.partition.is_none() && it.pool == pool);
        is_own.then(|| "muster's own nodes".to_owned())
    }

    fn partitions_of(&self, system: &str) -> Vec<NodeId> {
        let own = self
            .state
            .partitions()
            .filter(|(_, it)| it.system == system);
        own.map(|(node, _)| node.id()).collect()
    }

    fn put_partition(&mut self, fingerprint: Arc<Fingerprint>) {
        let node = match self.state.node(fingerprint.id) {
            Some(old) if old.fingerprint == fingerprint => return,
            Some(old) => Node {
                fingerprint,
                ..Node::clone(old)
            },
            None => self.new_node(fingerprint, SecretHash::default()),
        };
        let id = self.put_node(node);
        self.state.partitions.insert(id);
    }

    /// It stays, in no pool, for as long as any allocation names it.
    fn retire_partition(&mut self, id: NodeId) {
        let is_named = self.state.allocations.on_node(id).next().is_some();
        let (Some(node), Some(old), true) =
            (self.state.node(id), self.state.partition(id), is_named)
        else {
            self.state.partitions.remove(&id);
            return self.remove_node(id);
        };
        self.put_partition(Arc::new(Fingerprint {
            partition: Some(Box::new(BatchPartition {
                system: old.system.clone(),
                ..BatchPartition::default()
            })),
            ..Fingerprint::clone(&node.fingerprint)
        }));
    }

    fn exclude(&mut self, name: &str, machine: String, excluded: bool) -> Result<(), Refusal> {
        let system = self.state.dispatches.systems.get_mut(name);
        let list = &mut Arc::make_mut(system.ok_or_else(|| not_found("batch system"))?).excluded;
        let (has_changed, message) = match excluded {
            true => (list.insert(machine.clone()), format!("{machine} excluded")),
            false => (
                list.remove(&machine),
                format!("{machine} no longer excluded"),
            ),
        };
        // This also wakes those who watch the list of nodes.
        for id in self.partitions_of(name).into_iter().filter(|_| has_changed) {
            let mut node = self.node(id)?;
            node.events.push(self.event(Subsystem::Cluster, &message));
            self.put_node(node);
        }
        Ok(())
    }

    fn open_dispatch(&mut self, record: Arc<Dispatch>) -> Result<(), Refusal> {
        let state = &*self.state;
        if record.allocations.first() != Some(&record.id) {
            let problem = "a dispatch has the id of its first allocation";
            return Err(Refusal::Invalid(problem.into()));
        }
        for &id in &record.allocations {
            let is_live = state.allocations.get(id).is_some_and(|it| it.is_live());
            if !is_live || state.dispatches.of(id).is_some() {
                let problem = format!("allocation {id} is stopped, or dispatched already");
                return Err(Refusal::Conflict(problem));
            }
        }
        self.put_dispatch(record);
        Ok(())
    }

    /// Allocations are shown with their record, so they change with it.
    fn put_dispatch(&mut self, record: Arc<Dispatch>) {
        for &id in &record.allocations {
            self.edit_allocation(id, |_| ());
        }
        self.state.dispatches.put(record);
    }

    fn update_dispatches(&mut self, update: DispatchUpdate) {
        for record in update.reopened {
            let state = &*self.state;
            if state.allocations.get(record.id).is_some()
                && (record.allocations.iter()).all(|id| state.dispatches.of(*id).is_none())
            {
                self.put_dispatch(record);
            }
        }
        for mut record in update.records {
            let old = self.state.dispatches.of(record.id).cloned();
            let Some(old) = old.filter(|old| old.allocations == record.allocations) else {
                continue;
            };
            let new = Arc::make_mut(&mut record);
            new.job_id = new.job_id.take().or_else(|| old.job_id.clone());
            (new.cancel, new.overdue) = (old.cancel.or(new.cancel), old.overdue);
            if record != old {
                self.put_dispatch(record);
            }
        }
        for id in update.overdue {
            if let Some(mut record) = self.state.dispatches.of(id).cloned() {
                Arc::make_mut(&mut record).overdue = true;
                self.put_dispatch(record);
            } else if self.state.revision >= crate::Revision::Second {
                // Without a record it has never been submitted, and once stopped it gets none.
                self.stop_dispatched(Stop::new(id, StopReason::Overflowed));
            }
        }
        for stop in update.stops {
            self.stop_dispatched(stop);
        }
        let reports = update.reports.into_iter().filter_map(|report| {
            let node = self.state.allocations.get(report.id)?.node();
            self.state.partition(node).map(|_| (node, vec![report]))
        });
        self.report_allocations(reports.collect());
        for id in update.closed {
            self.state.dispatches.remove(id);
        }
    }

    fn stop_dispatched(&mut self, stop: Stop) {
        let old = self.state.allocations.get(stop.id).cloned();
        let is_due = |it: &Arc<Allocation>| {
            it.is_live() || (stop.reason == StopReason::Lost && !it.has_ended())
        };
        if let Some(old) = old.filter(is_due) {
            self.stop(stop);
            let trigger = match stop.reason {
                StopReason::RanOut => Trigger::Timeout,
                _ => Trigger::AllocStop,
            };
            self.evaluate(old.key(), old.job(), trigger, |_| ());
        }
    }
}

//! The scheduler's account of what is charged to each node: what is committed, plus what is in flight.

use std::sync::Arc;

use muster_model::allocation::{Allocation, Template};
use muster_model::id::{AllocId, NodeId};
use muster_model::node::Node;
use muster_model::resources::{Grant, Resource};
use muster_state::State;

use crate::fleet::{Fleet, Slot};

/// A resource's number. Others are interned as nodes and work name them.
pub(crate) type Dimension = usize;
pub(crate) const CPU: Dimension = 0;
pub(crate) const MEMORY: Dimension = 1;

/// One placed copy. It is charged from its placement until it ends, also while it stops.
pub(crate) struct Run {
    pub(crate) id: AllocId,
    pub(crate) template: Arc<Template>,
    pub(crate) grant: Option<Arc<Grant>>,
    pub(crate) stopping: bool,
    /// Taken off the books for a trial: what would fit once this run has ended?
    lifted: bool,
}

impl Run {
    pub(crate) fn new(id: AllocId, template: Arc<Template>, grant: Option<Arc<Grant>>) -> Self {
        Self {
            id,
            template,
            grant,
            stopping: false,
            lifted: false,
        }
    }

    pub(crate) fn is_lifted(&self) -> bool {
        self.lifted
    }

    pub(crate) fn holds(&self, resource: &Resource) -> i64 {
        let cores = self.grant.as_ref().filter(|_| *resource == Resource::CPU);
        self.template.demand.get(resource) + cores.map_or(0, |grant| grant.core_mhz())
    }
}

/// One resource on every node, by slot.
pub(crate) struct Stock {
    pub(crate) resource: Resource,
    pub(crate) usable: Vec<i64>,
    /// Negative while a new run and the stopping runs that it waits for are both charged.
    pub(crate) free: Vec<i64>,
}

#[derive(Default)]
struct Host {
    runs: Vec<Run>,
    ports_held: usize,
}

pub(crate) struct Ledger {
    pub(crate) fleet: Fleet,
    stocks: Vec<Stock>,
    hosts: Vec<Host>,
}

impl Ledger {
    pub(crate) fn of(state: &State) -> Self {
        let mut ledger = Self {
            fleet: Fleet::default(),
            stocks: Vec::new(),
            hosts: Vec::new(),
        };
        // This order is the one in which a full node's resources get the blame.
        for resource in [Resource::CPU, Resource::MEMORY, Resource::DISK] {
            ledger.dimension(&resource);
        }
        for node in state.nodes(..) {
            ledger.put_node(node, state);
        }
        ledger
    }

    pub(crate) fn dimension(&mut self, resource: &Resource) -> Dimension {
        self.stocks
            .iter()
            .position(|stock| stock.resource == *resource)
            .unwrap_or_else(|| {
                let usable: Vec<_> = (0..self.hosts.len())
                    .map(|slot| self.fleet.usable(slot, resource))
                    .collect();
                self.stocks.push(Stock {
                    resource: resource.clone(),
                    free: usable.clone(),
                    usable,
                });
                self.stocks.len() - 1
            })
    }

    pub(crate) fn stock(&self, dimension: Dimension) -> &Stock {
        &self.stocks[dimension]
    }

    pub(crate) fn runs(&self, slot: Slot) -> &[Run] {
        &self.hosts[slot].runs
    }

    /// The ports, cores and devices that are taken on a node.
    pub(crate) fn grants(&self, slot: Slot) -> impl Iterator<Item = &Grant> {
        self.runs(slot)
            .iter()
            .filter(|run| !run.lifted)
            .filter_map(|run| run.grant.as_deref())
    }

    pub(crate) fn ports_held(&self, slot: Slot) -> usize {
        self.hosts[slot].ports_held
    }

    /// A node that is new to the ledger is charged with what the state has on it.
    pub(crate) fn put_node(&mut self, node: &Arc<Node>, state: &State) -> Slot {
        let known = self.fleet.slot(node.id()).is_some();
        let slot = self.fleet.put(node.clone());
        self.hosts.resize_with(self.fleet.width(), Host::default);
        for stock in &mut self.stocks {
            stock.usable.resize(self.hosts.len(), 0);
            stock.free.resize(self.hosts.len(), 0);
            let usable = node.fingerprint.usable(&stock.resource);
            stock.free[slot] += usable - std::mem::replace(&mut stock.usable[slot], usable);
        }
        if !known {
            for allocation in state
                .allocations()
                .on_node(node.id())
                .filter(|allocation| !allocation.has_ended())
            {
                self.charge(slot, run_of(allocation));
            }
        }
        slot
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        if let Some(slot) = self.fleet.remove(id) {
            self.hosts[slot] = Host::default();
            for stock in &mut self.stocks {
                (stock.usable[slot], stock.free[slot]) = (0, 0);
            }
        }
    }

    /// The slot, and the run's position there. Positions hold until a run is released.
    pub(crate) fn find(&self, node: NodeId, id: AllocId) -> Option<(Slot, usize)> {
        let slot = self.fleet.slot(node)?;
        // From the end, because the runs that change are mostly the newest.
        Some((slot, self.runs(slot).iter().rposition(|run| run.id == id)?))
    }

    /// Takes in a committed allocation, and says whether that freed room. Repeating it changes nothing.
    pub(crate) fn observe(&mut self, allocation: &Allocation) -> bool {
        if allocation.has_ended() {
            return self.release(allocation.node(), allocation.id());
        }
        if let Some((slot, position)) = self.find(allocation.node(), allocation.id()) {
            let run = &mut self.hosts[slot].runs[position];
            // An update in place never changes the demand. A stop that is in flight stays.
            run.template = allocation.template.clone();
            run.stopping |= !allocation.is_wanted();
        } else if let Some(slot) = self.fleet.slot(allocation.node()) {
            self.charge(slot, run_of(allocation));
        }
        false
    }

    pub(crate) fn charge(&mut self, slot: Slot, run: Run) {
        self.book(slot, &run.template, run.grant.as_deref(), 1);
        self.hosts[slot].runs.push(run);
    }

    pub(crate) fn release(&mut self, node: NodeId, id: AllocId) -> bool {
        let Some((slot, position)) = self.find(node, id) else {
            return false;
        };
        self.set_lifted(slot, position, true);
        self.hosts[slot].runs.swap_remove(position);
        true
    }

    pub(crate) fn set_stopping(&mut self, slot: Slot, position: usize, stopping: bool) {
        self.hosts[slot].runs[position].stopping = stopping;
    }

    pub(crate) fn set_lifted(&mut self, slot: Slot, position: usize, lifted: bool) {
        let run = &mut self.hosts[slot].runs[position];
        if std::mem::replace(&mut run.lifted, lifted) != lifted {
            let (template, grant) = (run.template.clone(), run.grant.clone());
            self.book(
                slot,
                &template,
                grant.as_deref(),
                if lifted { -1 } else { 1 },
            );
        }
    }

    /// Adds a run's holdings to what is taken, `times` being 1 or -1.
    fn book(&mut self, slot: Slot, template: &Template, grant: Option<&Grant>, times: i8) {
        for (resource, amount) in template.demand.iter() {
            let dimension = self.dimension(resource);
            self.stocks[dimension].free[slot] -= i64::from(times) * amount;
        }
        if let Some(grant) = grant {
            self.stocks[CPU].free[slot] -= i64::from(times) * grant.core_mhz();
            let held = &mut self.hosts[slot].ports_held;
            *held = if times > 0 {
                *held + grant.ports.len()
            } else {
                *held - grant.ports.len()
            };
        }
    }
}

fn run_of(allocation: &Allocation) -> Run {
    let run = Run::new(
        allocation.id(),
        allocation.template.clone(),
        allocation.placement.grant.clone(),
    );
    Run {
        stopping: !allocation.is_wanted(),
        ..run
    }
}

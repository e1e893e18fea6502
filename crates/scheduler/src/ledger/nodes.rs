//! Nodes entering, changing and leaving the ledger.

use std::sync::Arc;

use muster_model::id::NodeId;
use muster_model::node::Node;
use muster_state::State;

use super::host::Host;
use super::{Ledger, SLACK};
use crate::fleet::Slot;
use crate::guests::is_nowhere;
use crate::queues::{Amounts, Queues};

impl Ledger {
    /// What a node adds to its partition: nothing unless it takes work, and not what foreign runs have.
    pub(crate) fn capacity(&self, slot: Slot, queues: &Queues) -> Amounts {
        let (node, slack) = (self.fleet.node(slot), self.stocks[SLACK].usable[slot]);
        match &node.fingerprint.traits {
            None if node.takes_work() => {
                Amounts::of_node(&node.fingerprint, slack, queues.settings().mhz_per_core)
            }
            Some(traits) if !traits.cordoned && !is_nowhere(node) => {
                let foreign = self.runs(slot).iter().filter(|it| it.account.is_foreign());
                let left = foreign.fold(
                    Amounts::of_guest(&node.fingerprint.total, &queues.names),
                    |left, run| left - Amounts::of_guest(&run.template.demand, &queues.names),
                );
                Amounts::from_fn(|measure| left[measure].max(0))
            }
            _ => Amounts::default(),
        }
    }

    pub(super) fn count_capacity(&mut self, slot: Slot, sign: i128) {
        let amounts = self.capacity(slot, &self.queues) * sign;
        (self.queues).add_capacity(&self.fleet.node(slot).fingerprint.pool, amounts);
        self.fleet_revision += 1;
        self.outlook_revision += 1;
    }

    /// A node that is new to the ledger is charged with what the state has on it.
    pub(crate) fn put_node(&mut self, node: &Arc<Node>, state: &State) -> Slot {
        let node = &node.as_scheduled();
        let known = self.fleet.slot(node.id());
        known.inspect(|slot| self.count_capacity(*slot, -1));
        let slot = self.fleet.put(node.clone());
        self.hosts.resize_with(self.fleet.width(), Host::default);
        self.hosts[slot].describe(&node.fingerprint);
        self.census.put_node(slot, &node.fingerprint);
        for (dimension, stock) in self.stocks.iter_mut().enumerate() {
            stock.usable.resize(self.hosts.len(), 0);
            stock.free.resize(self.hosts.len(), 0);
            let usable = match dimension {
                SLACK => state.slack(node.id()),
                _ => node.fingerprint.usable(&stock.resource),
            };
            stock.set_usable(slot, usable);
        }
        self.count_capacity(slot, 1);
        if known.is_none() {
            let allocations = state.allocations().on_node(node.id());
            for allocation in allocations.filter(|it| it.is_charged()) {
                self.charge_committed(slot, allocation);
                self.learn(slot, &allocation.template);
            }
        }
        slot
    }

    pub(crate) fn set_slack(&mut self, slot: Slot, mhz: i64) {
        self.count_capacity(slot, -1);
        self.stocks[SLACK].set_usable(slot, mhz);
        self.shelf.note_change(slot, self.hosts.len());
        self.count_capacity(slot, 1);
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        if let Some(slot) = self.fleet.slot(id) {
            while let Some(last) = self.runs(slot).len().checked_sub(1) {
                self.remove(slot, last);
            }
            self.count_capacity(slot, -1);
            (self.stocks.iter_mut()).for_each(|stock| stock.set_usable(slot, 0));
            self.hosts[slot] = Host::default();
            self.census.remove_node(slot);
            self.fleet.remove(id);
        }
    }
}

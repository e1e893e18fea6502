//! Entering another system's nodes in the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::guest::{self, TaskId};
use muster_model::id::NodeId;
use muster_model::node::{DEFAULT_DYNAMIC_PORTS, Fingerprint, Node, NodeStatus, SecretHash};
use muster_model::resources::Resources;
use muster_model::time::Timestamp;

use super::Desk;
use super::kind::on_node;

/// The pool of [`Pool::nowhere`](super::Pool::nowhere), which no real pool can be called.
pub(super) fn nowhere_of(pool: &str) -> String {
    format!("{pool}/")
}

pub(crate) fn is_nowhere(node: &Node) -> bool {
    node.fingerprint.traits.is_some() && node.fingerprint.pool.ends_with('/')
}

fn describe(id: NodeId, pool: String, node: &guest::Node) -> Arc<Node> {
    let fingerprint = Fingerprint {
        id,
        name: node.name.to_string(),
        datacenter: String::new(),
        class: String::new(),
        pool,
        http_address: String::new(),
        attributes: Default::default(),
        meta: Default::default(),
        drivers: Default::default(),
        total: on_node(&node.allocatable),
        reserved: Resources::default(),
        total_cores: 0,
        reservable_cores: Vec::new(),
        addresses: Vec::new(),
        dynamic_ports: DEFAULT_DYNAMIC_PORTS,
        reserved_ports: Vec::new(),
        devices: Vec::new(),
        host_volumes: BTreeMap::new(),
        traits: Some(node.traits.clone()),
        partition: None,
    };
    Arc::new(Node {
        fingerprint: Arc::new(fingerprint),
        secret_hash: SecretHash::default(),
        status: NodeStatus::Ready,
        status_time: Timestamp::default(),
        eligible: true,
        drain: None,
        last_drain: None,
        events: Vec::new(),
        disabled_devices: Default::default(),
        awaited: false,
        create_index: 0,
        modify_index: 0,
    })
}

impl Desk<'_> {
    pub(super) fn open(&mut self) {
        let pool = nowhere_of(&self.pool.name);
        let node = describe(self.pool.nowhere, pool, &guest::Node::default());
        self.ledger.put_node(&node, self.state);
        self.charge_checkpoint();
    }

    pub(super) fn put_stand_in(&mut self, allocatable: Resources) {
        let node = guest::Node {
            allocatable,
            ..guest::Node::default()
        };
        let node = describe(self.pool.stand_in, self.pool.name.clone(), &node);
        self.ledger.put_node(&node, self.state);
    }

    pub(super) fn put_node(&mut self, told: &guest::Node) {
        let known = self.pool.nodes.get(&told.name).copied();
        let id = known.unwrap_or_else(|| NodeId::from_bits(self.dice.id()));
        let (node, fleet) = (
            describe(id, self.pool.name.clone(), told),
            &self.ledger.fleet,
        );
        if fleet.slot(id).is_some_and(|it| *fleet.node(it) == node) {
            return;
        }
        // What was promised there may no longer suit it.
        self.withdraw_promises_on(id);
        self.pool.nodes.insert(told.name.clone(), id);
        self.ledger.put_node(&node, self.state);
        self.room_freed(id);
        if known.is_none() {
            for task in self.tasks_on(self.pool.nowhere) {
                let charge = self.pool.tasks[&task].charge.as_ref();
                if charge.is_some_and(|it| it.home.as_ref() == Some(&told.name)) {
                    self.charge_again(task);
                }
            }
        }
    }

    pub(super) fn remove_node(&mut self, name: &str) {
        let Some(id) = self.pool.nodes.remove(name) else {
            return;
        };
        self.withdraw_promises_on(id);
        (self.tasks_on(id).into_iter()).for_each(|task| self.charge_again(task));
        self.drop_node(id);
    }

    pub(super) fn drop_node(&mut self, id: NodeId) {
        if let Some(slot) = self.ledger.fleet.slot(id) {
            self.reservations.release_slot(slot);
            self.room_freed(id);
            self.ledger.remove_node(id);
        }
    }

    fn withdraw_promises_on(&mut self, node: NodeId) {
        for task in self.tasks_on(node) {
            self.withdraw_promise_to(task);
        }
    }

    fn tasks_on(&self, node: NodeId) -> Vec<TaskId> {
        let slot = self.ledger.fleet.slot(node);
        let runs = slot.into_iter().flat_map(|slot| self.ledger.runs(slot));
        (runs.filter_map(|run| self.pool.runs.get(&run.id).copied())).collect()
    }

    pub(super) fn room_freed(&mut self, node: NodeId) {
        let slot = self.ledger.fleet.slot(node);
        self.order.widen(|offer| offer.slots.extend(slot));
        self.chores.room_freed();
        self.pool.is_stirred = true;
    }
}

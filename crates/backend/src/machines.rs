//! A batch system's machines, in the shape of nodes. They are only shown: the scheduler never sees them.

use std::sync::Arc;

use muster_model::id::NodeId;
use muster_model::inventory::{Inventory, Machine, Size, SlotKind};
use muster_model::node::{DeviceGroup, DeviceInstance, Fingerprint, Node, NodeStatus};
use muster_model::resources::{DeviceModel, GPU_KIND, Resource, Resources};
use muster_state::State;

use crate::dispatcher::Dispatcher;
use crate::nodes::{bare_node, node_id};

/// A machine that claims more has them counted, but not listed.
const MAX_LISTED_GPUS: u64 = 256;

/// One batch system, as last sampled.
pub struct Sample<'a> {
    pub name: &'a str,
    pub system: &'a dyn Dispatcher,
    pub inventory: Arc<Inventory>,
}

impl Sample<'_> {
    pub fn id_of(&self, machine: &Machine) -> NodeId {
        node_id(self.name, "machine", &machine.name)
    }

    pub fn machine(&self, id: NodeId) -> Option<&Machine> {
        (self.inventory.machines.iter()).find(|machine| self.id_of(machine) == id)
    }

    /// The partitions' own come first.
    pub fn pools_of(&self, machine: &Machine) -> Vec<&str> {
        let pools = self.inventory.pools.iter();
        let mut pools: Vec<_> =
            (pools.filter(|pool| machine.partitions.contains(&pool.partition))).collect();
        pools.sort_by_key(|pool| pool.is_virtual);
        pools.into_iter().map(|pool| pool.name.as_str()).collect()
    }

    pub fn is_excluded(&self, machine: &Machine, state: &State) -> bool {
        let system = state.dispatches().system(self.name);
        system.is_some_and(|system| system.excluded.contains(&machine.name))
    }

    /// As a member of `pool`, or else of its first.
    pub fn node(&self, machine: &Machine, pool: Option<&str>, state: &State) -> Node {
        let pools = self.pools_of(machine);
        let pool = pool.or(pools.first().copied()).unwrap_or_default();
        let attributes = [
            ("system", self.name.to_owned()),
            ("pools", pools.join(",")),
            ("state", machine.state.clone()),
            ("reason", machine.reason.clone()),
        ];
        let attributes = attributes
            .into_iter()
            .filter(|(_, value)| !value.is_empty());
        let slot_kind = self.inventory.pool(pool).map(|pool| pool.slot_kind);
        let fingerprint = Fingerprint {
            class: self.system.kind().to_lowercase(),
            attributes: (attributes.map(|(key, value)| (format!("hpc.{key}"), value))).collect(),
            total: resources(&machine.total, state),
            total_cores: machine.total.cpus.try_into().unwrap_or(u16::MAX),
            devices: gpus(machine, slot_kind).into_iter().collect(),
            ..bare_node(self.id_of(machine), &machine.name, self.name, pool)
        };
        Node {
            fingerprint: Arc::new(fingerprint),
            secret_hash: Default::default(),
            status: match machine.in_service {
                true => NodeStatus::Ready,
                false => NodeStatus::Down,
            },
            status_time: self.inventory.sampled,
            eligible: !self.is_excluded(machine, state),
            drain: None,
            last_drain: None,
            disabled_devices: Default::default(),
            awaited: false,
            events: Vec::new(),
            create_index: 1,
            modify_index: state.indexes().nodes,
        }
    }
}

/// A node of the state as users are to see it: a partition has its real size, and a disabled
/// device is not healthy.
pub fn as_shown(node: &Arc<Node>, state: &State) -> Arc<Node> {
    let mut node = node.as_scheduled();
    if let Some(size) = node
        .fingerprint
        .partition
        .as_ref()
        .map(|partition| partition.capacity)
    {
        Arc::make_mut(&mut Arc::make_mut(&mut node).fingerprint).total = resources(&size, state);
    }
    node
}

fn resources(size: &Size, state: &State) -> Resources {
    let signed = |amount: u64| amount.try_into().unwrap_or(i64::MAX);
    let mhz = signed(size.cpus).saturating_mul(state.queues().settings.mhz_per_core);
    let amounts = [
        (Resource::CPU, mhz),
        (Resource::MEMORY, signed(size.memory_mb)),
    ];
    amounts.into_iter().collect()
}

fn gpus(machine: &Machine, slot_kind: Option<SlotKind>) -> Option<DeviceGroup> {
    let vendor = match slot_kind {
        Some(SlotKind::Rocm) => "amd",
        _ => "nvidia",
    };
    let instances = (0..machine.total.gpus.min(MAX_LISTED_GPUS)).map(|index| DeviceInstance {
        id: index.to_string(),
        healthy: machine.in_service,
    });
    (machine.total.gpus > 0).then(|| DeviceGroup {
        model: DeviceModel {
            vendor: vendor.to_owned(),
            kind: GPU_KIND.to_owned(),
            name: machine.gpu_type.clone(),
        },
        attributes: Default::default(),
        instances: instances.collect(),
    })
}

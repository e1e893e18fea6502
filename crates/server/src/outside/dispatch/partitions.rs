//! From a sample of a batch system to the nodes that represent its partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use muster_model::dispatch::{BatchPartition, BatchSystem};
use muster_model::id::NodeId;
use muster_model::inventory::{BatchPool, Inventory, Size};
use muster_model::node::{DEFAULT_DYNAMIC_PORTS, DEFAULT_HOST_NETWORK, Fingerprint, HostAddress};
use muster_model::resources::Resource;
use muster_state::{DispatchCommand, State};
use sha2::{Digest, Sha256};

/// More than all jobs can ask for, and far from overflowing.
const UNLIMITED: i64 = 1 << 56;

/// The same on every server and after every restart.
pub(super) fn node_id(system: &str, kind: &str, name: &str) -> NodeId {
    let digest = Sha256::digest([system, kind, name].join("\0"));
    let bits = (digest.iter().take(16)).fold(0, |bits, byte| (bits << 8) | u128::from(*byte));
    NodeId::from_bits(bits)
}

/// A node that says nothing about itself yet.
pub(super) fn bare_node(id: NodeId, name: &str, system: &str, pool: &str) -> Fingerprint {
    Fingerprint {
        id,
        name: name.to_owned(),
        datacenter: system.to_owned(),
        class: String::new(),
        pool: pool.to_owned(),
        http_address: String::new(),
        attributes: Default::default(),
        meta: Default::default(),
        drivers: Default::default(),
        total: Default::default(),
        reserved: Default::default(),
        total_cores: 0,
        reservable_cores: Vec::new(),
        addresses: Vec::new(),
        dynamic_ports: DEFAULT_DYNAMIC_PORTS,
        reserved_ports: Vec::new(),
        devices: Vec::new(),
        host_volumes: BTreeMap::new(),
        traits: None,
        partition: None,
    }
}

/// `None` if the state already says the same.
pub(super) fn announcement(
    state: &State,
    known: &BatchSystem,
    inventory: &Inventory,
) -> Option<DispatchCommand> {
    let mut counted: BTreeSet<_> = known.excluded.iter().map(String::as_str).collect();
    let partitions = inventory.pools.iter().filter(|pool| !pool.is_virtual);
    let partitions = partitions.map(|pool| {
        // A machine that partitions share counts for the first of them.
        let machines = inventory.machines_in(&pool.partition);
        let own = machines.filter(|it| it.in_service && counted.insert(&it.name));
        Arc::new(partition(
            &known.name,
            pool,
            own.map(|it| it.total).sum(),
            inventory,
        ))
    });
    let partitions: Vec<_> = partitions.collect();
    let pools = inventory.pools.iter();
    let system = BatchSystem {
        pools: (pools.map(|it| (it.name.clone(), it.description.clone()))).collect(),
        compute_pool: inventory.compute_pool.clone(),
        auxiliary_pool: inventory.auxiliary_pool.clone(),
        // With a lineage, every server is of a release that stores the key.
        receipt_key: (known.receipt_key).or_else(|| state.lineage().map(|_| rand::random())),
        ..known.clone()
    };
    let is_known =
        |it: &Arc<Fingerprint>| state.node(it.id).is_some_and(|old| old.fingerprint == *it);
    let has_leftover = state.partitions().any(|(node, it)| {
        let is_unused = || state.allocations().on_node(node.id()).next().is_none();
        it.system == known.name && it.pools.is_empty() && is_unused()
    });
    (system != *known || has_leftover || !partitions.iter().all(is_known))
        .then_some(DispatchCommand::Announce { system, partitions })
}

fn partition(system: &str, pool: &BatchPool, sampled: Size, inventory: &Inventory) -> Fingerprint {
    let set = pool.capacity;
    let limits = [
        (Resource::VCORE, set.cpus.map(|it| i64::from(it) * 1000)),
        (Resource::GPU, set.gpus.map(|it| i64::from(it) * 1000)),
        (Resource::MEMORY, set.memory_mb.map(i64::from)),
        (Resource::CPU, None),
    ];
    let names = inventory
        .pools
        .iter()
        .filter(|it| it.partition == pool.partition);
    let partition = BatchPartition {
        system: system.to_owned(),
        pools: names.map(|it| it.name.clone()).collect(),
        capacity: Size {
            cpus: set.cpus.map_or(sampled.cpus, u64::from),
            memory_mb: set.memory_mb.map_or(sampled.memory_mb, u64::from),
            gpus: set.gpus.map_or(sampled.gpus, u64::from),
        },
    };
    let id = node_id(system, "partition", &pool.partition);
    Fingerprint {
        attributes: [("kernel.name".to_owned(), "linux".to_owned())].into(),
        total: (limits.into_iter())
            .map(|(resource, limit)| (resource, limit.unwrap_or(UNLIMITED)))
            .collect(),
        // Dynamic ports are given out across the whole partition, as any machine may get any job.
        addresses: vec![HostAddress {
            host_network: DEFAULT_HOST_NETWORK.to_owned(),
            device: String::new(),
            address: Ipv4Addr::UNSPECIFIED.into(),
            reserved_ports: Vec::new(),
        }],
        partition: Some(Box::new(partition)),
        ..bare_node(id, &pool.name, system, &pool.name)
    }
}

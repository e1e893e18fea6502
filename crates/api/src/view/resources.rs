//! What an allocation was given.

use std::collections::BTreeMap;

use muster_model::allocation::Allocation;
use muster_model::is_default;
use muster_model::job::{self, Task};
use muster_model::resources::{Grant, PortGrant, Resource};

use super::shape::{or_null, shapes};

shapes! {
    pub struct AllocatedResources {
        tasks: BTreeMap<String, TaskResources>,
        task_lifecycles: BTreeMap<String, Option<Lifecycle>>,
        shared: SharedResources,
    }

    pub struct Lifecycle {
        hook: String,
        sidecar: bool,
    }

    pub struct TaskResources {
        cpu: TaskCpu,
        memory: TaskMemory,
        #[serde(serialize_with = "or_null")]
        networks: Vec<Network>,
        #[serde(serialize_with = "or_null")]
        devices: Vec<GrantedDevices>,
    }

    pub struct TaskCpu {
        cpu_shares: i64,
        #[serde(serialize_with = "or_null")]
        reserved_cores: Vec<u16>,
    }

    pub struct TaskMemory {
        mb as "MemoryMB": i64,
        max_mb as "MemoryMaxMB": i64,
    }

    pub struct GrantedDevices {
        vendor: String,
        kind as "Type": String,
        name: String,
        device_ids as "DeviceIDs": Vec<String>,
    }

    pub struct SharedResources {
        disk_mb as "DiskMB": i64,
        #[serde(serialize_with = "or_null")]
        networks: Vec<Network>,
        #[serde(serialize_with = "or_null")]
        ports: Vec<Port>,
    }

    pub struct Network {
        #[serde(skip_serializing_if = "is_default")]
        mode: String,
        #[serde(skip_serializing_if = "is_default")]
        device: String,
        #[serde(skip_serializing_if = "is_default")]
        cidr as "CIDR": String,
        ip as "IP": String,
        #[serde(skip_serializing_if = "is_default")]
        mbits as "MBits": i64,
        #[serde(skip_serializing_if = "is_default")]
        reserved_ports: Vec<Port>,
        #[serde(skip_serializing_if = "is_default")]
        dynamic_ports: Vec<Port>,
    }

    pub struct Port {
        label: String,
        value: u16,
        #[serde(skip_serializing_if = "is_default")]
        to: i32,
        /// Within a [`Network`].
        #[serde(skip_serializing_if = "is_default")]
        host_network: String,
        /// Within [`SharedResources`].
        #[serde(skip_serializing_if = "is_default")]
        host_ip as "HostIP": String,
        #[serde(skip_serializing_if = "is_default")]
        ignore_collision: bool,
    }

    /// The older shape, which Nomad's command line still reads.
    pub struct FlatResources {
        cpu as "CPU": i64,
        cores: usize,
        memory_mb as "MemoryMB": i64,
        memory_max_mb as "MemoryMaxMB": i64,
        disk_mb as "DiskMB": i64,
        iops as "IOPS": i64,
        secrets_mb as "SecretsMB": i64,
        #[serde(serialize_with = "or_null")]
        networks: Vec<Network>,
    }
}

impl From<&Allocation> for AllocatedResources {
    fn from(allocation: &Allocation) -> Self {
        let (group, grant) = (allocation.group(), allocation.grant());
        let lifecycle = |task: &Task| {
            let lifecycle = task.lifecycle.as_ref().map(|lifecycle| Lifecycle {
                hook: lifecycle.hook.clone(),
                sidecar: lifecycle.sidecar,
            });
            (task.name.clone(), lifecycle)
        };
        let resources = |task: &Task| (task.name.clone(), TaskResources::new(task, allocation));
        let port = |port: &PortGrant| Port {
            host_ip: port.address.to_string(),
            ..port.into()
        };
        let group_ports = grant.ports.iter().filter(|port| port.task.is_none());
        Self {
            tasks: group.tasks.iter().map(resources).collect(),
            task_lifecycles: group.tasks.iter().map(lifecycle).collect(),
            shared: SharedResources {
                disk_mb: group.ephemeral_disk().size_mb(),
                networks: networks(&group.networks, grant, None),
                ports: group_ports.map(port).collect(),
            },
        }
    }
}

impl TaskResources {
    fn new(task: &Task, allocation: &Allocation) -> Self {
        let (asked, grant) = (task.resources(), allocation.grant());
        let cores = grant.cores.iter().find(|cores| cores.task == task.name);
        let devices = grant.devices.iter().filter(|given| given.task == task.name);
        let oversubscribed = allocation.template.oversubscribed;
        Self {
            cpu: TaskCpu {
                cpu_shares: cores.map_or(asked.cpu(), |cores| cores.mhz),
                reserved_cores: cores.map(|cores| cores.cores.clone()).unwrap_or_default(),
            },
            memory: TaskMemory {
                mb: asked.memory_mb(),
                max_mb: if oversubscribed {
                    asked.memory_max_mb()
                } else {
                    0
                },
            },
            networks: networks(&asked.networks, grant, Some(&task.name)),
            devices: devices
                .map(|given| GrantedDevices {
                    vendor: given.model.vendor.clone(),
                    kind: given.model.kind.clone(),
                    name: given.model.name.clone(),
                    device_ids: given.instances.clone(),
                })
                .collect(),
        }
    }
}

/// The `network` blocks of a task or (for `None`) of the group, with the numbers that they were given.
fn networks(asked: &[job::Network], grant: &Grant, task: Option<&str>) -> Vec<Network> {
    let granted = |asked: &job::Port| {
        let mut ports = grant.ports.iter();
        ports.find(|port| port.label == asked.label && port.task.as_deref() == task)
    };
    let port = |asked: &job::Port| {
        Some(Port {
            host_network: asked.host_network.clone(),
            ..granted(asked)?.into()
        })
    };
    let network = |asked: &job::Network| Network {
        mode: asked.mode.clone(),
        ip: super::shape::text_of(asked.ports().find_map(granted).map(|port| port.address)),
        mbits: asked.mbits(),
        reserved_ports: asked.static_ports.iter().filter_map(port).collect(),
        dynamic_ports: asked.dynamic_ports.iter().filter_map(port).collect(),
        ..Network::default()
    };
    asked.iter().map(network).collect()
}

impl From<&PortGrant> for Port {
    fn from(port: &PortGrant) -> Self {
        Self {
            label: port.label.clone(),
            value: port.port,
            to: port.to,
            ignore_collision: port.shared,
            ..Self::default()
        }
    }
}

impl AllocatedResources {
    pub(super) fn flat_shared(&self) -> FlatResources {
        FlatResources {
            disk_mb: self.shared.disk_mb,
            networks: self.shared.networks.clone(),
            ..FlatResources::default()
        }
    }

    pub(super) fn flat_tasks(&self) -> BTreeMap<String, FlatResources> {
        let flat = |task: &TaskResources| FlatResources {
            cpu: task.cpu.cpu_shares,
            cores: task.cpu.reserved_cores.len(),
            memory_mb: task.memory.mb,
            memory_max_mb: task.memory.max_mb,
            networks: task.networks.clone(),
            ..FlatResources::default()
        };
        let tasks = self.tasks.iter();
        tasks
            .map(|(name, task)| (name.clone(), flat(task)))
            .collect()
    }

    /// What the node is charged, which is less than the tasks' sum if some never run together.
    pub(super) fn flat_total(&self, allocation: &Allocation) -> FlatResources {
        let demand = &allocation.template.demand;
        let mut total = self.flat_shared();
        total.cpu = demand.get(&Resource::CPU) + allocation.grant().core_mhz();
        total.memory_mb = demand.get(&Resource::MEMORY);
        for task in self.tasks.values() {
            total.cores += task.cpu.reserved_cores.len();
            total.memory_max_mb += task.memory.mb.max(task.memory.max_mb);
            total.networks.extend_from_slice(&task.networks);
        }
        total
    }
}

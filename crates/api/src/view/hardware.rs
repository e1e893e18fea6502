//! What a node has to give: processors, memory, disk, networks and devices.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use muster_model::node::{self as model, Fingerprint};
use muster_model::resources::Resource;

use super::resources::Network;
use super::shape::{or_null, shapes};

shapes! {
    pub struct NodeResources {
        cpu: NodeCpu,
        memory: Memory,
        disk: Disk,
        networks: Vec<Network>,
        node_networks: Vec<Interface>,
        #[serde(serialize_with = "or_null")]
        devices: Vec<DeviceGroup>,
        min_dynamic_port: u16,
        max_dynamic_port: u16,
    }

    pub struct ReservedResources {
        cpu: ReservedCpu,
        memory: Memory,
        disk: Disk,
        networks: ReservedPorts,
    }

    pub struct NodeCpu {
        cpu_shares: i64,
        total_cpu_cores: u16,
        reservable_cpu_cores: Vec<u16>,
    }

    pub struct ReservedCpu {
        cpu_shares: i64,
    }

    pub struct Memory {
        mb as "MemoryMB": i64,
    }

    pub struct Disk {
        mb as "DiskMB": i64,
    }

    pub struct ReservedPorts {
        /// As in `22,8000-8100`.
        reserved_host_ports: String,
    }

    pub struct Interface {
        mode: String,
        device: String,
        speed: i64,
        addresses: Vec<InterfaceAddress>,
    }

    pub struct InterfaceAddress {
        family: String,
        /// The host network.
        alias: String,
        address: String,
        reserved_ports: String,
    }

    pub struct DeviceGroup {
        vendor: String,
        kind as "Type": String,
        name: String,
        instances: Vec<DeviceInstance>,
        attributes: BTreeMap<String, DeviceAttribute>,
    }

    pub struct DeviceInstance {
        id as "ID": String,
        healthy: bool,
        health_description: String,
    }

    /// One of the four values is set.
    pub struct DeviceAttribute {
        float: Option<f64>,
        int: Option<i64>,
        string: Option<String>,
        bool: Option<bool>,
        unit: String,
    }
}

impl From<&Fingerprint> for NodeResources {
    fn from(print: &Fingerprint) -> Self {
        let mbits = print.total.get(&Resource::BANDWIDTH);
        let network = |address: &model::HostAddress| Network {
            mode: "host".into(),
            device: address.device.clone(),
            cidr: cidr(address.address),
            ip: address.address.to_string(),
            mbits,
            ..Network::default()
        };
        let interface = |addresses: &[model::HostAddress]| Interface {
            mode: "host".into(),
            device: addresses[0].device.clone(),
            speed: mbits,
            addresses: addresses.iter().map(InterfaceAddress::from).collect(),
        };
        let by_device = print.addresses.chunk_by(|a, b| a.device == b.device);
        Self {
            cpu: NodeCpu {
                cpu_shares: print.total.get(&Resource::CPU),
                total_cpu_cores: print.total_cores,
                reservable_cpu_cores: print.reservable_cores.clone(),
            },
            memory: Memory {
                mb: print.total.get(&Resource::MEMORY),
            },
            disk: Disk {
                mb: print.total.get(&Resource::DISK),
            },
            networks: print.addresses.iter().map(network).collect(),
            node_networks: by_device.map(interface).collect(),
            devices: print.devices.iter().map(DeviceGroup::from).collect(),
            min_dynamic_port: *print.dynamic_ports.start(),
            max_dynamic_port: *print.dynamic_ports.end(),
        }
    }
}

impl From<&Fingerprint> for ReservedResources {
    fn from(print: &Fingerprint) -> Self {
        Self {
            cpu: ReservedCpu {
                cpu_shares: print.reserved.get(&Resource::CPU),
            },
            memory: Memory {
                mb: print.reserved.get(&Resource::MEMORY),
            },
            disk: Disk {
                mb: print.reserved.get(&Resource::DISK),
            },
            networks: ReservedPorts {
                reserved_host_ports: port_ranges_text(&print.reserved_ports),
            },
        }
    }
}

impl From<&model::HostAddress> for InterfaceAddress {
    fn from(address: &model::HostAddress) -> Self {
        let is_v4 = address.address.is_ipv4();
        Self {
            family: if is_v4 { "ipv4" } else { "ipv6" }.into(),
            alias: address.host_network.clone(),
            address: address.address.to_string(),
            reserved_ports: port_ranges_text(&address.reserved_ports),
        }
    }
}

impl From<&model::DeviceGroup> for DeviceGroup {
    fn from(group: &model::DeviceGroup) -> Self {
        let instance = |instance: &model::DeviceInstance| DeviceInstance {
            id: instance.id.clone(),
            healthy: instance.healthy,
            health_description: String::new(),
        };
        let attributes = group.attributes.iter();
        Self {
            vendor: group.model.vendor.clone(),
            kind: group.model.kind.clone(),
            name: group.model.name.clone(),
            instances: group.instances.iter().map(instance).collect(),
            attributes: attributes
                .map(|(name, value)| (name.clone(), value.as_str().into()))
                .collect(),
        }
    }
}

impl From<&str> for DeviceAttribute {
    fn from(text: &str) -> Self {
        let (number, unit) = text.split_once(' ').unwrap_or((text, ""));
        let mut attribute = Self::default();
        if let Ok(flag) = text.parse() {
            attribute.bool = Some(flag);
        } else if let Ok(int) = number.parse() {
            (attribute.int, attribute.unit) = (Some(int), unit.into());
        } else if let Some(float) = number.parse().ok().filter(|f: &f64| f.is_finite()) {
            (attribute.float, attribute.unit) = (Some(float), unit.into());
        } else {
            attribute.string = Some(text.into());
        }
        attribute
    }
}

impl fmt::Display for DeviceAttribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.float, self.int, self.bool) {
            (Some(float), ..) => write!(f, "{float}")?,
            (_, Some(int), _) => write!(f, "{int}")?,
            (.., Some(flag)) => write!(f, "{flag}")?,
            _ => f.write_str(self.string.as_deref().unwrap_or_default())?,
        }
        if self.unit.is_empty() {
            return Ok(());
        }
        write!(f, " {}", self.unit)
    }
}

/// The network that holds just this address.
pub(super) fn cidr(address: IpAddr) -> String {
    ipnet::IpNet::from(address).to_string()
}

pub(super) fn port_ranges_text(ranges: &[RangeInclusive<u16>]) -> String {
    let text = |range: &RangeInclusive<u16>| match (range.start(), range.end()) {
        (low, high) if low == high => low.to_string(),
        (low, high) => format!("{low}-{high}"),
    };
    ranges.iter().map(text).collect::<Vec<_>>().join(",")
}

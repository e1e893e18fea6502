//! The `network` block.

use super::TextMap;
use super::schema::blocks;

blocks! {
    pub struct Network {
        /// Empty means `host`.
        mode: String = "Mode",
        device: String = "Device",
        cidr: String = "CIDR",
        ip: String = "IP",
        dns: Option<Box<Dns>> = "DNS",
        static_ports: Vec<Port> = "ReservedPorts" as "reserved_ports",
        /// Every `port` block is read into here; those with a number then move to `static_ports`.
        dynamic_ports: Vec<Port> = "DynamicPorts" as "port",
        hostname: String = "Hostname",
        mbits: Option<i64> = "MBits" -> i64 = 0,
        cni: Option<Box<Cni>> = "CNI",
    }

    pub struct Port {
        label: String = "Label" [Label],
        value: i32 = "Value" as "static",
        /// The port inside the task's network: 0 for none, -1 for the same.
        to: i32 = "To",
        /// `default` in a canonical job, unless it names another.
        host_network: String = "HostNetwork",
        ignore_collision: bool = "IgnoreCollision",
    }

    pub struct Dns {
        servers: Vec<String> = "Servers",
        searches: Vec<String> = "Searches",
        options: Vec<String> = "Options",
    }

    pub struct Cni {
        args: TextMap = "Args",
    }
}

impl Network {
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.static_ports.iter().chain(&self.dynamic_ports)
    }

    pub fn is_host(&self) -> bool {
        matches!(self.mode.as_str(), "" | "host")
    }
}

impl Port {
    /// The number of a static port.
    pub fn number(&self) -> u16 {
        self.value.try_into().unwrap_or(0)
    }
}

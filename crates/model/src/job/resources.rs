//! A task's `resources` block.

use super::schema::blocks;
use super::{Affinity, Constraint, Network};

blocks! {
    pub struct TaskResources {
        /// In MHz. Zero in a canonical job that asks for cores.
        cpu: Option<i64> = "CPU" -> i64 = 100,
        cores: Option<i64> = "Cores" -> u32 = 0,
        memory_mb: Option<i64> = "MemoryMB" as "memory" -> i64 = 300,
        /// Zero for none beyond `memory_mb`; -1 for no limit.
        memory_max_mb: Option<i64> = "MemoryMaxMB" as "memory_max" -> i64 = 0,
        disk_mb: Option<i64> = "DiskMB" as "disk" -> i64 = 0,
        networks: Vec<Network> = "Networks" as "network",
        devices: Vec<DeviceRequest> = "Devices" as "device",
        numa: Option<Box<Numa>> = "NUMA",
        secrets_mb: Option<i64> = "SecretsMB" as "secrets" -> i64 = 0,
        iops: Option<i64> = "IOPS" -> i64 = 0,
    }

    pub struct DeviceRequest {
        /// `type`, `vendor/type` or `vendor/type/model`.
        name: String = "Name" [Label],
        count: Option<i64> = "Count" -> u32 = 1,
        constraints: Vec<Constraint> = "Constraints" as "constraint",
        affinities: Vec<Affinity> = "Affinities" as "affinity",
        fraction: Option<f64> = "Fraction" [Extension],
    }

    pub struct Numa {
        affinity: String = "Affinity",
        devices: Vec<String> = "Devices",
    }
}

impl DeviceRequest {}

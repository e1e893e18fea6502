//! What a batch system has, as last sampled. It lives in the leader's memory, not in the log.

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;
use crate::word::words;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    pub sampled: Timestamp,
    pub pools: Vec<BatchPool>,
    /// Each once, however many partitions it is in.
    pub machines: Vec<Machine>,
    /// Those that muster did not submit.
    pub other_jobs: Vec<OtherJob>,
    /// What `node_pool = "NAME"` means for a job with GPUs, and for one without.
    pub compute_pool: String,
    pub auxiliary_pool: String,
}

/// A partition, or with `is_virtual` another name for one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchPool {
    pub name: String,
    pub partition: String,
    pub description: String,
    pub is_virtual: bool,
    pub slot_kind: SlotKind,
    /// A virtual pool shares its partition's.
    pub capacity: Capacity,
}

/// The most that muster has in a partition at once, queued or running. What is not set has no limit
/// but those of the queues, and counts towards their capacity as sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub cpus: Option<u32>,
    pub memory_mb: Option<u32>,
    pub gpus: Option<u32>,
}

words! {
    /// What a pool's slots are.
    #[derive(Default)]
    pub enum SlotKind {
        #[default]
        Cpu = "cpu",
        Cuda = "cuda",
        Rocm = "rocm",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    #[serde(rename = "CPUs")]
    pub cpus: u64,
    #[serde(rename = "MemoryMB")]
    pub memory_mb: u64,
    #[serde(rename = "GPUs")]
    pub gpus: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Machine {
    pub name: String,
    pub partitions: Vec<String>,
    /// In the batch system's words, such as `mixed` or `drained`.
    pub state: String,
    pub reason: String,
    pub in_service: bool,
    pub total: Size,
    pub used: Size,
    #[serde(rename = "GPUType")]
    pub gpu_type: String,
    /// Their indexes, where the batch system tells.
    #[serde(rename = "BusyGPUs")]
    pub busy_gpus: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct OtherJob {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub user: String,
    pub pool: String,
    /// In the batch system's words.
    pub state: String,
    /// It has yet to be given machines.
    pub queued: bool,
    pub submit_time: Timestamp,
    pub slots: u64,
}

impl SlotKind {
    pub fn slots_in(self, size: &Size) -> u64 {
        match self {
            Self::Cpu => size.cpus,
            Self::Cuda | Self::Rocm => size.gpus,
        }
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, it| Self {
            cpus: sum.cpus.saturating_add(it.cpus),
            memory_mb: sum.memory_mb.saturating_add(it.memory_mb),
            gpus: sum.gpus.saturating_add(it.gpus),
        })
    }
}

impl Inventory {
    pub fn pool(&self, name: &str) -> Option<&BatchPool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn machines_in<'a>(&'a self, partition: &'a str) -> impl Iterator<Item = &'a Machine> {
        let all = self.machines.iter();
        all.filter(move |machine| machine.partitions.iter().any(|it| it == partition))
    }
}

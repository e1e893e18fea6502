//! Batch systems: their pools and machines, and what they run for muster.

use muster_model::dispatch as model;
use muster_model::id::AllocId;
use muster_model::inventory::Machine;
use muster_model::time::Timestamp;

use super::shape::shapes;

shapes! {
    pub struct BatchSystem {
        name: String,
        /// Such as `Slurm`.
        kind: String,
        /// Empty if it is healthy.
        trouble: String,
        /// `None` until the first sample.
        sample_time: Option<Timestamp>,
        pools: Vec<BatchPool>,
    }

    pub struct BatchPool {
        name: String,
        partition: String,
        description: String,
        is_virtual as "Virtual": bool,
        default_compute: bool,
        default_auxiliary: bool,
        nodes: u64,
        nodes_in_service: u64,
        /// `cpu`, `cuda` or `rocm`.
        slot_kind: String,
        /// Of the nodes in service.
        slots: u64,
        slots_used: u64,
        /// The batch system's jobs that muster submitted to this pool, or is about to.
        queued: u64,
        running: u64,
        /// Other people's jobs in its partition.
        others_queued: u64,
        others_running: u64,
    }

    pub struct BatchNode extends machine: Machine {
        /// As in the list of all nodes.
        id as "ID": String,
        pools: Vec<String>,
        excluded: bool,
    }

    /// The batch system's job that an allocation runs in.
    pub struct BatchJob {
        system: String,
        pool: String,
        /// Empty until it is known.
        id as "ID": String,
        user: String,
        directory: String,
        phase: String,
        status: String,
        nodes: Vec<String>,
        rank: usize,
        ranks: usize,
        ranks_started: usize,
        stderr_tail: String,
    }

    pub struct DeviceSwitch {
        /// The device's id, as the node's resources list it.
        id as "ID": String,
        disabled: bool,
    }
}

impl BatchJob {
    pub fn new(record: &model::Dispatch, allocation: AllocId) -> Self {
        Self {
            system: record.system.clone(),
            pool: record.pool.clone(),
            id: record.job_id.clone().unwrap_or_default(),
            user: record.user.clone(),
            directory: record.directory.clone(),
            phase: record.phase.to_string(),
            status: record.status.clone(),
            nodes: record.machines.clone(),
            rank: record.rank_of(allocation).unwrap_or(0),
            ranks: record.allocations.len(),
            ranks_started: record.started.len(),
            stderr_tail: record.stderr.clone(),
        }
    }
}

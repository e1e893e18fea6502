//! The user's view of one reconcile of one job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Index;
use crate::id::{DeploymentId, EvalId, JobKey, NodeId};
use crate::job::JobType;
use crate::metrics::Metrics;
use crate::time::Timestamp;
use crate::word::words;

words! {
    pub enum EvalStatus {
        /// Not yet run, or waiting for its `wait_until`.
        Pending = "pending",
        /// Stands for work that did not fit, and runs again when room appears.
        Blocked = "blocked",
        Complete = "complete",
        Canceled = "canceled",
    }
}

impl EvalStatus {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Blocked)
    }
}

words! {
    pub enum Trigger {
        JobRegister = "job-register",
        JobDeregister = "job-deregister",
        JobScaling = "job-scaling",
        PeriodicJob = "periodic-job",
        NodeUpdate = "node-update",
        NodeDrain = "node-drain",
        AllocStop = "alloc-stop",
        AllocFailure = "alloc-failure",
        AllocReschedule = "alloc-reschedule",
        DeploymentWatcher = "deployment-watcher",
        QueuedAllocs = "queued-allocs",
        Preemption = "preemption",
        DisconnectTimeout = "max-disconnect-timeout",
        Reconnect = "reconnect",
        Dependency = "dependency",
        Timeout = "timeout",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub id: EvalId,
    pub job: JobKey,
    pub job_type: JobType,
    pub job_modify_index: Index,
    pub priority: i32,
    pub trigger: Trigger,
    pub status: EvalStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_until: Option<Timestamp>,
    /// The evaluation that created this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<EvalId>,
    /// The evaluation that took over what this one could not place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<EvalId>,
    /// By group: why allocations could not be placed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failures: BTreeMap<String, Metrics>,
    /// The state that the scheduler saw.
    pub snapshot_index: Index,
    pub create_index: Index,
    pub modify_index: Index,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

impl Evaluation {
    /// How many allocations of a group were left waiting.
    pub fn queued(&self, group: &str) -> u32 {
        self.failures
            .get(group)
            .map_or(0, |metrics| metrics.queued(self.job_type))
    }

    /// Nomad's `StatusDescription`.
    pub fn description(&self) -> &'static str {
        match (self.status, self.trigger) {
            (EvalStatus::Canceled, _) => "canceled after more recent eval was processed",
            (EvalStatus::Blocked, _) => "created to place remaining allocations",
            (EvalStatus::Pending, Trigger::AllocReschedule) => "created for delayed rescheduling",
            (EvalStatus::Pending, Trigger::DisconnectTimeout) => {
                "created for delayed disconnect timeout"
            }
            _ => "",
        }
    }
}

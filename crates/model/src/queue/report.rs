//! What the scheduler says about queues and waiting work, in the API's JSON shape.

use serde::{Deserialize, Serialize};

use super::{QueuePath, Quota};
use crate::id::{AllocId, NodeId};
use crate::time::Timestamp;
use crate::word::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct QueueReport {
    pub partition: String,
    pub name: QueuePath,
    pub leaf: bool,
    pub draining: bool,
    /// A placement rule made it.
    pub created: bool,
    pub guaranteed: Quota,
    pub max: Quota,
    pub used: Quota,
    pub entitlement: Quota,
    /// What is used, and what waiting gangs ask for.
    pub demand: Quota,
    pub running_jobs: u32,
    pub waiting_jobs: u32,
    /// In seconds of the whole partition, where a half-life is set.
    pub decayed_usage: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct QueueStatus {
    pub queue: QueueReport,
    /// In order within each leaf.
    pub pending: Vec<PendingGang>,
    pub running: Vec<Holding>,
    /// Evicted runs that have yet to end.
    pub victims: Vec<RunReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PendingGang {
    pub namespace: String,
    #[serde(rename = "JobID")]
    pub job: String,
    /// Set if `job` names an application of this pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_pool: Option<String>,
    pub queue: QueuePath,
    pub priority: i32,
    pub copies: u32,
    pub asks: Quota,
    pub since: Timestamp,
    pub reason: String,
    pub reserved: bool,
    pub expected_start: Option<Timestamp>,
}

/// What one job has, of the cluster or of what another job needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Holding {
    pub namespace: String,
    #[serde(rename = "JobID")]
    pub job: String,
    /// Set if `job` names an application of this pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_pool: Option<String>,
    pub queue: QueuePath,
    pub runs: u32,
    pub holds: Quota,
    /// When the last of these runs reaches its time limit, if all have one.
    pub until: Option<Timestamp>,
}

words! {
    pub enum RunState {
        Launching = "launching",
        Running = "running",
        Stopping = "stopping",
        /// Replaced or given up before its end was reported, and still charged.
        Orphaned = "orphaned",
        Succeeded = "succeeded",
        Failed = "failed",
        Killed = "killed",
        Lost = "lost",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunReport {
    #[serde(rename = "ID")]
    pub id: AllocId,
    pub name: String,
    pub namespace: String,
    #[serde(rename = "JobID")]
    pub job: String,
    pub queue: QueuePath,
    #[serde(rename = "NodeID")]
    pub node: NodeId,
    pub state: RunState,
    /// Why it was stopped.
    pub description: String,
    pub create_time: Timestamp,
}

words! {
    /// The one thing that keeps a job waiting.
    pub enum Blocker {
        /// It is not waiting.
        Nothing = "nothing",
        Dependency = "dependency",
        QueueLimit = "queue-limit",
        Line = "line",
        Constraint = "constraint",
        Shortfall = "shortfall",
        /// A delay, a rollout, a paused scheduler, or runs that are placed but not started.
        Delay = "delay",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Why {
    pub queue: QueuePath,
    pub blocker: Blocker,
    pub reason: String,
    /// How many jobs of its leaf wait ahead of it.
    pub ahead: Option<u32>,
    /// Those that hold most of what it needs.
    pub holders: Vec<Holding>,
    /// The smallest change that would let it start.
    pub remedy: String,
    pub expected_start: Option<Timestamp>,
}

/// What it would cost to empty a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct VacancyCost {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: String,
    pub controllers: u32,
    pub runs: u32,
    /// Each run's priority as a fraction of the highest in its queue, summed.
    pub priority: f64,
    pub mean_running_seconds: i64,
}

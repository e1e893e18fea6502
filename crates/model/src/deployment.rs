//! The rollout of one version of a job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Index;
use crate::id::{AllocId, DeploymentId, JobKey};
use crate::time::{Span, Timestamp};
use crate::word::words;

words! {
    pub enum DeploymentStatus {
        Running = "running",
        Paused = "paused",
        Successful = "successful",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl DeploymentStatus {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

/// Why a deployment failed or was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    JobStopped,
    NewerJob,
    UnhealthyAllocations,
    ProgressDeadline,
    Operator,
}

/// What `auto_revert` did about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rollback {
    To(u64),
    /// The stable version is the same as the one that failed.
    SameAs(u64),
    NoStableVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deployment {
    pub id: DeploymentId,
    pub job: JobKey,
    pub job_version: u64,
    pub job_create_index: Index,
    pub job_modify_index: Index,
    pub priority: i32,
    pub status: DeploymentStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollback: Option<Rollback>,
    pub groups: BTreeMap<String, GroupRollout>,
    pub create_index: Index,
    pub modify_index: Index,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupRollout {
    pub auto_revert: bool,
    pub auto_promote: bool,
    pub progress_deadline: Span,
    pub require_progress_by: Option<Timestamp>,
    pub promoted: bool,
    pub placed_canaries: Vec<AllocId>,
    pub desired_canaries: u32,
    pub desired_total: u32,
    pub placed: u32,
    pub healthy: u32,
    pub unhealthy: u32,
}

impl GroupRollout {
    pub fn awaits_promotion(&self) -> bool {
        self.desired_canaries > 0 && !self.promoted
    }

    pub fn is_done(&self) -> bool {
        !self.awaits_promotion() && self.healthy >= self.desired_total
    }

    /// Restarts the progress deadline, if there is one.
    pub fn expect_progress_from(&mut self, time: Timestamp) {
        if self.progress_deadline > Span::ZERO {
            self.require_progress_by = Some(time + self.progress_deadline);
        }
    }
}

impl Deployment {
    pub fn awaits_promotion(&self) -> bool {
        self.groups.values().any(GroupRollout::awaits_promotion)
    }

    /// Whether every group that has canaries promotes them by itself.
    pub fn auto_promotes(&self) -> bool {
        self.groups
            .values()
            .all(|group| group.auto_promote || group.desired_canaries == 0)
    }

    /// Nomad's `StatusDescription`.
    pub fn description(&self) -> String {
        let state = match (self.status, self.cause) {
            (_, Some(Cause::JobStopped)) => "Cancelled because job is stopped",
            (_, Some(Cause::NewerJob)) => "Cancelled due to newer version of job",
            (_, Some(Cause::UnhealthyAllocations)) => "Failed due to unhealthy allocations",
            (_, Some(Cause::ProgressDeadline)) => "Failed due to progress deadline",
            (_, Some(Cause::Operator)) => "Deployment marked as failed",
            (DeploymentStatus::Paused, _) => "Deployment is paused",
            (DeploymentStatus::Successful, _) => "Deployment completed successfully",
            _ if !self.awaits_promotion() => "Deployment is running",
            _ if self.auto_promotes() => "Deployment is running pending automatic promotion",
            _ => "Deployment is running but requires manual promotion",
        };
        match self.rollback {
            None => state.to_owned(),
            Some(Rollback::To(version)) => {
                format!("{state} - rolling back to job version {version}")
            }
            Some(Rollback::SameAs(version)) => format!(
                "{state} - not rolling back to stable job version {version} as current job has same specification"
            ),
            Some(Rollback::NoStableVersion) => {
                format!("{state} - no stable job version to auto revert to")
            }
        }
    }
}

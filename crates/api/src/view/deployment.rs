//! Deployments, and what an operator can do to one.

use std::collections::BTreeMap;

use muster_model::time::{Span, Timestamp};
use muster_model::{Index, deployment as model};

use super::shape::{Date, or_null, shapes};

shapes! {
    pub struct Deployment {
        id as "ID": String,
        namespace: String,
        job_id as "JobID": String,
        job_version: u64,
        job_modify_index: Index,
        job_spec_modify_index: Index,
        job_create_index: Index,
        is_multiregion: bool,
        task_groups: BTreeMap<String, GroupRollout>,
        status: String,
        status_description: String,
        eval_priority: i32,
        create_index: Index,
        modify_index: Index,
        create_time: Timestamp,
        modify_time: Timestamp,
    }

    pub struct GroupRollout {
        auto_revert: bool,
        auto_promote: bool,
        progress_deadline: Span,
        require_progress_by: Date,
        promoted: bool,
        #[serde(serialize_with = "or_null")]
        placed_canaries: Vec<String>,
        desired_canaries: u32,
        desired_total: u32,
        placed_allocs: u32,
        healthy_allocs: u32,
        unhealthy_allocs: u32,
    }

    /// The body of `/v1/deployment/{fail,pause,promote,allocation-health}/:id`; each reads its own fields.
    pub struct DeploymentRequest {
        deployment_id as "DeploymentID": String,
        pause: bool,
        all: bool,
        groups: Vec<String>,
        healthy as "HealthyAllocationIDs": Vec<String>,
        unhealthy as "UnhealthyAllocationIDs": Vec<String>,
    }

    pub struct DeploymentResponse {
        eval_id as "EvalID": String,
        eval_create_index: Index,
        deployment_modify_index: Index,
        reverted_job_version: Option<u64>,
        index: Index,
    }
}

impl From<&model::Deployment> for Deployment {
    fn from(deployment: &model::Deployment) -> Self {
        let groups = deployment.groups.iter();
        Self {
            id: deployment.id.to_string(),
            namespace: deployment.job.namespace().into(),
            job_id: deployment.job.id().into(),
            job_version: deployment.job_version,
            job_modify_index: deployment.job_modify_index,
            job_spec_modify_index: deployment.job_modify_index,
            job_create_index: deployment.job_create_index,
            is_multiregion: false,
            task_groups: groups
                .map(|(name, group)| (name.clone(), group.into()))
                .collect(),
            status: deployment.status.to_string(),
            status_description: deployment.description(),
            eval_priority: deployment.priority,
            create_index: deployment.create_index,
            modify_index: deployment.modify_index,
            create_time: deployment.create_time,
            modify_time: deployment.modify_time,
        }
    }
}

impl From<&model::GroupRollout> for GroupRollout {
    fn from(group: &model::GroupRollout) -> Self {
        let canaries = group.placed_canaries.iter();
        Self {
            auto_revert: group.auto_revert,
            auto_promote: group.auto_promote,
            progress_deadline: group.progress_deadline,
            require_progress_by: Date(group.require_progress_by),
            promoted: group.promoted,
            placed_canaries: canaries.map(ToString::to_string).collect(),
            desired_canaries: group.desired_canaries,
            desired_total: group.desired_total,
            placed_allocs: group.placed,
            healthy_allocs: group.healthy,
            unhealthy_allocs: group.unhealthy,
        }
    }
}

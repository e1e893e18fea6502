//! What is told about a job, beside the job itself.

use std::collections::BTreeMap;

use muster_model::Index;
use muster_model::job::Job;
use muster_model::time::Timestamp;

use super::diff::JobDiff;
use super::shape::{or_null, shapes};

shapes! {
    pub struct JobStub {
        id as "ID": String,
        parent_id as "ParentID": String,
        name: String,
        namespace: String,
        datacenters: Vec<String>,
        node_pool: String,
        kind as "Type": String,
        priority: i32,
        periodic: bool,
        parameterized_job: bool,
        stop: bool,
        status: String,
        status_description: String,
        job_summary: JobSummary,
        /// Only for `?meta=true`.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        meta: BTreeMap<String, String>,
        create_index: Index,
        modify_index: Index,
        job_modify_index: Index,
        submit_time: Timestamp,
    }

    pub struct JobSummary {
        job_id as "JobID": String,
        namespace: String,
        summary: BTreeMap<String, GroupSummary>,
        children: ChildrenSummary,
        create_index: Index,
        modify_index: Index,
    }

    pub struct GroupSummary {
        queued: u32,
        starting: u32,
        running: u32,
        complete: u32,
        failed: u32,
        lost: u32,
        unknown: u32,
    }

    pub struct ChildrenSummary {
        pending: u32,
        running: u32,
        dead: u32,
    }

    pub struct JobVersions {
        /// Newest first.
        versions: Vec<Job>,
        /// On request: what each version changed.
        #[serde(serialize_with = "or_null")]
        diffs: Vec<JobDiff>,
        index: Index,
    }

    /// The file that a job was read from.
    pub struct Submission {
        source: String,
        /// `hcl2` or `json`.
        format: String,
        /// The values of `-var`.
        #[serde(serialize_with = "or_null")]
        variable_flags: BTreeMap<String, String>,
        /// The text of the `-var-file`s.
        variables: String,
        job_id as "JobID": String,
        namespace: String,
        version: u64,
        job_modify_index: Index,
    }

    pub struct ScaleStatus {
        job_id as "JobID": String,
        namespace: String,
        job_create_index: Index,
        job_modify_index: Index,
        job_stopped: bool,
        task_groups: BTreeMap<String, GroupScale>,
    }

    pub struct GroupScale {
        desired: i64,
        placed: u32,
        running: u32,
        healthy: u32,
        unhealthy: u32,
        /// Newest first.
        #[serde(serialize_with = "or_null")]
        events: Vec<ScalingEvent>,
    }

    pub struct ScalingEvent {
        time: Timestamp,
        count: Option<i64>,
        previous_count: i64,
        message: String,
        error: bool,
        #[serde(serialize_with = "or_null")]
        meta: BTreeMap<String, serde_json::Value>,
        eval_id as "EvalID": Option<String>,
        create_index: Index,
    }
}

/// Takes the status and indexes from the job, and leaves `job_summary` and `meta` to the caller.
impl From<&Job> for JobStub {
    fn from(job: &Job) -> Self {
        Self {
            id: job.id().into(),
            parent_id: job.parent_id().into(),
            name: job.name().into(),
            namespace: job.namespace().into(),
            datacenters: job.datacenters.clone(),
            node_pool: job.pool().into(),
            kind: job.job_type().as_str().into(),
            priority: job.priority(),
            periodic: job.is_periodic(),
            parameterized_job: job.is_parameterized(),
            stop: job.is_stopped(),
            status: job.status().into(),
            create_index: job.create_index(),
            modify_index: job.modify_index(),
            job_modify_index: job.job_modify_index(),
            submit_time: job.submit_time(),
            ..Self::default()
        }
    }
}

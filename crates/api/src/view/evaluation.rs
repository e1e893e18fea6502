//! Evaluations.

use std::collections::BTreeMap;

use muster_model::time::Timestamp;
use muster_model::{Index, evaluation as model, is_default};

use super::metrics::Metrics;
use super::shape::{Date, shapes, text_of};

shapes! {
    /// The same in lists and alone.
    pub struct Evaluation {
        id as "ID": String,
        namespace: String,
        priority: i32,
        kind as "Type": String,
        triggered_by: String,
        job_id as "JobID": String,
        job_modify_index: Index,
        node_id as "NodeID": String,
        deployment_id as "DeploymentID": String,
        status: String,
        status_description: String,
        #[serde(skip_serializing_if = "is_default")]
        wait_until: Date,
        next_eval: String,
        previous_eval: String,
        blocked_eval: String,
        /// Filled in only for `?related=true`.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        related_evals: Vec<Evaluation>,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        failed_groups as "FailedTGAllocs": BTreeMap<String, Metrics>,
        queued_allocations: BTreeMap<String, u32>,
        snapshot_index: Index,
        create_index: Index,
        modify_index: Index,
        create_time: Timestamp,
        modify_time: Timestamp,
    }
}

impl From<&model::Evaluation> for Evaluation {
    fn from(eval: &model::Evaluation) -> Self {
        let queued = |group: &String| (group.clone(), eval.queued(group));
        Self {
            id: eval.id.to_string(),
            namespace: eval.job.namespace().into(),
            priority: eval.priority,
            kind: eval.job_type.to_string(),
            triggered_by: eval.trigger.to_string(),
            job_id: eval.job.id().into(),
            job_modify_index: eval.job_modify_index,
            node_id: text_of(eval.node),
            deployment_id: text_of(eval.deployment),
            status: eval.status.to_string(),
            status_description: eval.description().into(),
            wait_until: Date(eval.wait_until),
            next_eval: String::new(),
            previous_eval: text_of(eval.previous),
            blocked_eval: text_of(eval.blocked),
            related_evals: Vec::new(),
            failed_groups: Metrics::by_group(&eval.failures),
            queued_allocations: eval.failures.keys().map(queued).collect(),
            snapshot_index: eval.snapshot_index,
            create_index: eval.create_index,
            modify_index: eval.modify_index,
            create_time: eval.create_time,
            modify_time: eval.modify_time,
        }
    }
}

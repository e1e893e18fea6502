//! `/v1/jobs/statuses`: jobs with their allocations, children and deployment, as dashboards show them.

use std::collections::BTreeSet;

use axum::response::Response;
use muster_model::allocation::Allocation;
use muster_model::deployment::Deployment;
use muster_model::id::JobKey;
use muster_state::{JobRecord, State};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reads::with_prefix;
use crate::http::Result;
use crate::http::call::{Call, Verb};
use crate::http::list::{self, Cursor, Row, age_token};
use crate::publisher::Topic;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Request {
    /// Only these, whichever namespace the request is for.
    jobs: Vec<Named>,
    include_children: bool,
}

#[derive(Deserialize)]
struct Named {
    id: String,
    #[serde(default)]
    namespace: String,
}

/// The last to have changed comes first.
pub(super) async fn list(mut call: Call) -> Result<Response> {
    let request: Request = match call.verb {
        Verb::Get => Request::default(),
        _ => call.optional_body().await?.unwrap_or_default(),
    };
    let children = request.include_children || call.flag("include_children")?;
    let key = |job: &Named| match job.namespace.as_str() {
        "" => call.job_key(&job.id),
        namespace => JobKey::new(namespace, &job.id),
    };
    let named: BTreeSet<_> = request.jobs.iter().map(key).collect();
    let scope = if named.is_empty() {
        call.scope()
    } else {
        call.scope().everywhere()
    };
    let ages = Cursor::of(&call)?
        .reversed()
        .ages(String::new(), char::MAX.to_string())?;
    let rows = list::rows(move |state| {
        let chosen = with_prefix(state, &scope, "").filter(|record| {
            (named.is_empty() || named.contains(&record.key))
                && (children || record.job().parent_id().is_empty())
        });
        ages.sort(chosen, |record| (record.modify_index, record.token()))
    });
    let reading = call.read(Topic::Jobs, |state| state.indexes().jobs).await?;
    let token = |record: &JobRecord| age_token(record.modify_index, record.token());
    list::answer_with_tokens(&call, reading, rows, status, token).await
}

fn status(state: &State, record: &JobRecord) -> Value {
    let job = record.job();
    let allocations = state.allocations().of_job(&record.key);
    let allocations: Vec<_> = allocations
        .filter(|it| record.owns(it))
        .map(|it| allocation(it))
        .collect();
    let children = state
        .children_of(&record.key)
        .map(|child| child.status.as_str());
    let count: u64 = job
        .groups
        .iter()
        .map(|group| u64::from(group.count()))
        .sum();
    json!({
        "ID": job.id(),
        "Namespace": job.namespace(),
        "Name": job.name(),
        "Type": job.job_type().as_str(),
        "NodePool": job.pool(),
        "Datacenters": job.datacenters,
        "Priority": record.priority(),
        "Version": job.version(),
        "SubmitTime": job.submit_time(),
        "ModifyIndex": record.modify_index,
        "ParentID": job.parent_id(),
        "Status": record.status.as_str(),
        "Stop": job.is_stopped(),
        "IsPack": job.meta.contains_key("pack.name"),
        "GroupCountSum": count,
        "Allocs": Some(allocations).filter(|all| !all.is_empty()),
        "ChildStatuses": record.is_parent().then(|| children.collect::<Vec<_>>()),
        "LatestDeployment": state.deployments().of_job(&record.key).next().map(|it| deployment(it)),
    })
}

fn allocation(allocation: &Allocation) -> Value {
    let follow_up = allocation.progress().follow_up.map(|id| id.to_string());
    json!({
        "ID": allocation.id().to_string(),
        "Group": allocation.group().name(),
        "ClientStatus": allocation.status().as_str(),
        "NodeID": allocation.node().to_string(),
        "JobVersion": allocation.job().version(),
        "FollowupEvalID": follow_up.unwrap_or_default(),
        "DeploymentStatus": {"Canary": allocation.canary, "Healthy": allocation.is_healthy()},
        "HasPausedTask": false,
    })
}

fn deployment(deployment: &Deployment) -> Value {
    json!({
        "ID": deployment.id.to_string(),
        "IsActive": deployment.status.is_active(),
        "JobVersion": deployment.job_version,
        "Status": deployment.status.as_str(),
        "StatusDescription": deployment.description(),
        "AllAutoPromote": deployment.groups.values().all(|group| group.auto_promote),
        "RequiresPromotion": deployment.status.is_active() && deployment.awaits_promotion(),
    })
}

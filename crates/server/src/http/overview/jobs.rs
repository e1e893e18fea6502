//! Jobs, the last to be submitted first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use axum::response::Response;
use muster_state::{Counts, JobRecord, JobStatus, State};
use serde_json::{Value, json};

use super::page::Search;
use super::survey;
use crate::http::Result;
use crate::http::call::Call;
use crate::http::jobs::with_prefix;

pub(super) async fn list(call: Call) -> Result<Response> {
    let search = Search::of(&call)?;
    let [id, parent, pool] = ["job", "parent", "pool"].map(|it| call.text(it).map(str::to_owned));
    survey(&call, move |state, scope| {
        let found = with_prefix(state, scope, id.as_deref().unwrap_or_default()).filter(|record| {
            let job = record.job();
            id.as_ref().is_none_or(|it| it == job.id())
                && parent.as_ref().is_none_or(|it| it == job.parent_id())
                && pool.as_ref().is_none_or(|it| it == job.pool())
                && search.covers(&record.membership.queue)
                && (search.finds(job.id()) || search.finds(job.name()))
        });
        let candidates = found.map(|record| {
            let place = (Reverse(record.job().job_modify_index()), &record.key);
            (condition(state, record), place, record)
        });
        search.page(candidates, |condition, record| row(condition, record))
    })
    .await
}

/// Nomad's status, but it tells how a job has ended.
pub(super) fn condition(state: &State, record: &JobRecord) -> &'static str {
    match record.status {
        JobStatus::Pending => "waiting",
        JobStatus::Running => "running",
        JobStatus::Dead if record.job().is_stopped() => "stopped",
        JobStatus::Dead if state.has_succeeded(record) => "succeeded",
        // Scaled to nothing.
        JobStatus::Dead if record.job().groups.iter().all(|it| it.count() == 0) => "stopped",
        JobStatus::Dead => "failed",
    }
}

/// The job's summary, over all of its groups.
pub(super) fn copies(record: &JobRecord) -> [(&'static str, u64); 7] {
    let sum = |count: fn(&Counts) -> u32| {
        let groups = record.summary.values();
        groups.map(|it| u64::from(count(it))).sum()
    };
    [
        ("Queued", sum(|it| it.queued)),
        ("Starting", sum(|it| it.starting)),
        ("Running", sum(|it| it.running)),
        ("Unknown", sum(|it| it.unknown)),
        ("Complete", sum(|it| it.complete)),
        ("Failed", sum(|it| it.failed)),
        ("Lost", sum(|it| it.lost)),
    ]
}

fn row(condition: &str, record: &JobRecord) -> Value {
    let job = record.job();
    json!({
        "ID": job.id(),
        "Namespace": job.namespace(),
        "Name": job.name(),
        "Type": job.job_type().as_str(),
        "State": condition,
        "Queue": record.membership.queue,
        "NodePool": job.pool(),
        "Priority": record.priority(),
        "Gang": job.is_gang(),
        "Periodic": job.is_periodic(),
        "Parameterized": job.is_parameterized(),
        "SubmitTime": job.submit_time(),
        "Copies": BTreeMap::from(copies(record)),
    })
}

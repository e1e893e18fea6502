//! What the caller may do, so that a client need not offer what would be refused.

use std::collections::BTreeMap;

use axum::response::Response;
use muster_model::acl::{Capability, Level};
use serde_json::json;

use crate::access::Rule;
use crate::http::call::Call;

/// Those that bear on looking at jobs and volumes, and on steering jobs.
const TOLD: [Capability; 18] = [
    Capability::AllocExec,
    Capability::AllocLifecycle,
    Capability::AllocNodeExec,
    Capability::CsiListVolume,
    Capability::CsiReadVolume,
    Capability::DeregisterJob,
    Capability::FailDeployment,
    Capability::HostVolumeRead,
    Capability::ListJobs,
    Capability::ParseJob,
    Capability::PauseDeployment,
    Capability::PlanJob,
    Capability::PromoteDeployment,
    Capability::ReadFs,
    Capability::ReadJob,
    Capability::ReadLogs,
    Capability::RegisterJob,
    Capability::RevertJob,
];

pub(super) fn own(call: &Call) -> Response {
    let (state, caller) = (call.state(), call.caller());
    let names = state.namespaces().map(|it| it.name.as_str());
    let namespaces: BTreeMap<_, Vec<_>> = names
        .filter(|name| call.may(Rule::SeesNamespace(name)))
        .map(|name| {
            let held = TOLD.into_iter().filter(|it| call.may(Rule::In(name, *it)));
            (name, held.collect())
        })
        .collect();
    let highest = |rule: fn(Level) -> Rule<'static>| {
        let mut levels = [Level::Write, Level::Read].into_iter();
        levels.find(|level| call.may(rule(*level)))
    };
    call.json(&json!({
        "ACL": caller.is_checked(),
        "User": caller.is_authenticated().then(|| caller.user()),
        "Refusal": caller.check(&state, "", Rule::Filtered).err().map(|it| it.to_string()),
        "Management": call.may(Rule::Management),
        "Node": highest(Rule::Node),
        "Operator": highest(Rule::Operator),
        "Namespaces": namespaces,
    }))
}

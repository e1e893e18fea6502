//! `/v1/scaling/...`: the `scaling` blocks of jobs, listed for autoscalers.

use std::collections::BTreeMap;

use axum::response::Response;
use muster_model::Index;
use muster_model::acl::Capability::{ListScalingPolicies, ReadScalingPolicy};
use muster_model::id::EvalId;
use muster_model::job::{Config, TaskGroup};
use muster_state::{JobRecord, State};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::call::{Call, Scope};
use super::gate::Gate;
use super::{Error, Result, jobs};
use crate::access::Rule;
use crate::publisher::Topic;

const HORIZONTAL: &str = "horizontal";

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Policy<'a> {
    #[serde(rename = "ID")]
    pub(super) id: String,
    #[serde(rename = "Type")]
    kind: &'a str,
    enabled: bool,
    min: i64,
    max: i64,
    policy: &'a Config,
    target: BTreeMap<&'static str, &'a str>,
    create_index: Index,
    modify_index: Index,
}

impl<'a> Policy<'a> {
    fn of(record: &'a JobRecord, group: &'a TaskGroup) -> Option<Self> {
        let scaling = group.scaling.as_ref()?;
        let target = [
            ("Namespace", record.key.namespace()),
            ("Job", record.key.id()),
            ("Group", group.name()),
        ];
        // Policies are not stored apart from their jobs, so the id is derived from what it scales.
        let digest = Sha256::digest(format!("{target:?}{}", record.create_index));
        Some(Self {
            id: EvalId::from_bits(u128::from_be_bytes(*digest.first_chunk()?)).to_string(),
            kind: HORIZONTAL,
            enabled: scaling.enabled() && !record.job().is_stopped(),
            min: scaling.min(),
            max: scaling.max(),
            policy: &scaling.policy,
            target: target.into(),
            create_index: record.create_index,
            modify_index: record.job().job_modify_index(),
        })
    }
}

pub(super) fn policies<'a>(
    state: &'a State,
    scope: &Scope,
) -> impl Iterator<Item = Policy<'a>> + use<'a> {
    jobs::with_prefix(state, scope, "").flat_map(|record| {
        record
            .job()
            .groups
            .iter()
            .filter_map(|group| Policy::of(record, group))
    })
}

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        ["policies"] => list(gate.get(Rule::Listing(ListScalingPolicies))?).await,
        ["policy", id] => read(gate.get(Rule::Somewhere(ReadScalingPolicy))?, id).await,
        _ => Err(Error::no_route()),
    }
}

async fn list(call: Call) -> Result<Response> {
    let reading = call.read(Topic::Jobs, |state| state.indexes().jobs).await?;
    let chosen = policies(&reading.state, &call.scope()).filter(|policy| {
        policy.id.starts_with(call.prefix())
            && call
                .text("job")
                .is_none_or(|job| job == policy.target["Job"])
            && call
                .text("type")
                .is_none_or(|kind| policy.kind.starts_with(kind))
    });
    Ok(call.answer(reading.index, &chosen.collect::<Vec<_>>()))
}

async fn read(call: Call, id: &str) -> Result<Response> {
    fn find<'a>(state: &'a State, scope: &Scope, id: &str) -> Option<Policy<'a>> {
        policies(state, scope).find(|policy| policy.id == id)
    }
    let scope = &call.scope().everywhere();
    // Finding a policy passes every job, so a waiting query wakes only for the policy's own.
    let job = find(&call.state(), scope, id)
        .map(|it| muster_model::id::JobKey::new(it.target["Namespace"], it.target["Job"]));
    let index =
        |state: &State| find(state, scope, id).map_or(state.indexes().jobs, |it| it.modify_index);
    let reading = call
        .read(job.map_or(Topic::Jobs, Topic::Job), index)
        .await?;
    Ok(call.answer(
        reading.index,
        &reading.found("policy", find(&reading.state, scope, id))?,
    ))
}

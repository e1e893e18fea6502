//! Policies. Anyone may read those that they have.

use axum::response::Response;
use muster_api::view::AclPolicy;
use muster_jobspec::{Source, parse_policy};
use muster_model::acl::{Policy, Workload};
use muster_state::AccessCommand;

use super::{check_name, reading, write};
use crate::access::Rule;
use crate::http::call::{Call, done};
use crate::http::{Error, Result};

const MAX_RULES_BYTES: usize = 256 << 10;

fn stub(policy: &Policy) -> AclPolicy {
    AclPolicy {
        name: policy.name.clone(),
        description: policy.description.clone(),
        rules: None,
        workload: policy.workload.clone(),
        create_index: policy.create_index,
        modify_index: policy.modify_index,
    }
}

pub(super) async fn list(call: Call, only_own: bool) -> Result<Response> {
    let (reading, caller) = (reading(&call).await?, call.caller());
    let shown = reading.state.access().policies().filter(|policy| {
        policy.name.starts_with(call.prefix())
            && ((caller.is_management() && !only_own) || caller.has_policy(&policy.name))
    });
    Ok(call.answer(reading.index, &Vec::from_iter(shown.map(|it| stub(it)))))
}

pub(super) async fn read(call: Call, name: &str) -> Result<Response> {
    if !call.caller().has_policy(name) {
        call.require(Rule::Management)?;
    }
    let reading = reading(&call).await?;
    let policy = reading.found("ACL policy", reading.state.access().policy(name))?;
    let whole = AclPolicy {
        rules: Some(policy.text.clone()),
        ..stub(policy)
    };
    Ok(call.answer(reading.index, &whole))
}

pub(super) async fn put(mut call: Call, name: &str) -> Result<Response> {
    let given: AclPolicy = call.body().await?;
    let text = given.rules.unwrap_or_default();
    check_name("policy", name, &given.description)?;
    let workload = given.workload.filter(|it| *it != Workload::default());
    let fault = if given.name != name {
        Some("ACL policy name does not match request path".into())
    } else if name == "self" {
        Some("a policy cannot be called \"self\"".into())
    } else if text.len() > MAX_RULES_BYTES {
        Some(format!(
            "a policy's rules are limited to {MAX_RULES_BYTES} bytes"
        ))
    } else {
        workload.as_ref().and_then(gap_in)
    };
    if let Some(fault) = fault {
        return Err(Error::bad_request(fault));
    }
    let rules = parse_policy(&Source::new(name, text.as_str())).map_err(|error| {
        Error::bad_request(format!("failed to parse rules: {}", error.to_plain_text()))
    })?;
    let policy = Policy {
        name: given.name,
        description: given.description,
        text,
        rules,
        workload,
        ..Policy::default()
    };
    Ok(done(&write(&call, AccessCommand::PutPolicy(policy)).await?))
}

/// Each part narrows the one before it, so none may be skipped.
fn gap_in(workload: &Workload) -> Option<String> {
    let parts = [
        ("namespace", &workload.namespace),
        ("job", &workload.job),
        ("group", &workload.group),
        ("task", &workload.task),
    ];
    let mut pairs = parts.windows(2);
    let gap = pairs.find(|pair| pair[0].1.is_empty() && !pair[1].1.is_empty())?;
    Some(format!(
        "a policy for a {} must name its {}",
        gap[1].0, gap[0].0
    ))
}

pub(super) async fn delete(call: Call, name: &str) -> Result<Response> {
    let command = AccessCommand::DeletePolicy(name.into());
    Ok(done(&write(&call, command).await?))
}

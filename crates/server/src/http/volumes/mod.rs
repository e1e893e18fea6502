//! `/v1/volumes`, and what the routes of both kinds of volume share.

pub(super) mod csi;
pub(super) mod host;
pub(super) mod plugins;

use axum::response::Response;
use muster_api::view::{self, VolumeCapability};
use muster_model::acl::Capability;
use muster_model::volume::{MAX_VOLUME_NAME_BYTES, VolumeMode};
use muster_state::{Command, VolumeCommand};

use super::call::{Call, Verb, done, parse_id};
use super::gate::Gate;
use super::{Error, Result};
use crate::access::Rule;
use crate::publisher::Topic;

/// For a volume's parameters, context, secrets and the like together, as JSON.
const MAX_DESCRIPTION_BYTES: usize = 64 << 10;

pub(super) async fn route_all(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        [] => {
            let call = gate.get(Rule::Filtered)?;
            match call.text("type") {
                Some("csi") => csi::list(call).await,
                Some("host") => host::list(call).await,
                _ => Ok(call.nothing()),
            }
        }
        ["attach"] => csi::attach(gate.put(Rule::Anyone)?).await,
        ["claims"] => claims(gate.get(Rule::Listing(Capability::HostVolumeRead))?).await,
        ["claim", id] => {
            unstick(
                gate.only(Verb::Delete)?
                    .allow(Rule::Somewhere(Capability::HostVolumeWrite))?,
                id,
            )
            .await
        }
        _ => Err(Error::no_route()),
    }
}

/// Whether a parameter is absent, or has this value.
fn matches(call: &Call, parameter: &str, value: &str) -> bool {
    call.text(parameter).is_none_or(|wanted| wanted == value)
}

/// Whether a list covers a namespace.
fn lists(call: &Call, namespace: &str, capability: Capability) -> bool {
    ["*", namespace].contains(&call.namespace()) && call.may(Rule::In(namespace, capability))
}

/// The request's own goes before its body's.
fn namespace_of(call: &Call, in_body: &str) -> String {
    let named = call
        .text("namespace")
        .or(Some(in_body).filter(|name| !name.is_empty()));
    let namespace = named.unwrap_or(call.namespace());
    call.concerns("namespace", namespace);
    namespace.into()
}

fn check_name(what: &str, name: &str) -> Result<()> {
    if !(1..=MAX_VOLUME_NAME_BYTES).contains(&name.len())
        || name.contains(|each: char| each.is_control() || each == '/')
    {
        return Err(Error::bad_request(format!(
            "a volume's {what} has 1 to {MAX_VOLUME_NAME_BYTES} bytes, and no `/` or control character"
        )));
    }
    Ok(())
}

fn check_description(volume: &impl serde::Serialize, (min, max): (i64, i64)) -> Result<()> {
    if serde_json::to_vec(volume).map_or(0, |json| json.len()) > MAX_DESCRIPTION_BYTES {
        return Err(Error::bad_request(format!(
            "a volume's description may take {MAX_DESCRIPTION_BYTES} bytes"
        )));
    }
    if min < 0 || max < 0 || (max > 0 && min > max) {
        return Err(Error::bad_request(
            "capacity_min must lie between 0 and capacity_max",
        ));
    }
    Ok(())
}

fn modes(capabilities: &[VolumeCapability]) -> Result<Vec<VolumeMode>> {
    capabilities
        .iter()
        .map(|each| VolumeMode::try_from(each).map_err(Error::bad_request))
        .collect()
}

async fn write(call: &Call, command: VolumeCommand) -> Result<Response> {
    Ok(done(
        &call
            .write(Command::Volume(command.into()))
            .await
            .map_err(Error::blaming_request)?,
    ))
}

async fn claims(call: Call) -> Result<Response> {
    let (reading, scope) = (
        call.read(Topic::Volumes, |state| state.indexes().volumes)
            .await?,
        call.scope(),
    );
    let claims = reading
        .state
        .volumes()
        .sticky_claims()
        .filter(|claim| scope.covers(&claim.job));
    let rows = claims.flat_map(|claim| {
        claim.volumes.iter().map(|(name, id)| view::StickyClaim {
            id: claim.id.to_string(),
            namespace: claim.job.namespace().into(),
            job_id: claim.job.id().into(),
            task_group_name: claim.group.clone(),
            alloc_id: claim.id.to_string(),
            node_id: claim.node.to_string(),
            volume_id: id.to_string(),
            volume_name: name.clone(),
            create_index: claim.create_index,
        })
    });
    let wanted = rows.filter(|row| {
        row.id.starts_with(call.prefix())
            && matches(&call, "job_id", &row.job_id)
            && matches(&call, "task_group", &row.task_group_name)
            && matches(&call, "volume_name", &row.volume_name)
    });
    Ok(call.answer(reading.index, &wanted.collect::<Vec<_>>()))
}

async fn unstick(call: Call, id: &str) -> Result<Response> {
    let (id, state) = (parse_id(id)?, call.state());
    let claim = state
        .volumes()
        .sticky_claims()
        .find(|claim| claim.id == id)
        .ok_or_else(|| Error::not_found("claim"))?;
    call.require(Rule::In(claim.job.namespace(), Capability::HostVolumeWrite))?;
    write(&call, VolumeCommand::Unstick(id)).await
}

//! `/v1/operator/autopilot`, and handing the lead to another server.

use axum::http::StatusCode;
use axum::response::Response;
use muster_api::view::{
    AutopilotConfiguration, AutopilotHealth, ServerHealth, TransferPeer, TransferResponse,
};
use muster_model::acl::Level;
use muster_model::time::{Span, Timestamp};
use muster_state::{Command, Refusal};

use super::call::{Call, Verb};
use super::cluster::{full_name, id_of, named_peer};
use super::gate::Gate;
use super::{Error, Result};
use crate::access::Rule;
use crate::autopilot::{Health, failure_tolerance};
use crate::clock::now;
use crate::raft::WriteError;

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        ["health"] => Ok(health(gate.get(Rule::Operator(Level::Read))?).await),
        ["configuration"] if gate.verb() == Verb::Put => {
            configure(gate.put(Rule::Operator(Level::Write))?).await
        }
        ["configuration"] => {
            let call = gate.get(Rule::Operator(Level::Read))?;
            let settings = call.api.autopilot.settings(&call.state());
            Ok(call.answer(
                settings.modify_index,
                &AutopilotConfiguration::from(settings),
            ))
        }
        _ => Err(Error::no_route()),
    }
}

/// Each server is also called, since one that has just been stopped has not missed a heartbeat yet.
async fn survey(call: &Call) -> Vec<(Health, bool)> {
    let present = call.api.cluster.roll_call().await;
    let with_answer = |mut health: Health| {
        let answers = present
            .iter()
            .any(|(server, answers)| *answers && server.id == health.progress.server.id);
        health.is_healthy &= answers;
        (health, answers)
    };
    call.api
        .autopilot
        .survey(&call.state())
        .into_iter()
        .map(with_answer)
        .collect()
}

async fn health(call: Call) -> Response {
    let (all, answers): (Vec<_>, Vec<_>) = survey(&call).await.into_iter().unzip();
    let describe = |(health, answers): (&Health, bool)| {
        let (progress, server) = (&health.progress, &health.progress.server);
        let silence = Span::from(progress.silence.unwrap_or(health.stable_for));
        ServerHealth {
            id: id_of(server),
            name: full_name(&call.api, server),
            address: server.member.address.clone(),
            serf_status: if answers { "alive" } else { "failed" }.into(),
            version: server.member.build.clone(),
            leader: server.id == call.api.cluster.id(),
            last_contact: Span::millis(silence.0 / Span::millis(1).0).to_string(),
            last_term: progress.term,
            last_index: progress.index,
            healthy: health.is_healthy,
            voter: server.votes,
            stable_since: Timestamp(now().0 - Span::from(health.stable_for).0).into(),
        }
    };
    let servers: Vec<_> = all.iter().zip(answers).map(describe).collect();
    let ids = |wanted: fn(&&ServerHealth) -> bool| {
        servers
            .iter()
            .filter(wanted)
            .map(|server| server.id.clone())
    };
    let health = AutopilotHealth {
        healthy: all.iter().all(|health| health.is_healthy),
        failure_tolerance: failure_tolerance(&all),
        leader: ids(|server| server.leader).collect(),
        voters: ids(|server| server.voter).collect(),
        servers,
    };
    let mut response = call.json(&health);
    if !health.healthy {
        // As in Nomad, so that a script need not read the body.
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
    }
    response
}

async fn configure(mut call: Call) -> Result<Response> {
    let given: AutopilotConfiguration = call.body().await?;
    let (config, check_index) = (
        given.try_into().map_err(Error::bad_request)?,
        call.parsed("cas")?,
    );
    let is_outdated = || {
        check_index
            .is_some_and(|index| index != call.api.autopilot.settings(&call.state()).modify_index)
    };
    match call
        .write(Command::SetAutopilotConfig {
            config,
            check_index,
        })
        .await
    {
        Err(WriteError::Refused(Refusal::Invalid(_))) if is_outdated() => Ok(call.json(&false)),
        other => Ok(call.answer(other?.index, &true)),
    }
}

pub(super) async fn transfer_leadership(call: Call) -> Result<Response> {
    let cluster = &call.api.cluster;
    let (named, target) = named_peer(&call)?;
    let target =
        target.ok_or_else(|| Error::bad_request(format!("no server is known as {named:?}")))?;
    let servers = survey(&call).await;
    let peer = |id| {
        let server = servers
            .iter()
            .map(|(health, _)| &health.progress.server)
            .find(|server| server.id == id);
        server
            .map(|server| TransferPeer {
                id: id_of(server),
                address: server.member.address.clone(),
            })
            .unwrap_or_default()
    };
    let answer = TransferResponse {
        from: peer(cluster.id()),
        to: peer(target.id),
        noop: target.id == cluster.id(),
    };
    let is_healthy = servers
        .iter()
        .any(|(health, _)| health.is_healthy && health.progress.server.id == target.id);
    let objection = match () {
        () if answer.noop => return Ok(call.json(&answer)),
        () if !target.votes => "it has no vote yet",
        () if !is_healthy => "it is not healthy",
        () if !cluster.may_lead(target.id) => "its variables_key_file differs from the others'",
        () => match cluster.hand_over_to(target.id).await {
            Some(address) if *address == target.member.address => return Ok(call.json(&answer)),
            Some(_) => "another server has won the election",
            None => "it has not taken over in time",
        },
    };
    Err(Error::refused(format!(
        "cannot hand the lead to {}: {objection}",
        target.member.name
    )))
}

//! `/v1/deployments` and `/v1/deployment/...`.

use axum::response::Response;
use muster_api::view::{self, DeploymentRequest, DeploymentResponse};
use muster_model::acl::Capability;
use muster_model::deployment::{Cause, Deployment};
use muster_model::id::{DeploymentId, JobKey};
use muster_state::{Command, State};
use serde::Serialize;

use super::call::{Call, Reading, first_eval, parse_id};
use super::gate::Gate;
use super::list::{self, Cursor, Row, age_token};
use super::{Error, Result, allocations};
use crate::access::Rule;
use crate::publisher::Topic;

impl Row for Deployment {
    fn token(&self) -> String {
        age_token(self.create_index, self.id)
    }

    fn filtered_as(&self, state: &State) -> impl Serialize {
        shown(state, self)
    }
}

fn shown(_: &State, deployment: &Deployment) -> view::Deployment {
    deployment.into()
}

/// Oldest first.
pub(super) async fn list(call: Call) -> Result<Response> {
    let ages = Cursor::of(&call)?.ages(DeploymentId::MIN, DeploymentId::MAX)?;
    let (ids, scope) = (DeploymentId::with_prefix(call.prefix()), call.scope());
    let rows = list::rows(move |state| {
        let all = ids
            .into_iter()
            .flat_map(|ids| state.deployments().range(ids));
        ages.sort(all.filter(|it| scope.covers(&it.job)), |it| {
            (it.create_index, it.id)
        })
    });
    let reading = call
        .read(Topic::Deployments, |state| state.indexes().deployments)
        .await?;
    list::answer(&call, reading, rows, shown).await
}

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    let (action, id) = match *rest {
        [id] => ("", parse_id(id)?),
        [action, id] => (action, parse_id(id)?),
        _ => return Err(Error::no_route()),
    };
    let rule = |capability| Rule::Deployment(id, capability);
    let capability = match action {
        "" => return read(gate.get(rule(Capability::ReadJob))?, id).await,
        "allocations" => return allocations(gate.get(rule(Capability::ReadJob))?, id).await,
        "fail" => Capability::FailDeployment,
        "pause" => Capability::PauseDeployment,
        "promote" => Capability::PromoteDeployment,
        "unblock" => Capability::UnblockDeployment,
        "allocation-health" => Capability::SetAllocHealth,
        _ => return Err(Error::no_route()),
    };
    steer(gate.put(rule(capability))?, action, id).await
}

async fn read(call: Call, id: DeploymentId) -> Result<Response> {
    let index = |state: &State| {
        let deployment = state.deployments().get(id);
        deployment.map_or(state.indexes().deployments, |it| it.modify_index)
    };
    let reading = call.read(Topic::Deployment(id), index).await?;
    let deployment = reading.found("deployment", reading.state.deployments().get(id))?;
    Ok(call.answer(reading.index, &shown(&reading.state, deployment)))
}

async fn allocations(call: Call, id: DeploymentId) -> Result<Response> {
    let Some(job) = call.state().deployments().get(id).map(|it| it.job.clone()) else {
        return Ok(call.nothing());
    };
    allocations::of_job(&call, job, move |_, it| it.template.deployment == Some(id)).await
}

async fn steer(mut call: Call, action: &str, id: DeploymentId) -> Result<Response> {
    let request: DeploymentRequest = call.optional_body().await?.unwrap_or_default();
    if !request.deployment_id.is_empty() && request.deployment_id != id.to_string() {
        return Err(Error::bad_request("Deployment ID does not match"));
    }
    let outcome = call.write(command(action, id, request)?).await?;
    let (index, (eval_id, eval_create_index)) = (outcome.index, first_eval(&outcome));
    let response = DeploymentResponse {
        eval_id,
        eval_create_index,
        deployment_modify_index: index,
        reverted_job_version: outcome.reverted_to,
        index,
    };
    Ok(call.answer(index, &response))
}

fn command(action: &str, id: DeploymentId, request: DeploymentRequest) -> Result<Command> {
    let ids = |ids: &[String]| ids.iter().map(|id| parse_id(id)).collect::<Result<_>>();
    Ok(match action {
        "fail" => Command::FailDeployment {
            id,
            cause: Cause::Operator,
        },
        "pause" => Command::PauseDeployment {
            id,
            paused: request.pause,
        },
        "promote" if request.all => Command::PromoteDeployment {
            id,
            groups: Vec::new(),
        },
        "promote" if request.groups.is_empty() => {
            return Err(Error::refused(
                "no canaries to promote: set All or name some Groups",
            ));
        }
        "promote" => Command::PromoteDeployment {
            id,
            groups: request.groups,
        },
        "allocation-health" if request.healthy.is_empty() && request.unhealthy.is_empty() => {
            return Err(Error::refused(
                "must specify at least one healthy/unhealthy allocation ID",
            ));
        }
        "allocation-health" => Command::SetHealth {
            id,
            healthy: ids(&request.healthy)?,
            unhealthy: ids(&request.unhealthy)?,
        },
        "unblock" => {
            return Err(Error::refused(
                "can't unblock: only multi-region deployments block, and muster has one region",
            ));
        }
        _ => return Err(Error::no_route()),
    })
}

async fn read_of_job(call: &Call, job: &JobKey) -> Result<Reading> {
    let index = |state: &State| {
        let newest = state
            .deployments()
            .of_job(job)
            .map(|it| it.modify_index)
            .max();
        newest.unwrap_or(state.indexes().deployments)
    };
    call.read(Topic::JobDeployments(job.clone()), index).await
}

/// Newest first.
pub(super) async fn of_job(call: Call, job: JobKey) -> Result<Response> {
    let reading = read_of_job(&call, &job).await?;
    Ok(list::answer_whole(
        &call,
        reading,
        move |state| Box::new(state.deployments().of_job(&job)),
        shown,
    ))
}

pub(super) async fn latest_of_job(call: Call, job: JobKey) -> Result<Response> {
    let Reading { state, index } = read_of_job(&call, &job).await?;
    let latest = state.deployments().of_job(&job).next();
    Ok(call.answer(index, &latest.map(|latest| shown(&state, latest))))
}

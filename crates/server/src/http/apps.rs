//! The applications of other systems. Only the leader's planner knows them, so these reads never block.

use axum::response::Response;
use muster_model::acl::Capability::ReadJob;
use muster_model::acl::Level;
use muster_model::external::report::AppStatus;
use muster_scheduler::Planner;

use super::call::{Call, Verb};
use super::gate::Gate;
use super::queues::{administers, ask, conceal, queue_named};
use super::{Error, Result};
use crate::access::Rule;

pub(super) async fn route(gate: Gate, name: &str, rest: &[&str]) -> Result<Response> {
    let verb = gate.verb();
    let call = match (verb, rest) {
        (Verb::Get, [] | ["why"]) | (Verb::Delete, []) => gate.allow(Rule::Somewhere(ReadJob))?,
        (_, [] | ["why"]) => return Err(Error::wrong_method()),
        _ => return Err(Error::no_route()),
    };
    let (index, status) = (call.state().index(), find(&call, name).await?);
    match (verb, rest) {
        (Verb::Delete, _) => kill(&call, status).await,
        (_, []) => Ok(call.answer(index, &status)),
        _ => Ok(call.answer(index, &status.why)),
    }
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let queue = call.text("queue").map(queue_named).transpose()?;
    let (index, scope) = (call.state().index(), call.scope().everywhere());
    let mut apps = ask(&call, |planner: &mut Planner| {
        planner.explainer().app_reports()
    })
    .await?;
    apps.retain(|app| {
        let is_within = |asked: &str| app.queue.as_ref().is_some_and(|it| it.is_within(asked));
        scope.includes(&app.namespace)
            && app.id.starts_with(call.prefix())
            && call.text("pool").is_none_or(|pool| pool == app.pool)
            && queue.as_ref().is_none_or(|it| is_within(it.as_str()))
    });
    Ok(call.answer(index, &apps))
}

/// One that the caller may not read is not found.
async fn find(call: &Call, name: &str) -> Result<AppStatus> {
    let (asked, scope) = (name.to_owned(), call.scope().everywhere());
    let now = call.api.store.now();
    let mut found = ask(call, move |planner| {
        planner.explainer().app_statuses(&asked, now)
    })
    .await?;
    found.retain(|it| {
        scope.includes(&it.app.namespace)
            && call.text("pool").is_none_or(|pool| pool == it.app.pool)
    });
    if found.len() > 1 {
        let pools: Vec<_> = found.iter().map(|it| it.app.pool.as_str()).collect();
        return Err(Error::bad_request(format!(
            "application {name:?} is in several pools: {}; name one",
            pools.join(", ")
        )));
    }
    let missing = || Error::not_found(&format!("application {name:?}"));
    let mut status = found.pop().ok_or_else(missing)?;
    status.tasks.retain(|it| scope.includes(&it.namespace));
    conceal(&mut status.why.holders, &scope);
    Ok(status)
}

/// A right to submit jobs is none to delete what another system's users have made.
async fn kill(call: &Call, AppStatus { app, .. }: AppStatus) -> Result<Response> {
    if !(app.queue.as_ref()).is_some_and(|queue| administers(call, &app.pool, queue)) {
        call.require(Rule::Operator(Level::Write))?;
    }
    let (pool, name) = (app.pool.clone(), app.id.clone());
    match ask(call, move |planner| planner.kill_app(&pool, &name)).await? {
        true => Ok(call.answer(call.state().index(), &app)),
        false => Err(Error::not_found(&format!("application {:?}", app.id))),
    }
}

//! `/v1/overview/...`: totals, searches and pages that stay small however large the cluster is.

mod allocations;
mod elements;
mod jobs;
mod nodes;
mod page;
mod rights;
mod services;

use std::collections::BTreeMap;

use axum::response::Response;
use muster_model::acl::Capability::{ListJobs, ReadJob};
use muster_model::acl::Level;
use muster_model::queue::quantity::resource;
use muster_model::time::Span;
use muster_state::State;
use serde_json::json;

use super::call::{Call, Scope};
use super::gate::Gate;
use super::queues::queue_named;
use super::{Error, Result};
use crate::access::Rule;
use crate::publisher::Topic;
use crate::usage_history::RECORDED;

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        [] => totals(gate.get(Rule::Listing(ReadJob))?).await,
        ["allocations"] => allocations::list(gate.get(Rule::Listing(ReadJob))?).await,
        ["changes"] => changes(gate.get(Rule::Filtered)?).await,
        ["elements"] => elements::map(gate.get(Rule::Listing(ReadJob))?).await,
        ["jobs"] => jobs::list(gate.get(Rule::Listing(ListJobs))?).await,
        ["nodes"] => nodes::list(gate.get(Rule::Node(Level::Read))?).await,
        ["pools"] => nodes::pools(gate.get(Rule::Node(Level::Read))?).await,
        ["rights"] => Ok(rights::own(&gate.get(Rule::Anyone)?)),
        ["services"] => services::list(gate.get(Rule::Services)?).await,
        ["usage"] => usage(&gate.get(Rule::Somewhere(ReadJob))?),
        _ => Err(Error::no_route()),
    }
}

/// Answers with what `work` makes of the present state. It may go through whole tables.
async fn survey<T: serde::Serialize + Send + 'static>(
    call: &Call,
    work: impl FnOnce(&State, &Scope) -> T + Send + 'static,
) -> Result<Response> {
    let (state, scope) = (call.state(), call.scope());
    let index = state.index();
    Ok(call.answer(index, &call.compute(move || work(&state, &scope)).await?))
}

async fn totals(call: Call) -> Result<Response> {
    survey(&call, |state, scope| {
        let (mut by_state, mut live) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for record in super::jobs::with_prefix(state, scope, "") {
            *by_state.entry(jobs::condition(state, record)).or_default() += 1;
            for (word, count) in jobs::copies(record) {
                *live.entry(word).or_default() += count;
            }
        }
        json!({"Jobs": by_state, "Copies": live})
    })
    .await
}

/// One blocking query that stands for all others.
async fn changes(call: Call) -> Result<Response> {
    let topics = [
        Topic::Access,
        Topic::Allocations,
        Topic::Deployments,
        Topic::Evaluations,
        Topic::Jobs,
        Topic::Nodes,
        Topic::Settings,
        Topic::Variables,
    ];
    let index = call.read_any(topics, State::index).await?.index;
    Ok(call.answer(index, &json!({"Index": index})))
}

fn usage(call: &Call) -> Result<Response> {
    let queue = queue_named(call.text("queue").unwrap_or("root"))?;
    let wanted = resource(call.text("resource").unwrap_or("vcore"));
    let unrecorded = || Error::bad_request("resource must be vcore, memory, gpu or pods");
    let position = RECORDED.iter().position(|it| *it == wanted);
    let span = call.parsed("span")?.unwrap_or(Span::hours(1));
    let chart = call.api.usage_history.chart(
        (call.text("partition").unwrap_or("default"), &queue),
        position.ok_or_else(unrecorded)?,
        call.api.store.now() + Span(span.0.saturating_neg()),
        call.state().clock(),
    );
    Ok(call.json(&chart))
}

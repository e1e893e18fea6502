//! `/v1/evaluations` and `/v1/evaluation/:id`.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use axum::response::Response;
use muster_api::view;
use muster_model::acl::Capability::ReadJob;
use muster_model::evaluation::{EvalStatus, Evaluation};
use muster_model::id::{EvalId, JobKey};
use muster_model::metrics::Metrics;
use muster_state::{Collection, Command, State};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::call::{Call, Verb, parse_id};
use super::gate::Gate;
use super::list::{self, Cursor, Row, Rows, age_token};
use super::{Error, Result, allocations};
use crate::access::Rule;
use crate::duties::MAX_COLLECTED_PER_ENTRY;
use crate::publisher::Topic;

impl Row for Evaluation {
    fn token(&self) -> String {
        age_token(self.create_index, self.id)
    }

    fn filtered_as(&self, state: &State) -> impl Serialize {
        shown(state, self)
    }
}

/// Nomad counts the queued allocations of every group that it reconciled, also if there are none.
pub(super) fn shown(state: &State, eval: &Evaluation) -> view::Evaluation {
    let mut shown = view::Evaluation::from(eval);
    if let Some(record) = state
        .job(&eval.job)
        .filter(|_| eval.status == EvalStatus::Complete)
    {
        for group in &record.job().groups {
            shown
                .queued_allocations
                .entry(group.name().to_owned())
                .or_default();
        }
    }
    let failures = shown.failed_groups.values_mut();
    for held in failures.flat_map(|metrics| metrics.quota_exhausted.iter_mut().flatten()) {
        conceal_foreign_holder(held, state, eval.job.namespace());
    }
    shown
}

/// Evaluations that earlier releases stored name the holder of a reservation in any namespace.
fn conceal_foreign_holder(held: &mut String, state: &State, namespace: &str) {
    let holder = held.strip_prefix(Metrics::RESERVED);
    let id = holder.and_then(|holder| holder.strip_prefix("job \"")?.strip_suffix('"'));
    if id.is_some_and(|id| state.job(&JobKey::new(namespace, id)).is_none()) {
        *held = format!("{}another job", Metrics::RESERVED);
    }
}

pub(super) async fn route_all(gate: Gate, rest: &[&str]) -> Result<Response> {
    match (gate.verb(), rest) {
        (Verb::Get, []) => list(gate.allow(Rule::Listing(ReadJob))?).await,
        (Verb::Delete, []) => delete(gate.allow(Rule::Management)?).await,
        (Verb::Get, ["count"]) => count(gate.allow(Rule::Listing(ReadJob))?).await,
        (_, [] | ["count"]) => Err(Error::wrong_method()),
        _ => Err(Error::no_route()),
    }
}

/// The evaluations that the parameters ask for: oldest first, or by id if there is a prefix.
fn asked_for(
    call: &Call,
) -> Result<impl for<'a> FnOnce(&'a State) -> Rows<'a, Evaluation> + Send + use<>> {
    let (cursor, scope) = (Cursor::of(call)?, call.scope());
    let ages = cursor.ages(EvalId::MIN, EvalId::MAX)?;
    let ids = cursor.within(EvalId::with_prefix(call.prefix()), |token| {
        token.split_once('.')?.1.parse().ok()
    })?;
    let by_id = !call.prefix().is_empty();
    let (status, job) = (
        call.text("status").map(str::to_owned),
        call.text("job").map(str::to_owned),
    );
    Ok(list::rows(move |state| {
        let table = state.evaluations();
        let candidates = if by_id {
            ids.walk(|ids| table.range(ids))
        } else if status.as_deref() == Some(EvalStatus::Pending.as_str()) {
            ages.walk(|ages| table.pending(ages))
        } else {
            ages.walk(|ages| table.by_age(ages))
        };
        Box::new(candidates.filter(move |eval: &&Arc<Evaluation>| {
            scope.covers(&eval.job)
                && status
                    .as_ref()
                    .is_none_or(|status| status == eval.status.as_str())
                && job.as_ref().is_none_or(|job| job == eval.job.id())
        }))
    }))
}

async fn list(call: Call) -> Result<Response> {
    let rows = asked_for(&call)?;
    let reading = call
        .read(Topic::Evaluations, |state| state.indexes().evaluations)
        .await?;
    list::answer(&call, reading, rows, shown).await
}

async fn matching(
    call: &Call,
    state: Arc<State>,
    filter: Option<&str>,
) -> Result<Vec<Arc<Evaluation>>> {
    let (rows, filter) = (asked_for(call)?, list::filter_of(filter)?);
    call.compute(move || list::select(&state, rows(&state), filter.as_ref(), usize::MAX))
        .await?
}

async fn count(call: Call) -> Result<Response> {
    let reading = call
        .read(Topic::Evaluations, |state| state.indexes().evaluations)
        .await?;
    let count = matching(&call, reading.state, call.text("filter"))
        .await?
        .len();
    Ok(call.answer(
        reading.index,
        &json!({"Count": count, "Index": reading.index}),
    ))
}

#[derive(Deserialize)]
struct DeleteRequest {
    #[serde(rename = "EvalIDs")]
    ids: Option<Vec<EvalId>>,
    #[serde(rename = "Filter")]
    filter: Option<String>,
}

async fn delete(mut call: Call) -> Result<Response> {
    let request: DeleteRequest = call.body().await?;
    let state = call.state();
    if !state.scheduler_config().pause_eval_broker {
        return Err(Error::refused(
            "eval broker is enabled; eval broker must be paused to delete evals",
        ));
    }
    let ids = request.ids.filter(|ids| !ids.is_empty());
    let ids = match (ids, request.filter.filter(|filter| !filter.is_empty())) {
        (Some(ids), None) => ids,
        (None, Some(filter)) => {
            let evals = matching(&call, state.clone(), Some(&filter)).await?;
            evals.iter().map(|eval| eval.id).collect()
        }
        _ => {
            return Err(Error::bad_request(
                "evals must be deleted by either ID or filter",
            ));
        }
    };
    if let Some(missing) = ids
        .iter()
        .find(|id| state.evaluations().get(**id).is_none())
    {
        return Err(Error::refused(format!("eval {missing} not found")));
    }
    let mut index = state.index();
    for chunk in ids.chunks(MAX_COLLECTED_PER_ENTRY) {
        let collection = Collection {
            evaluations: chunk.to_vec(),
            ..Collection::default()
        };
        index = call
            .write(Command::Collect(Box::new(collection)))
            .await?
            .index;
    }
    Ok(call.answer(index, &json!({"Count": ids.len(), "Index": index})))
}

pub(super) async fn route(gate: Gate, id: &str, rest: &[&str]) -> Result<Response> {
    let id = parse_id(id)?;
    let call = gate.get(Rule::Evaluation(id, ReadJob))?;
    match rest {
        [] => read(call, id).await,
        ["allocations"] => match call.state().evaluations().get(id) {
            Some(eval) => {
                allocations::of_job(&call, eval.job.clone(), move |_, it| it.template.eval == id)
                    .await
            }
            None => Ok(call.nothing()),
        },
        _ => Err(Error::no_route()),
    }
}

async fn read(call: Call, id: EvalId) -> Result<Response> {
    let index = |state: &State| {
        let eval = state.evaluations().get(id);
        eval.map_or(state.indexes().evaluations, |eval| eval.modify_index)
    };
    let reading = call.read(Topic::Evaluation(id), index).await?;
    let eval = reading.found("eval", reading.state.evaluations().get(id))?;
    let mut view = shown(&reading.state, eval);
    if call.flag("related")? {
        view.related_evals = related(&reading.state, eval);
    }
    Ok(call.answer(reading.index, &view))
}

/// Every evaluation that can be reached from this one through those before and after it.
fn related(state: &State, eval: &Evaluation) -> Vec<view::Evaluation> {
    let (mut seen, mut found) = (BTreeSet::from([eval.id]), Vec::new());
    let mut links = vec![eval.previous, eval.blocked];
    while let Some(link) = links.pop() {
        if let Some(next) = link
            .filter(|id| seen.insert(*id))
            .and_then(|id| state.evaluations().get(id))
        {
            links.extend([next.previous, next.blocked]);
            found.push(shown(state, next));
        }
    }
    found
}

/// Newest first.
pub(super) async fn of_job(call: Call, job: JobKey) -> Result<Response> {
    let index = |state: &State| {
        let newest = state
            .evaluations()
            .of_job(&job)
            .map(|eval| eval.modify_index)
            .max();
        newest.unwrap_or(state.indexes().evaluations)
    };
    let reading = call.read(Topic::JobEvaluations(job.clone()), index).await?;
    let rows = list::rows(move |state| {
        let mut evals: Vec<_> = state.evaluations().of_job(&job).collect();
        evals.sort_by_key(|eval| Reverse(eval.create_index));
        Box::new(evals.into_iter())
    });
    Ok(list::answer_whole(&call, reading, rows, shown))
}

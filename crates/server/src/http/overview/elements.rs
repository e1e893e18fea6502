//! The elements of an array as a map, whose size does not grow with the array's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use axum::response::Response;
use muster_model::allocation::Allocation;
use muster_model::job::Ranges;
use muster_state::{JobRecord, JobStatus, State};
use roaring::RoaringBitmap;
use serde_json::{Value, json};

use crate::http::call::Call;
use crate::http::{Error, Result};

const MAX_CELLS: u32 = 1000;
/// Of the elements that failed of one cause, only the first so many are named.
const MAX_NAMED: usize = 20;

pub(super) async fn map(call: Call) -> Result<Response> {
    let id = (call.text("job")).ok_or_else(|| Error::bad_request("job must name an array"))?;
    let (key, state) = (call.job_key(id), call.state());
    let from = call.parsed("from")?.unwrap_or(0);
    let to = call.parsed("to")?.unwrap_or(u32::MAX);
    if from >= to {
        return Err(Error::bad_request("from must be less than to"));
    }
    let index = state.index();
    let draw = move || {
        let record = state.job(&key).ok_or_else(|| Error::not_found("job"))?;
        map_of(&state, record, from..to)
            .ok_or_else(|| Error::bad_request(format!("job {:?} is not an array", key.id())))
    };
    Ok(call.answer(index, &call.compute(draw).await??))
}

/// `window` holds positions, which count an array's elements from 0.
fn map_of(state: &State, record: &JobRecord, window: Range<u32>) -> Option<Value> {
    let elements = record.elements.as_ref()?;
    let indexes = record.job().array.as_ref()?.indexes();
    let last_runs = last_runs(state, record);

    let unended = last_runs.iter().filter(|(_, run)| !run.has_ended());
    let running = unended
        .map(|(position, _)| *position)
        .collect::<RoaringBitmap>()
        & elements.open();
    let mut waiting = elements.open() - &running;
    let mut cancelled = union(elements.given_up().map(|(_, positions)| positions));
    // What a stopped job has left open will not run.
    if record.status == JobStatus::Dead {
        cancelled |= std::mem::take(&mut waiting);
    }
    let failed = union(elements.failed().values()) - &cancelled;
    let sets = [
        ("succeeded", elements.succeeded()),
        ("failed", &failed),
        ("cancelled", &cancelled),
        ("running", &running),
        ("waiting", &waiting),
    ];
    let counts = |positions: Range<u32>| -> BTreeMap<_, _> {
        let counts =
            (sets.iter()).map(|(word, set)| (*word, set.range_cardinality(positions.clone())));
        counts.filter(|(_, count)| *count > 0).collect()
    };

    let total = indexes.count();
    let (from, to) = (window.start.min(total), window.end.min(total));
    let mut step = 1;
    while (to - from).div_ceil(step) > MAX_CELLS {
        step *= 10;
    }
    let cells = (from..to).step_by(step as usize).map(|first| {
        let end = first.saturating_add(step).min(to);
        let mut cell = json!({
            "First": indexes.at(first),
            "Last": indexes.at(end - 1),
            "States": counts(first..end),
        });
        if step == 1 {
            let mut causes = elements.failed().iter();
            let cause = causes.find(|(_, positions)| positions.contains(first));
            cell["Cause"] = json!(cause.map(|(cause, _)| cause));
            cell["Allocation"] = json!(last_runs.get(&first).map(|run| run.id().to_string()));
        }
        cell
    });

    let mut causes = Vec::from_iter(elements.failed());
    causes.sort_by_key(|(_, positions)| Reverse(positions.len()));
    let causes = causes.into_iter().map(|(cause, positions)| {
        let named: RoaringBitmap = positions.iter().take(MAX_NAMED).collect();
        let example = (last_runs.iter()).find(|(position, _)| positions.contains(**position));
        json!({
            "Cause": cause,
            "Count": positions.len(),
            "Named": named.len(),
            "Indexes": Ranges(&indexes.select(&named)).to_string(),
            "Example": example.map(|(_, run)| run.id().to_string()),
        })
    });
    Some(json!({
        "Total": total,
        "States": counts(0..total),
        "Causes": Vec::from_iter(causes),
        "From": from,
        "To": to,
        "Step": step,
        "Cells": Vec::from_iter(cells),
    }))
}

/// The latest allocation that is still kept of each element, by its position.
fn last_runs<'a>(state: &'a State, record: &'a JobRecord) -> BTreeMap<u32, &'a Allocation> {
    let mut last = BTreeMap::<_, &Allocation>::new();
    let all = state.allocations().of_job(&record.key);
    for run in all.filter(|run| record.owns(run)) {
        let known = last.entry(run.index()).or_insert(run);
        if known.create_index < run.create_index {
            *known = run;
        }
    }
    last
}

fn union<'a>(sets: impl Iterator<Item = &'a RoaringBitmap>) -> RoaringBitmap {
    sets.fold(RoaringBitmap::new(), |all, set| all | set)
}

//! Batch work that has waited long enough for room in its own pool tries its other one. Each copy is
//! placed once, so it never runs in both.

use foldhash::HashSet;
use muster_engine::nodes::Filter;
use muster_engine::start::Round;
use muster_model::time::Timestamp;
use muster_state::{JobRecord, State, Step};

use super::starter::Starter;
use crate::translate::pools::request_in;
use crate::translate::{JobRequest, STATE};

/// When a job that has waited `since` then may overflow, if it ever may.
pub(crate) fn overflow_time(record: &JobRecord, since: Timestamp) -> Option<Timestamp> {
    let job = record.job();
    job.overflow_pool().map(|_| since + job.overflow_after())
}

/// `None` unless the time has come, and the request is not for that pool already.
fn overflow_pool<'a>(state: &'a State, request: &JobRequest, round: &Round<'_>) -> Option<&'a str> {
    let record = state.job(&request.shape.owner.key)?;
    let pool = record.job().overflow_pool()?;
    let is_there = (request.shape.filters).contains(&Filter::Pool(STATE, pool.to_owned()));
    (overflow_time(record, round.since)? <= round.ledger.now && !is_there).then_some(pool)
}

pub(super) fn start_copies(
    starter: &mut Starter,
    state: &State,
    (request, budget): (&mut JobRequest, &mut usize),
    round: &mut Round<'_>,
    step: &mut Step,
) {
    let Some(pool) = overflow_pool(state, request, round) else {
        return starter.start_copies(request, budget, round, step);
    };
    let (mut failed, starts) = (request.copies.clone(), step.starts.len());
    let mark = starter.attempt.mark();
    starter.start_copies(request, budget, round, step);
    let Some(at_home) = starter.attempt.take_back(mark) else {
        return;
    };
    let placed = step.starts[starts..].iter().flat_map(|starts| &starts.rows);
    let untried = request.copies.iter().map(|copy| copy.index);
    let others: HashSet<_> = placed.map(|row| row.index).chain(untried).collect();
    failed.retain(|copy| !others.contains(&copy.index));

    let mut moved = request_in(state, request, failed, pool);
    *budget = (*budget).max(1);
    starter.start_copies(&mut moved, budget, round, step);
    request.copies.append(&mut moved.copies);
    starter.attempt.wait_for_either(at_home);
}

pub(super) fn start_gang(
    starter: &mut Starter,
    state: &State,
    requests: Vec<JobRequest>,
    round: &mut Round<'_>,
    step: &mut Step,
) {
    let Some(pool) = (requests.first()).and_then(|first| overflow_pool(state, first, round)) else {
        return starter.start_gang(requests, round, step);
    };
    let moved =
        (requests.iter()).map(|request| request_in(state, request, request.copies.clone(), pool));
    let (moved, mark) = (moved.collect(), starter.attempt.mark());
    starter.start_gang(requests, round, step);
    if let Some(at_home) = starter.attempt.take_back(mark) {
        starter.start_gang(moved, round, step);
        starter.attempt.wait_for_either(at_home);
    }
}

//! Why work waits in a batch system, and what will become of work that may overflow.

use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::dispatch::Phase;
use muster_model::queue::report::{Blocker, Why};
use muster_model::time::Timestamp;
use muster_state::{JobRecord, State};

use super::Explainer;
use crate::jobs::overflow_time;
use crate::translate::Owner;
use crate::translate::pools::shape_in;

/// What the dispatcher says of the first of a job's runs that it holds but has not started.
pub(super) fn in_batch_system(state: &State, record: &JobRecord) -> Option<(String, String)> {
    let live = state.allocations().of_job(&record.key);
    let live = live.filter(|run| run.is_live() && state.partition(run.node()).is_some());
    let waiting = live.filter(|run| {
        let phase = state
            .dispatches()
            .of(run.id())
            .map(|dispatch| dispatch.phase);
        phase.is_none_or(|phase| phase < Phase::Running || phase == Phase::Suspended)
    });
    let first = waiting.min_by_key(|run| (run.template.group, run.index()))?;
    let said = state
        .dispatches()
        .of(first.id())
        .map(|dispatch| &dispatch.status);
    let held = first
        .progress()
        .hand_over
        .as_ref()
        .map(|hand_over| &hand_over.waiting);
    let said = said.into_iter().chain(held).find(|text| !text.is_empty());
    let reason = format!(
        "it is admitted to pool {:?}; {}",
        state.pool_of(first),
        said.map_or("it has yet to be submitted", String::as_str)
    );
    let remedy = format!("see muster alloc status {}", first.id().short());
    Some((reason, remedy))
}

/// Adds what the job's `overflow` will do about a wait that began at `since`.
pub(super) fn add_overflow(why: &mut Why, record: &JobRecord, since: Timestamp, now: Timestamp) {
    let (pool, time) = (record.job().overflow_pool(), overflow_time(record, since));
    let Some((pool, time)) = pool
        .zip(time)
        .filter(|_| why.blocker != Blocker::QueueLimit)
    else {
        return;
    };
    if time > now {
        why.remedy = format!(
            "wait, for it may overflow to pool {pool:?}; or {}",
            why.remedy
        );
        why.expected_start = Some(why.expected_start.map_or(time, |start| start.min(time)));
    } else {
        why.reason += "; neither of its pools has room";
    }
}

impl Explainer<'_> {
    /// For each unit that is queued in a batch system, given by rank: whether its overflow pool has room for it
    /// beside those before it that fit.
    pub fn has_room_to_overflow(&self, units: &[Vec<Arc<Allocation>>]) -> Vec<bool> {
        let parts_of = |members: &Vec<Arc<Allocation>>| {
            let groups = members.chunk_by(|one, other| one.template.group == other.template.group);
            let parts = groups.filter_map(|copies| {
                let (first, pool) = (&copies[0], copies[0].job().overflow_pool()?);
                let origin = (
                    &Owner::of_template(&first.template),
                    first.job(),
                    first.template.group,
                );
                let shape = shape_in(self.state, origin, first.index(), pool);
                Some((shape.for_engine().clone(), copies.len()))
            });
            parts.collect()
        };
        let units: Vec<_> = units.iter().map(parts_of).collect();
        self.present_view().has_room_for(&units)
    }
}

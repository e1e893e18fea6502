//! Why work waits in a batch system, and what will become of work that may overflow.

use std::sync::Arc;

use muster_engine::explain::Move;
use muster_engine::workload::Shape;
use muster_model::allocation::Allocation;
use muster_model::dispatch::Phase;
use muster_model::queue::report::{Blocker, Why};
use muster_model::time::Timestamp;
use muster_state::{JobRecord, State};

use super::Explainer;
use crate::jobs::overflow_time;
use crate::translate::pools::shape_in;
use crate::translate::{GroupShape, Owner, is_for_pod};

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
    let remedy = match () {
        () if reason.contains("exceeded quota") && reason.contains("count/pods") => {
            "raise that ResourceQuota, or delete ended pods by purging their jobs: muster job stop -purge JOB".into()
        }
        () if reason.contains("exceeded quota") => "wait for other pods to end, or raise that ResourceQuota".into(),
        () if reason.contains(" ineligible (") => "make the node eligible: muster node eligibility -enable NODE".into(),
        () => format!("see muster alloc status {}", first.id().short()),
    };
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
    /// For each unit that is queued in another system, given by rank: whether its job's other pool has room for it
    /// beside those before it that fit.
    pub fn has_room_to_move(&self, units: &[Vec<Arc<Allocation>>]) -> Vec<bool> {
        let move_of = |members: &Vec<Arc<Allocation>>| {
            let groups = members.chunk_by(|one, other| one.template.group == other.template.group);
            let parts =
                groups.filter_map(|copies| Some((self.shape_elsewhere(&copies[0])?, copies.len())));
            Move {
                parts: parts.collect(),
                needs_admission: members
                    .iter()
                    .any(|member| is_for_pod(&member.template.demand)),
            }
        };
        let units: Vec<_> = units.iter().map(move_of).collect();
        self.present_view().has_room_for(&units)
    }

    fn shape_elsewhere(&self, run: &Allocation) -> Option<Arc<Shape>> {
        let (pool, owner) = (
            self.state.other_pool_of(run)?,
            Owner::of_template(&run.template),
        );
        let (job, group) = (run.job(), run.template.group);
        let Some(pods) = self.pods.named(pool) else {
            return Some(
                shape_in(self.state, (&owner, job, group), run.index(), pool)
                    .for_engine()
                    .clone(),
            );
        };
        let mhz_per_core = self.state.queues().settings.mhz_per_core;
        let counted = GroupShape::for_partition(&owner, job, group, pool, mhz_per_core);
        Some(Arc::new(pods.shape_like(&counted.template)))
    }
}

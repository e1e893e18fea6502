//! Work that is not placed by its own shape in its own pool: that for a batch system, which picks the
//! nodes itself, and that which has overflowed.

use std::collections::VecDeque;
use std::sync::Arc;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::job::{Job, TaskGroup};
use muster_model::node::DEFAULT_HOST_NETWORK;
use muster_model::resources::Resource;
use muster_state::State;

use crate::ask::{Ask, Wish};
use crate::fleet::{Filter, Fleet};
use crate::place::Unit;
use crate::queues::{Amounts, Measure, needs_admission};
use crate::reconcile::{InPlace, Reconciled};
use crate::shape::Shape;

fn is_batch_pool(state: &State, pool: &str) -> bool {
    state.dispatches().system_of_pool(pool).is_some()
}

/// Whether a job's own pool is a batch system's.
pub(crate) fn is_dispatched(state: &State, job: &Job) -> bool {
    is_batch_pool(state, job.pool())
}

/// No room is reserved for such a unit: when runs start and end there is not muster's to plan.
pub(crate) fn is_for_batch_system(unit: &Unit, fleet: &mut Fleet) -> bool {
    let Some(part) = unit.parts.first() else {
        return false;
    };
    let slot = fleet.feasible(&part.need.shape.filters).slots.minimum();
    slot.is_some_and(|slot| fleet.node(slot).fingerprint.partition.is_some())
}

/// The shape of the copy numbered `index`, in any pool.
pub(crate) fn shape_in(state: &State, like: &Shape, index: u32, pool: &str) -> Arc<Shape> {
    let mut shape = Shape::of_copy(&like.job, like.group, index);
    let in_pool = Filter::Pool(pool.to_owned());
    if !is_batch_pool(state, pool) {
        shape.filters.retain(|it| !matches!(it, Filter::Pool(_)));
        shape.filters.insert(0, in_pool);
        return Arc::new(shape);
    }
    // A stand-in has only quantities, and a shared file system in place of disks.
    let mhz_per_core = state.queues().settings.mhz_per_core;
    let size = Amounts::of_copy(shape.task_group(), &shape.demand, mhz_per_core);
    let kept = [Resource::CPU, Resource::MEMORY].map(|it| (it.clone(), shape.demand.get(&it)));
    let counted = [
        (Resource::VCORE, Measure::Vcore),
        (Resource::GPU, Measure::Gpu),
    ]
    .map(|(resource, it)| (resource, size[it].try_into().unwrap_or(i64::MAX)));
    shape.demand = kept.into_iter().chain(counted).collect();
    shape.filters = vec![in_pool];
    shape.cores.clear();
    shape.devices.clear();
    shape.distinct.clear();
    shape.affinities.clear();
    shape.spreads.clear();
    for ask in &mut shape.ports {
        ask.port.host_network = DEFAULT_HOST_NETWORK.to_owned();
        ask.port.ignore_collision = ask.port.number() != 0;
    }
    Arc::new(shape)
}

pub(crate) fn ask_in(state: &State, like: &Ask, copies: VecDeque<Wish>, pool: &str) -> Ask {
    let index = copies.front().map_or(0, |wish| wish.index);
    Ask {
        shape: shape_in(state, &like.shape, index, pool),
        copies,
        ..*like
    }
}

/// Whether it takes the place of a run that waited too long in a batch system's own queue.
fn was_withdrawn(wish: &Wish) -> bool {
    let previous = wish.succeeds.as_ref().map(|it| &it.previous);
    previous.is_some_and(|it| it.progress().stop == Some(StopReason::Overflowed))
}

/// Gives what a reconcile asks for the shapes of the pools that it is for.
pub(crate) fn adapt(reconciled: &mut Reconciled, job: &Job, state: &State) {
    if !is_dispatched(state, job) && job.overflow_pool().is_none() {
        return;
    }
    let asks = std::mem::take(&mut reconciled.gang.asks);
    let moves_whole = job.is_gang() && asks.iter().flat_map(|it| &it.copies).any(was_withdrawn);
    let other = job.overflow_pool().unwrap_or(job.pool());
    for mut ask in asks {
        let (moved, staying): (VecDeque<_>, _) =
            (ask.copies.drain(..)).partition(|wish| moves_whole || was_withdrawn(wish));
        for (copies, pool) in [(moved, other), (staying, job.pool())] {
            if !copies.is_empty() {
                (reconciled.gang.asks).push_back(ask_in(state, &ask, copies, pool));
            }
        }
    }
    // An update in place has to leave the demand as it is.
    let is_plain = |update: &mut InPlace| update.placed_as.is_none();
    let plain: Vec<_> = reconciled.in_place.extract_if(.., is_plain).collect();
    for update in plain {
        let pool_of = |id: &_| {
            let allocation = state.allocations().get(*id);
            allocation.map_or(job.pool(), |it| state.pool_of(it))
        };
        let (home, away): (Vec<_>, _) = update.ids.iter().partition(|id| pool_of(id) == job.pool());
        for (ids, pool) in [(home, job.pool()), (away, other)] {
            if !ids.is_empty() {
                reconciled.in_place.push(InPlace {
                    shape: shape_in(state, &update.shape, 0, pool),
                    deployment: update.deployment,
                    placed_as: None,
                    ids,
                });
            }
        }
    }
}

/// Compares what a batch system is told once, when a run is submitted.
pub(crate) fn is_same_request(allocation: &Allocation, job: &Job, group: &TaskGroup) -> bool {
    let old = allocation.job();
    old.hpc_options() == job.hpc_options()
        && old.hpc_project() == job.hpc_project()
        && old.hpc_gpu_type() == job.hpc_gpu_type()
        && allocation.group().max_run_duration == group.max_run_duration
}

/// Whether a run of an earlier version may carry on as one of `shape`. `None` for an ordinary run on
/// its way to an ordinary pool.
pub(crate) fn carries_on(state: &State, allocation: &Allocation, shape: &Shape) -> Option<bool> {
    let (old, new, pool) = (allocation.job(), &shape.job, state.pool_of(allocation));
    let is_in_batch_system = state.partition(allocation.node()).is_some();
    (is_in_batch_system || pool != old.pool()).then_some(())?;
    let (group, old_group) = (shape.task_group(), allocation.group());
    Some(
        (new.pool() == pool || new.overflow_pool() == Some(pool))
            && (!is_in_batch_system || is_same_request(allocation, new, group))
            && allocation.template.roster.is_none()
            && !group.needs_replacement(old, old_group, new)
            && !needs_admission(old, new),
    )
}

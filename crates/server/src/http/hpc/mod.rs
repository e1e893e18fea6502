//! `/v1/hpc`, and what the other routes do differently for batch systems. All but the files come from
//! the state and from the last sample, so no request waits for a batch system.

pub(super) mod admission;
pub(super) mod files;
pub(super) mod machines;

use axum::http::StatusCode;
use axum::response::Response;
use muster_api::view;
use muster_backend::Sample;
use muster_model::acl::Level;
use muster_model::dispatch::Phase;
use muster_model::inventory::{BatchPool, Inventory, Size};
use muster_state::State;

use super::call::Call;
use super::gate::Gate;
use super::{Error, Result};
use crate::access::Rule;

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    let call = gate.get(Rule::Node(Level::Read))?;
    let state = call.state();
    match rest {
        [] => Ok(call.json(&systems(&call, &state))),
        [name, "nodes"] => Ok(call.json(&nodes(&sample(&call, name)?, &state))),
        [name, "jobs"] => Ok(call.json(&sample(&call, name)?.inventory.other_jobs)),
        _ => Err(Error::no_route()),
    }
}

fn sample<'a>(call: &'a Call, name: &str) -> Result<Sample<'a>> {
    let config = &call.api.config;
    (config.backends.dispatcher(name)).ok_or_else(|| Error::not_found("batch system"))?;
    let sample = config.backends.samples().find(|it| it.name == name);
    sample.ok_or_else(|| Error::new(StatusCode::SERVICE_UNAVAILABLE, not_ready(call, name)))
}

fn not_ready(call: &Call, name: &str) -> String {
    let dispatcher = call.api.config.backends.dispatcher(name);
    let why = dispatcher.and_then(|dispatcher| dispatcher.trouble());
    let why = why.as_deref().unwrap_or("it has yet to be sampled");
    format!("the batch system {name:?} is not ready: {why}")
}

fn systems(call: &Call, state: &State) -> Vec<view::BatchSystem> {
    let systems = call.api.config.backends.dispatchers.iter().map(|system| {
        let inventory = system.inventory();
        let pools = inventory
            .iter()
            .flat_map(|inventory| (inventory.pools.iter()).map(|it| pool(it, inventory, state)));
        view::BatchSystem {
            name: system.name().to_owned(),
            kind: system.kind().to_owned(),
            trouble: system.trouble().unwrap_or_default(),
            sample_time: inventory.as_ref().map(|it| it.sampled),
            pools: pools.collect(),
        }
    });
    systems.collect()
}

fn pool(pool: &BatchPool, inventory: &Inventory, state: &State) -> view::BatchPool {
    let machines = || inventory.machines_in(&pool.partition);
    let in_service = || machines().filter(|it| it.in_service);
    let slots = |size: Size| pool.slot_kind.slots_in(&size);
    let mut shown = view::BatchPool {
        name: pool.name.clone(),
        partition: pool.partition.clone(),
        description: pool.description.clone(),
        is_virtual: pool.is_virtual,
        default_compute: inventory.compute_pool == pool.name,
        default_auxiliary: inventory.auxiliary_pool == pool.name,
        nodes: machines().count() as u64,
        nodes_in_service: in_service().count() as u64,
        slot_kind: pool.slot_kind.to_string(),
        slots: slots(in_service().map(|it| it.total).sum()),
        slots_used: slots(in_service().map(|it| it.used).sum()),
        ..view::BatchPool::default()
    };
    for record in state.dispatches().all().filter(|it| it.pool == pool.name) {
        match record.phase {
            Phase::Submitting | Phase::Queued => shown.queued += 1,
            Phase::Ended => (),
            _ => shown.running += 1,
        }
    }
    let is_beside = |name: &str| {
        inventory
            .pool(name)
            .is_some_and(|it| it.partition == pool.partition)
    };
    for job in inventory.other_jobs.iter().filter(|it| is_beside(&it.pool)) {
        match job.queued {
            true => shown.others_queued += 1,
            false => shown.others_running += 1,
        }
    }
    shown
}

fn nodes(sample: &Sample<'_>, state: &State) -> Vec<view::BatchNode> {
    let nodes = sample
        .inventory
        .machines
        .iter()
        .map(|machine| view::BatchNode {
            id: sample.id_of(machine).to_string(),
            pools: sample
                .pools_of(machine)
                .into_iter()
                .map(Into::into)
                .collect(),
            excluded: sample.is_excluded(machine, state),
            machine: machine.clone(),
        });
    nodes.collect()
}

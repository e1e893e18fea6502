//! A batch system's machines among the nodes.

use std::sync::Arc;

use muster_backend::{Sample, as_shown};
use muster_model::allocation::Allocation;
use muster_model::id::NodeId;
use muster_model::inventory::Machine;
use muster_model::node::Node;
use muster_model::pool::ALL_POOLS;
use muster_state::{Command, DispatchCommand, State};

use crate::Config;
use crate::http::call::Call;
use crate::http::{Error, Result};

/// The state whose nodes are to be listed: those of one pool, or with `None` all. A partition is found
/// only by its id, or by a prefix of that.
pub(in crate::http) async fn listed(
    call: &Call,
    state: Arc<State>,
    pool: Option<&str>,
    by_prefix: bool,
) -> Result<Arc<State>> {
    if state.dispatches().systems().next().is_none() {
        return Ok(state);
    }
    let (config, pool) = (call.api.config.clone(), pool.map(str::to_owned));
    call.compute(move || {
        let partitions = state.partitions().filter(|_| by_prefix && pool.is_none());
        let mut shown: Vec<_> = partitions.map(|(node, _)| as_shown(node, &state)).collect();
        for sample in config
            .backends
            .samples()
            .filter(|_| pool.as_deref() != Some(ALL_POOLS))
        {
            let pool = pool.as_deref();
            let machines = sample.inventory.machines.iter();
            let members =
                machines.filter(|it| pool.is_none_or(|pool| sample.pools_of(it).contains(&pool)));
            shown.extend(members.map(|it| Arc::new(sample.node(it, pool, &state))));
        }
        Arc::new(state.showing(shown))
    })
    .await
}

fn with_machine<T>(
    config: &Config,
    state: &State,
    id: NodeId,
    use_it: impl Fn(&Sample<'_>, &Machine) -> T,
) -> Option<T> {
    let mut samples = config
        .backends
        .samples()
        .filter(|_| state.node(id).is_none());
    samples.find_map(|sample| Some(use_it(&sample, sample.machine(id)?)))
}

/// One of the state's, or a machine.
pub(in crate::http) fn node(config: &Config, state: &State, id: NodeId) -> Option<Arc<Node>> {
    let machine = || with_machine(config, state, id, |sample, it| sample.node(it, None, state));
    let own = state.node(id).map(|node| as_shown(node, state));
    own.or_else(|| machine().map(Arc::new))
}

/// The names of the system and the machine, if `id` is a machine's.
pub(in crate::http) fn names(
    config: &Config,
    state: &State,
    id: NodeId,
) -> Option<(String, String)> {
    with_machine(config, state, id, |sample, it| {
        (sample.name.to_owned(), it.name.clone())
    })
}

/// Those of the batch system's jobs that were given the machine.
pub(in crate::http) fn allocations(
    state: &State,
    (system, machine): (String, String),
) -> impl Iterator<Item = &Arc<Allocation>> {
    let all = state.dispatches().all();
    let there = all.filter(move |it| it.system == system && it.machines.contains(&machine));
    let members = there.flat_map(|record| &record.allocations);
    members.filter_map(|id| state.allocations().get(*id))
}

/// What a command about a node comes to, if that is a machine.
pub(in crate::http) fn translate(call: &Call, id: NodeId, command: Command) -> Result<Command> {
    let config = &call.api.config;
    let Some((system, machine)) = names(config, &call.state(), id) else {
        return Ok(command);
    };
    let batch_system = config.backends.dispatcher(&system);
    let kind = batch_system.map_or("", |it| it.kind());
    let problem = match command {
        Command::SetEligibility { eligible, .. } => {
            match batch_system
                .and_then(|it| it.cannot_exclude())
                .filter(|_| !eligible)
            {
                Some(why) => format!("node {machine:?} cannot be excluded: {why}"),
                None => {
                    return Ok(Command::Dispatch(Box::new(DispatchCommand::Exclude {
                        system,
                        machine,
                        excluded: !eligible,
                    })));
                }
            }
        }
        Command::DisableDevice { .. } => format!(
            "{kind} picks the GPUs of node {machine:?} and has no switch for a single one; \
             node eligibility excludes the whole node"
        ),
        _ => format!(
            "node {machine:?} belongs to {kind}, and muster can only keep new jobs off it, \
             with node eligibility"
        ),
    };
    Err(Error::bad_request(problem))
}

//! How full nodes and pools are, in the units of queues: muster's own, and other systems'.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use axum::response::Response;
use muster_backend::Sample;
use muster_model::allocation::Allocation;
use muster_model::id::NodeId;
use muster_model::inventory::{Machine, Size};
use muster_model::job::WHOLE_DEVICE;
use muster_model::node::{Node, NodeStatus};
use muster_model::resources::{GPU_KIND, Resource};
use muster_scheduler::Planner;
use muster_state::State;
use serde::Serialize;

use super::survey;
use crate::http::Result;
use crate::http::call::Call;
use crate::http::queues::ask;

#[derive(Clone, Copy, Default, Serialize)]
struct Amounts {
    vcore: i64,
    memory: i64,
    gpu: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NodeLoad {
    /// `None` for a node that no other route knows.
    #[serde(rename = "ID")]
    id: Option<NodeId>,
    name: String,
    pool: String,
    /// Such as `Slurm`; `None` for muster's own.
    system: Option<String>,
    state: &'static str,
    /// `None` where the system does not say.
    runs: Option<usize>,
    used: Amounts,
    capacity: Amounts,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct PoolLoad {
    name: String,
    system: Option<String>,
    /// How many nodes are in each.
    states: BTreeMap<&'static str, usize>,
    /// Both without the nodes that are down.
    used: Amounts,
    capacity: Amounts,
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        self.vcore = self.vcore.saturating_add(more.vcore);
        self.memory = self.memory.saturating_add(more.memory);
        self.gpu = self.gpu.saturating_add(more.gpu);
    }
}

impl Amounts {
    fn new(state: &State, mhz: i64, mebibytes: i64, gpu: i64) -> Self {
        let mhz_per_core = state.queues().settings.mhz_per_core;
        Self {
            vcore: mhz.saturating_mul(1000) / mhz_per_core.max(1),
            memory: mebibytes.saturating_mul(1 << 20),
            gpu,
        }
    }

    fn of_size(size: Size) -> Self {
        let times =
            |count: u64, unit| i64::try_from(count.saturating_mul(unit)).unwrap_or(i64::MAX);
        Self {
            vcore: times(size.cpus, 1000),
            memory: times(size.memory_mb, 1 << 20),
            gpu: times(size.gpus, WHOLE_DEVICE.into()),
        }
    }

    /// Kubernetes nodes count in these units already.
    fn of_pods(amount: impl Fn(&Resource) -> i64) -> Self {
        let [vcore, memory, gpu] =
            [Resource::CPU, Resource::MEMORY, Resource::GPU].map(|it| amount(&it));
        Self { vcore, memory, gpu }
    }

    fn of_run(state: &State, run: &Allocation) -> Self {
        let (demand, grant) = (&run.template.demand, run.grant());
        let gpus = grant.devices.iter().filter(|it| it.model.kind == GPU_KIND);
        let shares = gpus.flat_map(|it| it.instances.iter().map(|_| i64::from(it.share())));
        let mhz = demand.get(&Resource::CPU).saturating_add(grant.core_mhz());
        Self::new(state, mhz, demand.get(&Resource::MEMORY), shares.sum())
    }

    fn of_node(state: &State, node: &Node) -> Self {
        let node = &node.fingerprint;
        let gpus = node.devices.iter().filter(|it| it.model.kind == GPU_KIND);
        let healthy = gpus.flat_map(|it| &it.instances).filter(|it| it.healthy);
        let [mhz, mebibytes] = [Resource::CPU, Resource::MEMORY].map(|it| node.usable(&it));
        let thousandths = healthy.map(|_| i64::from(WHOLE_DEVICE)).sum();
        Self::new(state, mhz, mebibytes, thousandths)
    }
}

fn own_load(state: &State, node: &Arc<Node>) -> NodeLoad {
    let (mut runs, mut used) = (0, Amounts::default());
    let charged = state.allocations().on_node(node.id());
    for run in charged.filter(|it| it.is_charged()) {
        runs += 1;
        used += Amounts::of_run(state, run);
    }
    NodeLoad {
        id: Some(node.id()),
        system: None,
        name: node.fingerprint.name.clone(),
        pool: node.fingerprint.pool.clone(),
        state: match node.status {
            NodeStatus::Ready if node.drain.is_some() => "draining",
            NodeStatus::Ready if !node.takes_work() => "ineligible",
            status => status.as_str(),
        },
        runs: Some(runs),
        used,
        capacity: Amounts::of_node(state, &node.as_scheduled()),
    }
}

/// A machine is shown in the first of its pools only, so that it counts once.
fn machine_load(state: &State, sample: &Sample<'_>, machine: &Machine) -> NodeLoad {
    let pools = sample.pools_of(machine);
    NodeLoad {
        id: Some(sample.id_of(machine)),
        name: machine.name.clone(),
        pool: pools.first().copied().unwrap_or(sample.name).to_owned(),
        system: Some(sample.system.kind().to_owned()),
        state: match machine.in_service {
            true if sample.is_excluded(machine, state) => "ineligible",
            true => NodeStatus::Ready.as_str(),
            false => NodeStatus::Down.as_str(),
        },
        runs: None,
        used: Amounts::of_size(machine.used),
        capacity: Amounts::of_size(machine.total),
    }
}

fn pod_loads(planner: &mut Planner) -> Vec<NodeLoad> {
    let loads = planner
        .explainer()
        .pod_node_loads()
        .into_iter()
        .map(|load| {
            let node = &load.node;
            NodeLoad {
                id: None,
                name: node.name.clone(),
                pool: node.pool.clone(),
                system: Some("Kubernetes".to_owned()),
                state: match node.traits.as_ref().is_some_and(|it| it.cordoned) {
                    true => "ineligible",
                    false => NodeStatus::Ready.as_str(),
                },
                runs: Some(load.runs),
                used: Amounts::of_pods(|it| load.used.get(it).copied().unwrap_or(0)),
                capacity: Amounts::of_pods(|it| node.total.get(it)),
            }
        });
    loads.collect()
}

/// Answers with what `work` makes of the nodes whose ids start with the call's `prefix`.
async fn survey_loads<T: Serialize + Send + 'static>(
    call: &Call,
    work: fn(Vec<NodeLoad>) -> T,
) -> Result<Response> {
    let (config, ids) = (call.api.config.clone(), NodeId::with_prefix(call.prefix()));
    let mut loads = match call.prefix().is_empty() && !config.backends.binders.is_empty() {
        true => ask(call, pod_loads).await?,
        false => Vec::new(),
    };
    survey(call, move |state, _| {
        let nodes = ids.clone().into_iter().flat_map(|ids| state.nodes(ids));
        let own = nodes.filter(|it| it.fingerprint.partition.is_none());
        loads.extend(own.map(|it| own_load(state, it)));
        for sample in config.backends.samples() {
            let is_wanted = |it: &&Machine| {
                ids.as_ref()
                    .is_some_and(|ids| ids.contains(&sample.id_of(it)))
            };
            let machines = sample.inventory.machines.iter().filter(is_wanted);
            loads.extend(machines.map(|it| machine_load(state, &sample, it)));
        }
        work(loads)
    })
    .await
}

pub(super) async fn list(call: Call) -> Result<Response> {
    survey_loads(&call, |mut loads| {
        loads.sort_by(|a, b| (&a.pool, &a.name).cmp(&(&b.pool, &b.name)));
        loads
    })
    .await
}

pub(super) async fn pools(call: Call) -> Result<Response> {
    survey_loads(&call, |loads| {
        let mut pools = BTreeMap::<String, PoolLoad>::new();
        for node in loads {
            let pool = pools.entry(node.pool.clone()).or_default();
            (pool.name, pool.system) = (node.pool, node.system);
            *pool.states.entry(node.state).or_default() += 1;
            if node.state != NodeStatus::Down.as_str() {
                pool.used += node.used;
                pool.capacity += node.capacity;
            }
        }
        Vec::from_iter(pools.into_values())
    })
    .await
}

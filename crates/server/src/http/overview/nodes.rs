//! How full nodes and pools are, in the units of queues.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use axum::response::Response;
use muster_model::allocation::Allocation;
use muster_model::id::NodeId;
use muster_model::job::WHOLE_DEVICE;
use muster_model::node::{Node, NodeStatus};
use muster_model::resources::{GPU_KIND, Resource};
use muster_state::State;
use serde::Serialize;

use super::survey;
use crate::http::Result;
use crate::http::call::Call;

#[derive(Clone, Copy, Default, Serialize)]
struct Amounts {
    vcore: i64,
    memory: i64,
    gpu: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NodeLoad {
    #[serde(rename = "ID")]
    id: String,
    name: String,
    pool: String,
    state: &'static str,
    runs: usize,
    used: Amounts,
    capacity: Amounts,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct PoolLoad {
    name: String,
    /// How many nodes are in each.
    states: BTreeMap<&'static str, usize>,
    runs: usize,
    used: Amounts,
    /// Without the nodes that are down.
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

fn load(state: &State, node: &Node) -> NodeLoad {
    let (mut runs, mut used) = (0, Amounts::default());
    let charged = state.allocations().on_node(node.id());
    for run in charged.filter(|it| it.is_charged()) {
        runs += 1;
        used += Amounts::of_run(state, run);
    }
    NodeLoad {
        id: node.id().to_string(),
        name: node.fingerprint.name.clone(),
        pool: node.fingerprint.pool.clone(),
        state: match node.status {
            NodeStatus::Ready if node.drain.is_some() => "draining",
            NodeStatus::Ready if !node.eligible => "ineligible",
            status => status.as_str(),
        },
        runs,
        used,
        capacity: Amounts::of_node(state, node),
    }
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let ids = NodeId::with_prefix(call.prefix());
    survey(&call, move |state, _| {
        let nodes = ids.into_iter().flat_map(|ids| state.nodes(ids));
        let mut loads: Vec<_> = nodes.map(|it| load(state, it)).collect();
        loads.sort_by(|a, b| (&a.pool, &a.name).cmp(&(&b.pool, &b.name)));
        loads
    })
    .await
}

pub(super) async fn pools(call: Call) -> Result<Response> {
    survey(&call, |state, _| {
        let mut pools = BTreeMap::<String, PoolLoad>::new();
        for node in state.nodes(..).map(|it| load(state, it)) {
            let pool = pools.entry(node.pool.clone()).or_default();
            pool.name = node.pool;
            *pool.states.entry(node.state).or_default() += 1;
            pool.runs += node.runs;
            pool.used += node.used;
            if node.state != NodeStatus::Down.as_str() {
                pool.capacity += node.capacity;
            }
        }
        Vec::from_iter(pools.into_values())
    })
    .await
}

//! What the node and pool commands add about batch systems.

use std::collections::HashMap;

use muster_api::client::Client;
use muster_api::view::{BatchNode, BatchPool, BatchSystem, NodeStub};
use muster_model::inventory::OtherJob;

use crate::output::units::{Detail, date, mebibytes, relative};
use crate::output::{Pairs, Table, heading, row};
use crate::tables;

/// None if the server does not tell, as Nomad does not, or not to this token.
async fn systems(client: &Client) -> Vec<BatchSystem> {
    client.batch_systems().await.unwrap_or_default()
}

async fn find_pool(client: &Client, name: &str) -> Option<(BatchSystem, BatchPool)> {
    systems(client).await.into_iter().find_map(|system| {
        let pool = system.pools.iter().find(|it| it.name == name)?.clone();
        Some((system, pool))
    })
}

/// The machines of all batch systems that have been sampled.
pub(super) async fn machines(client: &Client) -> Vec<BatchNode> {
    let mut all = Vec::new();
    for system in systems(client).await {
        all.extend(client.batch_nodes(&system.name).await.unwrap_or_default());
    }
    all
}

fn health(system: &BatchSystem) -> String {
    let sampled = system
        .sample_time
        .map(|it| format!("sampled {}", relative(it)));
    let sampled = sampled.unwrap_or_else(|| "not ready".to_owned());
    match system.trouble.as_str() {
        "" => sampled,
        trouble => format!("{sampled}; {trouble}"),
    }
}

fn default_for(pool: &BatchPool) -> String {
    let uses = [
        ("compute", pool.default_compute),
        ("auxiliary", pool.default_auxiliary),
    ];
    let uses: Vec<_> = uses.into_iter().filter(|it| it.1).map(|it| it.0).collect();
    uses.join(",")
}

fn slots(pool: &BatchPool) -> String {
    format!("{}/{} {}", pool.slots_used, pool.slots, pool.slot_kind)
}

fn with_others(own: u64, others: u64) -> String {
    format!("{} ({own} muster's)", own + others)
}

pub(super) async fn print_pools(client: &Client) {
    for system in systems(client).await {
        heading(&format!(
            "{} {:?} ({})",
            system.kind,
            system.name,
            health(&system)
        ));
        let rows = system.pools.iter().map(|pool| {
            row![
                pool.name,
                pool.partition,
                default_for(pool),
                format!("{}/{}", pool.nodes_in_service, pool.nodes),
                slots(pool),
                with_others(pool.queued, pool.others_queued),
                with_others(pool.running, pool.others_running),
            ]
        });
        let header = "Pool|Partition|Default For|Nodes in Service|Slots Used|Queued|Running";
        Table::new(header, rows).print_or("No partitions are known");
    }
}

pub(super) async fn print_pool(client: &Client, name: &str) {
    let Some((system, pool)) = find_pool(client, name).await else {
        return;
    };
    heading(&format!("{} {:?}", system.kind, system.name));
    Pairs::default()
        .with("Health", health(&system))
        .with("Partition", &pool.partition)
        .with("Virtual", pool.is_virtual)
        .optional("Default For", Some(default_for(&pool)))
        .with(
            "Nodes in Service",
            format!("{}/{}", pool.nodes_in_service, pool.nodes),
        )
        .with("Slots Used", slots(&pool))
        .with("Queued", with_others(pool.queued, pool.others_queued))
        .with("Running", with_others(pool.running, pool.others_running))
        .print();
}

/// Those in the pool's partition.
pub(super) async fn print_other_jobs(client: &Client, name: &str) {
    let Some((system, pool)) = find_pool(client, name).await else {
        return;
    };
    let is_beside = |job: &&OtherJob| {
        let mut pools = system.pools.iter();
        pools.any(|it| it.name == job.pool && it.partition == pool.partition)
    };
    let jobs = client.other_jobs(&system.name).await.unwrap_or_default();
    let rows = jobs.iter().filter(is_beside).map(|job| {
        row![
            job.id,
            job.name,
            job.user,
            job.state,
            job.slots,
            date(job.submit_time)
        ]
    });
    heading(&format!("Other Jobs in {}", system.kind));
    Table::new("ID|Name|User|State|Slots|Submit Date", rows).print_or("No jobs");
}

/// The table of nodes, with the state and use of those that are a batch system's.
pub(super) async fn node_table(client: &Client, nodes: &[NodeStub], detail: Detail) -> Table {
    let (table, machines) = (tables::nodes(nodes, detail), machines(client).await);
    let by_id: HashMap<_, _> = machines.iter().map(|it| (&it.id, it)).collect();
    let column = |show: fn(&BatchNode) -> String| {
        let machines = nodes.iter().map(|node| by_id.get(&node.id));
        machines.map(move |it| it.map_or_else(String::new, |it| show(it)))
    };
    if nodes.iter().all(|node| !by_id.contains_key(&node.id)) {
        return table;
    }
    table
        .with_column("Batch State", column(|it| it.machine.state.clone()))
        .with_column("CPUs Used", column(cpus))
        .with_column("GPUs Used", column(gpus))
}

fn cpus(node: &BatchNode) -> String {
    format!("{}/{}", node.machine.used.cpus, node.machine.total.cpus)
}

fn gpus(node: &BatchNode) -> String {
    format!("{}/{}", node.machine.used.gpus, node.machine.total.gpus)
}

pub(super) fn print_machine(node: &BatchNode) {
    let machine = &node.machine;
    let memory = |mb: u64| mebibytes(mb.try_into().unwrap_or(i64::MAX));
    let busy: Vec<_> = machine.busy_gpus.iter().map(u32::to_string).collect();
    heading("In Its Batch System");
    Pairs::default()
        .with("State", &machine.state)
        .optional("Reason", Some(&machine.reason))
        .with("Pools", node.pools.join(","))
        .with("CPUs Used", cpus(node))
        .with(
            "Memory Used",
            format!(
                "{}/{}",
                memory(machine.used.memory_mb),
                memory(machine.total.memory_mb)
            ),
        )
        .optional("GPUs Used", (machine.total.gpus > 0).then(|| gpus(node)))
        .optional("GPU Type", Some(&machine.gpu_type))
        .optional("Busy GPUs", Some(busy.join(",")))
        .print();
}

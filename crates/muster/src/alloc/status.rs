//! `muster alloc status`.

use std::collections::BTreeSet;

use clap::Args;
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{
    Allocation, AllocationUsage, BatchJob, Metrics, Network, Port, TaskResources, TaskState,
    TaskUsage,
};
use muster_model::job::TaskGroup;

use crate::listing::{Format, Listing};
use crate::output::units::{Detail, bytes, date, host_and_port, mebibytes, relative};
use crate::output::{Pairs, Table, heading, row, say};
use crate::{lookup, tables};

#[derive(Args, Default)]
pub(crate) struct Status {
    /// The allocation's id, or a prefix of it; without it, the allocations are listed
    id: Option<String>,
    /// Show one line for each task
    #[arg(long)]
    short: bool,
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    detail: Detail,
}

impl Status {
    pub(crate) fn of(id: String, format: Format, detail: Detail) -> Self {
        Self {
            id: Some(id),
            short: false,
            listing: format.into(),
            detail,
        }
    }

    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let Some(prefix) = &self.id else {
            let print = |found: Vec<_>| {
                tables::allocations(&found, self.detail).print_or("No allocations placed")
            };
            return self.listing.show(client.allocations(), print).await;
        };
        let (client, found) = lookup::allocation(client, prefix).await?;
        if self.listing.format.is_data() {
            return self
                .listing
                .format
                .print(&client.allocation(&found.id).raw().await?);
        }
        let allocation = client.allocation(&found.id).await?;
        let reschedule = reschedule_time(&client, &allocation).await;
        basics(&allocation, self.detail)
            .optional("Reschedule Eligibility", reschedule)
            .print();
        if let Some(job) = &allocation.stub.batch_job {
            print_batch_job(job);
        }
        super::disks::print_kept(&allocation.stub, self.detail);
        if self.short {
            heading("Tasks");
            tasks_table(&allocation).print();
            return Ok(());
        }
        print_addresses(&allocation);
        let mut used = AllocationUsage::default();
        if !allocation.stub.has_ended() && allocation.stub.batch_job.is_none() {
            used = super::usage(client.allocation_usage(&found.id))
                .await
                .unwrap_or(used);
        }
        for (name, state) in &allocation.stub.task_states {
            print_task(&allocation, name, state, used.tasks.get(name));
        }
        if self.detail.verbose {
            heading("Placement Metrics");
            scores_table(&allocation.metrics).print_or("No scores were recorded");
        }
        Ok(())
    }
}

/// `None` also if the evaluation has been collected.
async fn reschedule_time(client: &Client, allocation: &Allocation) -> Option<String> {
    let stub = &allocation.stub;
    if stub.followup_eval_id.is_empty() || !stub.next_allocation.is_empty() {
        return None;
    }
    let eval = client.evaluation(&stub.followup_eval_id).await.ok()?;
    eval.wait_until.0.map(relative)
}

fn group(allocation: &Allocation) -> Option<&TaskGroup> {
    allocation.job.as_ref()?.group(&allocation.stub.task_group)
}

fn basics(allocation: &Allocation, detail: Detail) -> Pairs {
    let (stub, metrics) = (&allocation.stub, &allocation.metrics);
    let verdict = stub.deployment_status.as_ref();
    let health = match verdict.and_then(|verdict| verdict.healthy) {
        None => "unset",
        Some(true) => "healthy",
        Some(false) => "unhealthy",
    };
    let attempts = stub.reschedule_tracker.as_ref().zip(group(allocation));
    let attempts = attempts.filter(|(_, group)| group.reschedule().attempts() > 0);
    let verbose = |count: u32| detail.verbose.then_some(count);
    Pairs::default()
        .with("ID", &stub.id)
        .with("Eval ID", detail.id(&stub.eval_id))
        .with("Name", &stub.name)
        .with("Node ID", detail.id(&stub.node_id))
        .with("Node Name", &stub.node_name)
        .with("Job ID", &stub.job_id)
        .optional(
            "Job Version",
            allocation.job.as_ref().map(|job| job.version()),
        )
        .with("Client Status", &stub.client_status)
        .with("Client Description", &stub.client_description)
        .with("Desired Status", &stub.desired_status)
        .with("Desired Description", &stub.desired_description)
        .with("Created", detail.time(stub.create_time))
        .with("Modified", detail.time(stub.modify_time))
        .optional("Deployment ID", Some(detail.id(&allocation.deployment_id)))
        .optional(
            "Deployment Health",
            (!allocation.deployment_id.is_empty()).then_some(health),
        )
        .optional(
            "Canary",
            verdict
                .map(|verdict| verdict.canary)
                .filter(|canary| *canary),
        )
        .optional(
            "Reschedule Attempts",
            attempts.map(|(past, group)| {
                format!("{}/{}", past.events.len(), group.reschedule().attempts())
            }),
        )
        .optional(
            "Replacement Alloc ID",
            Some(detail.id(&stub.next_allocation)),
        )
        .optional("Evaluated Nodes", verbose(metrics.nodes_evaluated))
        .optional("Filtered Nodes", verbose(metrics.nodes_filtered))
        .optional("Exhausted Nodes", verbose(metrics.nodes_exhausted))
}

fn print_batch_job(job: &BatchJob) {
    let rank = format!(
        "{} ({} of {} started)",
        job.rank, job.ranks_started, job.ranks
    );
    heading(&format!("Job in {:?}", job.system));
    Pairs::default()
        .optional("Batch Job ID", Some(&job.id))
        .with("Node Pool", &job.pool)
        .with("State", &job.phase)
        .optional("Description", Some(&job.status))
        .optional("Nodes", Some(job.nodes.join(",")))
        .optional("Rank", (job.ranks > 1).then_some(rank))
        .with("User", &job.user)
        .with("Directory", &job.directory)
        .print();
    if !job.stderr_tail.is_empty() {
        heading("End of Standard Error");
        job.stderr_tail.lines().for_each(|line| say!("{line}"));
    }
}

fn address(host: &str, port: &Port) -> String {
    let mapping = if port.to > 0 {
        format!(" -> {}", port.to)
    } else {
        String::new()
    };
    host_and_port(host, port.value) + &mapping
}

fn print_addresses(allocation: &Allocation) {
    let Some(shared) = allocation
        .stub
        .allocated_resources
        .as_ref()
        .map(|given| &given.shared)
    else {
        return;
    };
    let dynamic = || {
        shared
            .networks
            .iter()
            .flat_map(|network| &network.dynamic_ports)
    };
    let rows = shared.ports.iter().map(|port| {
        let is_dynamic = dynamic().any(|other| other.label == port.label);
        row![
            port.label,
            if is_dynamic { "yes" } else { "no" },
            address(&port.host_ip, port)
        ]
    });
    if !shared.ports.is_empty() {
        heading("Allocation Addresses:");
        Table::new("Label|Dynamic|Address", rows).print();
    }
}

fn lifecycle(allocation: &Allocation, name: &str) -> String {
    let task = group(allocation).and_then(|group| group.task(name));
    match task.and_then(|task| task.lifecycle.as_ref()) {
        None => "main".into(),
        Some(cycle) if cycle.sidecar => format!("{} sidecar", cycle.hook),
        Some(cycle) => cycle.hook.clone(),
    }
}

fn tasks_table(allocation: &Allocation) -> Table {
    let rows = allocation.stub.task_states.iter().map(|(name, task)| {
        let last = task.events.last().cloned().unwrap_or_default();
        row![
            name,
            task.state,
            last.kind,
            date(last.time),
            lifecycle(allocation, name)
        ]
    });
    Table::new("Name|State|Last Event|Time|Lifecycle", rows)
}

fn print_task(allocation: &Allocation, name: &str, task: &TaskState, used: Option<&TaskUsage>) {
    let role = match lifecycle(allocation, name) {
        role if role == "main" => String::new(),
        role => format!(" ({role})"),
    };
    heading(&format!("Task {name:?}{role} is {:?}", task.state));
    if let Some(given) = &allocation.stub.allocated_resources
        && let Some(resources) = given.tasks.get(name)
    {
        say!("Task Resources:");
        resources_table(resources, given.shared.disk_mb, used).print();
    }
    say!("\nTask Events:");
    Pairs::default()
        .with("Started At", date(task.started_at))
        .with("Finished At", date(task.finished_at))
        .with("Total Restarts", task.restarts)
        .with("Last Restart", date(task.last_restart))
        .print();
    say!("\nRecent Events:");
    let events = task.events.iter().rev();
    let rows = events.map(|event| row![date(event.time), event.kind, event.display_message]);
    Table::new("Time|Type|Description", rows).print();
}

fn resources_table(given: &TaskResources, disk_mb: i64, used: Option<&TaskUsage>) -> Table {
    let (used_mhz, used_memory) = used.map_or_else(Default::default, |used| {
        let used = &used.resource_usage;
        (
            format!("{:.0}/", used.cpu_stats.mhz),
            format!("{}/", bytes(used.memory_stats.resident)),
        )
    });
    let ports = |network: &Network| {
        let ports = network.reserved_ports.iter().chain(&network.dynamic_ports);
        let labelled = |port: &Port| format!("{}: {}", port.label, address(&network.ip, port));
        ports.map(labelled).collect::<Vec<_>>()
    };
    let addresses: Vec<_> = given.networks.iter().flat_map(ports).collect();
    let cores: Vec<_> = given
        .cpu
        .reserved_cores
        .iter()
        .map(u16::to_string)
        .collect();
    let devices = given.devices.iter().map(|devices| {
        format!(
            "{}/{}/{}[{}]",
            devices.vendor,
            devices.kind,
            devices.name,
            devices.device_ids.join(",")
        )
    });
    let row = row![
        format!("{used_mhz}{} MHz", given.cpu.cpu_shares),
        cores.join(","),
        used_memory + &mebibytes(given.memory.mb),
        mebibytes(given.memory.max_mb),
        mebibytes(disk_mb),
        devices.collect::<Vec<_>>().join(", "),
        addresses.join(", "),
    ];
    Table::new("CPU|Cores|Memory|Memory Max|Disk|Devices|Addresses", [row])
        .only_if(!cores.is_empty(), "Cores")
        .only_if(given.memory.max_mb > 0, "Memory Max")
        .only_if(!given.devices.is_empty(), "Devices")
        .only_if(!addresses.is_empty(), "Addresses")
}

fn scores_table(metrics: &Metrics) -> Table {
    let nodes = &metrics.score_meta_data;
    let terms: BTreeSet<&String> = nodes.iter().flat_map(|node| node.scores.keys()).collect();
    let rows = nodes.iter().map(|node| {
        let scores = terms
            .iter()
            .map(|term| node.scores.get(*term).unwrap_or(&0.0));
        let scores = scores
            .chain([&node.norm_score])
            .map(|score| format!("{score:.3}"));
        [node.node_id.clone()].into_iter().chain(scores).collect()
    });
    let titles: String = terms.iter().map(|term| format!("{term}|")).collect();
    Table::new(&format!("Node|{titles}final score"), rows)
}

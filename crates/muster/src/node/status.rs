//! `muster node status`.

use std::collections::HashMap;

use clap::Args;
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{Allocation, AllocationStub, DeviceGroup, Node, NodeStub};
use muster_model::allocation::ClientStatus;
use muster_model::time::Span;

use super::{Target, batch};
use crate::alloc::{self, usage};
use crate::listing::{Format, Listing};
use crate::output::units::{Detail, bytes, date, mebibytes};
use crate::output::{Pairs, Table, heading, row, say};
use crate::tables;

#[derive(Args, Default)]
pub(crate) struct Status {
    #[command(flatten)]
    target: Target,
    /// Leave out the events and resources
    #[arg(long)]
    short: bool,
    /// In the list, show each node's operating system
    #[arg(long)]
    os: bool,
    /// In the list, count each node's running allocations
    #[arg(long, conflicts_with_all = ["json", "template", "quiet"])]
    allocs: bool,
    /// List only the ids
    #[arg(long, conflicts_with_all = ["json", "verbose"])]
    quiet: bool,
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    detail: Detail,
}

impl Status {
    pub(crate) fn of(id: String, format: Format, detail: Detail) -> Self {
        let target = Target {
            node: Some(id),
            own: false,
        };
        Self {
            target,
            listing: format.into(),
            detail,
            ..Self::default()
        }
    }

    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if !self.target.is_given() {
            let call = client.nodes().with("os", self.os);
            if self.allocs {
                let print = async |nodes: Vec<_>| self.print_with_counts(client, &nodes).await;
                return self.listing.page(call, print).await;
            }
            let print = async |nodes: Vec<_>| self.print_list(client, &nodes).await;
            return self.listing.show_with_more(call, print).await;
        }
        let id = self.target.id(client).await?;
        if self.listing.format.is_data() {
            return self.listing.format.print(&client.node(&id).raw().await?);
        }
        let node = client.node(&id).await?;
        let allocations = client.node_allocations(&id).await?;
        print_basics(&node);
        let machines = batch::machines(client).await;
        if let Some(machine) = machines.iter().find(|it| it.id == id) {
            batch::print_machine(machine);
        } else if !self.short {
            heading("Node Events");
            let events = node.events.iter().rev();
            let rows =
                events.map(|event| row![date(event.timestamp), event.subsystem, event.message]);
            Table::new("Time|Subsystem|Message", rows).print();
            print_resources(&node.stub, &allocations);
            print_host_usage(client, &id).await;
        }
        let mut stubs: Vec<_> = allocations.into_iter().map(stub).collect();
        alloc::newest_first(&mut stubs);
        heading("Allocations");
        tables::allocations(&stubs, self.detail).print_or("No allocations placed");
        if self.detail.verbose {
            print_device_instances(&node);
            for (title, entries) in [("Attributes", &node.stub.attributes), ("Meta", &node.meta)] {
                heading(title);
                Pairs::from_iter(entries).print();
            }
        }
        Ok(())
    }

    async fn print_with_counts(&self, client: &Client, nodes: &[NodeStub]) -> Result<()> {
        let call = client.in_namespace("*").allocations();
        let mut running = HashMap::new();
        for found in call.with("task_states", false).await? {
            *running.entry(found.node_id).or_insert(0) +=
                u32::from(found.client_status == ClientStatus::Running.as_str());
        }
        let counts = nodes.iter().map(|node| running.get(&node.id).unwrap_or(&0));
        tables::nodes(nodes, self.detail)
            .with_column("Running Allocs", counts)
            .print();
        Ok(())
    }

    async fn print_list(&self, client: &Client, nodes: &[NodeStub]) {
        if self.quiet {
            nodes.iter().for_each(|node| say!("{}", node.id));
        } else {
            batch::node_table(client, nodes, self.detail)
                .await
                .print_or("No nodes registered");
        }
    }
}

fn stub(allocation: Allocation) -> AllocationStub {
    let job_version = allocation
        .job
        .map_or(allocation.stub.job_version, |job| job.version());
    AllocationStub {
        job_version,
        ..allocation.stub
    }
}

fn print_basics(node: &Node) {
    let stub = &node.stub;
    let detected = stub.drivers.iter().filter(|(_, driver)| driver.detected);
    let drivers: Vec<_> = detected
        .map(|(name, driver)| format!("{name}{}", if driver.healthy { "" } else { " (unhealthy)" }))
        .collect();
    let drain = match &node.drain_strategy {
        None => "false".into(),
        Some(drain) if drain.spec.deadline < Span::ZERO => "true; force drain".into(),
        Some(drain) if drain.spec.deadline == Span::ZERO => "true; no deadline".into(),
        Some(drain) => format!("true; {} deadline", date(drain.force_deadline)),
    };
    Pairs::default()
        .with("ID", &stub.id)
        .with("Name", &stub.name)
        .with("Node Pool", &stub.node_pool)
        .with("Class", &stub.node_class)
        .with("DC", &stub.datacenter)
        .with("Drain", drain)
        .with("Eligibility", &stub.scheduling_eligibility)
        .with("Status", &stub.status)
        .optional("Status Description", Some(&stub.status_description))
        .with(
            "Host Volumes",
            Vec::from_iter(stub.host_volumes.keys().cloned()).join(","),
        )
        .with(
            "Host Networks",
            Vec::from_iter(node.host_networks.keys().cloned()).join(","),
        )
        .with("Driver Status", drivers.join(","))
        .optional("Disabled Devices", Some(node.disabled_devices.join(",")))
        .print();
}

fn print_resources(node: &NodeStub, allocations: &[Allocation]) {
    let has = node.node_resources.clone().unwrap_or_default();
    let kept = node.reserved_resources.clone().unwrap_or_default();
    let live: Vec<_> = allocations
        .iter()
        .filter(|found| !found.stub.has_ended())
        .collect();
    let sum = |amount: fn(&Allocation) -> i64| live.iter().map(|found| amount(found)).sum::<i64>();
    let share = |used, total| format!("{}/{}", mebibytes(used), mebibytes(total));
    let row = row![
        format!(
            "{}/{} MHz",
            sum(|found| found.resources.cpu),
            has.cpu.cpu_shares - kept.cpu.cpu_shares
        ),
        share(
            sum(|found| found.resources.memory_mb),
            has.memory.mb - kept.memory.mb
        ),
        share(
            sum(|found| found.resources.disk_mb),
            has.disk.mb - kept.disk.mb
        ),
        live.len(),
    ];
    heading("Allocated Resources");
    Table::new("CPU|Memory|Disk|Alloc Count", [row]).print();
    if !has.devices.is_empty() {
        heading("Devices");
        Table::new(
            "Model|Instances|Healthy",
            has.devices.iter().map(device_row),
        )
        .print();
    }
}

/// Left out if the node does not answer.
async fn print_host_usage(client: &Client, id: &str) {
    let Some(host) = usage(client.host_usage().with("node_id", id)).await else {
        return;
    };
    let (memory, disk) = (host.memory, host.alloc_dir_stats);
    let row = row![
        format!("{:.0} MHz", host.cpu_mhz),
        format!("{}/{}", bytes(memory.used), bytes(memory.total)),
        format!("{}/{}", bytes(disk.used), bytes(disk.size)),
    ];
    heading("Host Resource Utilization");
    Table::new("CPU|Memory|Disk", [row]).print();
}

fn print_device_instances(node: &Node) {
    let groups = node.stub.node_resources.iter().flat_map(|it| &it.devices);
    let instances = groups.flat_map(|group| group.instances.iter().map(move |it| (group, it)));
    let rows = instances.map(|(group, device)| {
        let status = match (node.disabled_devices.contains(&device.id), device.healthy) {
            (true, _) => "disabled",
            (false, true) => "healthy",
            (false, false) => "unhealthy",
        };
        row![device.id, group.name, status]
    });
    let rows: Vec<_> = rows.collect();
    if !rows.is_empty() {
        heading("Device Instances");
        Table::new("ID|Model|Status", rows).print();
    }
}

fn device_row(group: &DeviceGroup) -> Vec<String> {
    let healthy = group.instances.iter().filter(|instance| instance.healthy);
    row![
        format!("{}/{}/{}", group.vendor, group.kind, group.name),
        group.instances.len(),
        healthy.count()
    ]
}

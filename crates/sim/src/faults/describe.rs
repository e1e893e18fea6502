//! The state and its changes as lines of a trace.

use muster_model::allocation::Allocation;
use muster_model::deployment::Deployment;
use muster_model::evaluation::Evaluation;
use muster_model::node::Node;
use muster_model::resources::Resource;
use muster_state::{Change, DispatchCommand, State};

use super::users::RACK;

pub(super) fn label(allocation: &Allocation) -> String {
    format!("{} {:.8}", allocation.name(), allocation.id().to_string())
}

fn allocation(state: &State, allocation: &Allocation) -> String {
    let node = state
        .node(allocation.node())
        .map_or("a purged node", |node| &node.fingerprint.name);
    let (cpu, memory) = (
        allocation.template.demand.get(&Resource::CPU),
        allocation.template.demand.get(&Resource::MEMORY),
    );
    let (version, status, progress) = (
        allocation.job().version(),
        allocation.status(),
        allocation.progress(),
    );
    let notes = [
        allocation.canary.then(|| "canary".into()),
        allocation.is_orphan().then(|| "orphan".into()),
        (allocation.holds_disk() && allocation.group().ephemeral_disk().is_sticky())
            .then(|| format!("disk={:?}", allocation.disk_stage())),
        allocation
            .is_healthy()
            .map(|healthy| format!("healthy={healthy}")),
        progress.transition.migrate.then(|| "migrate".into()),
        progress.stop.map(|reason| format!("stop={reason:?}")),
        (allocation.origin().previous).map(|id| format!("after={:.8}", id.to_string())),
    ];
    let notes: Vec<String> = notes.into_iter().flatten().collect();
    format!(
        "{} v{version} {cpu}/{memory} on {node}: {status} {}",
        label(allocation),
        notes.join(" ")
    )
}

fn evaluation(eval: &Evaluation) -> String {
    format!(
        "evaluation of {} for {}: {}",
        eval.job.id(),
        eval.trigger,
        eval.status
    )
}

fn deployment(deployment: &Deployment) -> String {
    format!(
        "deployment of {} v{}: {}",
        deployment.job.id(),
        deployment.job_version,
        deployment.status
    )
}

fn node(node: &Node) -> String {
    let (machine, draining) = (&node.fingerprint, node.drain.is_some());
    let (cpu, memory) = (
        machine.usable(&Resource::CPU),
        machine.usable(&Resource::MEMORY),
    );
    let (name, rack) = (&machine.name, &machine.meta[RACK]);
    format!(
        "{name} {cpu}/{memory} in rack {rack}: {} eligible={} draining={draining}",
        node.status, node.eligible
    )
}

pub(super) fn dispatch(command: &DispatchCommand) -> String {
    match command {
        DispatchCommand::Announce { .. } => "Dispatch: announce".into(),
        DispatchCommand::Exclude { .. } => "Dispatch: exclude".into(),
        DispatchCommand::Open(record) => format!("Dispatch: open {}", record.id.short()),
        DispatchCommand::Update(update) => {
            let records = update.reopened.iter().chain(&update.records);
            let records = records.map(|record| format!(" {} {}", record.id.short(), record.phase));
            let closed = update
                .closed
                .iter()
                .map(|id| format!(" {} closed", id.short()));
            format!(
                "Dispatch: update{}",
                records.chain(closed).collect::<String>()
            )
        }
    }
}

pub(super) fn change(state: &State, change: &Change) -> Option<String> {
    Some(match change {
        Change::Allocation(delta) => allocation(state, delta.after()?),
        Change::Evaluation(delta) => evaluation(delta.after()?),
        Change::Deployment(delta) => deployment(delta.after()?),
        Change::Node(delta) => node(delta.after()?),
        _ => return None,
    })
}

pub(super) fn everything(state: &State) -> Vec<String> {
    let jobs = state.jobs(..).map(|record| {
        let (job, name) = (record.job(), record.key.id());
        let (group, version) = (&job.groups[0], job.version());
        let asked = group.tasks[0].resources();
        let rules: Vec<_> = group.constraints.iter().map(|rule| &rule.operator).collect();
        format!(
            "job {name} v{version} in {}, priority {}: {} of {}/{}, rules {rules:?}, port={} stopped={}",
            record.membership.queue,
            record.priority(),
            group.count(),
            asked.cpu(),
            asked.memory_mb(),
            !group.networks.is_empty(),
            job.is_stopped()
        )
    });
    let open = state
        .evaluations()
        .by_age(..)
        .filter(|eval| eval.status.is_open());
    jobs.chain(state.nodes(..).map(|each| node(each)))
        .chain(
            state
                .allocations()
                .job_by_job()
                .map(|each| allocation(state, each)),
        )
        .chain(state.deployments().range(..).map(|each| deployment(each)))
        .chain(open.map(|eval| evaluation(eval)))
        .collect()
}

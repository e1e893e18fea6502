//! One table for each kind of thing in a cluster. Lists, status pages and ambiguous prefixes all show these.

use muster_api::view::{AllocationStub, Deployment, Evaluation, JobStub, NodeStub};
use muster_model::evaluation::EvalStatus;
use muster_model::external::report::AppReport;
use muster_model::namespace::Namespace;
use muster_model::pool::Pool;
use muster_model::queue::Quota;
use muster_model::queue::quantity::show_all;
use muster_model::resources::Resource;

use crate::output::units::{Detail, date, relative};
use crate::output::{Table, row};

pub(crate) fn jobs(jobs: &[JobStub], with_namespaces: bool) -> Table {
    let rows = jobs.iter().map(|job| {
        let launch = match (job.periodic, job.parameterized_job) {
            (true, _) => "/periodic",
            (_, true) => "/parameterized",
            _ => "",
        };
        let status = job_status(&job.status, job.stop);
        row![
            job.id,
            job.namespace,
            format!("{}{launch}", job.kind),
            job.priority,
            status,
            date(job.submit_time)
        ]
    });
    Table::new("ID|Namespace|Type|Priority|Status|Submit Date", rows)
        .only_if(with_namespaces, "Namespace")
}

pub(crate) fn job_status(status: &str, stopped: bool) -> String {
    format!("{status}{}", if stopped { " (stopped)" } else { "" })
}

pub(crate) fn allocations(allocations: &[AllocationStub], detail: Detail) -> Table {
    let rows = allocations.iter().map(|allocation| {
        row![
            detail.id(&allocation.id),
            allocation.eval_id,
            detail.id(&allocation.node_id),
            allocation.node_name,
            allocation.task_group,
            allocation.job_version,
            allocation.desired_status,
            allocation.client_status,
            detail.time(allocation.create_time),
            detail.time(allocation.modify_time),
        ]
    });
    Table::new(
        "ID|Eval ID|Node ID|Node Name|Task Group|Version|Desired|Status|Created|Modified",
        rows,
    )
    .only_if(detail.verbose, "Eval ID|Node Name")
}

pub(crate) fn evaluations(evals: &[Evaluation], detail: Detail) -> Table {
    let rows = evals.iter().map(|eval| {
        row![
            detail.id(&eval.id),
            eval.priority,
            eval.triggered_by,
            eval.job_id,
            eval.namespace,
            detail.id(&eval.node_id),
            eval.status,
            had_failures(eval),
        ]
    });
    Table::new(
        "ID|Priority|Triggered By|Job ID|Namespace|Node ID|Status|Placement Failures",
        rows,
    )
}

pub(crate) fn had_failures(eval: &Evaluation) -> String {
    if eval.status == EvalStatus::Blocked.as_str() {
        return "N/A - In Progress".into();
    }
    (!eval.failed_groups.is_empty()).to_string()
}

pub(crate) fn deployments(deployments: &[Deployment], detail: Detail) -> Table {
    let rows = deployments.iter().map(|found| {
        row![
            detail.id(&found.id),
            found.job_id,
            found.job_version,
            found.status,
            found.status_description
        ]
    });
    Table::new("ID|Job ID|Job Version|Status|Description", rows)
}

pub(crate) fn nodes(nodes: &[NodeStub], detail: Detail) -> Table {
    let rows = nodes.iter().map(|node| {
        row![
            detail.id(&node.id),
            node.node_pool,
            node.datacenter,
            node.name,
            node.node_class,
            node.attributes.get("os.name").map_or("", String::as_str),
            node.address,
            node.version,
            node.drain,
            node.scheduling_eligibility,
            node.status,
            node.status_description,
        ]
    });
    Table::new(
        "ID|Node Pool|DC|Name|Class|OS|Address|Version|Drain|Eligibility|Status|Description",
        rows,
    )
    .only_if(nodes.iter().any(|node| !node.attributes.is_empty()), "OS")
    .only_if(
        nodes.iter().any(|node| !node.status_description.is_empty()),
        "Description",
    )
    .only_if(detail.verbose, "Address|Version")
}

pub(crate) fn pools(pools: &[Pool]) -> Table {
    Table::new(
        "Name|Description",
        pools.iter().map(|pool| row![pool.name, pool.description]),
    )
}

pub(crate) fn namespaces(namespaces: &[Namespace]) -> Table {
    Table::new(
        "Name|Description",
        namespaces
            .iter()
            .map(|found| row![found.name, found.description]),
    )
}

pub(crate) fn apps(apps: &[AppReport]) -> Table {
    let rows = apps.iter().map(|app| {
        let (used, created) = (amounts(&app.used), relative(app.create_time));
        row![
            app.id,
            app.pool,
            app.namespace,
            app_queue(app),
            app.state,
            app.running,
            app.waiting,
            used,
            created
        ]
    });
    Table::new(
        "ID|Pool|Namespace|Queue|State|Running|Waiting|Used|Created",
        rows,
    )
}

pub(crate) fn app_queue(app: &AppReport) -> String {
    or_dash(app.queue.as_ref().map_or("", |queue| queue.as_str()))
}

pub(crate) fn amounts(quota: &Quota) -> String {
    or_dash(show_all(
        quota
            .iter()
            .filter(|(resource, _)| **resource != Resource::PODS),
    ))
}

pub(crate) fn or_dash(text: impl Into<String>) -> String {
    Some(text.into())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".to_owned())
}

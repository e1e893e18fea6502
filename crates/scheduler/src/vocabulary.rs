//! The words in which the engine's explanations speak to the owners of jobs, and to those of pods.

use muster_engine::explain::Vocabulary;
use muster_engine::fit::Unit;
use muster_engine::workload::{Shape, Workload};
use muster_model::queue::quantity;
use muster_model::resources::Resource;

use crate::translate::STATE;

pub(crate) struct UsersWords;

fn is_job(workload: &Workload) -> bool {
    workload.id.store == STATE
}

/// In the units of job files.
pub(crate) fn job_amount(resource: &Resource, amount: i64) -> String {
    match resource.name() {
        name @ ("cpu" | "slack") => format!("{amount} MHz of {name}"),
        name @ ("memory" | "disk") => format!("{amount} MB of {name}"),
        name => format!("{amount} Mbit/s of {name}"),
    }
}

impl Vocabulary for UsersWords {
    fn noun(&self, workload: &Workload) -> &'static str {
        if is_job(workload) { "job" } else { "task" }
    }

    fn group(&self, shape: &Shape) -> String {
        match is_job(shape.workload()) {
            true => format!("group {:?}", shape.group_name),
            false => "it".to_owned(),
        }
    }

    fn node_amount(&self, workload: &Workload, resource: &Resource, amount: i64) -> String {
        if is_job(workload) {
            return job_amount(resource, amount);
        }
        let shown = quantity::show(&quantity::resource(resource.name()), amount);
        format!("{shown} {}", resource.name())
    }

    fn smaller_gang(&self, unit: &Unit, fitting: u32) -> String {
        if !is_job(unit.workload()) {
            return format!(", or lower the minimum to {fitting}");
        }
        let groups: Vec<_> = unit.shapes().map(|shape| &*shape.group_name).collect();
        let groups = groups.join(" or ");
        format!(" of group {groups}, or lower the count to {fitting}")
    }

    fn move_command(&self, workload: &Workload, before: Option<&Workload>) -> Option<String> {
        let place = before.map_or("-first".to_owned(), |other| {
            format!("-before {}", other.id.name.id())
        });
        (is_job(workload) && before.is_none_or(is_job))
            .then(|| format!("muster job move {} {place}", workload.id.name.id()))
    }

    fn time_limit_setting(&self, workload: &Workload) -> Option<&'static str> {
        is_job(workload).then_some("max_run_duration")
    }

    fn listed_under(&self, workload: &Workload) -> Option<String> {
        (!is_job(workload)).then(|| workload.pool.clone())
    }
}

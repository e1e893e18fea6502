//! What the scheduler says of queues and waiting work, in words.

use muster_model::id::JobKey;
use muster_model::queue::report::{Holding, QueueReport};
use muster_model::queue::{QueuePath, Quota, quantity};
use muster_model::resources::Resource;

use super::cluster::Cluster;
use crate::explain;

/// The scenarios' queues are about CPU.
fn cores(quota: &Quota) -> String {
    quantity::show(
        &Resource::VCORE,
        quota.get(&Resource::VCORE).copied().unwrap_or(0),
    )
}

fn queue_line(queue: &QueueReport) -> String {
    let [used, entitlement, demand] = [&queue.used, &queue.entitlement, &queue.demand].map(cores);
    let draining = if queue.draining { "; draining" } else { "" };
    let usage = queue
        .decayed_usage
        .map_or(String::new(), |it| format!("; usage {it:.0}"));
    format!(
        "{}: uses {used}, entitled to {entitlement}, demands {demand}{draining}{usage}",
        queue.name
    )
}

impl Cluster {
    pub(super) fn explain(&mut self, verb: &str, name: &str) -> Option<Vec<String>> {
        let now = self.now;
        let holder = |it: &Holding| format!("held by {} x{}", it.job, it.runs);
        Some(match verb {
            "tree" => self
                .planner
                .explainer()
                .queue_reports()
                .iter()
                .map(queue_line)
                .collect(),
            "line" => {
                let status = self
                    .planner
                    .explainer()
                    .queue_status(None, &QueuePath::parse(name).unwrap())?;
                let pending = status.pending.iter().map(|it| {
                    let start = it
                        .expected_start
                        .map(|start| format!("; reserved in {}", start - now));
                    let start = start.or(it.reserved.then(|| "; holds nodes".to_owned()));
                    format!(
                        "{} x{}: {}{}",
                        it.job,
                        it.copies,
                        it.reason,
                        start.unwrap_or_default()
                    )
                });
                pending
                    .chain(
                        status
                            .victims
                            .iter()
                            .map(|it| format!("victim {}", it.name)),
                    )
                    .collect()
            }
            "why" => {
                let why = self
                    .planner
                    .explainer()
                    .why(&JobKey::new("default", name), now)?;
                let remedy =
                    Some(format!("remedy: {}", why.remedy)).filter(|_| !why.remedy.is_empty());
                let start = why
                    .expected_start
                    .map(|start| format!("expected in {}", start - now));
                let reason = [format!("{}: {}", why.blocker, why.reason)].into_iter();
                reason
                    .chain(why.holders.iter().map(holder))
                    .chain(remedy)
                    .chain(start)
                    .collect()
            }
            "runs" => (self.allocations().iter())
                .map(|it| format!("{} {}", self.label(it), it.run_state()))
                .collect(),
            "cheapest" => (explain::cheapest_to_vacate(&self.state, now).iter())
                .map(|it| {
                    format!(
                        "{}: {} controllers, {} runs, priority {:.1}",
                        it.name, it.controllers, it.runs, it.priority
                    )
                })
                .collect(),
            "misfit" => {
                let job = self.state.job(&JobKey::new("default", name))?.job();
                Vec::from_iter(explain::misfit(&self.state, job))
            }
            _ => return None,
        })
    }
}

//! The series of tasks and of their groups.

use std::collections::{BTreeMap, HashMap};

use muster_model::job::Task;
use muster_model::resources::WHOLE_DEVICE;

use super::ledger::{Live, Snapshot};
use super::rows::{GroupName, Totals};
use super::sheet::Sheet;
use crate::cgroup::ResourceLimits;
use crate::devices::{self, GpuLoad};
use crate::host::MIB;
use crate::process::Usage;

const RUNNING: &str = "Copies of the task that run on this node.";

fn label(sheet: &mut Sheet, name: &GroupName, last: Option<(&'static str, &str)>) {
    let common = [
        ("kind", name.kind),
        ("namespace", &name.namespace),
        ("job_id", &name.job),
        ("group", &name.group),
    ];
    sheet.label(&common.into_iter().chain(last).collect::<Vec<_>>());
}

pub(super) fn describe(
    sheet: &mut Sheet,
    snapshot: &Snapshot,
    gpus: &[GpuLoad],
    mhz_per_core: i64,
) {
    for group in &snapshot.groups {
        label(sheet, &group.name, None);
        sheet.counter(
            "group_check_failures_total",
            "Tries of the group's checks that did not pass.",
            group.check_failures as f64,
        );
        for (task, totals) in &group.tasks {
            label(sheet, &group.name, Some(("task", task)));
            describe_totals(sheet, totals);
        }
    }
    let mut granted = HashMap::<&str, f64>::new();
    for (live, task, _) in runs(snapshot) {
        for (id, share) in gpu_shares(live, task) {
            *granted.entry(id).or_default() += share;
        }
    }
    let mut fullest = BTreeMap::<_, f64>::new();
    for (live, task, usage) in runs(snapshot) {
        let (name, limits) = (
            live.row.task(&task.name),
            ResourceLimits::of(&live.allocation, task, mhz_per_core),
        );
        label(sheet, &live.row, Some(("task", name)));
        sheet.gauge("task_running", RUNNING, 1.0);
        sheet.gauge(
            "task_cpu_requested_cores",
            "The CPU that they asked for.",
            limits.mhz as f64 / mhz_per_core.max(1) as f64,
        );
        sheet.gauge(
            "task_memory_bytes",
            "The memory that they hold, without the page cache.",
            usage.resident as f64,
        );
        sheet.gauge(
            "task_memory_cache_bytes",
            "Their page cache and shared memory.",
            usage.cache as f64,
        );
        sheet.gauge(
            "task_memory_requested_bytes",
            "The memory that they asked for.",
            limits.memory_reserved as f64,
        );
        if let Some(limit) = limits.memory_limit {
            let ratio = fullest.entry((&live.row, name)).or_default();
            *ratio = ratio.max((usage.resident + usage.shared) as f64 / limit as f64);
        }
        for (id, share) in gpu_shares(live, task) {
            sheet.gauge(
                "task_requested_gpus",
                "The GPUs that they were given.",
                share,
            );
            // The driver measures a GPU as a whole, so those who share one divide its load by their shares.
            let (part, load) = (share / granted[id], gpus.iter().find(|gpu| gpu.id == id));
            if let Some(busy) = load.and_then(|gpu| gpu.busy) {
                sheet.gauge(
                    "task_busy_gpus",
                    "How many GPUs' worth of work those do.",
                    busy * part,
                );
            }
            if let Some(used) = load.and_then(|gpu| gpu.memory_used) {
                sheet.gauge(
                    "task_gpu_memory_bytes",
                    "The memory in use on those.",
                    used * part,
                );
            }
        }
    }
    for ((group, task), ratio) in fullest {
        label(sheet, group, Some(("task", task)));
        sheet.gauge(
            "task_memory_limit_ratio",
            "How much of its limit the fullest copy holds.",
            ratio,
        );
    }
    snapshot
        .live
        .iter()
        .for_each(|live| describe_allocation(sheet, live));
}

fn runs(snapshot: &Snapshot) -> impl Iterator<Item = (&Live, &Task, Usage)> {
    snapshot.live.iter().flat_map(|live| {
        let tasks = live.allocation.group().tasks.iter();
        tasks.filter_map(move |task| Some((live, task, live.runs.get(&task.name)?.usage)))
    })
}

/// The ids of a task's GPUs, each with the part of it that the task was given.
fn gpu_shares<'a>(live: &'a Live, task: &'a Task) -> impl Iterator<Item = (&'a str, f64)> {
    let grants =
        devices::grants(&live.allocation, &task.name).filter(|grant| grant.model.kind == "gpu");
    grants.flat_map(|grant| {
        let share = f64::from(grant.share()) / f64::from(WHOLE_DEVICE);
        grant.instances.iter().map(move |id| (id.as_str(), share))
    })
}

fn describe_totals(sheet: &mut Sheet, totals: &Totals) {
    sheet.gauge("task_running", RUNNING, 0.0);
    sheet.counter(
        "task_cpu_seconds_total",
        "CPU time that the task's copies have used.",
        totals.cpu.as_secs_f64(),
    );
    sheet.counter(
        "task_cpu_throttled_seconds_total",
        "Time for which a hard limit held them back.",
        totals.throttled.as_secs_f64(),
    );
    sheet.counter(
        "task_starts_total",
        "Runs that began, restarts included.",
        totals.starts as f64,
    );
    sheet.counter(
        "task_restarts_total",
        "Restarts on this node, for any reason.",
        totals.restarts as f64,
    );
    sheet.counter(
        "task_failures_total",
        "Runs that failed, or could not start.",
        totals.failures as f64,
    );
    sheet.counter(
        "task_oom_kills_total",
        "Runs that were killed for lack of memory.",
        totals.oom_kills as f64,
    );
}

fn describe_allocation(sheet: &mut Sheet, live: &Live) {
    label(sheet, &live.row, None);
    let requested = live.allocation.group().ephemeral_disk().size_mb() as f64 * MIB as f64;
    sheet.gauge(
        "group_disk_requested_bytes",
        "The ephemeral_disk of the group's allocations.",
        requested,
    );
    if let Some((bytes, _)) = live.directory {
        sheet.gauge(
            "group_disk_bytes",
            "What their directories held when they were last measured.",
            bytes as f64,
        );
    }
    if live.checks.passing + live.checks.failing > 0 {
        for (status, count) in [
            ("passing", live.checks.passing),
            ("failing", live.checks.failing),
        ] {
            label(sheet, &live.row, Some(("status", status)));
            sheet.gauge(
                "group_checks",
                "The checks of the group and of its tasks.",
                count as f64,
            );
        }
    }
}

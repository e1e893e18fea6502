//! How busy the host and its tasks are. Nothing is measured until someone asks.

use std::path::Path;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::future::join_all;
use muster_model::time::Span;
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{HttpError, HttpResult, NodeState, RouteState, Target, blocking};
use crate::context::NodeContext;
use crate::process::Usage;
use crate::runner::{Request, TaskError};
use crate::{devices, host, metrics, now};

/// CPU use is the difference between two readings this far apart.
const WINDOW: Duration = Duration::from_millis(200);

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn core_mhz(node: &NodeContext) -> f64 {
    node.fingerprint.borrow().mhz_per_core() as f64
}

/// What was used between two readings, and what is held at the second.
fn between(before: Usage, after: Usage) -> Usage {
    Usage {
        user: after.user.saturating_sub(before.user),
        system: after.system.saturating_sub(before.system),
        ..after
    }
}

fn describe(parts: &[Usage], window: Duration, core_mhz: f64, devices: Vec<Value>) -> Value {
    let time = |field: fn(&Usage) -> Duration| parts.iter().map(field).sum::<Duration>();
    let count = |field: fn(&Usage) -> u64| parts.iter().map(field).sum::<u64>();
    let share = |field| 100.0 * time(field).div_duration_f64(window);
    let (user, system) = (share(|usage| usage.user), share(|usage| usage.system));
    let mut of_cpu = vec!["System Mode", "User Mode", "Percent"];
    let mut of_memory = vec!["RSS"];
    if count(|usage| usage.charged) > 0 {
        of_cpu.extend(["Throttled Periods", "Throttled Time"]);
        of_memory.extend(["Cache", "Usage"]);
    }
    let usage = json!({
        "CpuStats": {
            "Measured": of_cpu, "SystemMode": system, "UserMode": user,
            "Percent": user + system, "TotalTicks": (user + system) / 100.0 * core_mhz,
            "ThrottledPeriods": count(|usage| usage.throttled_periods),
            "ThrottledTime": Span::from(time(|usage| usage.throttled)).0,
        },
        "MemoryStats": {
            "Measured": of_memory, "RSS": count(|usage| usage.resident),
            "Cache": count(|usage| usage.cache), "Usage": count(|usage| usage.charged),
        },
        "DeviceStats": devices,
    });
    json!({"ResourceUsage": usage, "Timestamp": now()})
}

#[derive(Deserialize)]
pub(super) struct Selection {
    #[serde(default)]
    task: String,
}

pub(super) async fn allocation(target: Target, Query(only): Query<Selection>) -> HttpResult {
    let mut processes = target.ask(Request::Processes).await.unwrap_or_default();
    if !only.task.is_empty() {
        let known = target.allocations.task_state(target.id, &only.task);
        known.ok_or_else(|| TaskError::UnknownTask(only.task.clone()))?;
        processes.retain(|name, _| *name == only.task);
    }
    let measure = || join_all(processes.values().map(|each| each.usage()));
    let before = measure().await;
    let began = Instant::now();
    if !before.is_empty() {
        tokio::time::sleep(WINDOW).await;
    }
    let after = measure().await;
    let window = began.elapsed().max(WINDOW);
    let used: Vec<_> = (before.into_iter().zip(after))
        .map(|(before, after)| between(before, after))
        .collect();
    let (names, node): (Vec<_>, _) = (processes.into_keys().collect(), target.node);
    let allocation = target.allocations.allocation(target.id);
    blocking(move || {
        let of = |names: &[String], used: &[Usage]| {
            let tasks = allocation
                .iter()
                .flat_map(|allocation| names.iter().map(move |name| (allocation, name)));
            let grants = tasks.flat_map(|(allocation, name)| devices::grants(allocation, name));
            let ids: Vec<_> = grants.flat_map(|grant| &grant.instances).collect();
            let devices = match ids.is_empty() {
                true => Vec::new(),
                false => node
                    .devices
                    .statistics(|id| ids.iter().any(|granted| *granted == id)),
            };
            describe(used, window, core_mhz(&node), devices)
        };
        let mut answer = of(&names, &used);
        let tasks = names.chunks(1).zip(used.chunks(1));
        answer["Tasks"] = tasks
            .map(|(name, used)| (&name[0], of(name, used)))
            .collect();
        Ok(Json(answer))
    })
    .await
}

/// Each core's line of `/proc/stat`: user, nice, system, idle, waiting, and so on.
fn core_times() -> Vec<(String, Vec<u64>)> {
    let text = host::read("/proc/stat");
    let cores = text.lines().filter_map(|line| {
        let (name, times) = line.split_once(' ')?;
        name.strip_prefix("cpu")?.parse::<u16>().ok()?;
        let times = times.split(' ').filter_map(|each| each.parse().ok());
        Some((name.to_owned(), times.take(8).collect()))
    });
    cores.collect()
}

fn describe_core(name: &str, before: &[u64], after: &[u64], core_mhz: f64) -> Option<Value> {
    let spent: Vec<_> = (after.iter().zip(before))
        .map(|(a, b)| a.saturating_sub(*b))
        .collect();
    let [user, nice, system, idle, waiting, ..] = spent[..] else {
        return None;
    };
    let total: u64 = spent.iter().sum();
    let busy = percent(total - idle - waiting, total);
    Some(json!({
        "CPU": name, "User": percent(user + nice, total), "System": percent(system, total),
        "Idle": 100.0 - busy, "TotalPercent": busy, "TotalTicks": busy / 100.0 * core_mhz,
    }))
}

fn describe_disk(path: &Path) -> Value {
    let (device, mount_point) = host::mount_of(path);
    let disk = host::disk(path);
    json!({
        "Device": device, "Mountpoint": mount_point,
        "Size": disk.bytes, "Used": disk.used, "Available": disk.available,
        "UsedPercent": percent(disk.used, disk.used + disk.available),
        "InodesUsedPercent": percent(disk.inodes_used, disk.inodes),
    })
}

pub(super) async fn host(State(RouteState { node, .. }): NodeState) -> HttpResult {
    blocking(move || {
        let before = core_times();
        std::thread::sleep(WINDOW);
        let cores: Vec<_> = (before.iter().zip(core_times()))
            .filter_map(|((name, old), (_, new))| describe_core(name, old, &new, core_mhz(&node)))
            .collect();
        let consumed = cores.iter().filter_map(|core| core["TotalTicks"].as_f64());
        let [total, available, free] =
            ["MemTotal", "MemAvailable", "MemFree"].map(|key| host::memory(key).unwrap_or(0));
        let uptime = host::read("/proc/uptime");
        let uptime = uptime.split('.').next().and_then(|s| s.parse::<u64>().ok());
        let disk = describe_disk(&node.config.alloc_dir);
        Ok(Json(json!({
            "CPUTicksConsumed": consumed.sum::<f64>(), "CPU": cores,
            "Memory": {
                "Total": total, "Available": available, "Free": free,
                "Used": total.saturating_sub(available),
            },
            "AllocDirStats": disk, "DiskStats": [disk],
            "DeviceStats": node.devices.statistics(|_| true),
            "Uptime": uptime, "Timestamp": now(),
        })))
    })
    .await
}

pub(super) async fn for_prometheus(State(state): NodeState) -> HttpResult<Response> {
    let mut families = metrics::gather(&state.node, state.allocations.count()).await;
    families.extend(
        state
            .node
            .metrics
            .of_agent
            .get()
            .into_iter()
            .flat_map(|gather| gather()),
    );
    let text = TextEncoder::new()
        .encode_to_string(&families)
        .map_err(HttpError::internal)?;
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response())
}

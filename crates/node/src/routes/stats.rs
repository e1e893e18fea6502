//! How busy the host and its tasks are. Nothing is measured until someone asks.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::path::Path;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Query, State};
use nix::unistd::{SysconfVar, sysconf};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, NodeState, Target, blocking};
use crate::driver::Process;
use crate::node::Shared;
use crate::runner::{Request, TaskError};
use crate::{host, now};

/// CPU use is the difference between two readings this far apart.
const WINDOW: Duration = Duration::from_millis(200);

fn system_constant(name: SysconfVar) -> u64 {
    sysconf(name).ok().flatten().map_or(0, i64::unsigned_abs)
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn core_mhz(node: &Shared) -> f64 {
    node.fingerprint.borrow().mhz_per_core() as f64
}

/// Times are in clock ticks.
#[derive(Clone, Copy, Default)]
struct Usage {
    user: u64,
    system: u64,
    resident_pages: u64,
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            user: sum.user + part.user,
            system: sum.system + part.system,
            resident_pages: sum.resident_pages + part.resident_pages,
        })
    }
}

impl Usage {
    fn of(process: &dyn Process) -> Self {
        let members = process.members().into_iter();
        let each = members.map(|member| Self {
            user: member.user_time,
            system: member.system_time,
            resident_pages: member.resident_pages,
        });
        each.sum()
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            user: self.user.saturating_sub(earlier.user),
            system: self.system.saturating_sub(earlier.system),
            ..self
        }
    }

    fn describe(self, window: Duration, core_mhz: f64) -> Value {
        let tick_rate = system_constant(SysconfVar::CLK_TCK);
        let share = |ticks| percent(ticks, tick_rate) / window.as_secs_f64();
        let busy = share(self.user + self.system);
        json!({
            "CpuStats": {
                "Measured": ["System Mode", "User Mode", "Percent"],
                "SystemMode": share(self.system), "UserMode": share(self.user),
                "Percent": busy, "TotalTicks": busy / 100.0 * core_mhz,
            },
            "MemoryStats": {
                "Measured": ["RSS"],
                "RSS": self.resident_pages * system_constant(SysconfVar::PAGE_SIZE),
            },
            "DeviceStats": [],
        })
    }
}

#[derive(Deserialize)]
pub(super) struct Selection {
    #[serde(default)]
    task: String,
}

pub(super) async fn allocation(target: Target, Query(only): Query<Selection>) -> Answer {
    let mut processes = target.ask(Request::Processes).await.unwrap_or_default();
    if !only.task.is_empty() {
        let known = target.node.allocations.task_state(target.id, &only.task);
        known.ok_or_else(|| TaskError::UnknownTask(only.task.clone()))?;
        processes.retain(|name, _| *name == only.task);
    }
    blocking(move || {
        let began = Instant::now();
        let before: Vec<_> = processes.values().map(|each| Usage::of(&**each)).collect();
        if !before.is_empty() {
            std::thread::sleep(WINDOW);
        }
        let window = began.elapsed().max(WINDOW);
        let used: BTreeMap<_, _> = (processes.iter().zip(before))
            .map(|((name, process), before)| (name, Usage::of(&**process).since(before)))
            .collect();
        let describe = |usage: Usage| {
            let usage = usage.describe(window, core_mhz(&target.node));
            json!({"ResourceUsage": usage, "Timestamp": now()})
        };
        let mut answer = describe(used.values().copied().sum());
        answer["Tasks"] = (used
            .into_iter()
            .map(|(name, usage)| (name, describe(usage))))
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

pub(super) async fn host(State(node): NodeState) -> Answer {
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
            "AllocDirStats": disk, "DiskStats": [disk], "DeviceStats": null,
            "Uptime": uptime, "Timestamp": now(),
        })))
    })
    .await
}

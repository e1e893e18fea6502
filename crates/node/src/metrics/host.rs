//! The series of the machine as a whole.

use nix::unistd::{SysconfVar, sysconf};

use super::sheet::Sheet;
use crate::config::Config;
use crate::devices::GpuLoad;
use crate::host::{self, Disk};

/// The columns of `/proc/stat`.
const CPU_MODES: [&str; 8] = [
    "user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal",
];

pub(super) type Disks = Vec<(&'static str, Disk)>;

pub(super) fn disks(config: &Config) -> Disks {
    let all = [("alloc", &config.alloc_dir), ("state", &config.state_dir)];
    let all = all.into_iter().map(|(name, path)| (name, host::disk(path)));
    all.filter(|(_, disk)| disk.bytes > 0).collect()
}

pub(super) fn describe(sheet: &mut Sheet, disks: &Disks, gpus: &[GpuLoad]) {
    sheet.label(&[]);
    sheet.gauge(
        "host_cpu_cores",
        "The machine's cores.",
        host::cores().len() as f64,
    );
    for (name, help, key) in [
        ("host_memory_bytes", "The machine's memory.", "MemTotal"),
        (
            "host_memory_available_bytes",
            "Memory that is free, or that the kernel can free.",
            "MemAvailable",
        ),
    ] {
        if let Some(bytes) = host::memory(key) {
            sheet.gauge(name, help, bytes as f64);
        }
    }
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as f64;
    let times = host::read("/proc/stat");
    let columns = host::field(&times, "cpu", ' ')
        .unwrap_or_default()
        .split(' ');
    for (mode, ticks) in CPU_MODES
        .into_iter()
        .zip(columns.map_while(|text| text.parse::<u64>().ok()))
    {
        sheet.label(&[("mode", mode)]);
        sheet.counter(
            "host_cpu_seconds_total",
            "Time of all cores together.",
            ticks as f64 / ticks_per_second,
        );
    }
    for (directory, disk) in disks {
        sheet.label(&[("directory", directory)]);
        sheet.gauge(
            "host_disk_bytes",
            "The size of the directory's file system.",
            disk.bytes as f64,
        );
        sheet.gauge(
            "host_disk_available_bytes",
            "What is free of it.",
            disk.available as f64,
        );
        if disk.inodes > 0 {
            sheet.gauge(
                "host_disk_inodes",
                "How many files it can hold.",
                disk.inodes as f64,
            );
            sheet.gauge(
                "host_disk_available_inodes",
                "How many more files it can hold.",
                (disk.inodes - disk.inodes_used) as f64,
            );
        }
    }
    for gpu in gpus {
        sheet.label(&[("gpu", &gpu.id), ("model", &gpu.model)]);
        for (name, help, value) in [
            (
                "gpu_busy_ratio",
                "The share of the time in which the GPU worked.",
                gpu.busy,
            ),
            ("gpu_memory_bytes", "The GPU's memory.", gpu.memory),
            (
                "gpu_memory_used_bytes",
                "What is in use of it.",
                gpu.memory_used,
            ),
            ("gpu_power_watts", "What the GPU draws.", gpu.watts),
            (
                "gpu_temperature_celsius",
                "How hot the GPU is.",
                gpu.celsius,
            ),
        ] {
            if let Some(value) = value {
                sheet.gauge(name, help, value);
            }
        }
    }
}

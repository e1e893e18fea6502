//! A task's control group, under either version of the kernel's interface.

mod devices;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};
use serde::{Deserialize, Serialize};

use crate::files::{FileError, failed};
use crate::host;
use crate::process::Usage;

const V1_CONTROLLERS: [&str; 4] = ["memory", "cpu", "cpuacct", "cpuset"];
pub(crate) const CPU_PERIOD_MICROS: i64 = 100_000;
const REMOVAL_ATTEMPTS: usize = 100;
const REMOVAL_PAUSE: Duration = Duration::from_millis(10);

/// A task's share of the machine. Memory is in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ResourceLimits {
    pub(crate) mhz: i64,
    pub(crate) mhz_per_core: i64,
    /// It gets no more than `mhz` even while the machine is idle.
    pub(crate) hard_cpu: bool,
    pub(crate) cores: Vec<u16>,
    pub(crate) memory_reserved: i64,
    pub(crate) memory_limit: Option<i64>,
}

impl ResourceLimits {
    pub(crate) fn shares(&self) -> i64 {
        self.mhz.clamp(2, 262_144)
    }

    /// Microseconds of CPU in each period. The kernel takes no less than a millisecond.
    pub(crate) fn quota(&self, period: i64) -> i64 {
        (self.mhz.saturating_mul(period) / self.mhz_per_core.max(1)).max(1000)
    }

    pub(crate) fn core_list(&self) -> Option<String> {
        let cores: Vec<_> = self.cores.iter().map(u16::to_string).collect();
        (!cores.is_empty()).then(|| cores.join(","))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hierarchy {
    root: PathBuf,
    unified: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HierarchyError {
    #[error("{0} has no {1} controller")]
    NoController(PathBuf, &'static str),
    #[error("cannot write to {}: {}", .0.display(), .1.desc())]
    ReadOnly(PathBuf, nix::Error),
    #[error(transparent)]
    File(#[from] FileError),
}

impl Hierarchy {
    pub(crate) fn find(root: &Path) -> Result<Self, HierarchyError> {
        let offered = host::read(root.join("cgroup.controllers"));
        let hierarchy = Self {
            root: root.to_owned(),
            unified: root.join("cgroup.controllers").exists(),
        };
        for controller in V1_CONTROLLERS {
            let base = hierarchy.base(controller);
            let present = match controller {
                "cpuacct" if hierarchy.unified => true,
                _ if hierarchy.unified => offered.split_whitespace().any(|name| name == controller),
                _ => base.join("cgroup.procs").exists(),
            };
            if !present {
                return Err(HierarchyError::NoController(root.into(), controller));
            }
            access(&base, AccessFlags::W_OK)
                .map_err(|error| HierarchyError::ReadOnly(base.clone(), error))?;
        }
        if hierarchy.unified {
            // This is what fails in a container whose own processes are in that group.
            delegate(root)?;
        }
        Ok(hierarchy)
    }

    pub(crate) fn version(&self) -> &'static str {
        if self.unified { "v2" } else { "v1" }
    }

    fn base(&self, controller: &str) -> PathBuf {
        match self.unified {
            true => self.root.clone(),
            false => self.root.join(controller),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    hierarchy: Hierarchy,
    /// Below the hierarchy's root.
    path: PathBuf,
    #[serde(default)]
    denied_devices: Vec<devices::Number>,
}

impl Cgroup {
    pub(crate) fn new(hierarchy: &Hierarchy, parent: &str, name: &str) -> Self {
        Self {
            hierarchy: hierarchy.clone(),
            path: Path::new(parent.trim_start_matches('/')).join(name),
            denied_devices: Vec::new(),
        }
    }

    /// Its processes cannot open these devices, by whatever name. Files that are no devices are passed over.
    pub(crate) fn denying(self, files: &[PathBuf]) -> Self {
        let denied_devices = files
            .iter()
            .filter_map(|file| devices::Number::of(file))
            .collect();
        Self {
            denied_devices,
            ..self
        }
    }

    fn directory(&self, controller: &str) -> PathBuf {
        self.hierarchy.base(controller).join(&self.path)
    }

    /// Each directory, and its controller's name if it has just one.
    pub(crate) fn directories(&self) -> Vec<(&'static str, PathBuf)> {
        let controllers: &[_] = match self.hierarchy.unified {
            true => &[""],
            false => &V1_CONTROLLERS,
        };
        let for_devices =
            (!self.hierarchy.unified && !self.denied_devices.is_empty()).then_some(&"devices");
        let named = |name: &&'static str| (*name, self.directory(name));
        controllers.iter().chain(for_devices).map(named).collect()
    }

    /// A control file's name starts with its controller's.
    fn file(&self, name: &str) -> PathBuf {
        let controller = name.split('.').next().unwrap_or_default();
        self.directory(controller).join(name)
    }

    fn set(&self, name: &str, value: impl ToString) -> Result<(), FileError> {
        write(&self.file(name), &value.to_string())
    }

    fn counter(&self, name: &str, key: &str) -> u64 {
        let text = host::read(self.file(name));
        let value = if key.is_empty() {
            Some(text.trim())
        } else {
            host::field(&text, key, ' ')
        };
        value.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn create(&self, resource_limits: &ResourceLimits) -> Result<(), FileError> {
        for (controller, _) in self.directories() {
            let mut above = self.hierarchy.base(controller);
            for name in &self.path {
                let directory = above.join(name);
                fs::create_dir_all(&directory).map_err(failed("create", &directory))?;
                if self.hierarchy.unified {
                    delegate(&above)?;
                }
                // Such a group starts with no cores and no memory, and so takes no process.
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    if controller == "cpuset" && host::read(directory.join(file)).trim().is_empty()
                    {
                        write(&directory.join(file), &host::read(above.join(file)))?;
                    }
                }
                above = directory;
            }
        }
        if let Some(cores) = resource_limits.core_list() {
            self.set("cpuset.cpus", cores)?;
        }
        if self.hierarchy.unified {
            let directory = self.directory("");
            devices::deny(&directory, &self.denied_devices)
                .map_err(failed("restrict the devices of", &directory))?;
            self.limit_v2(resource_limits)
        } else {
            (self.denied_devices.iter()).try_for_each(|device| self.set("devices.deny", device))?;
            self.limit_v1(resource_limits)
        }
    }

    fn limit_v2(&self, resource_limits: &ResourceLimits) -> Result<(), FileError> {
        // The mapping that runc 1.1 uses, so that tasks and containers weigh alike.
        self.set(
            "cpu.weight",
            1 + (resource_limits.shares() - 2) * 9999 / 262_142,
        )?;
        if resource_limits.hard_cpu {
            let quota = resource_limits.quota(CPU_PERIOD_MICROS);
            self.set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
        }
        if resource_limits.memory_limit != Some(resource_limits.memory_reserved) {
            self.set("memory.low", resource_limits.memory_reserved)?;
        }
        // A kernel without swap accounting has no such file.
        let _ = self.set("memory.swap.max", 0);
        (resource_limits.memory_limit).map_or(Ok(()), |limit| self.set("memory.max", limit))
    }

    fn limit_v1(&self, resource_limits: &ResourceLimits) -> Result<(), FileError> {
        self.set("cpu.shares", resource_limits.shares())?;
        if resource_limits.hard_cpu {
            self.set("cpu.cfs_period_us", CPU_PERIOD_MICROS)?;
            self.set("cpu.cfs_quota_us", resource_limits.quota(CPU_PERIOD_MICROS))?;
        }
        if resource_limits.memory_limit != Some(resource_limits.memory_reserved) {
            self.set(
                "memory.soft_limit_in_bytes",
                resource_limits.memory_reserved,
            )?;
        }
        let _ = self.set("memory.swappiness", 0);
        (resource_limits.memory_limit)
            .map_or(Ok(()), |limit| self.set("memory.limit_in_bytes", limit))
    }

    /// Moves the calling process in.
    pub(crate) fn join(&self) -> Result<(), FileError> {
        let mut directories = self.directories().into_iter();
        directories.try_for_each(|(_, directory)| write(&directory.join("cgroup.procs"), "0"))
    }

    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let file = match self.hierarchy.unified {
            true => "memory.events",
            false => "memory.oom_control",
        };
        self.counter(file, "oom_kill") > 0
    }

    pub(crate) fn usage(&self) -> Usage {
        let micros = |key| Duration::from_micros(self.counter("cpu.stat", key));
        let nanos = |file, key| Duration::from_nanos(self.counter(file, key));
        let throttled_periods = self.counter("cpu.stat", "nr_throttled");
        if self.hierarchy.unified {
            return Usage {
                user: micros("user_usec"),
                system: micros("system_usec"),
                throttled: micros("throttled_usec"),
                throttled_periods,
                resident: self.counter("memory.stat", "anon"),
                cache: self.counter("memory.stat", "file"),
                shared: self.counter("memory.stat", "shmem"),
                charged: self.counter("memory.current", ""),
            };
        }
        Usage {
            user: nanos("cpuacct.usage_user", ""),
            system: nanos("cpuacct.usage_sys", ""),
            throttled: nanos("cpu.stat", "throttled_time"),
            throttled_periods,
            resident: self.counter("memory.stat", "total_rss"),
            cache: self.counter("memory.stat", "total_cache"),
            shared: self.counter("memory.stat", "total_shmem"),
            charged: self.counter("memory.usage_in_bytes", ""),
        }
    }

    /// The memory that the kernel could not drop: anonymous and shared, without the page cache.
    pub(crate) fn held_memory(&self) -> u64 {
        let keys = match self.hierarchy.unified {
            true => ["anon", "shmem"],
            false => ["total_rss", "total_shmem"],
        };
        keys.iter()
            .map(|key| self.counter("memory.stat", key))
            .sum()
    }

    /// Kills whatever is still inside. One that is stuck in the kernel keeps the group in place.
    pub(crate) fn remove(&self) {
        for (_, directory) in self.directories() {
            for _ in 0..REMOVAL_ATTEMPTS {
                match fs::remove_dir(&directory) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                    _ => break,
                }
                let members = host::read(directory.join("cgroup.procs"));
                // A process of another PID namespace is listed as 0.
                let pids = members.lines().filter_map(|line| line.parse().ok());
                for pid in pids.filter(|pid| *pid > 0) {
                    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                }
                std::thread::sleep(REMOVAL_PAUSE);
            }
        }
    }
}

/// Lets the groups below one have limits.
fn delegate(directory: &Path) -> Result<(), FileError> {
    write(
        &directory.join("cgroup.subtree_control"),
        "+cpu +cpuset +memory",
    )
}

fn write(path: &Path, value: &str) -> Result<(), FileError> {
    fs::write(path, value).map_err(failed("write", path))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine has one version or the other, so plain files stand in for the second.
    #[test]
    fn version_2_gets_its_own_files() {
        let root = tempfile::tempdir().unwrap();
        let offer = |list| fs::write(root.path().join("cgroup.controllers"), list).unwrap();
        offer("cpuset cpu io");
        let lacking = Hierarchy::find(root.path()).unwrap_err();
        assert!(
            lacking.to_string().ends_with("has no memory controller"),
            "{lacking}"
        );
        offer("cpuset cpu io memory");
        let cgroup = Cgroup::new(&Hierarchy::find(root.path()).unwrap(), "/parent", "task");
        let resource_limits = ResourceLimits {
            mhz: 500,
            mhz_per_core: 2000,
            hard_cpu: true,
            cores: vec![2, 3],
            memory_reserved: 1000,
            memory_limit: Some(3000),
        };
        cgroup.create(&resource_limits).unwrap();
        for (file, expected) in [
            ("cgroup.subtree_control", "+cpu +cpuset +memory"),
            ("parent/cgroup.subtree_control", "+cpu +cpuset +memory"),
            ("parent/task/cpu.weight", "19"),
            ("parent/task/cpu.max", "25000 100000"),
            ("parent/task/cpuset.cpus", "2,3"),
            ("parent/task/memory.low", "1000"),
            ("parent/task/memory.max", "3000"),
            ("parent/task/memory.swap.max", "0"),
        ] {
            assert_eq!(host::read(root.path().join(file)), expected, "{file}");
        }
        assert!(!cgroup.ran_out_of_memory());
        cgroup.set("memory.events", "oom 1\noom_kill 1\n").unwrap();
        assert!(cgroup.ran_out_of_memory());
    }
}

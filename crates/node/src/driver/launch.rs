//! What every driver needs to know about a task that it is to start.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::environment::{Environment, OutputFile, Site};
use muster_model::job::{JobType, Task, TextMap, matches_glob};
use muster_model::node::Fingerprint;

use super::login::login;
use super::settings::Block;
use super::{DriverCapabilities, FileSystem};
use crate::alloc_dir::{AllocDir, OPEN_TO_ALL};
use crate::cgroup::{Cgroup, Hierarchy, ResourceLimits};
use crate::config::Config;
use crate::devices::{Access, Devices};
use crate::files::{FileError, failed};
use crate::host::MIB;
use crate::log_files::Limits;
use crate::process::{Failure, Mount, Process};
use crate::sandbox::Sandbox;
use crate::supervisor::{Lifetime, Pool, Spec, Supervised};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

impl ResourceLimits {
    pub(crate) fn of(allocation: &Allocation, task: &Task, mhz_per_core: i64) -> Self {
        let resources = task.resources();
        let mut grants = allocation.grant().cores.iter();
        let own = grants.find(|grant| grant.task == task.name);
        let bytes = |mb: i64| mb.saturating_mul(MIB.cast_signed());
        let reserved = resources.memory_mb();
        let most = match resources.memory_max_mb() {
            most if most != 0 && allocation.template.oversubscribed => most,
            _ => reserved,
        };
        Self {
            mhz: own.map_or(resources.cpu(), |grant| grant.mhz),
            mhz_per_core,
            hard_cpu: false,
            cores: own.map(|grant| grant.cores.clone()).unwrap_or_default(),
            memory_reserved: bytes(reserved),
            memory_limit: (most > 0).then(|| bytes(most)),
        }
    }
}

pub(crate) struct Launch<'a> {
    pub(crate) config: &'a Config,
    pub(crate) node: &'a Fingerprint,
    /// See [`agent_variables`].
    pub(crate) agent_variables: &'a TextMap,
    pub(crate) devices: &'a Devices,
    pub(crate) allocation: &'a Allocation,
    pub(crate) task: &'a Task,
    /// Those of the task's driver.
    pub(crate) capabilities: DriverCapabilities,
    /// Parents come before what lies in them.
    pub(crate) volumes: &'a [Mount],
    /// These override the task's `env`.
    pub(crate) variables: &'a TextMap,
    /// What its `secret` blocks have read.
    pub(crate) secrets: &'a TextMap,
    pub(crate) dir: &'a AllocDir,
    /// The driver's own, to keep what `recover` needs. It is removed before each new run.
    pub(crate) run_dir: &'a Path,
    /// Set for a simple allocation, whose task runs under one of these supervisors and has no `run_dir`.
    pub(crate) supervisors: Option<&'a Pool>,
    pub(crate) delays_logs: bool,
    pub(crate) is_restart: bool,
}

/// Whether an exit code of 0 means that the task is done.
pub(crate) fn is_meant_to_end(task: &Task, job_type: JobType) -> bool {
    !task.is_sidecar() && (job_type.is_batch() || task.hook().is_some())
}

pub(super) fn is_denied(name: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| matches_glob(pattern, name))
}

/// The agent's own variables, less those that its configuration keeps from tasks.
pub(crate) fn agent_variables(config: &Config) -> TextMap {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| !is_denied(name, &config.denied_variables))
        .collect()
}

/// What is worked out before each start, whatever the driver.
pub(super) struct Plan<'a> {
    pub(super) environment: Environment<'a>,
    pub(super) config: Block,
    pub(super) devices: Access,
    pub(super) sandbox: Option<Sandbox>,
}

impl<'a> Launch<'a> {
    /// A task's variables, as it sees them itself.
    pub(crate) fn environment(&self) -> Environment<'a> {
        let Self {
            config,
            node,
            allocation,
            task,
            dir,
            ..
        } = *self;
        let [shared, local, secrets] = if self.capabilities.is_isolated() {
            ["/alloc", "/local", "/secrets"].map(PathBuf::from)
        } else {
            [dir.shared(), dir.local(&task.name), dir.secrets(&task.name)]
        };
        let mut inherited = self.inherited_variables();
        let sandbox = Sandbox::of(config, allocation).ok().flatten();
        if let Some(ip) = sandbox.and_then(|sandbox| sandbox.address) {
            for port in &allocation.grant().ports {
                let (label, address) = (&port.label, SocketAddr::new(ip, port.inner()));
                inherited.insert(format!("NOMAD_ALLOC_IP_{label}"), ip.to_string());
                inherited.insert(format!("NOMAD_ALLOC_ADDR_{label}"), address.to_string());
                inherited.insert(format!("NOMAD_ALLOC_INTERFACE_{label}"), "eth0".into());
            }
        }
        let site = Site {
            node,
            region: &config.region,
            alloc_dir: &shared.to_string_lossy(),
            local_dir: &local.to_string_lossy(),
            secrets_dir: &secrets.to_string_lossy(),
            inherited,
            secrets: self.secrets.clone(),
        };
        let mut environment = Environment::new(allocation, task, site);
        environment.extend(self.variables.clone());
        environment
    }

    /// The agent's own variables mean nothing inside an image.
    fn inherited_variables(&self) -> TextMap {
        let Self {
            config,
            task,
            capabilities,
            ..
        } = *self;
        if capabilities.file_system == FileSystem::Image {
            return TextMap::new();
        }
        // Nor are they for a person's command, which brings its own.
        let is_shown = !task.verbatim && !capabilities.is_for_people;
        let mut variables = match is_shown {
            true => self.agent_variables.clone(),
            false => [("PATH".into(), DEFAULT_PATH.into())].into_iter().collect(),
        };
        if let Ok(Some(login)) = login(config, task, capabilities) {
            variables.insert("USER".into(), login.name.clone());
            variables.insert("LOGNAME".into(), login.name);
            variables.insert("HOME".into(), login.home);
        }
        if capabilities.is_isolated() {
            variables.insert("TMPDIR".into(), "/tmp".into());
        }
        variables
    }

    pub(super) fn plan(&self) -> Result<Plan<'a>, Failure> {
        let mut environment = self.environment();
        let devices = self.devices.access(
            self.allocation,
            self.task,
            self.capabilities.hides_other_devices(),
        );
        let devices = devices.map_err(Failure::setup)?;
        environment.extend(devices.variables.clone());
        // Elsewhere in `env`, a reference to nothing stays as it is. It must not become somebody's password.
        let is_unfilled = |value: &str| {
            !self.task.secrets.is_empty() && environment.interpolate(value).contains("${secret.")
        };
        if let Some((name, value)) = self.task.env.iter().find(|(_, value)| is_unfilled(value)) {
            return Err(Failure::config(format!(
                "env.{name}: {value:?} names a key that its secret does not have"
            )));
        }
        let mut config = Block::read(self.task, &environment)?;
        if self.task.driver == "podman" {
            super::podman::translate(&mut config, self.allocation.id())?;
        }
        Ok(Plan {
            config,
            sandbox: Sandbox::of(self.config, self.allocation).map_err(Failure::setup)?,
            environment,
            devices,
        })
    }

    /// Those of the task's container engine.
    pub(super) fn engine_settings(&self) -> &'a crate::plugins::Docker {
        self.config.plugins.engine(&self.task.driver)
    }

    pub(super) fn resource_limits(&self) -> ResourceLimits {
        ResourceLimits::of(self.allocation, self.task, self.node.mhz_per_core())
    }

    pub(super) fn log_limits(&self) -> Option<Limits> {
        let logs = self.task.logs();
        (!logs.disabled()).then(|| Limits {
            files: if logs.keep_all {
                u64::MAX
            } else {
                logs.max_files().into()
            },
            file_bytes: u64::from(logs.max_file_size_mb()) * MIB,
        })
    }

    /// Lets any user write to a directory of the allocation's. A link in its place is refused.
    pub(super) fn open_to_all(&self, path: &Path) -> Result<(), FileError> {
        self.set_mode(path, OPEN_TO_ALL)
    }

    pub(super) fn set_mode(&self, path: &Path, mode: u32) -> Result<(), FileError> {
        let change =
            || crate::files::open_directory(path)?.set_permissions(Permissions::from_mode(mode));
        change().map_err(failed("set the mode of", path))
    }

    /// The group's tasks may run as different users. They may also have removed what is below `alloc/`.
    pub(super) fn share_alloc_dir(&self) -> Result<(), FileError> {
        let shared = self.dir.shared();
        for name in ["data", "tmp"] {
            let _ = self.open_to_all(&shared.join(name));
        }
        self.open_to_all(&shared)
    }

    /// For the drivers that run a command of the host's: all but where it runs.
    pub(super) fn spec(&self, plan: Plan<'_>) -> Result<Spec, Failure> {
        Ok(Spec {
            allocation: self.supervisors.map(|_| self.allocation.id()),
            delays_logs: self.delays_logs,
            task: self.task.name.clone(),
            program: (plan.config.required("command")?).into(),
            arguments: plan.config.texts("args")?,
            environment: plan.environment.into_variables().into_iter().collect(),
            work_dir: (plan.config.absolute_path("work_dir"))?.unwrap_or_else(|| {
                match self.capabilities.is_isolated() {
                    true => "/".into(),
                    false => self.dir.task(&self.task.name),
                }
            }),
            account: super::owner(self.config, self.task, self.capabilities)
                .map_err(Failure::setup)?,
            log_dir: self.dir.logs(),
            log_limits: self.log_limits(),
            open_files: self.config.task_open_files,
            oom_score_adjustment: None,
            network: plan.sandbox.map(|sandbox| sandbox.namespace),
            jail: None,
            confinement: None,
            output_files: OutputFile::of(
                self.allocation,
                self.task,
                &self.node.name,
                self.is_restart,
            ),
            stops_group: self.task.kill_process_group,
            umask: self.task.umask_bits(),
        })
    }

    pub(super) fn lifetime(&self) -> Lifetime {
        if self.config.ephemeral {
            Lifetime::DieWithAgent
        } else {
            Lifetime::Outlive
        }
    }

    pub(super) fn cgroup(&self, hierarchy: &Hierarchy) -> Cgroup {
        let name = format!("{}.{}", self.allocation.id(), self.position());
        Cgroup::new(hierarchy, &self.config.plugins.exec.cgroup_parent, &name)
    }

    /// The task's place in its group. Unlike its name, this is valid in any other name.
    pub(super) fn position(&self) -> usize {
        let mut tasks = self.allocation.group().tasks.iter();
        (tasks.position(|task| task.name == self.task.name)).unwrap_or(0)
    }

    pub(super) async fn supervise(&self, spec: &Spec) -> Result<Arc<dyn Process>, Failure> {
        let (id, lifetime) = (self.allocation.id(), self.lifetime());
        Ok(Arc::new(match self.supervisors {
            Some(pool) => pool.start(id, spec, lifetime).await?,
            None => Supervised::start(id, self.run_dir, spec, lifetime).await?,
        }))
    }

    /// An artifact, a template or a dispatch payload may lack the permission to be run.
    /// Says whether `path` is a file inside the allocation's directory.
    pub(super) fn make_executable(&self, path: &Path) -> bool {
        let Ok(inside) = path.strip_prefix(self.dir.root()) else {
            return false;
        };
        let Ok(file) = self.dir.find(inside).and_then(|found| found.open()) else {
            return false;
        };
        if file
            .metadata()
            .is_ok_and(|metadata| !is_executable(&metadata))
        {
            let _ = file.set_permissions(Permissions::from_mode(0o755));
        }
        true
    }
}

pub(super) fn is_executable(file: &fs::Metadata) -> bool {
    file.is_file() && file.permissions().mode() & 0o111 != 0
}

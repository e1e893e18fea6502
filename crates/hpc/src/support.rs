//! What a job asks of a batch system, and which of that cannot be had there.

use std::collections::BTreeSet;

use muster_backend::Findings;
use muster_model::inventory::{BatchPool, Inventory, Machine, Size};
use muster_model::job::{HOST_DRIVER, Hook, Job, Task, TaskGroup};

use crate::config::{Config, Defaults, Runtime, is_word};
use crate::pools;
use crate::script::{Settings, file_mode, place, signal_name};
use crate::system::slurm::hosts;
use crate::system::{OptionError, Setting};

/// Slurm's figure for a node whose memory nobody has told it.
const UNCOUNTED_MEMORY_MB: u64 = 1;
/// Slurm options that change what the job takes, but not what its queue is charged.
const RESIZING: [&str; 3] = ["cpus-per-", "mem", "exclusive"];

#[derive(Debug, thiserror::Error)]
#[error("{title} has no partition for the pool {pool:?}")]
pub(crate) struct UnknownPool {
    title: &'static str,
    pool: String,
}

/// One job in one pool.
pub(crate) struct Placed<'a> {
    config: &'a Config,
    inventory: &'a Inventory,
    pub(crate) pool: &'a BatchPool,
    job: &'a Job,
    mhz_per_core: u64,
    /// With the job's own say.
    pub(crate) defaults: Defaults,
}

/// The most that a group's tasks need at one time.
fn peak(group: &TaskGroup, need: impl Fn(&Task) -> u64) -> u64 {
    let during = |runs: fn(&Task) -> bool| -> u64 {
        let tasks = group.tasks.iter().filter(|task| runs(task));
        tasks.map(&need).fold(0, u64::saturating_add)
    };
    let phases = [
        during(|task| task.hook() == Some(Hook::Prestart)),
        during(|task| task.is_sidecar() || matches!(task.hook(), None | Some(Hook::Poststart))),
        during(|task| task.hook() == Some(Hook::Poststop)),
    ];
    phases.into_iter().max().unwrap_or(0)
}

/// A cap counts GPUs for work that has any, and CPUs otherwise.
pub(crate) fn slots(size: Size, nodes: usize) -> u64 {
    let each = if size.gpus > 0 { size.gpus } else { size.cpus };
    each.saturating_mul(nodes as u64)
}

impl<'a> Placed<'a> {
    pub(crate) fn new(
        config: &'a Config,
        inventory: &'a Inventory,
        pool: &str,
        job: &'a Job,
        mhz_per_core: i64,
    ) -> Result<Self, UnknownPool> {
        let title = crate::system::of(config.kind).title();
        let pool = (inventory.pool(pool)).ok_or_else(|| UnknownPool {
            title,
            pool: pool.into(),
        })?;
        let own = Defaults {
            options: job.hpc_options().into_iter().map(String::from).collect(),
            project: job.hpc_project().map(String::from),
            gpu_type: job.hpc_gpu_type().map(String::from),
            ..Defaults::default()
        };
        Ok(Self {
            config,
            inventory,
            pool,
            job,
            mhz_per_core: mhz_per_core.unsigned_abs().max(1),
            defaults: pools::defaults(config, pool).overlaid(&own),
        })
    }

    pub(crate) fn machines(&self) -> impl Iterator<Item = &'a Machine> {
        self.inventory.machines_in(&self.pool.partition)
    }

    /// What each node has to have for a copy of `group`. All nodes of a gang get the same.
    pub(crate) fn size(&self, group: &TaskGroup) -> Size {
        let groups = self
            .job
            .groups
            .iter()
            .filter(|it| it.count() > 0 && self.job.is_gang());
        let most = |need: &dyn Fn(&Task) -> u64| {
            let peaks = groups.clone().chain([group]).map(|it| peak(it, need));
            peaks.max().unwrap_or(0)
        };
        let mhz = most(&|task| match task.resources().cores() {
            0 => task.resources().cpu().unsigned_abs(),
            cores => u64::from(cores).saturating_mul(self.mhz_per_core),
        });
        let gpus = |task: &Task| {
            task.resources()
                .devices
                .iter()
                .map(|it| u64::from(it.count()))
                .sum()
        };
        Size {
            cpus: mhz.div_ceil(self.mhz_per_core).max(1),
            memory_mb: most(&|task| task.resources().memory_mb().unsigned_abs()),
            gpus: most(&gpus),
        }
    }

    /// Those that the devices of `group` name, or of its whole gang. The job's `gpu_type` replaces them.
    fn gpu_models(&self, group: &TaskGroup) -> BTreeSet<String> {
        let groups = self.job.groups.iter();
        let gang = groups.filter(|it| it.count() > 0 && self.job.is_gang());
        let tasks = gang.chain([group]).flat_map(|it| &it.tasks);
        let devices = tasks.flat_map(|task| &task.resources().devices);
        let models = devices.filter_map(|it| it.name.splitn(3, '/').nth(2));
        let models = models.filter(|it| !it.is_empty() && self.job.hpc_gpu_type().is_none());
        models.map(String::from).collect()
    }

    pub(crate) fn gpu_type(&self, group: &TaskGroup) -> Option<String> {
        let model = self.gpu_models(group).pop_first();
        model.or_else(|| self.defaults.gpu_type.clone())
    }

    /// Without what this cluster does not count.
    pub(crate) fn requested(&self, mut size: Size) -> Size {
        let mut machines = self.machines().peekable();
        if machines.peek().is_some() && machines.all(|it| it.total.memory_mb <= UNCOUNTED_MEMORY_MB)
        {
            size.memory_mb = 0;
        }
        if self.defaults.request_gpus == Some(false) {
            size.gpus = 0;
        }
        size
    }

    /// Each list by itself, so that a job's first word is never the value of a pool's last option.
    pub(crate) fn options(&self) -> Result<Vec<Setting>, OptionError> {
        let (all, system) = (&self.defaults.options, crate::system::of(self.config.kind));
        let (of_pool, own) = all.split_at(all.len() - self.job.hpc_options().len());
        Ok([system.read_options(of_pool)?, system.read_options(own)?].concat())
    }

    /// Those of muster's list and the job's own that exist: one unknown name would reject the job.
    pub(crate) fn excluded(&self, listed: &BTreeSet<String>) -> BTreeSet<String> {
        let mut names = self.excluded_by_options();
        names.extend(listed.iter().cloned());
        let known = self.inventory.machines.iter().map(|it| &it.name);
        match names.is_empty() {
            true => names,
            false => known.filter(|it| names.contains(*it)).cloned().collect(),
        }
    }

    fn excluded_by_options(&self) -> BTreeSet<String> {
        let options = self.options().unwrap_or_default().into_iter();
        let lists = options
            .filter(|it| it.name == "exclude")
            .filter_map(|it| it.value);
        lists.flat_map(|list| hosts::expand(&list)).collect()
    }

    /// `user` is the Unix user that it would run as.
    pub(crate) fn check(&self, user: &str) -> Findings {
        let mut findings = Findings::default();
        self.check_options(&mut findings);
        for group in &self.job.groups {
            let mut found = Findings::default();
            self.check_group(group, &mut found);
            for task in &group.tasks {
                let mut of_task = Findings::default();
                self.check_task(task, user, &mut of_task);
                found.nest(&format!("task {:?}", task.name), of_task);
            }
            findings.nest(&format!("group {:?}", group.name()), found);
        }
        findings
    }

    fn check_options(&self, findings: &mut Findings) {
        let options = self.options().unwrap_or_else(|why| {
            findings.errors.push(format!("hpc: {why}"));
            Vec::new()
        });
        for Setting { name, .. } in options {
            if RESIZING.iter().any(|start| name.starts_with(start)) {
                findings.warnings.push(format!(
                    "hpc: with --{name} the job may take more than its resources blocks, which are all that its queue is charged"
                ));
            }
        }
        let known = self.excluded(&BTreeSet::new());
        if let Some(name) = self.excluded_by_options().difference(&known).next() {
            let warning =
                format!("hpc: --exclude names {name:?}, which is no node and is left out");
            findings.warnings.push(warning);
        }
        if self.job.hpc_gpu_type().is_some() && !crate::system::of(self.config.kind).has_gpu_types()
        {
            let error = "hpc: gpu_type means nothing to PBS; name the site's resource in an option, as in \"-l select=1:model=a100\"";
            findings.errors.push(error.into());
        }
    }

    fn check_group(&self, group: &TaskGroup, findings: &mut Findings) {
        let networks = group
            .tasks
            .iter()
            .flat_map(|task| &task.resources().networks);
        let mut networks = networks.chain(&group.networks);
        let remaps = |port: &muster_model::job::Port| port.to > 0 && port.to != port.value;
        refuse(
            findings,
            [
                ("a service block", !group.services.is_empty()),
                ("a volume block", !group.volumes.is_empty()),
                (
                    "a network mode other than host",
                    group.own_network().is_some(),
                ),
                (
                    "a network's dns block",
                    networks.clone().any(|it| it.dns.is_some()),
                ),
                ("a port's `to`", networks.any(|it| it.ports().any(remaps))),
            ],
        );
        let nodes = match self.job.is_gang() {
            true => self.job.groups.iter().map(|it| it.count() as usize).sum(),
            false => 1,
        };
        let size = self.size(group);
        let slots = slots(size, nodes);
        if let Some(most) = self.job.hpc_max_slots().filter(|it| u64::from(*it) < slots) {
            let error = format!("it needs {slots} slots at once, and hpc.max_slots is {most}");
            findings.errors.push(error);
        }
        let (models, kind) = (self.gpu_models(group), self.gpu_type(group));
        if models.len() > 1 && crate::system::of(self.config.kind).has_gpu_types() {
            let error =
                format!("one batch job has one type of GPU, and its devices name {models:?}");
            findings.errors.push(error);
        }
        if let Some(kind) = kind.as_ref().filter(|it| !is_word(it, "._-")) {
            findings.errors.push(format!(
                "{kind:?} cannot be a type of GPU; set hpc.gpu_type to the batch system's name for it"
            ));
        }
        let misfit = self.misfit(self.requested(size), kind.as_deref(), nodes);
        findings.errors.extend(misfit);
    }

    /// Nodes count whatever their state: work waits for one that is down.
    fn misfit(&self, size: Size, gpu_type: Option<&str>, nodes: usize) -> Option<String> {
        let typed = size.gpus > 0 && crate::system::of(self.config.kind).has_gpu_types();
        let kind = gpu_type.filter(|_| typed);
        let fitting = self.machines().filter(
            |Machine {
                 total, gpu_type, ..
             }| {
                (size.cpus <= total.cpus && size.memory_mb <= total.memory_mb)
                    && size.gpus <= total.gpus
                    && kind.is_none_or(|kind| gpu_type.split(',').any(|it| it == kind))
            },
        );
        let (fitting, partition) = (fitting.count(), &self.pool.partition);
        // Some clusters add nodes as jobs ask for them.
        self.machines().next().filter(|_| fitting < nodes)?;
        let kind = kind
            .map(|it| format!(" of type {it:?}"))
            .unwrap_or_default();
        let Size {
            cpus,
            memory_mb,
            gpus,
        } = size;
        Some(format!(
            "it needs {nodes} node(s) with {cpus} CPU(s), {memory_mb} MB and {gpus} GPU(s){kind} each, and the partition {partition:?} has {fitting} such"
        ))
    }

    fn check_task(&self, task: &Task, user: &str, findings: &mut Findings) {
        let (has_image, runtime) = (task.driver == "docker", self.defaults.runtime);
        let identities = task
            .identities
            .iter()
            .chain(task.default_identity.as_deref());
        let devices = &task.resources().devices;
        let templates = || task.templates.iter();
        let is_set = |key| task.config.get(key).is_some_and(|it| !it.is_null());
        refuse(
            findings,
            [
                ("a service block", !task.services.is_empty()),
                ("an artifact block", !task.artifacts.is_empty()),
                ("a volume_mount block", !task.volume_mounts.is_empty()),
                ("a secret block", !task.secrets.is_empty()),
                ("a csi_plugin block", task.csi_plugin.is_some()),
                (
                    "the driver exec2, java or podman",
                    task.driver != task.driver_family(),
                ),
                ("a vault block", task.vault.is_some()),
                (
                    "an identity's token",
                    identities.into_iter().any(|it| it.env || it.file),
                ),
                (
                    "a device's constraint",
                    devices.iter().any(|it| !it.constraints.is_empty()),
                ),
                (
                    "a template with `source`",
                    templates().any(|it| !it.source().is_empty()),
                ),
                ("a template with `env`", templates().any(|it| it.env())),
                (
                    "a template with actions, rather than plain text,",
                    templates().any(|it| it.data().contains(it.left_delimiter())),
                ),
                (
                    "a template's uid, gid or special perms",
                    templates().any(|it| it.uid.max(it.gid) >= Some(0) || file_mode(it).is_none()),
                ),
                ("this kill_signal", signal_name(&task.kill_signal).is_none()),
                (
                    "a NUL in `env`",
                    task.env.values().any(|it| it.contains('\0')),
                ),
                (
                    "under enroot, config.work_dir",
                    has_image && runtime == Some(Runtime::Enroot) && is_set("work_dir"),
                ),
            ],
        );
        let in_config = Settings::read(task, |text| Ok(text.into())).err();
        let in_templates =
            templates().find_map(|template| place(template.destination(), "/work", task).err());
        let errors = in_config.into_iter().chain(in_templates);
        let mut errors: Vec<_> = errors.map(|error| error.to_string()).collect();
        // The pool has its own map from tokens to users.
        if !task.user.is_empty() && task.user != user && task.driver != HOST_DRIVER {
            errors.push(format!(
                "user: it would run as {user:?}, not {:?}",
                task.user
            ));
        }
        if has_image && runtime.is_none() {
            errors.push("driver \"docker\" needs a pool with a container `runtime`".into());
        }
        // Container runtimes take paths in lists.
        let unfit: &[char] = if has_image {
            &['/', '\0', ':', ',']
        } else {
            &['/', '\0']
        };
        if ["", ".", "..", "alloc"].contains(&task.name.as_str()) || task.name.contains(unfit) {
            errors.push("its name cannot be a directory's".into());
        }
        findings.errors.extend(errors);
        let warnings = [
            (
                "driver \"exec\" runs without isolation, and without /alloc and /local",
                task.driver == "exec",
            ),
            (
                "memory_max has no effect",
                task.resources().memory_max_mb() != 0,
            ),
            ("shutdown_delay has no effect", task.shutdown_delay.0 > 0),
            ("its actions cannot be run", !task.actions.is_empty()),
        ];
        let warnings = warnings.into_iter().filter(|(_, applies)| *applies);
        (findings.warnings).extend(warnings.map(|(what, _)| format!("in a batch job {what}")));
    }
}

fn refuse<const N: usize>(findings: &mut Findings, features: [(&str, bool); N]) {
    let used = features.into_iter().filter(|(_, is_used)| *is_used);
    (findings.errors).extend(used.map(|(what, _)| format!("{what} cannot work in a batch job")));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Kind;

    #[test]
    fn each_group_has_its_own_type_of_gpu_and_a_gang_only_one() {
        let config = Config::new(Kind::Slurm, "hpc");
        let inventory = pools::assumed(&config, "hpc-gpu");
        let groups = [
            ("a", "nvidia/gpu/a100"),
            ("b", "nvidia/gpu/h100"),
            ("c", "nvidia/gpu"),
        ];
        let groups = groups.map(|(name, device)| {
            let resources = json!({"Devices": [{"Name": device, "Count": 1}]});
            json!({"Name": name, "Tasks": [{"Name": "t", "Resources": resources}]})
        });
        let judge = |mut job: serde_json::Value| {
            job["TaskGroups"] = json!(groups);
            let mut job: Job = serde_json::from_value(job).unwrap();
            job.canonicalize();
            let placed = Placed::new(&config, &inventory, "hpc-gpu", &job, 1000).unwrap();
            let types = job
                .groups
                .iter()
                .map(|it| placed.gpu_type(it).unwrap_or_default());
            let types: Vec<_> = types.collect();
            let errors = placed.check("ada").errors.concat();
            (types, errors.contains("one type of GPU"))
        };
        let (types, is_refused) = judge(json!({"ID": "j", "Type": "batch"}));
        assert_eq!(types, ["a100", "h100", ""]);
        assert!(!is_refused);
        assert!(judge(json!({"ID": "j", "Type": "batch", "Gang": {}})).1);
    }
}

//! What a `slurm` or `pbs` block of the configuration says.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_model::inventory::{Capacity, SlotKind};

/// In `job_dir` and `image_cache`, it stands for the Unix user.
const USER_PLACEHOLDER: &str = "{user}";
const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Slurm,
    Pbs,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub kind: Kind,
    pub name: String,
    /// On a file system that the login and compute nodes share.
    pub job_dir: String,
    pub ssh: Option<Ssh>,
    /// For the batch system's commands.
    pub env: BTreeMap<String, String>,
    /// From the name of an ACL token to a Unix user.
    pub users: BTreeMap<String, String>,
    pub allow_root: bool,
    pub keep_directories: bool,
    pub poll_interval: Duration,
    pub inventory_interval: Duration,
    pub sweep_interval: Duration,
    pub command_timeout: Duration,
    /// How long after a job's end its files may take to appear.
    pub file_grace: Duration,
    /// How far apart Slurm's nice values are for work of different priority.
    pub nice_step: u32,
    pub compute_pool: Option<String>,
    pub auxiliary_pool: Option<String>,
    pub defaults: Defaults,
    pub partitions: BTreeMap<String, Partition>,
    pub virtual_pools: BTreeMap<String, VirtualPool>,
}

#[derive(Clone, Debug, Default)]
pub struct Ssh {
    pub host: String,
    pub port: Option<u16>,
    /// The login for queries, and for jobs while ACLs are off.
    pub user: Option<String>,
    pub identity_file: Option<String>,
    /// As `ssh -o` takes them.
    pub options: Vec<String>,
    /// Reach other users through `sudo` there, instead of logging in as them.
    pub sudo: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Partition {
    pub description: Option<String>,
    pub slot_kind: Option<SlotKind>,
    pub capacity: Capacity,
    pub defaults: Defaults,
}

#[derive(Clone, Debug, Default)]
pub struct VirtualPool {
    pub partition: String,
    pub description: Option<String>,
    pub defaults: Defaults,
}

/// What a job gets unless it, or a nearer block, says otherwise. Lists add up.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub options: Vec<String>,
    pub project: Option<String>,
    pub gpu_type: Option<String>,
    /// Off for a cluster that does not count its GPUs.
    pub request_gpus: Option<bool>,
    pub runtime: Option<Runtime>,
    pub runtime_options: Vec<String>,
    pub image_cache: Option<String>,
    /// Lines of bash, such as `module load cuda`, that run on each node before its tasks.
    pub setup: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(
        "{0:?} cannot name a pool: use up to {MAX_NAME_BYTES} letters, digits, `-` and `_`, and neither \"all\" nor \"default\""
    )]
    PoolName(String),
    #[error("job_dir is required: a directory that all of its nodes share")]
    NoJobDir,
    #[error("ssh.host is required")]
    NoSshHost,
    #[error("pool {0:?}: partition is required")]
    NoPartition(String),
    #[error("pool {0:?} has the name of its block")]
    PoolNamedLikeBlock(String),
    #[error("users: {0:?} maps to root, which needs allow_root = true")]
    MapsToRoot(String),
    #[error("the server's user has no name; set ssh.user")]
    NamelessUser,
}

/// What runs the tasks that have an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Apptainer,
    Podman,
    Enroot,
}

impl Kind {
    /// The name of its block.
    pub fn word(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
        }
    }
}

impl Defaults {
    pub(crate) fn overlaid(mut self, nearer: &Self) -> Self {
        let nearer = nearer.clone();
        self.options.extend(nearer.options);
        self.runtime_options.extend(nearer.runtime_options);
        self.setup.extend(nearer.setup);
        Self {
            project: nearer.project.or(self.project),
            gpu_type: nearer.gpu_type.or(self.gpu_type),
            request_gpus: nearer.request_gpus.or(self.request_gpus),
            runtime: nearer.runtime.or(self.runtime),
            image_cache: nearer.image_cache.or(self.image_cache),
            ..self
        }
    }
}

impl Config {
    pub fn new(kind: Kind, name: &str) -> Self {
        Self {
            kind,
            name: name.into(),
            job_dir: String::new(),
            ssh: None,
            env: BTreeMap::new(),
            users: BTreeMap::new(),
            allow_root: false,
            keep_directories: false,
            poll_interval: Duration::from_secs(5),
            inventory_interval: Duration::from_mins(1),
            sweep_interval: Duration::from_mins(15),
            command_timeout: Duration::from_mins(1),
            file_grace: Duration::from_secs(90),
            nice_step: 1000,
            compute_pool: None,
            auxiliary_pool: None,
            defaults: Defaults::default(),
            partitions: BTreeMap::new(),
            virtual_pools: BTreeMap::new(),
        }
    }

    /// Judges what no single key shows.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        for name in [&self.name].into_iter().chain(self.virtual_pools.keys()) {
            let is_plain = name.len() <= MAX_NAME_BYTES && is_word(name, "-_");
            if !is_plain || ["all", "default"].contains(&name.as_str()) {
                return Err(ConfigError::PoolName(name.clone()));
            }
        }
        if self.job_dir.is_empty() {
            return Err(ConfigError::NoJobDir);
        }
        if self.ssh.as_ref().is_some_and(|ssh| ssh.host.is_empty()) {
            return Err(ConfigError::NoSshHost);
        }
        for (name, pool) in &self.virtual_pools {
            if pool.partition.is_empty() {
                return Err(ConfigError::NoPartition(name.clone()));
            }
            if *name == self.name {
                return Err(ConfigError::PoolNamedLikeBlock(name.clone()));
            }
        }
        match self.users.iter().find(|(_, user)| *user == "root") {
            Some((token, _)) if !self.allow_root => Err(ConfigError::MapsToRoot(token.clone())),
            _ => Ok(()),
        }
    }

    pub(crate) fn job_dir_of(&self, user: &str) -> String {
        for_user(self.job_dir.trim_end_matches('/'), user)
    }
}

pub(crate) fn for_user(path: &str, user: &str) -> String {
    path.replace(USER_PLACEHOLDER, user)
}

/// Whether `text` is ASCII letters, digits and some of `others`, and cannot pass for an option.
pub fn is_word(text: &str, others: &str) -> bool {
    let allowed = |each: char| each.is_ascii_alphanumeric() || others.contains(each);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(allowed)
}

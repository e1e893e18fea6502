//! What an operator can set about a server. The defaults are Nomad's.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use muster_api::transport::{Pair, Transport};
use muster_backend::Backends;
use muster_model::autopilot::AutopilotConfig;
use muster_model::node::SecretHash;
use muster_model::scheduler_config::SchedulerConfig;
use tokio::sync::watch;

use crate::Keyring;

const MIB: usize = 1024 * 1024;

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub region: String,
    pub datacenter: String,
    /// The server's own directory, such as `<data_dir>/server`. It is created if missing.
    pub data_dir: PathBuf,
    /// Where nodes and other servers connect. Port 0 picks a free one.
    pub rpc_address: SocketAddr,
    /// Where Nomad's configurations tell servers to join. It answers as `rpc_address` does.
    pub serf_address: SocketAddr,
    pub transport: Transport,
    /// `authority_key_file`, with `tls.ca_file`: what a cluster that has no authority adopts.
    pub initial_authority: Option<Pair>,
    /// Counts until an operator sets another.
    pub autopilot: AutopilotConfig,
    pub backups: Backups,
    pub acl: Acl,
    /// Whether the cluster has ACLs, as last known. The agent sets it from its memory, and the server
    /// keeps it up to date once it has caught up with the log.
    pub cluster_has_acls: watch::Sender<bool>,
    pub audit: Option<Audit>,
    pub servers: Servers,
    pub load: Load,
    pub heartbeats: Heartbeats,
    pub jobs: JobLimits,
    pub collection: Collection,
    /// `history_retention`: how long a run that has ended is remembered; zero for ever.
    pub history_retention: Duration,
    /// `acl.unix_users`: from the name of a token to the user that its `host` tasks run as, where the two differ.
    pub unix_users: BTreeMap<String, String>,
    /// What a new cluster starts with; ignored once the data directory holds one.
    pub default_scheduler_config: SchedulerConfig,
    /// How many log entries' events are kept for replay; 0 turns the event stream off.
    pub event_buffer_size: usize,
    /// `variables_key_file`. If it is empty, the cluster makes a key and keeps it in its log.
    pub keyring: Keyring,
    pub identities: Identities,
    pub max_request_bytes: usize,
    /// No snapshot is taken until the log has grown by this much since the last one.
    pub min_snapshot_log_bytes: u64,
    pub backends: Backends,
}

impl Config {
    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            region: "global".into(),
            datacenter: "dc1".into(),
            data_dir: data_dir.into(),
            rpc_address: (Ipv4Addr::LOCALHOST, 4647).into(),
            serf_address: (Ipv4Addr::LOCALHOST, 4648).into(),
            transport: Transport::default(),
            initial_authority: None,
            autopilot: AutopilotConfig::default(),
            backups: Backups::default(),
            acl: Acl::default(),
            cluster_has_acls: watch::Sender::new(false),
            audit: None,
            servers: Servers::default(),
            load: Load::default(),
            heartbeats: Heartbeats::default(),
            jobs: JobLimits::default(),
            collection: Collection::default(),
            history_retention: Duration::from_hours(400 * 24),
            unix_users: BTreeMap::new(),
            default_scheduler_config: SchedulerConfig::initial(),
            event_buffer_size: 100,
            keyring: Keyring::default(),
            identities: Identities::default(),
            max_request_bytes: 16 * MIB,
            min_snapshot_log_bytes: 16 * MIB as u64,
            backends: Backends::default(),
        }
    }
}

/// The backups that this server saves by itself.
#[derive(Clone, Debug)]
pub struct Backups {
    /// Without one it saves none.
    pub directory: Option<PathBuf>,
    pub interval: Duration,
    /// How many are kept.
    pub retain: usize,
}

impl Default for Backups {
    fn default() -> Self {
        Self {
            directory: None,
            interval: Duration::from_hours(1),
            retain: 48,
        }
    }
}

/// What goes into tasks' named identities.
#[derive(Clone, Debug)]
pub struct Identities {
    /// `oidc_issuer`: the URL at which others reach the API.
    pub issuer: Option<String>,
    /// `vault.default_identity`, for a task that has a `vault` block and no identity for it.
    pub vault_audience: Vec<String>,
    pub vault_lifetime: Duration,
    /// For every identity that is meant for Vault. The values may hold `${job.id}` and its kin.
    pub vault_claims: BTreeMap<String, String>,
    /// `consul.service_identity` and `consul.task_identity`, for what has no identity of its own for Consul.
    pub consul_service: Option<muster_model::job::Identity>,
    pub consul_task: Option<muster_model::job::Identity>,
}

impl Default for Identities {
    fn default() -> Self {
        Self {
            issuer: None,
            vault_audience: vec!["vault.io".into()],
            vault_lifetime: Duration::from_hours(1),
            vault_claims: BTreeMap::new(),
            consul_service: None,
            consul_task: None,
        }
    }
}

/// How this server finds the others, and they it.
#[derive(Clone, Debug)]
pub struct Servers {
    /// `bootstrap_expect`: how many found a new cluster together. With 0 this one only joins.
    pub expect: usize,
    /// `retry_join`: addresses to call on, as `host:port`.
    pub join: Vec<String>,
    pub retry_interval: Duration,
    /// `advertise.rpc`, as `host:port`; by default the address that is bound.
    pub rpc_address: Option<String>,
    pub serf_address: Option<String>,
    /// Lengthens heartbeats and elections, for a slow network.
    pub raft_multiplier: u32,
}

impl Default for Servers {
    fn default() -> Self {
        Self {
            expect: 1,
            join: Vec::new(),
            retry_interval: Duration::from_secs(2),
            rpc_address: None,
            serf_address: None,
            raft_multiplier: 1,
        }
    }
}

/// How much a server takes on at once. A request beyond any of these is answered with 429.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Blocking queries included.
    pub reads: usize,
    pub writes: usize,
    pub body_bytes: usize,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            reads: 32_768,
            writes: 2048,
            body_bytes: 128 * MIB,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Acl {
    /// Turns ACLs on for the whole cluster once this server leads. `false` does not turn them off.
    pub enabled: bool,
    /// `initial_token_sha256`: the management token that a new cluster starts with.
    pub initial_token: Option<SecretHash>,
    /// `token_min_expiration_ttl`
    pub min_lifetime: Duration,
    /// `token_max_expiration_ttl`. A token need not expire at all.
    pub max_lifetime: Duration,
}

impl Default for Acl {
    fn default() -> Self {
        Self {
            enabled: false,
            initial_token: None,
            min_lifetime: Duration::from_mins(1),
            max_lifetime: Duration::from_hours(24),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Audit {
    pub path: PathBuf,
    /// A change that cannot be recorded is refused.
    pub enforced: bool,
    /// The log is kept only while the cluster has ACLs.
    pub awaits_acls: bool,
    pub rotate_bytes: usize,
    /// How many older files are kept; 0 for all.
    pub rotate_files: usize,
}

impl Audit {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            enforced: true,
            awaits_acls: false,
            rotate_bytes: 64 * MIB,
            rotate_files: 10,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Heartbeats {
    /// `min_heartbeat_ttl`: the shortest time that a node is given between heartbeats.
    pub min_ttl: Duration,
    /// `heartbeat_grace`: how late one may be.
    pub grace: Duration,
    /// `failover_heartbeat_ttl`: how long a new leader waits to hear from the nodes it inherits.
    pub failover_ttl: Duration,
    /// `max_heartbeats_per_second`: in a large fleet the interval grows to stay under this.
    pub max_per_second: f64,
}

impl Default for Heartbeats {
    fn default() -> Self {
        Self {
            min_ttl: Duration::from_secs(10),
            grace: Duration::from_secs(10),
            failover_ttl: Duration::from_mins(5),
            max_per_second: 50.0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct JobLimits {
    /// `job_max_count`: the most allocations that a job's groups may add up to; 0 for no limit.
    pub max_count: u64,
    /// `job_default_priority`
    pub default_priority: i32,
    /// `job_max_priority`
    pub max_priority: i32,
    /// `job_max_source_size`: a longer job file is not kept beside its job.
    pub max_source_bytes: usize,
}

impl Default for JobLimits {
    fn default() -> Self {
        Self {
            max_count: 50_000,
            default_priority: 50,
            max_priority: 100,
            max_source_bytes: MIB,
        }
    }
}

/// How long finished things are kept.
#[derive(Clone, Copy, Debug)]
pub struct Collection {
    /// `job_gc_interval`: how often the leader looks for things to collect, of any kind.
    pub interval: Duration,
    /// `job_gc_threshold`
    pub jobs: Duration,
    /// For batch jobs with a failed copy, whose logs and checkpoints are often wanted days later.
    /// A `job_gc_threshold` that is set holds for these too.
    pub failed_jobs: Duration,
    /// `eval_gc_threshold`: evaluations and allocations of service and system jobs.
    pub evaluations: Duration,
    /// `batch_eval_gc_threshold`: the same for batch and sysbatch jobs.
    pub batch_evaluations: Duration,
    /// `deployment_gc_threshold`
    pub deployments: Duration,
    /// `node_gc_threshold`
    pub nodes: Duration,
    /// `acl_token_gc_threshold`: tokens, once they have expired.
    pub tokens: Duration,
}

impl Default for Collection {
    fn default() -> Self {
        Self {
            interval: Duration::from_mins(5),
            jobs: Duration::from_hours(4),
            failed_jobs: Duration::from_hours(7 * 24),
            evaluations: Duration::from_hours(1),
            batch_evaluations: Duration::from_hours(24),
            deployments: Duration::from_hours(1),
            nodes: Duration::from_hours(24),
            tokens: Duration::from_hours(1),
        }
    }
}

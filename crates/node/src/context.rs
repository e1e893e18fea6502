//! What the parts of a node share. It knows nothing of allocations.

use std::sync::{Arc, Mutex};

use muster_api::link::{Secret, Tunnel};
use muster_model::job::TextMap;
use muster_model::node::Fingerprint;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::clock::Clock;
use crate::config::Config;
use crate::consul::Registrar;
use crate::devices::{Devices, GpuLoad};
use crate::driver::{self, Drivers};
use crate::journal::Journal;
use crate::spare_dirs::SpareDirs;
use crate::storage::{Csi, HostVolumes};
use crate::supervisor::Pool;
use crate::task_api::TaskConnection;
use crate::vault::Vault;

use crate::files::FileError;
use crate::leaving::Leaving;
use crate::lookups::Lookups;
use crate::meta::DynamicMeta;
use crate::metrics::{Measured, Metrics};

pub(crate) struct NodeContext {
    pub(crate) config: Config,
    pub(crate) secret: Secret,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) drivers: Drivers,
    pub(crate) devices: Devices,
    pub(crate) agent_variables: TextMap,
    pub(crate) journal: Arc<Journal>,
    pub(crate) supervisors: Pool,
    pub(crate) spare_dirs: SpareDirs,
    pub(crate) fingerprint: watch::Sender<Arc<Fingerprint>>,
    pub(crate) dynamic_meta: DynamicMeta,
    pub(crate) lookups: Lookups,
    pub(crate) metrics: Metrics,
    pub(crate) self_drain: Leaving,
    pub(crate) vault: Option<Vault>,
    pub(crate) consul: Option<Registrar>,
    pub(crate) csi: Csi,
    pub(crate) host_volumes: HostVolumes,
    /// Takes the connections that tasks make to their sockets.
    pub(crate) task_api: Option<mpsc::Sender<TaskConnection>>,
    /// Set while the node is registered over a live connection.
    pub(crate) tunnel: watch::Sender<Option<Tunnel>>,
    /// Why the servers turn this node away, until it is next welcomed.
    pub(crate) refusal: Mutex<Option<String>>,
    /// The servers as the last leader listed them, which may be others than were configured.
    pub(crate) learnt_servers: Mutex<Vec<String>>,
    /// The one that last directed this node to a leader.
    pub(crate) last_server: Mutex<Option<String>>,
    /// Runners, and the removal of directories.
    pub(crate) tasks: TaskTracker,
    /// The agent is exiting, and leaves its tasks to the next one.
    pub(crate) leaving: CancellationToken,
}

impl NodeContext {
    pub(crate) fn new(
        config: Config,
        secret: Secret,
        mut fingerprint: Fingerprint,
        drivers: Drivers,
        clock: Arc<dyn Clock>,
    ) -> Result<Self, FileError> {
        Ok(Self {
            dynamic_meta: DynamicMeta::load(&config, &mut fingerprint)?,
            csi: Csi::new(&config.state_dir),
            host_volumes: HostVolumes::load(&config, &mut fingerprint)?,
            devices: Devices::new(&config),
            agent_variables: driver::agent_variables(&config),
            journal: Arc::new(Journal::open(&config.state_dir)?),
            supervisors: Pool::open(&config.state_dir),
            spare_dirs: SpareDirs::default(),
            self_drain: Leaving::new(&config.state_dir),
            config,
            secret,
            clock,
            drivers,
            fingerprint: watch::Sender::new(Arc::new(fingerprint)),
            lookups: Lookups::default(),
            metrics: Metrics::default(),
            vault: None,
            consul: None,
            task_api: None,
            tunnel: watch::Sender::new(None),
            refusal: Mutex::default(),
            learnt_servers: Mutex::default(),
            last_server: Mutex::default(),
            tasks: TaskTracker::new(),
            leaving: CancellationToken::new(),
        })
    }

    /// The way to a server's API. Waits until the node is registered.
    pub(crate) async fn await_tunnel(&self) -> Tunnel {
        let mut tunnel = self.tunnel.subscribe();
        loop {
            if let Some(tunnel) = tunnel.borrow_and_update().clone() {
                return tunnel;
            }
            // The sender lives as long as `self`.
            let _ = tunnel.changed().await;
        }
    }
}

impl Measured for NodeContext {
    fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn gpu_loads(&self) -> Vec<GpuLoad> {
        self.devices.gpu_loads()
    }

    fn mhz_per_core(&self) -> i64 {
        self.fingerprint.borrow().mhz_per_core()
    }
}

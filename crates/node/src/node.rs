//! Starting and stopping a node.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::http::Uri;
use muster_api::link::{Secret, Tunnel};
use muster_model::id::NodeId;
use muster_model::node::DrainSpec;

use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use tokio_util::task::AbortOnDropHandle;

use crate::affiliation::AffiliationFiles;
use crate::allocations::Allocations;
use crate::clock::SystemClock;
use crate::config::Config;
use crate::consul::{Consul, Registrar};
use crate::context::NodeContext;
use crate::driver::Drivers;
use crate::files::{self, Durability, FileError, PRIVATE, failed};
use crate::fingerprint::{self, NoAddress};
use crate::vault::Vault;
use crate::{AgentMetrics, TaskConnection, collection, connection, lock, metrics, monitor, routes};

const IDENTITY_FILE: &str = "identity";
/// A task of another user can reach its own directory, but cannot list the others.
const ALLOC_DIR_MODE: u32 = 0o711;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    NoAddress(#[from] NoAddress),
    #[error("vault: {0}")]
    Vault(muster_api::client::Error),
    #[error("consul: {0}")]
    Consul(muster_api::client::Error),
}

#[derive(Serialize, Deserialize)]
struct Identity {
    id: NodeId,
    secret: Secret,
}

pub struct Node {
    context: Arc<NodeContext>,
    allocations: Arc<Allocations>,
    connection: AbortOnDropHandle<()>,
}

impl Node {
    /// Reattaches to the tasks of an earlier run, and starts looking for a server.
    /// The caller sees to it that no other node uses the same directories, and answers the connections
    /// that tasks make to their sockets.
    pub fn start(
        mut config: Config,
        task_api: mpsc::Sender<TaskConnection>,
    ) -> Result<Self, StartError> {
        config.state_dir = establish(&config.state_dir, PRIVATE)?;
        config.alloc_dir = establish(&config.alloc_dir, ALLOC_DIR_MODE)?;
        if config.plugins.offers_host() {
            crate::alloc_dir::close_all_to_others(&config.alloc_dir)?;
        }
        let identity = identify(&config.state_dir.join(IDENTITY_FILE))?;
        let affiliation = AffiliationFiles::open(&config.state_dir)?;
        let drivers = Drivers::new(&config, identity.id);
        let fingerprint = fingerprint::take(identity.id, &config)?;
        let clock = Arc::new(SystemClock);
        let mut context = NodeContext::new(config, identity.secret, fingerprint, drivers, clock)?;
        context.task_api = Some(task_api);
        context.vault = Vault::connect(&context.config.vault).map_err(StartError::Vault)?;
        let consul = Consul::connect(&context.config.consul).map_err(StartError::Consul)?;
        context.consul = consul.map(|consul| Registrar::new(consul, &context.config));
        let context = Arc::new(context);
        let allocations = Allocations::restore(context.clone());
        let router = routes::router(context.clone(), allocations.clone());
        let connection =
            connection::maintain(context.clone(), allocations.clone(), affiliation, router);
        let connection = monitor::run(context.clone(), allocations.clone(), connection);
        collection::announce_room(&context);
        let collection = collection::run(context.clone(), allocations.clone());
        let syncing = context.journal.clone().keep_synced();
        let connection = async {
            tokio::join!(connection, collection, syncing);
        };
        Ok(Self {
            context,
            allocations,
            connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    pub fn id(&self) -> NodeId {
        self.context.fingerprint.borrow().id
    }

    pub fn servers(&self) -> &[String] {
        &self.context.config.servers
    }

    /// The one that last led this node to a leader, those that the leader listed, and then the configured ones.
    pub fn known_servers(&self) -> Vec<String> {
        let last = lock(&self.context.last_server).clone();
        [
            last.as_slice(),
            &lock(&self.context.learnt_servers),
            self.servers(),
        ]
        .concat()
    }

    /// Has the servers move the node's work away, and waits for that.
    pub async fn drain(&self, spec: DrainSpec) {
        self.context.self_drain.drain(spec).await;
    }

    /// Why the servers turn this node away, if they do.
    pub fn refusal(&self) -> Option<String> {
        lock(&self.context.refusal).clone()
    }

    pub fn allocation_count(&self) -> usize {
        self.allocations.count()
    }

    pub async fn metrics(&self) -> Vec<MetricFamily> {
        metrics::gather(&self.context, self.allocations.count()).await
    }

    /// Adds the agent's own metrics to those that the node gives a server.
    pub fn report_also(&self, of_agent: AgentMetrics) {
        self.context.metrics.of_agent.get_or_init(|| of_agent);
    }

    /// The routes under `/v1/client/`.
    pub fn router(&self) -> Router {
        routes::router(self.context.clone(), self.allocations.clone())
    }

    /// Whether a request is for [`Self::router`], rather than for a server to pass to another node.
    pub fn answers(&self, uri: &Uri) -> bool {
        routes::is_local(&self.context, &self.allocations, uri)
    }

    /// Whether a request brings a token that the node checks for itself, and so needs no ACL token.
    pub fn checks_token(uri: &Uri) -> bool {
        let parts: Vec<_> = uri.path().split('/').collect();
        matches!(parts[..], ["", "v1", "client", "allocation", _, "disk"])
    }

    /// Changes whenever the node registers or loses its server.
    pub fn watch_tunnel(&self) -> watch::Receiver<Option<Tunnel>> {
        self.context.tunnel.subscribe()
    }

    /// The way to a server's API. Waits until the node is registered.
    pub async fn tunnel(&self) -> Tunnel {
        self.context.await_tunnel().await
    }

    /// An ephemeral node stops its tasks and waits for them. Any other leaves them running.
    pub async fn shutdown(&self) {
        let context = &self.context;
        if context.config.ephemeral {
            self.allocations.abandon_all();
        } else {
            self.connection.abort();
            context.leaving.cancel();
        }
        context.tasks.close();
        context.tasks.wait().await;
        self.connection.abort();
        context.supervisors.disconnect();
        context.spare_dirs.withdraw_all();
        context.journal.sync();
        if context.config.ephemeral {
            monitor::leave_nothing(context, &self.allocations).await;
            self.allocations.collect(None).await;
        }
    }
}

/// Creates a directory if need be, and returns its path without links.
fn establish(path: &Path, mode: u32) -> Result<PathBuf, FileError> {
    files::create_dir(path, mode)?;
    fs::canonicalize(path).map_err(failed("resolve", path))
}

fn identify(path: &Path) -> Result<Identity, FileError> {
    if let Some(identity) = files::load(path)? {
        return Ok(identity);
    }
    let halves: [u128; 2] = rand::random();
    let identity = Identity {
        id: NodeId::from_bits(rand::random()),
        secret: Secret::new(format!("{:032x}{:032x}", halves[0], halves[1])),
    };
    files::save(path, &identity, Durability::PowerLoss)?;
    Ok(identity)
}

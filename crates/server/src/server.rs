//! A running server: its storage, its duties and its routes.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use muster_state::Command;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Config;
use crate::access::AuditLog;
use crate::duties::{self, Tools, Tunnels};
use crate::events::Events;
use crate::http::{self, Api};
use crate::raft::{Leadership, Replica};
use crate::store::Store;

/// A whole fleet reconnects at once after a restart.
const BACKLOG: u32 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{} is locked by another server", .0.display())]
    Locked(PathBuf),
    #[error(
        "{} was written by a newer muster (format {found}; this one reads up to {known})",
        path.display()
    )]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("{} is corrupt: {cause}", path.display())]
    Corrupt { path: PathBuf, cause: io::Error },
    #[error("cannot use {}: {cause}", path.display())]
    Storage { path: PathBuf, cause: io::Error },
    #[error("cannot listen for nodes on {address}: {cause}")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot start the replicated log: {0}")]
    Raft(String),
}

impl StartError {
    pub(crate) fn storage(path: &Path, cause: io::Error) -> Self {
        let path = path.to_owned();
        match cause.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                Self::Corrupt { path, cause }
            }
            _ => Self::Storage { path, cause },
        }
    }

    pub(crate) fn raft(cause: impl ToString) -> Self {
        Self::Raft(cause.to_string())
    }
}

pub struct Server {
    replica: Replica,
    leadership: Leadership,
    router: Router,
    rpc_address: SocketAddr,
    duties: JoinHandle<()>,
    failure: watch::Receiver<Option<String>>,
    stop: DropGuard,
}

impl Server {
    /// Returns once the log is replayed and the server leads.
    pub async fn start(mut config: Config) -> Result<Self, StartError> {
        let address = config.rpc_address;
        let cannot_listen = |cause| StartError::Listen { address, cause };
        let listener = listen(address).map_err(cannot_listen)?;
        config.rpc_address = listener.local_addr().map_err(cannot_listen)?;

        let open = |audit: &crate::Audit| {
            AuditLog::open(audit.clone()).map_err(|cause| StartError::storage(&audit.path, cause))
        };
        let audit = config.audit.as_ref().map(open).transpose()?.map(Arc::new);
        let replica = Replica::start(&config).await?;
        let store = Store::new(replica.proposer.clone(), replica.publisher.clone());
        adopt_default_scheduler_config(&store, &config).await?;

        let (config, tunnels) = (Arc::new(config), Arc::new(Tunnels::default()));
        let stopping = CancellationToken::new();
        let router = http::router(Api {
            events: Events::record(&store, config.event_buffer_size),
            store: store.clone(),
            config: config.clone(),
            tunnels: tunnels.clone(),
            audit,
            server_id: replica.id(),
            stopping: stopping.clone(),
            computing: Arc::new(Semaphore::new(http::MAX_COMPUTATIONS)),
        });
        let rpc_address = config.rpc_address;
        let tools = Tools {
            store,
            config,
            tunnels,
            listener: Arc::new(listener),
            router: router.clone(),
        };
        let (report, failure) = watch::channel(None);
        let performing = duties::perform(replica.leadership(), tools, stopping.clone());
        let duties = tokio::spawn(async move {
            report.send_replace(performing.await.err());
        });
        Ok(Self {
            leadership: replica.leadership(),
            replica,
            router,
            rpc_address,
            duties,
            failure,
            stop: stopping.drop_guard(),
        })
    }

    /// The HTTP API. It has no routes but a fallback, so any other router can be merged with it.
    pub fn router(&self) -> Router {
        self.router.clone()
    }

    pub fn rpc_address(&self) -> SocketAddr {
        self.rpc_address
    }

    /// Whether writes can be committed and scheduled.
    pub fn is_healthy(&self) -> bool {
        self.failure.borrow().is_none() && self.leadership.term().is_some()
    }

    /// Ends, with the reason, if the server can no longer do its job, as when its disk is full.
    pub async fn failed(&self) -> String {
        let mut failure = self.failure.clone();
        let reason = failure.wait_for(Option::is_some).await;
        reason
            .ok()
            .and_then(|reason| reason.clone())
            .unwrap_or_else(|| "the leader's duties ended".into())
    }

    /// Ends blocking queries, hangs up on nodes and unlocks the data directory.
    pub async fn shutdown(self) {
        drop(self.stop);
        self.duties.await.ok();
        drop(self.leadership);
        self.replica.shutdown().await;
    }
}

/// Binds a port that can be bound again at once after a restart.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn adopt_default_scheduler_config(store: &Store, config: &Config) -> Result<(), StartError> {
    if store.state().scheduler_config().modify_index == 0 {
        let config = config.default_scheduler_config;
        let command = Command::SetSchedulerConfig {
            config,
            check_index: None,
        };
        store.write(command).await.map_err(StartError::raft)?;
    }
    Ok(())
}

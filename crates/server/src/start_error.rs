//! Why a server did not start.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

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
    #[error("cannot listen for other agents on {address}: {cause}")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot start the replicated log: {0}")]
    Raft(#[source] Box<dyn Error + Send + Sync>),
    #[error("{0:?} and {1:?} both keep the file of the queues, and only one may")]
    QueueSources(String, String),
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

    pub(crate) fn raft(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Raft(cause.into())
    }
}

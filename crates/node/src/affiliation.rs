//! Which cluster this node belongs to, and how far it has followed that cluster's history.
//!
//! Servers compare both with their own before they give orders. So servers that are another cluster, or
//! that have gone back to a backup, cannot take an allocation that they do not know for one that is over.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use muster_model::Index;
use muster_model::id::ClusterId;
use muster_model::recovery::{Affiliation, LogPosition};

use crate::files::{self, Durability, FileError, failed};

const CLUSTER_FILE: &str = "cluster";
const POSITION_FILE: &str = "position";
/// Each position is padded to this and written over the last, which takes one system call and no new block.
const POSITION_BYTES: usize = 64;

pub(crate) struct AffiliationFiles {
    cluster_path: PathBuf,
    position_file: File,
    cluster: Option<ClusterId>,
    position: Option<LogPosition>,
}

impl AffiliationFiles {
    pub(crate) fn open(state_dir: &Path) -> Result<Self, FileError> {
        let (cluster_path, path) = (state_dir.join(CLUSTER_FILE), state_dir.join(POSITION_FILE));
        let mut options = OpenOptions::new();
        let options = options.write(true).create(true).truncate(false).mode(0o600);
        Ok(Self {
            cluster: files::load(&cluster_path)?,
            // It is not synced. Without it the node hands in an inventory, which is always safe.
            position: files::load(&path).unwrap_or_default(),
            position_file: options.open(&path).map_err(failed("open", &path))?,
            cluster_path,
        })
    }

    pub(crate) fn affiliation(&self, is_empty: bool) -> Affiliation {
        Affiliation {
            cluster: self.cluster,
            position: self.position,
            is_empty,
        }
    }

    pub(crate) fn has_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// Servers that know all that this node holds have welcomed it.
    pub(crate) fn join(&mut self, cluster: ClusterId, position: LogPosition) {
        if self.cluster != Some(cluster) {
            tracing::info!(%cluster, "this node now belongs to a cluster");
            match files::save(&self.cluster_path, &cluster, Durability::PowerLoss) {
                Ok(()) => self.cluster = Some(cluster),
                Err(error) => tracing::error!("{error}"),
            }
        }
        self.record(position);
    }

    /// Must come before the node acts on anything that the servers said at `index`.
    pub(crate) fn advance(&mut self, index: Index) {
        if let Some(position) = self.position.filter(|position| position.index < index) {
            self.record(LogPosition { index, ..position });
        }
    }

    fn record(&mut self, position: LogPosition) {
        self.position = Some(position);
        let mut bytes = rmp_serde::to_vec_named(&position).unwrap_or_default();
        bytes.resize(POSITION_BYTES, 0);
        if let Err(error) = self.position_file.write_all_at(&bytes, 0) {
            tracing::error!("cannot record how far the servers have got: {error}");
        }
    }
}

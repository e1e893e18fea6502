//! Putting inherited directories in their places, by renaming them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use muster_model::id::AllocId;
use serde::{Deserialize, Serialize};

use super::parts;
use crate::alloc_dir::{AllocDir, MOVED};
use crate::files::Dir;
use crate::tree;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DiskOrigin {
    /// A whole copy from another node.
    Staging,
    /// An allocation on this node whose tasks have ended.
    Neighbour(AllocId),
}

/// If this is cut short, calling it again finishes it. `base` holds the allocations' directories.
pub(crate) fn install(
    base: &Path,
    disk_origin: DiskOrigin,
    replacement: &AllocDir,
    tasks: &[String],
) -> io::Result<()> {
    let from = match disk_origin {
        DiskOrigin::Staging => Dir::open(&replacement.staging()),
        DiskOrigin::Neighbour(id) => Dir::open(AllocDir::new(base, id).root()),
    };
    let from = match from {
        Err(error) if error.kind() == ErrorKind::NotFound && disk_origin == DiskOrigin::Staging => {
            return Ok(());
        }
        from => from?,
    };
    if disk_origin != DiskOrigin::Staging {
        let _ = File::create_new(from.at(MOVED));
    }
    let root = Dir::open(replacement.root())?;
    for (owner, name) in parts(tasks) {
        let (holder, entry) = match disk_origin {
            DiskOrigin::Staging => (from.enter(".".as_ref()), owner),
            DiskOrigin::Neighbour(_) => (from.enter(owner.as_ref()), name),
        };
        let is_there = |holder: &Dir| {
            fs::symlink_metadata(holder.at(entry)).is_ok_and(|metadata| metadata.is_dir())
        };
        let holder = match holder {
            Ok(holder) if is_there(&holder) => holder,
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Err(error);
            }
            _ => continue,
        };
        let target = root.enter(owner.as_ref())?;
        tree::remove_tree(&target.at(name)).map_err(io::Error::other)?;
        fs::rename(holder.at(entry), target.at(name))?;
        target.file().sync_all()?;
    }
    Ok(())
}

//! A task's `secrets/`, kept in memory.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use muster_model::job::Task;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::alloc_dir::AllocDir;
use crate::config::Config;
use crate::files::{FileError, failed, open_directory, pinned};

const DEFAULT_MB: i64 = 1;

/// Mounts memory on the directory, with the directory's owner and mode, unless that has been done.
/// An agent that may not mount leaves it on disk. So does one that nothing will clean up after.
pub(crate) fn keep_in_memory(
    config: &Config,
    dir: &AllocDir,
    task: &Task,
) -> Result<(), FileError> {
    if config.ephemeral {
        return Ok(());
    }
    let path = dir.secrets(&task.name);
    let cover = || -> io::Result<()> {
        let directory = open_directory(&path)?;
        let own = directory.metadata()?;
        if own.dev() != fs::metadata(dir.task(&task.name))?.dev() {
            return Ok(());
        }
        let size = task.resources().secrets_mb().max(DEFAULT_MB);
        let (user, group, mode) = (own.uid(), own.gid(), own.mode() & 0o777);
        let options = format!("size={size}m,uid={user},gid={group},mode={mode:o}");
        let flags = MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        let (kind, place) = (Some("tmpfs"), pinned(&directory));
        let attempt = |options: &str| mount(kind, &place, kind, flags, Some(options));
        // Linux before 6.4 has no `noswap`.
        match attempt(&format!("{options},noswap")).or_else(|_| attempt(&options)) {
            Err(Errno::EPERM | Errno::EACCES) => Ok(()),
            mounted => Ok(mounted?),
        }
    };
    cover().map_err(failed("mount memory on", &path))
}

/// Unmounts the secrets of every task, which are then gone.
pub(super) fn discard(dir: &AllocDir) {
    let tasks = fs::read_dir(dir.root()).into_iter().flatten().flatten();
    for task in tasks.filter_map(|entry| entry.file_name().into_string().ok()) {
        if AllocDir::admits(&task) {
            unmount(&dir.secrets(&task));
        }
    }
}

/// It fails if nothing is mounted there.
fn unmount(path: &Path) {
    let _ = umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
}

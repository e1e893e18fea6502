//! A task's `secrets/`, kept in memory.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use muster_model::job::Task;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::alloc_dir::AllocDir;
use crate::config::Config;
use crate::files::{FileError, failed, open_directory, pinned};
use crate::tree::remove_tree;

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

/// Takes away the secrets of every task, whether they are in memory or on disk.
pub(crate) fn discard(dir: &AllocDir) {
    let tasks = fs::read_dir(dir.root()).into_iter().flatten().flatten();
    for task in tasks.filter_map(|entry| entry.file_name().into_string().ok()) {
        if !AllocDir::admits(&task) {
            continue;
        }
        let path = dir.secrets(&task);
        // It fails if nothing is mounted there.
        let _ = umount2(&path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        let Ok(directory) = open_directory(&path) else {
            continue;
        };
        let entries = fs::read_dir(pinned(&directory)).into_iter().flatten();
        for secret in entries.flatten().map(|entry| entry.path()) {
            if let Err(error) = fs::remove_file(&secret).or_else(|_| remove_tree(&secret)) {
                tracing::warn!("a secret is left in {}: {error}", path.display());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use muster_model::id::AllocId;

    use super::*;

    #[test]
    fn secrets_on_disk_go_too_but_not_what_a_link_leads_to() {
        let base = tempfile::tempdir().unwrap();
        let dir = AllocDir::new(&base.path().canonicalize().unwrap(), AllocId::MIN);
        dir.create_task("web", None).unwrap();
        let (secrets, result) = (dir.secrets("web"), dir.local("web").join("result"));
        fs::create_dir(secrets.join("keys")).unwrap();
        for file in [&secrets.join("keys/key"), &secrets.join("token"), &result] {
            fs::write(file, "text").unwrap();
        }
        symlink("../local", secrets.join("link")).unwrap();
        discard(&dir);
        assert_eq!(fs::read_dir(secrets).unwrap().count(), 0);
        assert!(result.exists());
    }
}

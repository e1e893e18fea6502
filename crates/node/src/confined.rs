//! Reading and writing in a tree that a task can change under the agent's hands.
//!
//! Every step is taken from an open directory, and the kernel is never left to follow a link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use nix::libc;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::alloc_dir::{AllocDir, READABLE, SECRETS, SHARED, normalize};
use crate::files::Dir;

/// A job chooses a file's content and its owner, so a set-user-id or set-group-id bit would let it be anyone.
const PERMISSION_BITS: u32 = 0o777;
const MAX_MEMO_BYTES: usize = 4 << 20;
const MAX_LINKS: usize = 40;
/// Each level keeps a directory open.
pub(crate) const MAX_DEPTH: usize = 256;

/// Whom a new file belongs to, as far as that is not the agent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Owner {
    pub(crate) user: Option<u32>,
    pub(crate) group: Option<u32>,
}

/// An allocation's directory, as far as one task's artifacts and templates may use it: all of it
/// but the other tasks' secrets.
#[derive(Clone)]
pub(crate) struct TaskFiles {
    pub(crate) dir: AllocDir,
    pub(crate) task: String,
    /// The task sees the shared directory as `/alloc`.
    pub(crate) isolated: bool,
    pub(crate) owner: Owner,
}

/// A name in a directory, both inside the allocation's.
pub(crate) struct Location {
    pub(crate) parent: Dir,
    pub(crate) name: OsString,
}

fn escapes() -> io::Error {
    io::Error::new(
        ErrorKind::PermissionDenied,
        "it escapes the allocation's directory",
    )
}

impl TaskFiles {
    /// Where a path from a job file leads, as seen from the allocation's directory. Unless it names
    /// that directory, it starts from the task's.
    pub(crate) fn place(&self, written: &str) -> io::Result<PathBuf> {
        let own = Path::new(written.trim_start_matches('/'));
        let path = match Path::new(written).strip_prefix(self.dir.root()) {
            Ok(inside) => inside.to_owned(),
            Err(_) if self.isolated && own.starts_with(SHARED) => own.to_owned(),
            Err(_) => Path::new(&self.task).join(own),
        };
        normalize(&path).ok_or_else(escapes)
    }

    /// Makes the directories on the way, but neither makes nor follows the last name.
    pub(crate) fn reach(&self, path: &Path) -> io::Result<Location> {
        self.walk(path, true)
    }

    /// Refuses a place among the logs, where a shipper that runs as root would follow the link.
    pub(crate) fn reach_for_link(&self, path: &Path) -> io::Result<Location> {
        let location = self.reach(path)?;
        let parent = fs::canonicalize(location.parent.at("."))?;
        if parent.join(&location.name).starts_with(self.dir.logs()) {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "no link may be put into alloc/logs",
            ));
        }
        Ok(location)
    }

    pub(crate) fn make_dir(&self, path: &Path) -> io::Result<Dir> {
        Ok(self.reach(&path.join("inside"))?.parent)
    }

    pub(crate) fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let (location, mut bytes) = (self.walk(path, false)?, Vec::new());
        location
            .parent
            .read(&location.name)?
            .take(limit as u64 + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() > limit {
            return Err(io::Error::other(format!("it is longer than {limit} bytes")));
        }
        Ok(bytes)
    }

    /// The file appears whole or not at all, in place of whatever file or link had its name.
    pub(crate) fn write(&self, path: &Path, mode: u32, content: &mut dyn Read) -> io::Result<()> {
        let Location { parent, name, .. } = self.reach(path)?;
        let mut draft = tempfile::Builder::new()
            .prefix(".draft")
            .tempfile_in(parent.at("."))
            .map_err(|error| io::Error::from(error.kind()))?;
        io::copy(content, draft.as_file_mut())?;
        fchown(draft.as_file(), self.owner.user, self.owner.group)?;
        draft
            .as_file()
            .set_permissions(Permissions::from_mode(mode & PERMISSION_BITS))?;
        draft
            .persist(parent.at(name))
            .map(drop)
            .map_err(|failure| failure.error)
    }

    /// Leaves a secret for the next agent, in a hidden file of the task's `secrets/` so that it stays off the
    /// disk. A failure is only logged, as it matters only if the agent stops.
    pub(crate) fn remember(&self, name: &str, value: &impl Serialize) {
        let as_agent = Self {
            owner: Owner::default(),
            ..self.clone()
        };
        let written = serde_json::to_vec(value).map_err(io::Error::from);
        if let Err(error) =
            written.and_then(|json| as_agent.write(&self.memo(name), 0o600, &mut &json[..]))
        {
            tracing::warn!(
                "cannot keep {name} in the secrets/ of task {:?}: {error}",
                self.task
            );
        }
    }

    /// The task may have changed or removed it.
    pub(crate) fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&self.read(&self.memo(name), MAX_MEMO_BYTES).ok()?).ok()
    }

    fn memo(&self, name: &str) -> PathBuf {
        [&self.task, SECRETS, &format!(".{name}")].iter().collect()
    }

    fn walk(&self, path: &Path, writing: bool) -> io::Result<Location> {
        let mut current = Dir::open(self.dir.root())?;
        // The directories above `current`, each with the name that was taken from it.
        let mut trail = Vec::<(Dir, OsString)>::new();
        let mut ahead = steps(path)?;
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            if name == ".." {
                current = trail.pop().ok_or_else(escapes)?.0;
                continue;
            }
            if matches!(&trail[..], [(_, task)] if *task != *self.task && task != SHARED)
                && name == SECRETS
            {
                return Err(io::Error::new(
                    ErrorKind::PermissionDenied,
                    "it is among another task's secrets",
                ));
            }
            let is_last = ahead.is_empty();
            if let Some(target) = fs::read_link(current.at(&name))
                .ok()
                .filter(|_| !(is_last && writing))
            {
                links += 1;
                if links > MAX_LINKS {
                    return Err(io::Error::from_raw_os_error(libc::ELOOP));
                }
                ahead.extend(steps(&target)?);
            } else if is_last {
                return Ok(Location {
                    parent: current,
                    name,
                });
            } else if trail.len() == MAX_DEPTH {
                return Err(io::Error::other(format!(
                    "it is more than {MAX_DEPTH} directories deep"
                )));
            } else {
                let below = self.descend(&current, &name, writing)?;
                trail.push((std::mem::replace(&mut current, below), name));
            }
        }
        Err(ErrorKind::IsADirectory.into())
    }

    fn descend(&self, from: &Dir, name: &OsStr, making: bool) -> io::Result<Dir> {
        match from.enter(name) {
            Err(error) if making && error.kind() == ErrorKind::NotFound => {}
            found => return found,
        }
        match fs::create_dir(from.at(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return from.enter(name),
            made => made?,
        }
        let made = from.enter(name)?;
        fchown(made.file(), self.owner.user, self.owner.group)?;
        made.file()
            .set_permissions(Permissions::from_mode(READABLE))?;
        Ok(made)
    }
}

/// The names along a relative path, last first.
fn steps(path: &Path) -> io::Result<Vec<OsString>> {
    let parts = path
        .components()
        .rev()
        .filter(|part| *part != Component::CurDir);
    let name = |part: Component<'_>| match part {
        Component::Normal(_) | Component::ParentDir => Ok(part.as_os_str().to_owned()),
        _ => Err(escapes()),
    };
    parts.map(name).collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::fs::symlink;

    use muster_model::id::AllocId;
    use tempfile::TempDir;

    use super::*;

    /// The files of a task `web`, in a directory that holds nothing but its allocation's.
    pub(crate) fn sample() -> (TempDir, TaskFiles) {
        let base = tempfile::tempdir().unwrap();
        let dir = AllocDir::new(base.path(), AllocId::MIN);
        for path in [
            dir.shared(),
            dir.local("web"),
            dir.secrets("web"),
            dir.secrets("db"),
        ] {
            fs::create_dir_all(path).unwrap();
        }
        let (task, owner) = ("web".into(), Owner::default());
        (
            base,
            TaskFiles {
                dir,
                task,
                isolated: true,
                owner,
            },
        )
    }

    #[test]
    fn no_path_or_link_leads_out() {
        let (base, files) = sample();
        let (local, outside) = (files.dir.local("web"), base.path().join("outside"));
        fs::write(&outside, "kept").unwrap();
        symlink(base.path(), local.join("absolute")).unwrap();
        symlink("../../..", local.join("up")).unwrap();
        symlink("../../db/secrets", local.join("theirs")).unwrap();
        symlink("../../alloc", local.join("shared")).unwrap();
        symlink("round", local.join("round")).unwrap();
        symlink(&outside, local.join("last")).unwrap();
        let read = |path| files.read(&files.place(path)?, 100);
        let write = |path| files.write(&files.place(path)?, 0o644, &mut &b"new"[..]);
        for (path, problem) in [
            ("../../outside", "escapes"),
            ("local/absolute/outside", "escapes"),
            ("local/up/outside", "escapes"),
            ("local/theirs/key", "another task's secrets"),
            ("../db/secrets/key", "another task's secrets"),
            ("local/round/file", "symbolic links"),
        ] {
            for error in [read(path).unwrap_err(), write(path).unwrap_err()] {
                assert!(error.to_string().contains(problem), "{path}: {error}");
            }
        }
        assert!(
            read("local/last")
                .unwrap_err()
                .to_string()
                .contains("escapes")
        );
        for path in ["local/last", "local/shared/new/file", "/secrets/key"] {
            write(path).unwrap();
        }
        assert_eq!(read("/alloc/new/file").unwrap(), b"new");
        assert_eq!(fs::read(outside).unwrap(), b"kept");
    }
}

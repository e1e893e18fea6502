//! Walking a tree that a task made, which may be of any depth.
//!
//! A walk does not recurse, keeps a bounded number of directories open, follows no link and enters no mount.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::ops::{Add, Sub};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::libc;

use crate::files::{Dir, FileError, PRIVATE, failed, pinned};
use crate::host;

/// Directories below this depth are closed while the walk is inside one of their subdirectories.
const MAX_OPEN_DIRECTORIES: usize = 32;
/// The unit of `st_blocks`.
const SECTOR_BYTES: u64 = 512;

/// How to return to a directory from one of its subdirectories.
pub(crate) enum WayBack {
    Open(Dir),
    Closed { device: u64, inode: u64 },
}

impl WayBack {
    pub(crate) fn to(parent: Dir, depth: usize) -> io::Result<Self> {
        if depth < MAX_OPEN_DIRECTORIES {
            return Ok(Self::Open(parent));
        }
        let metadata = parent.file().metadata()?;
        Ok(Self::Closed {
            device: metadata.dev(),
            inode: metadata.ino(),
        })
    }

    /// Fails if `child` has been moved, since its `..` could then lead out of the tree.
    pub(crate) fn follow(self, child: &Dir) -> io::Result<Dir> {
        match self {
            Self::Open(parent) => Ok(parent),
            Self::Closed { device, inode } => {
                let parent = child.enter("..".as_ref())?;
                let metadata = parent.file().metadata()?;
                if (metadata.dev(), metadata.ino()) != (device, inode) {
                    return Err(io::Error::other("a directory was moved meanwhile"));
                }
                Ok(parent)
            }
        }
    }
}

/// The kernel's number for a mount. Unlike a device number, it tells a bind mount from its surroundings.
#[derive(PartialEq)]
struct MountId(Option<String>);

impl MountId {
    fn of(file: &File) -> io::Result<Self> {
        let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        Ok(Self(host::field(&facts, "mnt_id", ':').map(String::from)))
    }
}

pub(crate) fn is_mount_point(path: &Path) -> bool {
    let mount = |path| {
        let flags = libc::O_PATH | libc::O_NOFOLLOW;
        MountId::of(
            &OpenOptions::new()
                .read(true)
                .custom_flags(flags)
                .open(path)?,
        )
    };
    matches!((mount(path), path.parent().map(mount)), (Ok(own), Some(Ok(parents))) if own != parents)
}

/// A depth-first walk. In each directory that it enters, the caller says which names to visit.
pub(crate) struct Walk {
    current: Dir,
    /// The names still to visit in `current`, last first.
    ahead: Vec<OsString>,
    above: Vec<Level>,
    mount: MountId,
}

struct Level {
    way_back: WayBack,
    entered: OsString,
    ahead: Vec<OsString>,
}

pub(crate) enum Step {
    /// The next name to visit in the current directory.
    At(OsString),
    /// The walk has come back from this subdirectory of the current directory.
    Left(OsString),
}

impl Walk {
    pub(crate) fn new(root: Dir) -> io::Result<Self> {
        Ok(Self {
            mount: MountId::of(root.file())?,
            current: root,
            ahead: Vec::new(),
            above: Vec::new(),
        })
    }

    pub(crate) fn dir(&self) -> &Dir {
        &self.current
    }

    pub(crate) fn visit(&mut self, mut names: Vec<OsString>) {
        names.reverse();
        self.ahead = names;
    }

    /// Fails with [`ErrorKind::CrossesDevices`] if `file` is on another mount than the walk's root.
    pub(crate) fn check_mount(&self, file: &File) -> io::Result<()> {
        if MountId::of(file)? != self.mount {
            let problem = "something is mounted in it";
            return Err(io::Error::new(ErrorKind::CrossesDevices, problem));
        }
        Ok(())
    }

    /// Goes into a subdirectory, unless it is a mount point.
    pub(crate) fn enter(&mut self, name: &OsStr) -> io::Result<()> {
        let below = self.current.enter(name)?;
        self.check_mount(below.file())?;
        let parent = std::mem::replace(&mut self.current, below);
        self.above.push(Level {
            way_back: WayBack::to(parent, self.above.len())?,
            entered: name.to_owned(),
            ahead: std::mem::take(&mut self.ahead),
        });
        Ok(())
    }

    /// `None` once the root has no more names to visit. After an error the walk cannot go on.
    pub(crate) fn step(&mut self) -> io::Result<Option<Step>> {
        if let Some(name) = self.ahead.pop() {
            return Ok(Some(Step::At(name)));
        }
        let Some(level) = self.above.pop() else {
            return Ok(None);
        };
        self.current = level.way_back.follow(&self.current)?;
        self.ahead = level.ahead;
        Ok(Some(Step::Left(level.entered)))
    }
}

/// Removes all that it can of a file or a tree, read-only directories included, and returns the first error.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => {}
        removed => return unless_gone(removed),
    }
    let (parent, name) = (path.parent().zip(path.file_name())).ok_or(ErrorKind::InvalidInput)?;
    let mut walk = Walk::new(Dir::open(&parent.join("."))?)?;
    walk.visit(vec![name.to_owned()]);
    let mut outcome = Ok(());
    while let Some(step) = walk.step()? {
        let removed = match step {
            Step::At(name) => unlock(&walk, &name)
                .and_then(|()| walk.enter(&name))
                .and_then(|()| remove_files(&mut walk)),
            Step::Left(name) => fs::remove_dir(walk.dir().at(name)),
        };
        outcome = outcome.and(unless_gone(removed));
    }
    outcome
}

fn unless_gone(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// An agent that is not root needs its own rights on a directory in order to empty it.
fn unlock(walk: &Walk, name: &OsStr) -> io::Result<()> {
    let flags = libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let mut options = OpenOptions::new();
    let handle = (options.read(true).custom_flags(flags)).open(walk.dir().at(name))?;
    if handle.metadata()?.mode() & PRIVATE != PRIVATE {
        walk.check_mount(&handle)?;
        // A directory that cannot be unlocked shows up as the error of the removal that follows.
        let _ = fs::set_permissions(pinned(&handle), Permissions::from_mode(PRIVATE));
    }
    Ok(())
}

/// Empties the current directory of all but its subdirectories, which the walk then visits.
fn remove_files(walk: &mut Walk) -> io::Result<()> {
    let (mut directories, mut outcome) = (Vec::new(), Ok(()));
    for entry in fs::read_dir(walk.dir().at("."))? {
        let name = entry?.file_name();
        match fs::remove_file(walk.dir().at(&name)) {
            Err(error) if error.kind() == ErrorKind::IsADirectory => directories.push(name),
            removed => outcome = outcome.and(unless_gone(removed)),
        }
    }
    walk.visit(directories);
    outcome
}

/// An amount of a file system.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Size {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
        }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            inodes: self.inodes.saturating_sub(other.inodes),
        }
    }
}

/// The room that a directory's contents take, as far as they can be read.
pub(crate) fn measure(path: &Path) -> Size {
    measure_at_most(path, u64::MAX)
}

/// Stops after this many files and directories.
pub(crate) fn measure_at_most(path: &Path, limit: u64) -> Size {
    let mut total = Size::default();
    let Ok(mut walk) = Dir::open(path).and_then(Walk::new) else {
        return total;
    };
    total = total + measure_entries(&mut walk, limit);
    while total.inodes < limit
        && let Ok(Some(step)) = walk.step()
    {
        if let Step::At(name) = step
            && walk.enter(&name).is_ok()
        {
            total = total + measure_entries(&mut walk, limit - total.inodes);
        }
    }
    total
}

/// Adds up the entries of the current directory, and has the walk visit its subdirectories.
fn measure_entries(walk: &mut Walk, limit: u64) -> Size {
    let (mut total, mut directories) = (Size::default(), Vec::new());
    let entries = fs::read_dir(walk.dir().at(".")).into_iter().flatten();
    for entry in entries
        .map_while(Result::ok)
        .take(usize::try_from(limit).unwrap_or(usize::MAX))
    {
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        let mut bytes = metadata.blocks().saturating_mul(SECTOR_BYTES);
        if metadata.is_dir() {
            directories.push(entry.file_name());
        } else {
            // Each name of a file counts for its share.
            bytes /= metadata.nlink().max(1);
        }
        total = total + Size { bytes, inodes: 1 };
    }
    walk.visit(directories);
    total
}

/// Removes a tree, read-only directories included. One that is already gone is no error.
pub fn remove_tree(path: &Path) -> Result<(), FileError> {
    remove(path).map_err(failed("remove", path))
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::fs::symlink;

    use nix::mount::{MntFlags, MsFlags, mount, umount2};

    use super::*;

    /// Some disks take milliseconds to remove each directory.
    pub(crate) fn in_memory() -> tempfile::TempDir {
        tempfile::tempdir_in("/dev/shm").unwrap()
    }

    /// Makes `depth` directories, one inside the other, and returns the innermost.
    pub(crate) fn dig(root: &Path, depth: usize) -> Dir {
        (0..depth).fold(Dir::open(root).unwrap(), |dir, _| {
            fs::create_dir(dir.at("d")).unwrap();
            dir.enter("d".as_ref()).unwrap()
        })
    }

    #[test]
    fn a_deep_tree_is_measured_and_removed_without_following_links() {
        let base = in_memory();
        let [tree, outside] = ["tree", "outside"].map(|name| base.path().join(name));
        for directory in [&tree, &outside] {
            fs::create_dir(directory).unwrap();
        }
        fs::write(outside.join("file"), "kept").unwrap();
        let bottom = dig(&tree, 20_000);
        fs::write(bottom.at("file"), "x").unwrap();
        symlink(&outside, bottom.at("link")).unwrap();
        let locked = Permissions::from_mode(0o500);
        bottom.file().set_permissions(locked).unwrap();
        drop(bottom);
        assert_eq!(measure(&tree).inodes, 20_002);
        remove(&tree).unwrap();
        assert!(!tree.exists() && outside.join("file").exists());
        remove(&tree).unwrap();
    }

    #[test]
    fn a_walk_does_not_climb_out_of_a_directory_that_was_moved() {
        let base = tempfile::tempdir().unwrap();
        let parent = dig(base.path(), 1);
        let child = dig(&parent.at("."), 1);
        fs::rename(parent.at("d"), base.path().join("moved")).unwrap();
        let way_back = WayBack::to(parent, MAX_OPEN_DIRECTORIES).unwrap();
        assert!(way_back.follow(&child).is_err());
    }

    #[test]
    fn what_is_mounted_in_a_tree_is_neither_counted_nor_removed() {
        let base = tempfile::tempdir().unwrap();
        let [volume, tree, point] =
            ["volume", "tree", "tree/point"].map(|name| base.path().join(name));
        for directory in [&volume, &tree, &point] {
            fs::create_dir(directory).unwrap();
        }
        for directory in [&volume, &tree] {
            fs::write(directory.join("file"), "x").unwrap();
        }
        let none = None::<&str>;
        if mount(Some(&volume), &point, none, MsFlags::MS_BIND, none).is_err() {
            // It takes the right to mount.
            assert!(std::env::var_os("MUSTER_TEST_REQUIRE_ALL").is_none());
            return;
        }
        let (size, removed) = (measure(&tree), remove(&tree));
        umount2(&point, MntFlags::MNT_DETACH).unwrap();
        assert_eq!(size.inodes, 2);
        assert_eq!(removed.unwrap_err().kind(), ErrorKind::CrossesDevices);
        assert!(volume.join("file").exists() && !tree.join("file").exists());
    }
}

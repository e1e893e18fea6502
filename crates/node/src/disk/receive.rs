//! The destination's side of a pass: a private directory that is made to match the stream.
//!
//! Whatever the stream says, nothing outside that directory is touched: a name has no slash, and no
//! link is followed.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink,
};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use nix::fcntl::AT_FDCWD;
use nix::libc;
use nix::sys::stat::{Mode, UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Uid, mkfifo, syncfs};

use super::blocks::{BLOCK, each_block, erase_block, write_block};
use super::frames::{Attributes, Frame, Reader, StreamError};
use super::{
    Digest, Inventory, MAX_ENTRIES, MAX_PATH_BYTES, StagedFile, digest, join, parent, xattrs,
};
use crate::files::{self, Dir, PRIVATE};
use crate::tree::{self, Step, Walk, WayBack};

const MAX_NAME_BYTES: usize = 255;
const MAX_FILE_BYTES: u64 = 1 << 60;
const SET_ID_BITS: u32 = 0o6000;
const OWN_FILE: u32 = 0o600;
/// With more changes than this, syncing the whole file system is quicker than syncing each.
const MAX_SEPARATE_SYNCS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReceiveError {
    #[error(transparent)]
    Stream(#[from] StreamError),
    /// This node's own disk failed, or is full.
    #[error(transparent)]
    Disk(#[from] io::Error),
}

fn out_of_place() -> ReceiveError {
    ReceiveError::Stream(StreamError::OutOfPlace)
}

/// How far a pass has got, for another thread to read.
#[derive(Default)]
pub(crate) struct PassProgress {
    pub(super) is_final: AtomicBool,
    /// Those that had to be looked into, which leaves out the unchanged ones.
    pub(super) files: AtomicU64,
    pub(super) bytes: AtomicU64,
}

pub(crate) struct Staging {
    root: Dir,
    /// Always true of the files below `root`, however a pass ends.
    pub(super) inventory: Inventory,
    /// What has changed since the last sync. `None` if that is too much, or not known.
    unsynced: Option<Vec<File>>,
}

/// A directory that the stream has entered.
struct Level {
    dir: Dir,
    path: Bytes,
    named: HashSet<OsString>,
    changed: bool,
}

/// A directory of which the stream has entered a subdirectory.
struct Above {
    way_back: WayBack,
    entered: Bytes,
    named: HashSet<OsString>,
    changed: bool,
}

impl Staging {
    /// What an earlier agent left there is read again, so that a power cut cannot pass off a torn file as whole.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let is_new = files::create_dir(path, PRIVATE).map_err(io::Error::other)?;
        let (root, inventory) = (Dir::open(path)?, survey(Dir::open(path)?)?);
        Ok(Self {
            root,
            inventory,
            unsynced: is_new.then(Vec::new),
        })
    }

    /// Once this succeeds, the directory matches the source's as it was sent, even after a power cut.
    pub(crate) fn receive(
        &mut self,
        stream: impl Read,
        progress: &PassProgress,
    ) -> Result<(), ReceiveError> {
        let mut frames = Reader::new(stream);
        let Frame::Begin { is_final } = frames.frame()? else {
            return Err(out_of_place());
        };
        progress.is_final.store(is_final, Relaxed);
        let mut level = Level::new(self.root.enter(".".as_ref())?, Bytes::new());
        let received = self.tree(&mut frames, &mut level, progress);
        if received.is_err() {
            // The directories that were open have changes that are not on the list.
            self.unsynced = None;
        }
        received?;
        self.prune(&mut level)?;
        match self.unsynced.replace(Vec::new()) {
            Some(changed) => changed.iter().try_for_each(File::sync_all)?,
            None => syncfs(self.root.file()).map_err(io::Error::from)?,
        }
        Ok(())
    }

    /// Ends with `level` at the root again.
    fn tree(
        &mut self,
        frames: &mut Reader<impl Read>,
        level: &mut Level,
        progress: &PassProgress,
    ) -> Result<(), ReceiveError> {
        let (mut above, mut entries) = (Vec::<Above>::new(), 0);
        loop {
            let frame = next(frames)?;
            entries +=
                usize::from(!matches!(frame, Frame::Leave(_) | Frame::End) && !above.is_empty());
            if entries > MAX_ENTRIES || level.path.len() > MAX_PATH_BYTES {
                return Err(ReceiveError::Stream(StreamError::TooLarge));
            }
            match frame {
                Frame::Enter(name) => {
                    let below = self.enter(level, &name)?;
                    let left = std::mem::replace(level, below);
                    above.push(Above {
                        way_back: WayBack::to(left.dir, above.len())?,
                        entered: name,
                        named: left.named,
                        changed: left.changed,
                    });
                }
                Frame::End if above.is_empty() => return Ok(()),
                _ if above.is_empty() => return Err(out_of_place()),
                Frame::Leave(attributes) => {
                    self.prune(level)?;
                    let outer = above.pop().ok_or_else(out_of_place)?;
                    *level = Level {
                        dir: outer.way_back.follow(&level.dir)?,
                        path: parent(&level.path),
                        named: outer.named,
                        changed: outer.changed,
                    };
                    let place = level.dir.at(OsStr::from_bytes(&outer.entered));
                    dress(&place, attributes, true)?;
                }
                Frame::Unchanged(name) => {
                    let (_, path) = level.admit(&name)?;
                    self.inventory
                        .get(&path)
                        .and_then(|held| held.stamp)
                        .ok_or_else(out_of_place)?;
                }
                Frame::Xattr { name, value } => xattrs::set(level.dir.file(), &name, &value)?,
                Frame::Open(name) => self.file(frames, level, &name, progress)?,
                Frame::Alias { name, path } => self.alias(level, &name, &path)?,
                Frame::Link {
                    name,
                    target,
                    attributes,
                } => self.link(level, &name, &target, attributes)?,
                Frame::Pipe { name, attributes } => {
                    let (name, _) = level.admit(&name)?;
                    self.clear(level, name)?;
                    mkfifo(&level.dir.at(name), Mode::S_IRUSR).map_err(io::Error::from)?;
                    dress(&level.dir.at(name), attributes, true)?;
                }
                _ => return Err(out_of_place()),
            }
        }
    }

    fn enter(&mut self, level: &mut Level, name: &[u8]) -> Result<Level, ReceiveError> {
        let (name, path) = level.admit(name)?;
        let place = level.dir.at(name);
        if fs::symlink_metadata(&place).is_ok_and(|found| found.is_dir()) {
            fs::set_permissions(&place, Permissions::from_mode(PRIVATE))?;
        } else {
            self.clear(level, name)?;
            DirBuilder::new().mode(PRIVATE).create(&place)?;
        }
        let below = level.dir.enter(name)?;
        xattrs::clear(below.file())?;
        Ok(Level::new(below, path))
    }

    fn file(
        &mut self,
        frames: &mut Reader<impl Read>,
        level: &mut Level,
        name: &[u8],
        progress: &PassProgress,
    ) -> Result<(), ReceiveError> {
        let (name, path) = level.admit(name)?;
        let (place, is_known) = (level.dir.at(name), self.inventory.contains_key(&path));
        if is_known {
            fs::set_permissions(&place, Permissions::from_mode(OWN_FILE))?;
        } else {
            self.clear(level, name)?;
        }
        let mut options = OpenOptions::new();
        options
            .write(true)
            .create_new(!is_known)
            .mode(OWN_FILE)
            .custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&place)?;
        let held = self.inventory.entry(path).or_default();
        held.stamp = None;
        xattrs::clear(&file)?;
        loop {
            match next(frames)? {
                Frame::Block {
                    index,
                    length,
                    digest,
                } if index < MAX_FILE_BYTES / BLOCK => {
                    let content = frames.content(length, digest)?;
                    held.replace(&file, index, Some((content, digest)))?;
                    progress.bytes.fetch_add(length as u64, Relaxed);
                }
                Frame::Xattr { name, value } => xattrs::set(&file, &name, &value)?,
                Frame::Erase(index) => held.replace(&file, index, None)?,
                Frame::Close {
                    size,
                    attributes,
                    stamp,
                } if size <= MAX_FILE_BYTES => {
                    file.set_len(size)?;
                    dress(&place, attributes, true)?;
                    held.stamp = stamp;
                    progress.files.fetch_add(1, Relaxed);
                    self.will_sync(file);
                    return Ok(());
                }
                _ => return Err(out_of_place()),
            }
        }
    }

    fn alias(
        &mut self,
        level: &mut Level,
        name: &[u8],
        original: &[u8],
    ) -> Result<(), ReceiveError> {
        let (name, path) = level.admit(name)?;
        // A path in the inventory leads through directories to a regular file, and holds no `..`.
        if !self.inventory.contains_key(original)
            || original.starts_with(&join(&path, b""))
            || path == original
        {
            return Err(out_of_place());
        }
        let mut steps = original[1..]
            .split(|byte| *byte == b'/')
            .map(OsStr::from_bytes);
        let last = steps.next_back().ok_or_else(out_of_place)?;
        let home = steps.try_fold(self.root.enter(".".as_ref())?, |dir, step| dir.enter(step))?;
        let inode = |path| fs::symlink_metadata(path).map(|found| found.ino()).ok();
        if inode(home.at(last)) != inode(level.dir.at(name)) {
            self.clear(level, name)?;
            fs::hard_link(home.at(last), level.dir.at(name))?;
        }
        Ok(())
    }

    fn link(
        &mut self,
        level: &mut Level,
        name: &[u8],
        target: &[u8],
        attributes: Attributes,
    ) -> Result<(), ReceiveError> {
        let ((name, _), target) = (level.admit(name)?, OsStr::from_bytes(target));
        let place = level.dir.at(name);
        if !fs::read_link(&place).is_ok_and(|found| found.as_os_str() == target) {
            self.clear(level, name)?;
            symlink(target, &place)?;
        }
        Ok(dress(&place, attributes, false)?)
    }

    /// Removes what the stream did not name.
    fn prune(&mut self, level: &mut Level) -> io::Result<()> {
        for name in level.dir.names()? {
            if !level.named.contains(&name) {
                self.clear(level, &name)?;
            }
        }
        if level.changed {
            self.will_sync(level.dir.file().try_clone()?);
        }
        Ok(())
    }

    /// Makes room for a new entry.
    fn clear(&mut self, level: &mut Level, name: &OsStr) -> io::Result<()> {
        level.changed = true;
        let path = join(&level.path, name.as_bytes());
        self.inventory.remove(&path);
        match fs::remove_file(level.dir.at(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if error.kind() == ErrorKind::IsADirectory => {
                // `0` is the character after `/`.
                let below = join(&path, b"")..Bytes::from([&path[..], b"0"].concat());
                self.inventory.extract_if(below, |_, _| true).for_each(drop);
                tree::remove_tree(&level.dir.at(name)).map_err(io::Error::other)
            }
            removed => removed,
        }
    }

    fn will_sync(&mut self, file: File) {
        match &mut self.unsynced {
            Some(changed) if changed.len() < MAX_SEPARATE_SYNCS => changed.push(file),
            unsynced => *unsynced = None,
        }
    }
}

fn next(frames: &mut Reader<impl Read>) -> Result<Frame, ReceiveError> {
    loop {
        match frames.frame()? {
            Frame::Pulse => {}
            Frame::Fault(problem) => {
                return Err(ReceiveError::Stream(StreamError::SourceFault(problem)));
            }
            frame => return Ok(frame),
        }
    }
}

impl Level {
    fn new(dir: Dir, path: Bytes) -> Self {
        Self {
            dir,
            path,
            named: HashSet::new(),
            changed: false,
        }
    }

    /// Checks the name of a new entry, and gives its path too.
    fn admit<'a>(&mut self, name: &'a [u8]) -> Result<(&'a OsStr, Bytes), ReceiveError> {
        let is_plain = !matches!(name, b"" | b"." | b"..")
            && name.len() <= MAX_NAME_BYTES
            && !name.contains(&b'/')
            && !name.contains(&0);
        if !is_plain || !self.named.insert(OsStr::from_bytes(name).into()) {
            return Err(ReceiveError::Stream(StreamError::BadName));
        }
        Ok((OsStr::from_bytes(name), join(&self.path, name)))
    }
}

impl StagedFile {
    fn replace(
        &mut self,
        file: &File,
        index: u64,
        block: Option<(&[u8], Digest)>,
    ) -> io::Result<()> {
        if self.blocks.remove(&index).is_some() {
            erase_block(file, index)?;
        }
        if let Some((content, digest)) = block {
            write_block(file, index, content)?;
            self.blocks.insert(index, digest);
            start_writeback(file, index, content.len());
        }
        Ok(())
    }
}

/// Has the disk work while the stream flows, which leaves the last sync little to do.
fn start_writeback(file: &File, index: u64, length: usize) {
    if length as u64 > BLOCK / 2 {
        let (offset, length) = ((index * BLOCK).cast_signed(), BLOCK.cast_signed());
        // SAFETY: the descriptor is open, and the call touches no memory.
        unsafe {
            libc::sync_file_range(
                file.as_raw_fd(),
                offset,
                length,
                libc::SYNC_FILE_RANGE_WRITE,
            )
        };
    }
}

/// A link has no mode.
fn dress(path: &Path, attributes: Attributes, has_mode: bool) -> io::Result<()> {
    if Uid::effective().is_root() {
        lchown(path, Some(attributes.user), Some(attributes.group))?;
    }
    if has_mode {
        // The sender chooses a file's content and its owner, so these bits would let it be anyone here.
        let withheld = if path.is_dir() { 0 } else { SET_ID_BITS };
        fs::set_permissions(path, Permissions::from_mode(attributes.mode & !withheld))?;
    }
    let [accessed, modified] = [attributes.accessed, attributes.modified]
        .map(|(seconds, nanos)| TimeSpec::new(seconds, nanos));
    Ok(utimensat(
        AT_FDCWD,
        path,
        &accessed,
        &modified,
        UtimensatFlags::NoFollowSymlink,
    )?)
}

/// A file is listed under its first name only, so that a pass makes each other name anew rather
/// than write through it.
fn survey(root: Dir) -> io::Result<Inventory> {
    let (mut inventory, mut inodes, mut buffer) = (Inventory::new(), HashSet::new(), Vec::new());
    let (mut walk, mut directory) = (Walk::new(root)?, Bytes::new());
    walk.visit(walk.dir().names()?);
    while let Some(step) = walk.step()? {
        let Step::At(name) = step else {
            directory = parent(&directory);
            continue;
        };
        let (place, path) = (walk.dir().at(&name), join(&directory, name.as_bytes()));
        let found = fs::symlink_metadata(&place)?;
        if found.is_dir() {
            fs::set_permissions(place, Permissions::from_mode(PRIVATE))?;
            walk.enter(&name)?;
            walk.visit(walk.dir().names()?);
            directory = path;
        } else if found.is_file()
            && inodes.insert(found.ino())
            && let Ok(file) = walk.dir().read(&name)
        {
            let held = inventory.entry(path).or_default();
            each_block(&file, found.len(), &mut buffer, |index, content| {
                held.blocks
                    .extend((!content.is_empty()).then(|| (index, digest(blake3::hash(content)))));
                Ok(())
            })?;
        }
    }
    Ok(inventory)
}

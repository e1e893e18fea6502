//! The source's side of a pass. Its tasks may be changing the tree meanwhile.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::libc;
use nix::sys::statfs::{EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, fstatfs};

use super::blocks::each_block;
use super::frames::{Attributes, Frame, Writer};
use super::{
    Digest, Inventory, MAX_ALL_PATHS_BYTES, MAX_ENTRIES, MAX_PATH_BYTES, PassRequest, digest, join,
    parent, parts, xattrs,
};
use crate::files::Dir;
use crate::now;
use crate::tree::{Step, Walk};

const PULSE: Duration = Duration::from_secs(1);
/// A file that changed more recently could change again within the same tick of its clock.
const COARSEST_CLOCK_SECONDS: i64 = 2;
/// An error quotes only the end of a longer path.
const MAX_QUOTED_BYTES: usize = 256;
const NANOSECONDS: i64 = 1_000_000_000;

/// `root` is the allocation's directory. What goes wrong on this side is also told to the other.
/// `is_intact` is asked at the end, as a tree that was being deleted would pass for a smaller one.
pub(crate) fn send(
    root: &Dir,
    pass_request: PassRequest<Inventory>,
    is_final: bool,
    is_intact: impl Fn() -> bool,
    stream: impl Write,
) -> io::Result<()> {
    let mut sender = Sender {
        out: Writer::new(stream),
        inventory: pass_request.inventory,
        is_final,
        first_names: HashMap::new(),
        entries: 0,
        path_bytes: 0,
        buffer: Vec::new(),
        flushed: Instant::now(),
        current: Bytes::new(),
    };
    sender.out.frame(&Frame::Begin { is_final })?;
    let sent = parts(&pass_request.tasks).try_for_each(|(owner, name)| {
        let mut walk = Walk::new(root.enter(".".as_ref())?)?;
        match (walk.enter(owner.as_ref())).and_then(|()| walk.enter(name.as_ref())) {
            Err(error) if has_vanished(&error) || is_mount(&error) => Ok(()),
            entered => entered.and_then(|()| sender.tree(walk, owner.as_ref())),
        }
    });
    let last = match sent {
        Ok(()) if is_intact() => Frame::End,
        Ok(()) => Frame::Fault("a directory that has been removed".into()),
        Err(error) => {
            let quoted = &sender.current[sender.current.len().saturating_sub(MAX_QUOTED_BYTES)..];
            Frame::Fault(format!("{:?}: {error}", OsStr::from_bytes(quoted)))
        }
    };
    sender.out.frame(&last)?;
    sender.out.stream.flush()
}

/// It was removed, or something of another kind took its name.
fn has_vanished(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput
    ) || error.raw_os_error() == Some(libc::ELOOP)
}

/// What is mounted in a disk is no part of it.
fn is_mount(error: &io::Error) -> bool {
    error.kind() == ErrorKind::CrossesDevices
}

struct Sender<W> {
    out: Writer<W>,
    inventory: Inventory,
    is_final: bool,
    /// The path under which each file with several names was sent, by device and inode.
    first_names: HashMap<(u64, u64), Bytes>,
    entries: usize,
    path_bytes: usize,
    buffer: Vec<u8>,
    flushed: Instant,
    /// The path that an error is about.
    current: Bytes,
}

/// An entry, opened as far as it has to be.
enum Found {
    /// The walk has entered it.
    Directory,
    File(File),
    Other(Frame),
    /// A socket or a device, which means nothing on another machine.
    Unportable,
}

impl<W: Write> Sender<W> {
    /// Sends the directory that `walk` is in, under `name`.
    fn tree(&mut self, mut walk: Walk, name: &OsStr) -> io::Result<()> {
        let mut path = join(b"", name.as_bytes());
        let mut open = vec![self.enter(&mut walk, name)?];
        while !open.is_empty()
            && let Some(step) = walk.step()?
        {
            let Step::At(name) = step else {
                path = parent(&path);
                let mut left = open.pop().into_iter();
                left.try_for_each(|attributes| self.out.frame(&Frame::Leave(attributes)))?;
                continue;
            };
            self.current = join(&path, name.as_bytes());
            self.entries += 1;
            self.check_limits()?;
            self.pulse()?;
            match look(&mut walk, &name) {
                Ok(Found::Directory) => {
                    path = self.current.clone();
                    open.push(self.enter(&mut walk, &name)?);
                }
                Ok(Found::File(file)) => {
                    self.path_bytes += self.current.len();
                    self.file(&file, bytes_of(&name))?;
                }
                Ok(Found::Other(frame)) => self.out.frame(&frame)?,
                Ok(Found::Unportable) => {}
                Err(error) if is_mount(&error) || (has_vanished(&error) && !self.is_final) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Announces the directory that `walk` has just entered, and returns what to say on leaving it.
    fn enter(&mut self, walk: &mut Walk, name: &OsStr) -> io::Result<Attributes> {
        let attributes = (&walk.dir().file().metadata()?).into();
        self.out.frame(&Frame::Enter(bytes_of(name)))?;
        self.xattrs(walk.dir().file())?;
        walk.visit(walk.dir().names()?);
        Ok(attributes)
    }

    fn xattrs(&mut self, file: &File) -> io::Result<()> {
        for name in xattrs::names(file)? {
            if let Some(value) = xattrs::get(file, &name)? {
                let (name, value) = (name.into_bytes().into(), value.into());
                self.out.frame(&Frame::Xattr { name, value })?;
            }
        }
        Ok(())
    }

    fn check_limits(&self) -> io::Result<()> {
        let problem = if self.entries > MAX_ENTRIES {
            format!("the disk has more than {MAX_ENTRIES} entries")
        } else if self.current.len() > MAX_PATH_BYTES {
            format!("its path is longer than {MAX_PATH_BYTES} bytes")
        } else if self.path_bytes > MAX_ALL_PATHS_BYTES {
            format!("the paths of the disk's files take more than {MAX_ALL_PATHS_BYTES} bytes")
        } else {
            return Ok(());
        };
        Err(io::Error::other(problem))
    }

    fn file(&mut self, file: &File, name: Bytes) -> io::Result<()> {
        let metadata = file.metadata()?;
        if metadata.nlink() > 1 {
            let first = self.first_names.entry((metadata.dev(), metadata.ino()));
            let path = first.or_insert_with(|| self.current.clone()).clone();
            if path != self.current {
                return self.out.frame(&Frame::Alias { name, path });
            }
        }
        let (mut held, stamp) = (
            self.inventory.remove(&self.current).unwrap_or_default(),
            stamp(&metadata),
        );
        if held.stamp == Some(stamp) {
            return self.out.frame(&Frame::Unchanged(name));
        }
        let stamp = (self.is_final || will_show_changes(file, &metadata)).then_some(stamp);
        self.out.frame(&Frame::Open(name))?;
        self.xattrs(file)?;
        let mut buffer = std::mem::take(&mut self.buffer);
        each_block(file, metadata.len(), &mut buffer, |index, content| {
            let (length, digest) = (content.len(), digest(blake3::hash(content)));
            if length > 0 && held.blocks.remove(&index) != Some(digest) {
                self.out.frame(&Frame::Block {
                    index,
                    length,
                    digest,
                })?;
                self.out.stream.write_all(content)?;
            }
            self.pulse()
        })?;
        self.buffer = buffer;
        held.blocks
            .into_keys()
            .try_for_each(|index| self.out.frame(&Frame::Erase(index)))?;
        self.out.frame(&Frame::Close {
            size: metadata.len(),
            attributes: (&metadata).into(),
            stamp,
        })
    }

    /// Shows the destination that this side lives, and finds out if that one no longer listens.
    fn pulse(&mut self) -> io::Result<()> {
        if self.flushed.elapsed() >= PULSE {
            self.out.frame(&Frame::Pulse)?;
            self.out.stream.flush()?;
            self.flushed = Instant::now();
        }
        Ok(())
    }
}

fn bytes_of(name: &OsStr) -> Bytes {
    Bytes::copy_from_slice(name.as_bytes())
}

fn look(walk: &mut Walk, name: &OsStr) -> io::Result<Found> {
    let dir = walk.dir();
    let metadata = fs::symlink_metadata(dir.at(name))?;
    let (kind, attributes) = (metadata.file_type(), (&metadata).into());
    Ok(if kind.is_dir() {
        walk.enter(name)?;
        Found::Directory
    } else if kind.is_file() {
        let file = dir.read(name)?;
        walk.check_mount(&file)?;
        Found::File(file)
    } else if kind.is_symlink() {
        let target = fs::read_link(dir.at(name))?
            .into_os_string()
            .into_vec()
            .into();
        Found::Other(Frame::Link {
            name: bytes_of(name),
            target,
            attributes,
        })
    } else if kind.is_fifo() {
        Found::Other(Frame::Pipe {
            name: bytes_of(name),
            attributes,
        })
    } else {
        Found::Unportable
    })
}

/// It rests on the time of the last change, which unlike the time of modification no task can set.
fn stamp(file: &Metadata) -> Digest {
    let facts = (
        file.dev(),
        file.ino(),
        file.len(),
        file.ctime(),
        file.ctime_nsec(),
    );
    digest(blake3::hash(format!("{facts:?}").as_bytes()))
}

/// Whether every write from now on will change the file's stamp. A write through a memory map does
/// so only if its page is clean.
fn will_show_changes(file: &File, metadata: &Metadata) -> bool {
    metadata.ctime() < now().0 / NANOSECONDS - COARSEST_CLOCK_SECONDS && clean_pages(file)
}

fn clean_pages(file: &File) -> bool {
    match fstatfs(file).map(|system| system.filesystem_type()) {
        // This costs nothing for a clean file, whereas a sync would wait for the disk each time.
        Ok(kind) if [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC].contains(&kind) => {
            let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
                | libc::SYNC_FILE_RANGE_WRITE
                | libc::SYNC_FILE_RANGE_WAIT_AFTER;
            // SAFETY: the descriptor is open, and the call touches no memory.
            unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) == 0 }
        }
        Ok(kind) => kind != TMPFS_MAGIC && file.sync_data().is_ok(),
        Err(_) => false,
    }
}

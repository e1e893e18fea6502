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
use super::frames::{Frame, Writer};
use super::{Digest, Inventory, MAX_ENTRIES, Wish, digest, join, parts};
use crate::confined::{Dir, MAX_DEPTH};
use crate::now;

const PULSE: Duration = Duration::from_secs(1);
/// A file that changed more recently could change again within the same tick of its clock.
const COARSEST_CLOCK_SECONDS: i64 = 2;
const NANOSECONDS: i64 = 1_000_000_000;

/// `root` is the allocation's directory. What goes wrong on this side is also told to the other.
/// `is_intact` is asked at the end, as a tree that was being deleted would pass for a smaller one.
pub(super) fn send(
    root: &Dir,
    wish: Wish<Inventory>,
    is_final: bool,
    is_intact: impl Fn() -> bool,
    stream: impl Write,
) -> io::Result<()> {
    let mut sender = Sender {
        out: Writer::new(stream),
        inventory: wish.inventory,
        is_final,
        first_names: HashMap::new(),
        entries: 0,
        buffer: Vec::new(),
        flushed: Instant::now(),
        current: Bytes::new(),
    };
    sender.out.frame(&Frame::Begin { is_final })?;
    let sent = parts(&wish.tasks).try_for_each(|(owner, name)| {
        match root
            .enter(owner.as_ref())
            .and_then(|owner| owner.enter(name.as_ref()))
        {
            Err(error) if has_vanished(&error) => Ok(()),
            found => sender.directory(&found?, b"", owner.as_ref(), 1),
        }
    });
    let last = match sent {
        Ok(()) if is_intact() => Frame::End,
        Ok(()) => Frame::Fault("a directory that has been removed".into()),
        Err(error) => Frame::Fault(format!("{:?}: {error}", OsStr::from_bytes(&sender.current))),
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

struct Sender<W> {
    out: Writer<W>,
    inventory: Inventory,
    is_final: bool,
    /// The path under which each file with several names was sent, by device and inode.
    first_names: HashMap<(u64, u64), Bytes>,
    entries: usize,
    buffer: Vec<u8>,
    flushed: Instant,
    /// The path that an error is about.
    current: Bytes,
}

/// An entry, opened as far as it has to be.
enum Found {
    Directory(Dir),
    File(File),
    Other(Frame),
    /// A socket or a device, which means nothing on another machine.
    Unportable,
}

impl<W: Write> Sender<W> {
    fn directory(
        &mut self,
        dir: &Dir,
        parent: &[u8],
        name: &OsStr,
        depth: usize,
    ) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!(
                "it is more than {MAX_DEPTH} directories deep"
            )));
        }
        let (path, attributes) = (
            join(parent, name.as_bytes()),
            (&dir.file().metadata()?).into(),
        );
        self.out.frame(&Frame::Enter(bytes_of(name)))?;
        for name in dir.names()? {
            self.current = join(&path, name.as_bytes());
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(io::Error::other(format!(
                    "the disk has more than {MAX_ENTRIES} entries"
                )));
            }
            self.pulse()?;
            match look(dir, &name) {
                Ok(Found::Directory(below)) => self.directory(&below, &path, &name, depth + 1)?,
                Ok(Found::File(file)) => self.file(&file, bytes_of(&name))?,
                Ok(Found::Other(frame)) => self.out.frame(&frame)?,
                Ok(Found::Unportable) => {}
                Err(error) if has_vanished(&error) && !self.is_final => {}
                Err(error) => return Err(error),
            }
        }
        self.out.frame(&Frame::Leave(attributes))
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

fn look(dir: &Dir, name: &OsStr) -> io::Result<Found> {
    let metadata = fs::symlink_metadata(dir.at(name))?;
    let (kind, attributes) = (metadata.file_type(), (&metadata).into());
    Ok(if kind.is_dir() {
        Found::Directory(dir.enter(name)?)
    } else if kind.is_file() {
        Found::File(dir.read(name)?)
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

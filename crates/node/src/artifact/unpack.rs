//! Putting what was fetched into its destination, within limits and without leaving the allocation's directory.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use muster_model::job::matches_glob;
use muster_model::text::parse_bool;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use super::{MAX_BYTES, MAX_ENTRIES};
use crate::alloc_dir::normalize;
use crate::confined::{Location, TaskFiles};

const FILE_MODE: u32 = 0o644;
/// Without set-user-id and its kin.
const KEPT_MODE_BITS: u32 = 0o777;
const MAX_LINK_BYTES: u64 = 4096;
/// For what precedes an entry in a tar archive, which is read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Single(Compression),
    Tar(Compression),
    Zip,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

/// An ending comes before any that it ends in.
const ENDINGS: [(&str, Format); 14] = [
    ("tar.gz", Format::Tar(Compression::Gzip)),
    ("tgz", Format::Tar(Compression::Gzip)),
    ("tar.bz2", Format::Tar(Compression::Bzip2)),
    ("tbz2", Format::Tar(Compression::Bzip2)),
    ("tar.xz", Format::Tar(Compression::Xz)),
    ("txz", Format::Tar(Compression::Xz)),
    ("tar.zst", Format::Tar(Compression::Zstd)),
    ("tzst", Format::Tar(Compression::Zstd)),
    ("tar", Format::Tar(Compression::None)),
    ("zip", Format::Zip),
    ("gz", Format::Single(Compression::Gzip)),
    ("bz2", Format::Single(Compression::Bzip2)),
    ("xz", Format::Single(Compression::Xz)),
    ("zst", Format::Single(Compression::Zstd)),
];

#[derive(Debug, thiserror::Error)]
#[error("muster cannot unpack an archive of kind {0:?}")]
pub(crate) struct UnknownFormat(String);

impl Format {
    /// Goes by the `archive` option, or else by the name's ending. Also returns the name without that ending.
    pub(super) fn of<'a>(
        name: &'a str,
        option: Option<&str>,
    ) -> Result<(Self, &'a str), UnknownFormat> {
        let plain = (Self::Single(Compression::None), name);
        let by_name = |(ending, format): (&str, Self)| {
            Some((format, name.strip_suffix(ending)?.strip_suffix('.')?))
        };
        let option = option.unwrap_or("true");
        match parse_bool(option) {
            Some(true) => Ok(ENDINGS.into_iter().find_map(by_name).unwrap_or(plain)),
            Some(false) => Ok(plain),
            None => (ENDINGS.into_iter().find(|(ending, _)| *ending == option))
                .map(|found| by_name(found).unwrap_or((found.1, name)))
                .ok_or_else(|| UnknownFormat(option.into())),
        }
    }

    pub(super) fn is_archive(self) -> bool {
        !matches!(self, Self::Single(_))
    }
}

impl Compression {
    fn decoder(self, file: File) -> io::Result<Box<dyn Read>> {
        let file = BufReader::new(file);
        Ok(match self {
            Self::None => Box::new(file),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
            Self::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(
                file,
                true,
                MAX_XZ_MEMORY_KIB,
            )),
            Self::Zstd => Box::new(ZstdFrames::new(file)?),
        })
    }
}

/// Reads every frame of a file. The library's own reader ends with the first.
struct ZstdFrames {
    source: BufReader<File>,
    frame: FrameDecoder,
}

impl ZstdFrames {
    fn new(source: BufReader<File>) -> io::Result<Self> {
        let frame = FrameDecoder::new();
        let mut frames = Self { source, frame };
        frames.begin_frame()?;
        Ok(frames)
    }

    /// A skippable frame is passed over, and leaves the decoder finished.
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let mut skipped = (&mut self.source).take(u64::from(length));
                io::copy(&mut skipped, &mut io::sink())?;
                match skipped.limit() {
                    0 => Ok(()),
                    _ => Err(ErrorKind::UnexpectedEof.into()),
                }
            }
            begun => begun.map_err(io::Error::other),
        }
    }
}

impl Read for ZstdFrames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                self.frame
                    .decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.begin_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}

enum Entry<'a> {
    Directory,
    File(&'a mut dyn Read),
    Link(PathBuf),
    /// Another name for an earlier entry.
    Alias(PathBuf),
}

pub(super) struct Unpacker {
    files: TaskFiles,
    destination: PathBuf,
    /// Only what lies in this directory of the archive is unpacked. `*` stands for any text in a name.
    part: PathBuf,
    /// The one directory that `part` has turned out to match.
    matched: Option<PathBuf>,
    /// The destination is a file, so the archive may hold only one.
    is_single: bool,
    stop: CancellationToken,
    pub(super) bytes_left: u64,
    pub(super) entries_left: u64,
    written: u64,
}

impl Unpacker {
    pub(super) fn new(
        files: TaskFiles,
        destination: PathBuf,
        part: PathBuf,
        stop: CancellationToken,
    ) -> Self {
        Self {
            files,
            destination,
            part,
            matched: None,
            is_single: false,
            stop,
            bytes_left: MAX_BYTES,
            entries_left: MAX_ENTRIES,
            written: 0,
        }
    }

    /// `name` is for a download that is no archive. Without one, the destination is the file itself.
    pub(super) fn download(
        &mut self,
        file: File,
        format: Format,
        name: Option<&str>,
    ) -> io::Result<()> {
        self.is_single = name.is_none();
        match format {
            Format::Single(compression) => {
                self.part.clear();
                self.add(
                    Path::new(name.unwrap_or("file")),
                    FILE_MODE,
                    Entry::File(&mut compression.decoder(file)?),
                )?;
            }
            Format::Tar(compression) => self.tar(compression.decoder(file)?)?,
            Format::Zip => self.zip(file)?,
        }
        self.finish()
    }

    /// Copies a tree that nobody else can change.
    pub(super) fn tree(&mut self, root: &Path) -> io::Result<()> {
        let mut pending = vec![PathBuf::new()];
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(root.join(&directory))? {
                let entry = entry?;
                let (name, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
                let mode = metadata.permissions().mode();
                if metadata.is_dir() {
                    self.add(&name, mode, Entry::Directory)?;
                    pending.push(name);
                } else if metadata.is_symlink() {
                    self.add(&name, mode, Entry::Link(fs::read_link(entry.path())?))?;
                } else {
                    self.add(&name, mode, Entry::File(&mut File::open(entry.path())?))?;
                }
            }
        }
        self.finish()
    }

    fn finish(&self) -> io::Result<()> {
        match self.written {
            0 if self.part.as_os_str().is_empty() => Err(io::Error::other("it holds no file")),
            0 => Err(io::Error::other(format!(
                "it holds nothing in {:?}",
                self.part
            ))),
            _ => Ok(()),
        }
    }

    fn tar(&mut self, stream: impl Read) -> io::Result<()> {
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(Metered {
            inner: stream,
            left: &allowance,
            stop: self.stop.clone(),
        });
        for entry in archive.entries()? {
            let mut entry = entry?;
            let (name, mode) = (
                entry.path()?.into_owned(),
                entry.header().mode().unwrap_or(FILE_MODE),
            );
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            allowance.set(
                entry
                    .size()
                    .min(self.bytes_left)
                    .saturating_add(MAX_HEADER_BYTES),
            );
            match entry.header().entry_type() {
                EntryType::Directory => self.add(&name, mode, Entry::Directory)?,
                EntryType::Symlink => self.add(&name, mode, Entry::Link(target))?,
                EntryType::Link => self.add(&name, mode, Entry::Alias(target))?,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    self.add(&name, mode, Entry::File(&mut entry))?;
                }
                // Devices and pipes are left out, but count against the limit.
                _ => self.count()?,
            }
            self.metered(&mut entry, |rest| io::copy(rest, &mut io::sink()).map(drop))?;
            allowance.set(MAX_HEADER_BYTES);
        }
        Ok(())
    }

    fn zip(&mut self, file: File) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(file))?;
        for position in 0..archive.len() {
            let mut entry = archive.by_index(position)?;
            let name = PathBuf::from(&*entry.name()?);
            let mode = entry.unix_mode().filter(|mode| mode & KEPT_MODE_BITS != 0);
            if entry.is_dir() {
                self.add(&name, mode.unwrap_or(0o755), Entry::Directory)?;
            } else if entry.is_symlink() {
                self.add(
                    &name,
                    0,
                    Entry::Link(io::read_to_string(entry.take(MAX_LINK_BYTES))?.into()),
                )?;
            } else {
                self.add(&name, mode.unwrap_or(FILE_MODE), Entry::File(&mut entry))?;
            }
        }
        Ok(())
    }

    fn count(&mut self) -> io::Result<()> {
        let left = self
            .entries_left
            .checked_sub(1)
            .filter(|_| !self.stop.is_cancelled());
        self.entries_left = left
            .ok_or_else(|| io::Error::other(format!("it holds more than {MAX_ENTRIES} entries")))?;
        Ok(())
    }

    fn metered(
        &mut self,
        content: &mut dyn Read,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let left = Cell::from_mut(&mut self.bytes_left);
        consume(&mut Metered {
            inner: content,
            left,
            stop: self.stop.clone(),
        })
    }

    /// `None` for an entry outside the wanted part.
    fn place(&mut self, name: &Path) -> io::Result<Option<PathBuf>> {
        let name =
            normalize(name).ok_or_else(|| io::Error::other("it leads out of the destination"))?;
        let (mut below, mut top) = (name.iter(), PathBuf::new());
        for wanted in &self.part {
            match below.next() {
                Some(found)
                    if matches_glob(&wanted.to_string_lossy(), &found.to_string_lossy()) =>
                {
                    top.push(found)
                }
                _ => return Ok(None),
            }
        }
        let first = self.matched.get_or_insert_with(|| top.clone());
        if *first != top {
            let part = &self.part;
            return Err(io::Error::other(format!(
                "{part:?} must match one directory, but matches {first:?} too"
            )));
        }
        Ok(Some(self.destination.join(below.as_path())))
    }

    fn add(&mut self, name: &Path, mode: u32, entry: Entry<'_>) -> io::Result<()> {
        self.count()?;
        let added = self.place(name).and_then(|path| match (path, entry) {
            (None, _) => Ok(()),
            (Some(_), Entry::Directory) if self.is_single => Ok(()),
            (Some(_), entry @ Entry::File(_)) if self.is_single && self.written == 0 => {
                self.write(&self.destination.clone(), mode, entry)
            }
            (Some(_), _) if self.is_single => Err(io::Error::other(
                "with mode = \"file\" an archive may hold only one file",
            )),
            (Some(path), entry) => self.write(&path, mode, entry),
        });
        added.map_err(|error| io::Error::new(error.kind(), format!("{name:?}: {error}")))
    }

    fn write(&mut self, path: &Path, mode: u32, entry: Entry<'_>) -> io::Result<()> {
        let (files, mode) = (self.files.clone(), mode & KEPT_MODE_BITS);
        self.written += 1;
        match entry {
            // The destination may be `local/`, whose mode is not the archive's to set.
            Entry::Directory if path == self.destination => files.make_dir(path).map(drop),
            Entry::Directory => files
                .make_dir(path)?
                .file()
                .set_permissions(Permissions::from_mode(mode | 0o700)),
            Entry::File(content) => {
                self.metered(content, |content| files.write(path, mode, content))
            }
            Entry::Link(target) => {
                // It may point anywhere, as a task's own links may. The agent follows none that leads out.
                let location = files.reach_for_link(path)?;
                symlink(target, vacate(&location)?)?;
                lchown(
                    location.parent.at(&location.name),
                    files.owner.user,
                    files.owner.group,
                )
            }
            Entry::Alias(original) => {
                let original = files.reach(&self.place(&original)?.ok_or(ErrorKind::NotFound)?)?;
                original.parent.read(&original.name)?;
                let location = files.reach(path)?;
                fs::hard_link(original.parent.at(&original.name), vacate(&location)?)
            }
        }
    }
}

fn vacate(location: &Location) -> io::Result<PathBuf> {
    let path = location.parent.at(&location.name);
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(path),
    }
}

/// Fails, rather than ends, when its allowance is used up or its work is called off.
struct Metered<'a, R> {
    inner: R,
    left: &'a Cell<u64>,
    stop: CancellationToken,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self
            .left
            .get()
            .checked_sub(length as u64)
            .filter(|_| !self.stop.is_cancelled());
        let problem = || {
            format!(
                "it unpacks to more than {MAX_BYTES} bytes, or has a header of more than {MAX_HEADER_BYTES}"
            )
        };
        self.left
            .set(left.ok_or_else(|| io::Error::other(problem()))?);
        Ok(length)
    }
}

//! Handing `alloc/data` and each task's `local/` from one allocation to the next.
//!
//! Between nodes there is one exchange, a *pass*: the destination lists the blocks that it has, and
//! the source streams the tree with only the blocks that differ. The first copy, a copy that resumes
//! and the changes after a copy ahead are all passes, and neither side keeps a journal.

mod blocks;
mod fetch;
mod frames;
mod install;
mod receive;
mod send;

#[cfg(test)]
mod tests;
mod xattrs;

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use self::fetch::{Fetch, FetchEvent, FetchTarget, StagingError};
pub(crate) use self::frames::Writer;
pub(crate) use self::install::{DiskOrigin, install};
pub(crate) use self::receive::{PassProgress, Staging};
pub(crate) use self::send::send;
use crate::alloc_dir::SHARED;

pub(crate) const CHUNKS_IN_FLIGHT: usize = 4;
pub(crate) const TOKEN_HEADER: &str = "x-muster-disk-token";
/// Files, directories and links in one disk.
const MAX_ENTRIES: usize = 1_000_000;
/// For one path, which is all that limits how deep a disk may be.
const MAX_PATH_BYTES: usize = 64 << 10;
/// For the paths of all files together, which both sides hold in memory.
const MAX_ALL_PATHS_BYTES: usize = 256 << 20;

/// The first 128 bits of a BLAKE3 hash.
type Digest = u128;

fn digest(hash: blake3::Hash) -> Digest {
    let mut first = [0; size_of::<Digest>()];
    first.copy_from_slice(&hash.as_bytes()[..size_of::<Digest>()]);
    Digest::from_le_bytes(first)
}

/// By each file's path in the stream.
pub(crate) type Inventory = BTreeMap<Bytes, StagedFile>;

/// What the destination has of one file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StagedFile {
    /// The source's name for the version that it has whole, if the source can tell when that changes.
    stamp: Option<Digest>,
    /// By position, without those that hold only zeros.
    blocks: BTreeMap<u64, Digest>,
}

/// The request for a pass.
#[derive(Serialize, Deserialize)]
pub(crate) struct PassRequest<I> {
    pub(crate) tasks: Vec<String>,
    inventory: I,
}

/// Each directory that is handed over, as two names below the allocation's. In the stream, and
/// while it is staged, it goes by the first.
fn parts(tasks: &[String]) -> impl Iterator<Item = (&str, &str)> {
    let locals = tasks.iter().map(|task| (task.as_str(), "local"));
    [(SHARED, "data")].into_iter().chain(locals)
}

/// A path in the stream.
fn join(directory: &[u8], name: &[u8]) -> Bytes {
    [directory, b"/", name].concat().into()
}

/// The path of the directory that holds `path`.
fn parent(path: &Bytes) -> Bytes {
    path.slice(..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0))
}

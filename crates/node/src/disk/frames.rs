//! The stream of a pass. Each frame is a 32-bit length, MessagePack, and the digest of all frames so
//! far, so that nothing damaged, missing or out of order is ever acted on.

use std::fs::Metadata;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::blocks::BLOCK_BYTES;
use super::{Digest, digest};

/// Holds the longest path that there can be.
const MAX_FRAME_BYTES: usize = 128 << 10;

/// Another pass may do better.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StreamError {
    #[error("the stream broke off")]
    CutShort(#[source] io::Error),
    #[error("a frame is too long")]
    FrameTooLong,
    #[error("a frame fails its checksum")]
    FrameChecksum,
    #[error("a frame cannot be read: {0}")]
    Unreadable(rmp_serde::decode::Error),
    #[error("a frame is out of place")]
    OutOfPlace,
    #[error("a block is too long")]
    BlockTooLong,
    #[error("a block fails its checksum")]
    BlockChecksum,
    #[error("the disk has too many entries, or is too deep")]
    TooLarge,
    #[error("a name is not valid, or comes twice")]
    BadName,
    #[error("the source cannot read {0}")]
    SourceFault(String),
}

/// Names are those of entries of the directory that was last entered. What a directory held before,
/// and is not named between `Enter` and `Leave`, no longer exists.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Frame {
    /// `is_final`: the source's tasks had ended before the pass began.
    Begin {
        is_final: bool,
    },
    Enter(Bytes),
    Leave(Attributes),
    /// A file of which the destination has the present version.
    Unchanged(Bytes),
    /// Followed by the blocks that differ, and then by `Close`.
    Open(Bytes),
    /// Followed by `length` bytes. The rest of the block is zeros.
    Block {
        index: u64,
        length: usize,
        digest: Digest,
    },
    Erase(u64),
    Close {
        size: u64,
        attributes: Attributes,
        stamp: Option<Digest>,
    },
    /// An extended attribute of the open file, or else of the directory that was last entered.
    Xattr {
        name: Bytes,
        value: Bytes,
    },
    /// Another name for a file that came earlier.
    Alias {
        name: Bytes,
        path: Bytes,
    },
    Link {
        name: Bytes,
        target: Bytes,
        attributes: Attributes,
    },
    Pipe {
        name: Bytes,
        attributes: Attributes,
    },
    /// The source is busy, but has nothing to send.
    Pulse,
    /// The source cannot go on.
    Fault(String),
    End,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub(super) mode: u32,
    pub(super) user: u32,
    pub(super) group: u32,
    /// Seconds and nanoseconds.
    pub(super) accessed: (i64, i64),
    pub(super) modified: (i64, i64),
}

impl From<&Metadata> for Attributes {
    fn from(metadata: &Metadata) -> Self {
        Self {
            mode: metadata.mode() & 0o7777,
            user: metadata.uid(),
            group: metadata.gid(),
            accessed: (metadata.atime(), metadata.atime_nsec()),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

pub(crate) struct Writer<W> {
    pub(crate) stream: W,
    so_far: blake3::Hasher,
}

impl<W: Write> Writer<W> {
    pub(crate) fn new(stream: W) -> Self {
        Self {
            stream,
            so_far: blake3::Hasher::new(),
        }
    }

    pub(super) fn frame(&mut self, frame: &Frame) -> io::Result<()> {
        self.body(&rmp_serde::to_vec_named(frame).map_err(io::Error::other)?)
    }

    pub(crate) fn body(&mut self, body: &[u8]) -> io::Result<()> {
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        self.stream.write_all(&length.to_be_bytes())?;
        self.stream.write_all(body)?;
        self.stream
            .write_all(&digest(self.so_far.update(body).finalize()).to_be_bytes())
    }
}

pub(super) struct Reader<R> {
    stream: R,
    so_far: blake3::Hasher,
    buffer: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub(super) fn new(stream: R) -> Self {
        Self {
            stream,
            so_far: blake3::Hasher::new(),
            buffer: vec![0; BLOCK_BYTES],
        }
    }

    pub(super) fn frame(&mut self) -> Result<Frame, StreamError> {
        let (mut length, mut check) = ([0; size_of::<u32>()], [0; size_of::<Digest>()]);
        self.stream
            .read_exact(&mut length)
            .map_err(StreamError::CutShort)?;
        let length = u32::from_be_bytes(length) as usize;
        let body = self.buffer[..MAX_FRAME_BYTES]
            .get_mut(..length)
            .ok_or(StreamError::FrameTooLong)?;
        self.stream
            .read_exact(body)
            .map_err(StreamError::CutShort)?;
        self.stream
            .read_exact(&mut check)
            .map_err(StreamError::CutShort)?;
        if digest(self.so_far.update(body).finalize()) != Digest::from_be_bytes(check) {
            return Err(StreamError::FrameChecksum);
        }
        rmp_serde::from_slice(body).map_err(StreamError::Unreadable)
    }

    /// What follows a [`Frame::Block`].
    pub(super) fn content(
        &mut self,
        length: usize,
        expected: Digest,
    ) -> Result<&[u8], StreamError> {
        let content = self
            .buffer
            .get_mut(..length)
            .ok_or(StreamError::BlockTooLong)?;
        self.stream
            .read_exact(content)
            .map_err(StreamError::CutShort)?;
        if digest(blake3::hash(content)) != expected {
            return Err(StreamError::BlockChecksum);
        }
        Ok(content)
    }
}

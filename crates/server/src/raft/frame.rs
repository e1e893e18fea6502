//! A run of bytes with its length in front.
//!
//! The length has a checksum of its own. Without it, a damaged length would point past the end of
//! the file, pass for a write that a crash cut short, and take everything after it along.

use std::io::{self, Read, Write};

const HEADER_BYTES: usize = 8;
/// A buffer is at most this large at first, and grows only as bytes really arrive.
pub(super) const TRUSTED_LENGTH: usize = 1 << 20;

pub(super) fn damaged(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

/// Returns how many bytes were written.
pub(super) fn write(mut out: impl Write, content: &[u8]) -> io::Result<usize> {
    let length = u32::try_from(content.len())
        .map_err(|_| io::Error::other("a record is larger than 4 GiB"))?
        .to_be_bytes();
    out.write_all(&length)?;
    out.write_all(&crc32fast::hash(&length).to_be_bytes())?;
    out.write_all(content)?;
    Ok(HEADER_BYTES + content.len())
}

pub(super) fn read(mut input: impl Read) -> io::Result<Vec<u8>> {
    let (mut length, mut checksum) = ([0; 4], [0; 4]);
    input.read_exact(&mut length)?;
    input.read_exact(&mut checksum)?;
    if crc32fast::hash(&length) != u32::from_be_bytes(checksum) {
        return Err(damaged("a record's length does not match its checksum"));
    }
    let length = u32::from_be_bytes(length) as usize;
    let mut content = Vec::with_capacity(length.min(TRUSTED_LENGTH));
    if input.take(length as u64).read_to_end(&mut content)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(content)
}

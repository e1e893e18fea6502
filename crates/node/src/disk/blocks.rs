//! A file as numbered blocks, of which only those with something other than zeros exist.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

pub(super) const BLOCK_BYTES: usize = 1 << 20;
pub(super) const BLOCK: u64 = BLOCK_BYTES as u64;
/// The smallest hole that is kept.
const PAGE_BYTES: usize = 4096;
static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

fn is_blank(page: &[u8]) -> bool {
    page == &ZEROS[..page.len()]
}

/// Hands `visit` each block of the first `size` bytes that is not in a hole, without the zeros at
/// its end. So a block reads the same however far the file goes on with zeros.
pub(super) fn each_block(
    file: &File,
    size: u64,
    buffer: &mut Vec<u8>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    buffer.resize(BLOCK_BYTES, 0);
    let mut offset = 0;
    while offset < size {
        let data = match lseek(file, offset.cast_signed(), Whence::SeekData) {
            Ok(data) => data.cast_unsigned(),
            Err(Errno::ENXIO) => break,
            Err(_) => offset,
        };
        offset = data - data % BLOCK;
        let wanted = usize::try_from(size.saturating_sub(offset)).unwrap_or(usize::MAX);
        let length = fill(file, offset, &mut buffer[..wanted.min(BLOCK_BYTES)])?;
        visit(offset / BLOCK, trim(&buffer[..length]))?;
        offset += BLOCK;
    }
    Ok(())
}

/// Stops short only at the file's end.
fn fill(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match file.read_at(&mut buffer[length..], offset + length as u64) {
            Ok(0) => break,
            Ok(more) => length += more,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}

fn trim(block: &[u8]) -> &[u8] {
    let blank: usize = block
        .rchunks(PAGE_BYTES)
        .take_while(|page| is_blank(page))
        .map(<[u8]>::len)
        .sum();
    let rest = &block[..block.len() - blank];
    &rest[..rest
        .iter()
        .rposition(|byte| *byte != 0)
        .map_or(0, |last| last + 1)]
}

/// Writes into a block that holds only zeros, leaving holes where it can.
pub(super) fn write_block(file: &File, index: u64, content: &[u8]) -> io::Result<()> {
    let mut pages = content.chunks(PAGE_BYTES).peekable();
    let mut start = 0;
    while let Some(page) = pages.next() {
        let blank = is_blank(page);
        let alike = std::iter::from_fn(|| pages.next_if(|next| is_blank(next) == blank));
        let end = start + page.len() + alike.map(<[u8]>::len).sum::<usize>();
        if !blank {
            file.write_all_at(&content[start..end], index * BLOCK + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

pub(super) fn erase_block(file: &File, index: u64) -> io::Result<()> {
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    match fallocate(
        file,
        punch,
        (index * BLOCK).cast_signed(),
        BLOCK.cast_signed(),
    ) {
        Err(Errno::EOPNOTSUPP) => file.write_all_at(&vec![0; BLOCK_BYTES], index * BLOCK),
        punched => Ok(punched?),
    }
}

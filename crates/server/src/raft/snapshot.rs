//! The snapshot file: the whole state at one index, as a series of checksummed blocks.
//!
//! The first block says where in the log it was taken. Each of the next holds many records, and an
//! empty one marks the end, so that a file cut short is never taken for a smaller state.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use muster_state::{Restore, State};
use serde::Deserialize;

use super::{SnapshotMeta, directory, frame};

const BLOCK_BYTES: usize = 256 << 10;
/// Unsynced data is kept below this, or the final sync would hold up those of the log.
const SYNC_EVERY_BLOCKS: usize = 16;

/// Replaces the snapshot at `path`.
pub(super) fn save(path: &Path, meta: &SnapshotMeta, state: &State) -> io::Result<()> {
    directory::replace(path, |file| {
        let header = rmp_serde::to_vec_named(meta).map_err(io::Error::other)?;
        write_block(file, &header)?;
        let (mut block, mut blocks) = (Vec::new(), 0);
        for record in state.records() {
            rmp_serde::encode::write_named(&mut block, &record).map_err(io::Error::other)?;
            if block.len() >= BLOCK_BYTES {
                write_block(file, &block)?;
                block.clear();
                blocks += 1;
                if blocks % SYNC_EVERY_BLOCKS == 0 {
                    file.sync_data()?;
                }
            }
        }
        if !block.is_empty() {
            write_block(file, &block)?;
        }
        write_block(file, &[])
    })
}

/// The snapshot at `path`, if there is one, and where in the log it was taken.
pub(super) fn open(path: &Path) -> io::Result<Option<(SnapshotMeta, File)>> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    let meta = rmp_serde::from_slice(&read_block(&mut file)?).map_err(frame::damaged)?;
    file.rewind()?;
    Ok(Some((meta, file)))
}

pub(super) fn load(file: &File) -> io::Result<State> {
    let mut input = BufReader::new(file);
    read_block(&mut input)?;
    let mut restore = Restore::default();
    loop {
        let block = read_block(&mut input)?;
        if block.is_empty() {
            return Ok(restore.finish());
        }
        let mut records = rmp_serde::Deserializer::new(block.as_slice());
        while !records.get_ref().is_empty() {
            let record = Deserialize::deserialize(&mut records).map_err(frame::damaged)?;
            restore.push(record).map_err(frame::damaged)?;
        }
    }
}

fn write_block(file: &mut File, block: &[u8]) -> io::Result<()> {
    frame::write(&mut *file, block)?;
    file.write_all(&crc32fast::hash(block).to_be_bytes())
}

fn read_block(mut input: impl Read) -> io::Result<Vec<u8>> {
    let cut_short = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => frame::damaged("the file is cut short"),
        _ => error,
    };
    let block = frame::read(&mut input).map_err(cut_short)?;
    let mut checksum = [0; 4];
    input.read_exact(&mut checksum).map_err(cut_short)?;
    if crc32fast::hash(&block) != u32::from_be_bytes(checksum) {
        return Err(frame::damaged("a block does not match its checksum"));
    }
    Ok(block)
}

//! Reads the file of a trace.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::FileError;

const MAX_TRACE_BYTES: u64 = 1 << 30;

/// A trace as UTF-8 with line feeds, however it was saved.
pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_TRACE_BYTES + 1);
    if file.read_to_end(&mut bytes)? as u64 > MAX_TRACE_BYTES {
        return Err(FileError::TooLarge);
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(unit)
                .collect::<Vec<_>>(),
        )
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

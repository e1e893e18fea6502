//! Reads a trace or a list of nodes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::FileError;

const MAX_TRACE_BYTES: u64 = 1 << 30;

/// The text of a file, with line feeds.
pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_TRACE_BYTES + 1);
    if file.read_to_end(&mut bytes)? as u64 > MAX_TRACE_BYTES {
        return Err(FileError::TooLarge);
    }
    let text = muster_model::text::decode_lossy(&bytes);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

//! Files that hold keys.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use miette::{Result, miette};

/// Replaces a file at once and durably, with one that only its owner can read.
pub(crate) fn write(directory: &Path, name: &str, text: &str) -> Result<()> {
    let path = directory.join(name);
    let attempt = || {
        // Tasks of other users have to pass through to a data directory that is in place.
        (DirBuilder::new().recursive(true).mode(0o711)).create(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(directory)?.sync_all()
    };
    attempt().map_err(|error| miette!("cannot write {}: {error}", path.display()))
}

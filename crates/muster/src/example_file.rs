//! What the `init` commands write.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use miette::{IntoDiagnostic, Result, WrapErr};

use crate::output::say;

/// Before the umask.
pub(crate) const SHARED: u32 = 0o666;
/// For a file that its owner will put secrets in.
pub(crate) const PRIVATE: u32 = 0o600;

/// Never replaces a file. `command` is what takes the file, after `muster`.
pub(crate) fn create(path: &Path, mode: u32, kind: &str, text: &str, command: &str) -> Result<()> {
    let name = path.display();
    let created = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path);
    created
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .into_diagnostic()
        .wrap_err_with(|| format!("cannot create {name}"))?;
    say!("Example {kind} file written to {name}\nTry it with: muster {command}{name}");
    Ok(())
}

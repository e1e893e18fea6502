//! `muster fmt`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use miette::{Result, bail, miette};
use muster_jobspec::MAX_SOURCE_BYTES;

use crate::flags::optional_bool;
use crate::output::{self, say};

const EXTENSIONS: [&str; 2] = ["hcl", "nomad"];

#[derive(Args)]
#[command(mut_args = |flag| if ["list", "write"].contains(&flag.get_id().as_str()) {
    optional_bool(flag)
} else {
    flag
})]
pub(crate) struct Fmt {
    /// Files, directories whose .hcl and .nomad files are meant, or - to filter standard input
    #[arg(default_value = ".")]
    paths: Vec<PathBuf>,
    /// Change nothing, and exit with 1 if a file is not formatted
    #[arg(long)]
    check: bool,
    /// Print the names of the files that were not formatted [default: true]
    #[arg(long)]
    list: Option<bool>,
    /// Rewrite the files; with this and -list false, print the result [default: true]
    #[arg(long)]
    write: Option<bool>,
    /// Include subdirectories
    #[arg(long)]
    recursive: bool,
}

impl Fmt {
    /// A file that cannot be formatted is reported, and the rest are still done.
    pub(crate) fn run(self) -> ExitCode {
        let mut pending: Vec<_> = self.paths.iter().rev().cloned().collect();
        let mut exit = ExitCode::SUCCESS;
        while let Some(path) = pending.pop() {
            let passes = if path != Path::new("-") && path.is_dir() {
                self.entries(&path)
                    .map(|entries| pending.extend(entries.into_iter().rev()))
                    .map(|()| true)
            } else {
                self.format(&path).map(|differs| !(differs && self.check))
            };
            if !passes.inspect_err(output::report).unwrap_or(false) {
                exit = ExitCode::FAILURE;
            }
        }
        exit
    }

    /// Links to directories are not followed, since they may form a circle.
    fn entries(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        let unreadable = |error| miette!("cannot read {}: {error}", directory.display());
        let mut wanted = Vec::new();
        for entry in fs::read_dir(directory).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            let is_hcl = path
                .extension()
                .is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known));
            if (is_hcl && path.is_file()) || (self.recursive && path.is_dir() && !path.is_symlink())
            {
                wanted.push(path.strip_prefix(".").map_or(path.clone(), Path::to_owned));
            }
        }
        wanted.sort();
        Ok(wanted)
    }

    /// Says whether the file differed from its canonical form.
    fn format(&self, path: &Path) -> Result<bool> {
        let is_piped = path == "-";
        let name = if is_piped {
            "<stdin>".into()
        } else {
            path.display().to_string()
        };
        let text = if is_piped {
            read(io::stdin())
        } else {
            File::open(path).and_then(read)
        };
        let text = text.map_err(|error| miette!("cannot read {name}: {error}"))?;
        let formatted = muster_jobspec::format(&name, &text)?;
        let differs = formatted != text;
        let (lists, writes) = (self.list.unwrap_or(true), self.write.unwrap_or(true));
        if is_piped || !(lists || writes) {
            output::write(formatted.as_bytes());
            return Ok(differs);
        }
        if differs
            && writes
            && !self.check
            && let Err(error) = overwrite(path, text.len(), formatted.as_bytes())
        {
            bail!("cannot write {name}: {error}");
        }
        if differs && lists {
            say!("{name}");
        }
        Ok(differs)
    }
}

fn read(reader: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_SOURCE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_SOURCE_BYTES {
        let problem = format!(
            "it is larger than the limit of {} MiB",
            MAX_SOURCE_BYTES >> 20
        );
        return Err(io::Error::other(problem));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))
}

/// Writes in place, which keeps the file's mode, owner and links. What the file grows by is written first, so that a
/// full disk leaves it as it was.
fn overwrite(path: &Path, old_length: usize, bytes: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let (start, growth) = bytes.split_at(old_length.min(bytes.len()));
    if let Err(error) = file.write_all_at(growth, old_length as u64) {
        file.set_len(old_length as u64)?;
        return Err(error);
    }
    file.write_all_at(start, 0)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_all()
}

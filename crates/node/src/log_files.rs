//! One output stream of a task, kept as `<task>.<stream>.0`, `.1` and so on.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::libc;
use serde::{Deserialize, Serialize};

use crate::files::{open_directory, pinned};
use crate::reserved::is_disk_full;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) files: u64,
    pub(crate) file_bytes: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Series {
    directory: PathBuf,
    prefix: String,
}

impl Series {
    pub(crate) fn new(directory: &Path, task: &str, stream: &str) -> Self {
        Self {
            directory: directory.to_owned(),
            prefix: format!("{task}.{stream}."),
        }
    }

    pub(crate) fn path(&self, number: u64) -> PathBuf {
        self.directory.join(format!("{}{number}", self.prefix))
    }

    /// The numbers of the files that exist, oldest first.
    pub(crate) fn numbers(&self) -> Vec<u64> {
        let number = |name: OsString| name.to_str()?.strip_prefix(&self.prefix)?.parse().ok();
        let entries = fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten();
        let mut numbers: Vec<u64> = entries
            .filter_map(|each| number(each.file_name()))
            .collect();
        numbers.sort_unstable();
        numbers
    }

    /// Makes the first file, unless there is one.
    pub(crate) fn begin(mut self) -> io::Result<()> {
        let directory = open_directory(&self.directory)?;
        self.directory = pinned(&directory);
        if self.numbers().is_empty() {
            self.append_to(0)?;
        }
        Ok(())
    }

    /// A task that is not isolated can write to the directory, so a link, a pipe or a device may lie in wait under this name.
    fn append_to(&self, number: u64) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.append(true).create(true);
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = options.open(self.path(number))?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }
}

pub(crate) struct Rotator {
    series: Series,
    /// What `series` names, so that the task cannot put a link in its place.
    _directory: File,
    limits: Limits,
    number: u64,
    /// `None` until the disk has had room to create it.
    file: Option<File>,
    /// How much output the disk has not taken since it last took any, and why.
    gap: Option<(usize, io::Error)>,
}

impl Rotator {
    /// Carries on in the newest file, as a restarted task does.
    pub(crate) fn open(mut series: Series, limits: Limits) -> io::Result<Self> {
        let directory = open_directory(&series.directory)?;
        series.directory = pinned(&directory);
        let number = series.numbers().pop().unwrap_or(0);
        let file = match series.append_to(number) {
            Err(error) if is_disk_full(&error) => None,
            opened => Some(opened?),
        };
        Ok(Self {
            series,
            _directory: directory,
            limits,
            number,
            file,
            gap: None,
        })
    }

    /// Output that the disk does not take is dropped rather than stall the task. A line marks the place.
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let (lost, written) = match self.gap.take() {
            None => (0, self.append(bytes)),
            Some((lost, cause)) => {
                let mark = format!("\n[muster: up to {lost} bytes of output were lost: {cause}]\n");
                (lost, self.append(&[mark.as_bytes(), bytes].concat()))
            }
        };
        self.gap = (written.err()).map(|cause| (lost.saturating_add(bytes.len()), cause));
    }

    /// A file is ended at a line break where `bytes` offers one.
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            let file = match &mut self.file {
                Some(file) => file,
                absent => absent.insert(self.series.append_to(self.number)?),
            };
            let used = file.metadata()?.len();
            let room = self.limits.file_bytes.max(1).saturating_sub(used);
            let room = usize::try_from(room).unwrap_or(usize::MAX);
            if bytes.len() <= room {
                return file.write_all(bytes);
            }
            let fitting = match bytes[..room].iter().rposition(|byte| *byte == b'\n') {
                Some(line_break) => line_break + 1,
                None if used == 0 => room,
                None => 0,
            };
            file.write_all(&bytes[..fitting])?;
            bytes = &bytes[fitting..];
            self.rotate()?;
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        let next = self.number.checked_add(1);
        let next = next.ok_or(io::ErrorKind::StorageFull)?;
        self.file = Some(self.series.append_to(next)?);
        self.number = next;
        for old in self.series.numbers() {
            if next.saturating_sub(old) >= self.limits.files.max(1) {
                // A file that will not go is no reason to lose new output.
                let _ = fs::remove_file(self.series.path(old));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files_after(runs: &[&str]) -> Vec<(u64, String)> {
        let directory = tempfile::tempdir().unwrap();
        let series = Series::new(&directory.path().canonicalize().unwrap(), "web", "stdout");
        let limits = Limits {
            files: 2,
            file_bytes: 8,
        };
        for output in runs {
            let mut rotator = Rotator::open(series.clone(), limits).unwrap();
            rotator.write(output.as_bytes());
        }
        let read = |number| (number, fs::read_to_string(series.path(number)).unwrap());
        series.numbers().into_iter().map(read).collect()
    }

    #[test]
    fn lines_stay_whole_and_old_files_go() {
        assert_eq!(
            files_after(&["one\ntwo\nthree\n", "four\n", "v\n"]),
            [(1, "three\n".into()), (2, "four\nv\n".into())]
        );
    }

    #[test]
    fn output_that_could_not_be_written_leaves_a_mark() {
        let directory = tempfile::tempdir().unwrap();
        let series = Series::new(&directory.path().canonicalize().unwrap(), "web", "stdout");
        let limits = Limits {
            files: 2,
            file_bytes: 100,
        };
        let mut rotator = Rotator::open(series.clone(), limits).unwrap();
        rotator.write(&[b'\n'; 100]);
        fs::create_dir(series.path(1)).unwrap();
        rotator.write(b"lost\n");
        fs::remove_dir(series.path(1)).unwrap();
        rotator.write(b"kept\n");
        let text = fs::read_to_string(series.path(1)).unwrap();
        assert!(text.starts_with("\n[muster: up to 5 bytes of output were lost: "));
        assert!(text.ends_with("]\nkept\n"));
    }

    #[test]
    fn a_line_longer_than_a_file_is_split() {
        assert_eq!(
            files_after(&["0123456789"]),
            [(0, "01234567".into()), (1, "89".into())]
        );
    }
}

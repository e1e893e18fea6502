//! The audit log: a line of JSON before each change that is asked for, and one after it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use muster_api::view::Date;
use muster_model::id::EvalId;
use muster_state::Outcome;
use serde_json::{Value, json};

use super::Caller;
use crate::clock::now;
use crate::config::Audit;
use crate::locking::Lock;

/// Of any one text that a caller chose.
const MAX_TEXT_BYTES: usize = 1024;

pub(crate) struct AuditLog {
    config: Audit,
    /// With its length. `None` before its first use and after a failure, so that the next line opens it anew.
    file: Mutex<Option<(File, u64)>>,
}

impl AuditLog {
    pub(crate) fn open(config: Audit) -> io::Result<Self> {
        let log = Self {
            config,
            file: Mutex::default(),
        };
        if !log.awaits_acls() {
            *log.file.locked() = Some(log.open_file()?);
        }
        Ok(log)
    }

    /// Whether nothing is recorded while the cluster has no ACLs.
    pub(crate) fn awaits_acls(&self) -> bool {
        self.config.awaits_acls
    }

    fn open_file(&self) -> io::Result<(File, u64)> {
        let path = &self.config.path;
        if let Some(directory) = path.parent() {
            (DirBuilder::new().recursive(true).mode(0o700)).create(directory)?;
        }
        let file = (File::options().append(true).create(true).mode(0o600)).open(path)?;
        let length = file.metadata()?.len();
        Ok((file, length))
    }

    fn append(&self, entry: &Value) -> io::Result<()> {
        let line = format!("{entry}\n");
        let mut current = self.file.locked();
        let (mut file, mut length) = current.take().map_or_else(|| self.open_file(), Ok)?;
        if length > 0 && length + line.len() as u64 > self.config.rotate_bytes as u64 {
            self.rotate()?;
            (file, length) = self.open_file()?;
        }
        if let Err(error) = file.write_all(line.as_bytes()) {
            // Half a line would spoil the next one too.
            file.set_len(length).ok();
            return Err(error);
        }
        *current = Some((file, length + line.len() as u64));
        Ok(())
    }

    /// Older files are `NAME.1`, `NAME.2` and so on; the oldest is overwritten.
    fn rotate(&self) -> io::Result<()> {
        let numbered = |number| {
            let mut name = self.config.path.clone().into_os_string();
            if number > 0 {
                name.push(format!(".{number}"));
            }
            PathBuf::from(name)
        };
        let limit = Some(self.config.rotate_files).filter(|count| *count > 0);
        let mut numbers = 1..limit.unwrap_or(usize::MAX);
        let free = numbers.find(|number| !numbered(*number).exists());
        for number in (0..free.or(limit).unwrap_or(0)).rev() {
            match fs::rename(numbered(number), numbered(number + 1)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// What is known of one request. Bodies and queries are left out, because they hold secrets.
pub(crate) struct Record {
    log: Arc<AuditLog>,
    entry: Mutex<Value>,
}

impl Record {
    pub(crate) fn new(
        log: Arc<AuditLog>,
        caller: &Caller,
        facts: [(&'static str, &str); 4],
    ) -> Self {
        let mut entry = json!({
            "id": EvalId::from_bits(rand::random()),
            "user": caller.user(),
            "groups": caller.groups().collect::<Vec<_>>(),
            "accessor": caller.token().map(|token| token.accessor),
        });
        for (key, text) in facts {
            entry[key] = bounded(text);
        }
        Self {
            log,
            entry: Mutex::new(entry),
        }
    }

    /// The request must not go ahead if this fails.
    pub(crate) fn begin(&self) -> io::Result<()> {
        let begun = self.write("received");
        begun.or_else(|error| match self.log.config.enforced {
            true => Err(error),
            false => Ok(()),
        })
    }

    /// Names what was acted on, where the path does not.
    pub(crate) fn concerns(&self, kind: &'static str, name: &str) {
        self.entry.locked()[kind] = bounded(name);
    }

    pub(crate) fn committed(&self, outcome: &Outcome) {
        self.entry.locked()["index"] = outcome.index.into();
        if let Some(job) = &outcome.job {
            self.concerns("namespace", job.namespace());
            self.concerns("job", job.id());
        }
    }

    /// `status` is `None` if the caller hung up first.
    pub(crate) fn finish(&self, status: Option<u16>, worth_a_line: bool) {
        if worth_a_line || self.entry.locked().get("stage").is_some() {
            self.entry.locked()["status"] = status.into();
            self.write("complete").ok();
        }
    }

    fn write(&self, stage: &str) -> io::Result<()> {
        let mut entry = self.entry.locked();
        (entry["stage"], entry["time"]) = (stage.into(), json!(Date::from(now())));
        let path = self.log.config.path.display();
        let written = self.log.append(&entry);
        written.inspect_err(|error| tracing::error!("cannot write the audit log {path}: {error}"))
    }
}

fn bounded(text: &str) -> Value {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_the_newest_files() {
        let directory = tempfile::tempdir().unwrap();
        let mut config = Audit::at(directory.path().join("a"));
        (config.rotate_bytes, config.rotate_files) = (4, 2);
        let log = AuditLog::open(config).unwrap();
        for number in 1..=7 {
            log.append(&number.into()).unwrap();
        }
        let read = |name| fs::read_to_string(directory.path().join(name)).unwrap_or_default();
        assert_eq!(
            ["a", "a.1", "a.2", "a.3"].map(read),
            ["7\n", "5\n6\n", "3\n4\n", ""]
        );
    }
}

//! What the next agent has to know about one template, and cannot learn from the task's files.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::render::MAX_BYTES;
use crate::alloc_dir::SECRETS;
use crate::confined::{Owner, TaskFiles};
use crate::files::{self, Durability, PRIVATE};

const SOURCE: &str = "source";
const SECRET_SOURCE: &str = "secret-source";
const CHANGED: &str = "changed";

/// A note that cannot be written fails no task, as it matters only if the agent stops.
pub(super) struct Notes {
    directory: PathBuf,
    position: usize,
}

impl Notes {
    pub(super) fn new(directory: &Path, position: usize) -> Self {
        Self {
            directory: directory.to_owned(),
            position,
        }
    }

    pub(super) fn source(&self, task_files: &TaskFiles) -> Option<Vec<u8>> {
        if self.had_secret_source() {
            return task_files
                .read(&self.secret_copy(task_files), MAX_BYTES)
                .ok();
        }
        let text: Option<String> = files::load(&self.path(SOURCE)).ok()?;
        text.map(String::into_bytes)
    }

    pub(super) fn keep_source(&self, source: &[u8]) {
        self.save(SOURCE, &String::from_utf8_lossy(source));
    }

    /// What is in `secrets/` stays off the disk, so its copy is in `secrets/` too.
    pub(super) fn keep_secret_source(&self, task_files: &TaskFiles, mut source: &[u8]) {
        self.save(SECRET_SOURCE, &true);
        let as_agent = TaskFiles {
            owner: Owner::default(),
            ..task_files.clone()
        };
        if let Err(error) = as_agent.write(&self.secret_copy(task_files), 0o600, &mut source) {
            tracing::warn!("cannot keep a copy of a template's source in secrets/: {error}");
        }
    }

    /// It stays true if the task removes the copy.
    pub(super) fn had_secret_source(&self) -> bool {
        self.path(SECRET_SOURCE).exists()
    }

    fn secret_copy(&self, task_files: &TaskFiles) -> PathBuf {
        let name = format!(".template-source-{}", self.position);
        [&task_files.task, SECRETS, &name].iter().collect()
    }

    /// Whether its file has changed, and the task has not been told.
    pub(super) fn has_change(&self) -> bool {
        self.path(CHANGED).exists()
    }

    pub(super) fn keep_change(&self) {
        self.save(CHANGED, &true);
    }

    pub(super) fn forget_change(&self) {
        // There need be none.
        let _ = fs::remove_file(self.path(CHANGED));
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.directory.join(format!("{}.{kind}", self.position))
    }

    fn save(&self, kind: &str, value: &impl Serialize) {
        let saved = files::create_dir(&self.directory, PRIVATE)
            .and_then(|_| files::save(&self.path(kind), value, Durability::Process));
        if let Err(error) = saved {
            tracing::warn!("{error}");
        }
    }
}

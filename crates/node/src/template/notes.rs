//! What the next agent has to know about one template, and cannot learn from the task's files.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::files::{self, Outlast, PRIVATE};

const SOURCE: &str = "source";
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

    pub(super) fn source(&self) -> Option<Vec<u8>> {
        let text: Option<String> = files::load(&self.path(SOURCE)).ok()?;
        text.map(String::into_bytes)
    }

    pub(super) fn keep_source(&self, source: &[u8]) {
        self.save(SOURCE, &String::from_utf8_lossy(source));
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
            .and_then(|_| files::save(&self.path(kind), value, Outlast::Process));
        if let Err(error) = saved {
            tracing::warn!("{error}");
        }
    }
}

//! A file's name and text.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use muster_model::text::{self, NotText};

use crate::Error;
use crate::error::Fault;

/// The most that a job file, a variable file, a configuration file or `file()` may hold.
pub const MAX_SOURCE_BYTES: usize = 8 << 20;

/// Debug shows only the name, as the text may hold secrets.
#[derive(Clone)]
pub struct Source {
    name: String,
    text: String,
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Source").field(&self.name).finish()
    }
}

impl Source {
    /// Drops a byte order mark and makes every line end in a line feed, so that a file means the same
    /// on whichever system it was saved.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        let text = text.into();
        let text = text::without_bom(&text);
        let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
        let text = text.replace(line_end, "\n");
        Self {
            name: name.into(),
            text,
        }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let file =
            File::open(path).map_err(|error| Error::new(format!("cannot read {name}: {error}")))?;
        Self::from_reader(name, file)
    }

    /// Takes UTF-8, or UTF-16 with a byte order mark, which Windows' tools write.
    pub fn from_reader(name: impl Into<String>, reader: impl Read) -> Result<Self, Error> {
        let name = name.into();
        let bytes = read_bounded(reader)
            .map_err(|error| Error::new(format!("cannot read {name}: {error}")))?;
        match text::decode(&bytes) {
            Ok(text) => Ok(Self::new(name, text)),
            Err(NotText { line, column }) => Err(Error::new(format!(
                "{name}:{line}:{column}: this is not UTF-8 text"
            ))
            .with_help("save the file as UTF-8")),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// An error that points at these bytes of the text.
    pub fn error(&self, span: Range<usize>, message: impl Into<String>) -> Error {
        Error::at(&self.name, &self.text, span, message.into())
    }

    /// Runs `read` on the text, and ties what goes wrong to this file.
    pub(crate) fn parse<'a, T>(
        &'a self,
        read: impl FnOnce(&'a str) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        if self.text.len() > MAX_SOURCE_BYTES {
            return Err(Error::new(format!(
                "cannot read {}: {}",
                self.name,
                too_large()
            )));
        }
        read(&self.text).map_err(|fault| fault.in_file(&self.name, &self.text))
    }

    pub(crate) fn is_json(&self) -> bool {
        self.text.trim_start().starts_with('{')
    }
}

pub(crate) fn read_bounded(reader: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_SOURCE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_SOURCE_BYTES {
        return Err(too_large());
    }
    Ok(bytes)
}

fn too_large() -> std::io::Error {
    std::io::Error::other(format!(
        "it is larger than the limit of {} MiB",
        MAX_SOURCE_BYTES >> 20
    ))
}

//! The data directory: its lock, its format and the server's identity.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{LogId, ServerId, frame};
use crate::locking::Lock;
use crate::start_error::StartError;

/// Raise this when an older release could no longer read what this one writes.
pub(super) const FORMAT: u32 = 1;
const IDENTITY: &str = "server.json";
const LOG: &str = "log";
const SNAPSHOT: &str = "snapshot";
const WATERMARK: &str = "synced";

/// Read before the rest of the identity, which a newer format is free to change.
#[derive(Deserialize)]
struct Format {
    format: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Identity {
    format: u32,
    pub(super) id: ServerId,
    /// The log has held entries, so one that is missing or empty is damaged and not new.
    #[serde(default, skip_serializing_if = "muster_model::is_default")]
    pub(super) has_log: bool,
    /// A committed entry that this server was found to lack after a start, until it has caught up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) must_reach: Option<LogId>,
    /// Of the file without this field. The first release wrote none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksum: Option<u32>,
}

impl Identity {
    fn with_checksum(mut self) -> Self {
        self.checksum = None;
        let text = serde_json::to_vec(&self).expect("an identity is plain data");
        self.checksum = Some(crc32fast::hash(&text));
        self
    }
}

/// A data directory that this process has locked.
pub(super) struct Directory {
    path: PathBuf,
    identity: Mutex<Identity>,
    /// The directory itself is what is locked, so that a refused start leaves no file behind.
    _lock: File,
}

impl Directory {
    pub(super) fn open(path: &Path) -> Result<Self, StartError> {
        let unusable = |error| StartError::storage(path, error);
        create_durably(path).map_err(unusable)?;
        let lock = File::open(path).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StartError::Locked(path.to_owned()),
            TryLockError::Error(error) => unusable(error),
        })?;
        Ok(Self {
            path: path.to_owned(),
            identity: identify(path)?.into(),
            _lock: lock,
        })
    }

    pub(super) fn exists(path: &Path) -> bool {
        path.join(IDENTITY).exists()
    }

    /// openraft cannot be asked when its workers, one of which may be writing a snapshot, end.
    pub(super) async fn released(directory: &Weak<Self>) {
        while directory.strong_count() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub(super) fn identity(&self) -> Identity {
        *self.identity.locked()
    }

    /// Writes the identity, if `change` changes it.
    pub(super) fn update(&self, change: impl FnOnce(&mut Identity)) -> io::Result<()> {
        let mut stored = self.identity.locked();
        let mut changed = *stored;
        change(&mut changed);
        if changed != *stored {
            *stored = write_identity(&self.path, changed)?;
        }
        Ok(())
    }

    pub(super) fn watermark(&self) -> PathBuf {
        self.path.join(WATERMARK)
    }

    pub(super) fn log(&self) -> PathBuf {
        self.path.join(LOG)
    }

    pub(super) fn snapshot(&self) -> PathBuf {
        self.path.join(SNAPSHOT)
    }
}

fn identify(directory: &Path) -> Result<Identity, StartError> {
    let path = directory.join(IDENTITY);
    let unusable = |error| StartError::storage(&path, error);
    let unreadable = |error| unusable(frame::damaged(error));
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return create_identity(directory).map_err(unusable);
        }
        other => other.map_err(unusable)?,
    };
    let identity = serde_json::from_slice::<Identity>(&text);
    if let Ok(identity) = &identity
        && identity.checksum.is_some()
        && identity.with_checksum() != *identity
    {
        return Err(unusable(frame::damaged("it does not match its checksum")));
    }
    let Format { format } = serde_json::from_slice(&text).map_err(unreadable)?;
    if format > FORMAT {
        return Err(StartError::NewerFormat {
            path: directory.to_owned(),
            found: format,
            known: FORMAT,
        });
    }
    identity.map_err(unreadable)
}

fn create_identity(directory: &Path) -> io::Result<Identity> {
    if directory.join("raft").exists() {
        return Err(io::Error::other(
            "the directory holds a Nomad server's data, which muster cannot read",
        ));
    }
    if directory.join(LOG).exists() || directory.join(SNAPSHOT).exists() {
        return Err(frame::damaged("it is missing, but the log is not"));
    }
    let identity = Identity {
        format: FORMAT,
        id: rand::random(),
        has_log: false,
        must_reach: None,
        checksum: None,
    };
    write_identity(directory, identity)
}

fn write_identity(directory: &Path, identity: Identity) -> io::Result<Identity> {
    let identity = identity.with_checksum();
    replace(&directory.join(IDENTITY), |file| {
        writeln!(file, "{}", serde_json::to_string(&identity)?)
    })?;
    Ok(identity)
}

/// Creates a directory and its parents, only for this user, in a way that survives a power cut.
pub(super) fn create_durably(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;

    if path.is_dir() {
        return Ok(());
    }
    create_durably(parent(path))?;
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)?;
    File::open(parent(path))?.sync_all()
}

/// Writes a file so that a crash leaves either the old one or the whole new one.
pub(super) fn replace(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    if let Err(error) = fill(&mut file).and_then(|()| file.sync_all()) {
        // The likeliest cause is a full disk, on which the log needs the room more.
        fs::remove_file(&draft).ok();
        return Err(error);
    }
    fs::rename(&draft, path)?;
    File::open(parent(path))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

//! A command on its way through the log.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytes::Bytes;
use muster_state::{Command, Entry, LockOperation, State, TrustCommand, VolumeCommand};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::frame;
use super::restore::{self, Step};
use crate::locking::Lock;

/// MessagePack has no use for this byte, so no command starts with it. It stands twice before a
/// step of a restore, and once before a whole backup.
const BACKUP_MARK: u8 = 0xc1;
const STEP_MARK: [u8; 2] = [BACKUP_MARK; 2];

/// Raft copies entries freely, so this holds the encoded form, which is cheap to share.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Proposal {
    encoded: Bytes,
    /// On the server that proposed it, the original waits here so that it need not be decoded.
    #[serde(skip)]
    original: Option<Arc<Mutex<Option<Original>>>>,
}

enum Original {
    Command(Box<Entry>),
    /// The state of the backup whose restore this entry begins.
    Restored(Box<State>),
}

pub(super) enum Content {
    Command(Entry),
    /// With the backup's whole state, if it begins a restore and was proposed here.
    Restore(Step, Option<Box<State>>),
    /// A restore as the first release logged it.
    Backup(Bytes),
    Barrier,
}

impl Proposal {
    pub(crate) fn new(entry: Entry) -> Self {
        let encoded = rmp_serde::to_vec_named(&entry).expect("commands are plain data");
        Self {
            encoded: encoded.into_boxed_slice().into(),
            original: Some(Arc::new(Mutex::new(Some(Original::Command(entry.into()))))),
        }
    }

    /// Changes nothing. Once it is applied, so is everything that was proposed before it.
    pub(super) fn barrier() -> Self {
        Self {
            encoded: Bytes::new(),
            original: None,
        }
    }

    pub(super) fn restore(step: &Step, restored: Option<State>) -> Self {
        let mut encoded = STEP_MARK.to_vec();
        rmp_serde::encode::write_named(&mut encoded, step).expect("steps are plain data");
        let original = restored.map(|state| Original::Restored(state.into()));
        Self {
            encoded: encoded.into_boxed_slice().into(),
            original: Some(Arc::new(Mutex::new(original))),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.encoded.len() as u64
    }

    pub(super) fn is_plan(&self) -> bool {
        self.is_command(|command| matches!(command, Command::Plan(_)))
    }

    pub(super) fn stores_a_secret(&self) -> bool {
        self.is_command(|command| match command {
            Command::WriteVariable { items, .. } => items.is_some(),
            Command::LockVariable { operation, .. } => {
                matches!(operation, LockOperation::Acquire { .. })
            }
            Command::Trust(command) => matches!(
                &**command,
                TrustCommand::Adopt(_) | TrustCommand::Prepare(_) | TrustCommand::Supersede(_)
            ),
            Command::Volume(command) => {
                matches!(&**command, VolumeCommand::Put(volume) if volume.confidential.is_some())
            }
            _ => false,
        })
    }

    /// Known only where it was proposed, and until it is applied.
    fn is_command(&self, test: impl Fn(&Command) -> bool) -> bool {
        self.original.as_ref().is_some_and(
            |slot| matches!(&*slot.locked(), Some(Original::Command(entry)) if test(&entry.command)),
        )
    }

    /// Those of [`Command::kinds`] that it is, among names that are none.
    pub(super) fn kinds(&self) -> Vec<String> {
        /// A variant is stored as its name, or as a map from its name to its content.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored<T> {
            Name(String),
            Map(BTreeMap<String, T>),
            Other(IgnoredAny),
        }
        impl<T> Stored<T> {
            fn names(&self) -> Vec<String> {
                match self {
                    Self::Name(name) => vec![name.clone()],
                    Self::Map(map) => map.keys().cloned().collect(),
                    Self::Other(_) => Vec::new(),
                }
            }
        }
        #[derive(Deserialize)]
        struct Outline {
            command: Stored<Stored<IgnoredAny>>,
        }
        if self.encoded.starts_with(&STEP_MARK) {
            return vec![restore::KIND.into()];
        }
        let Ok(Outline { command }) = rmp_serde::from_slice(&self.encoded) else {
            return Vec::new();
        };
        let mut kinds = command.names();
        if let Stored::Map(map) = command {
            for (outer, content) in map {
                kinds.extend(
                    content
                        .names()
                        .iter()
                        .map(|inner| format!("{outer}.{inner}")),
                );
            }
        }
        kinds
    }

    pub(super) fn into_content(self) -> io::Result<Content> {
        let restored = match self.original.and_then(|slot| slot.locked().take()) {
            Some(Original::Command(entry)) => return Ok(Content::Command(*entry)),
            Some(Original::Restored(state)) => Some(state),
            None => None,
        };
        let content = match &*self.encoded {
            [] => Ok(Content::Barrier),
            [BACKUP_MARK, BACKUP_MARK, step @ ..] => {
                rmp_serde::from_slice(step).map(|step| Content::Restore(step, restored))
            }
            [BACKUP_MARK, ..] => Ok(Content::Backup(self.encoded.slice(1..))),
            command => rmp_serde::from_slice(command).map(Content::Command),
        };
        content.map_err(|error| {
            frame::damaged(format!(
                "cannot read a command, which a newer muster may have written: {error}"
            ))
        })
    }
}

/// Says nothing of the content, which may hold secrets.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.size())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use muster_model::id::NodeId;
    use muster_state::AccessCommand;

    use super::*;

    #[test]
    fn a_proposal_knows_its_kinds() {
        let nested = Command::Access(Box::new(AccessCommand::DeletePolicy("p".into())));
        for (command, expected) in [
            (Command::PurgeNode(NodeId::from_bits(1)), &["PurgeNode"][..]),
            (nested, &["Access", "Access.DeletePolicy"]),
        ] {
            let (time, seed) = (crate::clock::now(), [0; 2]);
            let mut kinds = Proposal::new(Entry {
                time,
                seed,
                command,
            })
            .kinds();
            kinds.retain(|kind| Command::kinds().contains(kind));
            assert_eq!(kinds, expected);
        }
    }
}

//! A command on its way through the log.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytes::Bytes;
use muster_state::{Command, Entry};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::frame;
use crate::locking::Lock;

/// MessagePack has no use for this byte, so no command starts with it.
const BACKUP_MARK: u8 = 0xc1;

/// Raft copies entries freely, so this holds the encoded form, which is cheap to share.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Proposal {
    encoded: Bytes,
    /// On the server that proposed it, the original waits here so that it need not be decoded.
    #[serde(skip)]
    original: Option<Arc<Mutex<Option<Box<Entry>>>>>,
}

pub(super) enum Content {
    Command(Entry),
    /// To take the place of the whole state.
    Backup(Bytes),
    Barrier,
}

impl Proposal {
    pub(crate) fn new(entry: Entry) -> Self {
        let encoded = rmp_serde::to_vec_named(&entry).expect("commands are plain data");
        Self {
            encoded: encoded.into_boxed_slice().into(),
            original: Some(Arc::new(Mutex::new(Some(Box::new(entry))))),
        }
    }

    /// Changes nothing. Once it is applied, so is everything that was proposed before it.
    pub(super) fn barrier() -> Self {
        Self {
            encoded: Bytes::new(),
            original: None,
        }
    }

    pub(super) fn restore(mut backup: Vec<u8>) -> Self {
        backup.insert(0, BACKUP_MARK);
        Self {
            encoded: backup.into(),
            original: None,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.encoded.len() as u64
    }

    /// Known only where it was proposed, and until it is applied.
    pub(super) fn is_plan(&self) -> bool {
        let is_plan = |entry: &Entry| matches!(entry.command, Command::Plan(_));
        (self.original.as_ref()).is_some_and(|slot| slot.locked().as_deref().is_some_and(is_plan))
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
        if let Some(entry) = self.original.and_then(|slot| slot.locked().take()) {
            return Ok(Content::Command(*entry));
        }
        match self.encoded.first() {
            None => Ok(Content::Barrier),
            Some(&BACKUP_MARK) => Ok(Content::Backup(self.encoded.slice(1..))),
            Some(_) => rmp_serde::from_slice(&self.encoded)
                .map(Content::Command)
                .map_err(|error| {
                    frame::damaged(format!(
                        "cannot read a command, which a newer muster may have written: {error}"
                    ))
                }),
        }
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
            let (time, seed) = (crate::store::now(), [0; 2]);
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

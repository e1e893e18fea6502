//! A command on its way through the log.

use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytes::Bytes;
use muster_state::Entry;
use serde::{Deserialize, Serialize};

use super::frame;
use crate::locking::Lock;

/// Raft copies entries freely, so this holds the encoded form, which is cheap to share.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Proposal {
    encoded: Bytes,
    /// On the server that proposed it, the original waits here so that it need not be decoded.
    #[serde(skip)]
    original: Option<Arc<Mutex<Option<Box<Entry>>>>>,
}

impl Proposal {
    pub(crate) fn new(entry: Entry) -> Self {
        let encoded = rmp_serde::to_vec_named(&entry).expect("commands are plain data");
        Self {
            encoded: encoded.into_boxed_slice().into(),
            original: Some(Arc::new(Mutex::new(Some(Box::new(entry))))),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.encoded.len() as u64
    }

    pub(super) fn into_entry(self) -> io::Result<Entry> {
        match self.original.and_then(|slot| slot.locked().take()) {
            Some(entry) => Ok(*entry),
            None => rmp_serde::from_slice(&self.encoded).map_err(frame::damaged),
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

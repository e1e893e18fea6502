//! The names of queues.

use std::borrow::Borrow;
use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

const MAX_NAME_LENGTH: usize = 64;
const MAX_DEPTH: usize = 16;
const PUNCTUATION: &str = "_:#/@-";
const RECOVERY: &str = "@recovery@";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidQueuePath {
    #[error(
        "{0:?} cannot name a queue: use 1 to {MAX_NAME_LENGTH} letters, digits and {PUNCTUATION}"
    )]
    Name(String),
    #[error("the name {RECOVERY} is kept for work whose queue has gone")]
    Reserved,
    #[error("queues nest at most {MAX_DEPTH} levels deep")]
    TooDeep,
}

/// A queue's place in its tree, such as `root.ml.vision`. Always in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QueuePath(Arc<str>);

impl QueuePath {
    pub fn root() -> Self {
        Self("root".into())
    }

    /// Holds work whose own queue has gone.
    pub fn recovery() -> Self {
        Self(format!("root.{RECOVERY}").into())
    }

    /// Reads `root.a.b`, or `a.b` for the same.
    pub fn parse(text: &str) -> Result<Self, InvalidQueuePath> {
        match Self::below_root(text) {
            _ if text.eq_ignore_ascii_case("root") => Ok(Self::root()),
            Some(rest) => Self::root().descend(rest),
            None => Self::root().descend(text),
        }
    }

    /// What follows `root.`, if the text starts so.
    pub(crate) fn below_root(text: &str) -> Option<&str> {
        let (first, rest) = text.split_once('.')?;
        first.eq_ignore_ascii_case("root").then_some(rest)
    }

    pub(crate) fn descend(self, names: &str) -> Result<Self, InvalidQueuePath> {
        names
            .split('.')
            .try_fold(self, |path, name| path.child(name))
    }

    pub fn child(&self, name: &str) -> Result<Self, InvalidQueuePath> {
        let allowed = |each: char| each.is_ascii_alphanumeric() || PUNCTUATION.contains(each);
        if !(1..=MAX_NAME_LENGTH).contains(&name.len()) || !name.chars().all(allowed) {
            return Err(InvalidQueuePath::Name(name.into()));
        }
        if name.eq_ignore_ascii_case(RECOVERY) {
            return Err(InvalidQueuePath::Reserved);
        }
        if self.lineage().count() >= MAX_DEPTH {
            return Err(InvalidQueuePath::TooDeep);
        }
        Ok(Self(format!("{self}.{}", name.to_ascii_lowercase()).into()))
    }

    pub fn parent(&self) -> Option<Self> {
        self.0
            .rsplit_once('.')
            .map(|(parent, _)| Self(parent.into()))
    }

    /// Itself, then each ancestor.
    pub fn lineage(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self.as_str()), |path| Some(path.rsplit_once('.')?.0))
    }

    /// Whether it is `other`, or below it.
    pub fn is_within(&self, other: &str) -> bool {
        self.lineage().any(|path| path == other)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// `root.default`, the one leaf that exists without configuration.
impl Default for QueuePath {
    fn default() -> Self {
        static DEFAULT: LazyLock<QueuePath> = LazyLock::new(|| QueuePath("root.default".into()));
        DEFAULT.clone()
    }
}

impl Borrow<str> for QueuePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for QueuePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

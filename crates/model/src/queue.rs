//! Queues: whose work something is.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A queue's place in the tree, such as `root.default`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QueuePath(Cow<'static, str>);

impl QueuePath {
    /// The one leaf that exists without configuration.
    pub const DEFAULT: Self = Self(Cow::Borrowed("root.default"));

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for QueuePath {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for QueuePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

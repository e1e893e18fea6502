//! Which rules `apply` follows. The log is replayed after an upgrade, and each entry has to do what
//! it did when it was written. So new rules begin at an entry, once every server knows them.

use serde::{Deserialize, Serialize};
use strum::VariantNames;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    VariantNames,
)]
pub enum Revision {
    #[default]
    First,
    /// Finished work outlives a new version, `after` waits for an input that runs again, and a
    /// forced reschedule ignores the `reschedule` block.
    Second,
}

impl Revision {
    pub const CURRENT: Self = Self::Second;
}

//! The service registry's entries.
//!
//! The registry has no writes of its own. Each allocation's report lists what it offers, so an entry
//! cannot outlive its allocation, whatever becomes of the node.

use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::job::TextMap;

/// One `service` block of one allocation, with its `${…}` filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Instance {
    pub id: String,
    pub name: String,
    pub address: String,
    pub port: u16,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "TextMap::is_empty")]
    pub meta: TextMap,
    /// One of its checks does not pass.
    #[serde(skip_serializing_if = "is_default")]
    pub ailing: bool,
}

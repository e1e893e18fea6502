//! Namespaces keep one team's job names apart from another's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Index;

pub const DEFAULT_NAMESPACE: &str = "default";
/// They restrict a namespace's jobs, so they must not be accepted and ignored.
pub const ENTERPRISE_SETTINGS: [&str; 4] = [
    "Quota",
    "NodePoolConfiguration",
    "VaultConfiguration",
    "ConsulConfiguration",
];

/// In Nomad's JSON shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Namespace {
    pub name: String,
    pub description: String,
    pub quota: String,
    pub capabilities: Option<Capabilities>,
    pub meta: Option<BTreeMap<String, String>>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// What the namespace's jobs may use. An empty list of enabled things allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Capabilities {
    pub enabled_task_drivers: Option<Vec<String>>,
    pub disabled_task_drivers: Option<Vec<String>>,
    pub enabled_network_modes: Option<Vec<String>>,
    pub disabled_network_modes: Option<Vec<String>>,
}

//! Namespaces keep one team's job names apart from another's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Index;

pub const DEFAULT_NAMESPACE: &str = "default";
/// They restrict a namespace's jobs, so they must not be accepted and ignored.
const ENTERPRISE_SETTINGS: [&str; 5] = [
    "Quota",
    "NodePoolConfiguration.Allowed",
    "NodePoolConfiguration.Denied",
    "VaultConfiguration",
    "ConsulConfiguration",
];

/// The first setting of Nomad Enterprise's in a namespace's JSON that muster does not act on.
pub fn unsupported_setting(namespace: &serde_json::Value) -> Option<&'static str> {
    ENTERPRISE_SETTINGS.into_iter().find(|path| {
        let value = path.split('.').fold(namespace, |outer, key| &outer[key]);
        !value.is_null() && value != ""
    })
}

/// In Nomad's JSON shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Namespace {
    pub name: String,
    pub description: String,
    pub quota: String,
    pub capabilities: Option<Capabilities>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_pool_configuration: Option<NamespacePools>,
    pub meta: Option<BTreeMap<String, String>>,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct NamespacePools {
    /// For its jobs that name no pool, or only the batch system that this one is of.
    pub default: String,
}

impl Namespace {
    pub fn default_pool(&self) -> Option<&str> {
        let pools = self.node_pool_configuration.as_ref()?;
        Some(pools.default.as_str()).filter(|name| !name.is_empty())
    }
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

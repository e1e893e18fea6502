//! The small objects that bear on many pods.

use serde::Deserialize;

use super::{Meta, Raw, Texts};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Namespace {
    pub(crate) metadata: Meta,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PriorityClass {
    pub(crate) metadata: Meta,
}

/// A PodDisruptionBudget.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Budget {
    pub(crate) metadata: Meta,
    pub(crate) spec: BudgetSpec,
    pub(crate) status: BudgetStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct BudgetSpec {
    pub(crate) selector: Option<Raw>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BudgetStatus {
    pub(crate) disruptions_allowed: i32,
}

/// Of scheduler-plugins or of Volcano.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodGroup {
    pub(crate) metadata: Meta,
    pub(crate) spec: PodGroupSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodGroupSpec {
    pub(crate) min_member: i64,
    pub(crate) queue: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ConfigMap {
    pub(crate) metadata: Meta,
    pub(crate) data: Texts,
    /// In Base64.
    pub(crate) binary_data: Texts,
}

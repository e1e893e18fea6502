//! Pools: where work runs. Nomad calls them node pools.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Index;
use crate::word::words;

pub const DEFAULT_POOL: &str = "default";
/// Jobs may name this pool to run anywhere; no node belongs to it.
pub const ALL_POOLS: &str = "all";

words! {
    /// How nodes are ranked. The cluster has one, which a pool may override.
    #[derive(Default)]
    pub enum Algorithm {
        /// Fill nodes, leaving others empty.
        #[default]
        #[serde(alias = "")]
        Binpack = "binpack",
        /// Prefer the emptiest node.
        Spread = "spread",
    }
}

/// In Nomad's JSON shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Pool {
    pub name: String,
    pub description: String,
    pub meta: Option<BTreeMap<String, String>>,
    pub scheduler_configuration: Option<PoolScheduling>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// Overrides the cluster's scheduler configuration for the pool's jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PoolScheduling {
    pub scheduler_algorithm: Option<Algorithm>,
    pub memory_oversubscription_enabled: Option<bool>,
}

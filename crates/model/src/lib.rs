//! Jobs, nodes, allocations and the other things that muster keeps track of.
//!
//! Nothing here reads a clock, or any file but the host's time zones. Most of these types are stored in the
//! log and in snapshots under their field names: a new field needs `#[serde(default)]`, and none may be renamed.

pub mod acl;
pub mod allocation;
pub mod autopilot;
pub mod cluster_wide;
pub mod deployment;
pub mod dispatch;
pub mod environment;
pub mod evaluation;
pub mod external;
pub mod gang;
mod glob;
pub mod history;
pub mod id;
pub mod inventory;
pub mod job;
pub mod json;
pub mod metrics;
pub mod namespace;
pub mod node;
pub mod pool;
pub mod queue;
mod queue_path;
pub mod rebalance;
pub mod recovery;
pub mod resources;
pub mod restriction;
pub mod rules;
pub mod scheduler_config;
pub mod service;
pub mod signal;
pub mod signing_key;
mod small_map;
pub mod suggest;
pub mod task_state;
pub mod text;
pub mod time;
pub mod trust;
pub mod variable;
pub mod volume;
pub mod what_if;
mod word;

pub use small_map::SmallMap;

/// A position in the replicated log. The API shows it as `CreateIndex`, `ModifyIndex` and so on.
pub type Index = u64;

/// For `skip_serializing_if`: stored records leave out what a reader would assume.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

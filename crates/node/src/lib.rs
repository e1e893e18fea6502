//! The node agent, which runs allocations.
//!
//! `connection` talks to the servers, `allocations` keeps the table of what they assigned, and a
//! `runner` sees each allocation through, starting its tasks with a `driver`. What a task
//! needs around it, such as a network or templates, is provided by `runner::hooks`.

mod affiliation;
mod alloc_dir;
mod allocations;
mod artifact;
mod capabilities;
mod cgroup;
mod check;
mod clock;
mod collection;
mod config;
mod confined;
mod connection;
mod consul;
mod context;
mod devices;
mod disk;
mod driver;
mod files;
mod fingerprint;
pub mod fuzzing;
mod grpc;
mod health;
mod helpers;
mod host;
mod identities;
mod journal;
mod known_servers;
mod leaving;
mod log_files;
mod lookups;
mod meta;
mod metrics;
mod monitor;
mod node;
pub mod plugins;
mod process;
mod procfs;
mod program;
mod record_dir;
mod redactor;
mod renewal;
mod reserved;
mod results;
mod routes;
mod runner;
mod sandbox;
mod secrets;
pub mod sockaddr;
mod spare_dirs;
mod storage;
mod supervisor;
mod task_api;
mod template;
mod tree;
mod vault;
mod web;

use std::error::Error;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use muster_model::time::Timestamp;

pub use config::{Config, ConsulConfig, HostNetwork, Overrides, Reserved, VaultConfig};
pub use helpers::run_helper_if_requested;
pub use metrics::AgentMetrics;
pub use node::{Node, StartError};
pub use task_api::TaskConnection;
pub use tree::remove_tree;

/// An error whose type only the code that made it knows, such as a driver's or a hook's.
type Cause = Box<dyn Error + Send + Sync>;

fn now() -> Timestamp {
    SystemTime::now().into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// One allocation's panic should not take the others down with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The last of an error's sources. Libraries wrap it in layers that tell a user nothing.
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

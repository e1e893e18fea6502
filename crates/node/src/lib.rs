//! The node agent, which runs allocations.
//!
//! `connection` talks to the servers, `allocations` keeps the table of what they assigned, and a
//! `runner` sees each allocation through, starting its tasks with a `driver`.

mod alloc_dir;
mod allocations;
mod cgroup;
mod config;
mod connection;
mod devices;
mod driver;
mod files;
mod fingerprint;
mod host;
mod log_files;
mod node;
pub mod plugins;
mod processes;
mod routes;
mod runner;
mod sandbox;
pub mod supervisor;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use muster_model::time::Timestamp;

pub use config::{Config, HostNetwork, Overrides, Reserved};
pub use node::{Node, StartError};

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// One allocation's panic should not take the others down with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

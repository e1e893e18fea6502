//! Replication, the HTTP API and the leader's duties.

mod access;
mod config;
mod duties;
mod events;
mod http;
mod keyring;
mod locking;
mod raft;
mod registry;
mod server;
mod store;
#[cfg(test)]
mod tests;

pub use config::{Acl, Audit, Collection, Config, Heartbeats, JobLimits};
pub use http::{CALLER_HEADER, HostNames, refuse_browsers};
pub use keyring::Keyring;
pub use server::{Server, StartError, listen};

//! Replication, the HTTP API and the leader's duties.

mod access;
mod config;
mod duties;
mod events;
mod http;
mod locking;
mod raft;
mod server;
mod store;
#[cfg(test)]
mod tests;

pub use config::{Acl, Audit, Collection, Config, Heartbeats, JobLimits};
pub use http::{CALLER_HEADER, HostNames, refuse_browsers};
pub use server::{Server, StartError, listen};

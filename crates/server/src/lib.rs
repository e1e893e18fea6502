//! Replication, the HTTP API and the leader's duties.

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

pub use config::{Collection, Config, Heartbeats, JobLimits};
pub use http::refuse_browsers;
pub use server::{Server, StartError, listen};

//! Replication, the HTTP API and the leader's duties.

mod config;

pub use config::{Collection, Config, Heartbeats, JobLimits};

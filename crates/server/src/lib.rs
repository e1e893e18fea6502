//! Replication, the HTTP API and the leader's duties.

mod access;
mod autopilot;
mod certificates;
mod clock;
mod config;
mod duties;
mod events;
mod history;
mod http;
mod identities;
mod keyring;
mod locking;
mod metrics;
mod publisher;
mod raft;
mod registry;
mod rpc;
mod scheduled_backups;
mod scrape;
mod server;
mod start_error;
mod store;
#[cfg(test)]
mod tests;
mod time_sharing;
mod usage_history;

pub use config::{
    Acl, Audit, Backups, Collection, Config, Heartbeats, Identities, JobLimits, Load, Servers,
};
pub use duties::Failure;
pub use http::{CALLER_HEADER, HostNames, refuse_browsers};
pub use keyring::{KeyFileError, Keyring};
pub use raft::backup::Backup;
pub use raft::{MAX_SERVERS, Recovery};
pub use server::{Server, TrustNews, listen};
pub use start_error::StartError;

/// What the leader's duties decide, apart from their timers and sockets, for the simulator to drive.
pub mod decisions {
    pub use crate::duties::{
        Calendar, Deadlines, Orders, clock_setting, garbage, is_recovery_over,
    };
}

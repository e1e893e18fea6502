//! When a server counts as healthy, and when a dead one is removed.

use serde::{Deserialize, Serialize};

use crate::Index;
use crate::time::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AutopilotConfig {
    pub cleanup_dead_servers: bool,
    /// How late a server's answer to the leader's heartbeat may be.
    pub last_contact_threshold: Span,
    pub max_trailing_logs: u64,
    /// Cleaning up never leaves fewer healthy voters than this.
    pub min_quorum: usize,
    /// How long a server must have been dead, and its replacement healthy.
    pub server_stabilization_time: Span,
    /// Zero until an operator has set it.
    pub modify_index: Index,
}

impl Default for AutopilotConfig {
    fn default() -> Self {
        Self {
            cleanup_dead_servers: true,
            last_contact_threshold: Span::seconds(1),
            max_trailing_logs: 250,
            min_quorum: 0,
            server_stabilization_time: Span::seconds(10),
            modify_index: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Autopilot {
    /// Until an operator sets it, the leader's configuration file counts.
    pub config: Option<AutopilotConfig>,
    /// How many voters the cluster has had for a while. A dead one has been replaced once that many others are healthy.
    pub settled_size: usize,
}

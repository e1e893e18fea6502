//! The servers' health, and the settings by which it is judged. Durations are text here, as in Nomad.

use muster_model::Index;
use muster_model::autopilot::AutopilotConfig;
use muster_model::time::Span;

use super::shape::{Date, shapes};

shapes! {
    pub struct AutopilotHealth {
        healthy: bool,
        /// How many more voters may fail before there is no majority.
        failure_tolerance: usize,
        leader: String,
        voters: Vec<String>,
        servers: Vec<ServerHealth>,
    }

    pub struct ServerHealth {
        id as "ID": String,
        name: String,
        address: String,
        serf_status: String,
        version: String,
        leader: bool,
        last_contact: String,
        last_term: u64,
        last_index: Index,
        healthy: bool,
        voter: bool,
        stable_since: Date,
    }

    pub struct AutopilotConfiguration {
        cleanup_dead_servers: bool,
        last_contact_threshold: String,
        max_trailing_logs: u64,
        min_quorum: usize,
        server_stabilization_time: String,
        enable_redundancy_zones: bool,
        disable_upgrade_migration: bool,
        enable_custom_upgrades: bool,
        create_index: Index,
        modify_index: Index,
    }

    pub struct TransferPeer {
        id as "NodeID": String,
        address: String,
    }

    pub struct TransferResponse {
        from: TransferPeer,
        to: TransferPeer,
        /// It led already.
        noop: bool,
    }
}

impl From<AutopilotConfig> for AutopilotConfiguration {
    fn from(config: AutopilotConfig) -> Self {
        Self {
            cleanup_dead_servers: config.cleanup_dead_servers,
            last_contact_threshold: config.last_contact_threshold.to_string(),
            max_trailing_logs: config.max_trailing_logs,
            min_quorum: config.min_quorum,
            server_stabilization_time: config.server_stabilization_time.to_string(),
            modify_index: config.modify_index,
            ..Self::default()
        }
    }
}

impl TryFrom<AutopilotConfiguration> for AutopilotConfig {
    type Error = String;

    fn try_from(given: AutopilotConfiguration) -> Result<Self, String> {
        if given.enable_redundancy_zones
            || given.disable_upgrade_migration
            || given.enable_custom_upgrades
        {
            return Err("muster has neither redundancy zones nor upgrade migrations".into());
        }
        let span = |name: &str, text: &str| {
            let span = text.parse::<Span>().ok().filter(|span| *span > Span::ZERO);
            span.ok_or_else(|| format!("{name} must be a duration above zero, such as \"10s\""))
        };
        Ok(Self {
            cleanup_dead_servers: given.cleanup_dead_servers,
            last_contact_threshold: span("LastContactThreshold", &given.last_contact_threshold)?,
            max_trailing_logs: given.max_trailing_logs,
            min_quorum: given.min_quorum,
            server_stabilization_time: span(
                "ServerStabilizationTime",
                &given.server_stabilization_time,
            )?,
            modify_index: 0,
        })
    }
}

//! `operator autopilot`: whether the servers are healthy, and when dead ones are removed.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use hyper::StatusCode;
use miette::{Result, ensure};
use muster_api::client::{Client, Error};
use muster_api::view::{AutopilotConfiguration, AutopilotHealth};
use muster_model::time::Span;

use crate::listing::Format;
use crate::output::units::{date, parse_span};
use crate::output::{Pairs, Table, heading, row, say};

/// 1 stays the code of an error.
const UNHEALTHY: u8 = 2;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show each server's health, and how many may fail. Exits with 2 unless all are healthy
    Health(Format),
    /// Show when a server counts as healthy, and when a dead one is removed
    GetConfig(Format),
    /// Change the named settings, and keep the rest
    SetConfig(Settings),
}

#[derive(Args)]
#[command(mut_arg("cleanup_dead_servers", crate::flags::optional_bool))]
pub(crate) struct Settings {
    /// Remove a dead server once another has replaced it
    #[arg(long, value_name = "BOOL")]
    cleanup_dead_servers: Option<bool>,
    /// How late a healthy server's answer to the leader may be
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    last_contact_threshold: Option<Span>,
    /// How many entries a healthy server may be behind
    #[arg(long, value_name = "N")]
    max_trailing_logs: Option<u64>,
    /// Remove no dead server unless this many others are healthy
    #[arg(long, value_name = "N")]
    min_quorum: Option<usize>,
    /// How long a server must have been dead, and its replacement healthy
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    server_stabilization_time: Option<Span>,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Health(format) => return show_health(client, &format).await,
            Self::GetConfig(format) => format.show(client.autopilot_config(), print_config).await?,
            Self::SetConfig(settings) => settings.apply(client).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn show_health(client: &Client, format: &Format) -> Result<ExitCode> {
    let health: AutopilotHealth = match client.autopilot_health().await {
        Err(Error::Refused {
            status: StatusCode::TOO_MANY_REQUESTS,
            message,
        }) if let Ok(health) = serde_json::from_str(&message) => health,
        other => other?,
    };
    if format.is_data() {
        format.print(&health)?;
    } else {
        Pairs::default()
            .with("Healthy", health.healthy)
            .with("Failure Tolerance", health.failure_tolerance)
            .print();
        heading("Servers");
        let rows = health.servers.iter().map(|each| {
            let since = date(each.stable_since);
            row![
                each.name,
                each.address,
                each.version,
                each.leader,
                each.voter,
                each.healthy,
                each.last_contact,
                each.last_index,
                since
            ]
        });
        Table::new(
            "Name|Address|Version|Leader|Voter|Healthy|Last Contact|Last Index|Since",
            rows,
        )
        .print();
    }
    Ok(ExitCode::from(if health.healthy { 0 } else { UNHEALTHY }))
}

fn print_config(config: AutopilotConfiguration) {
    Pairs::default()
        .with("CleanupDeadServers", config.cleanup_dead_servers)
        .with("LastContactThreshold", config.last_contact_threshold)
        .with("MaxTrailingLogs", config.max_trailing_logs)
        .with("MinQuorum", config.min_quorum)
        .with("ServerStabilizationTime", config.server_stabilization_time)
        .print();
}

impl Settings {
    async fn apply(self, client: &Client) -> Result<()> {
        let old = client.autopilot_config().await?;
        let text = |given: Option<Span>, old| given.map_or(old, |span| span.to_string());
        let new = AutopilotConfiguration {
            cleanup_dead_servers: self
                .cleanup_dead_servers
                .unwrap_or(old.cleanup_dead_servers),
            last_contact_threshold: text(self.last_contact_threshold, old.last_contact_threshold),
            max_trailing_logs: self.max_trailing_logs.unwrap_or(old.max_trailing_logs),
            min_quorum: self.min_quorum.unwrap_or(old.min_quorum),
            server_stabilization_time: text(
                self.server_stabilization_time,
                old.server_stabilization_time,
            ),
            ..old
        };
        let is_updated = client
            .set_autopilot_config(&new)
            .with("cas", new.modify_index)
            .await?;
        ensure!(
            is_updated,
            "somebody else has just changed the settings: try again"
        );
        say!("Configuration updated!");
        Ok(())
    }
}

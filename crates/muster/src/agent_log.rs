//! `muster monitor`.

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use miette::{IntoDiagnostic, Result, bail};
use muster_api::client::{Client, Documents};
use muster_api::view::StreamFrame;

use crate::connection::Connection;
use crate::{lookup, output};

pub(crate) const LEVELS: [&str; 5] = ["trace", "debug", "info", "warn", "error"];

#[derive(Args)]
pub(crate) struct Monitor {
    /// The finest level to show, whatever the agent's own log has
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = LEVELS, ignore_case = true)]
    log_level: String,
    /// Follow this node: its id, a prefix of that, or its name
    #[arg(long, value_name = "NODE")]
    node_id: Option<String>,
    /// Follow this server: its name, its id, or `leader`
    #[arg(long, value_name = "SERVER", conflicts_with = "node_id")]
    server_id: Option<String>,
    /// Print each entry as one line of JSON
    #[arg(long)]
    json: bool,
    /// Add the source file and line that wrote each entry
    #[arg(long)]
    log_include_location: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl Monitor {
    pub(crate) async fn run(&self, client: &Client) -> Result<()> {
        let mut call = client
            .agent_log()
            .with("log_level", &self.log_level)
            .with("log_json", self.json)
            .with("log_include_location", self.log_include_location)
            .optional("server_id", self.server_id.as_ref());
        if let Some(node) = &self.node_id {
            call = call.with("node_id", lookup::node(client, node).await?.id);
        }
        let mut frames = call.stream().await?.documents();
        while let Some(lines) = next_lines(&mut frames).await? {
            output::write(output::printable(&String::from_utf8_lossy(&lines)).as_bytes());
        }
        bail!("the stream has ended: the agent has stopped, or the token no longer holds")
    }
}

/// Empty for a frame that is only a sign of life, and `None` at the end.
pub(crate) async fn next_lines(frames: &mut Documents) -> Result<Option<Vec<u8>>> {
    let frame = frames.next::<StreamFrame>().await?;
    let lines = frame.map(|frame| BASE64_STANDARD.decode(frame.data));
    lines.transpose().into_diagnostic()
}

//! `muster agent-info`.

use clap::Args;
use miette::Result;
use muster_api::client::Client;

use crate::connection::Connection;
use crate::listing::Format;
use crate::output::say;

#[derive(Args)]
pub(crate) struct AgentInfo {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pub connection: Connection,
}

impl AgentInfo {
    pub(crate) async fn run(&self, client: &Client) -> Result<()> {
        let print = |agent: serde_json::Value| {
            for (section, facts) in agent["stats"].as_object().into_iter().flatten() {
                say!("{section}");
                for (name, value) in facts.as_object().into_iter().flatten() {
                    say!("  {name} = {}", value.as_str().unwrap_or_default());
                }
            }
        };
        self.format.show(client.agent(), print).await
    }
}

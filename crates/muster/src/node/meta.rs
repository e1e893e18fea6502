//! `muster node meta`.

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{NodeMeta, NodeMetaRequest};

use crate::flags::assignment;
use crate::listing::Format;
use crate::lookup;
use crate::output::{Pairs, heading, say};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Set or remove keys, without restarting the node's agent
    #[command(after_help = "Example:\n  muster node meta apply -node-id 4d2b -unset spare rack=r7")]
    Apply {
        /// The keys to set
        #[arg(value_name = "KEY=VALUE", value_parser = assignment, required_unless_present = "unset")]
        values: Vec<(String, String)>,
        /// The keys to remove, separated by commas
        #[arg(long, value_name = "KEYS", value_delimiter = ',')]
        unset: Vec<String>,
        #[command(flatten)]
        node: Which,
    },
    /// Show the keys, and which come from the agent's configuration
    Read {
        #[command(flatten)]
        node: Which,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub(crate) struct Which {
    /// The node's id, or a prefix of it; without it, the node of the agent that is being talked to
    #[arg(long, value_name = "ID")]
    node_id: Option<String>,
}

impl Which {
    async fn id(&self, client: &Client) -> Result<Option<String>> {
        match &self.node_id {
            Some(prefix) => Ok(Some(lookup::node(client, prefix).await?.id)),
            None => Ok(None),
        }
    }
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply {
                values,
                unset,
                node,
            } => {
                let set = values.into_iter().map(|(key, value)| (key, Some(value)));
                let meta = unset
                    .into_iter()
                    .map(|key| (key, None))
                    .chain(set)
                    .collect();
                let call = client.set_node_meta(&NodeMetaRequest { meta });
                call.optional("node_id", node.id(client).await?).await?;
                Ok(())
            }
            Self::Read { node, format } => {
                format
                    .show(
                        client
                            .node_meta()
                            .optional("node_id", node.id(client).await?),
                        print,
                    )
                    .await
            }
        }
    }
}

fn print(meta: NodeMeta) {
    say!("All Meta");
    Pairs::from_iter(meta.meta).print();
    heading("Dynamic Meta");
    let changes = meta.dynamic.into_iter();
    Pairs::from_iter(changes.map(|(key, value)| (key, value.unwrap_or("<unset>".into())))).print();
    heading("Static Meta");
    Pairs::from_iter(meta.configured).print();
}

//! `muster node`.

mod admit;
mod batch;
mod cheapest;
mod device;
mod drain;
mod maintenance;
mod meta;
mod orphans;
mod pool;
mod quarantine;
mod status;

use clap::{ArgGroup, Args, Subcommand};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::EligibilityRequest;

use crate::output::say;
use crate::{input, lookup};

pub(crate) use status::Status;

/// Below what the servers take at once.
const IDS_PER_REQUEST: usize = 1000;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the nodes, or show one
    Status(Status),
    /// Move a node's allocations elsewhere, or stop doing so
    Drain(drain::Drain),
    /// List the nodes that cost least to vacate
    Cheapest(cheapest::Cheapest),
    /// Allow or forbid new allocations on a node
    Eligibility(Eligibility),
    /// Allow or forbid new allocations on one GPU of a node
    Device(device::Device),
    /// List the nodes and devices that are in quarantine, or release one
    Quarantine(quarantine::Quarantine),
    /// Reserve nodes for a time, for nobody or for one queue
    #[command(subcommand)]
    Maintenance(maintenance::Command),
    /// List or release the allocations that no job owns since a restore
    Orphans(orphans::Orphans),
    /// List the nodes of another cluster that call here, or move them into this one
    Admit(admit::Admit),
    /// Forget a node that is gone for good. Its allocations are replaced
    Purge {
        /// The node's id, a prefix of that, or its name
        node: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Show the configuration of the agent's own node
    Config {
        /// List the servers that it was configured with
        #[arg(long, required = true)]
        servers: bool,
    },
    /// Read or change a node's meta keys
    #[command(subcommand)]
    Meta(meta::Command),
    /// List, show or change node pools
    #[command(subcommand)]
    Pool(pool::Command),
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Status(status) => status.run(client).await,
            Self::Drain(drain) => drain.run(client).await,
            Self::Cheapest(cheapest) => cheapest.run(client).await,
            Self::Eligibility(eligibility) => eligibility.run(client).await,
            Self::Device(device) => device.run(client).await,
            Self::Quarantine(quarantine) => quarantine.run(client).await,
            Self::Maintenance(command) => command.run(client).await,
            Self::Orphans(orphans) => orphans.run(client).await,
            Self::Admit(admit) => admit.run(client).await,
            Self::Purge { node, yes } => purge(client, &node, yes).await,
            Self::Config { .. } => {
                say!("{}", client.agent_servers().await?.join("\n"));
                Ok(())
            }
            Self::Meta(meta) => meta.run(client).await,
            Self::Pool(pool) => pool.run(client).await,
        }
    }
}

async fn purge(client: &Client, prefix: &str, is_confirmed: bool) -> Result<()> {
    let node = lookup::node(client, prefix).await?;
    if node.id != prefix && !is_confirmed {
        input::confirm(&format!(
            "Purge node {:?} ({}), which is {}?",
            node.name, node.id, node.status
        ))?;
    }
    client.purge_node(&node.id).await?;
    say!("Node {:?} purged", node.id);
    Ok(())
}

#[derive(Args, Default)]
struct Target {
    /// The node's id, a prefix of that, or its name
    node: Option<String>,
    /// The node of the agent that is being talked to
    #[arg(long = "self", conflicts_with = "node")]
    own: bool,
}

impl Target {
    fn is_given(&self) -> bool {
        self.own || self.node.is_some()
    }

    async fn id(&self, client: &Client) -> Result<String> {
        match &self.node {
            Some(prefix) => Ok(lookup::node(client, prefix).await?.id),
            None if self.own => {
                match client.agent().await?["stats"]["client"]["node_id"].as_str() {
                    Some(id) => Ok(id.into()),
                    None => bail!("-self needs an agent that runs a node, and this one does not"),
                }
            }
            None => bail!("name a node, or give -self"),
        }
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("choice").required(true))]
pub(crate) struct Eligibility {
    #[command(flatten)]
    target: Target,
    /// Allow new allocations
    #[arg(long, group = "choice")]
    enable: bool,
    /// Forbid new allocations; those that run there stay
    #[arg(long, group = "choice")]
    disable: bool,
}

impl Eligibility {
    async fn run(self, client: &Client) -> Result<()> {
        let id = self.target.id(client).await?;
        let word = if self.enable {
            "eligible"
        } else {
            "ineligible"
        };
        let request = EligibilityRequest {
            node_id: id.clone(),
            eligibility: word.into(),
        };
        client.set_eligibility(&id, &request).await?;
        say!("Node {id:?} scheduling eligibility set: {word} for scheduling");
        Ok(())
    }
}

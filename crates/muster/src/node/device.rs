//! `muster node device`.

use clap::{ArgGroup, Args};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::DeviceSwitch;

use crate::lookup;
use crate::output::say;

#[derive(Args)]
#[command(
    group = ArgGroup::new("choice").required(true),
    after_help = "Example:\n  muster node device -disable 5f2a GPU-8d1c07e4"
)]
pub(crate) struct Device {
    /// The node's id, a prefix of that, or its name
    node: String,
    /// The device's id, as `node status -verbose` lists it
    device: String,
    /// Let new allocations have it
    #[arg(long, group = "choice")]
    enable: bool,
    /// Keep new allocations off it; one that has it stays
    #[arg(long, group = "choice")]
    disable: bool,
}

impl Device {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let node = lookup::node(client, &self.node).await?.id;
        let switch = DeviceSwitch {
            id: self.device,
            disabled: self.disable,
        };
        client.switch_device(&node, &switch).await?;
        let word = if self.enable { "enabled" } else { "disabled" };
        say!("Device {:?} of node {node:?} is {word}", switch.id);
        Ok(())
    }
}

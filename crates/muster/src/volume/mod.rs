//! `muster volume` and `muster plugin`.

mod status;

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::{CsiVolumes, OneDynamicVolume};

pub(crate) use self::status::Plugin;
use crate::example_file::{self, SHARED};
use crate::listing::Format;
use crate::output::units::Detail;
use crate::output::{Table, row, say};
use crate::spec::{self, Volume};
use crate::{input, lookup};

const CSI_EXAMPLE: &str = r#"type = "csi"
id   = "example"
name = "example"

# One of those that `muster plugin status` lists.
plugin_id    = "ebs"
capacity_min = "10GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
"#;

const HOST_EXAMPLE: &str = r#"type = "host"
name = "example"

# The built-in plugin, which makes a directory on a node.
plugin_id = "mkdir"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
"#;

const HELP: &str = r#"Example file:
  type      = "csi"            # or "host"
  id        = "db"
  name      = "db"
  plugin_id = "ebs"
  capacity_min = "10GiB"
  capability {
    access_mode     = "single-node-writer"
    attachment_mode = "file-system"
  }"#;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    Csi,
    Host,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Have a plugin make a volume
    #[command(after_help = HELP)]
    Create(Description),
    /// Take on a volume that exists already
    #[command(after_help = HELP)]
    Register(Description),
    /// Write an example volume file
    Init {
        /// The file to create; it must not exist
        #[arg(default_value = "volume.hcl")]
        file: PathBuf,
        /// The volume's kind
        #[arg(long = "type", default_value = "csi")]
        kind: Kind,
    },
    /// List volumes, or show one
    Status {
        /// A volume's id, or a prefix of it
        id: Option<String>,
        /// Only volumes of this kind
        #[arg(long = "type")]
        kind: Option<Kind>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        detail: Detail,
    },
    /// Delete a volume that nothing uses, and its data. A host volume that was only registered keeps its data
    Delete {
        /// The volume's whole id
        id: String,
        /// Its kind
        #[arg(long = "type", default_value = "csi")]
        kind: Kind,
    },
    /// Forget a CSI volume, and leave its data with its provider
    Deregister {
        /// The volume's whole id
        id: String,
        /// Also if allocations that have ended still have claims
        #[arg(long)]
        force: bool,
    },
    /// Take a CSI volume from a node that is lost. Be sure first that the machine is off
    Detach {
        /// The volume's whole id
        id: String,
        /// The node's id, or a prefix of it
        node: String,
    },
    /// List or delete the claims that tie copies of a group to sticky host volumes
    #[command(subcommand)]
    Claim(Claim),
}

#[derive(Args)]
pub(crate) struct Description {
    /// A file in HCL or JSON, or - for standard input
    file: PathBuf,
    /// The id of the host volume to change
    #[arg(long)]
    id: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Claim {
    /// List the claims
    List {
        /// Those of this job
        #[arg(long)]
        job: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        detail: Detail,
    },
    /// Delete a claim, so that its copy may take another volume
    Delete {
        /// The claim's id, or a prefix of it
        id: String,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(description) => description.put(client, "create").await?,
            Self::Init { file, kind } => {
                let text = match kind {
                    Kind::Csi => CSI_EXAMPLE,
                    Kind::Host => HOST_EXAMPLE,
                };
                example_file::create(&file, SHARED, "volume", text, "volume create ")?;
            }
            Self::Register(description) => description.put(client, "register").await?,
            Self::Status {
                id,
                kind,
                format,
                detail,
            } => status::volumes(client, id.as_deref(), kind, &format, detail).await?,
            Self::Delete { id, kind } => {
                if kind == Kind::Host {
                    client.delete_host_volume(&id)
                } else {
                    client.delete_csi_volume(&id)
                }
                .await?;
                say!("Successfully deleted volume {id:?}!");
            }
            Self::Deregister { id, force } => {
                client
                    .deregister_csi_volume(&id)
                    .with("force", force)
                    .await?;
                say!("Successfully deregistered volume {id:?}!");
            }
            Self::Detach { id, node } => {
                // The node may have been purged, so it is looked for among the claims.
                let mut nodes: Vec<_> = client
                    .csi_volume(&id)
                    .await?
                    .claims
                    .into_iter()
                    .map(|claim| claim.node_id)
                    .filter(|id| id.starts_with(&node))
                    .collect();
                nodes.sort();
                nodes.dedup();
                let [node] = &nodes[..] else {
                    bail!(
                        "volume {id:?} has claims on {} nodes whose ids start with {node:?}",
                        nodes.len()
                    )
                };
                client.detach_csi_volume(&id).with("node", node).await?;
                say!("Detached volume {id:?} from node {node}");
            }
            Self::Claim(Claim::List {
                job,
                format,
                detail,
            }) => {
                let print = |claims: Vec<muster_api::view::StickyClaim>| {
                    let rows = claims.iter().map(|it| {
                        row![
                            detail.id(&it.id),
                            it.namespace,
                            it.job_id,
                            it.task_group_name,
                            detail.id(&it.volume_id),
                            it.volume_name,
                            detail.id(&it.node_id)
                        ]
                    });
                    Table::new(
                        "ID|Namespace|Job ID|Group|Volume ID|Volume Name|Node ID",
                        rows,
                    )
                    .print_or("No claims found");
                };
                format
                    .show(client.sticky_claims().optional("job_id", job), print)
                    .await?;
            }
            Self::Claim(Claim::Delete { id }) => {
                let mut claims = client.sticky_claims().with("prefix", &id).await?;
                claims.dedup_by_key(|claim| claim.id.clone());
                let [claim] = &claims[..] else {
                    bail!("{} claims have an id that starts with {id:?}", claims.len())
                };
                client.delete_sticky_claim(&claim.id).await?;
                say!("Successfully deleted claim {}", claim.id);
            }
        }
        Ok(())
    }
}

impl Description {
    async fn put(self, client: &Client, action: &str) -> Result<()> {
        let home = |namespace: &str| {
            if namespace.is_empty() {
                client.clone()
            } else {
                client.in_namespace(namespace)
            }
        };
        match spec::volume(&input::source(&self.file)?)? {
            Volume::Csi(volume) => {
                let (client, id, request) = (
                    home(&volume.namespace),
                    volume.id.clone(),
                    CsiVolumes {
                        volumes: vec![*volume],
                    },
                );
                if id.is_empty() {
                    bail!("{}: a CSI volume needs an id", self.file.display());
                }
                let call = if action == "create" {
                    client.create_csi_volume(&id, &request)
                } else {
                    client.register_csi_volume(&id, &request)
                };
                for volume in call.await?.volumes {
                    say!(
                        "Volume {:?} is registered, with the external id {}",
                        volume.id,
                        volume.external_id
                    );
                }
            }
            Volume::Host(mut volume) => {
                volume.id = self.id.unwrap_or(volume.id);
                if !volume.node_id.is_empty() {
                    volume.node_id = lookup::node(client, &volume.node_id).await?.id;
                }
                let volume = home(&volume.namespace)
                    .put_host_volume(action, &OneDynamicVolume { volume: *volume })
                    .await?
                    .volume;
                say!(
                    "Host volume {:?} has the ID {}, and is at {} on node {}",
                    volume.name,
                    volume.id,
                    volume.host_path,
                    volume.node_id
                );
            }
        }
        Ok(())
    }
}

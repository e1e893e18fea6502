//! `muster node pool`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_model::pool::Pool;

use super::batch;
use crate::example_file::{self, SHARED};
use crate::listing::{Format, Listing};
use crate::output::units::Detail;
use crate::output::{Pairs, heading, say};
use crate::{input, lookup, spec, tables};

const EXAMPLE: &str = r#"# A node joins a pool by client.node_pool, and a job chooses one by node_pool.
node_pool "example" {
  description = "An example"

  meta {
    owner = "platform"
  }
}
"#;

const APPLY_HELP: &str = r#"Example file:
  node_pool "gpu" {
    description = "Machines with accelerators"
    meta { owner = "ml" }
    scheduler_config { scheduler_algorithm = "spread" }
  }"#;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create or replace a pool from a file
    #[command(after_help = APPLY_HELP)]
    Apply {
        /// The file, or - for standard input
        file: PathBuf,
        /// The file holds the API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Write an example pool file
    Init {
        /// The file to create; it must not exist
        #[arg(default_value = "pool.nomad.hcl")]
        file: PathBuf,
    },
    /// List the pools
    List(Listing),
    /// Show a pool
    Info {
        /// The pool's name, or a prefix of it
        pool: String,
        #[command(flatten)]
        format: Format,
    },
    /// List a pool's nodes
    Nodes(Members),
    /// List a pool's jobs
    Jobs(Members),
    /// Delete a pool that has no nodes and no unfinished jobs
    Delete {
        /// The pool's whole name
        pool: String,
    },
}

#[derive(Args)]
pub(crate) struct Members {
    /// The pool's name, or a prefix of it
    pool: String,
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    detail: Detail,
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply { file, json } => {
                let source = input::source(&file)?;
                let pool = if json {
                    spec::from_json(&source)?
                } else {
                    spec::pool(&source)?
                };
                client.put_pool(&pool).await?;
                say!("Successfully applied node pool {:?}!", pool.name);
                Ok(())
            }
            Self::Init { file } => {
                example_file::create(&file, SHARED, "node pool", EXAMPLE, "node pool apply ")
            }
            Self::List(listing) => {
                let print = async |pools: Vec<_>| {
                    tables::pools(&pools).print();
                    batch::print_pools(client).await;
                };
                listing.show_with_more(client.pools(), print).await
            }
            Self::Info { pool, format } => {
                let name = lookup::pool(client, &pool).await?.name;
                format.show(client.pool(&name), print).await?;
                if !format.is_data() {
                    batch::print_pool(client, &name).await;
                }
                Ok(())
            }
            Self::Nodes(Members {
                pool,
                listing,
                detail,
            }) => {
                let call = client.pool_nodes(&lookup::pool(client, &pool).await?.name);
                let print = async |nodes: Vec<_>| {
                    let table = batch::node_table(client, &nodes, detail).await;
                    table.print_or("No nodes");
                };
                listing.show_with_more(call, print).await
            }
            Self::Jobs(Members { pool, listing, .. }) => {
                let name = lookup::pool(client, &pool).await?.name;
                let everywhere = client.namespace() == Some("*");
                let print = async |jobs: Vec<_>| {
                    tables::jobs(&jobs, everywhere).print_or("No jobs");
                    batch::print_other_jobs(client, &name).await;
                };
                listing.show_with_more(client.pool_jobs(&name), print).await
            }
            Self::Delete { pool } => {
                client.delete_pool(&pool).await?;
                say!("Successfully deleted node pool {pool:?}!");
                Ok(())
            }
        }
    }
}

fn print(pool: Pool) {
    Pairs::default()
        .with("Name", pool.name)
        .with("Description", pool.description)
        .print();
    heading("Metadata");
    Pairs::from_iter(pool.meta.unwrap_or_default()).print();
    heading("Scheduler Configuration");
    let scheduling = pool.scheduler_configuration.unwrap_or_default();
    Pairs::default()
        .optional("Scheduler Algorithm", scheduling.scheduler_algorithm)
        .optional(
            "Memory Oversubscription Enabled",
            scheduling.memory_oversubscription_enabled,
        )
        .print();
}

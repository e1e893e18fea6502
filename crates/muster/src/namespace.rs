//! `muster namespace`.

use std::path::Path;

use clap::{Args, Subcommand};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_model::namespace::Namespace;

use crate::listing::{Format, Listing};
use crate::output::{Pairs, heading, say};
use crate::{input, lookup, spec, tables};

const APPLY_HELP: &str = r#"Example file:
  name        = "web"
  description = "The shop"
  meta { owner = "frontend" }
  node_pool_config { default = "edge" }
  capabilities { disabled_task_drivers = ["raw_exec"] }"#;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create or change a namespace
    #[command(after_help = APPLY_HELP)]
    Apply(Apply),
    /// List the namespaces
    List(Listing),
    /// Show a namespace
    Status {
        /// The namespace's name, or a prefix of it
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a namespace as JSON
    Inspect {
        /// The namespace's name, or a prefix of it
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a namespace that has no unfinished jobs
    Delete {
        /// The namespace's whole name
        name: String,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply(apply) => apply.run(client).await,
            Self::List(listing) => {
                listing
                    .show(client.namespaces(), |found| {
                        tables::namespaces(&found).print()
                    })
                    .await
            }
            Self::Status { name, format } => {
                let found = lookup::namespace(client, &name).await?;
                format.show(client.read_namespace(&found.name), print).await
            }
            Self::Inspect { name, format } => {
                let found = lookup::namespace(client, &name).await?;
                format.print(&client.read_namespace(&found.name).raw().await?)
            }
            Self::Delete { name } => {
                client.delete_namespace(&name).await?;
                say!("Successfully deleted namespace {name:?}!");
                Ok(())
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Apply {
    /// The namespace's name, a file that describes it, or - for standard input
    #[arg(value_name = "NAME|FILE")]
    input: String,
    /// What the namespace is for
    #[arg(long)]
    description: Option<String>,
    /// The file holds the API's JSON
    #[arg(long)]
    json: bool,
}

impl Apply {
    async fn run(self, client: &Client) -> Result<()> {
        let path = Path::new(&self.input);
        let mut namespace = if self.json {
            spec::namespace_from_json(&input::source(path)?)?
        } else if path == "-" || path.is_file() || self.input.contains(['/', '.']) {
            spec::namespace(&input::source(path)?)?
        } else if self.input.is_empty() {
            bail!("the namespace's name is empty");
        } else {
            match client.read_namespace(&self.input).await {
                Err(error) if error.is_not_found() => Namespace {
                    name: self.input,
                    ..Namespace::default()
                },
                existing => existing?,
            }
        };
        namespace.description = self.description.unwrap_or(namespace.description);
        client.put_namespace(&namespace).await?;
        say!("Successfully applied namespace {:?}!", namespace.name);
        Ok(())
    }
}

fn print(namespace: Namespace) {
    let default_pool = namespace.default_pool().map(str::to_owned);
    let allowed = namespace.capabilities.unwrap_or_default();
    let list = |names: Option<Vec<String>>, if_empty: &str| match names {
        Some(names) if !names.is_empty() => names.join(","),
        _ => if_empty.into(),
    };
    Pairs::default()
        .with("Name", namespace.name)
        .with("Description", namespace.description)
        .optional("Default Node Pool", default_pool)
        .with("Enabled Drivers", list(allowed.enabled_task_drivers, "*"))
        .with("Disabled Drivers", list(allowed.disabled_task_drivers, ""))
        .with(
            "Enabled Network Modes",
            list(allowed.enabled_network_modes, "*"),
        )
        .with(
            "Disabled Network Modes",
            list(allowed.disabled_network_modes, ""),
        )
        .print();
    if let Some(meta) = namespace.meta.filter(|meta| !meta.is_empty()) {
        heading("Metadata");
        Pairs::from_iter(meta).print();
    }
}

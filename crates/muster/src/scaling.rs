//! `muster scaling policy`.

use clap::Subcommand;
use miette::{Result, bail};
use muster_api::client::Client;
use serde_json::Value;

use crate::listing::Format;
use crate::output::units::Detail;
use crate::output::{self, Pairs, Table, heading, row};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List or show the `scaling` blocks of jobs
    #[command(subcommand)]
    Policy(Policy),
}

#[derive(Subcommand)]
pub(crate) enum Policy {
    /// List the policies
    List {
        /// Only this job's
        #[arg(long, value_name = "ID")]
        job: Option<String>,
        /// Only those of this type
        #[arg(long = "type", value_name = "TYPE")]
        kind: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        detail: Detail,
    },
    /// Show a policy
    Info {
        /// The policy's id, or a prefix of it
        id: String,
        #[command(flatten)]
        format: Format,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let Self::Policy(command) = self;
        match command {
            Policy::List {
                job,
                kind,
                format,
                detail,
            } => {
                let call = client
                    .scaling_policies()
                    .optional("job", job)
                    .optional("type", kind);
                let print =
                    |policies: Vec<_>| table(&policies, detail).print_or("No policies found");
                format.show(call, print).await
            }
            Policy::Info { id, format } => {
                let policy = client.scaling_policy(&whole_id(client, &id).await?).await?;
                if format.is_data() {
                    return format.print(&policy);
                }
                Pairs::default()
                    .with("ID", text(&policy["ID"]))
                    .with("Enabled", &policy["Enabled"])
                    .with("Target", target(&policy))
                    .with("Min", &policy["Min"])
                    .with("Max", &policy["Max"])
                    .print();
                heading("Policy");
                output::json(&policy["Policy"])
            }
        }
    }
}

async fn whole_id(client: &Client, prefix: &str) -> Result<String> {
    let mut found = client.scaling_policies().await?;
    found.retain(|policy| !prefix.is_empty() && text(&policy["ID"]).starts_with(prefix));
    match found.as_slice() {
        [] => bail!("No scaling policies with prefix or ID {prefix:?} found"),
        [policy] => Ok(text(&policy["ID"]).into()),
        _ => bail!(
            "Prefix {prefix:?} matched {} scaling policies\n\n{}",
            found.len(),
            table(&found, Detail { verbose: true })
        ),
    }
}

fn table(policies: &[Value], detail: Detail) -> Table {
    let rows = policies.iter().map(|policy| {
        row![
            detail.id(text(&policy["ID"])),
            policy["Enabled"],
            text(&policy["Type"]),
            target(policy)
        ]
    });
    Table::new("ID|Enabled|Type|Target", rows)
}

fn target(policy: &Value) -> String {
    let parts = ["Namespace", "Job", "Group"];
    parts
        .map(|part| format!("{part}:{}", text(&policy["Target"][part])))
        .join(",")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

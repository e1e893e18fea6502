//! `muster acl policy`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use miette::{Result, ensure};
use muster_api::client::Client;
use muster_api::view::AclPolicy;
use muster_model::acl::Workload;

use crate::input;
use crate::listing::Format;
use crate::output::{Pairs, Table, heading, row, say};

const APPLY_HELP: &str = r#"Example file:
  namespace "web" {
    policy = "write"
    variables {
      path "shop/*" { capabilities = ["read"] }
    }
  }
  node { policy = "read" }"#;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create or replace a policy
    #[command(after_help = APPLY_HELP)]
    Apply(Apply),
    /// List the policies
    List(Format),
    /// List the policies of the token in use
    #[command(name = "self")]
    Own(Format),
    /// Show a policy and its rules
    Info {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a policy
    Delete { name: String },
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply(apply) => apply.run(client).await,
            Self::List(format) => format.show(client.acl_policies(), print_all).await,
            Self::Own(format) => format.show(client.own_acl_policies(), print_all).await,
            Self::Info { name, format } => format.show(client.acl_policy(&name), print).await,
            Self::Delete { name } => {
                // Deleting what is not there succeeds, which would hide a slip in the name.
                client.acl_policy(&name).await?;
                client.delete_acl_policy(&name).await?;
                say!("Successfully deleted {name} policy!");
                Ok(())
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Apply {
    name: String,
    /// The rules, in HCL or JSON, or - for standard input
    file: PathBuf,
    /// What the policy is for
    #[arg(long, default_value = "")]
    description: String,
    /// Give the policy to this job's tasks, in -namespace; * for every job there
    #[arg(long)]
    job: Option<String>,
    /// Only to this group of the job
    #[arg(long, requires = "job")]
    group: Option<String>,
    /// Only to this task of the group
    #[arg(long, requires = "group")]
    task: Option<String>,
}

impl Apply {
    async fn run(self, client: &Client) -> Result<()> {
        let source = input::source(&self.file)?;
        // The server would say the same, but not with the file's name.
        muster_jobspec::parse_policy(&source)?;
        let namespace = client.namespace().filter(|name| *name != "*");
        ensure!(
            self.job.is_none() || namespace.is_some(),
            "-job needs the job's -namespace"
        );
        ensure!(
            [&self.job, &self.group, &self.task]
                .map(Option::as_deref)
                .iter()
                .all(|it| *it != Some("")),
            "-job, -group and -task cannot be empty"
        );
        let workload = self.job.map(|job| Workload {
            namespace: namespace.unwrap_or_default().into(),
            job: if job == "*" { String::new() } else { job },
            group: self.group.unwrap_or_default(),
            task: self.task.unwrap_or_default(),
        });
        let policy = AclPolicy {
            name: self.name,
            description: self.description,
            rules: Some(source.text().into()),
            workload,
            ..AclPolicy::default()
        };
        client.put_acl_policy(&policy.name, &policy).await?;
        say!("Successfully wrote {:?} ACL policy!", policy.name);
        Ok(())
    }
}

fn print_all(policies: Vec<AclPolicy>) {
    let rows = policies.iter().map(|it| row![it.name, it.description]);
    Table::new("Name|Description", rows).print_or("No policies found");
}

fn print(policy: AclPolicy) {
    Pairs::default()
        .with("Name", policy.name)
        .with("Description", policy.description)
        .with("CreateIndex", policy.create_index)
        .with("ModifyIndex", policy.modify_index)
        .print();
    if let Some(workload) = policy.workload {
        heading("Associated Workload");
        Pairs::default()
            .with("Namespace", workload.namespace)
            .with("JobID", workload.job)
            .with("Group", workload.group)
            .with("Task", workload.task)
            .print();
    }
    heading("Rules");
    let rules = policy.rules.unwrap_or_default();
    say!("\n{}", rules.replace("\r\n", "\n").trim_end());
}

//! `muster node orphans`.

use clap::{ArgGroup, Args, Subcommand};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::{AllocationStub, ReleaseRequest};

use super::IDS_PER_REQUEST;
use crate::listing::Format;
use crate::lookup;
use crate::output::units::Detail;
use crate::output::{Table, row, say};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Orphans {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Action {
    /// Stop orphans, and delete their directories
    Release(Release),
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true))]
struct Release {
    /// Each orphan's id, or a prefix of it
    #[arg(group = "which")]
    ids: Vec<String>,
    /// Every orphan that has ended
    #[arg(long, group = "which")]
    ended: bool,
    /// Every orphan, also those that run
    #[arg(long, group = "which")]
    all: bool,
    /// Also if that lets the backup's older version of a job run or count
    #[arg(long)]
    force: bool,
}

impl Orphans {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let everywhere = client.in_namespace("*");
        match self.action {
            Some(Action::Release(release)) => release.run(&everywhere).await,
            None => {
                let print = |orphans: Vec<_>| print(&orphans, self.detail);
                self.format.show(everywhere.orphans(), print).await
            }
        }
    }
}

impl Release {
    async fn run(self, client: &Client) -> Result<()> {
        let mut chosen = Vec::new();
        for prefix in &self.ids {
            chosen.push(lookup::allocation(client, prefix).await?.1);
        }
        if self.ids.is_empty() {
            chosen = client.orphans().await?;
            let has_ended = |status: &str| ["complete", "failed", "lost"].contains(&status);
            chosen.retain(|orphan| self.all || has_ended(&orphan.client_status));
        }
        if chosen.is_empty() {
            bail!("there is no such orphan");
        }
        for orphans in chosen.chunks(IDS_PER_REQUEST) {
            let alloc_ids = orphans.iter().map(|orphan| orphan.id.clone()).collect();
            let request = ReleaseRequest {
                alloc_ids,
                force: self.force,
            };
            client.release_orphans(&request).await?;
            for orphan in orphans {
                say!("Released {} ({})", orphan.id, orphan.name);
            }
        }
        Ok(())
    }
}

fn print(orphans: &[AllocationStub], detail: Detail) {
    if orphans.is_empty() {
        return say!("No orphans");
    }
    let rows = orphans.iter().map(|orphan| {
        row![
            detail.id(&orphan.id),
            orphan.node_name,
            orphan.namespace,
            orphan.name,
            orphan.job_version,
            orphan.client_status,
            detail.time(orphan.create_time),
        ]
    });
    say!(
        "{}",
        Table::new("ID|Node|Namespace|Name|Version|Status|Created", rows)
    );
}

//! `muster queue`.

mod status;
mod tree;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::QueueFile;
use muster_jobspec::parse_queues;

use crate::input;
use crate::listing::Format;
use crate::output::{self, say, warn};

const APPLY_HELP: &str = "\
The file is YuniKorn's queues.yaml. For example:
  partitions:
    - name: default
      queues:
        - name: default
        - name: ml
          resources:
            guaranteed: {vcore: 64, memory: 256Gi, gpu: 8}
            max: {gpu: 16}";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Replace the tree of queues, while work runs
    #[command(after_help = APPLY_HELP)]
    Apply(Apply),
    /// Draw the tree, with each queue's use, entitlement and demand
    List(tree::List),
    /// Show a queue's pending gangs in order, its running work and its pending victims
    Status(status::Status),
    /// List runs by state, queue, job and node
    Runs(status::Runs),
    /// Print the file that was last applied
    Inspect,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply(apply) => apply.run(client).await,
            Self::List(list) => list.run(client).await,
            Self::Status(status) => status.run(client).await,
            Self::Runs(runs) => runs.run(client).await,
            Self::Inspect => match client.queue_file().await?.source {
                source if source.is_empty() => bail!("no file of queues has been applied"),
                source => {
                    output::write(source.as_bytes());
                    Ok(())
                }
            },
        }
    }
}

/// Checked here too, so that an error can point into the file.
pub(crate) fn read(path: &Path) -> Result<QueueFile> {
    let source = input::source(path)?;
    parse_queues(&source)?;
    Ok(QueueFile {
        name: source.name().to_owned(),
        source: source.text().to_owned(),
        modify_index: 0,
    })
}

#[derive(Args)]
pub(crate) struct Apply {
    /// The file, or - for standard input
    file: PathBuf,
    /// Show who would gain and lose, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

impl Apply {
    async fn run(self, client: &Client) -> Result<()> {
        let file = read(&self.file)?;
        let applied = client
            .apply_queues(&file)
            .with("dry_run", self.dry_run)
            .await?;
        if self.format.is_data() {
            return self.format.print(&applied);
        }
        applied.warnings.iter().for_each(|it| warn(it));
        if self.dry_run {
            tree::print_changes(&applied.before, &applied.after);
            say!("\nThis was a dry run: nothing has changed.");
        } else {
            say!("Applied the queues of {}", file.name);
        }
        Ok(())
    }
}

//! `muster node cheapest`.

use clap::Args;
use miette::Result;
use muster_api::client::Client;
use muster_model::time::Span;

use crate::listing::Format;
use crate::output::units::Detail;
use crate::output::{Table, row};

#[derive(Args)]
#[command(
    after_help = "Nodes with work that is not preemptible are left out. System jobs do not count."
)]
pub(crate) struct Cheapest {
    /// How many to list
    #[arg(short = 'n', long, default_value_t = 20)]
    count: usize,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Cheapest {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let mut costs = client.cheapest_nodes().await?;
        costs.truncate(self.count);
        if self.format.is_data() {
            return self.format.print(&costs);
        }
        let rows = costs.iter().map(|it| {
            let (id, age) = (it.id.to_string(), Span::seconds(it.mean_running_seconds));
            row![
                self.detail.id(&id),
                it.name,
                it.controllers,
                it.runs,
                format!("{:.2}", it.priority),
                age
            ]
        });
        Table::new("ID|Name|Controllers|Runs|Priority|Mean Running Time", rows)
            .print_or("No node can be vacated");
        Ok(())
    }
}

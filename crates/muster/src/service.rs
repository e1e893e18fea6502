//! `muster service`, and the checks of an allocation.

use std::collections::BTreeMap;

use clap::Subcommand;
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{CheckResult, ServiceList, ServiceRegistration};
use muster_model::time::{Span, Timestamp};

use crate::listing::{Format, Listing};
use crate::output::units::{Detail, date, host_and_port};
use crate::output::{Pairs, Table, row, say};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the services in the registry
    List(Format),
    /// List the instances of a service
    Info {
        /// The service's name
        name: String,
        #[command(flatten)]
        listing: Listing,
        #[command(flatten)]
        detail: Detail,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(format) => format.show(client.services(), print_names).await,
            Self::Info {
                name,
                listing,
                detail,
            } => {
                listing
                    .show(client.service(&name), |found| {
                        print_instances(&found, detail)
                    })
                    .await
            }
        }
    }
}

fn tags(tags: &[String]) -> String {
    format!("[{}]", tags.join(","))
}

fn print_names(lists: Vec<ServiceList>) {
    let rows = lists.iter().flat_map(|list| {
        let services = list.services.iter();
        services.map(|it| row![it.service_name, list.namespace, tags(&it.tags)])
    });
    Table::new("Service Name|Namespace|Tags", rows).print_or("No service registrations found");
}

fn print_instances(instances: &[ServiceRegistration], detail: Detail) {
    let rows = instances.iter().map(|it| {
        row![
            it.job_id,
            host_and_port(&it.address, it.port),
            tags(&it.tags),
            detail.id(&it.node_id),
            detail.id(&it.alloc_id),
            it.healthy
        ]
    });
    Table::new("Job ID|Address|Tags|Node ID|Alloc ID|Healthy", rows)
        .print_or("No service registrations found");
}

pub(crate) fn print_checks(checks: BTreeMap<String, CheckResult>) {
    say!("Status of {} service checks", checks.len());
    for check in checks.into_values() {
        say!("");
        Pairs::default()
            .with("Name", check.check)
            .with("Group", check.group)
            .optional("Task", Some(check.task).filter(|task| !task.is_empty()))
            .with("Service", check.service)
            .with("Status", check.status)
            .optional(
                "StatusCode",
                Some(check.status_code).filter(|code| *code != 0),
            )
            .with("Mode", check.mode)
            .with(
                "Timestamp",
                date(Timestamp::default() + Span::seconds(check.timestamp)),
            )
            .with("Output", check.output.trim_end())
            .print();
    }
}

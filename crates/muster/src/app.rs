//! `muster app`: the applications of Kubernetes pools.

use clap::{Args, Subcommand};
use miette::Result;
use muster_api::client::Client;
use muster_model::external::report::{AppReport, AppStatus};
use muster_model::queue::report::Blocker;

use crate::details::print_why;
use crate::listing::Format;
use crate::lookup;
use crate::output::units::date;
use crate::output::{Pairs, Table, heading, row, say};
use crate::tables::{self, amounts, app_queue, or_dash};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List applications, with their queues and what they use
    List {
        /// Those of this pool
        #[arg(long)]
        pool: Option<String>,
        /// Those of this queue, and of the queues below it
        #[arg(long)]
        queue: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show an application and its pods
    Status {
        #[command(flatten)]
        app: Named,
        #[command(flatten)]
        format: Format,
    },
    /// Say why an application waits, and what would let it start
    Why {
        #[command(flatten)]
        app: Named,
        #[command(flatten)]
        format: Format,
    },
    /// Delete all of an application's pods
    #[command(
        after_help = "A controller, such as a Deployment, will make new ones: delete that instead."
    )]
    Kill {
        /// The application's whole id
        app: String,
        /// Needed only if several pools have such an application
        #[arg(long)]
        pool: Option<String>,
    },
}

#[derive(Args)]
pub(crate) struct Named {
    /// The application's id, or a prefix of it
    app: String,
    /// Needed only if several pools have such an application
    #[arg(long)]
    pool: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List {
                pool,
                queue,
                format,
            } => {
                let call = client
                    .apps()
                    .optional("pool", pool)
                    .optional("queue", queue);
                let print = |apps: Vec<_>| tables::apps(&apps).print_or("No applications found");
                format.show(call, print).await
            }
            Self::Status { app, format } => {
                let app = lookup::app(client, &app.app, app.pool).await?;
                let call = client.app(&app.id).with("pool", &app.pool);
                format.show(call, |status| print(&status)).await
            }
            Self::Why { app, format } => {
                let app = lookup::app(client, &app.app, app.pool).await?;
                why(client, &app, &format).await
            }
            Self::Kill { app, pool } => {
                let app = client.kill_app(&app).optional("pool", pool).await?;
                say!("The pods of application {:?} are being deleted", app.id);
                Ok(())
            }
        }
    }
}

pub(crate) async fn why(client: &Client, app: &AppReport, format: &Format) -> Result<()> {
    let call = client.app_why(&app.id).with("pool", &app.pool);
    let subject = format!("Application {:?}", app.id);
    format.show(call, |why| print_why(&subject, &why)).await
}

fn print(AppStatus { app, tasks, why }: &AppStatus) {
    let is_waiting = why.blocker != Blocker::Nothing;
    Pairs::default()
        .with("ID", &app.id)
        .with("Pool", &app.pool)
        .with("Namespace", &app.namespace)
        .with("Queue", app_queue(app))
        .with("User", &app.user)
        .with("State", &app.state)
        .with("Created", date(app.create_time))
        .with("Used", amounts(&app.used))
        .with("Asks", amounts(&app.asks))
        .optional("Blocked by", is_waiting.then_some(&why.reason))
        .optional("To start it", Some(&why.remedy).filter(|it| !it.is_empty()))
        .print();
    heading("Pods");
    let rows = tasks.iter().map(|it| {
        let gang = if it.placeholder {
            "placeholder"
        } else {
            &it.gang
        };
        let name = match it.namespace == app.namespace {
            true => it.name.clone(),
            false => format!("{}/{}", it.namespace, it.name),
        };
        let (node, reason) = (or_dash(&it.node), or_dash(&it.reason));
        row![
            name,
            it.state,
            node,
            it.priority,
            or_dash(gang),
            amounts(&it.request),
            reason
        ]
    });
    Table::new("Name|State|Node|Priority|Gang|Request|Reason", rows)
        .only_if(
            tasks.iter().any(|it| it.placeholder || !it.gang.is_empty()),
            "Gang",
        )
        .only_if(tasks.iter().any(|it| !it.reason.is_empty()), "Reason")
        .print_or("None");
    let unlisted = ((app.running + app.waiting) as usize).saturating_sub(tasks.len());
    if unlisted > 0 {
        say!("... and {unlisted} more");
    }
}

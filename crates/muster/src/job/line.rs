//! `muster job why`, `job move` and `job priority`: a job's place in line.

use clap::{ArgGroup, Args};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{MoveRequest, PriorityRequest};

use crate::listing::Format;
use crate::output::say;
use crate::{details, lookup};

#[derive(Args)]
pub(crate) struct Why {
    /// The job's id, or a prefix of it
    job: String,
    #[command(flatten)]
    format: Format,
}

impl Why {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (client, job) = match lookup::job(client, &self.job).await {
            Ok(found) => found,
            // `queue status` lists applications among the jobs.
            Err(error) => match lookup::app(client, &self.job, None).await {
                Ok(app) => return crate::app::why(client, &app, &self.format).await,
                Err(_) => return Err(error),
            },
        };
        let subject = format!("Job {:?}", job.id());
        self.format
            .show(client.why(job.id()), |why| {
                details::print_why(&subject, &why)
            })
            .await
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("place").required(true)), after_help = "The job takes the priority of the place that it moves to.")]
pub(crate) struct Move {
    /// The job's id, or a prefix of it
    job: String,
    /// Put it just before this job, which waits in the same queue
    #[arg(long, value_name = "OTHER", group = "place")]
    before: Option<String>,
    /// Put it at the head of its queue
    #[arg(long, group = "place")]
    first: bool,
}

impl Move {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (client, job) = lookup::job(client, &self.job).await?;
        let (before, place) = match &self.before {
            Some(prefix) => {
                let other = lookup::job(&client, prefix).await?.1.id().to_owned();
                (other.clone(), format!("just before {other:?}"))
            }
            None => (String::new(), "first in its queue".to_owned()),
        };
        client
            .move_job(
                job.id(),
                &MoveRequest {
                    before,
                    first: self.first,
                },
            )
            .await?;
        say!("Job {:?} is now {place}", job.id());
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct Priority {
    /// The job's id, or a prefix of it
    job: String,
    /// It holds until the job's next version
    priority: i32,
}

impl Priority {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let ((client, job), priority) = (lookup::job(client, &self.job).await?, self.priority);
        client
            .set_priority(job.id(), &PriorityRequest { priority })
            .await?;
        say!("Job {:?} now has priority {priority}", job.id());
        Ok(())
    }
}

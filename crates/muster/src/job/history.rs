//! A job's versions: `muster job inspect`, `history`, `tag` and `scaling-events`.

use std::cmp::Reverse;

use clap::{Args, Subcommand};
use miette::{Result, WrapErr, bail, miette};
use muster_api::client::Client;
use muster_api::view::{ScaleStatus, Submission, TagRequest};
use muster_model::job::Job;

use super::diff;
use crate::listing::Format;
use crate::output::units::{Detail, date};
use crate::output::{self, Pairs, Table, row, say};
use crate::{job_file, lookup};

#[derive(Args)]
#[command(
    after_help = "`muster job run` takes the output back. -json leaves out the {\"Job\": ...} around the job."
)]
pub(crate) struct Inspect {
    /// The job's id, or a prefix of it
    job: String,
    /// This version, rather than the latest
    #[arg(long, value_name = "NUMBER")]
    version: Option<u64>,
    #[command(flatten)]
    format: Format,
    /// Print the file that was submitted
    #[arg(long, conflicts_with = "json")]
    hcl: bool,
    /// With -hcl, print the variables that it was given too, to standard error
    #[arg(long, requires = "hcl")]
    with_vars: bool,
}

impl Inspect {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (client, mut job) = lookup::job(client, &self.job).await?;
        if let Some(wanted) = self.version {
            let versions = client.job_versions(job.id()).await?.versions;
            let found = versions
                .into_iter()
                .find(|version| version.version() == wanted);
            job = found.ok_or_else(|| miette!("job {:?} has no version {wanted}", job.id()))?;
        }
        if self.format.is_data() {
            return self.format.print(&job);
        } else if !self.hcl {
            return job_file::print_wrapped(&job);
        }
        let submission = client
            .job_submission(job.id())
            .with("version", job.version())
            .await;
        let submission = submission.wrap_err("the job's file is not available")?;
        output::write(submission.source.as_bytes());
        if self.with_vars {
            print_variables(&submission);
        }
        Ok(())
    }
}

fn print_variables(submission: &Submission) {
    let flags = submission.variable_flags.iter();
    let flags: String = flags
        .map(|(name, value)| format!("-var {name}={value:?}\n"))
        .collect();
    let text = format!("\n{flags}{}\n", submission.variables.trim_end());
    output::write_to_stderr(output::printable(&text).as_bytes());
}

#[derive(Args)]
pub(crate) struct History {
    /// The job's id, or a prefix of it
    job: String,
    /// Show what each version changed
    #[arg(short = 'p')]
    diffs: bool,
    /// With -p, compare each version with this one
    #[arg(long, value_name = "NUMBER", requires = "diffs")]
    diff_version: Option<u64>,
    /// With -p, compare each version with the one that has this tag
    #[arg(
        long,
        value_name = "TAG",
        requires = "diffs",
        conflicts_with = "diff_version"
    )]
    diff_tag: Option<String>,
    /// Print each version whole
    #[arg(long, conflicts_with = "diffs")]
    full: bool,
    /// Only this version
    #[arg(long, value_name = "NUMBER")]
    version: Option<u64>,
    #[command(flatten)]
    format: Format,
}

impl History {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (client, job) = lookup::job(client, &self.job).await?;
        let call = client.job_versions(job.id()).with("diffs", self.diffs);
        let call = call.optional("diff_version", self.diff_version);
        let history = call.optional("diff_tag", self.diff_tag).await?;
        let wanted =
            |(_, job): &(usize, &Job)| self.version.is_none_or(|only| only == job.version());
        let shown: Vec<_> = history.versions.iter().enumerate().filter(wanted).collect();
        match (shown.as_slice(), self.version) {
            ([], Some(missing)) => bail!("job {:?} has no version {missing}", job.id()),
            ([(_, only)], Some(_)) if self.format.is_data() => return self.format.print(only),
            _ if self.format.is_data() => return self.format.print(&history.versions),
            _ => {}
        }
        for (position, version) in shown {
            print_version(version);
            if self.full {
                output::json(version)?;
            } else if let Some(changes) = history.diffs.get(position) {
                diff::print(changes, false);
            }
            say!();
        }
        Ok(())
    }
}

fn print_version(job: &Job) {
    let tag = job.version_tag.as_ref();
    Pairs::default()
        .with("Version", job.version())
        .with("Stable", job.stable())
        .with("Submit Date", date(job.submit_time()))
        .optional("Tag Name", tag.map(|tag| &tag.name))
        .optional("Tag Description", tag.map(|tag| &tag.description))
        .print();
}

#[derive(Subcommand)]
pub(crate) enum Tag {
    /// Tag a version
    Apply {
        #[command(flatten)]
        tag: TagName,
        /// This version, rather than the latest
        #[arg(long, value_name = "NUMBER")]
        version: Option<u64>,
        /// What the version is
        #[arg(long, default_value = "", hide_default_value = true)]
        description: String,
    },
    /// Remove a tag
    Unset(TagName),
}

#[derive(Args)]
pub(crate) struct TagName {
    /// The job's id, or a prefix of it
    job: String,
    /// The tag
    #[arg(long)]
    name: String,
}

impl Tag {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Apply {
                tag,
                version,
                description,
            } => {
                let (client, job) = lookup::job(client, &tag.job).await?;
                let number = version.unwrap_or(job.version());
                let request = TagRequest {
                    version: Some(number),
                    description,
                };
                client.tag(job.id(), &tag.name, &request).await?;
                say!("Job version {number} tagged with name {:?}", tag.name);
            }
            Self::Unset(tag) => {
                let (client, job) = lookup::job(client, &tag.job).await?;
                client.untag(job.id(), &tag.name).await?;
                say!("Removed tag {:?} from job {:?}", tag.name, job.id());
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct ScalingEvents {
    /// The job's id, or a prefix of it
    job: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    detail: Detail,
}

impl ScalingEvents {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (client, job) = lookup::job(client, &self.job).await?;
        let print = |status| scaling_table(&status, self.detail).print_or("No events found");
        self.format.show(client.scale_status(job.id()), print).await
    }
}

fn scaling_table(status: &ScaleStatus, detail: Detail) -> Table {
    let mut events = Vec::new();
    for (name, group) in &status.task_groups {
        events.extend(group.events.iter().map(|event| (name, event)));
    }
    events.sort_by_key(|(_, event)| Reverse(event.time));
    let rows = events.into_iter().map(|(group, event)| {
        let count = event
            .count
            .map(|count| count.to_string())
            .unwrap_or_default();
        let eval = event.eval_id.as_deref().unwrap_or_default();
        row![
            group,
            count,
            event.previous_count,
            event.error,
            event.message,
            eval,
            date(event.time)
        ]
    });
    Table::new(
        "Task Group|Count|PrevCount|Error|Message|Eval ID|Date",
        rows,
    )
    .only_if(detail.verbose, "Error|Message|Eval ID")
}

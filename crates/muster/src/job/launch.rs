//! Jobs that start other jobs: `muster job dispatch` and `muster job periodic`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, Subcommand};
use miette::{IntoDiagnostic, Result, WrapErr, bail};
use muster_api::client::Client;
use muster_api::view::DispatchRequest;

use crate::flags::assignment;
use crate::lookup;
use crate::monitor::Monitor;
use crate::output::Pairs;

/// Only keeps an endless input out of memory. The server's limit is far lower.
const MAX_PAYLOAD_BYTES: u64 = 16 << 20;

#[derive(Args)]
#[command(after_help = "Example:\n  muster job dispatch -meta size=large resize photo.json")]
pub(crate) struct Dispatch {
    /// The parameterized job's id, or a prefix of it
    job: String,
    /// A file with the payload, or - for standard input
    payload: Option<PathBuf>,
    /// Set a meta key; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    meta: Vec<(String, String)>,
    /// Start nothing if an instance was already dispatched with this token
    #[arg(long, value_name = "TOKEN")]
    idempotency_token: Option<String>,
    /// Text to put into the instance's id
    #[arg(long, value_name = "TEXT")]
    id_prefix_template: Option<String>,
    /// The instance's priority, if not the job's
    #[arg(long)]
    priority: Option<i32>,
    #[command(flatten)]
    monitor: Monitor,
}

impl Dispatch {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let payload = self.payload.as_deref().map(read_payload).transpose()?;
        let (client, job) = lookup::parent_job(client, &self.job).await?;
        let request = DispatchRequest {
            job_id: job.id().into(),
            payload: BASE64_STANDARD.encode(payload.unwrap_or_default()),
            meta: self.meta.into_iter().collect(),
            id_prefix_template: self.id_prefix_template.unwrap_or_default(),
            priority: self.priority.unwrap_or(0),
            ..DispatchRequest::default()
        };
        let call = client.dispatch(job.id(), &request);
        let response = call
            .optional("idempotency_token", self.idempotency_token)
            .await?;
        Pairs::default()
            .with("Dispatched Job ID", &response.dispatched_job_id)
            .optional(
                "Evaluation ID",
                Some(self.monitor.detail.id(&response.eval_id)),
            )
            .print();
        if self.monitor.detach {
            return Ok(ExitCode::SUCCESS);
        }
        self.monitor.follow(&client, &response.eval_id).await
    }
}

fn read_payload(path: &Path) -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    let mut read = |from: &mut dyn Read| from.take(MAX_PAYLOAD_BYTES + 1).read_to_end(&mut payload);
    let length = if path == "-" {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    let context = || format!("cannot read the payload from {}", path.display());
    if length.into_diagnostic().wrap_err_with(context)? as u64 > MAX_PAYLOAD_BYTES {
        bail!("{}: it is longer than {MAX_PAYLOAD_BYTES} bytes", context());
    }
    Ok(payload)
}

#[derive(Subcommand)]
pub(crate) enum Periodic {
    /// Launch it now, whatever its schedule says
    Force {
        /// The job's id, or a prefix of it
        job: String,
        #[command(flatten)]
        monitor: Monitor,
    },
}

impl Periodic {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let Self::Force { job, monitor } = self;
        let (client, job) = lookup::parent_job(client, &job).await?;
        let response = client.force_periodic(job.id()).await?;
        monitor.follow(&client, &response.eval_id).await
    }
}

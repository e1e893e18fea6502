//! `muster operator api`.

use std::io::{self, IsTerminal, Read};
use std::process::ExitCode;

use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use clap::Args;
use miette::{IntoDiagnostic, Result, bail, miette};
use muster_api::client::{Call, Client};

use crate::output;

const MAX_BODY_BYTES: u64 = 256 << 20;

#[derive(Args)]
#[command(after_help = "Examples:
  muster operator api '/v1/jobs?pretty'
  muster job run -output web.nomad.hcl | muster operator api /v1/jobs")]
pub(crate) struct Api {
    /// The path and query, such as /v1/jobs?prefix=web
    path: String,
    /// The method [default: POST if standard input has a body, and otherwise GET]
    #[arg(short = 'X', value_name = "METHOD")]
    method: Option<Method>,
    /// A header, as 'Name: value'; may be repeated
    #[arg(short = 'H', value_name = "HEADER")]
    headers: Vec<String>,
    /// List only what matches, as in 'Status == "running"'
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    /// Print the answer's status and headers to standard error
    #[arg(long)]
    verbose: bool,
}

impl Api {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        // The token and the certificate are for the agent's address, and go nowhere else.
        let target = self
            .path
            .strip_prefix(client.address())
            .unwrap_or(&self.path);
        if !target.starts_with('/') {
            bail!(
                help = "name another agent with -address",
                "the path must start with /, as /v1/jobs does"
            );
        }
        let headers = self.headers.iter().map(|line| header(line));
        let headers = headers.collect::<Result<HeaderMap>>()?;
        let body = match self.method {
            Some(Method::GET) => Vec::new(),
            _ => piped_body()?,
        };
        let usual = if body.is_empty() {
            Method::GET
        } else {
            Method::POST
        };
        let call = Call::<()>::to_target(client, self.method.unwrap_or(usual), target);
        let answer = call
            .optional("filter", self.filter)
            .exchange(headers, body)
            .await?;
        let (head, mut chunks) = answer.into_parts();
        if self.verbose {
            let mut text = format!("< {}\n", head.status);
            for (name, value) in &head.headers {
                text += &format!("< {name}: {}\n", String::from_utf8_lossy(value.as_bytes()));
            }
            output::write_to_stderr(output::printable(&text).as_bytes());
        }
        while let Some(chunk) = chunks.next().await? {
            output::write(&chunk);
        }
        if head.status.is_success() {
            return Ok(ExitCode::SUCCESS);
        }
        output::write_to_stderr(b"\n");
        bail!("the agent answered {}", head.status)
    }
}

/// The error does not quote the header, which may hold a token.
fn header(line: &str) -> Result<(HeaderName, HeaderValue)> {
    let parsed = line
        .split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    parsed.ok_or_else(|| miette!("write each -H as 'Name: value', on one line"))
}

fn piped_body() -> Result<Vec<u8>> {
    let mut body = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin()
            .take(MAX_BODY_BYTES + 1)
            .read_to_end(&mut body)
            .into_diagnostic()?;
    }
    if body.len() as u64 > MAX_BODY_BYTES {
        bail!("the body is longer than {} MiB", MAX_BODY_BYTES >> 20);
    }
    Ok(body)
}

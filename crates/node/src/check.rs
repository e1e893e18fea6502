//! Running one service check, again and again.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use futures::StreamExt;
use muster_model::job::Check;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use url::Url;

use crate::driver::Process;
use crate::web::{self, Trust};

const MAX_OUTPUT_BYTES: usize = 3 << 10;
/// Until a check first passes it is also tried between its intervals, after pauses that double from this.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A script that exits with this is only warning.
const WARNING_CODE: i32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Passing,
    Warning,
    Critical,
}

#[derive(Clone)]
pub(crate) struct Finding {
    pub(crate) verdict: Verdict,
    pub(crate) status_code: u16,
    pub(crate) output: String,
}

impl Finding {
    fn new(verdict: Verdict, output: impl Into<String>) -> Self {
        Self {
            verdict,
            status_code: 0,
            output: output.into(),
        }
    }
}

pub(crate) struct Probe {
    /// With its `${…}` filled in.
    pub(crate) check: Check,
    /// `host:port`, or why there is none.
    pub(crate) address: Result<String, String>,
    /// Where a script runs.
    pub(crate) process: Option<Arc<dyn Process>>,
}

impl Probe {
    /// `tell` also hears whether the try was one of those at the check's interval.
    pub(crate) async fn repeat<F: Future<Output = ()>>(self, tell: impl Fn(Finding, bool) -> F) {
        let (mut due, mut pause) = (Instant::now(), Some(FIRST_PAUSE));
        loop {
            let is_regular = Instant::now() >= due;
            if is_regular {
                due = Instant::now() + self.check.interval.to_duration();
            }
            let finding = self
                .once()
                .await
                .unwrap_or_else(|problem| Finding::new(Verdict::Critical, problem));
            pause = pause.filter(|_| finding.verdict != Verdict::Passing);
            tell(finding, is_regular).await;
            sleep_until(pause.map_or(due, |pause| due.min(Instant::now() + pause))).await;
            pause = pause
                .map(|pause| pause * 2)
                .filter(|pause| *pause < self.check.interval.to_duration());
        }
    }

    async fn once(&self) -> Result<Finding, String> {
        let limit = self.check.timeout;
        let late = |_| format!("there was no answer within {limit}");
        match self.check.kind.to_lowercase().as_str() {
            "script" => self.script().await,
            "http" => timeout(limit.to_duration(), self.http())
                .await
                .map_err(late)?,
            "tcp" => timeout(limit.to_duration(), self.tcp())
                .await
                .map_err(late)?,
            other => Err(format!("muster cannot run a check of type {other:?}")),
        }
    }

    async fn tcp(&self) -> Result<Finding, String> {
        let address = self.address.as_ref()?;
        let connected = TcpStream::connect(address).await;
        connected.map_err(|error| format!("cannot connect to {address}: {error}"))?;
        Ok(Finding::new(Verdict::Passing, "tcp ok"))
    }

    /// A redirect passes, and is not followed.
    async fn http(&self) -> Result<Finding, String> {
        let check = &self.check;
        let scheme = if check.protocol.is_empty() {
            "http"
        } else {
            &check.protocol
        };
        let url = format!(
            "{scheme}://{}/{}",
            self.address.as_ref()?,
            check.path.strip_prefix('/').unwrap_or(&check.path)
        );
        let url =
            Url::parse(&url).map_err(|error| format!("the check's URL is not valid: {error}"))?;
        let mut request = Request::builder();
        if !check.method.is_empty() {
            request = request.method(check.method.to_uppercase().as_str());
        }
        for (name, values) in &check.header {
            request = values
                .iter()
                .fold(request, |request, value| request.header(name, value));
        }
        let request = request.body(Body::from(check.body.clone()));
        let request =
            request.map_err(|error| format!("the check's request is not valid: {error}"))?;
        let trust = Trust {
            skip_verification: check.tls_skip_verify,
            server_name: Some(check.tls_server_name.as_str()).filter(|name| !name.is_empty()),
        };
        let response = web::send(&url, request, trust).await?;
        let status = response.status();
        let finding = match status {
            _ if status.is_success() || status.is_redirection() => {
                Finding::new(Verdict::Passing, "http ok")
            }
            StatusCode::TOO_MANY_REQUESTS => {
                Finding::new(Verdict::Warning, beginning(response.into_body()).await)
            }
            _ => Finding::new(Verdict::Critical, beginning(response.into_body()).await),
        };
        Ok(Finding {
            status_code: status.as_u16(),
            ..finding
        })
    }

    async fn script(&self) -> Result<Finding, String> {
        let process = self
            .process
            .as_ref()
            .ok_or("the check's task is not running")?;
        let words = [&self.check.command]
            .into_iter()
            .chain(&self.check.args)
            .cloned();
        let output = process
            .run(words.collect(), self.check.timeout.to_duration())
            .await?;
        let verdict = match output.code {
            0 => Verdict::Passing,
            WARNING_CODE => Verdict::Warning,
            _ => Verdict::Critical,
        };
        Ok(Finding::new(verdict, output.text))
    }
}

async fn beginning(body: Body) -> String {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::<u8>::new());
    while bytes.len() < MAX_OUTPUT_BYTES
        && let Some(Ok(chunk)) = chunks.next().await
    {
        bytes.extend(chunk.iter().take(MAX_OUTPUT_BYTES - bytes.len()));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

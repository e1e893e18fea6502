//! `muster operator debug`: an archive of the cluster's state and logs, without secrets.

mod contents;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use miette::{IntoDiagnostic, Result, miette};
use muster_api::client::{self, Call, Client};
use muster_model::time::Span;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::agent_log::{LEVELS, next_lines};
use crate::lookup;
use crate::output::units::{counted, parse_span, roughly};
use crate::output::{self, say};
use crate::signals::Signals;

const MAX_LOG_BYTES: usize = 16 << 20;

#[derive(Args)]
pub(crate) struct Capture {
    /// How long to follow the logs. Ctrl-C ends that early, and still writes the archive
    #[arg(long, default_value = "5m", value_parser = parse_span)]
    duration: Span,
    /// How often to read the state
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_span)]
    interval: Span,
    /// The finest level of the logs
    #[arg(long, value_name = "LEVEL", default_value = "debug", value_parser = LEVELS, ignore_case = true)]
    log_level: String,
    /// The nodes whose logs to follow, with commas between
    #[arg(
        long,
        value_name = "NODES",
        default_value = "all",
        value_delimiter = ','
    )]
    node_id: Vec<String>,
    /// How many nodes `all` takes at most; 0 for no limit
    #[arg(long, value_name = "COUNT", default_value = "10")]
    max_nodes: usize,
    /// The servers whose logs to follow: names or `leader`, with commas between
    #[arg(
        long,
        value_name = "SERVERS",
        default_value = "all",
        value_delimiter = ','
    )]
    server_id: Vec<String>,
    /// Let any server answer, as is needed while there is no leader
    #[arg(long)]
    stale: bool,
    /// The directory to put the archive in
    #[arg(long, value_name = "DIR", default_value = ".")]
    output: PathBuf,
}

/// Whose log is followed.
struct Agent {
    /// `node` or `server`.
    role: &'static str,
    id: String,
}

impl Capture {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let client = &client.in_namespace("*");
        // It needs neither a token nor a leader, so it fails only if no agent answers.
        if let Err(error) = client.leader().await
            && !matches!(error, client::Error::Refused { .. })
        {
            return Err(error.into());
        }
        let unwritable =
            |error: io::Error| miette!("cannot write to {}: {error}", self.output.display());
        let mut archive = Archive::create(&self.output).map_err(unwritable)?;
        let agents = self.agents(client, &mut archive.problems).await?;
        let mut signals = Signals::listen().into_diagnostic()?;
        say!(
            "Capturing the state, and the logs of {}, for {}",
            counted(agents.len(), "agent"),
            roughly(self.duration)
        );

        let end = CancellationToken::new();
        let states = async {
            let outcome = tokio::select! {
                outcome = self.capture_states(client, &mut archive) => outcome,
                _ = signals.next() => Ok(()),
            };
            end.cancel();
            outcome
        };
        let logs = join_all(agents.iter().map(|agent| self.follow(client, agent, &end)));
        let (logs, outcome) = tokio::join!(logs, states);
        outcome.map_err(unwritable)?;
        for (agent, (log, problem)) in agents.iter().zip(logs) {
            let name = format!("logs/{}-{}.log", agent.role, file_name(&agent.id));
            archive
                .problems
                .extend(problem.map(|problem| format!("{name}: {problem}")));
            archive.add(&name, &log).map_err(unwritable)?;
        }
        if let Some(first) = archive.problems.first() {
            let count = counted(archive.problems.len(), "part");
            output::warn(&format!(
                "{count} could not be read; errors.txt lists them. The first: {first}"
            ));
        }
        say!(
            "Created debug archive: {}",
            archive.finish(&self.output).map_err(unwritable)?.display()
        );
        Ok(())
    }

    fn read(&self, client: &Client, path: &str) -> Call<Value> {
        let segments: Vec<_> = path.split('/').collect();
        client
            .get(&segments)
            .optional("stale", self.stale.then_some(true))
    }

    async fn agents(&self, client: &Client, problems: &mut Vec<String>) -> Result<Vec<Agent>> {
        let mut noted = |answer: Result<Value, client::Error>| {
            let answer =
                answer.inspect_err(|error| problems.push(format!("listing the agents: {error}")));
            answer.unwrap_or_default()
        };
        let names = |list: &Value, key: &str, status: &str| -> Vec<String> {
            let rows = list.as_array().into_iter().flatten();
            // A batch system's machine runs no agent.
            let rows = rows.filter(|row| {
                row["Status"] == status && row["NodeClass"] != "slurm" && row["NodeClass"] != "pbs"
            });
            rows.filter_map(|row| Some(row[key].as_str()?.to_owned()))
                .collect()
        };
        let mut servers = self.server_id.clone();
        if servers == ["all"] {
            servers = names(
                &noted(self.read(client, "agent/members").await)["Members"],
                "Name",
                "alive",
            );
        }
        let mut nodes = Vec::new();
        if self.node_id == ["all"] {
            nodes = names(&noted(self.read(client, "nodes").await), "ID", "ready");
            if self.max_nodes > 0 {
                nodes.truncate(self.max_nodes);
            }
        } else {
            for prefix in &self.node_id {
                nodes.push(lookup::node(client, prefix).await?.id);
            }
        }
        let servers = servers.into_iter().map(|id| Agent { role: "server", id });
        Ok(servers
            .chain(nodes.into_iter().map(|id| Agent { role: "node", id }))
            .collect())
    }

    /// Takes the whole duration.
    async fn capture_states(&self, client: &Client, archive: &mut Archive) -> io::Result<()> {
        let end = Instant::now() + self.duration.to_duration();
        self.capture(client, archive, "cluster", &contents::CLUSTER)
            .await?;
        for number in 0_u64.. {
            let next = Instant::now() + self.interval.to_duration();
            self.capture(
                client,
                archive,
                &format!("interval/{number:04}"),
                &contents::STATE,
            )
            .await?;
            sleep_until(next.min(end)).await;
            if Instant::now() >= end {
                break;
            }
        }
        Ok(())
    }

    async fn capture(
        &self,
        client: &Client,
        archive: &mut Archive,
        directory: &str,
        paths: &[&str],
    ) -> io::Result<()> {
        let answers = join_all(
            paths
                .iter()
                .map(|path| self.read(client, path).into_future()),
        );
        for (path, answer) in paths.iter().zip(answers.await) {
            let name = format!("{directory}/{}.json", file_name(path));
            // A report of bad health comes with a status of failure.
            let answer = answer.or_else(|error| match &error {
                client::Error::Refused { message, .. } if path.ends_with("/health") => {
                    serde_json::from_str(message).map_err(|_| error)
                }
                _ => Err(error),
            });
            match answer {
                Ok(mut value) => {
                    contents::remove_secrets(&mut value);
                    archive.add(&name, format!("{value:#}\n").as_bytes())?;
                }
                Err(error) => archive.problems.push(format!("{name}: {error}")),
            }
        }
        Ok(())
    }

    /// An agent's log until `end`, and why it was cut short if it was.
    async fn follow(
        &self,
        client: &Client,
        agent: &Agent,
        end: &CancellationToken,
    ) -> (Vec<u8>, Option<miette::Report>) {
        let call = client.agent_log().with("log_level", &self.log_level);
        let call = call.with(&format!("{}_id", agent.role), &agent.id);
        let mut log = Vec::new();
        let copy = async {
            let mut frames = call.stream().await?.documents();
            while let Some(lines) = next_lines(&mut frames).await? {
                if log.len() + lines.len() > MAX_LOG_BYTES {
                    return Ok(miette!("the log was cut at {} MiB", MAX_LOG_BYTES >> 20));
                }
                log.extend(lines);
            }
            Ok(miette!("the agent ended the stream"))
        };
        let outcome: Option<Result<_>> = end.run_until_cancelled(copy).await;
        (log, outcome.map(|(Ok(problem) | Err(problem))| problem))
    }
}

/// A server's name must not lead out of the archive's directory.
fn file_name(text: &str) -> String {
    text.replace(
        |next: char| !next.is_ascii_alphanumeric() && next != '.',
        "-",
    )
}

/// It gets its name only once it is whole, and only its owner can read it.
struct Archive {
    name: String,
    file: NamedTempFile,
    entries: tar::Builder<GzEncoder<File>>,
    problems: Vec<String>,
}

impl Archive {
    fn create(directory: &Path) -> io::Result<Self> {
        let file = NamedTempFile::new_in(directory)?;
        Ok(Self {
            name: format!(
                "muster-debug-{}",
                jiff::Timestamp::now().strftime("%Y-%m-%d-%H%M%S%.3fZ")
            ),
            entries: tar::Builder::new(GzEncoder::new(file.reopen()?, Compression::default())),
            file,
            problems: Vec::new(),
        })
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        self.entries
            .append_data(&mut header, format!("{}/{name}", self.name), bytes)
    }

    fn finish(mut self, directory: &Path) -> io::Result<PathBuf> {
        let problems: String = self
            .problems
            .iter()
            .flat_map(|problem| [problem.as_str(), "\n"])
            .collect();
        self.add("errors.txt", problems.as_bytes())?;
        self.entries.into_inner()?.finish()?.sync_all()?;
        let path = directory.join(format!("{}.tar.gz", self.name));
        self.file.persist_noclobber(&path)?;
        Ok(path)
    }
}

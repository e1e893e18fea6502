//! Commands about the cluster as a whole: `operator`, `system` and `event`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use miette::{Result, bail};
use muster_api::client::Client;
use muster_api::view::SchedulerConfigResponse;
use muster_model::Index;
use muster_model::scheduler_config::Algorithm;

use crate::listing::Format;
use crate::output::{self, Pairs, say};
use crate::rebalance;

#[derive(Subcommand)]
pub(crate) enum Operator {
    /// Read or change the scheduler's settings
    #[command(subcommand)]
    Scheduler(Scheduler),
    /// Plan moves of preemptible work that make room, empty nodes or restore spreads, and make them
    Rebalance(rebalance::Rebalance),
    /// List or remove the servers that share the log, choose the leader, or recover from losing most of them
    #[command(subcommand)]
    Raft(crate::servers::Raft),
    /// See whether the servers are healthy, and how many may fail
    #[command(subcommand)]
    Autopilot(crate::autopilot::Command),
    /// Manage the keys that sign tasks' identities
    #[command(subcommand)]
    Root(crate::keyring::Root),
    /// Save, inspect or restore a backup of the whole state
    #[command(subcommand)]
    Snapshot(crate::snapshot::Command),
    /// Send any request to the API, with your address, token and certificates
    Api(crate::raw_request::Api),
    /// Write an archive of the cluster's state and logs, without secrets, for a bug report
    Debug(crate::debug_bundle::Capture),
    /// Print the agent's metrics
    Metrics(Metrics),
}

#[derive(Subcommand)]
pub(crate) enum Scheduler {
    /// Show the scheduler's settings
    GetConfig(Format),
    /// Change the named settings, and keep the rest
    #[command(
        after_help = "Example:\n  muster operator scheduler set-config -preempt-service-scheduler=true"
    )]
    SetConfig(Settings),
}

#[derive(Args)]
#[command(mut_args = |flag| if flag.get_value_names().is_some_and(|names| names == ["BOOL"]) {
    crate::flags::optional_bool(flag)
} else {
    flag
})]
pub(crate) struct Settings {
    /// Change them only if this is still their modify index
    #[arg(long, value_name = "INDEX")]
    check_index: Option<Index>,
    /// binpack fills nodes; spread prefers the emptiest
    #[arg(long, value_name = "NAME", value_parser = |word: &str| Algorithm::from_word(word).ok_or("write binpack or spread"))]
    scheduler_algorithm: Option<Algorithm>,
    /// Let tasks use memory up to their memory_max
    #[arg(long, value_name = "BOOL")]
    memory_oversubscription: Option<bool>,
    /// Refuse new and changed jobs
    #[arg(long, value_name = "BOOL")]
    reject_job_registration: Option<bool>,
    /// Leave evaluations pending
    #[arg(long, value_name = "BOOL")]
    pause_eval_broker: Option<bool>,
    /// Let service jobs evict work of lower priority
    #[arg(long, value_name = "BOOL")]
    preempt_service_scheduler: Option<bool>,
    /// Let batch jobs evict work of lower priority
    #[arg(long, value_name = "BOOL")]
    preempt_batch_scheduler: Option<bool>,
    /// Let system jobs evict work of lower priority
    #[arg(long, value_name = "BOOL")]
    preempt_system_scheduler: Option<bool>,
    /// Let sysbatch jobs evict work of lower priority
    #[arg(long, value_name = "BOOL")]
    preempt_sysbatch_scheduler: Option<bool>,
    /// Take out nodes and GPUs on which work fails that succeeds elsewhere
    #[arg(long, value_name = "BOOL")]
    quarantine: Option<bool>,
    /// What the leader rebalances for by itself, with commas between
    #[arg(long, value_name = "GOALS", value_delimiter = ',')]
    rebalance: Option<Vec<rebalance::Goal>>,
}

impl Operator {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        let outcome = match self {
            Self::Autopilot(command) => return command.run(client).await,
            Self::Scheduler(Scheduler::GetConfig(format)) => {
                format.show(client.scheduler_config(), print_config).await
            }
            Self::Scheduler(Scheduler::SetConfig(settings)) => settings.apply(client).await,
            Self::Api(request) => return request.run(client).await,
            Self::Debug(capture) => capture.run(client).await,
            Self::Metrics(metrics) => metrics.run(client).await,
            Self::Rebalance(command) => command.run(client).await,
            Self::Raft(command) => command.run(client).await,
            Self::Root(command) => command.run(client).await,
            Self::Snapshot(command) => command.run(client).await,
        };
        outcome.map(|()| ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub(crate) struct Metrics {
    /// Print Prometheus's text instead of JSON
    #[arg(long = "format", value_name = "FORMAT", value_parser = ["prometheus"], conflicts_with_all = ["json", "template"])]
    exposition: Option<String>,
    /// Accepted for Nomad's sake: JSON is always indented
    #[arg(long, hide = true)]
    pretty: bool,
    #[command(flatten)]
    format: Format,
}

impl Metrics {
    async fn run(self, client: &Client) -> Result<()> {
        let Some(exposition) = self.exposition else {
            return self.format.print(&client.metrics().await?);
        };
        let mut chunks = client.metrics().with("format", exposition).stream().await?;
        while let Some(chunk) = chunks.next().await? {
            output::write(&chunk);
        }
        Ok(())
    }
}

fn print_config(response: SchedulerConfigResponse) {
    let config = response.scheduler_config;
    let preemption = config.preemption_config;
    Pairs::default()
        .with("Scheduler Algorithm", config.scheduler_algorithm)
        .with(
            "Memory Oversubscription",
            config.memory_oversubscription_enabled,
        )
        .with("Reject Job Registration", config.reject_job_registration)
        .with("Pause Eval Broker", config.pause_eval_broker)
        .with(
            "Preemption System Scheduler",
            preemption.system_scheduler_enabled,
        )
        .with(
            "Preemption Service Scheduler",
            preemption.service_scheduler_enabled,
        )
        .with(
            "Preemption Batch Scheduler",
            preemption.batch_scheduler_enabled,
        )
        .with(
            "Preemption SysBatch Scheduler",
            preemption.sys_batch_scheduler_enabled,
        )
        .with("Quarantine", !config.quarantine_disabled)
        .with("Rebalance", rebalance::describe(config.rebalance_goals))
        .with("Modify Index", config.modify_index)
        .print();
}

impl Settings {
    async fn apply(self, client: &Client) -> Result<()> {
        let mut config = client.scheduler_config().await?.scheduler_config;
        config.scheduler_algorithm = self
            .scheduler_algorithm
            .unwrap_or(config.scheduler_algorithm);
        config.quarantine_disabled = self
            .quarantine
            .map_or(config.quarantine_disabled, |is_on| !is_on);
        config.rebalance_goals =
            (self.rebalance.as_deref()).map_or(config.rebalance_goals, rebalance::goals);
        let preemption = &mut config.preemption_config;
        for (given, setting) in [
            (
                self.memory_oversubscription,
                &mut config.memory_oversubscription_enabled,
            ),
            (
                self.reject_job_registration,
                &mut config.reject_job_registration,
            ),
            (self.pause_eval_broker, &mut config.pause_eval_broker),
            (
                self.preempt_service_scheduler,
                &mut preemption.service_scheduler_enabled,
            ),
            (
                self.preempt_batch_scheduler,
                &mut preemption.batch_scheduler_enabled,
            ),
            (
                self.preempt_system_scheduler,
                &mut preemption.system_scheduler_enabled,
            ),
            (
                self.preempt_sysbatch_scheduler,
                &mut preemption.sys_batch_scheduler_enabled,
            ),
        ] {
            *setting = given.unwrap_or(*setting);
        }
        let index = self.check_index.unwrap_or(config.modify_index);
        if !client
            .set_scheduler_config(&config)
            .with("cas", index)
            .await?
            .updated
        {
            bail!("the scheduler configuration was not updated: its modify index is not {index}");
        }
        say!("Scheduler configuration updated!");
        Ok(())
    }
}

#[derive(Subcommand)]
pub(crate) enum System {
    /// Forget finished jobs, allocations, evaluations and deployments, and nodes that are down
    Gc,
    /// Recompute what is derived from other state
    #[command(subcommand)]
    Reconcile(Reconcile),
}

#[derive(Subcommand)]
pub(crate) enum Reconcile {
    /// Recount jobs' summaries. Only Nomad's can drift, so a muster server does nothing
    Summaries,
}

impl System {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Gc => client.collect_garbage().await?,
            Self::Reconcile(Reconcile::Summaries) => client.reconcile_summaries().await?,
        };
        Ok(())
    }
}

#[derive(Subcommand)]
pub(crate) enum Event {
    /// Print the cluster's events as they happen
    #[command(after_help = "Example:\n  muster event stream -topic Job:web -topic Allocation:web")]
    Stream {
        /// Only this TOPIC or TOPIC:KEY (Job, Allocation, Evaluation, Deployment, Node, NodePool); may be repeated
        #[arg(long = "topic", value_name = "TOPIC")]
        topics: Vec<String>,
        /// Start from this index, if the server still has it
        #[arg(long)]
        index: Option<Index>,
        /// Print each event whole, as one line of JSON
        #[arg(long)]
        json: bool,
    },
}

impl Event {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let Self::Stream {
            topics,
            index,
            json,
        } = self;
        let call = client.events().optional("index", index);
        let call = topics
            .iter()
            .fold(call, |call, topic| call.with("topic", topic));
        let mut batches = call.stream().await?.documents();
        while let Some(batch) = batches.next::<serde_json::Value>().await? {
            for event in batch["Events"].as_array().into_iter().flatten() {
                let text = |key: &str| event[key].as_str().unwrap_or_default();
                if json {
                    output::write(format!("{event}\n").as_bytes());
                } else {
                    let (index, key) = (event["Index"].to_string(), text("Key").escape_debug());
                    say!(
                        "{index:<8}  {:<10}  {:<28}  {key}",
                        text("Topic"),
                        text("Type")
                    );
                }
            }
        }
        bail!("the agent ended the event stream")
    }
}

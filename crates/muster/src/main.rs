//! The `muster` binary: the command line, and the wiring of an agent.

mod acl;
mod agent;
mod agent_info;
mod agent_log;
mod alloc;
mod app;
mod attending;
mod autopilot;
mod cluster;
mod command_job;
mod connection;
mod debug_bundle;
mod deployment;
mod details;
mod dev;
mod eval;
mod example_file;
mod failures;
mod faults;
mod flags;
mod fmt;
mod history;
mod import;
mod input;
mod job;
mod job_file;
mod keyring;
mod kv;
mod left_out;
mod listing;
mod lookup;
mod manual;
mod monitor;
mod namespace;
mod node;
mod operator;
mod output;
mod private_file;
mod progress;
mod queue;
mod raw_request;
mod rebalance;
mod relay;
mod replay;
mod scaling;
mod servers;
mod service;
mod session;
mod signals;
mod sim;
mod slurm;
mod snapshot;
mod spec;
mod status;
mod submit;
mod tables;
#[cfg(test)]
mod tidy;
mod traces;
mod ui;
mod var;
mod var_lock;
mod volume;
mod what_if;

use std::process::{ExitCode, Termination};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::connection::Remote;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const HELP: &str = "\
Shortcuts:
  run, plan, validate, inspect, start, stop, action and init stand for `job run` and so on;
  logs, fs and exec stand for `alloc logs` and so on.

Flags take one dash or two. To begin:
  muster submit -dev -- hostname
  muster job init
  muster job run -dev example.nomad.hcl";

/// A cluster scheduler and orchestrator that takes Nomad's job files, API and commands.
#[derive(Parser)]
#[command(name = "muster", args_override_self = true, after_help = HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command on the cluster, without a job file
    Submit(Box<submit::Submit>),
    /// Get a terminal on the cluster, until you leave it
    Shell(Box<submit::Shell>),
    /// List what has run, waits or runs
    History(Box<history::History>),
    /// Add up what queues and users have held and used
    Usage(Box<history::Usage>),
    /// See who would start, when, and who would be evicted, with other queues, other nodes or another job
    WhatIf(Box<what_if::WhatIf>),
    /// Slurm's commands, for existing scripts and tools
    #[command(subcommand)]
    Slurm(slurm::Command),
    /// Run, inspect, change and stop jobs
    Job(Remote<job::Command>),
    /// Look into allocations: the placed copies of a job's groups
    Alloc(Remote<alloc::Command>),
    /// Inspect and maintain the machines that run tasks
    Node(Remote<node::Command>),
    /// Divide the cluster among teams, and see who has and who waits
    Queue(Remote<queue::Command>),
    /// Inspect and kill the applications of Kubernetes pools
    App(Remote<app::Command>),
    /// Follow and steer the rollout of a job's version
    Deployment(Remote<deployment::Command>),
    /// Inspect evaluations: the scheduler's decisions about a job
    Eval(Remote<eval::Command>),
    /// Show the job, allocation, node, evaluation or deployment that an id names
    Status(status::Status),
    /// Look up services in the registry
    Service(Remote<service::Command>),
    /// Manage variables: secrets and settings that templates read
    Var(Remote<var::Command>),
    /// Manage the keys that templates read on nodes without Consul
    Kv(Remote<kv::Command>),
    /// Manage CSI volumes and dynamic host volumes
    Volume(Remote<volume::Command>),
    /// Inspect CSI plugins
    Plugin(Remote<volume::Plugin>),
    /// Manage namespaces, which keep teams' jobs apart
    Namespace(Remote<namespace::Command>),
    /// Manage who may do what: policies, roles and tokens
    Acl(Remote<acl::Command>),
    /// Watch the cluster's events
    Event(Remote<operator::Event>),
    /// Change cluster-wide settings, back the cluster up, and mend it
    Operator(Remote<operator::Operator>),
    /// List, add and remove servers
    Server(Remote<servers::Server>),
    /// Clear away what has finished
    System(Remote<operator::System>),
    /// Inspect the scaling policies that autoscalers follow
    Scaling(Remote<scaling::Command>),
    /// Print an agent's log as it is written
    Monitor(agent_log::Monitor),
    /// Show the state of the agent that is being talked to
    AgentInfo(agent_info::AgentInfo),
    /// Open the console in a browser
    Ui(ui::Ui),
    /// Lay out job files and other HCL in the canonical way
    Fmt(fmt::Fmt),
    /// Run a server, a node or both
    Agent(Box<agent::Args>),
    /// Check configuration files
    #[command(subcommand)]
    Config(agent::Config),
    /// Set up a secure cluster, let nodes join it, and look after its certificates
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Bring over what another scheduler has
    #[command(subcommand)]
    Import(import::Command),
    /// Simulate parts of a cluster
    #[command(subcommand)]
    Sim(sim::Command),
    /// Print a script that completes muster's commands in a shell
    Completions(manual::Completions),
    /// Write man pages
    Man(manual::Man),
    /// Print muster's version
    Version,
}

fn main() -> ExitCode {
    muster_node::run_helper_if_requested();
    if let Some(exit) = slurm::run_if_named(std::env::args_os().collect()) {
        return output::failure(ExitCode::FAILURE).unwrap_or(exit);
    }
    let mut definition = Cli::command();
    let arguments = flags::normalize(&mut definition, std::env::args_os());
    // Neither clap's 2 nor, from a plan, 1 may stand for an error: both are answers about placement.
    let words = arguments.iter().skip(1).filter_map(|word| word.to_str());
    let words = words.filter(|word| !word.starts_with('-'));
    let is_plan = words.take(2).eq(["job", "plan"]);
    let failed = ExitCode::from(if is_plan { job::PLAN_FAILED } else { 1 });
    let matches = definition.try_get_matches_from(&arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(usage) => {
            if let Some(sentence) = left_out::command(&arguments) {
                output::report(&miette::miette!("{sentence}"));
                return failed;
            }
            let _ = usage.print();
            return if usage.use_stderr() {
                failed
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    let exit = run(cli.command).unwrap_or_else(|error| {
        output::report(&error);
        failed
    });
    output::failure(failed).unwrap_or(exit)
}

fn run(command: Command) -> miette::Result<ExitCode> {
    match command {
        Command::Submit(submit) => submit.run(),
        Command::Shell(shell) => shell.run(),
        Command::History(history) => history
            .connection
            .session(async |client| history.run(client).await),
        Command::Usage(usage) => usage
            .connection
            .session(async |client| usage.run(client).await),
        Command::WhatIf(what_if) => {
            (what_if.connection).session(async |client| what_if.run(client).await)
        }
        Command::Slurm(command) => command.run(),
        Command::Job(remote) => remote.command.run(&remote.connection),
        Command::Alloc(remote) => remote.run(alloc::Command::run),
        Command::Node(remote) => remote.run(node::Command::run),
        Command::Queue(remote) => remote.run(queue::Command::run),
        Command::App(remote) => remote.run(app::Command::run),
        Command::Deployment(remote) => remote.run(deployment::Command::run),
        Command::Eval(remote) => remote.run(eval::Command::run),
        Command::Status(status) => status
            .connection
            .session(async |client| status.run(client).await),
        Command::Service(remote) => remote.run(service::Command::run),
        Command::Var(remote) => remote.run(var::Command::run),
        Command::Kv(remote) => remote.run(kv::Command::run),
        Command::Volume(remote) => remote.run(volume::Command::run),
        Command::Plugin(remote) => remote.run(volume::Plugin::run),
        Command::Namespace(remote) => remote.run(namespace::Command::run),
        Command::Acl(remote) => remote.run(acl::Command::run),
        Command::Cluster(command) => command.run(),
        Command::Event(remote) => remote.run(operator::Event::run),
        Command::Operator(remote) => remote.run(operator::Operator::run),
        Command::Server(remote) => remote.run(servers::Server::run),
        Command::System(remote) => remote.run(operator::System::run),
        Command::Scaling(remote) => remote.run(scaling::Command::run),
        Command::Monitor(monitor) => {
            (monitor.connection).session(async |client| monitor.run(client).await)
        }
        Command::AgentInfo(info) => {
            (info.connection).session(async |client| info.run(client).await)
        }
        Command::Ui(ui) => (ui.connection).session(async |client| ui.run(client).await),
        Command::Fmt(fmt) => Ok(fmt.run()),
        Command::Agent(args) => agent::run(&args).map(Termination::report),
        Command::Sim(command) => agent::on_all_cores(sim::run(command)).map(Termination::report),
        Command::Config(command) => command.run().map(Termination::report),
        Command::Import(command) => command.run(),
        Command::Completions(completions) => {
            completions.print(Cli::command());
            Ok(ExitCode::SUCCESS)
        }
        Command::Man(man) => man.write(Cli::command()).map(Termination::report),
        Command::Version => {
            output::say!("muster v{}", env!("CARGO_PKG_VERSION"));
            Ok(ExitCode::SUCCESS)
        }
    }
}

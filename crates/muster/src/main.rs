//! The `muster` binary: the command line, and the wiring of an agent.

mod agent;
mod flags;
mod sim;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A cluster scheduler and orchestrator that takes Nomad's job files, API and commands.
#[derive(Parser)]
#[command(name = "muster", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server, a node or both
    Agent(Box<agent::Args>),
    /// Simulate parts of a cluster
    #[command(subcommand)]
    Sim(sim::Command),
    /// Print muster's version
    Version,
}

fn main() -> ExitCode {
    muster_node::supervisor::run_if_requested();
    let mut definition = Cli::command();
    let arguments = flags::normalize(&mut definition, std::env::args_os());
    let matches = definition.try_get_matches_from(arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    run(cli.command).unwrap_or_else(|error| {
        eprintln!("{error:?}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> miette::Result<ExitCode> {
    match command {
        Command::Agent(args) => agent::on_all_cores(agent::run(*args))?,
        Command::Sim(command) => agent::on_all_cores(sim::run(command))?,
        Command::Version => println!("muster v{}", env!("CARGO_PKG_VERSION")),
    }
    Ok(ExitCode::SUCCESS)
}

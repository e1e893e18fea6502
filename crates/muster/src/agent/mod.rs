//! `muster agent`: a server, a node or both, behind one HTTP port.

mod acl_memory;
mod args;
mod config;
mod data_dir;
mod dev;
mod dns;
mod guard;
mod http;
mod metrics;
mod renewal;
mod roles;
mod routes;
mod tls;
mod validate;

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use miette::{IntoDiagnostic, Result, miette};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::Notify;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub(crate) use args::Args;
pub(crate) use dev::DevCluster;
pub(crate) use validate::Config;

use self::config::Settings;
use self::roles::Agent;
use crate::signals::Signals;

/// Runs until a signal, or until the server fails.
pub(crate) fn run(args: &Args) -> Result<()> {
    let mut settings = args.clone().into_settings()?;
    start_logging(settings.log_level, settings.logs_json);
    // Each start has a runtime of its own, so that nothing of the last one is left running.
    while let Some(next) = on_all_cores(run_at_one_address(args, settings))? {
        settings = next;
    }
    Ok(())
}

/// Returns the settings to start again with, if the machine's addresses have changed.
async fn run_at_one_address(args: &Args, settings: Settings) -> Result<Option<Settings>> {
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    let (shutdown, resolved) = (settings.shutdown, settings.resolved.clone());
    let mut signals = Signals::listen().into_diagnostic()?;
    let _webhooks = settings.start_webhooks().await?;
    let agent = Agent::start(settings).await?;
    // The agent runs whether or not anyone reads this.
    let _ = writeln!(io::stdout(), "{}", agent.banner());
    let reloaded = Notify::new();
    let reload = || {
        agent.tls.reload(args.clone().into_settings());
        reloaded.notify_one();
    };
    let (outcome, drain) = tokio::select! {
        signal = signals.stop_request(reload) => (Ok(None), shutdown.drain_for(signal)),
        next = resolved.next_change(|| args.clone().into_settings()) => (Ok(Some(next)), None),
        never = agent.tls.warn_of_expiry() => match never {},
        never = agent.keep_renewing(&reloaded) => match never {},
        reason = agent.failed() => (Err(miette!("the server stopped: {reason}")), None),
    };
    tracing::info!("shutting down");
    tokio::select! {
        () = agent.shutdown(drain) => outcome,
        _ = signals.stop_request(|| ()) => Err(miette!("interrupted while shutting down")),
    }
}

pub(crate) fn on_all_cores<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Runtime::new()
        .into_diagnostic()?
        .block_on(work)
}

/// A server holds a socket for each node. Returns the soft limit as it was at first.
pub(crate) fn raise_open_files() -> Option<u64> {
    static FIRST: LazyLock<Option<u64>> = LazyLock::new(|| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok()?;
        Some(soft)
    });
    *FIRST
}

/// Libraries speak only of errors, unless everything is asked for.
fn start_logging(level: LevelFilter, as_json: bool) {
    let libraries = match level {
        LevelFilter::TRACE => LevelFilter::DEBUG,
        _ => level.min(LevelFilter::ERROR),
    };
    let targets = Targets::new().with_default(libraries);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(!io::stderr().is_terminal())
        .log_internal_errors(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).with_target(true).boxed(),
        false => lines.boxed(),
    };
    let lines = lines.with_filter(targets.with_target("muster", level));
    let listeners = muster_api::agent_log::layer();
    // This fails only if logging has been started before.
    let _ = tracing_subscriber::registry()
        .with(lines)
        .with(listeners)
        .try_init();
}

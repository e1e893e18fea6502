//! What only the leader does.
//!
//! A duty is a future that runs for one term and is dropped when the term ends. It keeps nothing
//! from one term to the next: it rebuilds itself from the state.

mod collection;
mod first_token;
mod heartbeats;
mod lookups;
mod orders;
mod periodic;
mod planner;
mod reports;
mod sessions;
mod succession;
mod upkeep;

use std::sync::Arc;

use axum::Router;
use tokio::net::TcpListener;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

pub(crate) use self::collection::{Cutoffs, MAX_COLLECTED_PER_ENTRY, collect};
pub(crate) use self::periodic::launch;
pub(crate) use self::sessions::Tunnels;
use crate::Config;
use crate::raft::Leadership;
use crate::store::Store;

/// What duties work with.
#[derive(Clone)]
pub(crate) struct Tools {
    pub(crate) store: Store,
    pub(crate) config: Arc<Config>,
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) listener: Arc<TcpListener>,
    /// Answers the requests that nodes forward.
    pub(crate) router: Router,
}

fn start(tools: &Tools, term: u64) -> JoinSet<()> {
    tracing::info!(term, "leading the cluster");
    let mut duties = JoinSet::new();
    duties.spawn(planner::run(tools.clone(), term));
    duties.spawn(first_token::run(tools.clone()));
    duties.spawn(upkeep::run(tools.clone()));
    duties.spawn(sessions::run(tools.clone()));
    duties.spawn(periodic::run(tools.clone()));
    duties.spawn(collection::run(tools.clone()));
    duties
}

/// Runs the duties whenever this server leads, until `stopping`.
///
/// A server whose log or whose duty has failed would go on accepting work that it cannot do, so
/// either ends this with the reason.
pub(crate) async fn perform(
    leadership: Leadership,
    tools: Tools,
    stopping: CancellationToken,
) -> Result<(), String> {
    while let Some(won) = stopping.run_until_cancelled(leadership.won()).await {
        let term = won.ok_or_else(|| log_failure(&leadership))?;
        let mut duties = start(&tools, term);
        tokio::select! {
            () = stopping.cancelled() => {}
            () = leadership.lost(term) => {}
            Some(panic) = first_panic(&mut duties) => {
                return Err(format!("a leader's duty failed: {panic}"));
            }
        }
        duties.shutdown().await;
    }
    Ok(())
}

fn log_failure(leadership: &Leadership) -> String {
    format!("the replicated log failed: {}", leadership.failure())
}

/// A duty may simply end, when it notices before `perform` does that the term is over.
async fn first_panic(duties: &mut JoinSet<()>) -> Option<JoinError> {
    loop {
        if let Err(panic) = duties.join_next().await? {
            return Some(panic);
        }
    }
}

//! What only the leader does.
//!
//! A duty is a future that runs for one leadership term and is dropped when that ends. It keeps
//! nothing from one term to the next: it rebuilds itself from the state.

mod authority;
mod backends;
mod checkpoints;
mod clock;
mod collection;
mod dispatch_signal;
mod dispatches;
mod first_token;
mod foreign_nodes;
mod heartbeats;
mod inquiries;
mod lookups;
mod orders;
mod periodic;
mod planner;
mod reachability;
mod rebalancing;
mod recovery;
mod reports;
mod revision;
mod sessions;
mod slack;
pub(crate) mod storage;
mod succession;
mod upkeep;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use muster_state::{Command, Outcome};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

pub use self::clock::clock_setting;
pub use self::collection::garbage;
pub(crate) use self::collection::{Cutoffs, MAX_COLLECTED_PER_ENTRY, collect, collection_before};
pub(crate) use self::foreign_nodes::ForeignNodes;
pub use self::heartbeats::Deadlines;
pub(crate) use self::inquiries::{Inquiries, Unanswered};
pub use self::orders::Orders;
pub use self::periodic::Calendar;
pub(crate) use self::periodic::launch;
pub use self::recovery::is_recovery_over;
pub(crate) use self::sessions::Tunnels;
use crate::Config;
use crate::autopilot::Autopilot;
use crate::metrics::{self, Meters};
use crate::raft::WriteError;
use crate::raft::{Cluster, StagedBackup};
use crate::rpc::SessionQueue;
use crate::store::Store;

/// What duties work with.
#[derive(Clone)]
pub(crate) struct Tools {
    pub(crate) store: Store,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) autopilot: Arc<Autopilot>,
    pub(crate) config: Arc<Config>,
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) storage: Arc<storage::Storage>,
    pub(crate) foreign_nodes: Arc<ForeignNodes>,
    pub(crate) inquiries: Arc<Inquiries>,
    pub(crate) meters: Arc<Meters>,
    /// Answers the requests that nodes forward.
    pub(crate) router: Router,
    /// Set off once the planner has taken stock.
    pub(crate) planning: CancellationToken,
    /// Set off once the state is known not to lag behind what its nodes have done.
    pub(crate) recovered: CancellationToken,
}

/// Why a server can no longer do its job.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("the replicated log failed: {reason}")]
    Log { reason: String },
    #[error("a leader's duty failed: {0}")]
    Duty(Arc<JoinError>),
    #[error("the leader's duties ended")]
    Ended,
}

/// An operator's wish to replace the whole state, which no duty may outlive.
pub(crate) struct Restore {
    pub(crate) backup: StagedBackup,
    pub(crate) reply: oneshot::Sender<Result<Outcome, WriteError>>,
}

/// Nodes are let in at once, as their heartbeats must not wait. The planner takes stock of what
/// runs and then of what waits, and only then do the duties start that change what should run.
fn start(tools: &Tools, term: u64, session_queue: &SessionQueue) -> JoinSet<()> {
    tracing::info!(term, "leading the cluster");
    let mut duties = JoinSet::new();
    duties.spawn(sessions::run(tools.clone(), session_queue.open()));
    duties.spawn(metrics::count_plans(&tools.store, tools.meters.clone()));
    duties.spawn(planner::run(tools.clone(), term));
    duties.spawn(authority::run(tools.clone()));
    duties.spawn(reachability::run(tools.clone()));
    duties.spawn(tools.autopilot.clone().steer(tools.store.clone()));
    let (began, recovery) = (Instant::now(), tools.meters.recovery.clone());
    let recovered = async move { recovery.set(began.elapsed().as_secs_f64()) };
    duties.spawn(once_planning(tools, recovered));
    duties.spawn(once_planning(tools, recovery::run(tools.clone())));
    duties.spawn(once_recovered(tools, upkeep::run(tools.clone())));
    duties.spawn(once_recovered(tools, upkeep::time_out(tools.clone())));
    duties.spawn(once_planning(tools, slack::run(tools.clone())));
    duties.spawn(once_recovered(tools, periodic::run(tools.clone())));
    duties.spawn(once_recovered(tools, rebalancing::run(tools.clone())));
    duties.spawn(once_recovered(tools, collection::run(tools.clone())));
    duties.spawn(once_recovered(
        tools,
        storage::run(tools.storage.clone(), tools.store.clone()),
    ));
    duties.spawn(once_planning(tools, checkpoints::run(tools.clone())));
    duties.spawn(once_planning(tools, dispatches::run(tools.clone())));
    for binder in &tools.config.backends.binders {
        let binding = backends::run_binder(binder.clone(), tools.clone(), term);
        duties.spawn(once_planning(tools, binding));
    }
    for dispatcher in &tools.config.backends.dispatchers {
        let dispatching = backends::run_dispatcher(dispatcher.clone(), tools.clone());
        duties.spawn(once_planning(tools, dispatching));
    }
    duties
}

fn once_planning<F: Future<Output = ()>>(
    tools: &Tools,
    duty: F,
) -> impl Future<Output = ()> + use<F> {
    let planning = tools.planning.clone();
    async move {
        planning.cancelled().await;
        duty.await;
    }
}

/// For duties that act on deadlines, which a state from a backup would find long past.
fn once_recovered<F: Future<Output = ()>>(
    tools: &Tools,
    duty: F,
) -> impl Future<Output = ()> + use<F> {
    let recovered = tools.recovered.clone();
    async move {
        recovered.cancelled().await;
        duty.await;
    }
}

/// Runs the duties whenever this server leads, until `retiring`.
///
/// A server whose log or whose duty has failed would go on accepting work that it cannot do, so
/// either ends this with the reason.
pub(crate) async fn perform(
    cluster: Arc<Cluster>,
    tools: Tools,
    session_queue: Arc<SessionQueue>,
    mut restores: mpsc::Receiver<Restore>,
    retiring: CancellationToken,
) -> Result<(), Failure> {
    while let Some(won) = retiring.run_until_cancelled(cluster.win()).await {
        let (leadership, since) = won.ok_or_else(|| log_failure(&cluster))?;
        let tools = Tools {
            store: tools.store.during(&leadership),
            planning: CancellationToken::new(),
            recovered: CancellationToken::new(),
            ..tools.clone()
        };
        let (mut duties, mut restore) = (JoinSet::new(), None);
        let leading = async {
            let term = recovery::new_term(&tools.store);
            clock::set(&tools).await;
            revision::adopt(&tools.store).await;
            recovery::begin_term(&tools.store, term).await;
            adopt_default_scheduler_config(&tools).await;
            first_token::run(tools.clone()).await;
            duties = start(&tools, leadership.term(), &session_queue);
            duties.spawn(cluster.clone().finish_change());
            duties.spawn(clock::watch(tools.clone(), leadership.clone()));
            duties.spawn(revision::keep_trying(tools.store.clone()));
            cluster.proclaim(since);
            loop {
                tokio::select! {
                    Some(panic) = first_panic(&mut duties) => break Some(panic),
                    Some(wish) = restores.recv() => restore = Some(wish),
                }
                // Whoever asked an earlier leadership term has been told that it failed.
                if restore.as_ref().is_some_and(|it| !it.reply.is_closed()) {
                    break None;
                }
                restore = None;
            }
        };
        let panic = tokio::select! {
            () = retiring.cancelled() => None,
            () = cluster.lost(&leadership) => None,
            panic = leading => panic,
        };
        leadership.end();
        duties.shutdown().await;
        if let Some(Restore { backup, reply }) = restore {
            tracing::warn!("replacing the state with a snapshot");
            let restoring = retiring.run_until_cancelled(cluster.restore(&leadership, backup));
            restoring.await.map(|outcome| reply.send(outcome));
            tools.store.clock.forget();
        }
        cluster.abdicate();
        tracing::info!(term = leadership.term(), "the leader's duties have stopped");
        if let Some(panic) = panic {
            return Err(Failure::Duty(Arc::new(panic)));
        }
    }
    Ok(())
}

/// If this fails, so does the leadership term.
async fn adopt_default_scheduler_config(Tools { store, config, .. }: &Tools) {
    if store.state().scheduler_config().modify_index == 0 {
        let command = Command::SetSchedulerConfig {
            config: config.default_scheduler_config,
            check_index: None,
        };
        store.write(command).await.ok();
    }
}

fn log_failure(cluster: &Cluster) -> Failure {
    let reason = cluster.failure().unwrap_or_else(|| "it stopped".into());
    Failure::Log { reason }
}

/// A duty may simply end, when it notices before `perform` does that the leadership term is over.
async fn first_panic(duties: &mut JoinSet<()>) -> Option<JoinError> {
    loop {
        if let Err(panic) = duties.join_next().await? {
            return Some(panic);
        }
    }
}

/// Runs a duty's long work on a thread of its own. A panic there is the duty's; `None` means that the
/// process is ending.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let ended = tokio::task::spawn_blocking(work).await;
    match ended.map_err(JoinError::try_into_panic) {
        Ok(value) => Some(value),
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => None,
    }
}

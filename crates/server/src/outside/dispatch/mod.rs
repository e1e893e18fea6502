//! What a batch system's dispatcher may do, and what the server asks of it in turn.
//!
//! The scheduler admits allocations to the system's partitions. The dispatcher takes them from
//! [`Dispatcher::admitted`], [opens](Dispatcher::open) a record for each unit, submits it, and
//! [commits](Dispatcher::commit) what it sees, until [`Dispatcher::due`] says to clean up.

mod machines;
mod partitions;
mod recovery;
mod tending;
mod units;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use muster_api::view::FileInfo;
use muster_model::allocation::{Allocation, Report, StopReason};
use muster_model::dispatch::{self as model, Dispatch};
use muster_model::id::AllocId;
use muster_model::inventory::Inventory;
use muster_model::job::Job;
use muster_model::queue::Submitter;
use muster_state::{Change, Command, DispatchCommand, DispatchUpdate, State, Stop};
use tokio::sync::Notify;

pub(crate) use self::machines::{Sample, as_shown};
pub use self::recovery::Found;
pub(crate) use self::tending::tend;
pub use self::units::{Due, Precedence, Unit};
use super::Lead;
use crate::store::{Store, WriteError};

/// In a row. A directory that the compute nodes cannot see would lose every replacement too.
const MAX_LOSSES: usize = 3;

/// What requests need of a batch system. Only the files may take a command to answer.
pub trait BatchSystem: Send + Sync {
    /// Such as `Slurm`.
    fn kind(&self) -> &str;

    /// The last good sample; `None` before the first.
    fn inventory(&self) -> Option<Arc<Inventory>>;

    /// What stands in the way of a valid batch job in one of the system's pools. Each finding names
    /// its group, task and setting.
    fn check(&self, job: &Job, pool: &str, submitter: &Submitter) -> Findings;

    /// Why machines cannot be excluded, if they cannot.
    fn cannot_exclude(&self) -> Option<String>;

    /// Up to `most` bytes. [`io::ErrorKind::NotFound`] if there is no such file.
    fn read<'a>(
        &'a self,
        file: &'a TaskPath,
        start: Start,
        most: usize,
    ) -> BoxFuture<'a, io::Result<Chunk>>;

    /// A directory's entries, in any order, without their content type.
    fn list<'a>(&'a self, directory: &'a TaskPath) -> BoxFuture<'a, io::Result<Vec<FileInfo>>>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// Something in an allocation's directory, named as on muster's own nodes: a task's output is
/// `alloc/logs/TASK.stdout.0`.
#[derive(Clone, Debug)]
pub struct TaskPath {
    pub record: Arc<Dispatch>,
    pub allocation: AllocId,
    /// Relative, without `..`, and outside any `secrets`; empty for the directory itself. Links are
    /// the reader's to keep from leading out of it.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    After(u64),
    BeforeEnd(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    /// Where `data` starts, which is never beyond the file's end.
    pub offset: u64,
    pub data: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// The commit may or may not take effect, and the dispatcher is about to be dropped.
    #[error("this server no longer leads")]
    Deposed,
    /// Nothing was changed.
    #[error("{0}")]
    Refused(String),
}

/// An end that the batch system decided. One that the tasks came to by themselves needs none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// It is requeued, without spending an attempt, once it is reported as ended.
    Preempted,
    /// Somebody else cancelled it. It is not tried again.
    Cancelled,
    /// It reached its time limit. It is not tried again.
    TimedOut,
    /// Its machine failed, or it vanished without a trace. It is replaced at once, unless that
    /// keeps happening or its group forbids it: then it has merely failed.
    Lost,
    /// The answer to [`Due::Withdraw`], once it is certain never to start.
    Withdrawn,
}

/// What one commit says.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Each replaces the open record with its id. A job id or a cancel that is known stays.
    pub records: Vec<Dispatch>,
    /// By the record's id. They are for all of its allocations, and come before the reports.
    pub interruptions: Vec<(AllocId, Interruption)>,
    /// As a node would send them. An allocation is charged until one says that it has ended.
    pub reports: Vec<Report>,
    /// The ids of the records whose directories are gone.
    pub closed: Vec<AllocId>,
}

/// One batch system's hold on the state, for one reign. A commit that succeeds shows that this
/// server still led after the call was made.
#[derive(Clone)]
pub struct Dispatcher {
    store: Store,
    system: String,
    region: String,
    bell: Arc<Notify>,
}

impl Lead {
    /// Makes the batch system known, if it is not.
    pub async fn dispatcher(&self, system: &str) -> Result<Dispatcher, CommitError> {
        let dispatcher = Dispatcher {
            store: self.tools.store.clone(),
            system: system.to_owned(),
            region: self.tools.config.region.clone(),
            bell: bell(&self.tools.store),
        };
        if self.state().dispatches().system(system).is_none() {
            let system = model::BatchSystem {
                name: system.to_owned(),
                installation: format!("{:08x}", rand::random::<u32>()),
                ..model::BatchSystem::default()
            };
            let partitions = Vec::new();
            write(
                &dispatcher.store,
                DispatchCommand::Announce { system, partitions },
            )
            .await?;
        }
        Ok(dispatcher)
    }
}

/// It is rung for as long as it is held.
fn bell(store: &Store) -> Arc<Notify> {
    let bell = Arc::new(Notify::new());
    let listener = Arc::downgrade(&bell);
    store.follow(move |batch| {
        let (state, bell) = (&batch.state, listener.upgrade());
        if let Some(bell) = &bell
            && state.partitions().next().is_some()
            && batch.changes().any(|it| concerns(state, it))
        {
            bell.notify_one();
        }
        bell.is_some()
    });
    bell
}

/// Whether a change may give a dispatcher something to do. Its own reports do not, unless they end
/// what other work waits for.
fn concerns(state: &State, change: &Change) -> bool {
    match change {
        Change::Allocation(delta) => {
            let news = |it: &Arc<Allocation>| (it.order_index, it.has_ended());
            let latest = delta.latest();
            delta.before().map(news) != delta.after().map(news)
                && (!latest.is_wanted() || state.partition(latest.node()).is_some())
        }
        Change::Job(delta) => {
            let (job, dispatches) = (delta.latest().job(), state.dispatches());
            let mut pools = [job.pool()].into_iter().chain(job.overflow_pool());
            delta.before().map(|it| it.fence) != delta.after().map(|it| it.fence)
                && pools.any(|pool| dispatches.system_of_pool(pool).is_some())
        }
        _ => false,
    }
}

fn is_replaceable(state: &State, record: &Dispatch) -> bool {
    let members = record.allocations.iter();
    members
        .filter_map(|id| state.allocations().get(*id))
        .all(|member| {
            let previous = |of: &&Arc<Allocation>| state.allocations().get(of.origin().previous?);
            let earlier = std::iter::successors(previous(&member), previous);
            let losses = earlier.take_while(|it| it.progress().stop == Some(StopReason::Lost));
            member.group().disconnect().replace() && losses.take(MAX_LOSSES).count() < MAX_LOSSES
        })
}

async fn write(store: &Store, command: DispatchCommand) -> Result<(), CommitError> {
    write_command(store, Command::Dispatch(Box::new(command))).await
}

async fn write_command(store: &Store, command: Command) -> Result<(), CommitError> {
    match store.write(command).await {
        Ok(_) => Ok(()),
        Err(WriteError::NoLeader) => Err(CommitError::Deposed),
        Err(WriteError::Refused(refusal)) => Err(CommitError::Refused(refusal.to_string())),
    }
}

impl Dispatcher {
    pub fn state(&self) -> Arc<State> {
        self.store.state()
    }

    pub fn region(&self) -> &str {
        &self.region
    }

    /// With its installation's id and its exclude list.
    pub fn system(&self) -> Arc<model::BatchSystem> {
        let known = self.state().dispatches().system(&self.system).cloned();
        known.unwrap_or_default()
    }

    /// Ends when [`Self::admitted`], [`Self::due`] or [`Self::precedence`] may have a new answer, at
    /// once if that happened since it last ended. Safe to cancel. It is for one waiter.
    pub async fn changed(&self) {
        self.bell.notified().await;
    }

    /// Makes the system's pools and their capacity those of a sample. It writes only what is new.
    pub async fn announce(&self, inventory: &Inventory) -> Result<(), CommitError> {
        match partitions::announcement(&self.state(), &self.system(), inventory) {
            Some(command) => write(&self.store, command).await,
            None => Ok(()),
        }
    }

    /// To be done before submitting. Refused if the unit has been stopped or opened meanwhile.
    pub async fn open(&self, record: Dispatch) -> Result<(), CommitError> {
        write(&self.store, DispatchCommand::Open(Arc::new(record))).await
    }

    /// Without any changes, it only confirms that this server leads.
    pub async fn commit(&self, changes: Changes) -> Result<(), CommitError> {
        let state = self.state();
        let stops = changes
            .interruptions
            .iter()
            .flat_map(|&(id, interruption)| {
                let record = state.dispatches().of(id);
                let record = record
                    .filter(|it| interruption != Interruption::Lost || is_replaceable(&state, it));
                let members = record.into_iter().flat_map(|it| &it.allocations);
                members.map(move |id| Stop::new(*id, interruption.into()))
            });
        let update = DispatchUpdate {
            stops: stops.collect(),
            records: changes.records.into_iter().map(Arc::new).collect(),
            reports: changes.reports,
            closed: changes.closed,
            ..DispatchUpdate::default()
        };
        write(&self.store, DispatchCommand::Update(update)).await
    }
}

impl From<Interruption> for StopReason {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Preempted => Self::Displaced,
            Interruption::Cancelled => Self::Cancelled,
            Interruption::TimedOut => Self::RanOut,
            Interruption::Lost => Self::Lost,
            Interruption::Withdrawn => Self::Overflowed,
        }
    }
}

//! One batch system's part of the replicated state.
//!
//! The scheduler admits allocations to the system's partitions. The dispatcher takes them from
//! [`Store::admitted`], [opens](Store::open) a record for each unit, submits it, and
//! [commits](Store::commit) what it sees, until [`Store::due`] says to clean up.

mod partitions;
mod recovery;
#[cfg(test)]
mod tests;
mod units;

use std::sync::Arc;

use muster_backend::{CommitError, DispatcherHandle};
use muster_model::allocation::{Allocation, Report, StopReason};
use muster_model::dispatch::{BatchSystem, Dispatch};
use muster_model::id::AllocId;
use muster_model::inventory::Inventory;
use muster_state::{DispatchCommand, DispatchUpdate, State, Stop};

pub(crate) use self::recovery::Found;
pub(crate) use self::units::{Due, Unit};

/// How many losses in a row are replaced. A directory that the compute nodes cannot see would lose every replacement too.
const MAX_LOSSES: usize = 3;

/// An end that the batch system decided. One that the tasks came to by themselves needs none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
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
pub(crate) struct Changes {
    /// Each replaces the open record with its id. A job id or a cancel that is known stays.
    pub(crate) records: Vec<Dispatch>,
    /// By the record's id. They are for all of its allocations, and come before the reports.
    pub(crate) interruptions: Vec<(AllocId, Interruption)>,
    /// As a node would send them. An allocation is charged until one says that it has ended.
    pub(crate) reports: Vec<Report>,
    /// The ids of the records whose directories are gone.
    pub(crate) closed: Vec<AllocId>,
}

/// It is good for one leadership term. A commit that succeeds shows that this server still led after
/// the call was made.
#[derive(Clone)]
pub(crate) struct Store {
    leader: Arc<dyn DispatcherHandle>,
    system: String,
}

fn is_replaceable(state: &State, record: &Dispatch) -> bool {
    let members = record.allocations.iter();
    members
        .filter_map(|id| state.allocations().get(*id))
        .all(|member| {
            let previous = |of: &&Arc<Allocation>| state.allocations().get(of.origin().previous?);
            let earlier = std::iter::successors(previous(&member), previous);
            let losses = earlier.take_while(|run| run.progress().stop == Some(StopReason::Lost));
            member.group().disconnect().replace() && losses.take(MAX_LOSSES).count() < MAX_LOSSES
        })
}

impl Store {
    /// Adds the batch system to the state, if that does not have it.
    pub(crate) async fn connect(
        leader: Arc<dyn DispatcherHandle>,
        name: &str,
    ) -> Result<Self, CommitError> {
        if leader.state().dispatches().system(name).is_none() {
            let system = BatchSystem {
                name: name.to_owned(),
                installation: format!("{:08x}", rand::random::<u32>()),
                ..BatchSystem::default()
            };
            let partitions = Vec::new();
            leader
                .commit(DispatchCommand::Announce { system, partitions })
                .await?;
        }
        let system = name.to_owned();
        Ok(Self { leader, system })
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.leader.state()
    }

    pub(crate) fn region(&self) -> &str {
        self.leader.region()
    }

    /// With its installation's id and its exclude list.
    pub(crate) fn system(&self) -> Arc<BatchSystem> {
        let known = self.state().dispatches().system(&self.system).cloned();
        known.unwrap_or_default()
    }

    /// Ends when [`Self::admitted`], [`Self::due`] or [`Self::precedence`] may have a new answer, at
    /// once if that happened since it last ended. Safe to cancel. It is for one waiter.
    pub(crate) async fn changed(&self) {
        self.leader.changed().await;
    }

    /// Makes the system's pools and their capacity those of a sample. It writes only what is new.
    pub(crate) async fn announce(&self, inventory: &Inventory) -> Result<(), CommitError> {
        match partitions::announcement(&self.state(), &self.system(), inventory) {
            Some(command) => self.leader.commit(command).await,
            None => Ok(()),
        }
    }

    /// To be done before submitting. Refused if the unit has been stopped or opened meanwhile.
    pub(crate) async fn open(&self, record: Dispatch) -> Result<(), CommitError> {
        self.leader
            .commit(DispatchCommand::Open(Arc::new(record)))
            .await
    }

    /// Without any changes, it only confirms that this server leads.
    pub(crate) async fn commit(&self, changes: Changes) -> Result<(), CommitError> {
        let state = self.state();
        let stops = changes
            .interruptions
            .iter()
            .flat_map(|&(id, interruption)| {
                let record = state.dispatches().of(id);
                let record = record.filter(|record| {
                    interruption != Interruption::Lost || is_replaceable(&state, record)
                });
                let members = record.into_iter().flat_map(|record| &record.allocations);
                members.map(move |id| Stop::new(*id, interruption.into()))
            });
        let update = DispatchUpdate {
            stops: stops.collect(),
            records: changes.records.into_iter().map(Arc::new).collect(),
            reports: changes.reports,
            closed: changes.closed,
            ..DispatchUpdate::default()
        };
        self.leader.commit(DispatchCommand::Update(update)).await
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

//! One system's part of the replicated state.
//!
//! The scheduler admits allocations to the system's partitions. The back end takes them from
//! [`DispatchStore::admitted`], [opens](DispatchStore::open) a record for each unit, submits it, and
//! [commits](DispatchStore::commit) what it sees, until [`DispatchStore::due`] says to clean up.

mod recovery;
mod units;

use std::collections::HashMap;
use std::sync::Arc;

use muster_model::allocation::{Allocation, Report, StopReason};
use muster_model::dispatch::{BatchSystem, Dispatch};
use muster_model::id::AllocId;
use muster_state::{DispatchCommand, DispatchUpdate, State, Stop};

pub use self::units::{Due, Unit, is_ready, new_record};
use crate::dispatcher::DispatcherHandle;
use crate::leader::CommitError;

/// How many losses in a row are replaced. A directory that the compute nodes cannot see would lose every replacement too.
const MAX_LOSSES: usize = 3;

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
    /// The same for single allocations.
    pub member_interruptions: Vec<(AllocId, Interruption)>,
    /// As a node would send them. An allocation is charged until one says that it has ended.
    pub reports: Vec<Report>,
    /// The ids of the records whose directories are gone.
    pub closed: Vec<AllocId>,
}

/// It is good for one leadership term. A commit that succeeds shows that this server still led after
/// the call was made.
#[derive(Clone)]
pub struct DispatchStore {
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

impl DispatchStore {
    /// Adds the batch system to the state, if that does not have it.
    pub async fn connect(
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

    pub fn state(&self) -> Arc<State> {
        self.leader.state()
    }

    pub fn region(&self) -> &str {
        self.leader.region()
    }

    /// With its installation's id and its exclude list.
    pub fn system(&self) -> Arc<BatchSystem> {
        let known = self.state().dispatches().system(&self.system).cloned();
        known.unwrap_or_default()
    }

    /// Ends when [`Self::admitted`], [`Self::due`] or [`Self::precedence`] may have a new answer, at
    /// once if that happened since it last ended. Safe to cancel. It is for one waiter.
    pub async fn changed(&self) {
        self.leader.changed().await;
    }

    /// For a command that no other method makes, such as an announcement.
    pub async fn write(&self, command: DispatchCommand) -> Result<(), CommitError> {
        self.leader.commit(command).await
    }

    /// To be done before submitting. Refused if the unit has been stopped or opened meanwhile.
    pub async fn open(&self, record: Dispatch) -> Result<(), CommitError> {
        self.leader
            .commit(DispatchCommand::Open(Arc::new(record)))
            .await
    }

    /// Without any changes, it only confirms that this server leads.
    pub async fn commit(&self, changes: Changes) -> Result<(), CommitError> {
        let state = self.state();
        let of_units = changes
            .interruptions
            .iter()
            .flat_map(|&(id, interruption)| {
                let members = state
                    .dispatches()
                    .of(id)
                    .into_iter()
                    .flat_map(|record| &record.allocations);
                members.map(move |member| (*member, interruption))
            });
        let mut replaceable = HashMap::new();
        let stops =
            of_units
                .chain(changes.member_interruptions)
                .filter_map(|(id, interruption)| {
                    let record = state.dispatches().of(id)?;
                    let stands = interruption != Interruption::Lost
                        || *replaceable
                            .entry(record.id)
                            .or_insert_with(|| is_replaceable(&state, record));
                    stands.then(|| Stop::new(id, interruption.into()))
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

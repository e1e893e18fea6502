//! What the state asks of a dispatcher.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::id::{AllocId, JobKey};
use muster_model::node::Fingerprint;
use muster_state::{Position, State};

use super::DispatchStore;

/// What becomes one job in the batch system: an allocation, or all of a gang's.
#[derive(Clone, Debug)]
pub struct Unit {
    pub pool: String,
    /// By rank, and never empty. Their peers' addresses are unspecified ones, to be filled in.
    pub allocations: Vec<Arc<Allocation>>,
    /// Its partition, for the tasks' environment.
    pub node: Arc<Fingerprint>,
    pub precedence: Precedence,
}

/// A job's place in line, after any `job priority` and `job move`. The least goes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence(Reverse<i32>, Position);

/// What is to be done about a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// See it submitted, and watch it.
    Follow,
    /// It is to move to its job's other pool. Keep it from ever starting and commit `Interruption::Withdrawn`, after which
    /// it is due to be cancelled. If it has started after all, follow it.
    Withdraw,
    /// One of its allocations is no longer wanted. With `kill`, its time to stop in is over.
    Cancel { kill: bool },
    /// It has ended, and its directory is kept for its logs and data.
    Keep,
    /// It has ended, and its job is purged, its allocations are collected or it is a released orphan.
    CleanUp,
}

impl Precedence {
    pub fn priority(&self) -> i32 {
        self.0.0
    }

    fn of(state: &State, job: &JobKey) -> Option<Self> {
        let record = state.job(job)?;
        Some(Self(Reverse(record.priority()), record.position()))
    }
}

impl Unit {
    pub fn id(&self) -> AllocId {
        self.allocations[0].id()
    }

    /// Its record, as it is to be opened.
    pub fn record(&self, user: String, directory: String) -> Dispatch {
        new_record(&self.node, &self.pool, &self.allocations, user, directory)
    }
}

/// `members` are by rank, and never empty.
pub fn new_record(
    node: &Fingerprint,
    pool: &str,
    members: &[Arc<Allocation>],
    user: String,
    directory: String,
) -> Dispatch {
    let partition = node.partition.as_ref();
    Dispatch {
        id: members[0].id(),
        system: partition
            .map(|partition| partition.system.clone())
            .unwrap_or_default(),
        pool: pool.into(),
        job: members[0].key().clone(),
        allocations: members.iter().map(|member| member.id()).collect(),
        user,
        directory,
        created: SystemTime::now().into(),
        job_id: None,
        cancel: None,
        overdue: false,
        phase: Phase::Submitting,
        status: String::new(),
        machines: Vec::new(),
        started: Default::default(),
        stderr: String::new(),
        notes: BTreeMap::new(),
    }
}

impl DispatchStore {
    /// The units that have no record and wait for no other run to end, first in line first. One that
    /// is stopped before it has a record just leaves this list: the server ends it.
    pub fn admitted(&self) -> Vec<Unit> {
        let state = self.state();
        let mut units = Vec::new();
        for (node, _) in state
            .partitions()
            .filter(|(_, partition)| partition.system == self.system)
        {
            let mut gangs = BTreeMap::<_, Vec<_>>::new();
            for allocation in state.allocations().on_node(node.id()) {
                if is_ready(&state, allocation) {
                    // All members of one start come from one plan.
                    let alone =
                        Some(allocation.id()).filter(|_| allocation.template.roster.is_none());
                    let start = (allocation.key(), allocation.create_index, alone);
                    gangs.entry(start).or_default().push(allocation.clone());
                }
            }
            let unit = |members| unit(&state, members, &node.fingerprint);
            units.extend(gangs.into_values().filter_map(unit));
        }
        units.sort_by_cached_key(|unit| {
            let first = &unit.allocations[0];
            (unit.precedence.clone(), first.template.group, first.index())
        });
        units
    }

    /// The unit of a record, to submit it again. `None` once its job or any allocation is gone, and
    /// for an orphan.
    pub fn unit(&self, record: &Dispatch) -> Option<Unit> {
        let state = self.state();
        let members = record.allocations.iter();
        let members = members.map(|id| state.allocations().get(*id).cloned());
        let members: Vec<_> = members.collect::<Option<_>>()?;
        let first = members.first().filter(|first| !first.is_orphan())?;
        let node = &state.node(first.node())?.fingerprint;
        Some(Unit {
            pool: record.pool.clone(),
            ..unit(&state, members, node)?
        })
    }

    pub fn records(&self) -> Vec<Arc<Dispatch>> {
        let state = self.state();
        let all = state.dispatches().all();
        all.filter(|record| record.system == self.system)
            .cloned()
            .collect()
    }

    pub fn due(&self, record: &Dispatch) -> Due {
        let state = self.state();
        let members = || (record.allocations.iter()).map(|id| state.allocations().get(*id));
        if record.phase == Phase::Ended {
            let is_owned = |run: &Allocation| state.job(run.key()).is_some_and(|job| job.owns(run));
            return match members()
                .flatten()
                .any(|member| is_owned(member) || member.is_kept_orphan())
            {
                true => Due::Keep,
                false => Due::CleanUp,
            };
        }
        if record.cancel.is_none()
            && members().all(|run| run.is_some_and(|run| is_left_to_run(run)))
        {
            return match record.overdue && record.phase <= Phase::Queued {
                true => Due::Withdraw,
                false => Due::Follow,
            };
        }
        let kill = members()
            .flatten()
            .any(|run| run.progress().transition.kill);
        Due::Cancel { kill }
    }

    /// `None` once the job is purged.
    pub fn precedence(&self, job: &JobKey) -> Option<Precedence> {
        Precedence::of(&self.state(), job)
    }

    /// Whose directory has the data that an allocation is to start with, and that one's record.
    pub fn inheritance(&self, heir: &Allocation) -> Option<(AllocId, Arc<Dispatch>)> {
        let state = self.state();
        let holder = state
            .forebears(heir)
            .last()
            .filter(|run| run.holds_disk())?;
        let record = state.dispatches().of(holder.id())?;
        let is_passed_on = heir.group().ephemeral_disk().is_sticky()
            || holder.progress().stop == Some(StopReason::Displaced);
        (is_passed_on && record.system == self.system).then(|| (holder.id(), record.clone()))
    }
}

/// What the batch system is preempting has its grace period from there, which a cancel would cut
/// short.
fn is_left_to_run(allocation: &Allocation) -> bool {
    let stop = allocation.progress().stop;
    stop.is_none_or(|reason| reason == StopReason::Displaced)
}

/// Whether it has no record yet, and waits for nothing but its submission.
pub fn is_ready(state: &State, allocation: &Allocation) -> bool {
    let awaited = || {
        let waits_for = allocation.origin().waits_for.iter();
        let waits_for = waits_for.filter_map(|id| state.allocations().get(*id));
        waits_for.chain(state.forebears(allocation))
    };
    allocation.is_live()
        && !allocation.is_orphan()
        && allocation.progress().began.is_none()
        && state.dispatches().of(allocation.id()).is_none()
        && awaited().all(|run| run.has_ended())
}

/// `None` unless it is whole.
fn unit(state: &State, mut members: Vec<Arc<Allocation>>, node: &Arc<Fingerprint>) -> Option<Unit> {
    members.sort_by_key(|run| (run.template.group, run.index()));
    let first = members.first()?;
    let size = first
        .template
        .roster
        .as_ref()
        .map_or(1, |roster| roster.peers.len());
    if members.len() != size {
        return None;
    }
    Some(Unit {
        pool: state.pool_of(first).to_owned(),
        precedence: Precedence::of(state, first.key())?,
        node: node.clone(),
        allocations: members,
    })
}

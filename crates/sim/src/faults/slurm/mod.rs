//! A simulated Slurm with one partition, behind the state's real commands for dispatched work.

mod cluster;
mod dispatcher;

use std::sync::Arc;

use muster_model::dispatch::{BatchPartition, BatchSystem, Phase};
use muster_model::id::AllocId;
use muster_model::inventory::Size;
use muster_model::node::Fingerprint;
use muster_model::resources::Resource;
use muster_state::{DispatchCommand, State};

use self::cluster::{Cluster, End, JobId, Stage};
use self::dispatcher::Poll;
use super::Tally;
use super::clock::Clock;
use super::conditions::Conditions;
use super::describe::label;
use super::history::{Action, History};
use super::leader::Leader;
use super::violation::{Checked, ensure};
use crate::fleet;

/// The name of the system, of its partition and of that one's pool.
pub(super) const POOL: &str = "slurm";
const UNLIMITED: i64 = 1 << 40;

#[derive(Debug)]
pub(super) enum Event {
    /// A fault is about to cause one of the next events.
    Disturb,
    /// No command gets through for a while. Jobs go on.
    Outage,
    Submitted(JobId),
    Starts(JobId),
    Ends(JobId, End),
}

pub(super) struct Slurm {
    cluster: Cluster,
    /// The node that represents the partition in the state.
    partition: Arc<Fingerprint>,
}

fn partition(capacity: Option<i64>) -> Arc<Fingerprint> {
    let partition = BatchPartition {
        system: POOL.into(),
        pools: [POOL.into()].into(),
        capacity: Size {
            cpus: 2,
            memory_mb: capacity.unwrap_or(4000).unsigned_abs(),
            gpus: 0,
        },
    };
    let total = [
        (Resource::CPU, UNLIMITED),
        (Resource::VCORE, UNLIMITED),
        (Resource::MEMORY, capacity.unwrap_or(UNLIMITED)),
    ];
    Arc::new(Fingerprint {
        name: POOL.into(),
        pool: POOL.into(),
        drivers: Default::default(),
        total: total.into_iter().collect(),
        partition: Some(Box::new(partition)),
        ..fleet::generated(u32::MAX)
    })
}

impl Slurm {
    pub(super) fn new(clock: &mut Clock) -> Self {
        clock.soon(20_000, Event::Disturb);
        let capacity = clock.pick(&[None, None, Some(1000), Some(2000)]);
        Self {
            cluster: Cluster::new(capacity),
            partition: partition(capacity),
        }
    }

    pub(super) fn has_capacity_limit(&self) -> bool {
        self.cluster.capacity.is_some()
    }

    pub(super) fn lift_capacity_limit(&mut self) {
        (self.cluster.capacity, self.partition) = (None, partition(None));
    }

    pub(super) fn tally(&self) -> Tally {
        self.cluster.tally
    }

    pub(super) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.cluster.actions)
    }

    /// The servers go back to an earlier state. Directories are all that can tell them what has run.
    pub(super) fn lose_history(&mut self, history: &mut History) {
        self.cluster.forget_removed_work();
        let directories = &self.cluster.directories;
        history.forget_results(self.partition.id, |id| !directories.contains_key(&id));
    }

    pub(super) fn handle(
        &mut self,
        event: Event,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        match event {
            Event::Disturb if conditions.has_faults => {
                clock.soon(25_000, Event::Disturb);
                if let Some(fault) = self.random_fault(clock) {
                    clock.soon(10, fault);
                }
            }
            Event::Disturb => {}
            Event::Outage => self.cluster.down_until = clock.within(30_000),
            Event::Submitted(job) => self.cluster.enqueue(job, clock)?,
            Event::Starts(job) => self.cluster.start(job, clock, conditions)?,
            Event::Ends(job, end) => self.cluster.end(job, end),
        }
        Ok(())
    }

    fn random_fault(&self, clock: &mut Clock) -> Option<Event> {
        let end = match clock.below(6) {
            0 => return Some(Event::Outage),
            1 => End::Cancelled,
            2 => End::NodeFailed,
            _ => End::Preempted,
        };
        let jobs = self.cluster.jobs.iter();
        let targets = jobs.filter(|(_, job)| {
            job.stage == Stage::Running || (job.is_live() && end == End::Cancelled)
        });
        let targets: Vec<_> = targets.map(|(id, _)| *id).collect();
        (!targets.is_empty()).then(|| Event::Ends(clock.pick(&targets), end))
    }

    /// The dispatcher waits for its last commit before it looks again.
    pub(super) fn poll(
        &mut self,
        leader: &mut Leader,
        state: &State,
        history: &History,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        if clock.now < self.cluster.down_until || leader.is_dispatching() {
            return Ok(());
        }
        let known = state.node(self.partition.id);
        let commands = if known.is_some_and(|node| node.fingerprint == self.partition) {
            let poll = Poll {
                cluster: &mut self.cluster,
                partition: self.partition.id,
                state,
                now: leader.now(clock),
                history,
                clock,
                conditions,
            };
            poll.run()?
        } else {
            let system = BatchSystem {
                name: POOL.into(),
                pools: [(POOL.into(), String::new())].into(),
                ..BatchSystem::default()
            };
            let partitions = vec![self.partition.clone()];
            vec![dispatcher::command(DispatchCommand::Announce {
                system,
                partitions,
            })]
        };
        leader.dispatch(commands, clock);
        Ok(())
    }

    /// The records that the next poll is to remove, with their directories.
    pub(super) fn spent_records(state: &State) -> Vec<AllocId> {
        let spent = (state.dispatches().all()).filter(|record| dispatcher::is_spent(state, record));
        spent.map(|record| record.id).collect()
    }

    /// All its work is batch work, so at rest only the directories of known results are left.
    /// `spent` are the records that were due for removal some polls ago.
    pub(super) fn check_at_rest(&self, state: &State, spent: &[AllocId]) -> Checked {
        for allocation in state.allocations().on_node(self.partition.id) {
            ensure!(
                NoLeak,
                allocation.has_ended(),
                "{} is stuck in the partition",
                label(allocation)
            );
        }
        for record in state.dispatches().all() {
            let is_kept = record.phase == Phase::Ended && !spent.contains(&record.id);
            ensure!(
                NoLeak,
                is_kept,
                "the record of dispatch {} is left behind",
                record.id
            );
        }
        for id in self.cluster.directories.keys() {
            let has_record = state.dispatches().of(*id).is_some();
            ensure!(
                NoLeak,
                has_record,
                "the directory of dispatch {id} is left behind"
            );
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> Vec<String> {
        let jobs = self.cluster.jobs.iter();
        jobs.map(|(id, job)| format!("Slurm job {}: {job:?}", id.0))
            .collect()
    }
}

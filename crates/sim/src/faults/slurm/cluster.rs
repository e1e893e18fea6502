//! Slurm itself, and the shared file system that has a directory for each dispatch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::dispatch::Dispatch;
use muster_model::id::AllocId;
use muster_model::resources::Resource;
use muster_model::time::Timestamp;

use super::Event;
use crate::faults::clock::{Clock, START};
use crate::faults::conditions::Conditions;
use crate::faults::describe::label;
use crate::faults::history::Action;
use crate::faults::violation::{Checked, ensure};
use crate::faults::{Flaw, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::faults) struct JobId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::faults) enum End {
    Succeeded,
    Failed,
    Preempted,
    Cancelled,
    NodeFailed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    Running,
    Ended(End),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) dispatch: AllocId,
    pub(super) stage: Stage,
}

/// Which of a dispatch's jobs may run. A submission that is repeated makes several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Claim {
    #[default]
    Open,
    Job(JobId),
    /// The dispatcher has taken it, so none will.
    Sealed,
}

/// What a directory says of its work, for a state that has lost it.
#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) record: Arc<Dispatch>,
    pub(super) members: Vec<Arc<Allocation>>,
}

#[derive(Default)]
pub(super) struct Directory {
    /// `None` if it was made only to seal its claim.
    pub(super) receipt: Option<Receipt>,
    pub(super) claim: Claim,
    pub(super) has_stop_order: bool,
}

pub(super) struct Cluster {
    /// The most memory that muster may have in the partition at once, in MB.
    pub(super) capacity: Option<i64>,
    pub(super) down_until: Timestamp,
    pub(super) jobs: BTreeMap<JobId, Job>,
    pub(super) directories: BTreeMap<AllocId, Directory>,
    /// The submissions that are on their way.
    in_transit: BTreeMap<JobId, Receipt>,
    /// The dispatches whose tasks have been started.
    started: BTreeSet<AllocId>,
    submissions: u64,
    pub(super) actions: Vec<Action>,
    pub(super) tally: Tally,
}

impl Job {
    pub(super) fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Ended(_))
    }
}

impl Cluster {
    pub(super) fn new(capacity: Option<i64>) -> Self {
        Self {
            capacity,
            down_until: START,
            jobs: BTreeMap::new(),
            directories: BTreeMap::new(),
            in_transit: BTreeMap::new(),
            started: BTreeSet::new(),
            submissions: 0,
            actions: Vec::new(),
            tally: Tally::default(),
        }
    }

    pub(super) fn claim(&self, dispatch: AllocId) -> Claim {
        (self.directories.get(&dispatch)).map_or(Claim::Open, |directory| directory.claim)
    }

    /// The job that counts for a dispatch: the claim's holder, or until there is one, any that may become it.
    pub(super) fn followed_job(&self, dispatch: AllocId) -> Option<(JobId, Job)> {
        let jobs = self.jobs.iter().map(|(id, job)| (*id, *job));
        let mut own = jobs.filter(|(_, job)| job.dispatch == dispatch);
        match self.claim(dispatch) {
            Claim::Job(holder) => own.find(|(id, _)| *id == holder),
            Claim::Open | Claim::Sealed => own.min_by_key(|(_, job)| !job.is_live()),
        }
    }

    /// `sbatch`, with no answer. It may take effect at once, late or never.
    pub(super) fn submit(&mut self, receipt: Receipt, clock: &mut Clock, conditions: &Conditions) {
        let delay = match conditions.has_faults {
            true => clock.pick(&[None, Some(15_000), Some(500), Some(500), Some(500)]),
            false => Some(500),
        };
        if let Some(delay) = delay {
            self.submissions += 1;
            let id = JobId(self.submissions);
            self.in_transit.insert(id, receipt);
            clock.soon(delay, Event::Submitted(id));
        }
    }

    pub(super) fn enqueue(&mut self, id: JobId, clock: &mut Clock) -> Checked {
        let receipt = self.in_transit.remove(&id);
        let Some(receipt) = receipt.filter(|_| self.down_until <= clock.now) else {
            return Ok(());
        };
        let (dispatch, stage) = (receipt.record.id, Stage::Queued);
        self.tally.batch_jobs += 1;
        self.tally.duplicate_batch_jobs += u64::from(self.followed_job(dispatch).is_some());
        self.jobs.insert(id, Job { dispatch, stage });
        let directory = self.directories.entry(dispatch).or_default();
        directory.receipt.get_or_insert(receipt);
        clock.soon(20_000, Event::Starts(id));
        self.check_load()
    }

    /// By what is really queued or running and can hold its claim, whatever the servers believe.
    fn check_load(&self) -> Checked {
        let Some(capacity) = self.capacity else {
            return Ok(());
        };
        let active = self.directories.iter().filter(|(id, directory)| {
            directory.claim != Claim::Sealed
                && self
                    .followed_job(**id)
                    .is_some_and(|(_, job)| job.is_live())
        });
        let receipts = active.filter_map(|(_, directory)| directory.receipt.as_ref());
        let members = receipts.flat_map(|receipt| &receipt.members);
        let used: i64 = (members.map(|member| member.template.demand.get(&Resource::MEMORY))).sum();
        ensure!(
            Capacity,
            used <= capacity,
            "the partition really has {used} of {capacity} MB"
        );
        Ok(())
    }

    /// A job's script takes the claim, or exits at once.
    pub(super) fn start(
        &mut self,
        id: JobId,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        let Some(job) = self
            .jobs
            .get_mut(&id)
            .filter(|job| job.stage == Stage::Queued)
        else {
            return Ok(());
        };
        job.stage = Stage::Ended(End::Failed);
        let directory = self.directories.get_mut(&job.dispatch);
        let may_run = |claim| claim == Claim::Open || conditions.has(Flaw::BatchJobsTakeNoClaim);
        let Some(Directory {
            receipt: Some(receipt),
            claim,
            ..
        }) = directory.filter(|directory| may_run(directory.claim))
        else {
            return Ok(());
        };
        (*claim, job.stage) = (Claim::Job(id), Stage::Running);
        let (first, count) = (&receipt.members[0], receipt.members.len());
        let is_first_run = self.started.insert(job.dispatch);
        ensure!(
            AtMostOnce,
            is_first_run,
            "{} runs twice in Slurm",
            label(first)
        );
        let size = first
            .template
            .roster
            .as_ref()
            .map_or(1, |roster| roster.peers.len());
        ensure!(
            WholeGang,
            count == size,
            "{} runs in Slurm with {count} of {size} members",
            label(first)
        );
        let fails = conditions.has_faults && clock.one_in(8);
        clock.soon(
            60_000,
            Event::Ends(id, if fails { End::Failed } else { End::Succeeded }),
        );
        Ok(())
    }

    pub(super) fn end(&mut self, id: JobId, end: End) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.is_live()) else {
            return;
        };
        job.stage = Stage::Ended(end);
        self.tally.preempted_batch_jobs += u64::from(end == End::Preempted);
        let directory = self.directories.get(&job.dispatch);
        if let Some(receipt) = directory.and_then(|directory| directory.receipt.as_ref())
            && end == End::Succeeded
        {
            let members = receipt.record.allocations.iter();
            self.actions
                .extend(members.map(|id| Action::Succeeded(*id)));
        }
    }

    /// Takes a dispatch's claim unless a job has, so that no late submission can run.
    pub(super) fn seal(&mut self, dispatch: AllocId) {
        let directory = self.directories.entry(dispatch).or_default();
        if directory.claim == Claim::Open {
            directory.claim = Claim::Sealed;
        }
    }

    /// A job that is told to stop may still get to its own end first.
    pub(super) fn cancel(&mut self, dispatch: AllocId, clock: &mut Clock) {
        self.seal(dispatch);
        self.directories.entry(dispatch).or_default().has_stop_order = true;
        for (id, job) in &self.jobs {
            if job.dispatch == dispatch && job.is_live() {
                clock.soon(8000, Event::Ends(*id, End::Cancelled));
            }
        }
    }

    /// No submission is so late that it outlasts its dispatch's directory, and with that the claim.
    pub(super) fn remove_directory(&mut self, dispatch: AllocId) {
        self.directories.remove(&dispatch);
        self.in_transit
            .retain(|_, receipt| receipt.record.id != dispatch);
        self.jobs
            .retain(|_, job| job.dispatch != dispatch || job.stage == Stage::Running);
    }

    /// Servers that have lost history may run again what has left no directory.
    pub(super) fn forget_removed_work(&mut self) {
        (self.started).retain(|dispatch| self.directories.contains_key(dispatch));
    }
}

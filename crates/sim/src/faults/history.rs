//! Remembers what has really happened, through every restore, and checks the servers against that:
//! no finished work runs again, no unfinished work counts as finished, no wanted disk is deleted, and
//! no timer notices a clock that jumps. It uses none of the state's own rules for these.

use std::collections::{BTreeMap, BTreeSet};

use muster_model::Index;
use muster_model::allocation::{Allocation, ClientStatus, StopReason};
use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::job::Job;
use muster_model::time::{Span, Timestamp};
use muster_state::{Change, Delta, JobRecord, State};

use super::describe::label;
use super::leader::KEPT_FOR;
use super::machine::Machine;
use super::slurm;
use super::violation::{Checked, ensure, violated};

/// The contents of a sticky disk, named after the allocation that first wrote them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Data(pub(super) AllocId);

pub(super) enum Action {
    /// A batch task got to its end by itself.
    Succeeded(AllocId),
    /// The servers stopped listing an allocation, so its machine removes it.
    WasForgotten(AllocId),
    Deleted(AllocId, Data),
}

/// Counts the times that users have asked for a batch job's work anew.
type Run = usize;

/// What has really happened to one allocation. Times are the true ones.
#[derive(Default)]
struct Record {
    has_succeeded: bool,
    /// Some history of the servers has seen it end, or given it up.
    has_ended: bool,
    /// The value of [`History::scale_downs`] when it was placed.
    scale_downs: usize,
    began: Option<Timestamp>,
    /// When the present history first saw it ended.
    ended: Option<Timestamp>,
}

#[derive(Default)]
pub(super) struct History {
    allocations: BTreeMap<AllocId, Record>,
    /// By each version's index and time of submission, which together never repeat.
    runs: BTreeMap<(Index, Timestamp), Run>,
    /// The copies that servers have heard succeed, by run and index.
    finished: BTreeMap<(Run, u32), (AllocId, NodeId)>,
    wanted: BTreeSet<Data>,
    /// How often users have stopped or scaled down the job that has sticky disks.
    scale_downs: usize,
    pub(super) launches: BTreeMap<JobKey, Timestamp>,
}

fn version_of(job: &Job) -> (Index, Timestamp) {
    (job.job_modify_index(), job.submit_time())
}

fn is_sticky(job: &Job) -> bool {
    job.groups[0].ephemeral_disk().is_sticky()
}

/// Knows only the few fields that the simulated users change.
fn does_the_same(old: &Job, new: &Job) -> bool {
    let [old_group, new_group] = [old, new].map(|job| &job.groups[0]);
    let [old_task, new_task] = [old_group, new_group].map(|group| &group.tasks[0]);
    !(old.is_stopped() || new.is_stopped())
        && (&old.meta, &old_group.networks) == (&new.meta, &new_group.networks)
        && (&old_task.env, old_task.resources()) == (&new_task.env, new_task.resources())
}

fn counts_as_success(allocation: &Allocation) -> bool {
    allocation.job().job_type().is_batch()
        && allocation.status() == ClientStatus::Complete
        && allocation.is_wanted()
}

impl History {
    /// Takes in what the machines have done, and the `other` actions of a batch system.
    pub(super) fn see_actions(&mut self, machines: &mut [Machine], other: Vec<Action>) -> Checked {
        let actions = machines
            .iter_mut()
            .flat_map(|machine| machine.actions.drain(..));
        for action in actions.chain(other).collect::<Vec<_>>() {
            match action {
                Action::Succeeded(id) => {
                    self.allocations.entry(id).or_default().has_succeeded = true
                }
                Action::WasForgotten(id) => ensure!(
                    NoLoss,
                    self.allocations
                        .get(&id)
                        .is_some_and(|record| record.has_ended),
                    "allocation {id} is removed from its machine, though nobody has ended it"
                ),
                Action::Deleted(id, data) => ensure!(
                    NoLoss,
                    !self.wanted.contains(&data)
                        || machines.iter().any(|machine| machine.has_copy_of(data)),
                    "the disk of allocation {id} is deleted, and is the last copy of wanted data"
                ),
            }
        }
        Ok(())
    }

    pub(super) fn see_change(
        &mut self,
        change: &Change,
        is_planned: bool,
        machines: &[Machine],
        now: Timestamp,
    ) -> Checked {
        match change {
            Change::Job(delta) => self.see_job(delta, now),
            Change::Allocation(Delta::Removed(old)) if !old.is_orphan() => {
                let ended = self
                    .allocations
                    .get(&old.id())
                    .and_then(|record| record.ended);
                let is_early = ended.is_some_and(|ended| now - ended < Span::from(KEPT_FOR));
                ensure!(
                    NoEarlyTimer,
                    !is_early,
                    "{} is collected too early",
                    label(old)
                );
            }
            Change::Allocation(Delta::Created(new)) if is_planned => {
                self.allocations.entry(new.id()).or_default().scale_downs = self.scale_downs;
                // After a restore, a dispatcher holds such a copy back until it has found the result.
                if new.job().pool() != slurm::POOL {
                    self.check_unfinished(new)?;
                }
            }
            Change::Allocation(delta) => self.see_progress(delta, machines, now)?,
            _ => {}
        }
        Ok(())
    }

    /// For an allocation that is about to be run.
    pub(super) fn check_unfinished(&self, new: &Allocation) -> Checked {
        if let Some((earlier, _)) = self.copy_of(new).and_then(|copy| self.finished.get(&copy)) {
            violated!(
                AtMostOnce,
                "{} runs again what {earlier} has finished",
                label(new)
            );
        }
        Ok(())
    }

    /// Lets the copies run again whose results on `node` the servers have no way to find.
    pub(super) fn forget_results(&mut self, node: NodeId, is_lost: impl Fn(AllocId) -> bool) {
        (self.finished).retain(|_, (id, holder)| *holder != node || !is_lost(*id));
    }

    fn see_job(&mut self, delta: &Delta<JobRecord>, now: Timestamp) {
        let [old, new] =
            [delta.before(), delta.after()].map(|side| side.map(|record| record.job()));
        if let Some(record) = delta.after()
            && delta.before().map(|old| old.last_launch) != Some(record.last_launch)
        {
            self.launches.insert(record.key.clone(), now);
        }
        if old.map(|job| version_of(job)) == new.map(|job| version_of(job)) {
            return;
        }
        let count = |job: Option<&std::sync::Arc<Job>>| {
            job.filter(|job| !job.is_stopped())
                .map_or(0, |job| job.groups[0].count())
        };
        if old.is_some_and(|job| is_sticky(job)) && count(new) < count(old) {
            self.scale_downs += 1;
            self.wanted.clear();
        }
        if let Some(new) = new {
            let same = old.filter(|old| does_the_same(old, new));
            let run = same.and_then(|old| self.runs.get(&version_of(old)).copied());
            self.runs
                .insert(version_of(new), run.unwrap_or(self.runs.len()));
        }
    }

    /// `None` unless it is a copy that has to succeed only once. A gang starts again whole.
    fn copy_of(&self, allocation: &Allocation) -> Option<(Run, u32)> {
        let job = allocation.job();
        let run = self.runs.get(&version_of(job))?;
        (job.job_type().is_batch() && !job.is_gang()).then_some((*run, allocation.index()))
    }

    fn see_progress(
        &mut self,
        delta: &Delta<Allocation>,
        machines: &[Machine],
        now: Timestamp,
    ) -> Checked {
        let (old, new) = (delta.before(), delta.latest());
        let (id, progress, copy) = (new.id(), new.progress(), self.copy_of(new));
        let record = self.allocations.entry(id).or_default();
        if new.has_ended() {
            record.has_ended = true;
            record.ended.get_or_insert(now);
        }
        if progress.began.is_some() {
            record.began.get_or_insert(now);
        }
        if progress.stop == Some(StopReason::RanOut)
            && old.is_some_and(|old| old.is_wanted() && old.progress().began.is_some())
            && let Some((began, limit)) = record.began.zip(new.group().max_run_duration)
        {
            ensure!(
                NoEarlyTimer,
                now - began >= limit,
                "{} is stopped before its time",
                label(new)
            );
        }
        if counts_as_success(new) {
            ensure!(
                TrueResult,
                record.has_succeeded,
                "{} counts as finished, but was cut short",
                label(new)
            );
            if let Some(copy) = copy.filter(|_| !new.is_orphan()) {
                self.finished.entry(copy).or_insert((id, new.node()));
            }
        }
        if progress.stop == Some(StopReason::Lost) {
            // Its machine was away for too long after a restore.
            self.finished.retain(|_, (finished, _)| *finished != id);
        }
        let data = machines.iter().find_map(|machine| machine.data_of(id));
        if let Some(data) = data {
            let is_news = new.holds_disk() && !old.is_some_and(|old| old.holds_disk());
            if progress.discarded {
                self.wanted.remove(&data);
            } else if is_news && new.is_live() && record.scale_downs == self.scale_downs {
                self.wanted.insert(data);
            }
        }
        Ok(())
    }

    /// The servers go back to an earlier state. A copy that its job does not ask for there may run again
    /// if the job grows, and what that state has seen end was seen no later than is recorded here.
    pub(super) fn go_back_to(&mut self, state: &State) {
        let counts = state.jobs(..).filter_map(|record| {
            let run = self.runs.get(&version_of(record.job()))?;
            Some((*run, record.job().groups[0].count()))
        });
        let counts: BTreeMap<_, _> = counts.collect();
        (self.finished)
            .retain(|(run, index), _| counts.get(run).is_some_and(|count| index < count));
    }

    /// The servers stop waiting. What the machines that they have not heard have finished may run again.
    pub(super) fn end_recovery(
        &mut self,
        state: &State,
        machines: &[Machine],
        heard: &BTreeSet<NodeId>,
    ) {
        for machine in machines {
            let node = machine.fingerprint.id;
            let is_known = machine
                .affiliation
                .position
                .is_some_and(|at| state.has_passed(at));
            if !is_known && !heard.contains(&node) {
                self.forget_results(node, |_| true);
            }
        }
    }
}

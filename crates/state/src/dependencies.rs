//! Jobs that start only after others have succeeded.

use std::collections::BTreeMap;

use muster_model::allocation::ClientStatus;
use muster_model::id::JobKey;
use muster_model::job::Job;

use crate::{JobRecord, JobStatus, State};

/// What became of a job, for those that depend on it.
pub(crate) enum Fate {
    Open,
    Succeeded,
    /// Completes a sentence about the job.
    Failed(&'static str),
}

impl JobRecord {
    pub(crate) fn never_finishes(&self) -> bool {
        self.is_parent() || !self.job().job_type().is_batch()
    }
}

impl State {
    pub(crate) fn fate(&self, record: &JobRecord) -> Fate {
        if record.never_finishes() {
            return Fate::Failed("is not a batch job, and never finishes");
        }
        if record.status != JobStatus::Dead {
            return Fate::Open;
        }
        if record.job().is_stopped() {
            return Fate::Failed("was stopped");
        }
        let last_runs = || {
            let runs = self.allocations.of_job(&record.key);
            runs.filter(|it| record.owns(it) && it.progress().next.is_none())
        };
        // A version that scales a job to nothing has no runs, and stops those of the one before.
        let version = last_runs().map(|it| it.job().version()).max();
        let done = last_runs()
            .filter(|it| Some(it.job().version()) == version)
            .all(|it| it.is_wanted() && it.status() == ClientStatus::Complete);
        // Deleting its evaluation ends a job with copies that were never placed.
        let completed = |name| record.summary.get(name).map_or(0, |it| it.complete);
        let has_run = record.job().job_type().is_system()
            || (record.job().groups.iter()).all(|it| completed(it.name()) >= it.count());
        if done && has_run && record.failure.is_none() {
            Fate::Succeeded
        } else {
            Fate::Failed("failed")
        }
    }

    pub fn has_succeeded(&self, record: &JobRecord) -> bool {
        matches!(self.fate(record), Fate::Succeeded)
    }

    /// The jobs that still wait for this one.
    pub(crate) fn dependents_of(&self, key: &JobKey) -> Vec<JobKey> {
        let pairs = self.dependents.range((key.clone(), JobKey::new("", ""))..);
        let own = pairs.take_while(|(dependency, _)| dependency == key);
        own.map(|(_, dependent)| dependent.clone()).collect()
    }

    pub(crate) fn list_dependent(&mut self, record: &JobRecord, listed: bool) {
        for id in &record.awaits {
            let pair = (JobKey::new(record.key.namespace(), id), record.key.clone());
            if listed {
                self.dependents.insert(pair);
            } else {
                self.dependents.remove(&pair);
            }
        }
    }

    /// Why a job that was submitted now would end without starting.
    pub fn failed_dependency(&self, job: &Job) -> Option<String> {
        job.dependencies().into_iter().find_map(|id| {
            match self.fate(self.job(&JobKey::new(job.namespace(), id))?) {
                Fate::Failed(how) => Some(format!("its dependency {id:?} {how}")),
                Fate::Open | Fate::Succeeded => None,
            }
        })
    }

    /// Why a job's dependencies could never be met.
    pub fn dependency_problem(&self, job: &Job) -> Option<String> {
        let record = |id: &str| self.job(&JobKey::new(job.namespace(), id));
        let dependencies = job.dependencies();
        if dependencies.contains(job.id()) {
            return Some(format!("after makes a cycle: {0} -> {0}", job.id()));
        }
        let is_endless = |id: &&&str| record(id).is_some_and(|it| it.never_finishes());
        if let Some(id) = dependencies.iter().find(is_endless) {
            return Some(format!(
                "after: job {id:?} never finishes; only batch jobs can be waited for"
            ));
        }
        // Each job that is waited for, however indirectly, and the one that waits for it.
        let mut reached: BTreeMap<&str, &str> =
            dependencies.iter().map(|id| (*id, job.id())).collect();
        let mut frontier: Vec<&str> = dependencies.into_iter().collect();
        while let Some(id) = frontier.pop() {
            for next in record(id).into_iter().flat_map(|record| &record.awaits) {
                if next == job.id() {
                    let back = std::iter::successors(Some(id), |id| reached.get(id).copied());
                    let mut cycle: Vec<_> = back.collect();
                    cycle.reverse();
                    cycle.push(job.id());
                    return Some(format!("after makes a cycle: {}", cycle.join(" -> ")));
                }
                reached.entry(next).or_insert_with(|| {
                    frontier.push(next);
                    id
                });
            }
        }
        None
    }
}

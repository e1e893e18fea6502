//! Matching what a node holds with a state that may never have heard of it.
//!
//! The leader does the matching and puts the result in the command, so that `apply` gives the same state
//! under a release that compares jobs differently.

use std::sync::Arc;

use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::job::Job;
use muster_model::job::packed::Packed;
use muster_model::recovery::{Affiliation, Holding, Receipt, work_digest};

use crate::{Command, Finding, Inventory, State};

/// With the jobs, these keep one entry of the log to a few megabytes at usual sizes.
const RECEIPTS_PER_ENTRY: usize = 2048;
const JOBS_PER_ENTRY: usize = 16;

impl Inventory {
    fn new(node: NodeId) -> Self {
        Self {
            node,
            jobs: Vec::new(),
            findings: Vec::new(),
            missing: Vec::new(),
            is_last: false,
        }
    }

    /// The commands that take in a node's holdings, in order. With `held`, which is all that the node
    /// has any record of besides, the state's other unended allocations there are given up.
    pub fn entries(
        state: &State,
        node: NodeId,
        holdings: Vec<Holding>,
        held: Option<Vec<AllocId>>,
    ) -> Vec<Command> {
        let mut parts = vec![Self::new(node)];
        if let Some(mut held) = held {
            let receipts = holdings.iter().flat_map(|holding| &holding.receipts);
            held.extend(receipts.map(Receipt::id));
            held.sort_unstable();
            let charged = state.allocations.on_node(node).filter(|it| it.is_charged());
            let ids = charged.map(|allocation| allocation.id());
            parts[0].missing = ids.filter(|id| held.binary_search(id).is_err()).collect();
        }
        let mut news = Vec::new();
        for Holding { job, receipts } in holdings {
            let useful = receipts.into_iter().filter_map(|receipt| {
                let job = (job.as_ref())
                    .filter(|_| !receipt.was_collected || state.has_older_version(&receipt));
                let resubmitted = || job.and(state.resubmission_doing(&receipt));
                let version =
                    (state.version_doing(&receipt).or_else(resubmitted)).map(Job::job_modify_index);
                let is_launch = Job::launch_of(&receipt.allocation.template.key).is_some();
                let (is_known, is_useful) = match state.allocations.get(receipt.id()) {
                    Some(known) => {
                        let may_have_succeeded = !known.is_wanted() && receipt.stop.is_none();
                        (
                            true,
                            known.is_charged() || !receipt.has_ended() || may_have_succeeded,
                        )
                    }
                    None => (false, version.is_some() || job.is_some() || is_launch),
                };
                let job = job.cloned().filter(|_| !is_known);
                is_useful.then_some((is_known, receipt, version, job))
            });
            news.extend(useful);
        }
        // What the state knows gives up its room before anything else takes it.
        news.sort_by_key(|(is_known, receipt, ..)| (!is_known, receipt.allocation.create_index));
        for (_, receipt, version, job) in news {
            let is_full = |part: &Self| {
                part.findings.len() >= RECEIPTS_PER_ENTRY || part.jobs.len() >= JOBS_PER_ENTRY
            };
            if parts.last().is_some_and(is_full) {
                parts.push(Self::new(node));
            }
            let last = parts.len() - 1;
            let job = job.map(|job| parts[last].number(job));
            parts[last].findings.push(Finding {
                receipt,
                version,
                job,
            });
        }
        let last = parts.len() - 1;
        parts[last].is_last = true;
        let command = |part| Command::Recover(Box::new(part));
        parts.into_iter().map(command).collect()
    }

    fn number(&mut self, job: Packed) -> usize {
        let is_same = |other: &Packed| Arc::ptr_eq(&other.0, &job.0);
        self.jobs.iter().position(is_same).unwrap_or_else(|| {
            self.jobs.push(job);
            self.jobs.len() - 1
        })
    }
}

impl State {
    /// Leaves out what a node holds only because it has yet to hear that the servers collected it.
    pub fn drop_collected(&self, its: &Affiliation, holdings: &mut [Holding]) {
        if its
            .position
            .is_some_and(|position| self.has_passed(position))
        {
            for holding in holdings {
                (holding.receipts).retain(|receipt| self.allocations.get(receipt.id()).is_some());
            }
        }
    }

    /// Whether the state's job of that name is one that the receipt's job had replaced.
    fn has_older_version(&self, receipt: &Receipt) -> bool {
        let template = &receipt.allocation.template;
        self.job(&template.key).is_some_and(|record| {
            let (own, lost) = (record.job(), &template.job);
            (own.create_index(), own.version()) < (lost.create_index, lost.version)
                && own.submit_time() <= lost.submit_time
        })
    }

    /// The version that placed an allocation or else, if that one is lost, the backup's last version if it does
    /// the same work. The results of an earlier version never count for a later one, which may be meant to run again.
    fn version_doing(&self, receipt: &Receipt) -> Option<&Job> {
        let template = &receipt.allocation.template;
        let (stamp, record) = (&template.job, self.job(&template.key)?);
        let versions = || record.versions().iter().map(|version| &*version.job);
        versions().find(|job| stamp.names(job)).or_else(|| {
            let recovery = self.lineage()?.last_recovery;
            let last = versions().find(|job| job.job_modify_index() < recovery)?;
            let is_later =
                stamp.create_index == record.create_index && stamp.version > last.version();
            let index = receipt.allocation.index();
            (is_later && has_copy(last, &stamp.group, index, stamp.work)).then_some(last)
        })
    }

    /// The current version if it does the same work, as when a job is submitted again before its node is heard.
    fn resubmission_doing(&self, receipt: &Receipt) -> Option<&Job> {
        let template = &receipt.allocation.template;
        let (stamp, job) = (&template.job, self.job(&template.key)?.job());
        let has_failed =
            (receipt.report.as_ref()).is_some_and(|it| it.status == ClientStatus::Failed);
        let is_wanted = receipt.stop.is_none() && !has_failed;
        let index = receipt.allocation.index();
        (is_wanted && has_copy(job, &stamp.group, index, stamp.work)).then_some(job)
    }

    /// An orphan for which a job waits.
    pub fn orphan_in_the_way(&self, key: &JobKey) -> Option<&Arc<Allocation>> {
        (self.allocations.orphans_of(key)).find(|orphan| self.is_in_the_way(orphan))
    }

    /// Whether an orphan holds the name of one of a job's copies. The job then has not ended, so what runs
    /// `after` it waits too. An earlier success is no answer to a later run that did not get to its end.
    pub fn is_in_the_way(&self, orphan: &Allocation) -> bool {
        let record = self.job(orphan.key());
        let Some(record) = record.filter(|record| !record.job().is_stopped()) else {
            return false;
        };
        let has_place =
            (record.group_of(orphan)).is_some_and(|group| orphan.index() < group.count());
        let is_unfinished = record.is_unfinished_orphan(orphan);
        if !has_place || !(is_unfinished || record.yields_to(orphan)) {
            return false;
        }
        let (mut has_earlier_success, mut has_later_success) = (false, false);
        let all = self.allocations.of_job(orphan.key());
        for other in all.filter(|other| other.shares_name_with(orphan)) {
            let is_later = other.create_time > orphan.create_time;
            let is_done = other.has_succeeded() && record.is_current_work(other);
            if (record.owns(other) && other.is_live()) || (is_done && (is_later || !is_unfinished))
            {
                return false;
            }
            has_earlier_success |= is_done;
            has_later_success |= is_later && other.has_succeeded();
        }
        match has_earlier_success {
            true => !has_later_success,
            false => record.yields_to(orphan),
        }
    }

    /// The orphans that become copies of `job` when it is submitted, since they do its work.
    pub fn orphans_doing(&self, job: &Job) -> Vec<AllocId> {
        let does_its_work = |orphan: &Allocation| {
            let (group, index) = (orphan.group().name(), orphan.index());
            orphan.is_kept_orphan() && has_copy(job, group, index, orphan.template.work())
        };
        let mut orphans: Vec<_> = (self.allocations.orphans_of(&job.key()))
            .filter(|orphan| does_its_work(orphan))
            .collect();
        orphans.sort_by_key(|orphan| orphan.create_time);
        orphans.into_iter().map(|orphan| orphan.id()).collect()
    }
}

fn has_copy(job: &Job, group: &str, index: u32, work: u64) -> bool {
    let group = job.group(group).filter(|_| !job.is_stopped());
    group.is_some_and(|group| index < group.count() && work_digest(job, group) == work)
}

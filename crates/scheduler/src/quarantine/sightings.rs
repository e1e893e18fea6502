//! What allocations and pods say about their nodes.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::fast::FixedState;
use muster_engine::suspicion::{Failure, Sighting};
use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::history::{Outcome, Verdict};
use muster_model::job::{JobType, TaskGroup};
use muster_model::time::Timestamp;
use muster_state::{Delta, JobRecord, Refund, State};

use super::{Grievance, Warden};
use crate::pods::{Milestone, Pool};

/// Of each word of a command, so much tells one kind of work from another.
const MAX_WORD_BYTES: usize = 256;

impl Warden {
    pub(crate) fn take_allocation(&mut self, delta: &Delta<Allocation>, state: &State) {
        let Delta::Updated { old, new } = delta else {
            return;
        };
        let has_restarted =
            |run: &Allocation| run.progress().tasks.values().any(|task| task.restarts > 0);
        let does_well = |run: &Allocation| {
            run.is_live() && run.progress().began.is_some() && !has_restarted(run)
        };
        if new.job().job_type() != JobType::Batch
            || !old.is_live()
            || state.partition(new.node()).is_some()
        {
            return;
        }
        match (does_well(old), does_well(new)) {
            (false, true) => self.note_start(new),
            (true, false) => self.evidence.note_gone(kind_of(new), new.id()),
            _ => {}
        }
        if new.has_succeeded() {
            self.back_offs.note_success(new.node(), kind_of(new));
            self.note_success(sighting_of(new), new.finish_time());
        } else if new.status() == ClientStatus::Failed
            && new.is_wanted()
            && Verdict::of(new).outcome == Outcome::Failed
        {
            let previous = new
                .origin()
                .previous
                .and_then(|id| state.allocations().get(id));
            let (user, namespace) = (
                &new.template.membership.submitter.user,
                new.key().namespace(),
            );
            self.note_failure(Failure {
                sighting: Arc::new(sighting_of(new)),
                time: new.finish_time(),
                is_repeat: previous.is_some_and(|old| {
                    old.status() == ClientStatus::Failed && old.node() != new.node()
                }),
                detail: Grievance {
                    tenant: if user.is_empty() { namespace } else { user }.into(),
                    refund: Some(refund_of(new)),
                },
            });
        }
    }

    /// For one of a batch job that has begun.
    pub(super) fn note_start(&mut self, allocation: &Allocation) {
        let began = allocation
            .progress()
            .began
            .unwrap_or(allocation.create_time);
        let sighting = sighting_of(allocation);
        self.back_offs.note_start(&sighting, began);
        self.evidence.note_start(sighting, began);
    }

    pub(crate) fn take_milestones(&mut self, pool: &mut Pool, state: &State, now: Timestamp) {
        for (milestone, task, sighting) in pool.milestones.drain(..) {
            match milestone {
                Milestone::Began => self.evidence.note_start(sighting, now),
                Milestone::Gone => self.evidence.note_gone(sighting.kind, sighting.run),
                Milestone::Ended { has_failed: false } => self.note_success(sighting, now),
                Milestone::Ended { has_failed: true } => {
                    let allocation = task
                        .shape
                        .job
                        .and_then(|job| state.allocations().get(job.allocation));
                    // A pod can claim any user, but not any namespace.
                    let tenant = allocation.map_or(&*task.namespace, |it| {
                        it.template.membership.submitter.name()
                    });
                    self.note_failure(Failure {
                        sighting: Arc::new(sighting),
                        time: now,
                        is_repeat: false,
                        detail: Grievance {
                            tenant: tenant.into(),
                            refund: allocation.map(|it| refund_of(it)),
                        },
                    });
                }
            }
        }
    }
}

fn refund_of(failed: &Allocation) -> Refund {
    Refund {
        job: failed.key().clone(),
        version: failed.job().job_modify_index(),
        id: failed.id(),
        copy: failed.index(),
    }
}

fn sighting_of(allocation: &Allocation) -> Sighting {
    let devices = allocation
        .grant()
        .devices
        .iter()
        .flat_map(|grant| &grant.instances);
    Sighting {
        run: allocation.id(),
        node: allocation.node(),
        devices: devices.cloned().collect(),
        kind: kind_of(allocation),
        workload: FixedState::default()
            .hash_one((allocation.key(), allocation.job().job_modify_index())),
        index: Some(allocation.index()),
        placed: allocation.create_time,
    }
}

fn kind_of(allocation: &Allocation) -> u64 {
    let user = &allocation.template.membership.submitter.user;
    kind_of_group(allocation.key().namespace(), user, allocation.group())
}

pub(super) fn kinds_of(record: &JobRecord) -> impl Iterator<Item = u64> {
    let (job, user) = (record.job(), &record.membership.submitter.user);
    let groups = job
        .groups
        .iter()
        .filter(|_| job.job_type() == JobType::Batch);
    groups.map(|group| kind_of_group(record.key.namespace(), user, group))
}

/// The trials of a sweep may each be a job. They have one owner, and commands that differ in their numbers.
fn kind_of_group(namespace: &str, user: &str, group: &TaskGroup) -> u64 {
    let mut hasher = FixedState::default().build_hasher();
    (namespace, user, group.name()).hash(&mut hasher);
    for task in &group.tasks {
        task.driver.hash(&mut hasher);
        let values = ["image", "command", "args"]
            .into_iter()
            .filter_map(|key| task.config.get(key));
        let words = values.flat_map(|value| {
            value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
        });
        for word in words.filter_map(|value| value.as_str()) {
            let bytes = word.bytes().take(MAX_WORD_BYTES);
            bytes
                .filter(|byte| !byte.is_ascii_digit() && *byte != b'.')
                .for_each(|byte| hasher.write_u8(byte));
        }
    }
    hasher.finish()
}

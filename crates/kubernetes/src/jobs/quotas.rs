//! Keeping work moving under a ResourceQuota, which also counts pods that wait and pods that have ended.

use foldhash::{HashMap, HashSet};
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::history::Outcome;
use muster_model::id::JobKey;
use muster_model::time::{Span, Timestamp};

use super::steps::Memory;
use crate::job_pods::YIELDS_NOTE;

/// In the API server's refusal of a pod or a Secret for which a ResourceQuota has no room.
pub(super) const OVER_QUOTA: &str = "exceeded quota";
/// The only measure of a quota that pods count towards after their end.
const ALL_PODS: &str = "count/pods=";
/// Longer than the pause between two attempts to make a pod.
const REFUSAL_LASTS: Span = Span::seconds(30);

/// The last time that a quota refused a dispatch's pods.
#[derive(Clone, Copy)]
pub(super) struct QuotaRefusal {
    time: Timestamp,
    counts_ended_pods: bool,
}

impl QuotaRefusal {
    pub(super) fn read(why: &str, time: Timestamp) -> Option<Self> {
        why.contains(OVER_QUOTA).then(|| Self {
            time,
            counts_ended_pods: why.contains(ALL_PODS),
        })
    }
}

/// What one dispatch is to do for those that a quota refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Concession {
    /// Delete its pods if they could never be placed.
    YieldIfHopeless,
    /// Make no pods: its job has yielded, and would only take the room again.
    HoldBack,
    /// Delete its pods, which have ended, and with them their logs.
    DropEndedPods,
}

#[derive(Default)]
pub(super) struct Quotas {
    /// The jobs that have given up their pods since a quota last refused nothing.
    yielded: HashSet<JobKey>,
}

impl Quotas {
    /// One answer for each dispatch. They are given oldest first.
    pub(super) fn concessions(
        &mut self,
        all: &[(&Dispatch, &Memory)],
        now: Timestamp,
    ) -> Vec<Option<Concession>> {
        let (mut refused, mut to_drop) = (HashSet::default(), HashMap::<_, usize>::default());
        for (record, memory) in all {
            if record.notes.contains_key(YIELDS_NOTE) && record.phase != Phase::Ended {
                self.yielded.insert(record.job.clone());
            }
            let is_current = |refusal: &QuotaRefusal| {
                record.phase == Phase::Submitting && now < refusal.time + REFUSAL_LASTS
            };
            if let Some(refusal) = memory.quota_refusal.filter(is_current) {
                refused.insert(&record.job);
                if refusal.counts_ended_pods {
                    *to_drop.entry(&record.job).or_default() += record.allocations.len();
                }
            }
        }
        refused.retain(|job| !self.yielded.contains(*job));
        if refused.is_empty() {
            self.yielded.clear();
        }
        let answer = |(record, _): &(&Dispatch, &Memory)| match record.phase {
            Phase::Submitting if self.yielded.contains(&record.job) => Some(Concession::HoldBack),
            Phase::Queued if refused.iter().any(|job| **job != record.job) => {
                Some(Concession::YieldIfHopeless)
            }
            _ => None,
        };
        let mut answers: Vec<_> = all.iter().map(answer).collect();
        // A job makes room only at the cost of its own logs, and keeps those of failures longest.
        let mut ended: Vec<_> = (all.iter().enumerate())
            .filter(|(_, (record, _))| record.phase == Phase::Ended)
            .filter(|(_, (record, _))| to_drop.contains_key(&record.job))
            .collect();
        ended.sort_by_key(|(_, (_, memory))| {
            let mut ends = memory.pods.values().flat_map(|pod| &pod.end);
            ends.any(|(outcome, _)| *outcome != Outcome::Succeeded)
        });
        for (position, (record, memory)) in ended {
            if let Some(left) = to_drop.get_mut(&record.job).filter(|left| **left > 0) {
                *left = left.saturating_sub(memory.pods.len());
                answers[position] = Some(Concession::DropEndedPods);
            }
        }
        answers
    }
}

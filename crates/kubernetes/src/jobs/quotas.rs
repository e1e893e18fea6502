//! Keeping work moving under a ResourceQuota, which also counts pods that wait and pods that have ended.

use foldhash::{HashMap, HashSet};
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::history::Outcome;
use muster_model::id::JobKey;
use muster_model::time::{Span, Timestamp};

use super::pod::JobPod;
use super::steps::Memory;
use crate::job_pods::{YIELDS_NOTE, restarts_of};

/// In the API server's refusal of a pod or a Secret for which a ResourceQuota has no room.
pub(super) const OVER_QUOTA: &str = "exceeded quota";
/// The only measure of a quota that pods count towards after their end.
const ALL_PODS: &str = "count/pods=";
/// Longer than the pause between two attempts to make a pod.
const REFUSAL_LASTS: Span = Span::seconds(30);
/// How long a job that has yielded leaves the room to others. What they wait for may be more than the whole quota.
const HOLD_BACK: Span = Span::minutes(1);
/// The least time between two yields of a job. An autoscaler adds nodes only for pods that it sees.
const YIELD_INTERVAL: Span = Span::minutes(10);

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
    /// Delete its [spent](spent_pods) pods, and with them their logs.
    DropEndedPods,
}

/// Those that have ended, and are kept only for their logs.
pub(super) fn spent_pods<'a>(
    record: &'a Dispatch,
    memory: &'a Memory,
) -> impl Iterator<Item = &'a JobPod> {
    let is_past = |pod: &JobPod| record.phase == Phase::Ended || pod.restarts < restarts_of(record);
    (memory.pods.values()).filter(move |pod| is_past(pod) && pod.end.is_some() && !pod.is_deleted)
}

type Dispatches<'a> = [(&'a Dispatch, &'a Memory)];

#[derive(Default)]
pub(super) struct Quotas {
    /// When each job last began to give up its pods.
    yielded: HashMap<JobKey, Timestamp>,
    /// When each job last deleted ended pods. Only a later refusal has it delete more.
    dropped: HashMap<JobKey, Timestamp>,
}

impl Quotas {
    /// One answer for each dispatch. They are given oldest first.
    pub(super) fn concessions(
        &mut self,
        all: &Dispatches<'_>,
        now: Timestamp,
    ) -> Vec<Option<Concession>> {
        self.yielded.retain(|_, time| now < *time + YIELD_INTERVAL);
        self.dropped.retain(|_, time| now < *time + REFUSAL_LASTS);
        let (mut refused, mut wanted) = (HashSet::default(), HashMap::<_, usize>::default());
        for (record, memory) in all {
            if record.notes.contains_key(YIELDS_NOTE) && record.phase == Phase::Queued {
                self.yielded.entry(record.job.clone()).or_insert(now);
            }
            let is_current = |refusal: &QuotaRefusal| {
                record.phase == Phase::Submitting && now < refusal.time + REFUSAL_LASTS
            };
            if let Some(refusal) = memory.quota_refusal.filter(is_current) {
                refused.insert(&record.job);
                if refusal.counts_ended_pods
                    && self
                        .dropped
                        .get(&record.job)
                        .is_none_or(|time| *time < refusal.time)
                {
                    *wanted.entry(&record.job).or_default() += record.allocations.len();
                }
            }
        }
        let answer = |(record, _): &(&Dispatch, &Memory)| {
            refused.iter().find(|job| ***job != record.job)?;
            let is_yielding = self
                .yielded
                .get(&record.job)
                .map(|time| now < *time + HOLD_BACK);
            match (record.phase, is_yielding) {
                (Phase::Submitting, Some(true)) => Some(Concession::HoldBack),
                (Phase::Queued, None | Some(true)) => Some(Concession::YieldIfHopeless),
                _ => None,
            }
        };
        let mut answers: Vec<_> = all.iter().map(answer).collect();
        for (job, count) in wanted {
            for position in to_drop(all, job, count) {
                answers[position] = Some(Concession::DropEndedPods);
                self.dropped.insert(job.clone(), now);
            }
        }
        answers
    }
}

/// The positions of the dispatches whose spent pods make room for `wanted` more. A job makes room only at the cost of its
/// own logs, and gives up those of failures only when it has no other pod that could go.
fn to_drop(all: &Dispatches<'_>, job: &JobKey, mut wanted: usize) -> Vec<usize> {
    let own = || {
        all.iter()
            .enumerate()
            .filter(|(_, (record, _))| record.job == *job)
    };
    let has_failed = |pod: &JobPod| {
        pod.end
            .as_ref()
            .is_some_and(|(outcome, _)| *outcome != Outcome::Succeeded)
    };
    let keeps_failures = own()
        .flat_map(|(_, (_, memory))| memory.pods.values())
        .any(|pod| !pod.is_gated && !has_failed(pod));
    let mut chosen = Vec::new();
    for (position, (record, memory)) in own() {
        let spent = || spent_pods(record, memory);
        if wanted > 0 && spent().next().is_some() && !(keeps_failures && spent().all(has_failed)) {
            wanted = wanted.saturating_sub(spent().count());
            chosen.push(position);
        }
    }
    chosen
}

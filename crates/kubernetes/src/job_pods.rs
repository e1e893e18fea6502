//! How the pod of an allocation is named and marked, and what that means to the scheduler of pods.

use muster_model::dispatch::Dispatch;
use muster_model::external::JobTerms;
use muster_model::id::{AllocId, JobKey};
use muster_state::State;

use crate::metadata::{Flavour, GroupKey, Intent, JOB_PREFIX, OfJob, User};
use crate::objects::Meta;

/// Labels.
pub(crate) const INSTALLATION: &str = "muster/installation";
pub(crate) const DISPATCH: &str = "muster/dispatch";
pub(crate) const ALLOCATION: &str = "muster/allocation";
pub(crate) const JOB: &str = "muster/job";
pub(crate) const GROUP: &str = "muster/group";
/// How many pods the allocation has had before.
pub(crate) const RESTARTS: &str = "muster/restarts";

/// Annotations. The job's priority is repeated so that a change to it is news of the pod.
pub(crate) const PRIORITY: &str = "muster/priority";
pub(crate) const RECEIPT: &str = "muster/receipt";
/// Set once the addresses of its gang are known.
pub(crate) const HAS_PEERS: &str = "muster/has-peers";
/// Why muster ended it although its allocation was wanted. It is empty if its leader has succeeded.
pub(crate) const VERDICT: &str = "muster/verdict";

/// Lifted once the pod's uid is committed, so that no second pod of its name can ever run.
pub(crate) const GATE: &str = "muster/launch";
/// Removed once the pod's end is committed, so that a deleted pod cannot take its result with it.
pub(crate) const FINALIZER: &str = "muster/result";

/// Keys of a record's notes.
pub(crate) const RESTARTS_NOTE: &str = "restarts";
/// By rank, with spaces between them. Absent until the present pods have been made.
pub(crate) const UIDS_NOTE: &str = "uids";
pub(crate) const NOT_BEFORE_NOTE: &str = "not_before";
/// Present once the pods are being deleted to make room under a ResourceQuota.
pub(crate) const YIELDS_NOTE: &str = "yields";

/// So much of a text as a DNS label may hold.
fn stem(text: &str, length: usize) -> String {
    let plain = |each: char| {
        if each.is_ascii_alphanumeric() {
            each.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    let stem: String = text.chars().take(length).map(plain).collect();
    match stem.trim_matches('-') {
        "" => "x".into(),
        stem => stem.into(),
    }
}

/// A DNS label that stands for one text alone: the text itself, if it is one.
pub(crate) fn label_for(text: &str) -> String {
    match stem(text, 54) {
        same if same == text => same,
        other => format!("{other}-{:08x}", crc32fast::hash(text.as_bytes())),
    }
}

pub(crate) fn pod_name(job: &JobKey, allocation: AllocId, restarts: u64) -> String {
    let name = format!(
        "{}-{}",
        stem(job.id(), 20),
        allocation.to_string().replace('-', "")
    );
    match restarts {
        0 => name,
        _ => format!("{name}-{restarts}"),
    }
}

pub(crate) fn restarts_of(record: &Dispatch) -> u64 {
    record
        .notes
        .get(RESTARTS_NOTE)
        .and_then(|text| text.parse().ok())
        .unwrap_or(0)
}

/// Gives a pod its job's queue, user and terms, if the state knows it as an allocation's.
pub(crate) fn adopt(intent: &mut Intent, pod: &Meta, state: &State) -> Option<()> {
    let id = pod.label(ALLOCATION)?.parse().ok()?;
    let restarts = pod.label(RESTARTS)?.parse().ok()?;
    let (record, allocation) = (state.dispatches().of(id)?, state.allocations().get(id)?);
    let is_own = record.directory == pod.namespace
        && restarts <= restarts_of(record)
        && pod_name(&record.job, id, restarts) == pod.name;
    if !is_own {
        return None;
    }
    let (job, membership) = (allocation.job(), &allocation.template.membership);
    intent.app = format!("{JOB_PREFIX}{}/{}", record.job.namespace(), record.job.id());
    intent.is_loose = false;
    intent.queue = Some(membership.queue.to_string());
    intent.user = User {
        user: membership.submitter.user.clone(),
        groups: Some(membership.submitter.groups.clone()),
    };
    intent.priority = state
        .job(&record.job)
        .map_or(job.priority(), |stored| stored.priority());
    (intent.evicts, intent.plan, intent.task_group) = (true, None, None);
    intent.pod_group = (record.allocations.len() > 1)
        .then(|| GroupKey::new(Flavour::Job, record.job.id(), &record.id.short()));
    intent.complaints.clear();
    intent.job = Some(OfJob {
        namespace: record.job.namespace().into(),
        membership: membership.clone(),
        terms: JobTerms {
            is_preemptible: job.is_preemptible(),
            is_controller: job.controller,
            time_limit: allocation.group().max_run_duration,
            allocation: id,
        },
        members: record.allocations.len(),
    });
    Some(())
}

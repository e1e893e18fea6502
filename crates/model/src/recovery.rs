//! What a node tells servers that have lost part of their history, as by a restore from a backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::allocation::{Allocation, Report, StopReason, Template};
use crate::id::{AllocId, ClusterId, TermId};
use crate::job::packed::Packed;
pub use crate::job::work_digest;
use crate::job::{Job, Task, TaskGroup};
use crate::time::Timestamp;
use crate::{Index, is_default};

/// A point in a cluster's history. Indexes repeat after a restore, but a term's random id never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    pub term: TermId,
    pub index: Index,
}

/// What a node remembers of the servers that it last took orders from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Affiliation {
    pub cluster: Option<ClusterId>,
    /// The latest that it has heard of.
    pub position: Option<LogPosition>,
    /// It holds no allocation and no result.
    pub is_empty: bool,
}

impl Affiliation {
    /// That of a new node, and of one that keeps no records.
    pub const BLANK: Self = Self {
        cluster: None,
        position: None,
        is_empty: true,
    };
}

/// Names a job version without holding it, since a job may be large and may contain secrets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStamp {
    pub create_index: Index,
    pub modify_index: Index,
    pub submit_time: Timestamp,
    pub version: u64,
    pub group: String,
    /// From [`work_digest`].
    pub work: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_system: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent_id: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_token: String,
}

impl JobStamp {
    pub fn names(&self, job: &Job) -> bool {
        (self.modify_index, self.submit_time) == (job.job_modify_index(), job.submit_time())
    }
}

/// A node's account of one allocation: where it was placed, and what became of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub allocation: Allocation<Template<JobStamp>>,
    /// The order to stop that it obeyed. One that came after its end does not count.
    pub stop: Option<StopReason>,
    /// `None` if the node has yet to look at it.
    pub report: Option<Report>,
    /// The servers had collected it. It then matters only to a state that has an older version of its job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_collected: bool,
}

impl Receipt {
    pub fn new(allocation: &Allocation, stop: Option<StopReason>, report: Option<Report>) -> Self {
        let (job, group) = (allocation.job(), allocation.group());
        let stamp = JobStamp {
            create_index: job.create_index(),
            modify_index: job.job_modify_index(),
            submit_time: job.submit_time(),
            version: job.version(),
            group: group.name().to_owned(),
            work: work_digest(job, group),
            is_system: job.job_type().is_system(),
            parent_id: job.parent_id().to_owned(),
            idempotency_token: job.idempotency_token().to_owned(),
        };
        let template = Template {
            metrics: Arc::default(),
            ..allocation.template.with_job(stamp)
        };
        let mut brief = Allocation::new(
            template,
            allocation.placement.clone(),
            allocation.create_index,
            allocation.create_time,
        );
        brief.canary = allocation.canary;
        if allocation.progress().released {
            brief.progress_mut().released = true;
        }
        Self {
            allocation: brief,
            stop,
            report,
            was_collected: false,
        }
    }

    pub fn id(&self) -> AllocId {
        self.allocation.id()
    }

    pub fn has_ended(&self) -> bool {
        (self.report.as_ref()).is_some_and(|report| report.status.has_ended())
    }
}

/// Some of a node's allocations. With a `job`, they are all of that version, and can become orphans.
/// Without one an operator has released them, and they count only for a version that the state has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    pub job: Option<Packed>,
    pub receipts: Vec<Receipt>,
}

impl Holding {
    /// Groups results of batch work by job version. A node keeps no job once its directories are gone, so
    /// each group gets an outline in its place: names and the idempotency token, but nothing that could run.
    pub fn of_results(results: impl IntoIterator<Item = Receipt>) -> Vec<Self> {
        let mut by_version = BTreeMap::<_, Vec<_>>::new();
        for mut receipt in results {
            let template = &mut receipt.allocation.template;
            template.outlined_work = Some(template.job.work);
            let stamp = &template.job;
            let version = (template.key.clone(), stamp.modify_index, stamp.submit_time);
            by_version.entry(version).or_default().push(receipt);
        }
        let holding = |receipts: Vec<Receipt>| Self {
            job: outline(&receipts).map(|job| Packed(Arc::new(job))),
            receipts,
        };
        by_version.into_values().map(holding).collect()
    }
}

fn outline(receipts: &[Receipt]) -> Option<Job> {
    let mut groups = BTreeMap::new();
    for Receipt {
        allocation, report, ..
    } in receipts
    {
        let task = |(name, _): (&String, _)| Task {
            name: name.clone(),
            ..Task::default()
        };
        let tasks = report.iter().flat_map(|report| report.tasks.iter());
        let group = (groups.entry(allocation.template.group)).or_insert_with(|| TaskGroup {
            name: Some(allocation.template.job.group.clone()),
            tasks: tasks.map(task).collect(),
            ..TaskGroup::default()
        });
        group.count = group.count.max(Some(i64::from(allocation.index()) + 1));
    }
    let Template {
        key, job: stamp, ..
    } = &receipts.first()?.allocation.template;
    let mut job = Job {
        namespace: Some(key.namespace().to_owned()),
        id: Some(key.id().to_owned()),
        job_type: Some(if stamp.is_system { "sysbatch" } else { "batch" }.to_owned()),
        parent_id: Some(stamp.parent_id.clone()),
        idempotency_token: Some(stamp.idempotency_token.clone()),
        groups: groups.into_values().collect(),
        ..Job::default()
    };
    job.canonicalize();
    (job.version, job.submit_time) = (Some(stamp.version), Some(stamp.submit_time));
    (job.create_index, job.job_modify_index) = (Some(stamp.create_index), Some(stamp.modify_index));
    Some(job)
}

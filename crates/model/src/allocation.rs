//! One placed copy of a task group.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::gang::Roster;
use crate::guest::Guest;
use crate::id::{AllocId, DeploymentId, EvalId, JobKey, NodeId};
use crate::job::{Job, TaskGroup};
use crate::metrics::{Metrics, NodeScore};
use crate::queue::report::RunState;
use crate::queue::{Membership, Quota};
use crate::resources::{Grant, Resources};
use crate::rules::{Profile, Shared};
use crate::service::Instance;
use crate::task_state::TaskState;
use crate::time::{Span, Timestamp};
use crate::word::words;
use crate::{Index, SmallMap, is_default};

/// What the allocations that were placed together have in common.
///
/// `J` is how the job version is named: by pointer in memory, by number in plans and snapshots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template<J = Arc<Job>> {
    pub key: JobKey,
    pub job: J,
    /// The group's position in the job.
    pub group: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub membership: Arc<Membership>,
    /// Set where it was placed at another priority than this version's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// Present for the members of a gang.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roster: Option<Box<Roster>>,
    /// For work that started by reclaiming: its leaf's entitlement at the time. It is immune to
    /// claims until that falls.
    #[serde(default, skip_serializing_if = "Quota::is_empty")]
    pub claimed_at: Quota,
    /// What each copy is charged, apart from its [`Grant`].
    pub demand: Resources,
    /// Only the runs of outside systems have one, and those are never stored.
    #[serde(skip)]
    pub profile: Option<Shared<Profile>>,
    /// Whether tasks may use memory up to their `memory_max`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub oversubscribed: bool,
    pub eval: EvalId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentId>,
    pub metrics: Arc<Metrics>,
    /// Set for work that another system stores.
    #[serde(skip)]
    pub guest: Option<Arc<Guest>>,
}

impl Template {
    pub fn task_group(&self) -> &TaskGroup {
        &self.job.groups[self.group]
    }

    pub fn priority(&self) -> i32 {
        self.priority.unwrap_or(self.job.priority())
    }
}

impl<J> Template<J> {
    pub fn with_job<K>(&self, job: K) -> Template<K> {
        Template {
            key: self.key.clone(),
            job,
            group: self.group,
            membership: self.membership.clone(),
            priority: self.priority,
            roster: self.roster.clone(),
            claimed_at: self.claimed_at.clone(),
            demand: self.demand.clone(),
            profile: self.profile.clone(),
            oversubscribed: self.oversubscribed,
            eval: self.eval,
            deployment: self.deployment,
            metrics: self.metrics.clone(),
            guest: self.guest.clone(),
        }
    }
}

/// The row of a plan that starts an allocation. There are millions, hence the short stored names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: AllocId,
    /// The number in the allocation's name.
    #[serde(rename = "i")]
    pub index: u32,
    #[serde(rename = "n")]
    pub node: NodeId,
    #[serde(rename = "g", default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<Arc<Grant>>,
    #[serde(rename = "o", default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Arc<Origin>>,
    /// The best few nodes, the chosen one first.
    #[serde(rename = "s", default, skip_serializing_if = "<[_]>::is_empty")]
    pub scores: Arc<[NodeScore]>,
}

/// The allocations that came before one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The allocation that this one replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<AllocId>,
    /// Stopping allocations whose room this one takes, on its node or under a queue's max. It starts
    /// after they end.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<AllocId>,
    /// Those of `waits_for` that were evicted for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preempted: Vec<AllocId>,
    /// Earlier failures in this slot, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reschedules: Vec<Reschedule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reschedule {
    pub time: Timestamp,
    pub failed: AllocId,
    pub node: NodeId,
    pub delay: Span,
}

words! {
    #[derive(Default)]
    pub enum ClientStatus {
        #[default]
        Pending = "pending",
        Running = "running",
        /// Its node is disconnected, and it may or may not still run.
        Unknown = "unknown",
        Complete = "complete",
        Failed = "failed",
        Lost = "lost",
    }
}

impl ClientStatus {
    /// An allocation is charged to its node until this is true, and it never becomes false again.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Complete | Self::Failed | Self::Lost)
    }
}

/// Why the scheduler no longer wants an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    NotNeeded,
    Updating,
    Migrating,
    Lost,
    Rescheduled,
    NodeTainted,
    /// Its node came back, and of it and its replacement the other was kept.
    Reconnected,
    Preempted(AllocId),
    /// Its queue's max was lowered.
    OverQuota,
    /// The slack that it ran on is gone.
    Revoked,
    /// Its gang lost a member, and waits to start again whole.
    Requeued,
    /// A member of its gang has failed for good.
    GangFailed,
    /// It reached its `max_run_duration`.
    RanOut,
    /// It did not start within the launch time-out.
    NotLaunched,
    /// Its batch system preempted it.
    Displaced,
    /// Somebody cancelled it in its batch system.
    Cancelled,
    /// It waited too long in its batch system's queue, and moves to its job's overflow pool.
    Overflowed,
}

impl StopReason {
    pub fn description(self) -> String {
        match self {
            Self::NotNeeded => "alloc not needed due to job update".into(),
            Self::Updating => "alloc is being updated due to job update".into(),
            Self::Migrating => "alloc is being migrated".into(),
            Self::Lost => "alloc is lost since its node is down".into(),
            Self::Rescheduled => "alloc was rescheduled because it failed".into(),
            Self::NodeTainted => "alloc not needed as node is tainted".into(),
            Self::Reconnected => "alloc not needed due to disconnected client reconnect".into(),
            Self::Preempted(by) => format!("Preempted by alloc ID {by}"),
            Self::OverQuota => "alloc was evicted because its queue is over its max".into(),
            Self::Revoked => "alloc was revoked because its node has too little slack".into(),
            Self::Requeued => "alloc is requeued with its whole gang".into(),
            Self::GangFailed => "alloc was stopped because a member of its gang failed".into(),
            Self::RanOut => "alloc exceeded its max_run_duration".into(),
            Self::NotLaunched => "alloc did not start within the launch timeout".into(),
            Self::Displaced => "alloc was preempted by its batch system".into(),
            Self::Cancelled => "alloc was cancelled in its batch system".into(),
            Self::Overflowed => "alloc waited too long, and overflows to another pool".into(),
        }
    }

    /// Whether it made way for others, and so waits for room again without spending a retry.
    pub fn is_eviction(self) -> bool {
        matches!(
            self,
            Self::Preempted(_) | Self::OverQuota | Self::Revoked | Self::Displaced
        )
    }
}

/// What an operator or a drain has asked the scheduler to do with an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Transition {
    pub migrate: bool,
    /// A batch allocation that is told to migrate is replaced only if its policy would reschedule it.
    #[serde(default)]
    pub reschedule: bool,
    pub force_reschedule: bool,
    pub no_shutdown_delay: bool,
    /// Its tasks have at least this long between their signal and being killed.
    #[serde(skip_serializing_if = "is_default")]
    pub grace: Span,
    /// It has taken too long to stop, and is to be killed at once.
    #[serde(skip_serializing_if = "is_default")]
    pub kill: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub healthy: bool,
    pub time: Timestamp,
    /// The deployment that the verdict is for. An update in place needs a new verdict.
    pub deployment: Option<DeploymentId>,
}

/// How far an allocation has got with taking over from those before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HandOver {
    /// What it waits for now, as a sentence for users.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub waiting: String,
    pub disk: DiskStage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskStage {
    #[default]
    Absent,
    /// It has copied what it could while its predecessor ran, which may now stop.
    CopiedAhead,
    /// It has the data on its own disk, or has given up on it. The source may now delete it.
    Inherited,
}

/// A node's whole account of one allocation. Each report replaces the one before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub id: AllocId,
    pub status: ClientStatus,
    /// All is done but starting the tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepared: bool,
    pub tasks: SmallMap<String, TaskState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Instance>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hand_over: Option<Box<HandOver>>,
}

/// What has happened to an allocation since it was placed. Boxed, because a fresh one has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    #[serde(skip_serializing_if = "is_default")]
    pub status: ClientStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub prepared: bool,
    #[serde(skip_serializing_if = "SmallMap::is_empty")]
    pub tasks: SmallMap<String, TaskState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Instance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hand_over: Option<Box<HandOver>>,
    /// Set once the scheduler no longer wants it to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<StopReason>,
    #[serde(skip_serializing_if = "is_default")]
    pub transition: Transition,
    /// Its replacement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<AllocId>,
    /// The delayed evaluation that will reschedule it, or give it up as lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow_up: Option<EvalId>,
    /// When it became `unknown`; kept until the scheduler has dealt with its node's return.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disconnected: Option<Timestamp>,
    /// When the servers first heard that a task of it had started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub began: Option<Timestamp>,
    /// When `stop` was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_time: Option<Timestamp>,
    /// Every member of its gang is prepared.
    #[serde(skip_serializing_if = "is_default")]
    pub released: bool,
    /// It was given up as lost, but its node has since said that it still runs.
    #[serde(skip_serializing_if = "is_default")]
    pub orphaned: bool,
}

static NO_PROGRESS: Progress = Progress {
    status: ClientStatus::Pending,
    prepared: false,
    tasks: SmallMap::new(),
    health: None,
    services: Vec::new(),
    hand_over: None,
    stop: None,
    transition: Transition {
        migrate: false,
        reschedule: false,
        force_reschedule: false,
        no_shutdown_delay: false,
        grace: Span::ZERO,
        kill: false,
    },
    next: None,
    follow_up: None,
    disconnected: None,
    began: None,
    stop_time: None,
    released: false,
    orphaned: false,
};

static NO_ORIGIN: Origin = Origin {
    previous: None,
    waits_for: Vec::new(),
    preempted: Vec::new(),
    reschedules: Vec::new(),
};

static NO_GRANT: Grant = Grant {
    ports: Vec::new(),
    cores: Vec::new(),
    devices: Vec::new(),
};

impl Placement {
    pub fn origin(&self) -> &Origin {
        self.origin.as_deref().unwrap_or(&NO_ORIGIN)
    }

    pub fn grant(&self) -> &Grant {
        self.grant.as_deref().unwrap_or(&NO_GRANT)
    }
}

/// `T` is how the template is named: by pointer in memory, by number in snapshots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation<T = Arc<Template>> {
    #[serde(rename = "t")]
    pub template: T,
    #[serde(rename = "p")]
    pub placement: Placement,
    /// An unpromoted canary.
    #[serde(default, skip_serializing_if = "is_default")]
    pub canary: bool,
    #[serde(rename = "pr", default, skip_serializing_if = "Option::is_none")]
    progress: Option<Box<Progress>>,
    #[serde(rename = "ci")]
    pub create_index: Index,
    #[serde(rename = "mi")]
    pub modify_index: Index,
    /// The last change that its node has to hear of; the node's own reports do not count.
    #[serde(rename = "oi")]
    pub order_index: Index,
    #[serde(rename = "ct")]
    pub create_time: Timestamp,
    #[serde(rename = "mt")]
    pub modify_time: Timestamp,
}

impl<T> Allocation<T> {
    pub fn new(template: T, placement: Placement, index: Index, time: Timestamp) -> Self {
        Self {
            template,
            placement,
            canary: false,
            progress: None,
            create_index: index,
            modify_index: index,
            order_index: index,
            create_time: time,
            modify_time: time,
        }
    }

    pub fn with_template<U>(&self, template: U) -> Allocation<U> {
        Allocation {
            template,
            placement: self.placement.clone(),
            canary: self.canary,
            progress: self.progress.clone(),
            create_index: self.create_index,
            modify_index: self.modify_index,
            order_index: self.order_index,
            create_time: self.create_time,
            modify_time: self.modify_time,
        }
    }

    pub fn id(&self) -> AllocId {
        self.placement.id
    }

    pub fn node(&self) -> NodeId {
        self.placement.node
    }

    pub fn index(&self) -> u32 {
        self.placement.index
    }

    pub fn origin(&self) -> &Origin {
        self.placement.origin()
    }

    pub fn grant(&self) -> &Grant {
        self.placement.grant()
    }

    pub fn progress(&self) -> &Progress {
        self.progress.as_deref().unwrap_or(&NO_PROGRESS)
    }

    pub fn progress_mut(&mut self) -> &mut Progress {
        self.progress.get_or_insert_default()
    }

    pub fn status(&self) -> ClientStatus {
        self.progress().status
    }

    pub fn has_ended(&self) -> bool {
        self.status().has_ended()
    }

    /// Whether the scheduler still wants it to run. It may have ended all the same.
    pub fn is_wanted(&self) -> bool {
        self.progress().stop.is_none()
    }

    /// Wanted, and not ended.
    pub fn is_live(&self) -> bool {
        self.is_wanted() && !self.has_ended()
    }

    /// Whether it takes room on its node and in its queue.
    pub fn is_charged(&self) -> bool {
        !self.has_ended() || self.progress().orphaned
    }

    pub fn run_state(&self) -> RunState {
        let progress = self.progress();
        match (progress.status, progress.stop) {
            _ if self.is_charged() && (progress.orphaned || progress.next.is_some()) => {
                RunState::Orphaned
            }
            (ClientStatus::Lost, _) => RunState::Lost,
            (ClientStatus::Failed, _) => RunState::Failed,
            (ClientStatus::Complete, None) => RunState::Succeeded,
            (ClientStatus::Complete, Some(_)) => RunState::Killed,
            (_, Some(_)) => RunState::Stopping,
            _ if progress.began.is_some() => RunState::Running,
            _ => RunState::Launching,
        }
    }

    /// `run`, `stop` or `evict`.
    pub fn desired_status(&self) -> &'static str {
        match self.progress().stop {
            None => "run",
            Some(reason) if reason.is_eviction() => "evict",
            Some(_) => "stop",
        }
    }

    /// `None` until there is a verdict.
    pub fn is_healthy(&self) -> Option<bool> {
        self.progress().health.map(|health| health.healthy)
    }

    /// What it has in the registry, which is nothing once its node cannot vouch for it.
    pub fn services(&self) -> &[Instance] {
        match self.status() {
            ClientStatus::Pending | ClientStatus::Running => &self.progress().services,
            _ => &[],
        }
    }

    pub fn disk_stage(&self) -> DiskStage {
        let hand_over = self.progress().hand_over.as_ref();
        hand_over.map(|it| it.disk).unwrap_or_default()
    }

    /// Whether its directory, rather than a predecessor's, has the slot's data.
    pub fn holds_disk(&self) -> bool {
        let mut tasks = self.progress().tasks.values();
        self.disk_stage() == DiskStage::Inherited || tasks.any(|task| task.started.is_some())
    }

    /// When its last task ended, or failing that when it last changed.
    pub fn finish_time(&self) -> Timestamp {
        let finishes = self
            .progress()
            .tasks
            .values()
            .filter_map(|task| task.finished);
        finishes.max().unwrap_or(self.modify_time)
    }
}

impl Allocation {
    pub fn key(&self) -> &JobKey {
        &self.template.key
    }

    pub fn job(&self) -> &Arc<Job> {
        &self.template.job
    }

    pub fn group(&self) -> &TaskGroup {
        self.template.task_group()
    }

    /// Whether its tasks must not start yet, because the rest of its gang is not prepared.
    pub fn awaits_gang(&self) -> bool {
        self.template.roster.is_some() && !self.progress().released
    }

    /// When it reaches its `max_run_duration`; `None` if it has none, or has not started.
    pub fn deadline(&self) -> Option<Timestamp> {
        let limit = self.group().max_run_duration?;
        Some(self.progress().began? + limit)
    }

    /// `job.group[index]`.
    pub fn name(&self) -> String {
        format!(
            "{}.{}[{}]",
            self.key().id(),
            self.group().name(),
            self.index()
        )
    }
}

//! What the log holds. Variants and fields are stored by name: add, never rename.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::Index;
use muster_model::allocation::Report;
use muster_model::autopilot::AutopilotConfig;
use muster_model::deployment::Cause;
use muster_model::external::Checkpoint;
use muster_model::history::{Ending, Run};
use muster_model::id::{AllocId, ClusterId, DeploymentId, EvalId, JobKey, NodeId, TermId};
use muster_model::id::{KeyId, LockId};
use muster_model::job::Job;
use muster_model::job::packed::{self, Packed};
use muster_model::namespace::Namespace;
use muster_model::node::{DrainSpec, Fingerprint, SecretHash};
use muster_model::pool::Pool;
use muster_model::queue::{Membership, QueueConfig};
use muster_model::recovery::Receipt;
use muster_model::restriction::{Maintenance, NodeRef};
use muster_model::scheduler_config::SchedulerConfig;
use muster_model::signing_key::SigningKey;
use muster_model::time::Timestamp;
use muster_model::variable::{Key, Sealed};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::{
    AccessCommand, ClockSetting, DispatchCommand, LockOperation, Plan, Revision, Source,
    TrustCommand, VolumeCommand,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The steady time at which the leader proposed the command. See [`Clock`](crate::Clock).
    pub time: Timestamp,
    /// Random bits, from which the ids of any new evaluations are drawn.
    pub seed: [u64; 2],
    pub command: Command,
}

#[derive(Clone, Debug, Serialize, Deserialize, VariantNames)]
pub enum Command {
    RegisterJob(Registration),
    /// All of them in order, or none.
    RegisterJobs(Vec<Registration>),
    StopJob {
        job: JobKey,
        purge: bool,
        no_shutdown_delay: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        eval_priority: Option<i32>,
    },
    ScaleJob(Scaling),
    /// Registers an earlier version anew, if given only while `only_from` is the current one.
    RevertJob {
        job: JobKey,
        version: u64,
        only_from: Option<u64>,
        /// `None` leaves the job in its queue.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        membership: Option<Arc<Membership>>,
    },
    MarkStable {
        job: JobKey,
        version: u64,
        stable: bool,
    },
    /// Names a version, by default the current one, which keeps it from being dropped.
    TagVersion {
        job: JobKey,
        version: Option<u64>,
        name: String,
        description: String,
    },
    UntagVersion {
        job: JobKey,
        name: String,
    },
    /// Records that a periodic job's launch was passed over.
    SkipLaunch {
        job: JobKey,
        launch: Timestamp,
    },
    EvaluateJob {
        job: JobKey,
        force_reschedule: bool,
    },
    CancelElements {
        job: JobKey,
        indexes: RoaringBitmap,
    },
    /// Runs of external workloads. Only the history keeps them.
    RecordRuns(Arc<Vec<Run>>),

    /// Adds or updates a node, and marks it ready.
    RegisterNode {
        fingerprint: Arc<Fingerprint>,
        secret_hash: SecretHash,
    },
    /// Marks nodes down, or disconnected while they hold allocations that may wait for them.
    NodesSilent(Vec<NodeId>),
    /// Marks disconnected nodes down, once nothing waits for them.
    GiveUpOnNodes(Vec<NodeId>),
    SetEligibility {
        node: NodeId,
        eligible: bool,
    },
    /// Keeps new work off one of a node's devices, or lets it on again.
    DisableDevice {
        node: NodeId,
        device: String,
        disabled: bool,
    },
    SetDrain(DrainRequest),
    CompleteDrains(Vec<NodeId>),
    EvaluateNode(NodeId),
    PurgeNode(NodeId),
    /// An operator's word, for a node and all its devices.
    EndQuarantine {
        node: NodeRef,
    },
    PutMaintenance(Box<Maintenance>),
    EndMaintenance(String),

    /// Reports about allocations that are not on the reporting node are ignored.
    ReportAllocations(Vec<(NodeId, Vec<Report>)>),
    /// An operator's `alloc stop`: the allocation is replaced.
    StopAllocation {
        id: AllocId,
        no_shutdown_delay: bool,
        #[serde(default)]
        reschedule: bool,
    },
    /// Gives up a [kept disk](crate::State::disk_is_kept), which its node then deletes.
    ReleaseDisk(AllocId),
    /// The next batch of a drain, or of maintenance.
    MigrateAllocations(Vec<AllocId>),

    /// Promotes the named groups, or all if there are none.
    PromoteDeployment {
        id: DeploymentId,
        groups: Vec<String>,
    },
    PauseDeployment {
        id: DeploymentId,
        paused: bool,
    },
    /// Also rolls the job back where `auto_revert` asks for that.
    FailDeployment {
        id: DeploymentId,
        cause: Cause,
    },
    SetHealth {
        id: DeploymentId,
        healthy: Vec<AllocId>,
        unhealthy: Vec<AllocId>,
    },

    Access(Box<AccessCommand>),
    /// Without `items`, deletes. A `check_index` of 0 means that the variable must not exist.
    WriteVariable {
        namespace: String,
        path: String,
        items: Option<Sealed>,
        check_index: Option<Index>,
        /// Needed while the variable is locked.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lock: Option<LockId>,
    },
    LockVariable {
        namespace: String,
        path: String,
        id: LockId,
        operation: LockOperation,
    },
    Volume(Box<VolumeCommand>),
    /// Taken only if the cluster has no key for variables yet.
    OfferVariablesKey(Key),
    AddSigningKey(Box<SigningKey>),
    RemoveSigningKey(KeyId),
    Trust(Box<TrustCommand>),
    SetAutopilotConfig {
        config: AutopilotConfig,
        check_index: Option<Index>,
    },
    SettleServers(usize),

    PutNamespace(Box<Namespace>),
    DeleteNamespace(String),
    PutPool(Box<Pool>),
    DeletePool(String),
    SetSchedulerConfig {
        config: SchedulerConfig,
        check_index: Option<Index>,
    },

    /// Queues that it drops drain.
    SetQueues(Box<QueueConfig>),
    DropDrainedQueues,
    /// Puts a waiting job just before another, or without one first in its queue.
    MoveJob {
        job: JobKey,
        before: Option<JobKey>,
    },
    /// Overrides a waiting job's priority, without making a new version.
    SetPriority {
        job: JobKey,
        priority: i32,
    },
    /// The MHz that each node has allocated but measures as idle.
    RecordSlack(Vec<(NodeId, i64)>),
    /// Stores what a pool of external workloads holds. `None` makes the pool an ordinary one again.
    #[serde(rename = "RecordGuests")]
    #[strum(serialize = "RecordGuests")]
    RecordCheckpoint {
        pool: String,
        checkpoint: Option<Arc<Checkpoint>>,
    },
    TimeOut(Overdue),
    SetClock(Box<ClockSetting>),
    AdoptRevision(Revision),
    Dispatch(Box<DispatchCommand>),

    /// A leader's first word. The first of all gives the cluster its identity.
    BeginTerm(NewTerm),
    /// Takes in what a node holds, which may be more than the state knows.
    Recover(Box<Inventory>),
    EndRecovery,
    /// Lets nodes of another cluster join this one.
    AdmitNodes(Vec<NodeId>),
    /// Stops orphans, and lets their directories be deleted.
    ReleaseOrphans(Vec<AllocId>),

    Plan(Arc<Plan>),
    Collect(Box<Collection>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NewTerm {
    pub id: TermId,
    /// The index of the state that the leader found.
    pub after: Index,
    /// Taken only if the cluster has no identity yet.
    pub cluster: ClusterId,
    /// The leader has its state from its own disk alone, which may be an older copy.
    pub is_cold_start: bool,
}

/// All or part of what one node holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub node: NodeId,
    /// The jobs that the findings name.
    pub jobs: Vec<Packed>,
    pub findings: Vec<Finding>,
    /// The node's charged allocations that it does not hold, and that are therefore lost.
    pub missing: Vec<AllocId>,
    /// With this part the node has been heard in full.
    pub is_last: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub receipt: Receipt,
    /// The `JobModifyIndex` of the version, in the state, whose work it does.
    pub version: Option<Index>,
    /// Its own job's place in [`Inventory::jobs`], if it can be kept as an orphan.
    pub job: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    /// Canonical and valid.
    #[serde(with = "packed")]
    pub job: Arc<Job>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Arc<Source>>,
    /// Only if the job's `JobModifyIndex` is this; 0 means that it must not exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check_index: Option<Index>,
    #[serde(default, skip_serializing_if = "muster_model::is_default")]
    pub preserve_counts: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eval_priority: Option<i32>,
    /// For the child of a periodic job: the launch that it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launch: Option<Timestamp>,
    /// From [`State::enrol`](crate::State::enrol). Without it, that of the job's last version or
    /// of its parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership: Option<Arc<Membership>>,
    /// From [`State::orphans_doing`](crate::State::orphans_doing).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopts: Vec<AllocId>,
    /// How its dependencies ended, by their ids, for those that the state may no longer have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub endings: BTreeMap<String, Ending>,
    /// For each collected array that it waits for element by element, the indexes that did not succeed there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unmet: BTreeMap<String, roaring::RoaringBitmap>,
}

impl Registration {
    pub fn new(job: Job) -> Self {
        Self {
            job: Arc::new(job),
            source: None,
            check_index: None,
            preserve_counts: false,
            eval_priority: None,
            launch: None,
            membership: None,
            adopts: Vec::new(),
            endings: BTreeMap::new(),
            unmet: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scaling {
    pub job: JobKey,
    pub group: String,
    /// Without a count, only the event is recorded.
    pub count: Option<u32>,
    pub check_index: Option<Index>,
    /// Allows a count outside the group's `scaling` bounds.
    pub override_policy: bool,
    pub message: String,
    pub error: bool,
    pub meta: BTreeMap<String, serde_json::Value>,
    /// From [`State::orphans_doing`](crate::State::orphans_doing).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopts: Vec<AllocId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrainRequest {
    pub node: NodeId,
    /// `None` cancels the drain.
    pub spec: Option<DrainSpec>,
    pub mark_eligible: bool,
    pub meta: BTreeMap<String, String>,
}

/// Runs that have taken too long.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overdue {
    pub ran_out: Vec<AllocId>,
    pub not_launched: Vec<AllocId>,
    pub not_stopped: Vec<AllocId>,
}

/// Finished things to forget. Any that has come back to life since it was chosen is kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Collection {
    /// Dead jobs, with their evaluations, allocations and deployments.
    pub jobs: Vec<JobKey>,
    /// Open ones too while the scheduler is paused, which is how operators delete them.
    pub evaluations: Vec<EvalId>,
    pub allocations: Vec<AllocId>,
    pub deployments: Vec<DeploymentId>,
    pub nodes: Vec<NodeId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub index: Index,
    /// The evaluations that the command created.
    pub evals: Vec<EvalId>,
    /// The job that was registered or changed. For a repeated dispatch, the earlier child.
    pub job: Option<JobKey>,
    pub job_modify_index: Index,
    pub reverted_to: Option<u64>,
}

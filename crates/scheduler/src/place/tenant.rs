//! The job that work is being placed for.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use muster_model::allocation::Template;
use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::job::Job;
use muster_model::scheduler_config::Algorithm;
use muster_state::{JobRecord, State};

use super::claimant::{Claimant, Reach};
use super::topology::Residents;
use crate::queues::Queues;

/// The settings that apply to one job.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(super) algorithm: Algorithm,
    pub(crate) oversubscribes: bool,
}

impl Policy {
    pub(crate) fn of(state: &State, job: &Job) -> Self {
        let (cluster, queues) = (state.scheduler_config(), state.queues());
        let pool = state
            .pool(job.pool())
            .and_then(|pool| pool.scheduler_configuration)
            .unwrap_or_default();
        Self {
            algorithm: pool
                .scheduler_algorithm
                .or(queues.partitions[queues.partition_of(job.pool())].algorithm)
                .unwrap_or(cluster.scheduler_algorithm),
            oversubscribes: pool
                .memory_oversubscription_enabled
                .unwrap_or(cluster.memory_oversubscription_enabled),
        }
    }
}

/// What placing one job's asks has to remember from one slice of work to the next.
#[derive(Clone)]
pub(crate) struct Tenant {
    pub(crate) policy: Policy,
    pub(crate) claimant: Claimant,
    pub(crate) residents: Residents,
    /// The only nodes that its gang is being tried on.
    pub(crate) domain: Option<Arc<FixedBitSet>>,
    /// The job's stopping runs, whose room its new runs may take by waiting for them.
    pub(crate) stopping: Vec<(NodeId, AllocId)>,
}

impl Tenant {
    pub(crate) fn new(state: &State, record: &JobRecord, queues: &mut Queues) -> Self {
        let job = record.job();
        let leaf = queues.leaf_of(job.pool(), &record.membership);
        let by_priority = state
            .scheduler_config()
            .preemption_config
            .allows(job.job_type());
        let claimant = Claimant {
            job: record.key.clone(),
            kin: None,
            priority: record.priority(),
            is_revocable: job.revocable,
            reach: match by_priority || (queues.has_revocable(leaf) && !job.revocable) {
                true => Reach::Leaf { leaf, by_priority },
                false => Reach::Own,
            },
            evicted: Default::default(),
        };
        Self::of(claimant, state, job)
    }

    pub(crate) fn of_guest(
        state: &State,
        template: &Template,
        kin: Option<JobKey>,
        reach: Reach,
    ) -> Self {
        let claimant = Claimant {
            job: template.key.clone(),
            kin,
            priority: template.priority(),
            is_revocable: false,
            reach,
            evicted: Default::default(),
        };
        Self::of(claimant, state, &template.job)
    }

    fn of(claimant: Claimant, state: &State, job: &Job) -> Self {
        Self {
            policy: Policy::of(state, job),
            claimant,
            residents: Residents::default(),
            domain: None,
            stopping: Vec::new(),
        }
    }

    pub(crate) fn add_resident(&mut self, group: &str, node: NodeId) {
        self.residents.add(group, node, 1);
    }

    pub(crate) fn add_stopping(&mut self, node: NodeId, id: AllocId) {
        self.stopping.push((node, id));
    }
}

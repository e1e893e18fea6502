//! The job that work is being placed for.

use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::job::Job;
use muster_model::scheduler_config::Algorithm;
use muster_state::State;

use super::judge::Claimant;
use super::topology::Residents;

/// The settings that apply to one job.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(super) algorithm: Algorithm,
    pub(super) preempts: bool,
    pub(crate) oversubscribes: bool,
}

impl Policy {
    pub(crate) fn of(state: &State, job: &Job) -> Self {
        let cluster = state.scheduler_config();
        let pool = state
            .pool(job.pool())
            .and_then(|pool| pool.scheduler_configuration)
            .unwrap_or_default();
        Self {
            algorithm: pool
                .scheduler_algorithm
                .unwrap_or(cluster.scheduler_algorithm),
            preempts: cluster.preemption_config.allows(job.job_type()),
            oversubscribes: pool
                .memory_oversubscription_enabled
                .unwrap_or(cluster.memory_oversubscription_enabled),
        }
    }
}

/// What placing one job's asks has to remember from one slice of work to the next.
pub(crate) struct Tenant {
    pub(crate) policy: Policy,
    pub(super) claimant: Claimant,
    pub(super) residents: Residents,
    /// The job's stopping runs, whose room its new runs may take by waiting for them.
    pub(super) stopping: Vec<(NodeId, AllocId)>,
}

impl Tenant {
    pub(crate) fn new(state: &State, key: &JobKey, job: &Job) -> Self {
        let claimant = Claimant {
            job: key.clone(),
            priority: job.priority(),
            evicted: Default::default(),
        };
        Self {
            policy: Policy::of(state, job),
            claimant,
            residents: Residents::default(),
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

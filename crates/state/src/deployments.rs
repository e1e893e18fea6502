//! The table of deployments.

use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::OrdMap;
use muster_model::Index;
use muster_model::deployment::Deployment;
use muster_model::id::{DeploymentId, JobKey};

#[derive(Clone, Default)]
pub struct Deployments {
    by_id: OrdMap<DeploymentId, Arc<Deployment>>,
    /// A job opens at most one deployment in one entry of the log.
    by_job: OrdMap<(JobKey, Index), Arc<Deployment>>,
}

impl Deployments {
    pub fn get(&self, id: DeploymentId) -> Option<&Arc<Deployment>> {
        self.by_id.get(&id)
    }

    pub fn range(
        &self,
        ids: impl RangeBounds<DeploymentId>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Deployment>> {
        self.by_id.range(ids).map(|(_, deployment)| deployment)
    }

    /// Newest first.
    pub fn of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Deployment>> + use<'_> {
        let keys = (job.clone(), 0)..=(job.clone(), Index::MAX);
        self.by_job
            .range(keys)
            .rev()
            .map(|(_, deployment)| deployment)
    }

    pub(crate) fn put(&mut self, deployment: Arc<Deployment>) -> Option<Arc<Deployment>> {
        self.by_job.insert(
            (deployment.job.clone(), deployment.create_index),
            deployment.clone(),
        );
        self.by_id.insert(deployment.id, deployment)
    }

    pub(crate) fn remove(&mut self, id: DeploymentId) -> Option<Arc<Deployment>> {
        let deployment = self.by_id.remove(&id)?;
        self.by_job
            .remove(&(deployment.job.clone(), deployment.create_index));
        Some(deployment)
    }
}

//! The table of evaluations.

use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::OrdMap;
use muster_model::Index;
use muster_model::evaluation::{EvalStatus, Evaluation};
use muster_model::id::{EvalId, JobKey};

/// Orders evaluations oldest first: the create index, then the id.
type Age = (Index, EvalId);

#[derive(Clone, Default)]
pub struct Evaluations {
    by_id: OrdMap<EvalId, Arc<Evaluation>>,
    by_age: OrdMap<Age, Arc<Evaluation>>,
    pending: OrdMap<Age, Arc<Evaluation>>,
    /// The flag is set for open ones, so that they are found without passing the job's history.
    by_job: OrdMap<(JobKey, bool, EvalId), Arc<Evaluation>>,
}

impl Evaluations {
    pub fn get(&self, id: EvalId) -> Option<&Arc<Evaluation>> {
        self.by_id.get(&id)
    }

    pub fn range(
        &self,
        ids: impl RangeBounds<EvalId>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Evaluation>> {
        self.by_id.range(ids).map(|(_, eval)| eval)
    }

    /// Oldest first, within a range of (create index, id).
    pub fn by_age(
        &self,
        ages: impl RangeBounds<Age>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Evaluation>> {
        self.by_age.range(ages).map(|(_, eval)| eval)
    }

    /// Like [`Self::by_age`], for the pending ones alone.
    pub fn pending(
        &self,
        ages: impl RangeBounds<Age>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Evaluation>> {
        self.pending.range(ages).map(|(_, eval)| eval)
    }

    pub fn of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Evaluation>> + use<'_> {
        self.of_job_from(job, false)
    }

    /// The job's pending and blocked evaluations.
    pub fn open_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Evaluation>> + use<'_> {
        self.of_job_from(job, true)
    }

    fn of_job_from(
        &self,
        job: &JobKey,
        open: bool,
    ) -> impl Iterator<Item = &Arc<Evaluation>> + use<'_> {
        let keys = (job.clone(), open, EvalId::MIN)..=(job.clone(), true, EvalId::MAX);
        self.by_job.range(keys).map(|(_, eval)| eval)
    }

    pub(crate) fn put(&mut self, eval: Arc<Evaluation>) -> Option<Arc<Evaluation>> {
        let old = self.by_id.insert(eval.id, eval.clone());
        if let Some(old) = &old {
            self.unlist_by_status(old);
        }
        let age = (eval.create_index, eval.id);
        if eval.status == EvalStatus::Pending {
            self.pending.insert(age, eval.clone());
        }
        self.by_job.insert(
            (eval.job.clone(), eval.status.is_open(), eval.id),
            eval.clone(),
        );
        self.by_age.insert(age, eval);
        old
    }

    pub(crate) fn remove(&mut self, id: EvalId) -> Option<Arc<Evaluation>> {
        let eval = self.by_id.remove(&id)?;
        self.by_age.remove(&(eval.create_index, id));
        self.unlist_by_status(&eval);
        Some(eval)
    }

    fn unlist_by_status(&mut self, eval: &Evaluation) {
        self.pending.remove(&(eval.create_index, eval.id));
        self.by_job
            .remove(&(eval.job.clone(), eval.status.is_open(), eval.id));
    }
}

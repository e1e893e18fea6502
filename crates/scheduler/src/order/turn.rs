//! A job's place in its leaf.

use muster_model::id::JobKey;
use muster_model::queue::{Membership, Ordering};
use muster_state::{Position, State};

use crate::queues::{QueueId, Queues};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    /// Revocable work comes after the leaf's other work.
    is_revocable: bool,
    /// Priority and usage, in the order that the leaf gives them. Lower goes first.
    keys: [i64; 2],
    position: Position,
    pub(crate) job: JobKey,
    pub(crate) leaf: QueueId,
    pub(crate) priority: i32,
    /// For a line of guests: whose usage it goes by.
    application: Option<JobKey>,
}

impl Turn {
    pub(crate) fn of(state: &State, job: &JobKey, queues: &mut Queues) -> Self {
        let Some(record) = state.job(job) else {
            // A purged job only gives room back.
            return Self {
                is_revocable: false,
                keys: [i64::MIN; 2],
                position: Position::of_submission(0),
                job: job.clone(),
                leaf: queues.leaf_of("", &Membership::default()),
                priority: i32::MAX,
                application: None,
            };
        };
        let spec = record.job();
        // A submission may set its evaluation's priority apart from the job's.
        let evals = state.evaluations().open_of_job(job);
        let asked = evals
            .filter(|eval| eval.job_modify_index == spec.job_modify_index())
            .map(|eval| eval.priority)
            .max();
        let turn = Self {
            is_revocable: spec.revocable,
            keys: [0; 2],
            position: record.position(),
            job: job.clone(),
            leaf: queues.leaf_of(spec.pool(), &record.membership),
            priority: record.set_priority.or(asked).unwrap_or(spec.priority()),
            application: None,
        };
        turn.with_present_usage(queues)
    }

    pub(crate) fn of_line(
        (line, application): (&JobKey, &JobKey),
        leaf: QueueId,
        priority: i32,
        position: Position,
        queues: &Queues,
    ) -> Self {
        let turn = Self {
            is_revocable: false,
            keys: [0; 2],
            position,
            job: line.clone(),
            leaf,
            priority,
            application: Some(application.clone()),
        };
        turn.with_present_usage(queues)
    }

    pub(super) fn with_present_usage(mut self, queues: &Queues) -> Self {
        let properties = &queues[self.leaf].properties;
        let is_fair = properties.ordering == Some(Ordering::Fair);
        let application = self.application.as_ref().unwrap_or(&self.job);
        let book = is_fair.then(|| queues.job(application)).flatten();
        let usage = book.map_or(0.0, |book| book.kept.dominant(queues.capacity(self.leaf)));
        let (usage, priority) = (sortable(usage), -i64::from(self.priority));
        self.keys = match (properties.sorts_by_priority(), is_fair) {
            (true, _) => [priority, usage],
            (false, true) => [usage, priority],
            (false, false) => [0, 0],
        };
        self
    }
}

/// Numbers that are not negative order as their bits do.
pub(super) fn sortable(number: f64) -> i64 {
    number.abs().to_bits().cast_signed()
}

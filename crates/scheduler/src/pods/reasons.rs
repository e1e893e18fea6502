//! Telling waiting pods why they wait. Each is told again only when the kind of its reason changes.

use std::sync::Arc;

use muster_engine::explain::{Finding, WaitKind};
use muster_engine::ids::WorkloadId;
use muster_model::external::{Cause, Decision};
use muster_model::time::{Span, Timestamp};

use super::{OpenPool, Pool};
use crate::vocabulary::UsersWords;

/// A survey looks at every waiting pod, so there is at most one in this time.
const INTERVAL: Span = Span::millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Blocked(WaitKind),
    /// Its gang has too few members so far.
    Members,
}

impl Reason {
    fn cause(self) -> Cause {
        match self {
            Self::Blocked(WaitKind::Full | WaitKind::Hopeless | WaitKind::Reserved) => Cause::Room,
            Self::Blocked(WaitKind::Limit(..) | WaitKind::Crowded(..)) => Cause::Quota,
            Self::Blocked(WaitKind::Gang) => Cause::Gang,
            Self::Members => Cause::Members,
        }
    }
}

impl Pool {
    pub(crate) fn survey_due(&self) -> Option<Timestamp> {
        (self.reasons_may_differ && !self.sets.is_empty()).then_some(self.next_survey)
    }

    fn tell_of_missing_members(&mut self) {
        for set in self.sets.values_mut() {
            let Some(why) = set.shortage.as_deref().map(Arc::<str>::from) else {
                continue;
            };
            for (&(_, task), told) in &mut set.waiting {
                if told
                    .as_ref()
                    .is_none_or(|(reason, _)| *reason != Reason::Members)
                {
                    *told = Some((Reason::Members, why.clone()));
                    let (cause, why) = (Reason::Members.cause(), why.clone());
                    (self.answers.decisions).push(Decision::Waits { task, cause, why });
                }
            }
        }
    }
}

impl OpenPool<'_> {
    pub(super) fn tell_reasons_if_due(&mut self) {
        let now = self.engine.ledger.now;
        if self.pool.has_more || self.pool.survey_due().is_none_or(|due| due > now) {
            return;
        }
        (self.pool.reasons_may_differ, self.pool.next_survey) = (false, now + INTERVAL);
        for (id, findings) in self.engine.survey(self.pool.sets.keys()) {
            self.tell_findings(&id, findings);
        }
        self.pool.tell_of_missing_members();
    }

    fn tell_findings(&mut self, id: &WorkloadId, findings: Vec<Finding>) {
        let pool = &mut *self.pool;
        let Some(set) = pool.sets.get_mut(id) else {
            return;
        };
        // Each with its words, once a pod has needed those.
        let mut findings: Vec<(_, Option<Arc<str>>)> = findings
            .into_iter()
            .map(|finding| (finding, None))
            .collect();
        for (&(_, task), told) in &mut set.waiting {
            let is_own = |shape| Arc::ptr_eq(&pool.tasks[&task].class.shape, shape);
            let position = (findings.iter()).position(|(finding, _)| {
                finding.copies > 0 && finding.shape.as_ref().is_none_or(is_own)
            });
            let Some((finding, words)) = position.map(|position| &mut findings[position]) else {
                continue;
            };
            finding.copies -= 1;
            let reason = Reason::Blocked(finding.cause.kind);
            if told.as_ref().is_none_or(|(earlier, _)| *earlier != reason) {
                let describe = || {
                    (finding.cause)
                        .describe(&mut self.engine.ledger, &UsersWords)
                        .into()
                };
                let (cause, why) = (reason.cause(), words.get_or_insert_with(describe).clone());
                *told = Some((reason, why.clone()));
                (pool.answers.decisions).push(Decision::Waits { task, cause, why });
            }
        }
    }
}

//! What has to be written. An errand becomes a write only when there is a connection for it, so one
//! that events have overtaken costs nothing.

use std::sync::Arc;
use std::time::Duration;

use muster_model::guest::{AppId, TaskId};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Timer};
use crate::facts::ObjectId;
use crate::states::TaskState;
use crate::writes::{Outcome, Verdict, Write};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const MAX_RETRY: Duration = Duration::from_secs(5);
/// The least time between two changes to one pod's condition.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// The attempt whose failure is logged. Earlier ones may be mere conflicts.
const LOGGED_ATTEMPT: u8 = 4;

pub(crate) struct Errand {
    kind: Kind,
    /// How often it has been tried.
    attempts: u8,
}

pub(super) enum Kind {
    /// The next step of a placement or an admission.
    Commit(TaskId),
    /// Lifts our gate from a pod that we schedule ourselves.
    Ungate(TaskId),
    Delete(TaskId, Option<Verdict>),
    Fail(TaskId, Verdict),
    AbandonGang(AppId, TaskId, Verdict),
    /// The placeholder of this name.
    Create(AppId, Arc<str>),
    /// The `PodScheduled` condition.
    Report(TaskId),
}

pub(crate) struct Order {
    pub(crate) errand: Errand,
    pub(crate) pod: Arc<ObjectId>,
    pub(crate) write: Write,
    /// Set for one that may take minutes. Once this is cancelled it has no outcome.
    pub(crate) wanted: Option<CancellationToken>,
}

impl Cluster {
    pub(super) fn send(&mut self, kind: Kind) {
        self.enqueue(Errand { kind, attempts: 0 });
    }

    pub(super) fn enqueue(&mut self, errand: Errand) {
        match errand.kind {
            Kind::Report(_) => self.reports.push_back(errand),
            _ => self.errands.push_back(errand),
        }
    }

    /// Without reports.
    pub(crate) fn errands_waiting(&self) -> usize {
        self.errands.len()
    }

    /// Takes one errand, which may turn out to need no write.
    pub(crate) fn take_errand(&mut self) -> Option<Order> {
        let errand = self.errands.pop_front()?;
        self.prepare(errand)
    }

    pub(crate) fn take_report(&mut self) -> Option<Order> {
        loop {
            let errand = self.reports.pop_front()?;
            if let Some(order) = self.prepare(errand) {
                return Some(order);
            }
        }
    }

    fn prepare(&mut self, errand: Errand) -> Option<Order> {
        let mut wanted = None;
        let (id, write) = match &errand.kind {
            Kind::Create(app, name) => {
                let (pod, manifest) = self.placeholder_manifest(*app, name)?;
                let write = Write::Create(manifest);
                return Some(Order {
                    errand,
                    pod,
                    write,
                    wanted,
                });
            }
            Kind::Commit(id) => {
                let write;
                (write, wanted) = self.next_commit(*id)?;
                (id, write)
            }
            Kind::Ungate(id) => {
                let (gate, is_admission) = (self.settings.gate.clone(), false);
                (id, Write::LiftGate { gate, is_admission })
            }
            Kind::Delete(id, eviction) => (id, Write::Delete(eviction.clone())),
            Kind::Fail(id, verdict) => {
                let task = self.tasks.get(id);
                let task = task.filter(|it| it.state == TaskState::Rejected)?;
                let (verdict, version) = (verdict.clone(), task.version.clone());
                (id, Write::Fail { verdict, version })
            }
            Kind::AbandonGang(app, id, _) if !self.tasks.contains_key(id) => {
                self.marked(*app);
                return None;
            }
            Kind::AbandonGang(_, id, verdict) => (id, Write::AbandonGang(verdict.clone())),
            Kind::Report(id) => {
                let task = self.tasks.get_mut(id)?;
                let verdict = task.verdict.clone().filter(|_| task.state.is_waiting());
                let verdict = verdict.filter(|it| Some(it.hash()) != task.condition);
                task.is_reporting = verdict.is_some();
                let (verdict, version) = (verdict?, task.version.clone());
                (id, Write::Unscheduled { verdict, version })
            }
        };
        Some(Order {
            pod: self.tasks.get(id)?.facts.pod.clone(),
            errand,
            write,
            wanted,
        })
    }

    pub(crate) fn conclude(&mut self, errand: Errand, pod: &ObjectId, outcome: Outcome) {
        if let Outcome::Failed(why) | Outcome::Unsure(why) = &outcome
            && errand.attempts + 1 == LOGGED_ATTEMPT
        {
            tracing::warn!(namespace = %pod.namespace, pod = %pod.name, "writes keep failing: {why}");
        }
        match (&errand.kind, outcome) {
            (Kind::Commit(id), outcome) => self.conclude_commit(*id, errand, outcome),
            (_, Outcome::Unsure(_)) => self.retry(errand, FIRST_RETRY, MAX_RETRY),
            (Kind::AbandonGang(app, ..), _) => self.marked(*app),
            (Kind::Create(app, name), Outcome::Failed(why)) => self.refused(*app, name, &why),
            (Kind::Create(app, name), Outcome::Vanished) => {
                self.refused(*app, name, "the namespace is gone");
            }
            (_, Outcome::Failed(_)) => self.retry(errand, FIRST_RETRY, MAX_RETRY),
            // The verdict may have changed meanwhile.
            (Kind::Report(_), _) => {
                let again = Errand {
                    attempts: 0,
                    ..errand
                };
                self.after(REPORT_INTERVAL, Timer::Errand(again));
            }
            _ => {}
        }
    }

    pub(super) fn retry(&mut self, mut errand: Errand, first: Duration, longest: Duration) {
        const MAX_DOUBLINGS: u8 = 16;
        let delay = longest.min(first * (1 << errand.attempts));
        errand.attempts = MAX_DOUBLINGS.min(errand.attempts + 1);
        self.after(delay, Timer::Errand(errand));
    }
}

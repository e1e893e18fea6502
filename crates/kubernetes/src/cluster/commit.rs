//! Carrying a placement out: assume, bind, and forget if that fails.

use std::sync::Arc;
use std::time::Duration;

use muster_model::guest::{Change, TaskId};
use tokio_util::sync::CancellationToken;

use super::errands::{Errand, Kind};
use super::{Cluster, Timer};
use crate::facts::Facts;
use crate::rules;
use crate::states::{Machine, TaskState, TaskStep};
use crate::volumes::Plan;
use crate::writes::{Outcome, Write};

/// Refusals of one binding, after which the placement is forgotten.
const MAX_ATTEMPTS: u8 = 8;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const MAX_RETRY: Duration = Duration::from_secs(1);
/// Before a task whose placement was forgotten asks again. It doubles each time.
const FIRST_REST: Duration = Duration::from_millis(250);
const MAX_REST: Duration = Duration::from_secs(30);
const CONFIRMATION_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Placement {
    /// With its revision at the time. `None` for an admission.
    node: Option<(Arc<str>, u64)>,
    /// What has to be written first.
    volumes: Option<Plan>,
    refusals: u8,
    /// An attempt may have succeeded, so only the API server's word can end the placement.
    is_in_doubt: bool,
}

impl Cluster {
    /// The planner has charged the task, to `node` unless another scheduler is to choose that.
    pub(super) fn assume(&mut self, id: TaskId, node: Option<Arc<str>>) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        if !task.state.take(TaskStep::Allocate) {
            // The decision crossed a change. If that made the task a fact, the planner has heard.
            if task.state == TaskState::Pending || task.state == TaskState::Rejected {
                self.changes.push(Change::Forget(id));
            }
            return;
        }
        let Facts { pod, claims, .. } = &task.facts;
        let known = node.as_ref().and_then(|name| self.nodes.get(name));
        let mut volumes = Ok(None);
        if let Some((name, known)) = node.as_ref().zip(known).filter(|_| !claims.is_empty()) {
            let traits = rules::traits(&known.object, self.volumes.attach_limits(name));
            volumes = (self.volumes).assume(&pod.namespace, &pod.uid, claims, name, &traits);
            self.dirty.storage.is_due = true;
        }
        match volumes {
            Err(why) => self.forget(id, "PodVolumesBindFailure", why),
            Ok(volumes) => {
                task.placement = Some(Box::new(Placement {
                    node: node.map(|name| (name, known.map_or(0, |it| it.revision))),
                    volumes,
                    refusals: 0,
                    is_in_doubt: false,
                }));
                self.send(Kind::Commit(id));
            }
        }
    }

    /// The next write for a placement, and what cancels that. It is asked for at the last moment.
    pub(super) fn next_commit(&mut self, id: TaskId) -> Option<(Write, Option<CancellationToken>)> {
        let is_misplaced = self.is_misplaced(id);
        let task = self.tasks.get_mut(&id);
        let task = task.filter(|it| it.state == TaskState::Allocated)?;
        let placement = task.placement.as_mut()?;
        let Some((node, _)) = placement.node.clone() else {
            let (gate, is_admission) = (self.settings.gate.clone(), true);
            return Some((Write::LiftGate { gate, is_admission }, None));
        };
        if is_misplaced && placement.is_in_doubt {
            return Some((Write::Inquire, None));
        }
        if is_misplaced {
            self.forget(
                id,
                "PodBindFailure",
                format!("node {node} has changed or gone"),
            );
            return None;
        }
        let Some(plan) = placement.volumes.take() else {
            return Some((Write::Bind { node }, None));
        };
        let wanted = CancellationToken::new();
        self.binding_volumes.insert(id, wanted.clone().drop_guard());
        Some((Write::Volumes(plan), Some(wanted)))
    }

    fn is_misplaced(&self, id: TaskId) -> bool {
        let placement = self.tasks.get(&id).and_then(|it| it.placement.as_ref());
        let node = placement.and_then(|it| it.node.as_ref());
        node.is_some_and(|(name, then)| self.nodes.get(name).is_none_or(|it| it.revision != *then))
    }

    pub(super) fn give_up_misplaced_volumes(&mut self) {
        let ids = self.binding_volumes.keys().copied();
        for id in ids.filter(|id| self.is_misplaced(*id)).collect::<Vec<_>>() {
            self.forget(
                id,
                "PodVolumesBindFailure",
                "its node has changed or gone".into(),
            );
        }
    }

    pub(super) fn conclude_commit(&mut self, id: TaskId, errand: Errand, outcome: Outcome) {
        if let Outcome::Bound(node) = &outcome {
            return self.bound(id, node);
        }
        let was_for_volumes = self.binding_volumes.remove(&id).is_some();
        let task = self.tasks.get_mut(&id);
        let Some(task) = task.filter(|it| it.state == TaskState::Allocated) else {
            return;
        };
        let Some(placement) = &mut task.placement else {
            return;
        };
        placement.is_in_doubt = matches!(outcome, Outcome::Unsure(_));
        match outcome {
            Outcome::Bound(_) => {}
            Outcome::Done if was_for_volumes => self.send(Kind::Commit(id)),
            Outcome::Done => self.admitted(id),
            Outcome::Failed(why) if was_for_volumes => {
                self.forget(id, "PodVolumesBindFailure", why);
            }
            // Its watch is about to say so. If it was a proxy that answered, the pod tries again.
            Outcome::Vanished => self.undo(id),
            Outcome::Failed(why) if placement.refusals + 1 >= MAX_ATTEMPTS => {
                self.forget(id, "PodBindFailure", why);
            }
            Outcome::Failed(_) | Outcome::Unsure(_) => {
                placement.refusals += u8::from(!placement.is_in_doubt);
                self.retry(errand, FIRST_RETRY, MAX_RETRY);
            }
        }
    }

    fn admitted(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        task.facts.has_own_gate = false;
        self.notice_admission(id);
        self.dirty.tasks.insert(id);
    }

    /// The API server says that the pod has a node.
    pub(super) fn bound(&mut self, id: TaskId, node: &Arc<str>) {
        let Some(task) = self.tasks.get_mut(&id).filter(|it| it.facts.node.is_none()) else {
            return;
        };
        let known = self.nodes.get_key_value(node);
        task.facts.node = Some(known.map_or(node, |it| it.0).clone());
        task.verdict = None;
        let pod = &task.facts.pod;
        if task.state.take(TaskStep::Bind) && !task.is_gated() {
            let message = format!(
                "Successfully assigned {}/{} to {node}",
                pod.namespace, pod.name
            );
            self.events.normal(pod, "Scheduled", message);
        }
        if !task.facts.claims.is_empty() {
            self.volumes.forget(&pod.uid);
            self.binding_volumes.remove(&id);
            self.dirty.storage.is_due = true;
        }
        self.dirty.budgets.is_due |= self.policies.has_budgets(&pod.namespace);
        let meant = task.placement.take().and_then(|it| it.node);
        let is_member = !task.is_placeholder();
        if let Some(app) = task.app.and_then(|it| self.apps.get_mut(&it)) {
            app.has_run |= is_member;
        }
        if !(is_member && meant.is_some_and(|it| it.0 == *node)) {
            return self.touch(id);
        }
        self.dirty.confirmed.push(id);
        if self.dirty.confirmed.len() == 1 {
            self.after(CONFIRMATION_DELAY, Timer::Confirmed);
        }
    }

    fn forget(&mut self, id: TaskId, event: &'static str, why: String) {
        if let Some(task) = self.tasks.get(&id) {
            (self.events).warn(&task.facts.pod, event, format!("It is requeued: {why}"));
        }
        self.undo(id);
    }

    fn undo(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        if !task.state.take(TaskStep::Forget) {
            return;
        }
        let rest = MAX_REST.min(FIRST_REST * (1 << task.setbacks.min(10)));
        task.setbacks = task.setbacks.saturating_add(1);
        (task.placement, task.shape, task.is_resting) = (None, None, true);
        let (uid, has_claims) = (task.facts.pod.uid.clone(), !task.facts.claims.is_empty());
        if has_claims {
            self.release_volumes(id, &uid);
        }
        self.after(rest, Timer::Rested(id));
        // Held first, or the planner would place it again at once.
        self.review(id);
        self.changes.push(Change::Forget(id));
    }

    pub(super) fn end_rest(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.is_resting = false;
            self.dirty.tasks.insert(id);
        }
    }

    pub(super) fn release_volumes(&mut self, id: TaskId, uid: &str) {
        self.binding_volumes.remove(&id);
        self.volumes.forget(uid);
        self.dirty.storage.is_due = true;
    }
}

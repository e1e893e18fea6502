//! Following pods: which become tasks, and when those end.

use std::sync::Arc;

use foldhash::HashSet;
use muster_model::guest::{Change, TaskId};

use super::Cluster;
use super::errands::Kind;
use super::tasks::Task;
use crate::facts::{Facts, Phase, Sighting};
use crate::metadata::{Intent, Role};
use crate::states::{Machine, TaskState, TaskStep};
use crate::watch::Update;

/// A member of a gang that has had its turn.
pub(super) struct Finished {
    /// The gang that needs one member fewer, if it succeeded.
    pub(super) relieves: Option<Arc<str>>,
}

impl Cluster {
    pub(crate) fn take_pods(&mut self, update: Update<Sighting>) {
        match update {
            Update::Changed(sighting) => self.see(sighting),
            Update::Deleted(Sighting { facts, .. }) => {
                self.forget_finished(&facts);
                if let Some(&id) = self.by_uid.get(&facts.pod.uid) {
                    self.remove(id);
                }
            }
            Update::Listed(all) => self.relist(all),
        }
    }

    fn relist(&mut self, mut all: Vec<Sighting>) {
        let uids: HashSet<_> = all.iter().map(|it| &it.facts.pod.uid).collect();
        let gone = self.by_uid.iter().filter(|it| !uids.contains(it.0));
        for id in gone.map(|it| *it.1).collect::<Vec<_>>() {
            self.remove(id);
        }
        self.finished.clear();
        self.expect_no_placeholders();
        // The first pod of an application is its originator, and creation times have whole seconds.
        let placeholders = all.iter().filter_map(|it| it.facts.placeholder.as_ref());
        let owners: HashSet<_> = placeholders.filter_map(|it| it.owner.clone()).collect();
        all.sort_by_cached_key(|Sighting { facts, version, .. }| {
            let has_plan = facts.intent.as_ref().is_some_and(|it| it.plan.is_some());
            let is_owner = owners.contains(&*facts.pod.uid);
            (
                facts.placeholder.is_some(),
                !is_owner,
                facts.created,
                !has_plan,
                // The order of creation, as long as nothing has changed them.
                version.parse::<u64>().ok(),
            )
        });
        all.into_iter().for_each(|sighting| self.see(sighting));
    }

    fn see(&mut self, sighting: Sighting) {
        self.note_finished(&sighting.facts);
        match self.by_uid.get(&sighting.facts.pod.uid) {
            Some(&id) => self.update(id, sighting),
            None => self.insert(sighting),
        }
    }

    pub(super) fn insert(&mut self, sighting: Sighting) {
        let facts = &sighting.facts;
        if !matters(facts) {
            return;
        }
        let id = TaskId(self.number());
        self.by_uid.insert(facts.pod.uid.clone(), id);
        if let Some(intent) = facts.intent.as_ref().filter(|_| facts.node.is_none()) {
            for complaint in &intent.complaints {
                (self.events).warn(&facts.pod, "InvalidMetadata", complaint.clone());
            }
            // Its queue holds it back either way.
            if facts.has_own_gate && intent.role == Role::Scheduler {
                self.send(Kind::Ungate(id));
            }
        }
        let task = Task::new(sighting);
        self.note_effects(&task);
        self.tasks.insert(id, task);
        self.dirty.tasks.insert(id);
    }

    fn update(&mut self, id: TaskId, sighting: Sighting) {
        let mut facts = sighting.facts;
        if let Some(node) = &facts.node {
            self.bound(id, node);
        }
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        // The answers to our own writes can be ahead of the watch, and neither can be undone.
        facts.node = task.facts.node.clone();
        facts.has_own_gate &= task.facts.has_own_gate;
        let is_moving = !stays(facts.intent.as_deref(), task.facts.intent.as_deref());
        let may_move = task.app.is_none() || (task.state.is_waiting() && task.partner.is_none());
        if !matters(&facts) || (is_moving && may_move) {
            self.remove(id);
            return self.insert(Sighting { facts, ..sighting });
        }
        (task.version, task.condition) = (sighting.version, sighting.condition);
        if is_moving {
            facts.intent = task.facts.intent.clone();
        }
        if facts == task.facts {
            return;
        }
        if let Some((new, old)) = facts.intent.as_ref().zip(task.facts.intent.as_ref()) {
            for complaint in (new.complaints.iter()).filter(|it| !old.complaints.contains(it)) {
                (self.events).warn(&facts.pod, "InvalidMetadata", complaint.clone());
            }
        }
        if facts.template != task.facts.template {
            task.shape = None;
        }
        task.facts = facts;
        self.dirty.budgets.is_due |= self.policies.has_budgets(&task.facts.pod.namespace);
        self.notice_admission(id);
        self.touch(id);
    }

    /// Has a task looked at again, and for a placeholder its gang.
    pub(super) fn touch(&mut self, id: TaskId) {
        self.dirty.tasks.insert(id);
        let placeholder = self.tasks.get(&id).filter(|it| it.is_placeholder());
        self.dirty.apps.extend(placeholder.and_then(|it| it.app));
    }

    pub(super) fn remove(&mut self, id: TaskId) -> Option<Task> {
        let mut task = self.tasks.remove(&id)?;
        self.by_uid.remove(&task.facts.pod.uid);
        self.strays.remove(&id);
        if !task.facts.claims.is_empty() {
            self.release_volumes(id, &task.facts.pod.uid);
        }
        self.note_effects(&task);
        task.state.take(TaskStep::End);
        tracing::debug!(pod = %task.facts.pod.name, state = ?task.state, "a task has ended");
        if let Some(app) = task.app {
            self.leave(app, id);
        }
        let heir = task.partner.filter(|_| task.is_placeholder());
        match heir.filter(|member| self.ready_for_swap(*member)) {
            _ if !task.is_told => {}
            Some(member) => self.changes.push(Change::Swap {
                placeholder: id,
                member,
            }),
            None => self.changes.push(Change::TaskGone(id)),
        }
        Some(task)
    }

    /// A task that comes or goes changes which pods a budget can spare.
    fn note_effects(&mut self, task: &Task) {
        self.dirty.budgets.is_due |=
            task.state != TaskState::New && self.policies.has_budgets(&task.facts.pod.namespace);
    }

    fn note_finished(&mut self, facts: &Facts) {
        let Some(intent) = facts.intent.as_ref().filter(|it| !it.is_placeholder) else {
            return;
        };
        let is_member = intent.task_group.is_some() || intent.pod_group.is_some();
        if is_member && facts.phase != Phase::Live && facts.node.is_some() {
            let relieves = intent.gang().filter(|_| facts.phase == Phase::Succeeded);
            let relieves = relieves.cloned();
            let members = self.finished.entry(intent.app.clone()).or_default();
            members.insert(facts.pod.uid.clone(), Finished { relieves });
            self.dirty.apps.extend(self.by_name.get(&intent.app));
        }
    }

    fn forget_finished(&mut self, facts: &Facts) {
        if let Some(intent) = &facts.intent
            && let Some(members) = self.finished.get_mut(&intent.app)
        {
            members.remove(&facts.pod.uid);
            if members.is_empty() {
                self.finished.remove(&intent.app);
            }
            self.dirty.apps.extend(self.by_name.get(&intent.app));
        }
    }
}

/// Whether the pod takes room, or wants some of us. A placeholder that has ended is kept in order
/// to delete it.
fn matters(facts: &Facts) -> bool {
    let is_live = facts.phase == Phase::Live || facts.placeholder.is_some();
    is_live && (facts.node.is_some() || (facts.intent.is_some() && facts.ends.is_none()))
}

/// Whether a pod that was edited keeps its part in its application.
fn stays(new: Option<&Intent>, old: Option<&Intent>) -> bool {
    match (new, old) {
        (Some(new), Some(old)) => {
            (
                &new.app,
                &new.task_group,
                &new.pod_group,
                new.is_placeholder,
            ) == (
                &old.app,
                &old.task_group,
                &old.pod_group,
                old.is_placeholder,
            ) && new.is_admitted_like(old)
        }
        (new, old) => new.is_none() && old.is_none(),
    }
}

//! Following pods: which become tasks, and when those end.

use foldhash::HashSet;
use muster_model::external::{Change, TaskId};
use muster_model::history::Outcome;
use muster_model::rules::Shared;

use super::cache::Cache;
use super::effects::Effects;
use super::placer::Placer;
use super::task::{FinishedMembers, Task};
use super::task_reporter::TaskReporter;
use super::write_queue::Purpose;
use crate::facts::{Facts, ObservedPod, Phase};
use crate::metadata::Flavour;
use crate::metadata::{Intent, Role};
use crate::objects::Template;
use crate::pod_end::PodEnd;
use crate::states::{Machine, TaskState, TaskStep};
use crate::watch::Update;

pub(super) struct PodTracker<'a> {
    cache: &'a mut Cache,
    effects: &'a mut Effects,
}

impl<'a> PodTracker<'a> {
    pub(super) fn new(cache: &'a mut Cache, effects: &'a mut Effects) -> Self {
        Self { cache, effects }
    }

    pub(super) fn take(&mut self, update: Update<ObservedPod>) {
        match update {
            Update::Changed(pod) => self.observe(pod),
            Update::Deleted(pod) => {
                if self.cache.tasks.id_of(&pod.facts.pod.uid).is_some() {
                    let end = pod.end.as_deref();
                    self.effects.record_end(
                        self.cache,
                        &pod.facts,
                        pod.bound_at,
                        end.unwrap_or(&PodEnd::unseen()),
                    );
                }
                let facts = pod.facts;
                if let Some(app) = self.cache.tasks.finished.forget(&facts) {
                    self.effects.agenda.apps.extend(self.cache.apps.named(app));
                }
                if let Some(id) = self.cache.tasks.id_of(&facts.pod.uid) {
                    self.remove(id);
                }
            }
            Update::Listed(all) => self.relist(all),
        }
    }

    /// Makes new tasks of the same pods, which are in no application yet.
    pub(super) fn start_afresh(&mut self, ids: Vec<TaskId>) {
        let removed: Vec<_> = ids.into_iter().filter_map(|id| self.remove(id)).collect();
        for Task {
            facts,
            version,
            condition,
            bound_at,
            refusal,
            ..
        } in removed
        {
            let uid = facts.pod.uid.clone();
            self.insert(ObservedPod {
                facts,
                version,
                condition,
                bound_at,
                end: None,
            });
            let tasks = &mut self.cache.tasks;
            if let Some(task) = tasks.id_of(&uid).and_then(|id| tasks.get_mut(id)) {
                task.refusal = refusal;
            }
        }
    }

    fn relist(&mut self, mut all: Vec<ObservedPod>) {
        let uids: HashSet<_> = all.iter().map(|pod| &pod.facts.pod.uid).collect();
        let gone = self
            .cache
            .tasks
            .iter()
            .filter(|task| !uids.contains(&task.facts.pod.uid));
        for id in gone.map(|task| task.id).collect::<Vec<_>>() {
            let task = &self.cache.tasks[id];
            self.effects
                .record_end(self.cache, &task.facts, task.bound_at, &PodEnd::unseen());
            self.remove(id);
        }
        // These have ended while nobody watched.
        for pod in all
            .iter()
            .filter(|pod| self.cache.tasks.id_of(&pod.facts.pod.uid).is_none())
        {
            if let Some(end) = pod.end.as_ref().filter(|_| !is_task(&pod.facts)) {
                self.effects
                    .record_end(self.cache, &pod.facts, pod.bound_at, end);
            }
        }
        self.cache.tasks.finished = FinishedMembers::default();
        // A listing shows every placeholder that was created, so those that it lacks are created again.
        for app in self.cache.apps.iter_mut() {
            if let Some(gang) = &mut app.gang {
                gang.expected.clear();
            }
            self.effects.agenda.apps.insert(app.id);
        }
        // The first pod of an application is its originator, and creation times have whole seconds.
        let placeholders = all.iter().filter_map(|pod| pod.facts.placeholder.as_ref());
        let owners: HashSet<_> = placeholders
            .filter_map(|facts| facts.owner.clone())
            .collect();
        all.sort_by_cached_key(|ObservedPod { facts, version, .. }| {
            let has_plan = facts
                .intent
                .as_ref()
                .is_some_and(|intent| intent.plan.is_some());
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
        all.into_iter().for_each(|pod| self.observe(pod));
    }

    fn observe(&mut self, pod: ObservedPod) {
        let group = pod
            .facts
            .intent
            .as_ref()
            .and_then(|intent| intent.pod_group.as_ref());
        if group.is_some_and(|key| key.flavour == Flavour::Volcano) {
            self.effects.agenda.pod_groups.request();
        }
        if let Some(app) = self.cache.tasks.finished.note(&pod.facts) {
            self.effects.agenda.apps.extend(self.cache.apps.named(app));
        }
        match self.cache.tasks.id_of(&pod.facts.pod.uid) {
            Some(id) => self.update(id, pod),
            None => self.insert(pod),
        }
    }

    fn insert(&mut self, pod: ObservedPod) {
        let facts = &pod.facts;
        if !is_task(facts) {
            return;
        }
        let id = TaskId(self.effects.agenda.next_serial());
        if let Some(intent) = facts.intent.as_ref().filter(|_| facts.node.is_none()) {
            for complaint in &intent.complaints {
                (self.effects.events).warn(&facts.pod, "InvalidMetadata", complaint.clone());
            }
            // Its queue holds it back either way.
            if facts.has_own_gate && intent.role == Role::Scheduler {
                self.effects.writes.push(Purpose::Ungate(id));
            }
        }
        if !facts.device_claims.is_empty() {
            self.effects.agenda.storage.request();
        }
        let task = Task::new(id, pod);
        self.recheck_budgets(&task);
        self.cache.tasks.insert(task);
        self.effects.agenda.tasks.insert(id);
    }

    fn update(&mut self, id: TaskId, pod: ObservedPod) {
        let mut facts = pod.facts;
        if let Some(end) = pod.end.as_ref().filter(|_| !is_task(&facts)) {
            self.effects
                .record_end(self.cache, &facts, pod.bound_at, end);
            let has_failed = end.outcome == Outcome::Failed;
            if (has_failed || end.outcome == Outcome::Succeeded) && self.cache.tasks[id].is_told {
                self.effects.changes.push(Change::Ended {
                    task: id,
                    has_failed,
                });
            }
        }
        if let Some(node) = &facts.node {
            Placer::new(self.cache, self.effects).note_bound(id, node);
        }
        let Some(task) = self.cache.tasks.get_mut(id) else {
            return;
        };
        // The answers to our own writes can be ahead of the watch, and neither can be undone.
        facts.node = task.facts.node.clone();
        facts.has_own_gate &= task.facts.has_own_gate;
        // An annotation can be edited, but a pod that runs keeps what it has taken.
        if facts.node.is_some() && facts.template.consumes != task.facts.template.consumes {
            facts.template = Shared::new(Template {
                consumes: task.facts.template.consumes.clone(),
                ..Template::clone(&facts.template)
            });
        }
        let is_moving = !keeps_its_part(facts.intent.as_deref(), task.facts.intent.as_deref());
        let may_move = task.app.is_none() || (task.state.is_waiting() && task.partner.is_none());
        if !is_task(&facts) || (is_moving && may_move) {
            self.remove(id);
            return self.insert(ObservedPod { facts, ..pod });
        }
        (task.version, task.condition, task.bound_at) = (pod.version, pod.condition, pod.bound_at);
        if is_moving {
            facts.intent = task.facts.intent.clone();
        }
        if facts == task.facts {
            return;
        }
        if let Some((new, old)) = facts.intent.as_ref().zip(task.facts.intent.as_ref()) {
            for complaint in (new.complaints.iter()).filter(|text| !old.complaints.contains(text)) {
                (self.effects.events).warn(&facts.pod, "InvalidMetadata", complaint.clone());
            }
        }
        if facts.template != task.facts.template
            || facts.device_claims != task.facts.device_claims
            || facts.intent != task.facts.intent
        {
            task.shape = None;
        }
        task.facts = facts;
        self.effects
            .agenda
            .recheck_budgets(&task.facts.pod.namespace);
        task.mark_changed(self.effects);
        Placer::new(self.cache, self.effects).note_admission(id);
    }

    fn remove(&mut self, id: TaskId) -> Option<Task> {
        let mut task = self.cache.tasks.remove(id)?;
        if !task.facts.claims.is_empty() {
            self.cache.binding_volumes.remove(&id);
            self.cache.volumes.forget(&task.facts.pod.uid);
            self.effects.agenda.storage.request();
        }
        if !task.facts.device_claims.is_empty() {
            self.cache.devices.forget(&task.facts);
            self.effects.agenda.storage.request();
        }
        self.recheck_budgets(&task);
        task.state.take(TaskStep::End);
        tracing::debug!(pod = %task.facts.pod.name, state = ?task.state, "a task has ended");
        if let Some(app) = task.app.and_then(|app| self.cache.apps.get_mut(app)) {
            app.members.remove(&id);
            app.placeholders.remove(&id);
            self.effects.agenda.apps.insert(app.id);
        }
        let member = task.partner.filter(|_| task.is_placeholder());
        let mut reporter = TaskReporter::new(self.cache, self.effects);
        let change = match member.filter(|member| reporter.finish_swap(*member)) {
            Some(member) => Change::Swap {
                placeholder: id,
                member,
            },
            None => Change::TaskGone(id),
        };
        if task.is_told {
            self.effects.changes.push(change);
        }
        Some(task)
    }

    /// A task that comes or goes changes which pods a budget can spare, unless it is new and unplaced.
    fn recheck_budgets(&mut self, task: &Task) {
        if task.state != TaskState::New {
            self.effects
                .agenda
                .recheck_budgets(&task.facts.pod.namespace);
        }
    }
}

/// Whether the pod takes room, or wants some of us. A placeholder that has ended is kept in order
/// to delete it.
fn is_task(facts: &Facts) -> bool {
    let is_live = facts.phase == Phase::Live || facts.placeholder.is_some();
    let wants_room = facts.intent.is_some() || facts.nominated.is_some();
    is_live && (facts.node.is_some() || (wants_room && facts.ends.is_none()))
}

/// Whether a pod that was edited keeps its part in its application.
fn keeps_its_part(new: Option<&Intent>, old: Option<&Intent>) -> bool {
    match (new, old) {
        (Some(new), Some(old)) => {
            new.app == old.app
                && new.task_group == old.task_group
                && new.pod_group == old.pod_group
                && new.is_placeholder == old.is_placeholder
                && new.is_admitted_like(old)
        }
        (new, old) => new.is_none() && old.is_none(),
    }
}

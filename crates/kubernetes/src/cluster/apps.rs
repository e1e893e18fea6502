//! Applications: the pods that share a queue, from the first one to the last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_model::guest::{self, AppId, Change, TaskId};
use muster_model::queue::{QueuePath, Submitter};
use muster_model::rules::Shared;
use muster_model::time::Timestamp;

use super::gangs::Gang;
use super::{Cluster, Timer};
use crate::facts::{ObjectId, Sighting};
use crate::metadata::{Flavour, GroupKey, Intent, Role};
use crate::states::{AppState, AppStep, Machine, TaskState};
use crate::writes::Verdict;

/// How long one that has run outlasts its last pod.
const IDLE_TIME: Duration = Duration::from_secs(30);

pub(super) struct App {
    pub(super) state: AppState,
    /// Its first pod, which may have gone, and what that wanted.
    pub(super) originator: Arc<ObjectId>,
    pub(super) intent: Shared<Intent>,
    created: Timestamp,
    requested_queue: Option<String>,
    /// Its tasks, apart from placeholders.
    pub(super) members: BTreeSet<TaskId>,
    pub(super) placeholders: BTreeSet<TaskId>,
    /// Whether a member has ever been bound or admitted.
    pub(super) has_run: bool,
    /// It was found running at recovery, so its way to `Running` is no news.
    is_quiet: bool,
    pub(super) gang: Option<Gang>,
    /// Its gangs without placeholders, by name.
    pub(super) crews: BTreeMap<Arc<str>, Crew>,
    completes_at: Option<Instant>,
    told: Option<guest::App>,
}

pub(super) struct Crew {
    /// `None` for a task group in gate mode.
    pod_group: Option<GroupKey>,
    /// What the planner takes its minimum to be.
    told: Option<u32>,
}

impl App {
    pub(super) fn holds_members(&self) -> bool {
        self.gang.is_some() && !matches!(self.state, AppState::Running | AppState::Completing)
    }

    fn tasks(&self) -> Vec<TaskId> {
        self.members.union(&self.placeholders).copied().collect()
    }
}

impl Cluster {
    /// Puts a task into its application, unless it is foreign or in one already.
    pub(super) fn join(&mut self, id: TaskId) {
        let task = self.tasks.get(&id).filter(|it| it.app.is_none());
        let Some((task, intent)) = task.and_then(|it| Some((it, it.facts.intent.clone()?))) else {
            return;
        };
        let mut queue = intent.queue.clone();
        let key = intent.pod_group.as_ref();
        if let Some(key) = key.filter(|it| it.flavour == Flavour::Volcano && queue.is_none()) {
            match self.policies.pod_groups.get(key) {
                Some(group) => queue = Some(group.queue.clone()).filter(|it| !it.is_empty()),
                None if task.state.is_waiting() => {
                    self.strays.insert(id);
                    let why = format!("its PodGroup {} does not exist", key.path);
                    return self.say_skipped(id, "GangScheduling", why.into());
                }
                None => {}
            }
        }
        self.strays.remove(&id);
        let app_id = match self.app_for(&intent) {
            Some(known) => known,
            None => self.found(id, &intent, queue),
        };
        let (Some(task), Some(app)) = (self.tasks.get_mut(&id), self.apps.get_mut(&app_id)) else {
            return;
        };
        task.app = Some(app_id);
        self.dirty.apps.insert(app_id);
        if task.is_placeholder() {
            app.placeholders.insert(id);
            return;
        }
        app.members.insert(id);
        app.has_run |= !task.state.is_waiting();
        let is_planned =
            |name| (app.intent.plan.as_ref()).is_some_and(|it| it.group(name).is_some());
        if let Some(name) = (intent.gang()).filter(|it| key.is_some() || is_planned(it)) {
            let (pod_group, told) = (key.cloned(), None);
            (app.crews.entry(name.clone())).or_insert(Crew { pod_group, told });
        }
        let has_other_queue = intent.queue.is_some() && intent.queue != app.requested_queue;
        let [own, first] = [&intent, &app.intent].map(|it| it.plan.as_ref().map(|it| &it.groups));
        let has_other_plan = own.is_some() && own != first;
        for (differs, what) in [(has_other_queue, "queue"), (has_other_plan, "gang")] {
            if differs && task.state.is_waiting() {
                let (name, first) = (&intent.app, &app.originator.name);
                let message = format!(
                    "Its {what} is ignored: it is in application {name}, whose first pod {first} \
                    decided that. Give it an application id of its own"
                );
                (self.events).warn(&task.facts.pod, "InvalidMetadata", message);
            }
        }
    }

    /// The application of that name, unless that is a husk which a new one should replace.
    fn app_for(&mut self, intent: &Intent) -> Option<AppId> {
        let id = *self.by_name.get(&intent.app)?;
        let app = self.apps.get(&id)?;
        let goes_on = app.has_run && app.intent.is_admitted_like(intent);
        if app.members.is_empty() && !intent.is_placeholder && !goes_on {
            self.end(id);
            return None;
        }
        Some(id)
    }

    fn found(&mut self, first: TaskId, intent: &Shared<Intent>, queue: Option<String>) -> AppId {
        let id = AppId(self.number());
        let task = &self.tasks[&first];
        let (pod, is_waiting) = (&task.facts.pod, task.state.is_waiting());
        let terms = self
            .policies
            .terms_of(&pod.namespace)
            .filter(|_| is_waiting);
        for complaint in terms.iter().flat_map(|it| &it.complaints) {
            self.events.warn(pod, "InvalidMetadata", complaint.clone());
        }
        let has_placeholders = intent.role == Role::Scheduler && !intent.is_placeholder;
        let plan = intent.plan.clone().filter(|_| has_placeholders);
        let app = App {
            state: AppState::New,
            originator: pod.clone(),
            intent: intent.clone(),
            created: task.facts.created,
            requested_queue: queue,
            members: BTreeSet::new(),
            placeholders: BTreeSet::new(),
            has_run: false,
            is_quiet: intent.is_placeholder || !(self.is_recovered || is_waiting),
            gang: plan.map(Gang::new),
            crews: BTreeMap::new(),
            completes_at: None,
            told: None,
        };
        self.apps.insert(id, app);
        self.by_name.insert(intent.app.clone(), id);
        id
    }

    pub(super) fn leave(&mut self, id: AppId, task: TaskId) {
        if let Some(app) = self.apps.get_mut(&id) {
            app.members.remove(&task);
            app.placeholders.remove(&task);
            self.dirty.apps.insert(id);
        }
    }

    /// Takes a step if the state has it, and tells the first pod. `detail` continues a sentence.
    pub(super) fn step_app(&mut self, id: AppId, step: AppStep, detail: &str) -> bool {
        let Some(app) = self.apps.get_mut(&id) else {
            return false;
        };
        if !app.state.take(step) {
            return false;
        }
        self.dirty.apps.insert(id);
        if app.gang.is_some() || app.state.is_ending() {
            self.dirty.tasks.extend(&app.members);
        }
        let (reason, is_bad) = match app.state {
            AppState::New | AppState::Submitted => return true,
            AppState::Accepted => ("ApplicationAccepted", false),
            AppState::Reserving => ("ApplicationReserving", false),
            AppState::Resuming => ("ApplicationResuming", true),
            AppState::Running => ("ApplicationRunning", false),
            AppState::Completing => ("ApplicationCompleting", false),
            AppState::Completed => ("ApplicationCompleted", false),
            AppState::Rejected => ("ApplicationRejected", true),
            AppState::Failing => ("ApplicationFailing", true),
            AppState::Failed => ("ApplicationFailed", true),
            AppState::Killing => ("ApplicationKilling", false),
            AppState::Killed => ("ApplicationKilled", false),
        };
        let message = format!("Application {} is {:?}{detail}", app.intent.app, app.state);
        if is_bad {
            self.events.warn(&app.originator, reason, message);
        } else if !app.is_quiet {
            self.events.normal(&app.originator, reason, message);
        }
        app.is_quiet &= app.state != AppState::Running;
        true
    }

    pub(super) fn accept(&mut self, id: AppId, queue: &QueuePath) {
        if !self.step_app(id, AppStep::Accept, &format!(" in queue {queue}")) {
            return;
        }
        match self.apps[&id].gang.as_ref().filter(|it| it.is_wanted) {
            Some(gang) => {
                let count: u32 = gang.plan.groups.iter().map(|it| it.members).sum();
                self.step_app(id, AppStep::Reserve, &format!(" with {count} placeholders"))
            }
            None => self.step_app(id, AppStep::Run, ""),
        };
    }

    /// Only the pods that asked for the same fail. Any others then start an application of their own.
    pub(super) fn reject(&mut self, id: AppId, why: &str) {
        if !self.step_app(id, AppStep::Reject, &format!(": {why}")) {
            return;
        }
        let (app, verdict) = (
            &self.apps[&id],
            Verdict::new("ApplicationRejected", why.into()),
        );
        let shares_fate = |member: &TaskId| {
            let intent = self
                .tasks
                .get(member)
                .and_then(|it| it.facts.intent.as_ref());
            intent.is_some_and(|it| !app.intent.is_loose || it.is_admitted_like(&app.intent))
        };
        for member in (app.members.iter().copied().filter(shares_fate)).collect::<Vec<_>>() {
            self.fail(member, "TaskRejected", &verdict);
        }
    }

    pub(super) fn kill(&mut self, id: AppId) {
        if self.step_app(id, AppStep::Kill, ", on an operator's word") {
            for task in self.apps[&id].tasks() {
                self.delete(task, None);
            }
        }
    }

    /// Moves an application on as far as its tasks allow, and tells the planner.
    pub(super) fn tend_app(&mut self, id: AppId) {
        let Some(app) = self.apps.get(&id) else {
            return;
        };
        if app.state == AppState::New {
            self.decide_on_reserving(id);
            self.step_app(id, AppStep::Submit, "");
        } else if app.state.is_ending() {
            self.wind_up(id);
        } else if app.members.is_empty() {
            self.idle(id);
        } else {
            if app.state == AppState::Completing {
                self.step_app(id, AppStep::Run, "");
            }
            self.tend_gang(id);
        }
        self.tell_app(id);
        self.tell_crews(id);
    }

    /// The placeholders go last, so that a new leader finds the gang's time up, not a new gang.
    fn wind_up(&mut self, id: AppId) {
        let is_doomed = |task| self.tasks.get(task).is_some_and(|it| it.state.is_doomed());
        if !self.apps[&id].members.iter().any(is_doomed) && self.release_all(id) {
            self.end(id);
        }
    }

    fn idle(&mut self, id: AppId) {
        if !self.release_all(id) {
            return;
        }
        let app = &self.apps[&id];
        if app.state == AppState::Running && app.has_run {
            self.step_app(id, AppStep::Idle, "");
            let due = self.after(IDLE_TIME, Timer::App(id));
            self.apps
                .entry(id)
                .and_modify(|it| it.completes_at = Some(due));
        } else if app.state != AppState::Completing || app.completes_at <= Some(Instant::now()) {
            self.end(id);
        }
    }

    /// Whatever tasks it still has start afresh, in a new application.
    fn end(&mut self, id: AppId) {
        self.step_app(id, AppStep::End, "");
        let Some(app) = self.apps.remove(&id) else {
            return;
        };
        self.by_name.remove(&app.intent.app);
        let left = app.tasks().into_iter().filter_map(|task| self.remove(task));
        for task in left.collect::<Vec<_>>() {
            self.insert(Sighting {
                facts: task.facts,
                version: task.version,
                condition: task.condition,
            });
        }
        if app.told.is_some() {
            self.changes.push(Change::AppGone(id));
        }
    }

    fn tell_app(&mut self, id: AppId) {
        let Some(app) = self.apps.get_mut(&id) else {
            return;
        };
        let namespace = &app.originator.namespace;
        let terms = self.policies.terms_of(namespace);
        let reserving = app.gang.as_ref().filter(|it| it.is_wanted);
        let is_bound = |id| {
            self.tasks
                .get(id)
                .is_some_and(|it| it.state == TaskState::Bound)
        };
        let description = guest::App {
            name: app.intent.app.clone(),
            namespace: namespace.to_string(),
            state: format!("{:?}", app.state),
            created: app.created,
            submitter: Submitter {
                user: app.intent.user.user.clone(),
                groups: app.intent.user.groups.clone().unwrap_or_default(),
            },
            queue: app.requested_queue.clone(),
            parent_queue: terms.and_then(|it| it.parent_queue.clone()),
            leaf: terms.map(|it| it.leaf.clone()).unwrap_or_default(),
            reserves: reserving
                .map(|it| (&it.plan.total).into())
                .unwrap_or_default(),
            is_running: app.has_run || app.placeholders.iter().any(is_bound),
            is_loose: app.intent.is_loose,
        };
        if app.told.as_ref() != Some(&description) {
            app.told = Some(description.clone());
            self.changes.push(Change::App(id, Box::new(description)));
        }
    }

    fn tell_crews(&mut self, id: AppId) {
        let Some(app) = self.apps.get_mut(&id) else {
            return;
        };
        let finished = self.finished.get(&app.intent.app);
        for (name, crew) in &mut app.crews {
            let size = match &crew.pod_group {
                Some(key) => self.policies.pod_groups.get(key).map(|it| it.min_member),
                None => {
                    (app.intent.plan.as_ref()).and_then(|it| Some(it.group(name)?.members.into()))
                }
            };
            let finished = finished.iter().flat_map(|it| it.values());
            let done = finished.filter(|it| it.relieves.as_ref() == Some(name));
            let done = done.map(|_| 1).sum();
            let left = |size: i64| {
                size.saturating_sub(done)
                    .max(1)
                    .try_into()
                    .unwrap_or(u32::MAX)
            };
            let minimum = size.map(left);
            if std::mem::replace(&mut crew.told, minimum) != minimum {
                let (app, name) = (id, name.clone());
                self.changes.push(Change::Gang { app, name, minimum });
            }
        }
    }
}

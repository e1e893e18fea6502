//! muster's picture of one cluster, and what follows from it. It does no I/O.
//!
//! News from the watches, the planner's decisions and the outcomes of writes change the picture and
//! mark what they touch. [`Cluster::settle`] then works out, from the picture alone, what the
//! planner has to hear and what has to be written. So recovery is no more than a first listing.

mod apps;
mod commit;
mod errands;
mod gangs;
mod nodes;
mod pods;
mod policies;
mod tasks;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use muster_model::guest::{AppId, Change, Decision, TaskId};

use self::apps::App;
pub(crate) use self::errands::{Errand, Order};
use self::nodes::Node;
use self::pods::Finished;
use self::policies::Policies;
pub(crate) use self::policies::{budget, namespace, pod_group, priority_class};
use self::tasks::{Shapes, Task};
use crate::clock::ApiClock;
use crate::events::Backlog;
use crate::settings::Settings;
use crate::volumes::Volumes;

#[derive(Default)]
pub(crate) struct Cluster {
    settings: Arc<Settings>,
    clock: ApiClock,
    /// Whether everything has been listed once.
    is_recovered: bool,
    /// The last number given to anything.
    serial: u64,

    tasks: HashMap<TaskId, Task>,
    by_uid: HashMap<Arc<str>, TaskId>,
    /// The tasks that cannot join an application until their PodGroup says which queue that is in.
    strays: BTreeSet<TaskId>,
    /// By application and uid: the members of gangs that have ended and are still to be seen.
    finished: HashMap<String, HashMap<Arc<str>, Finished>>,
    apps: HashMap<AppId, App>,
    by_name: HashMap<String, AppId>,
    nodes: HashMap<Arc<str>, Node>,
    policies: Policies,
    volumes: Volumes,
    /// The tasks whose volumes are being bound. Dropping the guard gives that up.
    binding_volumes: HashMap<TaskId, tokio_util::sync::DropGuard>,
    shapes: Shapes,

    dirty: Dirty,
    timers: BTreeMap<(Instant, u64), Timer>,

    changes: Vec<Change>,
    /// Bindings, deletions and the like.
    errands: VecDeque<Errand>,
    /// Conditions of waiting pods.
    reports: VecDeque<Errand>,
    pub(crate) events: Backlog,
}

/// What has to be looked at again. Tasks' numbers rise with their age.
#[derive(Default)]
struct Dirty {
    nodes: BTreeSet<Arc<str>>,
    apps: BTreeSet<AppId>,
    tasks: BTreeSet<TaskId>,
    /// Bound where the planner put them. That is little news, so it is told in batches.
    confirmed: Vec<TaskId>,
    budgets: Sweep,
    storage: Sweep,
}

/// A pass over all tasks, which rests long enough to take a small share of the time.
#[derive(Default)]
struct Sweep {
    is_due: bool,
    rests_until: Option<Instant>,
}

impl Sweep {
    const REST_PER_WORK: u32 = 20;

    fn next(&self) -> Option<Instant> {
        (self.is_due).then(|| self.rests_until.unwrap_or_else(Instant::now))
    }
}

enum Timer {
    Errand(Errand),
    App(AppId),
    /// The task's back-off after a failed binding is over.
    Rested(TaskId),
    Confirmed,
}

impl Cluster {
    pub(crate) fn new(settings: Arc<Settings>, clock: ApiClock) -> Self {
        Self {
            settings,
            clock,
            ..Self::default()
        }
    }

    /// What the planner has to hear. Not to be called before everything has been listed once.
    pub(crate) fn settle(&mut self) -> Vec<Change> {
        while let Some(name) = self.dirty.nodes.pop_first() {
            self.tell_node(&name);
        }
        self.sweep(|it| &mut it.budgets, Self::apply_budgets);
        self.sweep(|it| &mut it.storage, Self::check_storage);
        while !(self.dirty.tasks.is_empty() && self.dirty.apps.is_empty()) {
            let tasks = std::mem::take(&mut self.dirty.tasks);
            for id in &tasks {
                self.join(*id);
            }
            while let Some(id) = self.dirty.apps.pop_first() {
                self.tend_app(id);
            }
            for id in tasks {
                self.review(id);
            }
        }
        self.shapes.forget_templates();
        if !std::mem::replace(&mut self.is_recovered, true) {
            self.changes.push(Change::Listed);
        }
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        !(self.dirty.tasks.is_empty() && self.dirty.apps.is_empty() && self.changes.is_empty())
    }

    fn sweep(&mut self, which: fn(&mut Dirty) -> &mut Sweep, work: fn(&mut Self)) {
        let sweep = which(&mut self.dirty);
        if sweep.is_due && sweep.rests_until.is_none_or(|it| it <= Instant::now()) {
            let began = Instant::now();
            work(self);
            *which(&mut self.dirty) = Sweep {
                is_due: false,
                rests_until: Some(began + began.elapsed() * Sweep::REST_PER_WORK),
            };
        }
    }

    pub(crate) fn obey(&mut self, decision: Decision) {
        match decision {
            Decision::Accepted { app, queue } => self.accept(app, &queue),
            Decision::Rejected { app, why } => self.reject(app, &why),
            Decision::Kill { app } => self.kill(app),
            Decision::Placed { task, node } => self.assume(task, Some(node)),
            Decision::Admitted { task } => self.assume(task, None),
            Decision::Evict { task, why } => self.evict(task, why),
            Decision::Waits { task, cause, why } => self.explain(task, cause, why),
        }
    }

    /// When [`Self::wake`] and [`Self::settle`] have work without any news.
    pub(crate) fn next_timer(&self) -> Option<Instant> {
        let timer = self.timers.first_key_value().map(|it| it.0.0);
        let all = [timer, self.dirty.budgets.next(), self.dirty.storage.next()];
        all.into_iter().flatten().min()
    }

    pub(crate) fn wake(&mut self, now: Instant) {
        while let Some(first) = self.timers.first_entry().filter(|it| it.key().0 <= now) {
            match first.remove() {
                Timer::Errand(errand) => self.enqueue(errand),
                Timer::App(id) => drop(self.dirty.apps.insert(id)),
                Timer::Rested(id) => self.end_rest(id),
                Timer::Confirmed => self.dirty.tasks.extend(self.dirty.confirmed.drain(..)),
            }
        }
    }

    /// Returns when that will be.
    fn after(&mut self, delay: Duration, timer: Timer) -> Instant {
        let key = (Instant::now() + delay, self.number());
        self.timers.insert(key, timer);
        key.0
    }

    fn number(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

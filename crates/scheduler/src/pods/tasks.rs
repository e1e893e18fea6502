//! Keeping the ledger and the sets in step with what is told of tasks.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use muster_engine::ledger::{RunStatus, gpu_time};
use muster_engine::suspicion::Sighting;
use muster_engine::workload::Stop;
use muster_model::allocation::StopReason;
use muster_model::external::{self, Decision, Status, TaskId};
use muster_model::id::AllocId;
use muster_model::queue::{Ending, PreemptionProtection};
use muster_model::time::{Span, Timestamp};

use super::pool::{Charge, End};
use super::{Milestone, OpenPool, Stage, Task};

/// How long after a task should have stopped it is taken to be stuck.
const PATIENCE: Span = Span::seconds(30);

impl OpenPool<'_> {
    pub(super) fn put_task(&mut self, id: TaskId, spec: external::Task) {
        let class = self.pool.class_of(&spec);
        let Some(old) = self.pool.tasks.get(&id) else {
            return self.add_task(
                id,
                Task {
                    spec,
                    class,
                    charge: None,
                },
            );
        };
        if (old.spec.app, old.spec.created) != (spec.app, spec.created) {
            self.remove_task(id);
            return self.put_task(id, spec);
        }
        let is_other = !Arc::ptr_eq(&old.class, &class);
        let has_news = is_other || old.spec.status != spec.status;
        if has_news {
            self.withdraw_nomination_of(id);
            self.pool.leave_set(id);
        }
        if is_other {
            self.count(id, -1);
        }
        let Some(task) = self.pool.tasks.get_mut(&id) else {
            return;
        };
        task.spec = spec;
        let old_class = std::mem::replace(&mut task.class, class);
        self.pool.retire(old_class);
        if is_other {
            self.count(id, 1);
        }
        self.follow_status(id, is_other);
        self.pool.join_set(id);
    }

    fn add_task(&mut self, id: TaskId, task: Task) {
        if let Some(app) = task.spec.app.and_then(|app| self.pool.apps.get_mut(&app)) {
            app.tasks.insert(id);
        }
        self.pool.tasks.insert(id, task);
        self.follow_status(id, false);
        self.pool.join_set(id);
    }

    /// Charges a task where it is said to be. One that is said to wait keeps any place that it has.
    fn follow_status(&mut self, id: TaskId, mut has_moved: bool) {
        let Some(task) = self.pool.tasks.get_mut(&id) else {
            return;
        };
        let had_begun = task
            .charge
            .as_ref()
            .is_some_and(|charge| charge.stage == Stage::Confirmed);
        let (said, ends) = match &task.spec.status {
            Status::Bound { node, ends } => (Some(Some(node.clone())), *ends),
            Status::Admitted => (Some(None), None),
            Status::Held(_) | Status::Waiting | Status::Gated => (None, None),
        };
        match (&mut task.charge, said) {
            (None, None) => return,
            (None, Some(home)) => {
                // It was bound before this leader's time, and all that is known is when it was created.
                let (ledger, class) = (&mut self.engine.ledger, &task.class);
                if let Some(application) = &class.shape.workload().application
                    && home.is_some()
                {
                    let used = gpu_time(&class.size, ledger.now - task.spec.created);
                    ledger.service.add_ended(application, used);
                }
                let (run, node) = (
                    AllocId::from_bits(self.engine.rng().id()),
                    self.pool.no_node,
                );
                let (stage, end) = (Stage::Confirmed, End::NotAsked);
                self.begin_charge(
                    id,
                    Charge {
                        run,
                        home,
                        node,
                        stage,
                        end,
                        evicted: None,
                    },
                );
                self.enter(id);
                has_moved = false;
            }
            (Some(charge), Some(home)) => {
                has_moved |= charge.home != home;
                (charge.home, charge.stage) = (home, Stage::Confirmed);
            }
            (Some(_), None) => (),
        }
        if let Some(ends) = ends {
            self.expect_end(id, ends);
        }
        match has_moved {
            true => self.charge_again(id),
            false => self.mark(id),
        }
        if !had_begun {
            self.note_milestone(id, Milestone::Began);
        }
    }

    /// Passes over a task that is foreign, is not bound, or does not end by itself.
    pub(super) fn note_milestone(&mut self, id: TaskId, milestone: Milestone) {
        let (pool, ledger) = (&mut *self.pool, &self.engine.ledger);
        if let Some(task) = pool
            .tasks
            .get(&id)
            .filter(|task| task.spec.shape.ending == Ending::ByItself)
            && let Some(app) = task.spec.app.and_then(|app| pool.apps.get(&app))
            && let Some(charge) = task
                .charge
                .as_ref()
                .filter(|charge| charge.node != pool.no_node)
            && (charge.stage == Stage::Confirmed || !matches!(milestone, Milestone::Began))
            && let Some(at) = ledger.find(charge.node, charge.run)
        {
            // Controllers name their pods by a stem and a number or a random suffix.
            let name = &*task.spec.name;
            let stem = name.rsplit_once('-').map_or(name, |(stem, _)| stem);
            let stem = stem.trim_end_matches(|last: char| last.is_ascii_digit() || last == '-');
            let hasher = FixedState::default();
            let sighting = Sighting {
                run: charge.run,
                node: charge.node,
                devices: Vec::new(),
                kind: hasher.hash_one((&task.spec.namespace, stem, &task.spec.shape.request)),
                // A loose application is no workload. There, pods of one stem that were made at about one time are taken for one.
                workload: hasher.hash_one((
                    &app.id,
                    app.spec
                        .is_loose
                        .then_some((stem, task.spec.created.0 / Span::minutes(10).0)),
                )),
                index: None,
                placed: ledger.run(at).status().since,
            };
            pool.milestones
                .push((milestone, task.spec.clone(), sighting));
        }
    }

    pub(super) fn remove_task(&mut self, id: TaskId) {
        self.note_milestone(id, Milestone::Gone);
        self.withdraw_nomination_of(id);
        self.pool.leave_set(id);
        self.release(id);
        let Some(task) = self.pool.tasks.remove(&id) else {
            return;
        };
        if let Some(app) = task.spec.app.and_then(|app| self.pool.apps.get_mut(&app)) {
            app.tasks.remove(&id);
        }
        self.pool.retire(task.class);
    }

    pub(super) fn forget(&mut self, id: TaskId) {
        let charge = self
            .pool
            .tasks
            .get(&id)
            .and_then(|task| task.charge.as_ref());
        if charge.is_some_and(|charge| charge.stage == Stage::Assumed) {
            self.release(id);
            self.pool.join_set(id);
        }
    }

    /// Notes a run that is, or is about to be, in the ledger.
    pub(super) fn begin_charge(&mut self, id: TaskId, charge: Charge) {
        let Some(task) = self.pool.tasks.get_mut(&id) else {
            return;
        };
        self.pool.runs.insert(charge.run, id);
        task.charge = Some(charge);
        self.count(id, 1);
    }

    /// Counts a task's charge, if it has one, in its application: in with 1, and out with -1.
    fn count(&mut self, id: TaskId, sign: i8) {
        let pool = &mut *self.pool;
        let Some(task) = pool.tasks.get(&id).filter(|task| task.charge.is_some()) else {
            return;
        };
        let Some((id, app)) = (task.spec.app).and_then(|app| Some((app, pool.apps.get_mut(&app)?)))
        else {
            return;
        };
        app.running = app.running.saturating_add_signed(sign.into());
        app.used.add_times(&task.class.size, sign.into());
        pool.touched.insert(id);
        if task.spec.gang.is_some() {
            pool.changed.insert(task.class.set().clone());
        }
        let (priority, is_first) = (task.spec.priority, sign > 0 && app.running == 1);
        if is_first {
            // Neither `maxapplications` nor what it reserves holds its other tasks back any longer.
            self.wake_app(id);
        }
        if priority < self.pool.lowest_priority {
            self.pool.lowest_priority = priority;
            // Those above it may now have a victim.
            let blocked = (self.pool.sets.keys()).filter_map(|set| self.engine.order.blocked(set));
            let higher = blocked.filter(|(turn, _)| turn.priority > priority);
            let higher: Vec<_> = higher.map(|(turn, _)| turn.id.clone()).collect();
            higher.iter().for_each(|set| self.wake(set));
        }
    }

    /// Enters a task's run on its node, or failing that on none.
    fn enter(&mut self, id: TaskId) {
        let pool = &mut *self.pool;
        if let Some(task) = pool.tasks.get_mut(&id)
            && let Some(charge) = &mut task.charge
        {
            let known = charge.home.as_ref().and_then(|name| pool.nodes.get(name));
            charge.node = known.copied().unwrap_or(pool.no_node);
            if let Some(slot) = self.engine.ledger.fleet.slot(charge.node) {
                (self.engine.ledger).charge(slot, charge.run, &task.class.shape.template, None);
            }
            pool.reasons_may_differ = true;
        }
    }

    /// For a task whose node or class has changed. Those that wait for its end go on waiting.
    pub(super) fn charge_again(&mut self, id: TaskId) {
        let Some(charge) = self
            .pool
            .tasks
            .get(&id)
            .and_then(|task| task.charge.as_ref())
        else {
            return;
        };
        let node = charge.node;
        self.engine.ledger.release(node, charge.run);
        self.offer_node(node);
        self.enter(id);
        self.mark(id);
    }

    pub(super) fn release(&mut self, id: TaskId) {
        self.count(id, -1);
        let Some(charge) = self
            .pool
            .tasks
            .get_mut(&id)
            .and_then(|task| task.charge.take())
        else {
            return;
        };
        if let End::Due(at) = charge.end {
            self.pool.deadlines.remove(&(at, id));
        }
        self.pool.runs.remove(&charge.run);
        let ledger = &mut self.engine.ledger;
        if let Some(run) = ledger
            .find(charge.node, charge.run)
            .map(|at| ledger.run(at))
            && let Some(application) = run.workload().application.clone()
        {
            let used = run.gpu_time(ledger.now);
            ledger.service.add_ended(&application, used);
        }
        self.engine.ledger.release(charge.node, charge.run);
        self.offer_node(charge.node);
        self.note_end(charge.run);
    }

    /// Brings up to date what the ledger knows of a task as a victim.
    pub(super) fn mark(&mut self, id: TaskId) {
        let Some(task) = self.pool.tasks.get(&id) else {
            return;
        };
        let Some(charge) = &task.charge else { return };
        let Some(at) = self.engine.ledger.find(charge.node, charge.run) else {
            return;
        };
        let protection = match task.spec.app.is_none() || charge.end == End::Overdue {
            true => PreemptionProtection::Total,
            false => task.spec.protection,
        };
        let (ledger, node) = (&mut self.engine.ledger, charge.node);
        let (before, mut template) = (ledger.run(at).status(), ledger.run(at).template.clone());
        let status = RunStatus {
            since: before.since,
            has_begun: charge.stage == Stage::Confirmed,
            protection,
            is_stopping: matches!(charge.end, End::Due(_)),
        };
        // A stuck member does no work, so its gang must not count on it when it gives up another.
        if charge.end == End::Overdue && template.workload.is_gang() {
            let workload = Arc::make_mut(&mut Arc::make_mut(&mut template).workload);
            (workload.id.serial, workload.policy.gang) = (self.pool.next_serial(), None);
        }
        ledger.update(at, &template, status);
        let is_total = |status: RunStatus| status.protection == PreemptionProtection::Total;
        let yields =
            (status.is_stopping && !before.is_stopping) || (is_total(before) && !is_total(status));
        if yields {
            self.offer_node(node);
        }
    }

    fn expect_end(&mut self, id: TaskId, ends: Timestamp) {
        let Some(charge) = self.pool.charge_of(id) else {
            return;
        };
        let (due, before) = (ends + PATIENCE, charge.end);
        if before != End::Overdue || due > self.engine.ledger.now {
            charge.end = End::Due(due);
            if let End::Due(before) = before {
                self.pool.deadlines.remove(&(before, id));
            }
            self.pool.deadlines.insert((due, id));
        }
    }

    /// The ledger has marked these runs as stopping. `why` gives
    /// the reason that a task in some namespace is told.
    pub(super) fn evict(&mut self, stops: &[Stop], why: impl Fn(&str) -> String) {
        for stop in stops {
            let Some(&task) = self.pool.runs.get(&stop.id) else {
                continue;
            };
            // What has only been nominated room can simply wait again.
            if !self.withdraw_nomination_of(task) {
                self.expect_end(task, self.engine.ledger.now + PATIENCE);
                self.pool.answers.over_quota += usize::from(stop.reason == StopReason::OverQuota);
                let why: Arc<str> = why(&self.pool.tasks[&task].spec.namespace).into();
                if let Some(charge) = self.pool.charge_of(task) {
                    charge.evicted = Some(why.clone());
                    let node = charge.node;
                    self.pool.vacating.push(node);
                }
                self.pool.announce(Decision::Evict { task, why });
            }
        }
    }

    /// Nobody waits any longer for a task that should have stopped long ago.
    pub(super) fn give_up_on_the_overdue(&mut self) {
        while (self.pool.deadlines.first()).is_some_and(|(at, _)| *at <= self.engine.ledger.now)
            && let Some((_, id)) = self.pool.deadlines.pop_first()
        {
            if let Some(charge) = self.pool.charge_of(id) {
                charge.end = End::Overdue;
                let run = charge.run;
                self.mark(id);
                self.withdraw_nominations_behind(run);
            }
        }
    }
}

//! The moves that a runner makes.

use muster_model::allocation::Allocation;
use muster_model::job::Task;
use muster_model::task_state::TaskEvent;
use muster_model::time::{Span, Timestamp};

use super::lifecycle::{Tasks, is_poststop};
use super::{Runner, events, setup};
use crate::driver::{Exit, Failure, Launch, signal_number};
use crate::{files, lock, now, sandbox};

impl Runner {
    /// Makes every move that is possible now.
    pub(super) async fn advance(&mut self) {
        let allocation = self.orders.allocation.clone();
        if self.saved.is_none() {
            self.prepare(&allocation);
        }
        loop {
            let before = self.progress.clone();
            self.consider_teardown(&allocation);
            for task in &allocation.group().tasks {
                self.step(&allocation, task).await;
                // A task that could not start spares its siblings the attempt.
                self.consider_teardown(&allocation);
            }
            if self.progress == before {
                break;
            }
        }
        if self.is_wanted() && self.is_free_to_start() {
            let progress = &mut self.progress;
            if let Some(time) = progress
                .trial
                .review(&allocation, &mut progress.tasks, now())
            {
                self.wake_at(time);
            }
        }
    }

    fn is_wanted(&self) -> bool {
        self.orders.allocation.is_live() && !self.orders.standing.abandoned
    }

    fn has_begun(&self) -> bool {
        let mut tasks = self.progress.tasks.values();
        tasks.any(|task| task.state.started.is_some())
    }

    fn is_free_to_start(&self) -> bool {
        let standing = self.orders.standing;
        self.reattached || (standing.confirmed && (standing.cleared || self.has_begun()))
    }

    fn prepare(&mut self, allocation: &Allocation) {
        // A task that the next agent could not find again must not start.
        let saved = self.store.save_allocation(allocation);
        let saved = saved.map_err(|error| error.to_string());
        if self.progress.prepared || self.progress.teardown.is_some() || !self.is_wanted() {
            return;
        }
        if self.reattached {
            self.progress.prepared = true;
            return;
        }
        let mut prepared = true;
        for task in &allocation.group().tasks {
            let built = (saved.clone())
                .and_then(|()| setup::prepare(&self.node.config, allocation, task, &self.dir));
            let record = self.record(&task.name);
            record.state.record(events::setup());
            if let Err(problem) = built {
                record.not_started(&Failure::Setup(problem), now());
                prepared = false;
            }
        }
        self.progress.prepared = prepared;
    }

    pub(super) fn tell_living(&mut self, event: &TaskEvent) {
        let tasks = self.orders.allocation.group().tasks.iter();
        for task in tasks.filter(|task| !is_poststop(task)) {
            let record = self.progress.tasks.get_mut(&task.name);
            if let Some(record) = record.filter(|record| !record.is_dead()) {
                record.state.record(event.clone());
            }
        }
    }

    fn consider_teardown(&mut self, allocation: &Allocation) {
        if self.progress.teardown.is_some() {
            return;
        }
        let group = allocation.group();
        if self.is_wanted() {
            let cause = Tasks(group, &self.progress.tasks).cause_to_stop();
            match cause.or_else(|| self.cut_off_too_long(allocation)) {
                Some(event) => self.tell_living(&event),
                None if self.progress.prepared => return,
                None => {}
            }
        }
        self.progress.teardown = Some(now() + self.delay(group.shutdown_delay()));
    }

    fn cut_off_too_long(&mut self, allocation: &Allocation) -> Option<TaskEvent> {
        let limit = allocation.group().disconnect().stop_on_client_after;
        let limit = limit.filter(|limit| *limit > Span::ZERO)?;
        let since = self.orders.standing.cut_off_since?;
        self.is_due(since + limit).then(|| events::cut_off(limit))
    }

    /// A shutdown delay lets traffic drain, which is pointless if nothing runs or nothing waits.
    fn delay(&self, wanted: Span) -> Span {
        let waived = self
            .orders
            .allocation
            .progress()
            .transition
            .no_shutdown_delay;
        if waived || self.orders.standing.abandoned || self.processes.is_empty() {
            Span::ZERO
        } else {
            wanted
        }
    }

    async fn step(&mut self, allocation: &Allocation, task: &Task) {
        let teardown = self.progress.teardown;
        if self.record(&task.name).is_dead() {
            return;
        }
        match teardown {
            Some(_) if is_poststop(task) && !self.has_begun() => {
                self.record(&task.name).finish(now());
            }
            Some(time) if !is_poststop(task) => self.stop_in_turn(allocation, task, time),
            _ if self.is_ready(allocation, task) => self.start(allocation, task).await,
            _ => {}
        }
        if let Some(ending) = self.record(&task.name).ending
            && !ending.signalled
            && self.is_due(ending.signal_at)
        {
            self.send_stop(task);
        }
    }

    fn is_ready(&mut self, allocation: &Allocation, task: &Task) -> bool {
        let in_turn = Tasks(allocation.group(), &self.progress.tasks).may_start(task);
        let free = self.is_free_to_start() || is_poststop(task);
        let record = self.record(&task.name);
        let ready = free && !record.is_running() && (in_turn || record.had_turn);
        ready && record.start_after.is_none_or(|time| self.is_due(time))
    }

    fn stop_in_turn(&mut self, allocation: &Allocation, task: &Task, teardown: Timestamp) {
        let in_turn = Tasks(allocation.group(), &self.progress.tasks).may_stop(task);
        let record = self.record(&task.name);
        let (running, ending) = (record.is_running(), record.ending.is_some());
        if !running || (!ending && in_turn && self.is_due(teardown)) {
            let (timeout, delay) = (self.kill_timeout(task), self.delay(task.shutdown_delay));
            self.record(&task.name).stop(timeout, delay, now());
        }
    }

    fn kill_timeout(&self, task: &Task) -> Span {
        let limit = self.node.config.max_kill_timeout;
        task.kill_timeout().min(limit.into())
    }

    fn send_stop(&mut self, task: &Task) {
        if let Some(process) = self.processes.get(&task.name) {
            let signal = signal_number(&task.kill_signal).unwrap_or(process.stop_signal());
            process.stop(signal, self.kill_timeout(task).to_duration());
        }
        if let Some(ending) = &mut self.record(&task.name).ending {
            ending.signalled = true;
        }
    }

    async fn start(&mut self, allocation: &Allocation, task: &Task) {
        let (node, dir) = (self.node.clone(), self.dir.clone());
        let fingerprint = node.fingerprint.borrow().clone();
        let run_dir = self.store.run_dir(&task.name);
        let notices = std::sync::Mutex::new(Vec::new());
        let started = async {
            let driver = node.drivers.get(task.driver.as_str()).ok_or_else(|| {
                Failure::Driver(format!("driver {:?} is not enabled here", task.driver))
            })?;
            let launch = Launch {
                config: &node.config,
                node: &fingerprint,
                allocation,
                task,
                devices: &node.devices,
                variables: &Default::default(),
                dir: &dir,
                run_dir: &run_dir,
            };
            let network = sandbox::establish(&node, allocation).await;
            network.map_err(Failure::Setup)?;
            let notice = |text: String| lock(&notices).push(events::driver(&text));
            driver.fetch(&launch, &notice).await?;
            driver.start(launch).await
        };
        let started = started.await;
        for event in lock(&notices).drain(..) {
            self.record(&task.name).state.record(event);
        }
        match started {
            Err(failure @ Failure::Passing(_)) => {
                self.record(&task.name).stumbled(&failure, task, now())
            }
            Ok(process) => self.adopt(&task.name, process),
            Err(failure) => self.record(&task.name).not_started(&failure, now()),
        }
    }

    pub(super) fn exited(&mut self, name: &str, exit: Option<Exit>) {
        self.processes.remove(name);
        let allocation = self.orders.allocation.clone();
        let Some(task) = allocation.group().task(name) else {
            return self.record(name).finish(now());
        };
        let wanted = self.progress.teardown.is_none() || is_poststop(task);
        let record = self.record(name);
        record.exited(exit, (task, allocation.job().job_type()), wanted, now());
        if !record.is_dead() {
            self.forget_run(name);
        }
    }

    /// A run's record stays as proof that its task is done, unless the task is to run again.
    pub(super) fn forget_run(&self, task: &str) {
        if let Err(error) = files::remove_tree(&self.store.run_dir(task)) {
            tracing::error!("{error}");
        }
    }
}

//! Moves one task as far as it can go: to its start, to its stop, or on from its exit.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use muster_api::view::Reach;
use muster_model::job::Task;
use muster_model::time::Span;
use nix::sys::signal::Signal;

use super::hooks::{Hooks, Readiness};
use super::lifecycle::is_poststop;
use super::state::AllocState;
use super::{events, teardown};
use crate::alloc_dir::AllocDir;
use crate::clock::Uptime;
use crate::process::{Exit, Failure, Process, signal_number};

/// The runs whose exits are awaited.
#[derive(Default)]
pub(super) struct Runs {
    exits: FuturesUnordered<BoxFuture<'static, (String, Option<Exit>)>>,
    /// The tasks whose current run an earlier agent started.
    recovered: BTreeSet<String>,
}

impl Runs {
    /// With the task's name. `None` at once if nothing runs. Safe to cancel.
    pub(super) async fn next_exit(&mut self) -> Option<(String, Option<Exit>)> {
        self.exits.next().await
    }
}

pub(super) struct TaskRunner<'a> {
    pub(super) task: &'a Task,
    pub(super) state: &'a mut AllocState,
    pub(super) hooks: &'a mut Hooks,
    pub(super) runs: &'a mut Runs,
}

impl TaskRunner<'_> {
    /// Looks for the run that an earlier agent started.
    pub(super) fn reattach(&mut self, rebooted: bool) {
        let (task, name) = (self.task, &self.task.name);
        if rebooted {
            self.hooks.secrets_lost(self.state, task);
        }
        if self.state.record(name).is_dead() || !AllocDir::admits(name) {
            return;
        }
        let (id, run_dir) = (
            self.state.desired.allocation.id(),
            self.state.store.run_dir(name),
        );
        let driver = self.state.node.drivers.of(task).ok().zip(run_dir);
        match driver.and_then(|(driver, run_dir)| driver.recover(id, &run_dir)) {
            Some(process) => {
                self.state.reattached |= !rebooted;
                self.runs.recovered.insert(name.clone());
                self.watch(process);
            }
            None if self.state.record(name).is_running() => self.vanished(),
            None => {}
        }
    }

    pub(super) async fn step(&mut self) {
        if !self.state.record(&self.task.name).is_dead() {
            self.start_or_stop().await;
            self.send_due_signals();
            self.warn_of_limit();
        }
        if self.state.record(&self.task.name).is_dead() {
            self.hooks.task_dead(self.state, self.task);
        }
    }

    async fn start_or_stop(&mut self) {
        let task = self.task;
        match self.state.progress.teardown {
            Some(_) if is_poststop(task) && !self.state.has_begun() => {
                self.state.task(&task.name).finish()
            }
            Some(time) if !is_poststop(task) => self.stop_in_turn(time),
            _ => {
                if self.is_due_to_start()
                    && let Err(failure) = self.start_when_ready().await
                {
                    self.state.task(&task.name).not_started(&failure, task);
                }
            }
        }
    }

    fn is_due_to_start(&mut self) -> bool {
        let in_turn = self.state.tasks().may_start(self.task);
        let free = self.state.is_free_to_start() || is_poststop(self.task);
        let record = self.state.record(&self.task.name);
        let ready = free && !record.is_running() && (in_turn || record.had_turn);
        let start_after = record.start_after;
        ready && start_after.is_none_or(|time| self.state.timers.is_due(time))
    }

    async fn start_when_ready(&mut self) -> Result<(), Failure> {
        let task = self.task;
        let readiness = self.hooks.prepare(self.state, task).await?;
        if readiness == Readiness::Waiting || self.state.desired.allocation.awaits_gang() {
            return Ok(());
        }
        let (asked, limit) = (
            task.kill_timeout(),
            self.state.node.config.max_kill_timeout.into(),
        );
        if asked > limit {
            self.state
                .task(&task.name)
                .log(events::kill_timeout_cut(asked, limit));
        }
        self.hooks.start(self.state, task).await?;
        let inputs = self.state.launch_inputs(task);
        let process = inputs.driver(task)?.start(inputs.launch(task)).await?;
        self.watch(process);
        Ok(())
    }

    fn watch(&mut self, process: Arc<dyn Process>) {
        let name = self.task.name.clone();
        if !self.state.record(&name).is_running() {
            self.state.task(&name).started(process.start_time());
        }
        let is_recovered = self.runs.recovered.contains(&name);
        self.state
            .account
            .started(&name, process.clone(), is_recovered);
        self.state.processes.insert(name.clone(), process.clone());
        let exit = async move { (name, process.wait().await) };
        self.runs.exits.push(exit.boxed());
    }

    fn stop_in_turn(&mut self, not_before: Uptime) {
        let task = self.task;
        let in_turn = self.state.tasks().may_stop(task);
        let record = self.state.record(&task.name);
        let (running, ending) = (record.is_running(), record.ending.is_some());
        if !running || (!ending && in_turn && self.state.timers.is_due(not_before)) {
            let timeout = teardown::kill_timeout(self.state, task);
            let delay = teardown::shutdown_delay(self.state, task.shutdown_delay);
            self.state.task(&task.name).stop(timeout, delay);
        }
    }

    fn send_due_signals(&mut self) {
        let (state, task) = (&mut *self.state, self.task);
        if let Some(process) = state.processes.get(&task.name)
            && state.desired.allocation.progress().transition.kill
        {
            process.signal(Signal::SIGKILL as i32);
        }
        if let Some(mut ending) = state.record(&task.name).ending
            && !ending.signalled
            && state.timers.is_due(ending.signal_at)
        {
            if let Some(process) = state.processes.get(&task.name) {
                let signal = signal_number(&task.kill_signal).unwrap_or(process.stop_signal());
                process.stop(signal, teardown::kill_timeout(state, task).to_duration());
            }
            ending.signalled = true;
            state.record(&task.name).ending = Some(ending);
        }
    }

    fn warn_of_limit(&mut self) {
        let (state, task) = (&mut *self.state, self.task);
        let limit = state.desired.allocation.group().max_run_duration;
        let Some((warning, limit)) = task.limit_warning.as_ref().zip(limit) else {
            return;
        };
        let after = warning.time_after_start(limit);
        let record = state.record(&task.name);
        let Some(since) = record
            .first_started
            .filter(|_| record.is_serving() && record.warned_of != Some(limit))
        else {
            return;
        };
        if state.timers.is_due(since + after)
            && let Some((process, signal)) = state
                .processes
                .get(&task.name)
                .zip(signal_number(warning.signal()))
        {
            let reach = match (warning.process_group, task.slurm_variables) {
                (false, _) => Reach::First,
                (true, false) => Reach::Group,
                (true, true) => Reach::Steps,
            };
            process.signal_to(signal, reach);
            state.record(&task.name).warned_of = Some(limit);
            state.task(&task.name).log(events::limit_nears(
                warning.signal(),
                Span(limit.0 - after.0),
            ));
        }
    }

    pub(super) fn exited(&mut self, exit: Option<Exit>) {
        let (task, name) = (self.task, &self.task.name);
        let was_recovered = self.runs.recovered.remove(name);
        let is_interrupted = exit.is_some_and(|exit| exit.interrupted);
        let is_lost = exit.is_none() && !self.state.reattached;
        if was_recovered && (is_interrupted || is_lost) && self.state.record(name).ending.is_none()
        {
            // It went with the machine, which is no failure of its own, and it may have been replaced since.
            self.state.reattached &= !self.state.processes.is_empty();
            self.vanished();
            return self.state.store.forget_run(name);
        }
        let wanted = !self.state.is_stopping() || is_poststop(task);
        let job_type = self.state.desired.allocation.job().job_type();
        self.state.task(name).exited(exit, task, job_type, wanted);
        if !self.state.record(name).is_dead() {
            self.state.store.forget_run(name);
            self.hooks.task_restarting(self.state, task);
        }
    }

    fn vanished(&mut self) {
        self.state.task(&self.task.name).vanished();
        // The memory that held its secrets may have gone with it.
        self.hooks.secrets_lost(self.state, self.task);
    }
}

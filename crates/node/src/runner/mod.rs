//! Sees one allocation through, from its directory to its last task's end.
//!
//! A runner sleeps until something happens, then moves each task as far as it can go, saves what
//! changed and reports it. After a restart of the agent it carries on from what was saved.
//!
//! [`Runner`] is only that loop. `task_runner` starts and stops a task, `hooks` provide what tasks need,
//! `teardown` decides when the allocation ends, and `reporter` saves and reports. They all work on one
//! `AllocState`, and take the time from the node's clock.

mod agent;
mod background;
mod checks;
mod consul_services;
mod desired;
mod events;
mod health;
mod hooks;
mod lifecycle;
mod record;
mod registrations;
mod reporter;
mod requests;
mod restart;
mod state;
mod store;
mod task_runner;
mod teardown;
#[cfg(test)]
mod tests;
mod timers;

use std::sync::Arc;

use futures::FutureExt;
use muster_model::job::Task;
use muster_model::time::Span;
use tokio::sync::{mpsc, watch};

pub(crate) use agent::Agent;
pub(crate) use desired::{Conditions, DesiredState};
pub(crate) use hooks::release;
pub(crate) use requests::{Request, RestartScope, TaskError};
pub(crate) use store::{Store, is_simple};

use self::background::Wakeup;
use self::hooks::Hooks;
use self::record::TaskRecord;
use self::reporter::Reporter;
use self::state::AllocState;
use self::task_runner::{Runs, TaskRunner};
use crate::context::NodeContext;
use crate::process::Exit;

/// How long an agent that leaves waits for a step such as a task's start, which a stalled mount can hold for ever.
/// The next agent takes over from there, as after a crash.
const LEAVING_GRACE: std::time::Duration = std::time::Duration::from_secs(10);

pub(crate) struct Runner {
    state: AllocState,
    hooks: Hooks,
    runs: Runs,
    reporter: Reporter,
    wakeup: Wakeup,
}

impl Runner {
    /// Returns when every task is dead, or when the agent leaves.
    pub(crate) async fn run(
        node: Arc<NodeContext>,
        agent: Arc<dyn Agent>,
        mut desired: watch::Receiver<DesiredState>,
        mut requests: mpsc::Receiver<Request>,
    ) {
        let first = desired.borrow_and_update().clone();
        let mut runner = Self::open(node.clone(), agent, first);
        loop {
            let out_of_patience = async {
                node.leaving.cancelled().await;
                tokio::time::sleep(LEAVING_GRACE).await;
            };
            tokio::select! {
                biased;
                () = runner.advance() => {}
                () = out_of_patience => return,
            }
            if runner.state.status().has_ended() {
                return;
            }
            let sleep = runner.state.timers.take_sleep();
            tokio::select! {
                biased;
                () = node.leaving.cancelled() => return,
                Some((task, exit)) = runner.runs.next_exit() => runner.exited(&task, exit),
                Ok(()) = desired.changed() => runner.set_desired(desired.borrow_and_update().clone()),
                Some(request) = requests.recv() => requests::answer(&mut runner.state, request),
                () = runner.wakeup.wait() => {}
                () = tokio::time::sleep(sleep.unwrap_or_default()), if sleep.is_some() => {}
            }
        }
    }

    fn open(node: Arc<NodeContext>, agent: Arc<dyn Agent>, desired: DesiredState) -> Self {
        let (state, rebooted) = AllocState::load(node, agent, desired);
        let wakeup = Wakeup::default();
        let mut runner = Self {
            hooks: Hooks::new(&wakeup),
            state,
            runs: Runs::default(),
            reporter: Reporter::default(),
            wakeup,
        };
        for task in &runner.state.allocation().group().tasks {
            runner.task_runner(task).reattach(rebooted);
        }
        runner.take_exits();
        runner.hooks.open(&mut runner.state);
        runner
    }

    fn task_runner<'a>(&'a mut self, task: &'a Task) -> TaskRunner<'a> {
        TaskRunner {
            task,
            state: &mut self.state,
            hooks: &mut self.hooks,
            runs: &mut self.runs,
        }
    }

    /// Makes every move that is possible now, then saves and reports what has changed.
    async fn advance(&mut self) {
        self.take_exits();
        self.move_tasks().await;
        self.hooks.update(&mut self.state);
        if self.state.is_wanted() && self.state.is_free_to_start() {
            self.state.progress.prepared |= self.is_prepared();
        }
        if self.state.status().has_ended() {
            release(&self.state.node, self.state.desired.allocation.id()).await;
        }
        self.update_metrics();
        self.reporter.publish(&mut self.state);
    }

    fn update_metrics(&mut self) {
        let state = &mut self.state;
        for (name, record) in &mut state.progress.tasks {
            state
                .account
                .count(name, std::mem::take(&mut record.uncounted));
        }
        state.account.set_checks(state.checks.counts());
    }

    async fn move_tasks(&mut self) {
        let allocation = self.state.allocation();
        loop {
            let before = self.state.progress.clone();
            self.hooks.poll(&mut self.state);
            teardown::begin_if_due(&mut self.state);
            for task in &allocation.group().tasks {
                self.task_runner(task).step().await;
                // A task that could not start spares its siblings the attempt.
                teardown::begin_if_due(&mut self.state);
            }
            if !self.wakeup.take() && self.state.progress == before {
                return;
            }
        }
    }

    /// Whether the tasks that come first have all that they need. A gang starts once all its members do.
    fn is_prepared(&self) -> bool {
        let (state, tasks) = (&self.state, self.state.tasks());
        let is_set = |(task, record): (&Task, &TaskRecord)| {
            record.had_turn || !tasks.may_start(task) || self.hooks.is_prepared(state, task)
        };
        state.progress.built && !state.is_stopping() && tasks.working().all(is_set)
    }

    fn take_exits(&mut self) {
        while let Some(Some((task, exit))) = self.runs.next_exit().now_or_never() {
            self.exited(&task, exit);
        }
    }

    fn exited(&mut self, name: &str, exit: Option<Exit>) {
        self.state.processes.remove(name);
        self.state.account.exited(name, exit);
        match self.state.allocation().group().task(name) {
            Some(task) => self.task_runner(task).exited(exit),
            None => self.state.task(name).finish(),
        }
    }

    fn set_desired(&mut self, desired: DesiredState) {
        let state = &mut self.state;
        let (old, new) = (&state.desired.allocation, &desired.allocation);
        if new.modify_index != old.modify_index
            && let Err(error) = state.store.save_allocation(new)
        {
            tracing::error!("{error}");
        }
        let was_cut_off = state.desired.conditions.cut_off_since.is_some();
        let is_awaited = new.group().disconnect().lost_after() > Span::ZERO;
        if is_awaited && was_cut_off && desired.conditions.cut_off_since.is_none() {
            state.log_to_live_tasks(&events::reconnected());
        }
        state.desired = desired;
    }
}

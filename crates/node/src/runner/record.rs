//! One task's state, from pending to dead over as many runs as it takes, and the changes to it.

use muster_model::job::{JobType, Task};
use muster_model::task_state::{Consumed, TaskEvent, TaskPhase, TaskState};
use muster_model::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::events;
use super::lifecycle::is_poststop;
use super::restart::{Attempts, Decision, with_jitter};
use crate::clock::{Clock, Uptime};
use crate::driver::is_meant_to_end;
use crate::metrics::Setbacks;
use crate::process::{Exit, Failure, FailureKind};
use crate::redactor::Redactor;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct TaskRecord {
    pub(super) state: TaskState,
    /// It has had its turn in the group's start order, so restarts need not wait for others.
    pub(super) had_turn: bool,
    pub(super) has_artifacts: bool,
    /// Its templates' files have been written.
    pub(super) has_templates: bool,
    /// When its last run began. `state.started` says the same by the wall clock, which no timer reads.
    pub(super) running_since: Option<Uptime>,
    /// When its first run began, from which a time limit counts.
    pub(super) first_started: Option<Uptime>,
    /// The time limit that it has been warned of. It is warned again if that is lengthened.
    pub(super) warned_of: Option<Span>,
    pub(super) start_after: Option<Uptime>,
    pub(super) ending: Option<Ending>,
    /// For what its `secret` blocks have read, and the variables that its templates set.
    #[serde(skip)]
    pub(super) redactor: Redactor,
    /// What has happened since the runner last updated the metrics.
    #[serde(skip)]
    pub(super) uncounted: Setbacks,
    attempts: Attempts,
}

/// The agent is ending the current run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ending {
    #[serde(rename = "sequel")]
    after_exit: AfterExit,
    pub(super) signal_at: Uptime,
    /// Not stored: a restarted agent cannot know whether its order arrived.
    #[serde(skip)]
    pub(super) signalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum AfterExit {
    Stop,
    Restart,
    /// A restart that counts as a failure, so it is up to the `restart` block.
    Retry,
}

impl TaskRecord {
    pub(super) fn received(clock: &dyn Clock) -> Self {
        let mut record = Self {
            attempts: Attempts::new(clock.uptime()),
            ..Self::default()
        };
        record.with_clock(clock).log(events::received());
        record
    }

    pub(super) fn with_clock<'a>(&'a mut self, clock: &'a dyn Clock) -> TaskMut<'a> {
        TaskMut {
            record: self,
            clock,
        }
    }

    pub(super) fn timers(&mut self) -> impl Iterator<Item = &mut Uptime> {
        let ending = self.ending.iter_mut().map(|ending| &mut ending.signal_at);
        let optional = self
            .running_since
            .iter_mut()
            .chain(&mut self.start_after)
            .chain(&mut self.first_started);
        optional.chain(ending).chain([&mut self.attempts.since])
    }

    pub(super) fn is_dead(&self) -> bool {
        self.state.phase == TaskPhase::Dead
    }

    pub(super) fn is_running(&self) -> bool {
        self.state.phase == TaskPhase::Running
    }

    /// Whether it runs, and the agent is not ending that run.
    pub(super) fn is_serving(&self) -> bool {
        self.is_running() && self.ending.is_none()
    }
}

/// A task's record, with the clock that dates the changes to it.
pub(super) struct TaskMut<'a> {
    record: &'a mut TaskRecord,
    clock: &'a dyn Clock,
}

impl TaskMut<'_> {
    pub(super) fn log(&mut self, mut event: TaskEvent) {
        let texts = event
            .details
            .values_mut()
            .filter(|detail| detail.parse::<i64>().is_err() && detail.parse::<bool>().is_err());
        texts
            .chain([&mut event.message])
            .for_each(|text| self.record.redactor.clean(text));
        let time = self.clock.wall();
        self.record.state.record(TaskEvent { time, ..event });
    }

    pub(super) fn not_started(&mut self, failure: &Failure, task: &Task) {
        let event = events::not_started(failure);
        if failure.kind == FailureKind::Transient {
            return self.attempt_failed(event, task);
        }
        self.log(event);
        self.record.uncounted.failures += 1;
        self.give_up("Error was unrecoverable", self.clock.wall());
    }

    /// For a failure that may not happen again, so that the `restart` block decides.
    pub(super) fn attempt_failed(&mut self, event: TaskEvent, task: &Task) {
        self.log(event);
        self.retry(task, self.clock.wall());
    }

    pub(super) fn finish(&mut self) {
        self.finish_at(self.clock.wall());
    }

    pub(super) fn started(&mut self, time: Timestamp) {
        self.log(events::started());
        self.record.state.phase = TaskPhase::Running;
        self.record.state.started = Some(time);
        self.record.running_since = Some(self.clock.uptime());
        self.record.first_started.get_or_insert(self.clock.uptime());
        self.record.had_turn = true;
        self.record.start_after = None;
    }

    /// Ends the task for good, whether or not it runs.
    pub(super) fn fail(&mut self, event: TaskEvent) {
        self.record.uncounted.failures += u64::from(!self.record.state.failed);
        self.log(events::failing(event));
        if !self.record.is_running() {
            self.finish();
        } else if self
            .record
            .ending
            .is_none_or(|ending| ending.after_exit != AfterExit::Stop)
        {
            self.end_run(AfterExit::Stop, Span::ZERO);
        }
    }

    /// Its process went with the machine, or with its supervisor, while no agent was watching.
    pub(super) fn vanished(&mut self) {
        self.log(events::not_restored());
        self.record.state.phase = TaskPhase::Pending;
        self.record.ending = None;
        if self.record.state.failed {
            self.finish();
        }
    }

    pub(super) fn stop(&mut self, timeout: Span, delay: Span) {
        self.log(events::killing(timeout));
        if !self.record.is_running() {
            return self.finish();
        }
        self.end_run(AfterExit::Stop, delay);
    }

    pub(super) fn restart(&mut self, reason: &str, task: &Task) {
        self.log(events::restart_requested(reason));
        if self.record.is_running() {
            self.end_run(AfterExit::Restart, task.shutdown_delay);
        } else if self.record.start_after.is_some() {
            // This restart has been counted already.
            self.record.start_after = Some(self.clock.uptime());
        } else {
            self.run_again(Span::ZERO, "", false);
        }
    }

    /// For a task that runs, but not well.
    pub(super) fn restart_as_failed(&mut self, reason: &str, task: &Task) {
        self.log(events::restart_requested(reason));
        self.end_run(AfterExit::Retry, task.shutdown_delay);
    }

    /// `wanted` is false while the allocation is being torn down.
    pub(super) fn exited(
        &mut self,
        exit: Option<Exit>,
        task: &Task,
        job_type: JobType,
        wanted: bool,
    ) {
        // A quick task ends before its start is recorded, and readers rely on events being in order.
        let time = exit.map_or_else(|| self.clock.wall(), |exit| exit.time);
        let mut event = TaskEvent {
            time,
            ..events::terminated(exit)
        };
        if let Some(last) = self.record.state.events.last() {
            event.time = event.time.max(last.time + Span(1));
        }
        self.record.state.record(event);
        let runs = self
            .record
            .state
            .consumed
            .into_iter()
            .chain(exit.and_then(|exit| exit.consumed));
        self.record.state.consumed = runs.reduce(Consumed::followed_by);
        let succeeded = exit.is_some_and(|exit| exit.code == 0 && !exit.interrupted);
        let done = succeeded && is_meant_to_end(task, job_type);
        match self.record.ending.take().map(|ending| ending.after_exit) {
            Some(AfterExit::Restart) if wanted => self.run_again(Span::ZERO, "", false),
            Some(AfterExit::Retry) if wanted => self.retry(task, time),
            Some(_) => {
                self.log(events::killed());
                self.finish_at(time);
            }
            None if done => self.finish_at(time),
            None if !wanted => {
                if exit.is_some_and(|exit| exit.interrupted) {
                    self.log(events::killed());
                }
                self.finish_at(time);
            }
            None => {
                if exit.is_some_and(|exit| exit.interrupted) {
                    self.log(events::interrupted());
                }
                self.retry(task, time);
            }
        }
    }

    fn retry(&mut self, task: &Task, time: Timestamp) {
        self.record.uncounted.failures += 1;
        let decision = if is_poststop(task) {
            self.record.attempts.decide_for_poststop(task.restart())
        } else {
            self.record
                .attempts
                .decide(task.restart(), self.clock.uptime())
        };
        match decision {
            Decision::Retry => {
                let delay = with_jitter(task.restart().delay());
                self.run_again(delay, "Restart within policy", false);
            }
            Decision::Pause(delay) => {
                let reason = "Exceeded allowed attempts, applying a delay";
                self.run_again(delay, reason, true);
            }
            Decision::GiveUp(reason) => self.give_up(&reason, time),
        }
    }

    fn finish_at(&mut self, time: Timestamp) {
        self.record.state.phase = TaskPhase::Dead;
        self.record.state.finished = Some(time);
        self.record.start_after = None;
    }

    /// The task's services are withdrawn at once, so its traffic can drain during `delay`.
    fn end_run(&mut self, after_exit: AfterExit, delay: Span) {
        if delay > Span::ZERO {
            self.log(events::shutdown_delay(delay));
        }
        self.record.ending = Some(Ending {
            after_exit,
            signal_at: self.clock.uptime() + delay,
            signalled: false,
        });
    }

    fn give_up(&mut self, reason: &str, time: Timestamp) {
        self.log(events::not_restarting(reason));
        self.finish_at(time);
    }

    fn run_again(&mut self, delay: Span, reason: &str, notice: bool) {
        self.log(events::restarting(delay, reason, notice));
        self.record.state.phase = TaskPhase::Pending;
        self.record.state.restarts += 1;
        self.record.uncounted.restarts += 1;
        self.record.state.last_restart = Some(self.clock.wall());
        self.record.state.finished = None;
        self.record.start_after = Some(self.clock.uptime() + delay);
    }
}

#[cfg(test)]
mod tests {
    use muster_model::job::{Lifecycle, RestartPolicy};

    use super::*;
    use crate::clock::tests::ManualClock;

    #[test]
    fn a_poststop_task_that_keeps_failing_is_given_up() {
        let task = Task {
            lifecycle: Some(Box::new(Lifecycle {
                hook: "poststop".into(),
                sidecar: false,
            })),
            restart: Some(RestartPolicy {
                attempts: Some(1),
                interval: Some(Span::minutes(1)),
                mode: Some("delay".into()),
                ..RestartPolicy::default()
            }),
            ..Task::default()
        };
        // Within one interval, and in the next.
        for passed in [Span::seconds(1), Span::minutes(2)] {
            let clock = ManualClock::default();
            let mut record = TaskRecord::received(&clock);
            record
                .with_clock(&clock)
                .exited(None, &task, JobType::Service, true);
            assert!(!record.is_dead());
            clock.advance(passed);
            record
                .with_clock(&clock)
                .exited(None, &task, JobType::Service, true);
            assert!(record.is_dead() && record.state.failed);
        }
    }
}

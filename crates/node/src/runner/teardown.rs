//! When an allocation begins to end, and how long its tasks are given.

use muster_model::allocation::StopReason;
use muster_model::job::Task;
use muster_model::task_state::TaskEvent;
use muster_model::time::Span;

use super::events;
use super::state::AllocState;

/// Sets the time from which the tasks may be stopped, if there is now a reason to stop them.
pub(super) fn begin_if_due(state: &mut AllocState) {
    if state.is_stopping() {
        return;
    }
    let allocation = state.allocation();
    let (group, cause) = (allocation.group(), state.tasks().cause_to_stop());
    if state.is_wanted() {
        match cause.or_else(|| cut_off_too_long(state)) {
            Some(event) => state.log_to_live_tasks(&event),
            None if state.progress.built => return,
            None => {}
        }
    } else if cause.is_none() && waits_for_copy_ahead(state) {
        return;
    } else if allocation.progress().stop == Some(StopReason::RanOut) {
        state.log_to_live_tasks(&events::ran_out(group.max_run_duration.unwrap_or_default()));
    }
    let delay = shutdown_delay(state, group.shutdown_delay());
    state.progress.teardown = Some(state.timers.now() + delay);
}

fn cut_off_too_long(state: &mut AllocState) -> Option<TaskEvent> {
    let limit = state
        .desired
        .allocation
        .group()
        .disconnect()
        .stop_on_client_after;
    let limit = limit.filter(|limit| *limit > Span::ZERO)?;
    let (earlier, known) = (
        state.progress.cut_off_since,
        state.desired.conditions.cut_off_since,
    );
    state.progress.cut_off_since = known.map(|since| earlier.unwrap_or(since));
    let since = state.progress.cut_off_since?;
    state
        .timers
        .is_due(since + limit)
        .then(|| events::cut_off(limit))
}

/// Whether to put off a stop while the replacement copies the disk ahead.
fn waits_for_copy_ahead(state: &mut AllocState) -> bool {
    let may_wait = !state.desired.conditions.abandoned
        && !state.desired.allocation.has_ended()
        && !state.processes.is_empty();
    let Some(limit) = state.desired.succession.linger_for.filter(|_| may_wait) else {
        return false;
    };
    let since = *state
        .progress
        .lingering_since
        .get_or_insert(state.timers.now());
    !state.timers.is_due(since + limit)
}

/// A shutdown delay lets traffic drain, which is pointless if nothing runs or nothing waits.
pub(super) fn shutdown_delay(state: &AllocState, wanted: Span) -> Span {
    let waived = state
        .desired
        .allocation
        .progress()
        .transition
        .no_shutdown_delay;
    if waived || state.desired.conditions.abandoned || state.processes.is_empty() {
        Span::ZERO
    } else {
        wanted
    }
}

pub(super) fn kill_timeout(state: &AllocState, task: &Task) -> Span {
    let limit = state.node.config.max_kill_timeout;
    let grace = state.desired.allocation.progress().transition.grace;
    task.kill_timeout().min(limit.into()).max(grace)
}

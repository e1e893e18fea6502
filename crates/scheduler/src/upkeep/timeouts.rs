//! Runs that take too long: to finish, to launch or to stop.

use muster_model::allocation::Allocation;
use muster_model::time::{Span, Timestamp};
use muster_state::{Command, Overdue, State};

use super::Due;

/// More wait for the next entry.
const MAX_PER_ENTRY: usize = 4096;

pub(super) fn enforce_limits(state: &State, now: Timestamp, due: &mut Due) {
    let deadlines = state.allocations().deadlines().take(MAX_PER_ENTRY);
    let passed = deadlines.take_while(|(at, _)| due.has_passed(Some(*at), now));
    let ran_out: Vec<_> = passed.map(|(_, id)| id).collect();
    if !ran_out.is_empty() {
        due.commands.push(Command::TimeOut(Overdue {
            ran_out,
            ..Overdue::default()
        }));
    }
}

/// What the launch and stop time-outs call for now, and the end of queues that have drained. This
/// looks at every allocation, so it is for asking now and then: at `next`, or a while after a change.
pub fn overdue(state: &State, now: Timestamp) -> Due {
    let (mut due, mut overdue) = (Due::default(), Overdue::default());
    let mut note = |list: &mut Vec<_>, allocation: &Allocation, deadline| {
        if due.has_passed(deadline, now) && list.len() < MAX_PER_ENTRY {
            list.push(allocation.id());
        }
    };
    for allocation in state.allocations().range(..).filter(|it| !it.has_ended()) {
        note(
            &mut overdue.not_launched,
            allocation,
            launch_deadline(state, allocation),
        );
        note(
            &mut overdue.not_stopped,
            allocation,
            stop_deadline(state, allocation),
        );
    }
    due.commands
        .extend((overdue != Overdue::default()).then_some(Command::TimeOut(overdue)));
    due.commands.extend(
        state
            .without_drained_queues()
            .map(|_| Command::DropDrainedQueues),
    );
    due
}

/// Without queues a plain job may take as long as it likes, as in Nomad. The time that a run waits
/// for others to end does not count.
fn launch_deadline(state: &State, allocation: &Allocation) -> Option<Timestamp> {
    let (queues, origin) = (state.queues(), allocation.origin());
    let applies = queues.has_tree || allocation.template.roster.is_some();
    let is_launching = allocation.is_wanted() && allocation.progress().began.is_none();
    // The rest of its gang have deadlines of their own, and a batch system's queue may be of any length.
    let waits_for_others = (allocation.awaits_gang() && allocation.progress().prepared)
        || state.partition(allocation.node()).is_some();
    if !applies || !is_launching || waits_for_others {
        return None;
    }
    let awaited = origin.previous.iter().chain(&origin.waits_for);
    let mut awaited = awaited.filter_map(|id| state.allocations().get(*id));
    let free = awaited.try_fold(allocation.create_time, |latest, other| {
        other.has_ended().then(|| latest.max(other.finish_time()))
    });
    Some(free? + queues.settings.launch_timeout)
}

fn stop_deadline(state: &State, allocation: &Allocation) -> Option<Timestamp> {
    let (progress, group) = (allocation.progress(), allocation.group());
    let stopped = progress.stop_time.filter(|_| !progress.transition.kill)?;
    // Tasks may stop one after another.
    let own = group.tasks.iter().fold(Span::ZERO, |sum, task| {
        sum + task.shutdown_delay + task.kill_timeout().max(progress.transition.grace)
    });
    Some(stopped + group.shutdown_delay() + own + state.queues().settings.stop_timeout)
}

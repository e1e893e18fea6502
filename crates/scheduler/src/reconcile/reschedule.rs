//! When a failed allocation is tried again.

use muster_model::allocation::{Allocation, Reschedule};
use muster_model::job::{DelayFunction, ReschedulePolicy};
use muster_model::time::{Span, Timestamp};

/// Enough history for the Fibonacci delay, and to avoid the nodes that failed lately.
const KEPT_WHEN_UNLIMITED: usize = 6;

/// When the allocation's policy allows the next attempt; `None` if it allows none.
pub(super) fn due_time(failed: &Allocation) -> Option<Timestamp> {
    let (policy, failed_at) = (failed.group().reschedule(), failed.finish_time());
    let delay = next_delay(failed);
    let allowed =
        has_attempts_left(failed, failed_at) && (policy.unlimited() || delay < policy.interval());
    allowed.then(|| failed_at + delay)
}

/// Whether its policy would allow another attempt, were it to fail at `time`.
pub(crate) fn has_attempts_left(allocation: &Allocation, time: Timestamp) -> bool {
    let earlier = allocation.origin().reschedules.iter();
    allows_attempt(allocation, time, earlier.map(|earlier| earlier.time))
}

/// The same, given the times of the attempts so far.
pub(super) fn allows_attempt(
    allocation: &Allocation,
    time: Timestamp,
    earlier: impl Iterator<Item = Timestamp>,
) -> bool {
    let policy = allocation.group().reschedule();
    let spent = earlier.filter(|earlier| time - *earlier < policy.interval());
    policy.unlimited() || spent.count() < policy.attempts() as usize
}

/// The history that its replacement carries.
pub(super) fn history_after(failed: &Allocation, now: Timestamp) -> Vec<Reschedule> {
    let policy = failed.group().reschedule();
    let mut history = failed.origin().reschedules.clone();
    history.push(Reschedule {
        time: now,
        failed: failed.id(),
        node: failed.node(),
        delay: next_delay(failed),
    });
    if policy.unlimited() {
        history.drain(..history.len().saturating_sub(KEPT_WHEN_UNLIMITED));
    } else {
        history.retain(|earlier| earlier.time == now || now - earlier.time <= policy.interval());
    }
    history
}

fn next_delay(failed: &Allocation) -> Span {
    let policy: &ReschedulePolicy = failed.group().reschedule();
    let (first, cap) = (policy.delay(), policy.max_delay());
    let Some((last, earlier)) = failed.origin().reschedules.split_last() else {
        return first;
    };
    let delay = match (policy.delay_function(), earlier.last()) {
        (DelayFunction::Exponential, _) => last.delay + last.delay,
        // After a reset the series begins again with two equal terms.
        (DelayFunction::Fibonacci, Some(before)) if before.delay <= last.delay => {
            before.delay + last.delay
        }
        (DelayFunction::Fibonacci | DelayFunction::Constant, _) => first,
    };
    match cap > Span::ZERO && delay > cap {
        true if failed.finish_time() - last.time > cap => first,
        true => cap,
        false => delay,
    }
}

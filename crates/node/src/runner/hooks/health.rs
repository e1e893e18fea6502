//! Decides whether the allocation has come up healthy, from its tasks and its checks.

use super::Hook;
use crate::runner::state::AllocState;

pub(super) struct Health;

impl Hook for Health {
    fn update(&mut self, state: &mut AllocState) {
        if !state.is_wanted() || !state.is_free_to_start() || state.checks.is_incomplete {
            return;
        }
        let (progress, clock) = (&mut state.progress, &*state.node.clock);
        let (allocation, checks) = (&state.desired.allocation, state.checks.gate());
        if let Some(time) = progress
            .health
            .review(allocation, &mut progress.tasks, checks, clock)
        {
            state.timers.wake_at(time);
        }
    }
}

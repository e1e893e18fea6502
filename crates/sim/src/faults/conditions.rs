//! What every simulated part needs to know of the run that it is in.

use muster_model::time::Timestamp;

use super::Flaw;
use super::clock::Clock;

pub(super) struct Conditions {
    /// Whether tasks fail and messages are held up.
    pub(super) has_faults: bool,
    pub(super) flaw: Option<Flaw>,
}

impl Conditions {
    /// When a message arrives that follows one which arrives at `after`.
    pub(super) fn arrival(&self, clock: &mut Clock, after: Timestamp) -> Timestamp {
        let is_late = self.has_faults && clock.one_in(12);
        clock.within(if is_late { 15_000 } else { 40 }).max(after)
    }

    pub(super) fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }
}

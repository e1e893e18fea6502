//! The nodes whose room has changed lately, by which a cached ranking is brought up to date.

use std::collections::VecDeque;

use crate::ids::Slot;

#[derive(Clone, Default)]
pub(crate) struct ChangeLog {
    slots: VecDeque<Slot>,
    /// How many changes have been dropped from the front.
    forgotten: usize,
}

impl ChangeLog {
    /// Keeps a quarter as many changes as the fleet is `width`. Beyond that, ranking afresh is quicker.
    #[inline]
    pub(super) fn note(&mut self, slot: Slot, width: usize) {
        self.slots.push_back(slot);
        if self.slots.len() > width.div_ceil(4) + 2 {
            self.slots.pop_front();
            self.forgotten += 1;
        }
    }

    /// How many changes there have been.
    pub(crate) fn count(&self) -> usize {
        self.forgotten + self.slots.len()
    }

    /// The changes after the first `seen`, unless some of those are forgotten.
    pub(crate) fn since(&self, seen: usize) -> Option<impl Iterator<Item = Slot>> {
        Some(
            self.slots
                .range(seen.checked_sub(self.forgotten)?..)
                .copied(),
        )
    }
}

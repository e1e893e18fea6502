//! What every node has of one resource.

use crate::ids::Slot;

#[derive(Clone, Default)]
pub struct Column {
    pub(crate) usable: Vec<i64>,
    /// Negative while a new run and the stopping runs that it waits for are both charged.
    pub free: Vec<i64>,
    /// The sum of what is free, where any is.
    pub(crate) total_free: i128,
}

impl Column {
    pub(super) fn of(usable: Vec<i64>) -> Self {
        Self {
            total_free: usable.iter().copied().map(i128::from).sum(),
            free: usable.clone(),
            usable,
        }
    }

    #[inline]
    pub(super) fn give(&mut self, slot: Slot, amount: i64) {
        let before = self.free[slot];
        self.free[slot] += amount;
        self.total_free += i128::from(self.free[slot].max(0) - before.max(0));
    }

    pub(super) fn set_usable(&mut self, slot: Slot, usable: i64) {
        if self.usable.len() <= slot.index() {
            self.usable.resize(slot.index() + 1, 0);
            self.free.resize(slot.index() + 1, 0);
        }
        let before = std::mem::replace(&mut self.usable[slot], usable);
        self.give(slot, usable - before);
    }
}

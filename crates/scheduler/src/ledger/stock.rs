//! Capacity in columns, one for each resource.

use muster_model::resources::Resource;

use crate::fleet::Slot;

/// A resource's number. Others are interned as nodes and work name them.
pub(crate) type Dimension = usize;
pub(crate) const CPU: Dimension = 0;
pub(crate) const MEMORY: Dimension = 1;
pub(crate) const SLACK: Dimension = 3;

/// One resource on every node, by slot.
pub(crate) struct Stock {
    pub(crate) resource: Resource,
    pub(crate) usable: Vec<i64>,
    /// Negative while a new run and the stopping runs that it waits for are both charged.
    pub(crate) free: Vec<i64>,
    /// The sum of what is free, where any is.
    pub(crate) total_free: i128,
}

impl Stock {
    #[inline]
    pub(super) fn give(&mut self, slot: Slot, amount: i64) {
        let before = self.free[slot];
        self.free[slot] += amount;
        self.total_free += i128::from(self.free[slot].max(0) - before.max(0));
    }

    pub(super) fn set_usable(&mut self, slot: Slot, usable: i64) {
        let before = std::mem::replace(&mut self.usable[slot], usable);
        self.give(slot, usable - before);
    }
}

//! Rankings that are kept from one search to the next. Work that is like earlier work then scores
//! only the nodes that have changed since, however large the fleet.

use std::collections::VecDeque;
use std::sync::Arc;

use muster_model::scheduler_config::Algorithm;

use super::likeness::Likeness;
use super::ranking::Ranking;
use crate::fleet::{Feasible, Slot};

/// The one that has gone unused longest makes way.
const MAX_KEPT: usize = 32;

/// All that a ranking depends on, apart from what the nodes hold.
pub(super) struct Label {
    /// By address. Any change to a node makes a new one.
    pub(super) feasible: Arc<Feasible>,
    pub(super) likeness: Likeness,
    pub(super) algorithm: Algorithm,
}

struct Kept {
    label: Label,
    ranking: Ranking,
    /// How many changes there had been when it was put here.
    seen: usize,
    /// Nodes that were scored for one job alone.
    biased: Vec<Slot>,
}

#[derive(Default)]
pub(crate) struct Shelf {
    kept: VecDeque<Kept>,
    /// The nodes whose room has changed, in order.
    changes: VecDeque<Slot>,
    /// How many changes have been dropped from the front.
    forgotten: usize,
}

impl Shelf {
    /// `width` is the fleet's. Beyond so many changes, ranking afresh is quicker.
    #[inline]
    pub(crate) fn note_change(&mut self, slot: Slot, width: usize) {
        self.changes.push_back(slot);
        if self.changes.len() > width.div_ceil(4) + 2 {
            self.changes.pop_front();
            self.forgotten += 1;
        }
    }

    /// A ranking, and the nodes that it is out of date about.
    pub(super) fn take(&mut self, label: &Label) -> Option<(Ranking, Vec<Slot>)> {
        let position = self.kept.iter().position(|Kept { label: other, .. }| {
            Arc::ptr_eq(&other.feasible, &label.feasible)
                && (&other.likeness, other.algorithm) == (&label.likeness, label.algorithm)
        })?;
        let Kept {
            ranking,
            seen,
            biased: mut stale,
            ..
        } = self.kept.remove(position)?;
        stale.extend(self.changes.range(seen.checked_sub(self.forgotten)?..));
        Some((ranking, stale))
    }

    /// `ranking` has to be up to date, but for the nodes that are `biased`.
    pub(super) fn put(&mut self, label: Label, ranking: Ranking, biased: Vec<Slot>) {
        self.kept.retain(|it| it.seen >= self.forgotten);
        if self.kept.len() == MAX_KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back(Kept {
            label,
            ranking,
            seen: self.forgotten + self.changes.len(),
            biased,
        });
    }
}

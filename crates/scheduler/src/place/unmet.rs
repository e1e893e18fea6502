//! What a blocked job is waiting for.

use std::collections::BTreeSet;

use muster_model::id::NodeId;

use super::evict::{self, Price};
use super::fit::Need;
use super::judge::Claimant;
use crate::ledger::{Ledger, Run};

/// A shape that found no room, kept to tell which freed room is worth waking its job for.
pub(crate) struct Unmet {
    pub(super) need: Need,
    pub(super) claimant: Claimant,
    pub(super) evicts: bool,
    /// Whether a copy would take the place of one of its job's runs, and so have that room too.
    pub(super) replaces: bool,
}

impl Unmet {
    /// Whether one of its job's runs may keep it off other nodes than the run's own.
    pub(crate) fn is_limited_by_zone(&self) -> bool {
        let rules = &self.need.shape.distinct;
        rules.iter().any(|rule| rule.property.is_some())
    }

    fn price(&self, run: &Run) -> Option<Price> {
        if self.replaces && run.template.key == self.claimant.job {
            Some(Price::Wait)
        } else {
            self.claimant.price(run, self.evicts)
        }
    }

    /// May say yes wrongly, for it leaves distinctness to the search; never no.
    pub(crate) fn could_use(&self, ledger: &mut Ledger, nodes: &BTreeSet<NodeId>) -> bool {
        let feasible = ledger.fleet.feasible(&self.need.shape.filters);
        nodes.iter().any(|node| {
            let Some(slot) = ledger
                .fleet
                .slot(*node)
                .filter(|slot| feasible.slots.contains(*slot))
            else {
                return false;
            };
            self.need.fit(ledger, slot).is_ok()
                || ((self.evicts || self.replaces)
                    && evict::claim(ledger, &self.need, slot, |run| self.price(run), |_| ())
                        .is_some())
        })
    }
}

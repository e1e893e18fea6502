//! A pool's usage in brief, which a new leader charges until it has the pool's listing.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::guest::{Checkpoint, Guest, Holding, Shelter};
use muster_model::id::AllocId;
use muster_model::resources::Resources;
use muster_model::rules::Shared;

use super::Desk;
use super::kind::template;
use crate::Planner;
use crate::queues::Amounts;
use crate::shape::Shape;

/// What users see in place of the applications' names.
const UNLISTED: &str = "(not yet listed)";

impl Planner {
    /// `None` until the pool's listing is complete.
    pub fn checkpoint(&self, pool: &str) -> Option<Checkpoint> {
        let pool = (self.guests.iter()).find(|it| it.name == pool && it.is_listed())?;
        let (mut holdings, names) = (BTreeMap::new(), &self.ledger.queues.names);
        for app in pool.apps.values().filter(|app| app.running > 0) {
            let (queue, submitter) = (&app.membership.queue, &app.membership.submitter);
            let (_, used, applications) = holdings
                .entry((queue, &submitter.user, &submitter.groups))
                .or_insert((&app.membership, Amounts::default(), 0));
            *used += app.used;
            *applications += 1;
        }
        let holdings = holdings
            .into_values()
            .map(|(membership, used, applications)| Holding {
                membership: membership.clone(),
                used: names.quota(used.positive()),
                applications,
            });
        let slots = pool
            .nodes
            .values()
            .filter_map(|it| self.ledger.fleet.slot(*it));
        let each = slots.map(|slot| self.ledger.capacity(slot, &self.ledger.queues));
        Some(Checkpoint {
            capacity: names.quota(each.fold(Amounts::default(), |sum, it| sum + it).positive()),
            holdings: holdings.collect(),
        })
    }

    /// For a pool that the cluster no longer has.
    pub fn drop_checkpoint(&mut self, pool: &str) {
        if let Some(position) = self.guests.iter().position(|it| it.name == pool) {
            self.desk(position).release_checkpoint();
        }
    }
}

impl Desk<'_> {
    pub(super) fn charge_checkpoint(&mut self) {
        let Some(checkpoint) = self.state.checkpoint(&self.pool.name) else {
            return;
        };
        self.put_stand_in(checkpoint.capacity.clone().into_iter().collect());
        let Some(slot) = self.ledger.fleet.slot(self.pool.stand_in) else {
            return;
        };
        let job = Arc::new(self.pool.job("", UNLISTED));
        for holding in &checkpoint.holdings {
            // The first application stands for all the usage, and the others only for themselves.
            let mut used: Resources = holding.used.clone().into_iter().collect();
            for _ in 0..holding.applications {
                let serial = self.pool.next_serial();
                let key = self.pool.key(format_args!("unlisted+{serial}"), UNLISTED);
                let mut shape = Shape::of_guest(&job, Resources::default(), &Shared::default());
                shape.guest = Some(Arc::new(Guest {
                    request: std::mem::take(&mut used),
                    app: Some(self.pool.key(format_args!("unlisted/{serial}"), UNLISTED)),
                    evicts: false,
                }));
                let template = template(&shape, key, holding.membership.clone());
                let position = self.ledger.runs(slot).len();
                (self.ledger).charge(slot, AllocId::from_bits(self.dice.id()), &template, None);
                (self.ledger).set_standing(slot, position, Shelter::Total, true);
            }
        }
    }

    pub(super) fn release_checkpoint(&mut self) {
        self.drop_node(self.pool.stand_in);
    }
}

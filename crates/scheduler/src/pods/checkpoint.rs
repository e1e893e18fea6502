//! A pool's usage in brief, which a new leader charges until it has the pool's listing.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_engine::ledger::{Ledger, RunStatus};
use muster_engine::resources::Amounts;
use muster_model::external::{self, Checkpoint, Holding};
use muster_model::id::AllocId;
use muster_model::queue::PreemptionProtection;
use muster_model::resources::Resources;

use super::class::roomless;
use super::{OpenPool, Pool};

/// What users see in place of the applications' names.
const UNLISTED: &str = "(not yet listed)";

impl Pool {
    /// `None` until its listing is complete.
    pub(crate) fn checkpoint(&self, ledger: &Ledger) -> Option<Checkpoint> {
        if self.backlog.is_some() {
            return None;
        }
        let (mut holdings, resources) = (BTreeMap::new(), &ledger.queues.resources);
        for app in self.apps.values().filter(|app| app.running > 0) {
            let (queue, submitter) = (&app.membership.queue, &app.membership.submitter);
            let (_, used, applications) = holdings
                .entry((queue, &submitter.user, &submitter.groups))
                .or_insert((&app.membership, Amounts::default(), 0));
            *used += &app.used;
            *applications += 1;
        }
        let holdings = (holdings.into_values()).map(|(membership, used, applications)| Holding {
            membership: membership.clone(),
            used: resources.quota(used.positive()),
            applications,
        });
        let slots = (self.nodes.values()).filter_map(|node| ledger.fleet.slot(*node));
        let capacity: Amounts = slots.map(|slot| ledger.capacity(slot)).sum();
        Some(Checkpoint {
            capacity: resources.quota(capacity.positive()),
            holdings: holdings.collect(),
        })
    }
}

impl OpenPool<'_> {
    pub(super) fn charge_checkpoint(&mut self) {
        let Some(checkpoint) = self.state.checkpoint(&self.pool.name) else {
            return;
        };
        let whole_pool = external::Node {
            allocatable: checkpoint.capacity.clone().into_iter().collect(),
            ..external::Node::default()
        };
        let node = self
            .pool
            .engine_node(self.pool.checkpoint_node, &whole_pool);
        let slot = self.engine.ledger.put_node(node, 0);
        let status = RunStatus {
            since: self.engine.ledger.now,
            has_begun: true,
            protection: PreemptionProtection::Total,
            is_stopping: false,
        };
        for holding in &checkpoint.holdings {
            // The first application stands for all the usage, and the others only for themselves.
            let mut used: Resources = holding.used.clone().into_iter().collect();
            for _ in 0..holding.applications {
                let id = self.pool.new_id("", UNLISTED);
                let workload = self.pool.workload(id, Some(holding.membership.clone()));
                let template = Arc::new(roomless(workload, std::mem::take(&mut used)));
                let run = AllocId::from_bits(self.engine.rng().id());
                (self.engine.ledger).charge_as(slot, run, &template, None, status);
            }
        }
    }
}

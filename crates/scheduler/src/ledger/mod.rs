//! The scheduler's account of what is charged to each node and each queue: what is committed, plus
//! what is in flight.

mod host;
mod nodes;
mod run;
mod stock;
mod trials;

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::allocation::{Allocation, Template};
use muster_model::guest::Shelter;
use muster_model::id::{AllocId, NodeId};
use muster_model::job::JobType;
use muster_model::queue::QueueConfig;
use muster_model::resources::{Grant, PortGrant, Resource};
use muster_model::time::Timestamp;
use muster_state::State;

use self::host::Host;
pub(crate) use self::run::{Run, Seat};
pub(crate) use self::stock::{CPU, Dimension, MEMORY, SLACK, Stock};
use crate::census::Census;
use crate::census::Presence::Exists;
use crate::fleet::{Fleet, Slot};
use crate::fragmentation::Mix;
use crate::place::Shelf;
use crate::queues::{Names, Queues};

pub(crate) struct Ledger {
    pub(crate) fleet: Fleet,
    pub(crate) census: Census,
    pub(crate) queues: Queues,
    pub(crate) mix: Mix,
    pub(crate) shelf: Shelf,
    /// The time of the turn that is being taken.
    pub(crate) now: Timestamp,
    /// Counts the changes to what nodes offer, beside their system jobs.
    pub(crate) fleet_revision: u64,
    /// Counts the changes that can move a reservation: those, ends, and starts with a time limit.
    pub(crate) outlook_revision: u64,
    stocks: Vec<Stock>,
    hosts: Vec<Host>,
    /// The runs that have a time limit, by their end.
    timed: BTreeSet<(Timestamp, Slot, AllocId)>,
}

impl Ledger {
    /// Charges every run that the state has, whatever limit that breaks.
    pub(crate) fn of(state: &State) -> Self {
        let mut ledger = Self {
            fleet: Fleet::default(),
            census: Census::default(),
            queues: Queues::new(state.queues().clone(), &Names::default()),
            mix: Mix::default(),
            shelf: Shelf::default(),
            now: Timestamp::default(),
            fleet_revision: 0,
            outlook_revision: 0,
            stocks: Vec::new(),
            hosts: Vec::new(),
            timed: BTreeSet::new(),
        };
        ledger.queues.restore_usage(state.usage());
        // This order is the one in which a full node's resources get the blame.
        for resource in [
            Resource::CPU,
            Resource::MEMORY,
            Resource::DISK,
            Resource::SLACK,
        ] {
            ledger.dimension(&resource);
        }
        for node in state.nodes(..) {
            ledger.put_node(node, state);
        }
        ledger
    }

    /// The queues as they would be under another configuration, with no work waiting.
    pub(crate) fn queues_under(&self, config: Arc<QueueConfig>, state: &State) -> Queues {
        let mut queues = Queues::new(config, &self.queues.names);
        queues.restore_usage(state.usage());
        for (slot, node) in self.fleet.occupied() {
            queues.add_capacity(&node.fingerprint.pool, self.capacity(slot, &queues));
            for run in self.runs(slot) {
                let account = queues.account(&run.template);
                queues.book(&account, (slot, run.id), 1);
                if run.stopping {
                    queues.book_stopping(&account, 1);
                }
            }
        }
        queues
    }

    pub(crate) fn rebuild_queues(&mut self, state: &State) {
        self.queues = self.queues_under(state.queues().clone(), state);
        for run in self.hosts.iter_mut().flat_map(|host| &mut host.runs) {
            run.account = self.queues.account(&run.template);
        }
    }

    pub(crate) fn dimension(&mut self, resource: &Resource) -> Dimension {
        self.stocks
            .iter()
            .position(|stock| stock.resource == *resource)
            .unwrap_or_else(|| {
                let usable: Vec<_> = (0..self.hosts.len())
                    .map(|slot| self.fleet.usable(slot, resource))
                    .collect();
                self.stocks.push(Stock {
                    resource: resource.clone(),
                    total_free: usable.iter().copied().map(i128::from).sum(),
                    free: usable.clone(),
                    usable,
                });
                self.stocks.len() - 1
            })
    }

    pub(crate) fn stock(&self, dimension: Dimension) -> &Stock {
        &self.stocks[dimension]
    }

    pub(crate) fn host(&self, slot: Slot) -> &Host {
        &self.hosts[slot]
    }

    /// The ports that work on a node could clash with. The partitions of a batch system may share
    /// machines, so each counts the ports of all.
    pub(crate) fn ports_in_use(&self, slot: Slot) -> impl Iterator<Item = &PortGrant> {
        let slots: Vec<_> = match &self.fleet.node(slot).fingerprint.partition {
            None => vec![slot],
            Some(own) => (self.fleet.occupied())
                .filter(|(_, node)| {
                    let partition = node.fingerprint.partition.as_ref();
                    partition.is_some_and(|partition| partition.system == own.system)
                })
                .map(|(slot, _)| slot)
                .collect(),
        };
        let grants = slots.into_iter().flat_map(|slot| self.hosts[slot].grants());
        grants.flat_map(|grant| &grant.ports)
    }

    pub(crate) fn runs(&self, slot: Slot) -> &[Run] {
        &self.hosts[slot].runs
    }

    pub(crate) fn all_runs(&self) -> impl Iterator<Item = (Slot, &Run)> + Clone {
        let hosts = self.hosts.iter().enumerate();
        hosts.flat_map(|(slot, host)| host.runs.iter().map(move |run| (slot, run)))
    }

    /// The runs that have a time limit, the first to end first.
    pub(crate) fn timed(&self) -> &BTreeSet<(Timestamp, Slot, AllocId)> {
        &self.timed
    }

    /// The slot, and the run's position there. Positions hold until a run is released.
    pub(crate) fn find(&self, node: NodeId, id: AllocId) -> Option<(Slot, usize)> {
        let slot = self.fleet.slot(node)?;
        Some((slot, self.position(slot, id)?))
    }

    pub(crate) fn position(&self, slot: Slot, id: AllocId) -> Option<usize> {
        // From the end, because the runs that change are mostly the newest.
        self.runs(slot).iter().rposition(|run| run.id == id)
    }

    /// Takes in a committed allocation, and says whether that freed room. Repeating it changes nothing.
    pub(crate) fn observe(&mut self, allocation: &Allocation) -> bool {
        if !allocation.is_charged() {
            return self.release(allocation.node(), allocation.id());
        }
        let Some(slot) = self.fleet.slot(allocation.node()) else {
            return false;
        };
        let Some(position) = self.position(slot, allocation.id()) else {
            self.charge_committed(slot, allocation);
            return false;
        };
        let run = &self.runs(slot)[position];
        // A stop that is in flight stays.
        let stopping = run.stopping || !allocation.is_wanted();
        let is_other = !run.account.is_for(&allocation.template);
        let began = allocation.progress().began;
        let since = began.unwrap_or(allocation.create_time);
        let account = is_other.then(|| self.queues.account(&allocation.template));
        if is_other {
            self.enter(slot, position, -1);
            // In a partition the same task counts as other `vcore` once `mhz_per_core` has changed.
            self.set_lifted(slot, position, true);
        }
        self.list_end(slot, position, false);
        let run = &mut self.hosts[slot].runs[position];
        (run.template, run.since) = (allocation.template.clone(), since);
        run.has_begun = began.is_some();
        if let Some(account) = account {
            run.account = account;
            self.set_lifted(slot, position, false);
            self.enter(slot, position, 1);
        }
        self.list_end(slot, position, true);
        self.set_stopping(slot, position, stopping);
        false
    }

    /// Adds a placement that has been committed to the mix of work that GPUs are kept fit for.
    pub(crate) fn learn(&mut self, slot: Slot, template: &Template) {
        if !self.hosts[slot].gpus().is_empty() {
            self.mix.learn(template);
        }
    }

    fn charge_committed(&mut self, slot: Slot, allocation: &Allocation) {
        let (grant, began) = (
            allocation.placement.grant.clone(),
            allocation.progress().began,
        );
        let run = Run {
            since: began.unwrap_or(allocation.create_time),
            has_begun: began.is_some(),
            stopping: !allocation.is_wanted(),
            ..self.new_run(allocation.id(), &allocation.template, grant)
        };
        self.add(slot, run);
    }

    pub(crate) fn charge(
        &mut self,
        slot: Slot,
        id: AllocId,
        template: &Arc<Template>,
        grant: Option<Arc<Grant>>,
    ) {
        let run = self.new_run(id, template, grant);
        self.add(slot, run);
    }

    fn new_run(&mut self, id: AllocId, template: &Arc<Template>, grant: Option<Arc<Grant>>) -> Run {
        Run {
            id,
            account: self.queues.account(template),
            template: template.clone(),
            grant,
            since: self.now,
            has_begun: false,
            shelter: Shelter::None,
            stopping: false,
            lifted: true,
        }
    }

    fn add(&mut self, slot: Slot, run: Run) {
        let position = self.runs(slot).len();
        (self.census).count(slot, run.template.profile.as_ref(), &[Exists], 1);
        self.change_runs(slot, run.account.is_foreign(), |runs| runs.push(run));
        self.set_lifted(slot, position, false);
        self.enter(slot, position, 1);
        self.list_end(slot, position, true);
    }

    pub(crate) fn release(&mut self, node: NodeId, id: AllocId) -> bool {
        let found = self.find(node, id);
        found
            .inspect(|&(slot, position)| self.remove(slot, position))
            .is_some()
    }

    /// A foreign run comes out of its node's capacity.
    fn change_runs<T>(
        &mut self,
        slot: Slot,
        is_foreign: bool,
        change: impl FnOnce(&mut Vec<Run>) -> T,
    ) -> T {
        if !is_foreign {
            return change(&mut self.hosts[slot].runs);
        }
        self.count_capacity(slot, -1);
        let changed = change(&mut self.hosts[slot].runs);
        self.count_capacity(slot, 1);
        changed
    }

    fn remove(&mut self, slot: Slot, position: usize) {
        let is_foreign = self.runs(slot)[position].account.is_foreign();
        self.list_end(slot, position, false);
        self.enter(slot, position, -1);
        self.set_lifted(slot, position, true);
        let run = self.change_runs(slot, is_foreign, |runs| runs.swap_remove(position));
        (self.census).count(slot, run.template.profile.as_ref(), &[Exists], -1);
        self.outlook_revision += 1;
        // Its room counted as taken for good.
        self.fleet_revision += u64::from(run.template.job.job_type() == JobType::System);
    }

    /// Enters a run in its queue's books, with a `sign` of 1, or takes it out, with -1.
    fn enter(&mut self, slot: Slot, position: usize, sign: i8) {
        let run = &self.hosts[slot].runs[position];
        if run.stopping && sign < 0 {
            self.queues.book_stopping(&run.account, sign);
        }
        self.queues.book(&run.account, (slot, run.id), sign);
        if run.stopping && sign > 0 {
            self.queues.book_stopping(&run.account, sign);
        }
    }

    fn list_end(&mut self, slot: Slot, position: usize, listed: bool) {
        let run = &self.hosts[slot].runs[position];
        if let Some(entry) = run.end().map(|end| (end, slot, run.id)) {
            self.outlook_revision += 1;
            match listed {
                true => self.timed.insert(entry),
                false => self.timed.remove(&entry),
            };
        }
    }

    /// What ranks a guest among victims.
    pub(crate) fn set_standing(
        &mut self,
        slot: Slot,
        position: usize,
        shelter: Shelter,
        has_begun: bool,
    ) {
        let run = &mut self.hosts[slot].runs[position];
        (run.shelter, run.has_begun) = (shelter, has_begun);
    }
}

//! The scheduler's account of what is charged to each node and each queue: what is committed, plus
//! what is in flight.

mod host;
mod run;

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::allocation::{Allocation, Template};
use muster_model::guest::Shelter;
use muster_model::id::{AllocId, NodeId};
use muster_model::node::Node;
use muster_model::queue::QueueConfig;
use muster_model::resources::{Grant, Resource};
use muster_model::time::Timestamp;
use muster_state::State;

use self::host::Host;
pub(crate) use self::run::{Run, Seat};
use crate::census::Census;
use crate::census::Presence::{Exists, Occupies, Stays};
use crate::fleet::{Fleet, Slot};
use crate::fragmentation::Mix;
use crate::guests::is_nowhere;
use crate::place::Shelf;
use crate::queues::{Amounts, Names, Queues};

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
    fn give(&mut self, slot: Slot, amount: i64) {
        let before = self.free[slot];
        self.free[slot] += amount;
        self.total_free += i128::from(self.free[slot].max(0) - before.max(0));
    }

    fn set_usable(&mut self, slot: Slot, usable: i64) {
        let before = std::mem::replace(&mut self.usable[slot], usable);
        self.give(slot, usable - before);
    }
}

pub(crate) struct Ledger {
    pub(crate) fleet: Fleet,
    pub(crate) census: Census,
    pub(crate) queues: Queues,
    pub(crate) mix: Mix,
    pub(crate) shelf: Shelf,
    /// The time of the turn that is being taken.
    pub(crate) now: Timestamp,
    /// Counts the changes to what nodes offer.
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

    /// What a node adds to its partition: nothing unless it takes work, and not what foreign runs have.
    pub(crate) fn capacity(&self, slot: Slot, queues: &Queues) -> Amounts {
        let (node, slack) = (self.fleet.node(slot), self.stocks[SLACK].usable[slot]);
        match &node.fingerprint.traits {
            None if node.takes_work() => {
                Amounts::of_node(&node.fingerprint, slack, queues.settings().mhz_per_core)
            }
            Some(traits) if !traits.cordoned && !is_nowhere(node) => {
                let foreign = self.runs(slot).iter().filter(|it| it.account.is_foreign());
                let left = foreign.fold(
                    Amounts::of_guest(&node.fingerprint.total, &queues.names),
                    |left, run| left - Amounts::of_guest(&run.template.demand, &queues.names),
                );
                Amounts::from_fn(|measure| left[measure].max(0))
            }
            _ => Amounts::default(),
        }
    }

    fn count_capacity(&mut self, slot: Slot, sign: i128) {
        let amounts = self.capacity(slot, &self.queues) * sign;
        (self.queues).add_capacity(&self.fleet.node(slot).fingerprint.pool, amounts);
        self.fleet_revision += 1;
        self.outlook_revision += 1;
    }

    /// A node that is new to the ledger is charged with what the state has on it.
    pub(crate) fn put_node(&mut self, node: &Arc<Node>, state: &State) -> Slot {
        let node = &node.as_scheduled();
        let known = self.fleet.slot(node.id());
        known.inspect(|slot| self.count_capacity(*slot, -1));
        let slot = self.fleet.put(node.clone());
        self.hosts.resize_with(self.fleet.width(), Host::default);
        self.hosts[slot].describe(&node.fingerprint);
        self.census.put_node(slot, &node.fingerprint);
        for (dimension, stock) in self.stocks.iter_mut().enumerate() {
            stock.usable.resize(self.hosts.len(), 0);
            stock.free.resize(self.hosts.len(), 0);
            let usable = match dimension {
                SLACK => state.slack(node.id()),
                _ => node.fingerprint.usable(&stock.resource),
            };
            stock.set_usable(slot, usable);
        }
        self.count_capacity(slot, 1);
        if known.is_none() {
            let allocations = state.allocations().on_node(node.id());
            for allocation in allocations.filter(|it| it.is_charged()) {
                self.charge_committed(slot, allocation);
                self.learn(slot, &allocation.template);
            }
        }
        slot
    }

    pub(crate) fn set_slack(&mut self, slot: Slot, mhz: i64) {
        self.count_capacity(slot, -1);
        self.stocks[SLACK].set_usable(slot, mhz);
        self.shelf.note_change(slot, self.hosts.len());
        self.count_capacity(slot, 1);
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        if let Some(slot) = self.fleet.slot(id) {
            while let Some(last) = self.runs(slot).len().checked_sub(1) {
                self.remove(slot, last);
            }
            self.count_capacity(slot, -1);
            (self.stocks.iter_mut()).for_each(|stock| stock.set_usable(slot, 0));
            self.hosts[slot] = Host::default();
            self.census.remove_node(slot);
            self.fleet.remove(id);
        }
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
        // An update in place never changes the demand. A stop that is in flight stays.
        let stopping = run.stopping || !allocation.is_wanted();
        let is_other = !run.account.is_for(&allocation.template);
        let began = allocation.progress().began;
        let since = began.unwrap_or(allocation.create_time);
        let account = is_other.then(|| self.queues.account(&allocation.template));
        if is_other {
            self.enter(slot, position, -1);
        }
        self.list_end(slot, position, false);
        let run = &mut self.hosts[slot].runs[position];
        (run.template, run.since) = (allocation.template.clone(), since);
        run.has_begun = began.is_some();
        if let Some(account) = account {
            run.account = account;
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

    pub(crate) fn set_stopping(&mut self, slot: Slot, position: usize, stopping: bool) {
        let run = &mut self.hosts[slot].runs[position];
        if std::mem::replace(&mut run.stopping, stopping) != stopping {
            let sign = if stopping { 1 } else { -1 };
            self.queues.book_stopping(&run.account, sign);
            let profile = run.template.profile.as_ref().filter(|_| !run.lifted);
            self.census.count(slot, profile, &[Stays], -sign);
        }
    }

    /// Marks a run as stopping, with the rest of its gang, and returns those that were not yet.
    pub(crate) fn stop_whole(&mut self, slot: Slot, position: usize) -> Vec<(Slot, AllocId)> {
        let run = &self.runs(slot)[position];
        let gang = self
            .queues
            .job(&run.account.key)
            .filter(|_| run.account.is_gang);
        let mut runs = gang.map_or_else(|| vec![(slot, run.id)], |book| book.members.clone());
        runs.retain(|&(slot, id)| {
            let position = self
                .position(slot, id)
                .filter(|it| !self.runs(slot)[*it].stopping);
            position
                .inspect(|it| self.set_stopping(slot, *it, true))
                .is_some()
        });
        runs
    }

    pub(crate) fn set_all_stopping(&mut self, runs: &[(Slot, AllocId)], stopping: bool) {
        for &(slot, id) in runs {
            if let Some(position) = self.position(slot, id) {
                self.set_stopping(slot, position, stopping);
            }
        }
    }

    pub(crate) fn set_lifted(&mut self, slot: Slot, position: usize, lifted: bool) {
        let run = &mut self.hosts[slot].runs[position];
        if std::mem::replace(&mut run.lifted, lifted) == lifted {
            return;
        }
        let (template, grant) = (run.template.clone(), run.grant.clone());
        let sign: i8 = if lifted { -1 } else { 1 };
        let senses: &[_] = match run.stopping {
            true => &[Occupies],
            false => &[Occupies, Stays],
        };
        (self.census).count(slot, template.profile.as_ref(), senses, sign);
        self.shelf.note_change(slot, self.hosts.len());
        for (resource, amount) in template.demand.iter() {
            let dimension = self.dimension(resource);
            self.stocks[dimension].give(slot, -i64::from(sign) * amount);
        }
        if let Some(grant) = grant {
            self.stocks[CPU].give(slot, -i64::from(sign) * grant.core_mhz());
            self.hosts[slot].hold(&self.fleet.node(slot).fingerprint, &grant, sign);
        }
    }

    /// Lifts those of a node's runs that are `chosen`, and notes them for [`Self::put_back`].
    pub(crate) fn lift(
        &mut self,
        slot: Slot,
        chosen: impl Fn(&Run) -> bool,
        lifted: &mut Vec<(Slot, usize)>,
    ) {
        for position in 0..self.runs(slot).len() {
            let run = &self.runs(slot)[position];
            if !run.lifted && chosen(run) {
                self.set_lifted(slot, position, true);
                lifted.push((slot, position));
            }
        }
    }

    pub(crate) fn put_back(&mut self, lifted: &[(Slot, usize)]) {
        for &(slot, position) in lifted {
            self.set_lifted(slot, position, false);
        }
    }

    /// Every seat is given up again before the ledger observes anything.
    pub(crate) fn set_occupied(&mut self, seat: &Seat, occupied: bool) {
        let sign: i8 = if occupied { 1 } else { -1 };
        self.shelf.note_change(seat.slot, self.hosts.len());
        for &(dimension, amount) in &seat.amounts {
            self.stocks[dimension].give(seat.slot, -i64::from(sign) * amount);
        }
        for profile in &seat.profiles {
            (self.census).count(seat.slot, Some(profile), &[Occupies], sign);
        }
        for grant in &seat.grants {
            let host = &mut self.hosts[seat.slot];
            host.hold(&self.fleet.node(seat.slot).fingerprint, grant, sign);
            if occupied {
                host.seated.push(grant.clone());
            } else if let Some(position) = host.seated.iter().rposition(|it| Arc::ptr_eq(it, grant))
            {
                host.seated.swap_remove(position);
            }
        }
    }
}

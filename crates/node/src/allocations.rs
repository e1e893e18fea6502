//! The table of this node's allocations: what the servers want, and what they have yet to hear.

mod inventory;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use muster_api::link::{Assignments, Succession};
use muster_model::allocation::{Allocation, ClientStatus, Report, StopReason};
use muster_model::id::AllocId;
use muster_model::task_state::TaskState;
use tokio::sync::{Notify, mpsc, watch};

use crate::alloc_dir::AllocDir;
use crate::collection::{Occupant, Phase};
use crate::node::Shared;
use crate::results::Results;
use crate::runner::{Orders, Request, Runner, Standing, Store, Uptime};
use crate::{files, lock};

const MAX_REPORTS_PER_MESSAGE: usize = 512;
const MAX_QUEUED_REQUESTS: usize = 16;

#[derive(Default)]
pub(crate) struct Allocations {
    table: Mutex<Table>,
    /// There may be reports to send.
    pub(crate) reported: Notify,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<AllocId, Entry>,
    /// Run, reported and cleaned up, but still known to the servers. They must not run again.
    collected: BTreeSet<AllocId>,
    /// Predecessors that are known to have ended, for as long as something waits for them.
    ended: BTreeSet<AllocId>,
    /// Found on disk, but unreadable. The servers' first word decides what becomes of them.
    unreadable: Vec<AllocId>,
    /// Since this agent started, servers have asked for an inventory, so they may not know those either.
    doubts_servers: bool,
    results: Results,
    confirmed: bool,
    closing: bool,
    cut_off_since: Option<Uptime>,
}

struct Entry {
    orders: watch::Sender<Orders>,
    requests: mpsc::Sender<Request>,
    report: Option<Report>,
    /// The order to stop that it had when it ended.
    obeyed: Option<StopReason>,
    delivery: Delivery,
    /// The servers no longer know it.
    removed: bool,
    has_directory: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Due,
    Sent,
    Committed,
}

impl Entry {
    fn has_ended(&self) -> bool {
        self.report.as_ref().is_some_and(|r| r.status.has_ended())
    }

    /// The servers have collected it, or an operator has released it.
    fn is_given_up(&self) -> bool {
        self.removed || self.orders.borrow().allocation.progress().discarded
    }

    /// Whether the servers' account lacks what they were told: they have since given the allocation
    /// up as lost, or gone back to a backup.
    fn knows_better(&self, theirs: &Allocation) -> bool {
        let differs = |own: &Report| match theirs.status() {
            ClientStatus::Lost => own.status.has_ended() == theirs.is_charged(),
            status => {
                !status.has_ended()
                    && (own.prepared, &own.tasks)
                        != (theirs.progress().prepared, &theirs.progress().tasks)
            }
        };
        self.delivery == Delivery::Committed && self.report.as_ref().is_some_and(differs)
    }

    /// Its replacement has to wait, because the servers call that off once they hear of this.
    fn has_unheard_success(&self) -> bool {
        let allocation = &self.orders.borrow().allocation;
        (self.delivery != Delivery::Committed && !self.removed)
            && (self.report.as_ref()).is_some_and(|it| it.has_succeeded(allocation.group()))
    }

    /// Its tasks may still run, although the servers have given their room away.
    fn is_trespassing(&self) -> bool {
        !self.has_ended() && (self.removed || self.orders.borrow().allocation.has_ended())
    }

    /// Its directory stays, however short the node is of room, until the servers say that nothing
    /// will come for its data.
    fn is_bequeathing(&self) -> bool {
        let orders = self.orders.borrow();
        let is_sticky = orders.allocation.group().ephemeral_disk().is_sticky();
        let is_awaited = is_sticky && !orders.succession.released;
        (is_awaited || orders.allocation.is_kept_orphan()) && !self.removed
    }

    fn phase(&self) -> Phase {
        let is_protected = self.is_bequeathing();
        let allocation = &self.orders.borrow().allocation;
        let disk = allocation.group().ephemeral_disk();
        match self.report.as_ref().filter(|_| self.has_ended()) {
            None => Phase::Live {
                requested_mb: disk.size_mb(),
            },
            Some(_) if is_protected => Phase::Protected,
            Some(report) => Phase::Finished {
                has_failed: report.status == ClientStatus::Failed
                    || allocation.status() == ClientStatus::Lost,
                time: report.tasks.values().filter_map(|task| task.finished).max(),
                is_sticky: disk.is_sticky(),
            },
        }
    }
}

impl Allocations {
    /// Takes up what an earlier agent left, without waiting for a server.
    pub(crate) fn restore(&self, node: &Arc<Shared>) {
        let mut table = lock(&self.table);
        table.cut_off_since = Some(Uptime::now());
        table.results = Results::new(&node.config.state_dir);
        let results = table.results.read().results.into_iter();
        let uncollected = results.filter(|receipt| !receipt.was_collected);
        table.collected = uncollected.map(|receipt| receipt.id()).collect();
        for id in Store::ids(&node.config.state_dir) {
            match Store::new(&node.config.state_dir, id).allocation() {
                Ok(Some(allocation)) => table.admit(node, allocation, Succession::default()),
                Ok(None) => table.unreadable.push(id),
                Err(error) => {
                    tracing::warn!("{error}; a server will be asked about this allocation");
                    table.unreadable.push(id);
                }
            }
        }
    }

    pub(crate) fn assign(&self, node: &Arc<Shared>, assignments: Assignments) {
        let mut table = lock(&self.table);
        let mut removed = assignments.removed;
        if assignments.complete {
            let finished = assignments.finished.iter().map(|(id, _)| *id);
            let whole = assignments.allocations.iter().map(Allocation::id);
            let listed: BTreeSet<_> = whole.chain(finished).collect();
            let known = table.entries.keys().chain(&table.collected);
            removed.extend(known.filter(|id| !listed.contains(id)));
            table.confirmed = true;
        }
        for (id, status) in assignments.finished {
            if let Some(entry) = table.entries.get(&id) {
                (entry.orders).send_modify(|it| it.allocation.progress_mut().status = status);
            }
        }
        table.ended.extend(assignments.ended);
        let mut forgotten = Vec::new();
        for id in removed {
            forgotten.extend(table.collected.take(&id));
            table.entries.entry(id).and_modify(|e| e.removed = true);
        }
        table.results.mark_collected(forgotten);
        let mut successions: BTreeMap<_, _> = assignments.successions.into_iter().collect();
        let mut fresh = Vec::new();
        for allocation in assignments.allocations {
            let id = allocation.id();
            let succession = successions
                .remove(&id)
                .or(assignments.complete.then(Succession::default));
            // Its record was lost, but not its data.
            let is_heirloom =
                table.unreadable.contains(&id) && allocation.group().ephemeral_disk().is_sticky();
            if let Some(entry) = table.entries.get_mut(&id)
                && entry.knows_better(&allocation)
            {
                entry.delivery = Delivery::Due;
            }
            // An ended one has no runner to store that it is an orphan, which protects its directory.
            if let Some(entry) = table.entries.get(&id).filter(|entry| entry.has_ended())
                && entry.orders.borrow().allocation.is_orphan() != allocation.is_orphan()
                && let Err(error) =
                    Store::new(&node.config.state_dir, id).save_allocation(&allocation)
            {
                tracing::error!("{error}");
            }
            match table.entries.get(&id) {
                // Both at once, or a stop could be seen without the word to linger.
                Some(entry) => entry.orders.send_modify(|orders| {
                    orders.allocation = allocation;
                    orders.succession = succession.unwrap_or_else(|| orders.succession.clone());
                }),
                None if allocation.is_orphan()
                    && allocation.progress().discarded
                    && !is_heirloom =>
                {
                    table.results.mark_released(id);
                }
                None if (allocation.has_ended() && !is_heirloom)
                    || table.collected.contains(&id) => {}
                None => fresh.push((allocation, succession.unwrap_or_default())),
            }
        }
        for (id, succession) in successions {
            if let Some(entry) = table.entries.get(&id) {
                entry
                    .orders
                    .send_modify(|orders| orders.succession = succession);
            }
        }
        for (allocation, succession) in fresh {
            table.admit(node, allocation, succession);
        }
        if assignments.complete {
            table.discard_unreadable(node);
        }
        table.settle(node);
    }

    pub(crate) fn report(&self, node: &Arc<Shared>, report: Report) {
        let mut table = lock(&self.table);
        let ended = report.status.has_ended();
        if let Some(entry) = table.entries.get_mut(&report.id) {
            if !entry.has_ended() {
                entry.obeyed = entry.orders.borrow().allocation.progress().stop;
            }
            entry.report = Some(report);
            entry.delivery = Delivery::Due;
        }
        if ended {
            table.settle(node);
        }
        self.reported.notify_one();
    }

    pub(crate) fn take_reports(&self) -> Vec<Report> {
        let mut table = lock(&self.table);
        let entries = table.entries.values_mut();
        let due = entries.filter(|entry| entry.delivery == Delivery::Due && !entry.removed);
        due.filter_map(|entry| {
            let report = entry.report.clone()?;
            entry.delivery = Delivery::Sent;
            Some(report)
        })
        .take(MAX_REPORTS_PER_MESSAGE)
        .collect()
    }

    /// The reports last taken are durable.
    pub(crate) fn committed(&self, node: &Arc<Shared>) {
        let mut table = lock(&self.table);
        table.mark_sent(Delivery::Committed);
        table.settle(node);
    }

    /// `cut_off_since` is `None` while there is a connection.
    pub(crate) fn set_contact(&self, node: &Arc<Shared>, cut_off_since: Option<Uptime>) {
        let mut table = lock(&self.table);
        table.mark_sent(Delivery::Due);
        table.cut_off_since = cut_off_since;
        table.settle(node);
    }

    /// Stops every allocation, for a node that will not come back.
    pub(crate) fn abandon_all(&self, node: &Arc<Shared>) {
        let mut table = lock(&self.table);
        table.closing = true;
        table.settle(node);
    }

    /// Removes the directory of one finished allocation, or of all. Says whether there was any.
    pub(crate) async fn collect(&self, node: &Arc<Shared>, only: Option<AllocId>) -> bool {
        let shared = node.clone();
        let collect = move || shared.allocations.collect_now(&shared, only);
        node.tasks.spawn_blocking(collect).await.unwrap_or(false)
    }

    /// Like [`Self::collect`], for a thread that may block.
    pub(crate) fn collect_now(&self, node: &Arc<Shared>, only: Option<AllocId>) -> bool {
        let mut paths = Vec::new();
        let closing = lock(&self.table).closing;
        for (id, entry) in &mut lock(&self.table).entries {
            if entry.has_ended()
                && (closing || !entry.is_bequeathing())
                && only.is_none_or(|only| only == *id)
            {
                entry.has_directory = false;
                paths.push(directory(node, *id));
            }
        }
        let any = !paths.is_empty();
        remove(paths);
        lock(&self.table).tidy(node);
        any
    }

    pub(crate) fn occupants(&self) -> Vec<Occupant> {
        let table = lock(&self.table);
        let present = table
            .entries
            .iter()
            .filter(|(_, entry)| entry.has_directory);
        let occupant = |(id, entry): (&AllocId, &Entry)| Occupant {
            id: *id,
            phase: entry.phase(),
        };
        present.map(occupant).collect()
    }

    pub(crate) fn contains(&self, id: AllocId) -> bool {
        lock(&self.table).entries.contains_key(&id)
    }

    pub(crate) fn allocation(&self, id: AllocId) -> Option<Allocation> {
        let table = lock(&self.table);
        Some(table.entries.get(&id)?.orders.borrow().allocation.clone())
    }

    pub(crate) fn live(&self) -> Vec<Allocation> {
        let table = lock(&self.table);
        let running = table.entries.values().filter(|entry| !entry.has_ended());
        let all = running.map(|entry| entry.orders.borrow().allocation.clone());
        all.filter(Allocation::is_live).collect()
    }

    /// Whether an allocation's tasks have ended. `None` if its directory is gone, or going.
    pub(crate) fn has_let_go(&self, id: AllocId) -> Option<bool> {
        let table = lock(&self.table);
        match table.entries.get(&id) {
            Some(entry) => entry.has_directory.then(|| entry.has_ended()),
            None => table.unreadable.contains(&id).then_some(false),
        }
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.table).entries.len()
    }

    pub(crate) fn requests(&self, id: AllocId) -> Option<mpsc::Sender<Request>> {
        Some(lock(&self.table).entries.get(&id)?.requests.clone())
    }

    /// `None` if the allocation has no such task.
    pub(crate) fn task_state(&self, id: AllocId, task: &str) -> Option<TaskState> {
        let table = lock(&self.table);
        let entry = table.entries.get(&id)?;
        entry.orders.borrow().allocation.group().task(task)?;
        let state = entry.report.as_ref().and_then(|each| each.tasks.get(task));
        Some(state.cloned().unwrap_or_default())
    }
}

impl Table {
    fn admit(&mut self, node: &Arc<Shared>, allocation: Allocation, succession: Succession) {
        let id = allocation.id();
        let mut orders = Orders {
            allocation,
            succession,
            standing: Standing::default(),
            awaited: Vec::new(),
        };
        (orders.standing, orders.awaited) = self.standing(&orders, false, self.has_trespasser());
        let (orders, watched) = watch::channel(orders);
        let (requests, queued) = mpsc::channel(MAX_QUEUED_REQUESTS);
        node.tasks.spawn(Runner::run(node.clone(), watched, queued));
        let entry = Entry {
            orders,
            requests,
            report: None,
            obeyed: None,
            delivery: Delivery::Due,
            removed: false,
            has_directory: true,
        };
        self.entries.insert(id, entry);
    }

    fn has_trespasser(&self) -> bool {
        self.entries.values().any(Entry::is_trespassing)
    }

    /// With the allocations that it still waits for.
    fn standing(
        &self,
        orders: &Orders,
        removed: bool,
        trespasser: bool,
    ) -> (Standing, Vec<AllocId>) {
        let has_ended = |id: AllocId| match self.entries.get(&id) {
            Some(local) => local.has_ended() && !local.has_unheard_success(),
            None => self.ended.contains(&id) || self.collected.contains(&id),
        };
        let awaited: BTreeSet<_> = awaited(orders).filter(|id| !has_ended(*id)).collect();
        let standing = Standing {
            confirmed: self.confirmed,
            cleared: !trespasser && awaited.is_empty(),
            abandoned: removed || self.closing,
            cut_off_since: self.cut_off_since,
        };
        (standing, awaited.into_iter().collect())
    }

    /// Tells each runner where it now stands.
    fn settle(&mut self, node: &Arc<Shared>) {
        let trespasser = self.has_trespasser();
        let mut still_awaited = BTreeSet::new();
        for entry in self.entries.values().filter(|entry| !entry.has_ended()) {
            let (standing, left) = self.standing(&entry.orders.borrow(), entry.removed, trespasser);
            entry.orders.send_if_modified(|orders| {
                let is_news = (orders.standing, &orders.awaited) != (standing, &left);
                (orders.standing, orders.awaited) = (standing, left);
                still_awaited.extend(awaited(orders));
                is_news
            });
        }
        self.ended.retain(|id| still_awaited.contains(id));
        // A local predecessor may be cleaned up before its successor has started.
        let has_ended = |id: &AllocId| self.entries.get(id).is_some_and(Entry::has_ended);
        let ended_here: Vec<_> = still_awaited.into_iter().filter(has_ended).collect();
        self.ended.extend(ended_here);
        self.tidy(node);
    }

    fn mark_sent(&mut self, delivery: Delivery) {
        let entries = self.entries.values_mut();
        for entry in entries.filter(|entry| entry.delivery == Delivery::Sent) {
            entry.delivery = delivery;
        }
    }

    /// Removes what finished allocations no longer need. The record of one outlives its directory
    /// until a server has committed its end; otherwise it could be handed out and run again.
    fn tidy(&mut self, node: &Arc<Shared>) {
        let mut paths = Vec::new();
        for (id, entry) in &mut self.entries {
            if entry.has_directory && entry.has_ended() && entry.is_given_up() {
                entry.has_directory = false;
                paths.push(directory(node, *id));
            }
        }
        let spent = |_: &AllocId, entry: &mut Entry| {
            !entry.has_directory && (entry.removed || entry.delivery == Delivery::Committed)
        };
        let mut forgotten = Vec::new();
        for (id, entry) in self.entries.extract_if(.., spent) {
            if entry.orders.borrow().allocation.job().job_type().is_batch() {
                self.results.append(entry.receipt());
                forgotten.extend(entry.removed.then_some(id));
                if entry.orders.borrow().allocation.progress().discarded {
                    self.results.mark_released(id);
                }
            }
            paths.push(Store::new(&node.config.state_dir, id).path().into());
            self.collected.extend((!entry.removed).then_some(id));
        }
        self.results.mark_collected(forgotten);
        if !paths.is_empty() {
            node.tasks.spawn_blocking(|| remove(paths));
        }
    }

    fn discard_unreadable(&mut self, node: &Arc<Shared>) {
        let unreadable = self.unreadable.drain(..);
        for id in unreadable.filter(|id| !self.entries.contains_key(id)) {
            if self.doubts_servers {
                let path = directory(node, id);
                tracing::warn!(
                    "{} has no record that can be read, and is left alone",
                    path.display()
                );
                continue;
            }
            let (node, tasks) = (node.clone(), &node.tasks);
            tasks.spawn(async move {
                let store = Store::new(&node.config.state_dir, id);
                store.kill_runs(&node.drivers).await;
                crate::sandbox::release(&node, id).await;
                let paths = vec![directory(&node, id), store.path().into()];
                node.tasks.spawn_blocking(|| remove(paths));
            });
        }
    }
}

fn awaited(orders: &Orders) -> impl Iterator<Item = AllocId> {
    let origin = orders.allocation.origin();
    origin
        .previous
        .iter()
        .chain(&origin.waits_for)
        .chain(&orders.succession.earlier)
        .copied()
}

fn directory(node: &Shared, id: AllocId) -> PathBuf {
    AllocDir::new(&node.config.alloc_dir, id).root().into()
}

fn remove(paths: Vec<PathBuf>) {
    for path in paths {
        if let Err(error) = files::remove_tree(&path) {
            tracing::warn!("{error}");
        }
    }
}

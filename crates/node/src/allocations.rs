//! The table of this node's allocations: what the servers want, and what they have yet to hear.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use muster_api::link::Assignments;
use muster_model::allocation::{Allocation, Report};
use muster_model::id::AllocId;
use muster_model::task_state::TaskState;
use muster_model::time::Timestamp;
use tokio::sync::{Notify, mpsc, watch};

use crate::alloc_dir::AllocDir;
use crate::node::Shared;
use crate::runner::{Orders, Request, Runner, Standing, Store};
use crate::{files, lock, now};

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
    confirmed: bool,
    closing: bool,
    cut_off_since: Option<Timestamp>,
}

struct Entry {
    orders: watch::Sender<Orders>,
    requests: mpsc::Sender<Request>,
    report: Option<Report>,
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

    /// Its tasks may still run, although the servers have given their room away.
    fn is_trespassing(&self) -> bool {
        !self.has_ended() && (self.removed || self.orders.borrow().allocation.has_ended())
    }

    fn finish_time(&self) -> Option<Timestamp> {
        let tasks = self.report.as_ref()?.tasks.values();
        tasks.filter_map(|task| task.finished).max()
    }
}

impl Allocations {
    /// Takes up what an earlier agent left, without waiting for a server.
    pub(crate) fn restore(&self, node: &Arc<Shared>) {
        let mut table = lock(&self.table);
        table.cut_off_since = Some(now());
        for id in Store::ids(&node.config.state_dir) {
            match Store::new(&node.config.state_dir, id).allocation() {
                Ok(Some(allocation)) => table.admit(node, allocation),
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
            let listed: BTreeSet<_> = assignments.allocations.iter().map(|a| a.id()).collect();
            let known = table.entries.keys().chain(&table.collected);
            removed.extend(known.filter(|id| !listed.contains(id)));
            table.confirmed = true;
        }
        table.ended.extend(assignments.ended);
        for id in removed {
            table.collected.remove(&id);
            table.entries.entry(id).and_modify(|e| e.removed = true);
        }
        let mut fresh = Vec::new();
        for allocation in assignments.allocations {
            match table.entries.get(&allocation.id()) {
                Some(entry) => entry.orders.send_modify(|o| o.allocation = allocation),
                None if allocation.has_ended() || table.collected.contains(&allocation.id()) => {}
                None => fresh.push(allocation),
            }
        }
        for allocation in fresh {
            table.admit(node, allocation);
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
        table.tidy(node);
    }

    /// `cut_off_since` is `None` while there is a connection.
    pub(crate) fn set_contact(&self, node: &Arc<Shared>, cut_off_since: Option<Timestamp>) {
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
        let mut paths = Vec::new();
        for (id, entry) in &mut lock(&self.table).entries {
            if entry.has_ended() && only.is_none_or(|only| only == *id) {
                entry.has_directory = false;
                paths.push(directory(node, *id));
            }
        }
        let any = !paths.is_empty();
        let _ = node.tasks.spawn_blocking(|| remove(paths)).await;
        lock(&self.table).tidy(node);
        any
    }

    pub(crate) fn contains(&self, id: AllocId) -> bool {
        lock(&self.table).entries.contains_key(&id)
    }

    pub(crate) fn allocation(&self, id: AllocId) -> Option<Allocation> {
        let table = lock(&self.table);
        Some(table.entries.get(&id)?.orders.borrow().allocation.clone())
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
    fn admit(&mut self, node: &Arc<Shared>, allocation: Allocation) {
        let id = allocation.id();
        let standing = self.standing(&allocation, false, self.has_trespasser());
        let (orders, watched) = watch::channel(Orders {
            allocation,
            standing,
        });
        let (requests, queued) = mpsc::channel(MAX_QUEUED_REQUESTS);
        node.tasks.spawn(Runner::run(node.clone(), watched, queued));
        let entry = Entry {
            orders,
            requests,
            report: None,
            delivery: Delivery::Due,
            removed: false,
            has_directory: true,
        };
        self.entries.insert(id, entry);
    }

    fn has_trespasser(&self) -> bool {
        self.entries.values().any(Entry::is_trespassing)
    }

    fn standing(&self, allocation: &Allocation, removed: bool, trespasser: bool) -> Standing {
        let has_ended = |id: AllocId| match self.entries.get(&id) {
            Some(local) => local.has_ended(),
            None => self.ended.contains(&id) || self.collected.contains(&id),
        };
        Standing {
            confirmed: self.confirmed,
            cleared: !trespasser && awaited(allocation).all(has_ended),
            abandoned: removed || self.closing,
            cut_off_since: self.cut_off_since,
        }
    }

    /// Tells each runner where it now stands.
    fn settle(&mut self, node: &Arc<Shared>) {
        let trespasser = self.has_trespasser();
        let mut still_awaited = BTreeSet::new();
        for entry in self.entries.values().filter(|entry| !entry.has_ended()) {
            let allocation = entry.orders.borrow().allocation.clone();
            let standing = self.standing(&allocation, entry.removed, trespasser);
            let update =
                |orders: &mut Orders| std::mem::replace(&mut orders.standing, standing) != standing;
            entry.orders.send_if_modified(update);
            still_awaited.extend(awaited(&allocation));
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
        let mut kept: Vec<_> = self.entries.iter_mut().collect();
        kept.retain(|(_, entry)| entry.has_directory);
        let surplus = kept.len().saturating_sub(node.config.gc_max_allocs);
        kept.retain(|(_, entry)| entry.has_ended());
        kept.sort_by_key(|(_, entry)| (!entry.removed, entry.finish_time()));
        for (position, (id, entry)) in kept.into_iter().enumerate() {
            if entry.removed || position < surplus {
                entry.has_directory = false;
                paths.push(directory(node, *id));
            }
        }
        let spent = |_: &AllocId, entry: &mut Entry| {
            !entry.has_directory && (entry.removed || entry.delivery == Delivery::Committed)
        };
        for (id, entry) in self.entries.extract_if(.., spent) {
            paths.push(Store::new(&node.config.state_dir, id).path().into());
            self.collected.extend((!entry.removed).then_some(id));
        }
        if !paths.is_empty() {
            node.tasks.spawn_blocking(|| remove(paths));
        }
    }

    fn discard_unreadable(&mut self, node: &Arc<Shared>) {
        let unreadable = self.unreadable.drain(..);
        for id in unreadable.filter(|id| !self.entries.contains_key(id)) {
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

fn awaited(allocation: &Allocation) -> impl Iterator<Item = AllocId> {
    let origin = allocation.origin();
    origin.previous.iter().chain(&origin.waits_for).copied()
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

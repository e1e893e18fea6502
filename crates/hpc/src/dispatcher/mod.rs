//! The leader's duty for one cluster.
//!
//! One loop owns what is known of the dispatches, and is the only one to change their records. Commands
//! run in tasks of their own, and come back to it as a [`Done`]. Nothing here is more than a cache of
//! the records: a new leader starts by watching them all.

mod attempt;
mod ending;
mod exclusions;
mod launching;
mod link;
mod pauses;
mod polling;
mod sampling;
mod sweeping;
mod watching;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_backend::CommitError;
use muster_backend::DispatcherHandle;
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::id::{AllocId, JobKey};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use self::attempt::Launched;
use self::ending::Cancels;
use self::exclusions::Exclusions;
use self::launching::Launcher;
use self::link::Link;
use self::pauses::Lane;
use self::polling::Polled;
use self::sweeping::{Sweeps, Swept};
use self::watching::Chores;
use crate::cancelling::{Cancelling, Order};
use crate::cluster::Cluster;
use crate::directory;
use crate::store::{Changes, Due, Store};

/// Of submissions, of cancels, and of users whose files are being read.
const WORKERS: usize = 8;
/// Between two looks at the state. Each takes time in proportion to the work that is dispatched.
const MIN_SCAN_GAP: Duration = Duration::from_millis(50);

/// In a record's notes: the slots that it counts for, that it was seen being preempted, the records
/// whose directories have the data that it starts with, and its time limit without the time to stop in.
const SLOTS: &str = "slots";
const PREEMPTED: &str = "preempted";
const HEIR_OF: &str = "heir_of";
const BARE_SECONDS: &str = "bare_seconds";

/// How the names of a user's troubles start.
const SUBMITTING: &str = "submitting as ";
const WATCHING: &str = "watching the jobs of ";

/// A dispatch that has not ended.
struct Tracked {
    job: JobKey,
    slots: u64,
    submission: Submission,
    /// False for as long as no attempt to submit it can have reached the batch system.
    may_exist: bool,
    awaiting_files_since: Option<Instant>,
    /// Its jobs that had not ended at the last poll.
    live: Vec<String>,
    cancelling: Cancelling,
    exclusions: Exclusions,
    /// That of its last submission, if this leader made it.
    lane: Option<Lane>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Submission {
    Underway,
    /// Only a poll can tell what has become of it.
    Made,
    /// It has a record, and is to be submitted again.
    Owed,
}

enum Done {
    Launched(AllocId, Launched),
    Polled(Option<Polled>),
    /// With the order, if it was carried out.
    Cancelled(AllocId, Option<Order>),
    /// The records whose directories are gone, and whether those were all that were tried.
    Cleaned(Vec<AllocId>, bool),
    Swept(Swept),
}

struct DispatchLoop {
    link: Link,
    store: Store,
    /// Of the names of this installation's jobs.
    prefix: String,
    tracked: HashMap<AllocId, Tracked>,
    tasks: JoinSet<Done>,
    /// For the next commit.
    changes: Changes,
    edited: BTreeMap<AllocId, Dispatch>,
    /// For after that commit.
    chores: Chores,
    launcher: Launcher,
    cancels: Cancels,
    sweeps: Sweeps,
    /// Each is `None` while one is under way.
    next_poll: Option<Instant>,
    next_clean: Option<Instant>,
    /// `None` while nothing has changed.
    next_scan: Option<Instant>,
    last_scan: Instant,
    last_listing: Option<Instant>,
}

pub(crate) async fn lead(cluster: Arc<Cluster>, leader: Arc<dyn DispatcherHandle>) {
    let Ok(store) = Store::connect(leader.clone(), &cluster.config.name).await else {
        return;
    };
    {
        let mut known = cluster.known();
        known.troubles.clear();
        known.mhz_per_core = store.state().queues().settings.mhz_per_core;
    }
    let (now, sampled) = (Instant::now(), Notify::new());
    let mut dispatch_loop = DispatchLoop {
        prefix: directory::prefix(&store.system().installation),
        tracked: HashMap::new(),
        tasks: JoinSet::new(),
        changes: Changes::default(),
        edited: BTreeMap::new(),
        chores: Chores::default(),
        launcher: Launcher::default(),
        cancels: Cancels::default(),
        next_poll: Some(now),
        next_clean: Some(now),
        sweeps: Sweeps::new(now),
        next_scan: Some(now),
        last_scan: now,
        last_listing: None,
        link: Link::new(cluster, leader),
        store: store.clone(),
    };
    let link = dispatch_loop.link.clone();
    tokio::select! {
        () = sampling::keep_sampling(&link, &store, &sampled) => {}
        _ = dispatch_loop.run(&sampled) => {}
    }
}

impl Tracked {
    fn new(job: JobKey, slots: u64, submission: Submission) -> Self {
        Self {
            job,
            slots,
            submission,
            may_exist: submission == Submission::Made,
            awaiting_files_since: None,
            live: Vec::new(),
            cancelling: Cancelling::default(),
            exclusions: Exclusions::default(),
            lane: None,
        }
    }
}

impl DispatchLoop {
    /// Ends when this server no longer leads.
    async fn run(&mut self, sampled: &Notify) -> Result<(), CommitError> {
        self.track_records();
        loop {
            let now = Instant::now();
            if self.next_scan.take_if(|due| *due <= now).is_some() {
                self.scan();
            }
            // Submitting needs no commit of this loop's. A cancel or an exclusion needs its intent to be stored.
            self.launch(now);
            self.commit().await?;
            self.send_cancels();
            self.do_chores();
            if self.next_poll.take_if(|due| *due <= now).is_some() {
                self.start_poll(now);
            }
            let times = [
                self.next_scan,
                self.next_poll,
                self.launcher.next_retry(now),
            ];
            let wake = times.into_iter().flatten().min();
            let wake = wake.unwrap_or(now + self.link.config().poll_interval);
            tokio::select! {
                () = self.store.changed() => self.scan_soon(),
                () = sampled.notified() => self.scan_soon(),
                () = tokio::time::sleep_until(wake.into()) => {}
                Some(first) = self.tasks.join_next() => {
                    let mut next = Some(first);
                    while let Some(done) = next {
                        match done {
                            Ok(done) => self.take(done),
                            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                            Err(_) => return Ok(()),
                        }
                        next = self.tasks.try_join_next();
                    }
                }
            }
        }
    }

    fn take(&mut self, done: Done) {
        match done {
            Done::Launched(id, launched) => self.take_launch(id, launched),
            Done::Polled(polled) => self.take_poll(polled),
            Done::Cancelled(id, order) => self.take_cancel(id, order),
            Done::Cleaned(closed, were_all) => self.take_clean(closed, were_all),
            Done::Swept(swept) => self.take_sweep(swept),
        }
    }

    /// Begins to watch the dispatches that have not ended, and that this loop did not open itself.
    fn track_records(&mut self) {
        for stored in self.store.records() {
            let record = self.edited.get(&stored.id).unwrap_or(&stored);
            if record.phase != Phase::Ended {
                let slots = record.notes.get(SLOTS).and_then(|slots| slots.parse().ok());
                let tracked =
                    || Tracked::new(record.job.clone(), slots.unwrap_or(0), Submission::Made);
                self.tracked.entry(record.id).or_insert_with(tracked);
            }
        }
    }

    fn scan_soon(&mut self) {
        self.next_scan.get_or_insert(self.last_scan + MIN_SCAN_GAP);
    }

    /// Finds what the state now asks for.
    fn scan(&mut self) {
        let mhz_per_core = self.store.state().queues().settings.mhz_per_core;
        self.link.cluster.known().mhz_per_core = mhz_per_core;
        let (records, mut spent) = (self.store.records(), Vec::new());
        for record in &records {
            match self.store.due(record) {
                Due::Cancel { .. } => self.cancel(record.id),
                Due::CleanUp => spent.push(record.clone()),
                Due::Withdraw => self.withdraw_unsubmitted(record.id),
                Due::Follow | Due::Keep => {}
            }
        }
        self.start_clean(spent, &records);
        self.forget_troubles(&records);
        self.line_up();
        self.last_scan = Instant::now();
    }

    /// What is no longer being tried cannot succeed, and is no trouble either.
    fn forget_troubles(&self, records: &[Arc<Dispatch>]) {
        let live = || records.iter().filter(|it| it.phase != Phase::Ended);
        self.link.cluster.known().troubles.retain(|doing, _| {
            match (doing.strip_prefix(SUBMITTING), doing.strip_prefix(WATCHING)) {
                (Some(user), _) => live().any(|it| it.user == user && it.job_id.is_none()),
                (_, Some(user)) => live().any(|it| it.user == user),
                _ => true,
            }
        });
    }

    /// As it will be after the next commit.
    fn record(&self, id: AllocId) -> Option<Dispatch> {
        let stored = || Some(Dispatch::clone(self.store.state().dispatches().of(id)?));
        self.edited.get(&id).cloned().or_else(stored)
    }

    async fn commit(&mut self) -> Result<(), CommitError> {
        let mut changes = std::mem::take(&mut self.changes);
        changes
            .records
            .extend(std::mem::take(&mut self.edited).into_values());
        let counts = [
            changes.records.len(),
            changes.interruptions.len(),
            changes.reports.len(),
            changes.closed.len(),
        ];
        if counts == [0; 4] {
            return Ok(());
        }
        loop {
            match self.store.commit(changes.clone()).await {
                // Such as while some server is too old for this kind of entry.
                Err(CommitError::Refused(why)) => {
                    self.link.cluster.note_trouble("committing", why);
                    tokio::time::sleep(self.link.config().poll_interval).await;
                }
                outcome => {
                    self.link.cluster.note_success("committing");
                    return outcome;
                }
            }
        }
    }
}

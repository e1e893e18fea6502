//! The allocations that have not ended: which row each counts in, and what was last read of its tasks.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use muster_model::allocation::Allocation;
use muster_model::id::AllocId;

use super::rows::{GroupName, Rows, Shown};
use crate::lock;
use crate::process::{Exit, Process, Usage};

/// A batch job with a single copy and no parent gets a name only once it has lasted this long.
const TIME_TO_BE_NAMED: Duration = Duration::from_mins(1);
const DIRECTORY_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Setbacks {
    pub(crate) restarts: u64,
    pub(crate) failures: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct CheckCounts {
    pub(crate) passing: usize,
    pub(crate) failing: usize,
}

#[derive(Clone)]
pub(super) struct Run {
    process: Arc<dyn Process>,
    /// The CPU time and the throttled time that its row has got. `None` until the first reading of a run that an
    /// earlier agent started, whose past would otherwise show as a burst.
    counted: Option<(Duration, Duration)>,
    pub(super) usage: Usage,
    is_being_read: bool,
    is_stale: bool,
}

#[derive(Clone)]
pub(super) struct Live {
    pub(super) allocation: Allocation,
    pub(super) row: GroupName,
    since: Instant,
    /// By task.
    pub(super) runs: BTreeMap<String, Run>,
    pub(super) checks: CheckCounts,
    /// The bytes in its directory, and when they were added up.
    pub(super) directory: Option<(u64, Instant)>,
}

fn task_names(allocation: &Allocation) -> Vec<&str> {
    allocation
        .group()
        .tasks
        .iter()
        .map(|task| task.name.as_str())
        .collect()
}

/// `None` if the allocation has to count in the common row for now.
fn own_row(
    allocation: &Allocation,
    age: Duration,
    rows: &mut Rows,
    now: Instant,
) -> Option<GroupName> {
    let job = allocation.job();
    let is_single = job.job_type().is_batch()
        && job.parent_id().is_empty()
        && job.array.is_none()
        && allocation.group().count() <= 1;
    if is_single && age < TIME_TO_BE_NAMED {
        return None;
    }
    Some(GroupName::of(allocation)).filter(|name| rows.has_room(name, &task_names(allocation), now))
}

impl Live {
    fn new(allocation: &Allocation, rows: &mut Rows, now: Instant) -> Self {
        let row = own_row(allocation, Duration::ZERO, rows, now)
            .unwrap_or_else(|| GroupName::common(allocation));
        rows.hold(&row, &task_names(allocation));
        Self {
            allocation: allocation.clone(),
            row,
            since: now,
            runs: BTreeMap::new(),
            checks: CheckCounts::default(),
            directory: None,
        }
    }

    /// What has been counted in the common row stays there, so sums remain right.
    fn name_if_due(&mut self, rows: &mut Rows, now: Instant) {
        if self.row.is_common()
            && let Some(own) = own_row(&self.allocation, now - self.since, rows, now)
        {
            let tasks = task_names(&self.allocation);
            rows.release(&self.row, &tasks, now);
            rows.hold(&own, &tasks);
            self.row = own;
        }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    rows: Rows,
    live: HashMap<AllocId, Live>,
}

/// A copy, so that no runner waits while a scrape is put together.
pub(super) struct Snapshot {
    pub(super) groups: Vec<Shown>,
    pub(super) live: Vec<Live>,
}

impl Snapshot {
    pub(super) fn stale_readings(&self) -> usize {
        let runs = self.live.iter().flat_map(|live| live.runs.values());
        runs.filter(|run| run.is_stale).count()
    }
}

impl Ledger {
    /// The runs to read now: all but those whose last reading has not come back.
    pub(super) fn begin_readings(&mut self) -> Vec<(AllocId, String, Arc<dyn Process>)> {
        let (mut due, now) = (Vec::new(), Instant::now());
        for (id, live) in &mut self.live {
            live.name_if_due(&mut self.rows, now);
            for (task, run) in live.runs.iter_mut().filter(|(_, run)| !run.is_being_read) {
                (run.is_being_read, run.is_stale) = (true, true);
                due.push((*id, task.clone(), run.process.clone()));
            }
        }
        due
    }

    pub(super) fn note_reading(
        &mut self,
        id: AllocId,
        task: &str,
        process: &Arc<dyn Process>,
        usage: Usage,
    ) {
        let Some(live) = self.live.get_mut(&id) else {
            return;
        };
        let Some(run) = live
            .runs
            .get_mut(task)
            .filter(|run| Arc::ptr_eq(&run.process, process))
        else {
            return;
        };
        run.is_being_read = false;
        let cpu = usage.user + usage.system;
        // A driver that could not measure answers with zeros.
        if cpu.is_zero() && usage.resident == 0 && usage.charged == 0 {
            return;
        }
        let (old_cpu, old_throttled) = run.counted.unwrap_or((cpu, usage.throttled));
        self.rows.count(&live.row, task, |totals| {
            totals.cpu += cpu.saturating_sub(old_cpu);
            totals.throttled += usage.throttled.saturating_sub(old_throttled);
        });
        // Without a cgroup, a sum over processes falls when an orphan among them ends.
        run.counted = Some((cpu.max(old_cpu), usage.throttled.max(old_throttled)));
        (run.usage, run.is_stale) = (usage, false);
    }

    pub(super) fn directories_due(&self, now: Instant) -> Vec<AllocId> {
        let is_due = |live: &Live| {
            live.directory
                .is_none_or(|(_, time)| now - time >= DIRECTORY_INTERVAL)
        };
        self.live
            .iter()
            .filter(|(_, live)| is_due(live))
            .map(|(id, _)| *id)
            .collect()
    }

    pub(super) fn note_directory(&mut self, id: AllocId, bytes: u64, now: Instant) {
        if let Some(live) = self.live.get_mut(&id) {
            live.directory = Some((bytes, now));
        }
    }

    pub(super) fn snapshot(&mut self, now: Instant) -> Snapshot {
        Snapshot {
            groups: self.rows.show(now),
            live: self.live.values().cloned().collect(),
        }
    }
}

/// How a runner has its allocation counted. The allocation enters the ledger with its first event, so one that
/// had ended before the agent started never does.
pub(crate) struct Account {
    ledger: Arc<Mutex<Ledger>>,
    allocation: Allocation,
    checks: CheckCounts,
}

impl Account {
    pub(super) fn new(ledger: Arc<Mutex<Ledger>>, allocation: Allocation) -> Self {
        Self {
            ledger,
            allocation,
            checks: CheckCounts::default(),
        }
    }

    fn update(&self, change: impl FnOnce(&mut Live, &mut Rows)) {
        let (Ledger { rows, live }, now) = (&mut *lock(&self.ledger), Instant::now());
        let live = live
            .entry(self.allocation.id())
            .or_insert_with(|| Live::new(&self.allocation, rows, now));
        live.name_if_due(rows, now);
        change(live, rows);
    }

    /// A run that `is_recovered` was started by an earlier agent.
    pub(crate) fn started(&self, task: &str, process: Arc<dyn Process>, is_recovered: bool) {
        self.update(|live, rows| {
            rows.count(&live.row, task, |totals| {
                totals.starts += u64::from(!is_recovered)
            });
            let run = Run {
                process,
                counted: (!is_recovered).then(Default::default),
                usage: Usage::default(),
                is_being_read: false,
                is_stale: false,
            };
            live.runs.insert(task.into(), run);
        });
    }

    pub(crate) fn exited(&self, task: &str, exit: Option<Exit>) {
        self.update(|live, rows| {
            let counted = live.runs.remove(task).and_then(|run| run.counted);
            rows.count(&live.row, task, |totals| {
                totals.oom_kills += u64::from(exit.is_some_and(|exit| exit.oom_killed));
                if let Some((consumed, (cpu, _))) = exit.and_then(|exit| exit.consumed).zip(counted)
                {
                    totals.cpu += consumed.cpu_time.to_duration().saturating_sub(cpu);
                }
            });
        });
    }

    pub(crate) fn count(&self, task: &str, setbacks: Setbacks) {
        if setbacks == Setbacks::default() {
            return;
        }
        self.update(|live, rows| {
            rows.count(&live.row, task, |totals| {
                totals.restarts += setbacks.restarts;
                totals.failures += setbacks.failures;
            });
        });
    }

    pub(crate) fn set_checks(&mut self, checks: CheckCounts) {
        if std::mem::replace(&mut self.checks, checks) != checks {
            self.update(|live, _| live.checks = checks);
        }
    }

    pub(crate) fn check_failed(&self) {
        self.update(|live, rows| rows.count_check_failure(&live.row));
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut ledger = lock(&self.ledger);
        if let Some(live) = ledger.live.remove(&self.allocation.id()) {
            ledger
                .rows
                .release(&live.row, &task_names(&live.allocation), Instant::now());
        }
    }
}

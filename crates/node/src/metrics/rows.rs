//! The counters of tasks, under a bounded number of names.
//!
//! The copies of a task on this node share a row. It outlives them, so that their end is scraped and their
//! replacements carry its counters on. Work that gets no row of its own is counted in a common one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use muster_model::allocation::Allocation;

/// For services, and as many again for batch work, which therefore cannot crowd them out.
const MAX_TASKS: usize = 200;
/// How long a row stays after its last allocation has ended. This also bounds how fast new names can appear.
const RETENTION: Duration = Duration::from_mins(15);
const MAX_LABEL_BYTES: usize = 128;
const OTHER: &str = "(other)";

pub(super) fn label(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LABEL_BYTES)]
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GroupName {
    pub(super) kind: &'static str,
    pub(super) namespace: String,
    pub(super) job: String,
    pub(super) group: String,
}

impl GroupName {
    /// A periodic or dispatched job goes by its parent's name, since its own is never used again.
    pub(super) fn of(allocation: &Allocation) -> Self {
        let job = allocation.job();
        let id = Some(job.parent_id())
            .filter(|id| !id.is_empty())
            .unwrap_or(job.id());
        Self {
            kind: kind(allocation),
            namespace: label(job.namespace()).into(),
            job: label(id).into(),
            group: label(allocation.group().name()).into(),
        }
    }

    pub(super) fn common(allocation: &Allocation) -> Self {
        Self {
            kind: kind(allocation),
            namespace: OTHER.into(),
            job: OTHER.into(),
            group: OTHER.into(),
        }
    }

    pub(super) fn is_common(&self) -> bool {
        self.namespace == OTHER
    }

    /// The name under which a task of this group is counted.
    pub(super) fn task<'a>(&self, name: &'a str) -> &'a str {
        if self.is_common() { OTHER } else { label(name) }
    }
}

fn kind(allocation: &Allocation) -> &'static str {
    if allocation.job().job_type().is_batch() {
        "batch"
    } else {
        "service"
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) cpu: Duration,
    pub(super) throttled: Duration,
    pub(super) starts: u64,
    pub(super) restarts: u64,
    pub(super) failures: u64,
    pub(super) oom_kills: u64,
}

#[derive(Default)]
struct TaskRow {
    totals: Totals,
    /// Allocations that count here and have not ended.
    holders: usize,
    released: Option<Instant>,
    was_shown: bool,
}

#[derive(Default)]
struct GroupRow {
    check_failures: u64,
    was_shown: bool,
    tasks: BTreeMap<String, TaskRow>,
}

/// A group's counters, as one scrape shows them.
pub(super) struct Shown {
    pub(super) name: GroupName,
    pub(super) check_failures: u64,
    pub(super) tasks: Vec<(String, Totals)>,
}

#[derive(Default)]
pub(super) struct Rows {
    groups: BTreeMap<GroupName, GroupRow>,
    last_shown: Option<Instant>,
}

impl Rows {
    /// Whether there are rows for these tasks, or room to make them.
    pub(super) fn has_room(&mut self, name: &GroupName, tasks: &[&str], now: Instant) -> bool {
        let has_row = |task: &str| {
            self.groups
                .get(name)
                .is_some_and(|group| group.tasks.contains_key(name.task(task)))
        };
        if tasks.iter().all(|task| has_row(task)) {
            return true;
        }
        self.expire(now);
        let own = self.groups.get(name);
        let missing = tasks
            .iter()
            .filter(|task| own.is_none_or(|group| !group.tasks.contains_key(name.task(task))));
        let rivals = self
            .groups
            .iter()
            .filter(|(other, _)| other.kind == name.kind && !other.is_common());
        rivals.map(|(_, group)| group.tasks.len()).sum::<usize>() + missing.count() <= MAX_TASKS
    }

    pub(super) fn hold(&mut self, name: &GroupName, tasks: &[&str]) {
        let group = self.groups.entry(name.clone()).or_default();
        for task in tasks {
            group
                .tasks
                .entry(name.task(task).into())
                .or_default()
                .holders += 1;
        }
    }

    pub(super) fn release(&mut self, name: &GroupName, tasks: &[&str], now: Instant) {
        for task in tasks {
            if let Some(row) = self.task_row(name, task) {
                row.holders -= 1;
                row.released = Some(now);
            }
        }
    }

    fn task_row(&mut self, name: &GroupName, task: &str) -> Option<&mut TaskRow> {
        self.groups.get_mut(name)?.tasks.get_mut(name.task(task))
    }

    pub(super) fn count(&mut self, name: &GroupName, task: &str, change: impl FnOnce(&mut Totals)) {
        if let Some(row) = self.task_row(name, task) {
            change(&mut row.totals);
        }
    }

    pub(super) fn count_check_failure(&mut self, name: &GroupName) {
        if let Some(group) = self.groups.get_mut(name) {
            group.check_failures += 1;
        }
    }

    fn expire(&mut self, now: Instant) {
        self.groups.retain(|name, group| {
            let is_recent = |row: &TaskRow| row.released.is_some_and(|time| now - time < RETENTION);
            group
                .tasks
                .retain(|_, row| name.is_common() || row.holders > 0 || is_recent(row));
            !group.tasks.is_empty()
        });
    }

    /// A row that has appeared since the last scrape is shown as zero once. Prometheus counts only what a series
    /// rises by, and would otherwise miss a task that started and was killed between two scrapes.
    pub(super) fn show(&mut self, now: Instant) -> Vec<Shown> {
        self.expire(now);
        let is_watched = self
            .last_shown
            .replace(now)
            .is_some_and(|time| now - time < RETENTION);
        let is_new = |was_shown: &mut bool| !std::mem::replace(was_shown, true) && is_watched;
        let show = |(name, group): (&GroupName, &mut GroupRow)| Shown {
            name: name.clone(),
            check_failures: if is_new(&mut group.was_shown) {
                0
            } else {
                group.check_failures
            },
            tasks: (group.tasks.iter_mut())
                .map(|(task, row)| {
                    (
                        task.clone(),
                        if is_new(&mut row.was_shown) {
                            Totals::default()
                        } else {
                            row.totals
                        },
                    )
                })
                .collect(),
        };
        self.groups.iter_mut().map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(kind: &'static str, job: usize) -> GroupName {
        GroupName {
            kind,
            namespace: "default".into(),
            job: job.to_string(),
            group: "g".into(),
        }
    }

    #[test]
    fn names_come_no_faster_than_rows_expire_and_batch_work_leaves_room_for_services() {
        let (mut rows, began, mut named) = (Rows::default(), Instant::now(), 0);
        let lasting = name("batch", usize::MAX);
        rows.hold(&lasting, &["t"]);
        // A new job each second, for an hour.
        for second in 0..3600 {
            let (name, now) = (
                name("batch", second),
                began + Duration::from_secs(second as u64),
            );
            if rows.has_room(&name, &["t"], now) {
                rows.hold(&name, &["t"]);
                rows.release(&name, &["t"], now);
                named += 1;
            }
            assert!(rows.groups.len() <= MAX_TASKS);
        }
        assert_eq!(named, 4 * (MAX_TASKS - 1));
        let end = began + Duration::from_secs(3599);
        assert!(!rows.has_room(&name("batch", 9999), &["t"], end));
        assert!(rows.has_room(&name("service", 0), &["t"], end));
        let left = rows.show(end + RETENTION);
        assert!(left.len() == 1 && left[0].name == lasting);
    }

    #[test]
    fn a_row_that_appears_between_scrapes_starts_from_zero() {
        let (mut rows, now) = (Rows::default(), Instant::now());
        let kill = |rows: &mut Rows, job| {
            let name = name("service", job);
            rows.hold(&name, &["t"]);
            rows.count(&name, "t", |totals| totals.oom_kills += 1);
            rows.release(&name, &["t"], now);
        };
        let kills = |rows: &mut Rows| -> Vec<_> {
            rows.show(now)
                .iter()
                .map(|group| group.tasks[0].1.oom_kills)
                .collect()
        };
        kill(&mut rows, 1);
        assert_eq!(kills(&mut rows), [1]);
        kill(&mut rows, 2);
        assert_eq!(kills(&mut rows), [1, 0]);
        assert_eq!(kills(&mut rows), [1, 1]);
    }
}

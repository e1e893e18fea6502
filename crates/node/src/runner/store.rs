//! What the node keeps on disk about one allocation.
//!
//! Most of these files need only outlast the agent, as a power cut ends the tasks as well. Three facts
//! must survive it, and are synced: a task's exit, the intent to install a disk, and the group's network.

use std::path::Path;
use std::sync::Arc;

use muster_model::allocation::{Allocation, HandOver, Template};
use muster_model::id::AllocId;
use muster_model::job::packed::Packed;
use muster_model::service::Instance;

use serde::{Deserialize, Serialize};

use super::health::HealthTracker;
use super::lifecycle::Records;
use super::record::TaskRecord;
use crate::clock::{Clock, Uptime};
use crate::disk::DiskOrigin;
use crate::files::{self, Durability, FileError, PRIVATE};
use crate::record_dir::RecordDir;
use crate::reserved;

const ALLOCATION: &str = "allocation";
const PROGRESS: &str = "progress";

/// How much a record may grow for each task while the disk is full. A task's events take about half of this.
const SPARE_BYTES_PER_TASK: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    /// The machine's boot in which this was written.
    pub(super) boot: Option<String>,
    /// When this last changed. `None` in the first format, whose timers went by the wall clock.
    pub(super) written: Option<Uptime>,
    pub(super) tasks: Records,
    /// The directories are there.
    pub(super) built: bool,
    /// All is done but starting the tasks.
    pub(super) prepared: bool,
    pub(super) hand_over: HandOver,
    /// Set while an inherited disk is being put in place.
    pub(super) installing: Option<DiskOrigin>,
    pub(super) services: Vec<Instance>,
    /// Set once the allocation is ending: when its tasks may be stopped.
    pub(super) teardown: Option<Uptime>,
    /// When contact with the servers was lost, so that a new agent does not count from its own start.
    pub(super) cut_off_since: Option<Uptime>,
    /// When it began to put off its stop for its successor's sake.
    pub(super) lingering_since: Option<Uptime>,
    #[serde(rename = "trial")]
    pub(super) health: HealthTracker,
}

impl Progress {
    pub(super) fn record(&mut self, task: &str, clock: &dyn Clock) -> &mut TaskRecord {
        let record = self.tasks.entry(task.into());
        record.or_insert_with(|| TaskRecord::received(clock))
    }

    /// Puts the timers of a record from disk in terms of this boot's clock.
    pub(super) fn rebase_timers(&mut self, rebooted: bool, clock: &dyn Clock) {
        let shift = match self.written {
            None => {
                for task in self.tasks.values_mut() {
                    task.running_since = task.state.started.map(|time| Uptime(time.0));
                }
                clock.uptime() - Uptime(clock.wall().0)
            }
            // Only the wall clock could say how long the machine was off, so that time does not count.
            Some(written) if rebooted => Uptime(0) - written,
            Some(_) => return,
        };
        if rebooted {
            // Its tasks start afresh, and so does their time to become healthy.
            self.health.since = None;
        }
        let own = [
            &mut self.teardown,
            &mut self.cut_off_since,
            &mut self.lingering_since,
            &mut self.health.since,
        ];
        let of_tasks = self.tasks.values_mut().flat_map(TaskRecord::timers);
        for timer in own.into_iter().flatten().chain(of_tasks) {
            *timer = *timer + shift;
        }
    }
}

#[derive(Clone)]
pub(crate) struct Store {
    pub(super) dir: RecordDir,
}

impl Store {
    pub(crate) fn new(state_dir: &Path, id: AllocId) -> Self {
        Self {
            dir: RecordDir::new(state_dir, id),
        }
    }

    pub(crate) fn allocation(&self) -> Result<Option<Allocation>, FileError> {
        let stored: Option<Allocation<Template<Packed>>> =
            files::load(&self.dir.path().join(ALLOCATION))?;
        Ok(stored.map(|stored| {
            stored.with_template(Arc::new(
                stored.template.with_job(stored.template.job.0.clone()),
            ))
        }))
    }

    pub(crate) fn save_allocation(&self, allocation: &Allocation) -> Result<(), FileError> {
        files::create_dir(self.dir.path(), PRIVATE)?;
        let stored = allocation.with_template(
            allocation
                .template
                .with_job(Packed(allocation.job().clone())),
        );
        let spare = SPARE_BYTES_PER_TASK * allocation.group().tasks.len();
        reserved::save(
            &self.dir.path().join(ALLOCATION),
            &stored,
            spare,
            Durability::Process,
        )
    }

    pub(super) fn progress(&self) -> Result<Option<Progress>, FileError> {
        files::load(&self.dir.path().join(PROGRESS))
    }

    pub(super) fn save_progress(&self, progress: &Progress) -> Result<(), FileError> {
        self.save(progress, Durability::Process)
    }

    /// For what has to be finished even after a power cut.
    pub(super) fn save_intent(&self, progress: &Progress) -> Result<(), FileError> {
        self.save(progress, Durability::PowerLoss)
    }

    fn save(&self, progress: &Progress, durability: Durability) -> Result<(), FileError> {
        let spare = SPARE_BYTES_PER_TASK * progress.tasks.len();
        reserved::save(&self.dir.path().join(PROGRESS), progress, spare, durability)
    }
}

#[cfg(test)]
mod tests {
    use muster_model::time::{Span, Timestamp};

    use super::*;
    use crate::clock::tests::ManualClock;

    #[test]
    fn a_timer_from_the_first_format_or_another_boot_keeps_what_was_left_of_it() {
        let (left, clock) = (Span::hours(1), ManualClock::default());
        clock.advance(Span::hours(5));
        clock.set_wall(Timestamp(0) + Span::hours(400_000));
        let by_the_wall_clock = (None, Uptime((clock.wall() + left).0), clock.uptime());
        let long_up = Uptime(0) + Span::hours(9000);
        let before_a_reboot = (Some(long_up), long_up + left, Uptime(0));
        for (written, teardown, origin) in [by_the_wall_clock, before_a_reboot] {
            let mut progress = Progress {
                written,
                teardown: Some(teardown),
                ..Progress::default()
            };
            progress.rebase_timers(written.is_some(), &clock);
            assert_eq!(progress.teardown, Some(origin + left));
        }
    }
}

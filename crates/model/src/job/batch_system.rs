//! What a job says to a batch system, and about overflowing to another pool. Nomad's command line
//! rejects blocks that it does not know, so `meta` keys say the same. A block wins over its key.

use super::Job;
use super::schema::blocks;
use crate::time::Span;

pub(super) const OPTIONS_KEY: &str = "muster_hpc_options";
pub(super) const PROJECT_KEY: &str = "muster_hpc_project";
pub(super) const GPU_TYPE_KEY: &str = "muster_hpc_gpu_type";
pub(super) const MAX_SLOTS_KEY: &str = "muster_hpc_max_slots";
pub(super) const WEIGHT_KEY: &str = "muster_hpc_weight";
pub(super) const OVERFLOW_POOL_KEY: &str = "muster_overflow_pool";
pub(super) const OVERFLOW_AFTER_KEY: &str = "muster_overflow_after";

blocks! {
    /// Without effect on muster's own nodes. Read it through the job's `hpc_` methods.
    pub struct Hpc {
        options: Vec<String> = "Options",
        project: String = "Project",
        gpu_type: String = "GPUType",
        max_slots: Option<i64> = "MaxSlots",
        weight: Option<i64> = "Weight",
    }

    /// Read it through [`Job::overflow_pool`] and [`Job::overflow_after`].
    pub struct Overflow {
        pool: String = "Pool",
        after: Option<Span> = "After",
    }
}

impl Job {
    /// For `sbatch` or `qsub`. In `meta`, one on each line.
    pub fn hpc_options(&self) -> Vec<&str> {
        match self.hpc.as_ref().filter(|it| !it.options.is_empty()) {
            Some(hpc) => hpc.options.iter().map(String::as_str).collect(),
            None => {
                let lines = self.said(OPTIONS_KEY).into_iter().flat_map(str::lines);
                lines.map(str::trim).filter(|it| !it.is_empty()).collect()
            }
        }
    }

    pub fn hpc_project(&self) -> Option<&str> {
        self.text_or_said(self.hpc.as_ref().map(|it| &it.project), PROJECT_KEY)
    }

    pub fn hpc_gpu_type(&self) -> Option<&str> {
        self.text_or_said(self.hpc.as_ref().map(|it| &it.gpu_type), GPU_TYPE_KEY)
    }

    /// The most slots that the job has in the batch system at once.
    pub fn hpc_max_slots(&self) -> Option<u32> {
        self.count_or_said(self.hpc.as_ref().and_then(|it| it.max_slots), MAX_SLOTS_KEY)
    }

    /// Its share of the launches, while several jobs have work to submit.
    pub fn hpc_weight(&self) -> u32 {
        let given = self.hpc.as_ref().and_then(|it| it.weight);
        self.count_or_said(given, WEIGHT_KEY).unwrap_or(1)
    }

    pub fn overflow_pool(&self) -> Option<&str> {
        self.text_or_said(self.overflow.as_ref().map(|it| &it.pool), OVERFLOW_POOL_KEY)
    }

    /// How long work waits for room in its own pool before it may overflow.
    pub fn overflow_after(&self) -> Span {
        let given = self.overflow.as_ref().and_then(|it| it.after);
        let said = || self.said(OVERFLOW_AFTER_KEY)?.parse().ok();
        given.or_else(said).unwrap_or_default()
    }

    pub fn asks_for_gpus(&self) -> bool {
        let tasks = self.groups.iter().flat_map(|group| &group.tasks);
        let mut devices = tasks.flat_map(|task| &task.resources().devices);
        devices.any(|device| device.is_for_gpus())
    }

    pub(super) fn said(&self, key: &str) -> Option<&str> {
        Some(self.meta.get(key)?.trim()).filter(|text| !text.is_empty())
    }

    fn text_or_said<'a>(&'a self, given: Option<&'a String>, key: &str) -> Option<&'a str> {
        let given = given.map(String::as_str).filter(|text| !text.is_empty());
        given.or_else(|| self.said(key))
    }

    fn count_or_said(&self, given: Option<i64>, key: &str) -> Option<u32> {
        match given {
            Some(count) => count.try_into().ok(),
            None => self.said(key)?.parse().ok(),
        }
    }
}

//! Keeping track of what each job still waits for. A dependency is struck off when it succeeds,
//! so it does no harm that it is collected later.

use muster_model::evaluation::Trigger;
use muster_model::id::JobKey;

use super::Transaction;
use crate::dependencies::Fate;
use crate::{JobRecord, JobStatus};

impl Transaction<'_> {
    /// For a new version. A job that is under way is held only by what it has yet to see succeed.
    pub(super) fn take_dependencies(&self, record: &mut JobRecord, old: Option<&JobRecord>) {
        let job = record.job().clone();
        let old = old.filter(|old| old.status != JobStatus::Dead);
        let earlier = old.map(|old| old.job().dependencies()).unwrap_or_default();
        (record.awaits, record.failure) = Default::default();
        for id in job.dependencies() {
            let is_met = old.is_some_and(|old| {
                !old.awaits.contains(id) && (old.live > 0 || earlier.contains(id))
            });
            if is_met || job.is_stopped() || record.is_parent() {
                continue;
            }
            let dependency = self.state.job(&JobKey::new(job.namespace(), id));
            match dependency.map_or(Fate::Open, |it| self.state.fate(it)) {
                Fate::Open => drop(record.awaits.insert(id.to_owned())),
                Fate::Succeeded => (),
                Fate::Failed(how) => return fail(record, id, how),
            }
        }
    }

    /// For a job that has just ended, been purged or turned out to have no end.
    pub(super) fn tell_dependents(&mut self, key: &JobKey) {
        let dependents = self.state.dependents_of(key);
        if dependents.is_empty() {
            return;
        }
        let ended = self.state.job(key);
        let fate = ended.map_or(Fate::Failed("was purged"), |it| self.state.fate(it));
        let index = self.index;
        for dependent in &dependents {
            let Some(record) = self.job_mut(dependent) else {
                continue;
            };
            match fate {
                Fate::Failed(how) => fail(record, key.id(), how),
                Fate::Succeeded | Fate::Open => drop(record.awaits.remove(key.id())),
            }
            (record.modify_index, record.fence) = (index, index);
            let job = record.job().clone();
            self.evaluate(dependent, &job, Trigger::Dependency, |_| ());
        }
    }
}

fn fail(record: &mut JobRecord, dependency: &str, how: &str) {
    record.awaits.clear();
    record.failure = Some(format!("its dependency {dependency:?} {how}"));
}

//! The order in which a group's tasks start and stop.

use std::collections::BTreeMap;

use muster_model::job::{Hook as LifecycleHook, Task, TaskGroup};
use muster_model::task_state::TaskEvent;

use super::events;
use super::record::TaskRecord;

pub(super) type Records = BTreeMap<String, TaskRecord>;

/// A group's tasks, each with what has become of it.
#[derive(Clone, Copy)]
pub(super) struct Tasks<'a>(pub(super) &'a TaskGroup, pub(super) &'a Records);

pub(super) fn is_poststop(task: &Task) -> bool {
    task.hook() == Some(LifecycleHook::Poststop)
}

impl<'a> Tasks<'a> {
    /// Without the poststop tasks, which take no part in the group's life.
    pub(super) fn working(self) -> impl Iterator<Item = (&'a Task, &'a TaskRecord)> {
        let working = self.0.tasks.iter().filter(|task| !is_poststop(task));
        working.filter_map(|task| Some((task, self.1.get(&task.name)?)))
    }

    fn at(self, hook: Option<LifecycleHook>) -> impl Iterator<Item = (&'a Task, &'a TaskRecord)> {
        self.working().filter(move |(task, _)| task.hook() == hook)
    }

    pub(super) fn may_start(self, task: &Task) -> bool {
        match task.hook() {
            Some(LifecycleHook::Prestart) => true,
            None => self
                .at(Some(LifecycleHook::Prestart))
                .all(|(other, record)| {
                    record.had_turn
                        && !record.state.failed
                        && (other.is_sidecar() || record.is_dead())
                }),
            Some(LifecycleHook::Poststart) => self.at(None).all(|(_, record)| record.had_turn),
            Some(LifecycleHook::Poststop) => self.working().all(|(_, record)| record.is_dead()),
        }
    }

    /// The leader goes first and sidecars last, so that they can serve the others to the end.
    pub(super) fn may_stop(self, task: &Task) -> bool {
        let rank = |task: &Task| (!task.leader, task.is_sidecar());
        self.working()
            .all(|(other, record)| rank(other) >= rank(task) || !record.is_running())
    }

    /// What to tell the remaining tasks, if the end of others means that they must stop.
    pub(super) fn cause_to_stop(self) -> Option<TaskEvent> {
        let dead = || self.working().filter(|(_, record)| record.is_dead());
        if let Some((task, _)) = dead().find(|(_, record)| record.state.failed) {
            return Some(events::sibling_failed(&task.name));
        }
        if dead().any(|(task, _)| task.leader) {
            return Some(events::leader_dead());
        }
        self.working()
            .all(|(task, record)| task.is_sidecar() || record.is_dead())
            .then(events::main_tasks_dead)
    }
}

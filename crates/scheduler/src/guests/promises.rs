//! Placements that are kept from the other system until the runs whose room they take have ended.

use std::sync::Arc;

use muster_model::allocation::Placement;
use muster_model::guest::{Cause, Decision, TaskId};
use muster_model::id::AllocId;

use super::pool::{Charge, End};
use super::{Desk, Stage};

/// It is kept or withdrawn for all its tasks together.
pub(super) struct Promise {
    tasks: Vec<TaskId>,
    /// The runs that have yet to end.
    awaited: Vec<AllocId>,
}

impl Desk<'_> {
    /// Takes note of tasks that the ledger has just charged, and that start together.
    pub(super) fn settle(&mut self, placed: &[(TaskId, &Placement)]) {
        let awaited = placed.iter().flat_map(|(_, row)| &row.origin().waits_for);
        let mut awaited: Vec<_> = awaited.copied().collect();
        awaited.sort_unstable();
        awaited.dedup();
        let promise = (!awaited.is_empty()).then(|| self.pool.next_serial());
        for &(id, row) in placed {
            let slot = self.ledger.fleet.slot(row.node);
            let home = slot.filter(|_| row.node != self.pool.nowhere);
            let home = home.map(|it| Arc::from(&*self.ledger.fleet.node(it).fingerprint.name));
            self.pool.leave_line(id);
            let charge = Charge {
                run: row.id,
                home: home.clone(),
                node: row.node,
                stage: promise.map_or(Stage::Assumed, Stage::Promised),
                end: End::NotAsked,
                evicted: None,
            };
            self.begin_charge(id, charge);
            self.mark(id);
            self.pool.announce(match promise {
                None => placement(id, home),
                Some(_) => Decision::Waits {
                    task: id,
                    cause: Cause::Victims,
                    why: behind_victims(home.as_deref()).into(),
                },
            });
        }
        if let Some(number) = promise {
            for run in &awaited {
                self.pool.awaited.entry(*run).or_default().push(number);
            }
            let tasks = placed.iter().map(|(id, _)| *id).collect();
            (self.pool.promises).insert(number, Promise { tasks, awaited });
        }
    }

    /// Keeps the promises that waited for nothing else.
    pub(super) fn note_end(&mut self, run: AllocId) {
        for number in self.pool.awaited.remove(&run).unwrap_or_default() {
            let Some(promise) = self.pool.promises.get_mut(&number) else {
                continue;
            };
            promise.awaited.retain(|it| *it != run);
            if promise.awaited.is_empty()
                && let Some(promise) = self.pool.promises.remove(&number)
            {
                promise
                    .tasks
                    .into_iter()
                    .for_each(|id| self.keep_promise(id));
            }
        }
    }

    fn keep_promise(&mut self, id: TaskId) {
        if let Some(task) = self.pool.tasks.get_mut(&id)
            && let Some(charge) = &mut task.charge
        {
            charge.stage = Stage::Assumed;
            self.pool
                .answers
                .decisions
                .push(placement(id, charge.home.clone()));
            // The rest of a gang has waited for this.
            let line = task.told.gang.as_ref().map(|_| task.kind.line().clone());
            self.pool.changed.extend(line);
        }
    }

    /// Says whether it had one.
    pub(super) fn withdraw_promise_to(&mut self, id: TaskId) -> bool {
        let number = self.pool.tasks.get(&id).and_then(|task| task.promise());
        number.inspect(|it| self.withdraw(*it)).is_some()
    }

    pub(super) fn withdraw_promises_behind(&mut self, run: AllocId) {
        let numbers = self.pool.awaited.remove(&run).unwrap_or_default();
        numbers.into_iter().for_each(|number| self.withdraw(number));
    }

    fn withdraw(&mut self, number: u64) {
        let Some(promise) = self.pool.promises.remove(&number) else {
            return;
        };
        for run in &promise.awaited {
            if let Some(numbers) = self.pool.awaited.get_mut(run) {
                numbers.retain(|it| *it != number);
            }
        }
        for id in promise.tasks {
            self.release(id);
            self.pool.join_line(id);
        }
    }
}

fn placement(task: TaskId, home: Option<Arc<str>>) -> Decision {
    match home {
        Some(node) => Decision::Placed { task, node },
        None => Decision::Admitted { task },
    }
}

pub(crate) fn behind_victims(node: Option<&str>) -> String {
    let place = node.map_or("in its queue".to_owned(), |it| format!("on {it}"));
    format!("it has room {place}, and starts when those that make way for it have stopped")
}

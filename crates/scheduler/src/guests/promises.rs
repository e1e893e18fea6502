//! Placements that are kept from the other system until the runs whose room they take have ended.

use std::sync::Arc;

use muster_model::allocation::Placement;
use muster_model::guest::{Cause, Decision, TaskId};
use muster_model::id::AllocId;

use super::pool::{Charge, End};
use super::{Desk, Stage};
use crate::ledger::Run;
use crate::place::Need;
use crate::queues::Amounts;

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
            if !promise.awaited.is_empty() {
                continue;
            }
            let tasks = promise.tasks.clone();
            if self.have_room(&tasks) && self.are_within_max(number, tasks[0]) {
                self.pool.promises.remove(&number);
                tasks.into_iter().for_each(|id| self.keep_promise(id));
            } else {
                self.withdraw(number);
            }
        }
    }

    /// Whether promised tasks still fit beside all that really is on their nodes, which may have
    /// grown without the planner's leave.
    fn have_room(&mut self, tasks: &[TaskId]) -> bool {
        let (pool, ledger) = (&*self.pool, &mut *self.ledger);
        let runs = tasks.iter().filter_map(|id| {
            let (task, charge) = (&pool.tasks[id], pool.tasks[id].charge.as_ref()?);
            Some((ledger.find(charge.node, charge.run)?, &task.kind.shape))
        });
        let (runs, mut lifted): (Vec<_>, _) = (runs.collect(), Vec::new());
        let is_promised = |run: &Run| {
            (pool.runs.get(&run.id)).is_some_and(|it| pool.tasks[it].promise().is_some())
        };
        for ((slot, _), _) in &runs {
            ledger.lift(*slot, is_promised, &mut lifted);
        }
        let all_fit = runs.into_iter().all(|((slot, position), shape)| {
            let fits = Need::new(shape.clone(), ledger).fit(ledger, slot).is_ok();
            ledger.set_lifted(slot, position, false);
            fits
        });
        ledger.put_back(&lifted);
        all_fit
    }

    /// The same for the maxes above one of a promise's tasks.
    fn are_within_max(&self, number: u64, task: TaskId) -> bool {
        let queues = &self.ledger.queues;
        let account_of = |id: &TaskId| {
            let charge = self.pool.tasks[id].charge.as_ref()?;
            let (slot, position) = self.ledger.find(charge.node, charge.run)?;
            Some(&self.ledger.runs(slot)[position].account)
        };
        let Some(own) = account_of(&task) else {
            return false;
        };
        queues.lineage(own.leaf).all(|id| {
            let is_within = |used: Amounts| {
                (queues[id].max.set()).all(|(it, max)| own.size[it] == 0 || used[it] <= max)
            };
            let others = self.pool.promises.iter().filter(|(it, _)| **it != number);
            let accounts = others.flat_map(|(_, it)| &it.tasks).filter_map(account_of);
            let inside = accounts.filter(|it| queues.is_within(it.leaf, id));
            let all = queues[id].all.amounts;
            is_within(all) || is_within(inside.fold(all, |used, it| used - it.size))
        })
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

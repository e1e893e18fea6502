//! Batch work that has waited long enough for room in its own pool tries its other one. Each copy is
//! placed once, so it never runs in both.

use std::collections::BTreeMap;

use foldhash::HashSet;
use muster_model::metrics::Metrics;
use muster_model::time::Timestamp;
use muster_state::{JobRecord, State, Step};

use super::{Round, Starter};
use crate::ask::Ask;
use crate::fleet::Filter;
use crate::pools::ask_in;
use crate::waiting::Want;

/// When a job that has waited `since` then may overflow, if it ever may.
pub(crate) fn overflow_time(record: &JobRecord, since: Timestamp) -> Option<Timestamp> {
    let job = record.job();
    job.overflow_pool().map(|_| since + job.overflow_after())
}

/// What a starter had noted before an attempt.
struct Notes {
    wants: usize,
    failures: BTreeMap<String, Metrics>,
}

impl Starter {
    pub(crate) fn start_copies_or_overflow(
        &mut self,
        state: &State,
        ask: &mut Ask,
        round: &mut Round<'_>,
        step: &mut Step,
        left: &mut usize,
    ) {
        let Some(pool) = self.overflow_pool(state, ask, round) else {
            return self.start_copies(ask, round, step, left);
        };
        let (mut failed, starts, notes) = (ask.copies.clone(), step.starts.len(), self.notes());
        self.start_copies(ask, round, step, left);
        let Some(at_home) = self.take_back(notes) else {
            return;
        };
        let placed = step.starts[starts..].iter().flat_map(|it| &it.rows);
        let untried = ask.copies.iter().map(|wish| wish.index);
        let others: HashSet<_> = placed.map(|row| row.index).chain(untried).collect();
        failed.retain(|wish| !others.contains(&wish.index));

        let (mut moved, wants) = (ask_in(state, ask, failed, &pool), self.wants.len());
        *left = (*left).max(1);
        self.start_copies(&mut moved, round, step, left);
        ask.copies.append(&mut moved.copies);
        self.wait_for_both(at_home, wants);
    }

    pub(crate) fn start_gang_or_overflow(
        &mut self,
        state: &State,
        asks: Vec<Ask>,
        round: &mut Round<'_>,
        step: &mut Step,
    ) {
        let Some(pool) = asks
            .first()
            .and_then(|it| self.overflow_pool(state, it, round))
        else {
            return self.start_gang(asks, round, step);
        };
        let moved = asks
            .iter()
            .map(|it| ask_in(state, it, it.copies.clone(), &pool));
        let (moved, notes) = (moved.collect(), self.notes());
        self.start_gang(asks, round, step);
        if let Some(at_home) = self.take_back(notes) {
            let wants = self.wants.len();
            self.start_gang(moved, round, step);
            self.wait_for_both(at_home, wants);
        }
    }

    /// `None` unless the time has come, and the ask is not for that pool already.
    fn overflow_pool(&self, state: &State, ask: &Ask, round: &Round<'_>) -> Option<String> {
        let record = state.job(&self.tenant.claimant.job)?;
        (overflow_time(record, round.since)? <= round.ledger.now).then_some(())?;
        let pool = record.job().overflow_pool()?.to_owned();
        (!ask.shape.filters.contains(&Filter::Pool(pool.clone()))).then_some(pool)
    }

    fn notes(&self) -> Notes {
        Notes {
            wants: self.wants.len(),
            failures: self.failures.clone(),
        }
    }

    /// Forgets that an attempt failed, if it did, and returns what it wanted.
    fn take_back(&mut self, notes: Notes) -> Option<Want> {
        let want = self.wants.drain(notes.wants..).next()?;
        self.failures = notes.failures;
        Some(want)
    }

    /// If the other pool left a want at `position`, room in either is worth a turn. The copies count
    /// once, and at home unless they could never fit there.
    fn wait_for_both(&mut self, mut at_home: Want, position: usize) {
        let Some(away) = self.wants.get_mut(position) else {
            return;
        };
        if at_home.hopeless_in.is_some() && away.hopeless_in.is_none() {
            at_home.units = 0;
            self.wants.push(at_home);
        } else {
            at_home.units = std::mem::take(&mut away.units);
            self.wants.insert(position, at_home);
        }
    }
}

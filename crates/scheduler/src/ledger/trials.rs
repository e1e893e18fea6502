//! The changes that can be taken back: marking runs as stopping, lifting them, and taking seats.

use std::sync::Arc;

use muster_model::id::AllocId;

use super::{CPU, Ledger, Run, Seat};
use crate::census::Presence::{Occupies, Stays};
use crate::fleet::Slot;

impl Ledger {
    pub(crate) fn set_stopping(&mut self, slot: Slot, position: usize, stopping: bool) {
        let run = &mut self.hosts[slot].runs[position];
        if std::mem::replace(&mut run.stopping, stopping) != stopping {
            let sign = if stopping { 1 } else { -1 };
            self.queues.book_stopping(&run.account, sign);
            let profile = run.template.profile.as_ref().filter(|_| !run.lifted);
            self.census.count(slot, profile, &[Stays], -sign);
        }
    }

    /// Marks a run as stopping, with the rest of its gang, and returns those that were not yet.
    pub(crate) fn stop_whole(&mut self, slot: Slot, position: usize) -> Vec<(Slot, AllocId)> {
        let run = &self.runs(slot)[position];
        let gang = self
            .queues
            .job(&run.account.key)
            .filter(|_| run.account.is_gang);
        let mut runs = gang.map_or_else(|| vec![(slot, run.id)], |book| book.members.clone());
        runs.retain(|&(slot, id)| {
            let position = self
                .position(slot, id)
                .filter(|it| !self.runs(slot)[*it].stopping);
            position
                .inspect(|it| self.set_stopping(slot, *it, true))
                .is_some()
        });
        runs
    }

    pub(crate) fn set_all_stopping(&mut self, runs: &[(Slot, AllocId)], stopping: bool) {
        for &(slot, id) in runs {
            if let Some(position) = self.position(slot, id) {
                self.set_stopping(slot, position, stopping);
            }
        }
    }

    pub(crate) fn set_lifted(&mut self, slot: Slot, position: usize, lifted: bool) {
        let run = &mut self.hosts[slot].runs[position];
        if std::mem::replace(&mut run.lifted, lifted) == lifted {
            return;
        }
        let (template, grant) = (run.template.clone(), run.grant.clone());
        let sign: i8 = if lifted { -1 } else { 1 };
        let senses: &[_] = match run.stopping {
            true => &[Occupies],
            false => &[Occupies, Stays],
        };
        (self.census).count(slot, template.profile.as_ref(), senses, sign);
        self.shelf.note_change(slot, self.hosts.len());
        for (resource, amount) in template.demand.iter() {
            let dimension = self.dimension(resource);
            self.stocks[dimension].give(slot, -i64::from(sign) * amount);
        }
        if let Some(grant) = grant {
            self.stocks[CPU].give(slot, -i64::from(sign) * grant.core_mhz());
            self.hosts[slot].hold(&self.fleet.node(slot).fingerprint, &grant, sign);
        }
    }

    /// Lifts those of a node's runs that are `chosen`, and notes them for [`Self::put_back`].
    pub(crate) fn lift(
        &mut self,
        slot: Slot,
        chosen: impl Fn(&Run) -> bool,
        lifted: &mut Vec<(Slot, usize)>,
    ) {
        for position in 0..self.runs(slot).len() {
            let run = &self.runs(slot)[position];
            if !run.lifted && chosen(run) {
                self.set_lifted(slot, position, true);
                lifted.push((slot, position));
            }
        }
    }

    pub(crate) fn put_back(&mut self, lifted: &[(Slot, usize)]) {
        for &(slot, position) in lifted {
            self.set_lifted(slot, position, false);
        }
    }

    /// Every seat is given up again before the ledger observes anything.
    pub(crate) fn set_occupied(&mut self, seat: &Seat, occupied: bool) {
        let sign: i8 = if occupied { 1 } else { -1 };
        self.shelf.note_change(seat.slot, self.hosts.len());
        for &(dimension, amount) in &seat.amounts {
            self.stocks[dimension].give(seat.slot, -i64::from(sign) * amount);
        }
        for profile in &seat.profiles {
            (self.census).count(seat.slot, Some(profile), &[Occupies], sign);
        }
        for grant in &seat.grants {
            let host = &mut self.hosts[seat.slot];
            host.hold(&self.fleet.node(seat.slot).fingerprint, grant, sign);
            if occupied {
                host.seated.push(grant.clone());
            } else if let Some(position) = host.seated.iter().rposition(|it| Arc::ptr_eq(it, grant))
            {
                host.seated.swap_remove(position);
            }
        }
    }
}

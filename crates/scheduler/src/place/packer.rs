//! Finding seats for all the copies of a unit, without scoring them.

use std::sync::Arc;

use super::topology::Topology;
use super::unit::{Layout, Unit};
use crate::census::Presence;
use crate::fleet::{Feasible, Slot};
use crate::ledger::{Ledger, Run, Seat};

/// To the rest of its own unit, a seat is as good as a run.
fn set_taken(ledger: &mut Ledger, seat: &Seat, taken: bool) {
    ledger.set_occupied(seat, taken);
    let (senses, sign) = (
        [Presence::Exists, Presence::Stays],
        if taken { 1 } else { -1 },
    );
    (ledger.census).count(seat.slot, seat.profiles.first(), &senses, sign);
}

/// Seats a unit's copies on one node after another, as many on each as fit.
pub(super) struct Packer<'a> {
    unit: &'a Unit,
    /// These three are by part.
    feasible: Vec<Arc<Feasible>>,
    topologies: Vec<Option<Topology>>,
    pub(super) left: Vec<u32>,
    layout: Layout,
    lifted: Vec<(Slot, usize)>,
}

impl<'a> Packer<'a> {
    pub(super) fn new(unit: &'a Unit, ledger: &mut Ledger) -> Self {
        let (shapes, fleet) = (
            unit.parts.iter().map(|it| &it.need.shape),
            &mut ledger.fleet,
        );
        Self {
            unit,
            feasible: shapes
                .clone()
                .map(|it| fleet.feasible(&it.filters))
                .collect(),
            topologies: shapes
                .map(|it| {
                    (!it.distinct.is_empty()).then(|| Topology::new(it, &unit.residents, fleet))
                })
                .collect(),
            left: unit.parts.iter().map(|part| part.copies).collect(),
            layout: Layout::new(),
            lifted: Vec::new(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.left.iter().all(|left| *left == 0)
    }

    pub(super) fn fill_all(
        &mut self,
        ledger: &mut Ledger,
        slots: &[Slot],
        gone: Option<&dyn Fn(&Run) -> bool>,
    ) {
        for &slot in slots {
            if self.is_done() {
                return;
            }
            self.clear(ledger, slot, gone);
            self.fill(ledger, slot);
        }
        self.go_round(ledger, slots);
    }

    /// With spread or affinity, each copy that is seated may open a node that was passed over.
    fn go_round(&mut self, ledger: &mut Ledger, slots: &[Slot]) {
        let mut rules = (self.unit.parts.iter()).filter_map(|it| it.need.rules(ledger));
        if !rules.any(|it| it.reach_across_nodes()) {
            return;
        }
        let mut seated = 0;
        while !self.is_done() && self.layout.len() > seated {
            seated = self.layout.len();
            slots.iter().for_each(|slot| self.fill(ledger, *slot));
        }
    }

    /// Seats each part's copies like cards: one on every node, then a second, and so on.
    pub(super) fn deal(
        &mut self,
        ledger: &mut Ledger,
        slots: &[Slot],
        gone: Option<&dyn Fn(&Run) -> bool>,
    ) {
        (slots.iter()).for_each(|slot| self.clear(ledger, *slot, gone));
        for position in 0..self.left.len() {
            let mut open = slots.to_vec();
            while !open.is_empty() {
                open.retain(|slot| self.seat_one(ledger, position, *slot));
            }
        }
        self.go_round(ledger, slots);
    }

    fn clear(&mut self, ledger: &mut Ledger, slot: Slot, gone: Option<&dyn Fn(&Run) -> bool>) {
        let mut parts = self.unit.parts.iter();
        if let Some(gone) = gone.filter(|_| parts.any(|it| it.need.is_within_node(ledger, slot))) {
            ledger.lift(slot, gone, &mut self.lifted);
        }
    }

    pub(super) fn fill(&mut self, ledger: &mut Ledger, slot: Slot) {
        for position in 0..self.left.len() {
            while self.seat_one(ledger, position, slot) {}
        }
    }

    fn seat_one(&mut self, ledger: &mut Ledger, position: usize, slot: Slot) -> bool {
        let (parts, topology) = (&self.unit.parts, self.topologies[position].as_ref());
        let is_open = self.left[position] > 0
            && self.feasible[position].slots.contains(slot)
            && topology.is_none_or(|it| it.broken(slot).next().is_none());
        let need = &parts[position].need;
        let Some(seat) = is_open.then(|| need.seat(ledger, slot)).flatten() else {
            return false;
        };
        set_taken(ledger, &seat, true);
        self.layout.push((position, seat));
        self.left[position] -= 1;
        for (other, topology) in parts.iter().zip(&mut self.topologies) {
            match topology {
                Some(it) if other.need.shape.group == need.shape.group => it.add(slot, 1),
                Some(it) => it.add_sibling(slot),
                None => (),
            }
        }
        true
    }

    /// Leaves the ledger as it was. Fails with the number of copies that were seated.
    pub(super) fn finish(self, ledger: &mut Ledger) -> Result<Layout, u32> {
        (self.layout.iter()).for_each(|(_, seat)| set_taken(ledger, seat, false));
        ledger.put_back(&self.lifted);
        match self.is_done() {
            true => Ok(self.layout),
            false => Err(crate::count_of(self.layout.len())),
        }
    }
}

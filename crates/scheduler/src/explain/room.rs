//! Whether work that is queued in a batch system would start in its overflow pool.

use std::sync::Arc;

use muster_model::allocation::Allocation;

use crate::place::{Need, Part, Unit};
use crate::pools::shape_in;
use crate::shape::Shape;
use crate::{Planner, count_of};

impl Planner {
    /// For each unit, given by rank, whether there is room for it beside those before it that fit.
    pub fn has_room_to_overflow(&mut self, units: &[Vec<Arc<Allocation>>]) -> Vec<bool> {
        let mut seats = Vec::new();
        let mut verdicts = Vec::with_capacity(units.len());
        self.reservations.refresh(&mut self.ledger);
        for members in units {
            let layout = self.overflowing(members).and_then(|unit| {
                let holds = self.reservations.impose(&unit, &mut self.ledger);
                let layout = unit.fit_now(&mut self.ledger).ok();
                holds.map(|it| it.lift(&mut self.ledger));
                layout
            });
            verdicts.push(layout.is_some());
            for (_, seat) in layout.into_iter().flat_map(|(_, layout)| layout) {
                self.ledger.set_occupied(&seat, true);
                seats.push(seat);
            }
        }
        for seat in &seats {
            self.ledger.set_occupied(seat, false);
        }
        verdicts
    }

    fn overflowing(&mut self, members: &[Arc<Allocation>]) -> Option<Unit> {
        let first = members.first()?;
        let pool = first.job().overflow_pool()?;
        let groups = members.chunk_by(|one, other| one.template.group == other.template.group);
        let parts = groups.map(|copies| {
            let like = Shape::of(first.job(), copies[0].template.group);
            let shape = shape_in(&self.state, &like, copies[0].index(), pool);
            Part {
                need: Need::new(shape, &mut self.ledger),
                copies: count_of(copies.len()),
            }
        });
        Some(Unit {
            parts: parts.collect(),
            account: self.ledger.queues.account(&first.template),
            // Its queue is charged with it already.
            size: Default::default(),
            priority: first.template.priority(),
            residents: Default::default(),
        })
    }
}

//! What starts whole or not at all: a gang, or one copy of a plain job. Here are the questions about
//! one that need no scores: whether it fits now, when it will, and whether it ever could.

use std::sync::Arc;

use muster_model::id::AllocId;
use muster_model::time::{Span, Timestamp};

use super::fit::Need;
use super::packer::Packer;
use super::topology::{Residents, Topology};
use crate::census::Rules;
use crate::fleet::Slot;
use crate::ledger::{CPU, Ledger, Run, Seat};
use crate::queues::{Account, Amounts};

pub(crate) struct Part {
    pub(crate) need: Need,
    pub(crate) copies: u32,
}

pub(crate) struct Unit {
    /// The hardest to place first.
    pub(crate) parts: Vec<Part>,
    pub(crate) account: Arc<Account>,
    pub(crate) size: Amounts,
    pub(crate) priority: i32,
    /// Its job's other runs, where distinctness makes them matter.
    pub(crate) residents: Residents,
}

/// A seat for each copy, with the position of its part.
pub(crate) type Layout = Vec<(usize, Seat)>;

impl Unit {
    /// The longest of its time limits; `None` if a part has none.
    pub(crate) fn duration(&self) -> Option<Span> {
        let mut limits = self
            .parts
            .iter()
            .map(|it| it.need.shape.task_group().max_run_duration);
        limits.try_fold(Span::ZERO, |longest, limit| Some(longest.max(limit?)))
    }

    pub(crate) fn copies(&self) -> u32 {
        self.parts.iter().map(|part| part.copies).sum()
    }

    /// While this stays the same, a node can only come to suit it by changing, or by losing a run.
    pub(crate) fn peers_revision(&self, ledger: &Ledger) -> u64 {
        let rules = self.parts.iter().filter_map(|it| it.need.rules(ledger));
        rules.fold(0, |sum, it| sum.wrapping_add(it.revision()))
    }

    /// The sets of nodes that it could be wholly in, the one with least free CPU first.
    pub(crate) fn domains(&self, ledger: &mut Ledger) -> Vec<Vec<Slot>> {
        let mut slots = fixedbitset::FixedBitSet::new();
        for part in &self.parts {
            slots.union_with(&ledger.fleet.feasible(&part.need.shape.filters).slots);
        }
        let Some(column) = self
            .account
            .job
            .gang_domain()
            .map(|it| ledger.fleet.column(it))
        else {
            return vec![slots.ones().collect()];
        };
        let mut domains = vec![Vec::new(); column.value_count()];
        for (slot, value) in slots
            .ones()
            .filter_map(|slot| Some((slot, column.at(slot)?)))
        {
            domains[value as usize].push(slot);
        }
        domains.retain(|slots| !slots.is_empty());
        let free = &ledger.stock(CPU).free;
        domains
            .sort_by_cached_key(|slots| slots.iter().map(|it| i128::from(free[*it])).sum::<i128>());
        domains
    }

    /// Which nodes distinctness leaves open to one of its parts.
    pub(crate) fn open_slots(
        &self,
        need: &Need,
        ledger: &mut Ledger,
    ) -> impl Fn(Slot) -> bool + use<> {
        let topology = Topology::new(&need.shape, &self.residents, &mut ledger.fleet);
        move |slot| topology.broken(slot).next().is_none()
    }

    /// A quick test that never says no wrongly.
    pub(crate) fn is_within_free_room(&self, ledger: &Ledger) -> bool {
        ledger.queues.has_runs(&self.account.key)
            || self
                .parts
                .iter()
                .all(|it| it.need.is_within_free_room(ledger, it.copies))
    }

    /// Where it fits as things are, but for its job's stopping runs; or how many of its copies do.
    pub(crate) fn fit_now(&self, ledger: &mut Ledger) -> Result<(Vec<Slot>, Layout), u32> {
        let has_runs = ledger.queues.has_runs(&self.account.key);
        let is_gone = |run: &Run| run.is_stopping() && run.account.key == self.account.key;
        let mut most = 0;
        for domain in self.domains(ledger) {
            match self.fit_among(ledger, &domain, has_runs.then_some(&is_gone)) {
                Ok(layout) => return Ok((domain, layout)),
                Err(fitting) => most = most.max(fitting),
            }
        }
        Err(most)
    }

    /// The same for some nodes, without the runs that are `gone`.
    pub(crate) fn fit_among(
        &self,
        ledger: &mut Ledger,
        slots: &[Slot],
        gone: Option<&dyn Fn(&Run) -> bool>,
    ) -> Result<Layout, u32> {
        let packed = self.pack(ledger, slots, gone);
        let mut rules = self.parts.iter().filter_map(|it| it.need.rules(ledger));
        if packed.is_ok() || !rules.any(|it| it.reach_across_nodes()) {
            return packed;
        }
        // A run that is gone may have been in the way from any node.
        let mut lifted = Vec::new();
        if let Some(gone) = gone {
            (0..ledger.fleet.width()).for_each(|slot| ledger.lift(slot, gone, &mut lifted));
        }
        let packed = packed.or_else(|fitting| match lifted.is_empty() {
            true => Err(fitting),
            false => self.pack(ledger, slots, None),
        });
        let packed = packed.or_else(|fitting| self.found_elsewhere(ledger, slots, fitting));
        ledger.put_back(&lifted);
        packed
    }

    /// The first copy of a gang that wants to be together chooses for all, and may have chosen a
    /// domain that is too small. Tries each in turn.
    fn found_elsewhere(
        &self,
        ledger: &mut Ledger,
        slots: &[Slot],
        mut most: u32,
    ) -> Result<Layout, u32> {
        let mut needs = self.parts.iter().map(|part| &part.need);
        let follower = needs.find(|it| it.rules(ledger).is_some_and(|it| self.has_peer_for(it)));
        let mut untried = slots.to_vec();
        while let Some(rules) = follower.and_then(|it| it.rules(ledger))
            && let Some(&first) = untried.first().filter(|_| self.copies() > 1)
        {
            let is_near = |slot: &Slot| rules.are_together(first, *slot);
            let (mut order, far): (Vec<_>, Vec<_>) = slots.iter().copied().partition(is_near);
            untried.retain(|slot| !is_near(slot));
            // Only a part that follows no other has a use for the other nodes.
            let mut all = self.parts.iter().map(|part| part.need.rules(ledger));
            if !all.all(|rules| rules.is_some_and(|it| self.has_peer_for(it))) {
                order.extend(far);
            }
            match self.pack(ledger, &order, None) {
                Ok(layout) => return Ok(layout),
                Err(fitting) => most = most.max(fitting),
            }
        }
        Err(most)
    }

    fn has_peer_for(&self, rules: Rules<'_>) -> bool {
        let mut profiles = self.parts.iter().flat_map(|it| &it.need.shape.profile);
        profiles.any(|profile| rules.needs(profile))
    }

    fn pack(
        &self,
        ledger: &mut Ledger,
        slots: &[Slot],
        gone: Option<&dyn Fn(&Run) -> bool>,
    ) -> Result<Layout, u32> {
        let mut packer = Packer::new(self, ledger);
        packer.fill_all(ledger, slots, gone);
        packer.finish(ledger).or_else(|packed| {
            if self.parts.len() == 1 {
                return Err(packed);
            }
            // Large copies side by side may leave gaps that are too narrow for the small ones.
            let mut packer = Packer::new(self, ledger);
            packer.deal(ledger, slots, gone);
            packer.finish(ledger).map_err(|dealt| dealt.max(packed))
        })
    }

    /// Whether it would fit if everything but system jobs had ended.
    pub(crate) fn could_ever_fit(&self, ledger: &mut Ledger) -> bool {
        let domains = self.domains(ledger);
        (domains.iter()).any(|slots| self.fit_among(ledger, slots, Some(&may_end)).is_ok())
    }

    /// The earliest time at which time limits give it room, and that room. It is on nodes that are
    /// busy now where it can be, which leaves most for others meanwhile.
    pub(crate) fn earliest(&self, ledger: &mut Ledger) -> Option<(Timestamp, Layout)> {
        let domains = self.domains(ledger);
        let mut domain_of = vec![None; ledger.fleet.width()];
        for (number, slots) in domains.iter().enumerate() {
            slots
                .iter()
                .for_each(|slot| domain_of[*slot] = Some(number));
        }
        let mut endings = vec![Vec::new(); domains.len()];
        for &(end, slot, id) in ledger.timed() {
            if let Some(number) = domain_of[slot] {
                endings[number].push((end.max(ledger.now), slot, id));
            }
        }
        let each = domains.iter().zip(endings);
        each.filter_map(|(slots, endings)| self.earliest_among(ledger, slots, &endings))
            .min_by_key(|(start, _)| *start)
    }

    fn earliest_among(
        &self,
        ledger: &mut Ledger,
        slots: &[Slot],
        endings: &[(Timestamp, Slot, AllocId)],
    ) -> Option<(Timestamp, Layout)> {
        let (mut packer, mut lifted, mut start) =
            (Packer::new(self, ledger), Vec::new(), ledger.now);
        packer.fill_all(ledger, slots, None);
        for &(end, slot, id) in endings {
            if packer.is_done() && end > start {
                break;
            }
            start = end;
            ledger.lift(slot, |run| run.id == id, &mut lifted);
            packer.fill(ledger, slot);
        }
        let first = packer.finish(ledger);
        let first = first.or_else(|_| self.fit_among(ledger, slots, None));
        let layout = first.ok().map(|first| {
            let busy = lifted.iter().rev().map(|(slot, _)| *slot);
            let order: Vec<_> = busy.chain(slots.iter().copied()).collect();
            self.fit_among(ledger, &order, None).unwrap_or(first)
        });
        ledger.put_back(&lifted);
        Some((start, layout?))
    }

    /// Room on the nodes that are closest to having it.
    pub(crate) fn closest(&self, ledger: &mut Ledger) -> Option<Layout> {
        let hardest = &self.parts.first()?.need;
        let layouts = self.domains(ledger).into_iter().filter_map(|mut slots| {
            let mut packer = Packer::new(self, ledger);
            packer.fill_all(ledger, &slots, None);
            let missing: u32 = packer.left.iter().sum();
            slots.sort_by_cached_key(|slot| hardest.shortfall(ledger, *slot).to_bits());
            packer.fill_all(ledger, &slots, Some(&may_end));
            let afresh = |ledger| self.fit_among(ledger, &slots, Some(&may_end));
            Some((
                missing,
                packer.finish(ledger).or_else(|_| afresh(ledger)).ok()?,
            ))
        });
        Some(layouts.min_by_key(|(missing, _)| *missing)?.1)
    }
}

/// When the last of some units would start if they started in order, and everything ran to its time
/// limit. Leaves the ledger as it was.
pub(crate) fn forecast(units: &[&Arc<Unit>], ledger: &mut Ledger) -> Option<Timestamp> {
    let mut endings: Vec<_> = ledger.timed().iter().rev().copied().collect();
    let (mut time, mut lifted) = (ledger.now, Vec::new());
    let mut seated: Vec<(Option<Timestamp>, Seat)> = Vec::new();
    let all_start = units.iter().all(|unit| {
        loop {
            if unit.is_within_free_room(ledger)
                && let Ok((_, layout)) = unit.fit_now(ledger)
            {
                let end = unit.duration().map(|duration| time + duration);
                layout
                    .iter()
                    .for_each(|(_, seat)| ledger.set_occupied(seat, true));
                seated.extend(layout.into_iter().map(|(_, seat)| (end, seat)));
                return true;
            }
            let ends = seated.iter().filter_map(|(end, _)| *end);
            let Some(next) = ends.chain(endings.last().map(|it| it.0)).min() else {
                return false;
            };
            time = time.max(next);
            while let Some((_, slot, id)) = endings.pop_if(|it| it.0 <= time) {
                ledger.lift(slot, |run| run.id == id, &mut lifted);
            }
            for (_, seat) in seated.extract_if(.., |(end, _)| end.is_some_and(|it| it <= time)) {
                ledger.set_occupied(&seat, false);
            }
        }
    });
    seated
        .iter()
        .for_each(|(_, seat)| ledger.set_occupied(seat, false));
    ledger.put_back(&lifted);
    all_start.then_some(time)
}

fn may_end(run: &Run) -> bool {
    run.template.job.job_type() != muster_model::job::JobType::System
}

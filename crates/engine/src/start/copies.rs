//! Starting copies one by one, each of which is a unit by itself.

use std::collections::VecDeque;
use std::sync::Arc;

use muster_model::allocation::Placement;

use super::trial::UnitRequest;
use super::{Attempt, Decisions, Round, net_need};
use crate::fit::Unit;
use crate::ids::WorkloadId;
use crate::ledger::Ledger;
use crate::place::Placer;
use crate::preemption::{ReclaimRights, Scope};
use crate::queues::Account;
use crate::workload::{CopyRequest, Request, RunTemplate, Shape};

/// Looking at this many nodes costs about as much of a budget as placing and committing one copy.
const NODES_PER_COPY: usize = 256;
/// A turn takes at most one in this many of its equal part of the free room. So leaves are sorted
/// again after each start when room is scarce, and seldom when their order hardly matters.
const TURNS_PER_PART: usize = 4;

impl Attempt {
    /// Starts about as many of a request's copies as `budget` allows, and takes from it those that cannot start.
    pub fn start_copies(
        &mut self,
        request: &mut Request,
        budget: &mut usize,
        round: &mut Round<'_>,
        out: &mut Decisions,
    ) {
        let shape = request.shape.clone();
        let is_exempt = request.copies.front().is_some_and(CopyRequest::is_exempt);
        let is_bound = !round.reservations.is_empty() && !is_exempt;
        let bound = (is_bound.then(|| self.unit_of_one(&shape, round.ledger))).flatten();
        let head = (bound.as_ref())
            .and_then(|unit| round.reservations.head_of_line(unit, &round.ledger.queues));
        let (copies, holder, scored) = match head {
            Some(head) => (std::mem::take(&mut request.copies), Some(head.clone()), 0),
            None => self.place_copies(request, bound.as_deref(), budget, round, out),
        };
        // Saying why it failed takes a look at every node.
        let explained = copies.front().map_or(0, |_| round.ledger.fleet.width());
        *budget = budget.saturating_sub((scored + explained) / NODES_PER_COPY);

        let Some(first) = copies.front() else { return };
        let Some(unit) = bound.or_else(|| self.unit_of_one(&shape, round.ledger)) else {
            return;
        };
        let mut unmet = self.examine(
            unit.clone(),
            &[first],
            copies.len(),
            holder.clone(),
            round.ledger,
        );
        let mut rest = Request { shape, copies };
        if let Some(rights) = self.reclaim_rights(&unmet, round) {
            let template = self.reclaiming(&rest.shape.template, &round.ledger.queues);
            let allowed = (*budget).max(1);
            let rows =
                self.reclaim_copies(&mut rest, (&unit, &template), rights, allowed, round, out);
            let started = rows.len();
            *budget = budget.saturating_sub(started);
            out.add_start(&rest.shape, &template, rows);
            match rest.copies.front().filter(|_| started < allowed) {
                None => return request.copies.append(&mut rest.copies),
                Some(first) if started > 0 => {
                    unmet = self.examine(unit, &[first], rest.copies.len(), holder, round.ledger);
                }
                Some(_) => (),
            }
        }
        unmet.replaces |= rest.copies.iter().any(CopyRequest::frees_room);
        self.record_failure(&rest, &unmet.obstacle, round);
        self.unmet.push(unmet);
    }

    /// Without reclaiming, and beside the reservations that bind the unit `bound`. Returns the copies that failed,
    /// whom the first of those reservations is for, and how many nodes were scored.
    fn place_copies(
        &mut self,
        request: &mut Request,
        bound: Option<&Unit>,
        budget: &mut usize,
        round: &mut Round<'_>,
        out: &mut Decisions,
    ) -> (VecDeque<CopyRequest>, Option<WorkloadId>, usize) {
        let Request { shape, copies } = request;
        let account = round.ledger.account(&shape.template);
        let mut trial = round.ledger.begin();
        let holder = bound.and_then(|unit| round.reservations.impose(unit, &mut trial));
        let limit = stride(&account, shape, round.rivals, &mut trial).min(*budget);
        let mut placer = Placer::new(&mut trial, round.scratch, &mut self.context, shape.clone());
        let (mut rows, mut failed) = (Vec::with_capacity(copies.len().min(limit)), VecDeque::new());
        for _ in 0..limit {
            let Some(copy) = copies.pop_front() else {
                break;
            };
            *budget -= 1;
            if is_admitted(&copy, &account, placer.ledger())
                && let Some(row) = placer.place(&copy, &shape.template, &mut out.stops)
            {
                rows.push(row);
            } else if !copy.node.is_some_and(|node| placer.is_ruled_out(node)) {
                // The rest would fail likewise, unless each has its own node or frees its own room.
                let is_like_the_rest =
                    copy.node.is_none() && !copies.iter().any(CopyRequest::frees_room);
                failed.push_back(copy);
                if is_like_the_rest {
                    failed.append(copies);
                }
            }
        }
        let scored = placer.scored;
        drop(placer);
        trial.commit();
        out.add_start(shape, &shape.template, rows);
        (failed, holder, scored)
    }

    /// Starts up to `allowed` copies by reclaiming, for as long as they have the same rights.
    fn reclaim_copies(
        &mut self,
        request: &mut Request,
        (unit, template): (&Arc<Unit>, &Arc<RunTemplate>),
        rights: ReclaimRights,
        allowed: usize,
        round: &mut Round<'_>,
        out: &mut Decisions,
    ) -> Vec<Placement> {
        let has_rights = |ledger: &Ledger| {
            let now = ReclaimRights::of(unit, rights.is_guaranteed, &ledger.queues);
            now.is_some_and(|now| now.is_guaranteed == rights.is_guaranteed)
        };
        let (Request { shape, copies }, scope) = (request, Scope::Reclaim(rights));
        let (mut rows, mut failed) = (Vec::new(), VecDeque::new());
        let own_scope = std::mem::replace(&mut self.context.preemptor.scope, scope);
        let mut placer = Placer::new(
            round.ledger,
            round.scratch,
            &mut self.context,
            shape.clone(),
        );
        while rows.len() < allowed
            && has_rights(placer.ledger())
            && let Some(copy) =
                copies.pop_front_if(|copy| is_admitted(copy, &unit.account, placer.ledger()))
        {
            match placer.place(&copy, template, &mut out.stops) {
                Some(row) => rows.push(row),
                None if copy.node.is_some() => failed.push_back(copy),
                None => failed.extend([copy].into_iter().chain(copies.drain(..))),
            }
        }
        drop(placer);
        self.context.preemptor.scope = own_scope;

        // What is left lacks room under a max that it shares with other leaves, too.
        while rows.len() < allowed
            && has_rights(round.ledger)
            && let Some(copy) = copies.front().filter(|copy| !copy.frees_room())
        {
            let one = UnitRequest {
                need: net_need(&unit.size, [copy].into_iter(), &unit.account, round.ledger),
                requests: vec![Request {
                    shape: shape.clone(),
                    copies: [copy.clone()].into(),
                }],
                templates: vec![template.clone()],
                unit: unit.clone(),
            };
            let Some(placed) = self.evict_for(&one, scope, round.ledger, round.scratch) else {
                break;
            };
            rows.extend(self.keep(placed, out).into_iter().flatten());
            copies.pop_front();
        }
        copies.append(&mut failed);
        rows
    }
}

fn is_admitted(copy: &CopyRequest, account: &Account, ledger: &Ledger) -> bool {
    !ledger.queues.config.has_tree || {
        let need = net_need(&account.size, [copy].into_iter(), account, ledger);
        ledger.queues.violation(account, &need).is_none()
    }
}

/// How many copies may start before the leaves are sorted again.
fn stride(account: &Account, shape: &Shape, rivals: usize, ledger: &mut Ledger) -> usize {
    if rivals == 0 {
        return usize::MAX;
    }
    let room = usize::try_from(ledger.queues.shared_room(account)).unwrap_or(usize::MAX);
    let feasible = ledger.fleet.feasible(&shape.filters).slots.len();
    let within_reach = room.saturating_mul(feasible) / ledger.fleet.width().max(1);
    (within_reach / (TURNS_PER_PART * (rivals + 1))).max(1)
}

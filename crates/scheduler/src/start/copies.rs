//! Starting the copies of a plain job, each of which is a gang of one.

use std::collections::VecDeque;
use std::sync::Arc;

use muster_model::allocation::{Placement, Template};
use muster_state::{Starts, Step};

use super::whole::Bid;
use super::{Round, Starter, by_version, is_exempt, less_credit};
use crate::ask::{Ask, Wish};
use crate::ledger::Ledger;
use crate::place::{Placer, Reach, Unit};
use crate::queues::{Account, Standing};

/// Looking at this many nodes costs about as much as placing and committing one allocation.
const NODES_PER_UNIT: usize = 256;
/// A turn takes at most one in this many of its equal part of the free room. So leaves are sorted
/// again after each start when room is scarce, and seldom when their order hardly matters.
const TURNS_PER_PART: usize = 4;

impl Starter {
    /// Starts some of an ask's copies, and takes from it those that cannot start.
    pub(crate) fn start_copies(
        &mut self,
        ask: &mut Ask,
        round: &mut Round<'_>,
        step: &mut Step,
        left: &mut usize,
    ) {
        let template = Arc::new(self.template(&ask.shape, ask.deployment, round.ledger));
        let account = round.ledger.queues.account(&template);
        let unit = |this: &Self, ledger: &mut Ledger| {
            this.unit([(&template, &ask.shape, 1)].into_iter(), ledger)
        };
        let is_bound = !round.reservations.is_empty() && !ask.copies.front().is_some_and(is_exempt);
        let bound = is_bound.then(|| unit(self, round.ledger)).flatten();
        let head = bound
            .as_ref()
            .and_then(|it| round.reservations.head_of_line(it, &round.ledger.queues));

        let (mut failed, mut holder) = (VecDeque::new(), head.cloned());
        let mut scored = 0;
        if holder.is_some() {
            failed = std::mem::take(&mut ask.copies);
        } else {
            let holds = bound
                .as_ref()
                .and_then(|it| round.reservations.impose(it, round.ledger));
            let limit = stride(&account, ask, round).min(*left);
            let mut placer = Placer::new(round.ledger, &mut self.tenant, ask.shape.clone());
            let mut rows = Vec::with_capacity(ask.copies.len().min(limit));
            for _ in 0..limit {
                let Some(wish) = ask.copies.pop_front() else {
                    break;
                };
                *left -= 1;
                if is_admitted(&wish, &account, placer.ledger())
                    && let Some(row) = placer.place(&wish, &template, round.dice, &mut step.stops)
                {
                    rows.push(row);
                } else if !wish.node.is_some_and(|node| placer.is_ruled_out(node)) {
                    // The rest would fail likewise, unless each has its own node or frees its own room.
                    let is_like_the_rest =
                        wish.node.is_none() && !ask.copies.iter().any(Wish::frees_room);
                    failed.push_back(wish);
                    if is_like_the_rest {
                        failed.append(&mut ask.copies);
                    }
                }
            }
            scored = placer.scored;
            drop(placer);
            holder = holds.map(|holds| holds.lift(round.ledger));
            add_starts(step, &template, ask.canary, rows);
        }
        // Saying why it failed takes a look at every node.
        let explained = failed.front().map_or(0, |_| round.ledger.fleet.width());
        *left = left.saturating_sub((scored + explained) / NODES_PER_UNIT);

        let Some(first) = failed.front() else { return };
        let Some(unit) = bound.or_else(|| unit(self, round.ledger)) else {
            return;
        };
        let mut want = self.want(unit.clone(), &[first], failed.len(), holder.clone(), round);
        let mut rest = Ask {
            shape: ask.shape.clone(),
            copies: failed,
            ..*ask
        };
        if let Some(standing) = self.standing(&want, round) {
            let before = rest.copies.len();
            let template = self.claiming(&template, &round.ledger.queues);
            let allowed = (*left).max(1);
            let rows = self.claim_copies(
                &mut rest,
                (&unit, &template),
                standing,
                allowed,
                round,
                step,
            );
            *left = left.saturating_sub(rows.len());
            let is_cut_short = rows.len() >= allowed;
            add_starts(step, &template, ask.canary, rows);
            match rest.copies.front() {
                Some(first) if !is_cut_short && rest.copies.len() < before => {
                    want = self.want(unit, &[first], rest.copies.len(), holder, round);
                }
                Some(_) if !is_cut_short => (),
                _ => return ask.copies.append(&mut rest.copies),
            }
        }
        want.replaces |= rest.copies.iter().any(Wish::frees_room);
        self.record_failure(&rest, &template, &want.obstacle, round.ledger);
        self.wants.push(want);
    }

    /// Starts up to `allowed` copies by reclaiming, for as long as they are claimants.
    fn claim_copies(
        &mut self,
        ask: &mut Ask,
        (unit, template): (&Arc<Unit>, &Arc<Template>),
        standing: Standing,
        allowed: usize,
        round: &mut Round<'_>,
        step: &mut Step,
    ) -> Vec<Placement> {
        let is_claimant = |ledger: &Ledger| {
            let now = (ledger.queues).standing(
                &unit.account,
                &unit.size,
                unit.priority,
                standing.is_guaranteed,
            );
            now.is_some_and(|now| now.is_guaranteed == standing.is_guaranteed)
        };
        let (mut rows, mut failed) = (Vec::new(), VecDeque::new());
        let own_reach = std::mem::replace(&mut self.tenant.claimant.reach, Reach::Claim(standing));
        let mut placer = Placer::new(round.ledger, &mut self.tenant, ask.shape.clone());
        while rows.len() < allowed
            && is_claimant(placer.ledger())
            && let Some(wish) =
                (ask.copies).pop_front_if(|it| is_admitted(it, &unit.account, placer.ledger()))
        {
            match placer.place(&wish, template, round.dice, &mut step.stops) {
                Some(row) => rows.push(row),
                None if wish.node.is_some() => failed.push_back(wish),
                None => failed.extend([wish].into_iter().chain(ask.copies.drain(..))),
            }
        }
        drop(placer);
        self.tenant.claimant.reach = own_reach;

        // What is left lacks room under a max that it shares with other leaves, too.
        while rows.len() < allowed
            && is_claimant(round.ledger)
            && let Some(wish) = ask.copies.front().filter(|wish| !wish.frees_room())
        {
            let bid = Bid {
                need: less_credit(unit.size, [wish].into_iter(), &unit.account, round.ledger),
                asks: vec![Ask {
                    shape: ask.shape.clone(),
                    copies: [wish.clone()].into(),
                    ..*ask
                }],
                templates: vec![template.clone()],
                unit: unit.clone(),
            };
            let Some(trial) = self.evict_for(&bid, Reach::Claim(standing), round) else {
                break;
            };
            rows.extend(self.keep(trial, step).into_iter().flatten());
            ask.copies.pop_front();
        }
        ask.copies.append(&mut failed);
        rows
    }
}

fn is_admitted(wish: &Wish, account: &Account, ledger: &Ledger) -> bool {
    !ledger.queues.config.has_tree || {
        let need = less_credit(account.size, [wish].into_iter(), account, ledger);
        ledger.queues.refusal(account, &need).is_none()
    }
}

/// How many copies may start before the leaves are sorted again.
fn stride(account: &Account, ask: &Ask, round: &mut Round<'_>) -> usize {
    if round.rivals == 0 {
        return usize::MAX;
    }
    let (fleet, queues) = (&mut round.ledger.fleet, &round.ledger.queues);
    let room = usize::try_from(queues.shared_room(account)).unwrap_or(usize::MAX);
    let feasible = fleet.feasible(&ask.shape.filters).slots.count_ones(..);
    let within_reach = room.saturating_mul(feasible) / fleet.width().max(1);
    (within_reach / (TURNS_PER_PART * (round.rivals + 1))).max(1)
}

fn add_starts(step: &mut Step, template: &Template, canary: bool, rows: Vec<Placement>) {
    if !rows.is_empty() {
        let template = by_version(template);
        step.starts.push(Starts {
            template,
            canary,
            rows,
        });
    }
}

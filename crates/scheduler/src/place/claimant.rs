//! Who wants room, which decides whose room it may take.

use foldhash::{HashMap, HashSet};
use muster_model::guest::Shelter;
use muster_model::id::JobKey;
use muster_model::time::Span;

use super::evict::{self, Claim, Price};
use super::fit::Need;
use super::unit::Unit;
use crate::fleet::Slot;
use crate::ledger::{Ledger, Run};
use crate::queues::{Each, Losses, QueueId, Standing};

/// Within a leaf, a victim's priority is at least this much below its claimant's. For guests any
/// difference will do, as their own systems have it.
const PRIORITY_GAP: i32 = 10;

#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// Only its own stopping runs.
    Own,
    /// Any stopping run.
    Stopping,
    /// Also the revocable work of its leaf and, where Nomad's preemption is on, work of lower priority.
    Leaf { leaf: QueueId, by_priority: bool },
    /// Any stopping run, and other leaves' work as the laws of reclaim allow.
    Claim(Standing),
}

#[derive(Clone)]
pub(crate) struct Claimant {
    pub(crate) job: JobKey,
    /// The application of a line of guests, if its other lines are to be spared too.
    pub(crate) kin: Option<JobKey>,
    pub(crate) priority: i32,
    pub(crate) is_revocable: bool,
    pub(crate) reach: Reach,
    /// How many runs it has evicted so far from each job's groups.
    pub(crate) evicted: HashMap<(JobKey, usize), u32>,
}

impl Claimant {
    pub(crate) fn evicts(&self) -> bool {
        !matches!(self.reach, Reach::Own)
    }

    pub(super) fn reclaims(&self) -> bool {
        matches!(self.reach, Reach::Claim(_))
    }

    /// What a victim gets beyond its own `kill_timeout`.
    pub(crate) fn grace(&self, ledger: &Ledger, victim: &Run) -> Span {
        match self.reach {
            Reach::Claim(_) => ledger.queues[victim.account.leaf].properties.grace(),
            _ => Span::ZERO,
        }
    }

    /// The runs that have to end for a copy to fit on a node. Unless it is `evicting`, those are only
    /// its own stopping runs, which are lifted.
    pub(super) fn claim<T>(
        &self,
        ledger: &mut Ledger,
        need: &Need,
        (slot, evicting): (Slot, bool),
        look: impl FnMut(&Ledger) -> T,
    ) -> Option<Claim<T>> {
        match self.reach {
            Reach::Claim(standing) if evicting => reclaim(&standing, ledger, need, slot, look),
            _ => evict::claim(
                ledger,
                need,
                slot,
                |ledger, run| self.price(ledger, run, evicting),
                look,
            ),
        }
    }

    /// Whether a copy could have room on a node; if it `replaces`, also that of any run of its job.
    pub(crate) fn could_take(
        &self,
        ledger: &mut Ledger,
        need: &Need,
        slot: Slot,
        replaces: bool,
    ) -> bool {
        let price = |ledger: &Ledger, run: &Run| match replaces && run.template.key == self.job {
            true => Some(Price::Wait),
            false => self.price(ledger, run, true),
        };
        need.fit(ledger, slot).is_ok()
            || ((self.evicts() || replaces)
                && evict::claim(ledger, need, slot, price, |_| ()).is_some())
    }

    /// Whether a whole gang could.
    pub(crate) fn could_take_all(&self, ledger: &mut Ledger, unit: &Unit) -> bool {
        if !self.evicts() {
            return unit.fit_now(ledger).is_ok();
        }
        let runs = ledger
            .all_runs()
            .filter(|(_, run)| self.price(ledger, run, true).is_some());
        let gone: HashSet<_> = runs.map(|(_, run)| run.id).collect();
        let is_gone = |run: &Run| gone.contains(&run.id);
        let domains = unit.domains(ledger);
        (domains.iter()).any(|slots| unit.fit_among(ledger, slots, Some(&is_gone)).is_ok())
    }

    fn price(&self, ledger: &Ledger, run: &Run, evicting: bool) -> Option<Price> {
        if run.is_lifted() || (evicting && self.evicts() && run.is_stopping()) {
            return Some(Price::Wait);
        }
        let (Reach::Leaf { leaf, by_priority }, true) = (self.reach, evicting) else {
            return None;
        };
        let (template, is_revocable) = (&run.template, run.template.job.revocable);
        let gap = if template.guest.is_some() {
            1
        } else {
            PRIORITY_GAP
        };
        let is_lower = by_priority && self.priority.saturating_sub(template.priority()) >= gap;
        let gives_way = is_lower || (is_revocable && !self.is_revocable);
        if !gives_way
            || run.account.leaf != leaf
            || template.key == self.job
            || self.kin.as_ref() == Some(run.account.application())
            || !ledger.queues.is_evictable(run)
        {
            return None;
        }
        let spare = template
            .task_group()
            .migrate
            .as_ref()
            .map_or(0, |migrate| migrate.max_parallel());
        let evicted = if self.evicted.is_empty() {
            None
        } else {
            self.evicted.get(&(template.key.clone(), template.group))
        };
        let overdrawn = evicted
            .filter(|_| spare > 0)
            .map_or(0, |evicted| (evicted + 1).saturating_sub(spare));
        Some(Price::Evict {
            class: u8::from(!is_revocable) + run.shelter as u8,
            priority: template.priority(),
            overdrawn,
            runs: runs_of_victim(ledger, run),
        })
    }
}

fn runs_of_victim(ledger: &Ledger, run: &Run) -> u32 {
    let gang = run
        .account
        .is_gang
        .then(|| ledger.queues.job(&run.account.key));
    gang.flatten().map_or(1, |book| book.runs)
}

/// Between queues the cheapest victims are revocable, then not yet running, then no controllers,
/// then of low priority. Guests are neither, and have the top classes for those with shelter.
pub(crate) fn rank_of_victim(ledger: &Ledger, run: &Run) -> Price {
    let job = &run.template.job;
    let marks = match (&run.template.guest, run.shelter) {
        (None, _) => [!job.revocable, run.has_begun, job.controller],
        (Some(_), Shelter::None) => [true, false, run.has_begun],
        (Some(_), shelter) => [true, true, shelter > Shelter::OptedOut],
    };
    Price::Evict {
        class: marks
            .into_iter()
            .fold(0, |class, mark| class * 2 + u8::from(mark)),
        priority: run.template.priority(),
        overdrawn: 0,
        runs: runs_of_victim(ledger, run),
    }
}

/// Each of a node's runs may be a lawful victim while some of them together are not. Then the
/// search is repeated among the cheapest that can all be taken.
fn reclaim<T>(
    standing: &Standing,
    ledger: &mut Ledger,
    need: &Need,
    slot: Slot,
    mut look: impl FnMut(&Ledger) -> T,
) -> Option<Claim<T>> {
    let lacking: Each<bool> = need.lacking(ledger, slot);
    let price = |ledger: &Ledger, run: &Run| {
        if run.is_stopping() {
            return Some(Price::Wait);
        }
        let is_lawful = (ledger.queues).may_take(standing, &lacking, run, &mut Losses::default());
        is_lawful.then(|| rank_of_victim(ledger, run))
    };
    let lawful_together = |ledger: &Ledger, mut runs: Vec<(usize, Price)>| {
        let (all, mut losses) = (ledger.runs(slot), Losses::default());
        runs.sort_by_key(|&(position, price)| (price, std::cmp::Reverse(all[position].since)));
        runs.retain(|&(position, price)| {
            price == Price::Wait
                || (ledger.queues).may_take(standing, &lacking, &all[position], &mut losses)
        });
        runs.iter()
            .map(|(position, _)| all[*position].id)
            .collect::<Vec<_>>()
    };
    let claim = evict::claim(ledger, need, slot, price, &mut look)?;
    if lawful_together(ledger, claim.runs.clone()).len() == claim.runs.len() {
        return Some(claim);
    }
    let all = ledger.runs(slot).iter().enumerate();
    let priced = all.filter_map(|(position, run)| Some((position, price(ledger, run)?)));
    let allowed = lawful_together(ledger, priced.collect());
    let price =
        |ledger: &Ledger, run: &Run| price(ledger, run).filter(|_| allowed.contains(&run.id));
    evict::claim(ledger, need, slot, price, look)
}

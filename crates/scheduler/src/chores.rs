//! What the planner does because time has passed: it lets waiting work reclaim, keeps the queues'
//! accounts of time, and takes back what a lowered max or lost slack no longer allows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use muster_model::allocation::StopReason;
use muster_model::id::JobKey;
use muster_model::resources::Resource;
use muster_model::time::{Span, Timestamp};
use muster_state::{Stop, Usage};

use crate::fleet::Slot;
use crate::ledger::{Ledger, Run, SLACK};
use crate::order::Order;
use crate::place::rank_of_victim;
use crate::queues::{Amounts, QueueId, Queues};

/// Delays that end this close together share one round of claims.
const CLAIM_GRID: Span = Span::millis(250);

#[derive(Default)]
pub(crate) struct Chores {
    /// When the delays of waiting jobs end.
    first_claims: BTreeSet<Timestamp>,
    /// When claims that failed are tried again, and how long the wait for that is.
    retry: Option<(Timestamp, Span)>,
    has_freed_room: bool,
    usage_due: Option<Timestamp>,
    excess_due: Option<Timestamp>,
    /// When each queue that is over its max has to give way.
    over_max: BTreeSet<(Timestamp, QueueId)>,
    /// Nodes whose slack has changed.
    slack_changes: BTreeSet<Slot>,
    /// False until the timers have been set for the present configuration.
    is_set: bool,
    /// For the next plan: evictions that nobody claims, by job.
    pub(crate) stops: BTreeMap<JobKey, Vec<Stop>>,
    /// For the next plan.
    pub(crate) usage: Option<Usage>,
}

impl Chores {
    pub(crate) fn next_deadline(&self) -> Option<Timestamp> {
        let retry = self.retry.map(|(at, _)| at);
        let over_max = self.over_max.first().map(|(at, _)| *at);
        let deadlines = [
            self.first_claims.first().copied(),
            retry,
            self.usage_due,
            self.excess_due,
            over_max,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// For a job that has been blocked in a leaf since some time.
    pub(crate) fn expect_claim(&mut self, leaf: QueueId, since: Timestamp, ledger: &Ledger) {
        if !ledger.queues.is_guaranteed(leaf) {
            return;
        }
        let due = since + ledger.queues[leaf].properties.preemption_delay();
        if due > ledger.now {
            let late = Span((-due.0).rem_euclid(CLAIM_GRID.0));
            self.first_claims.insert(due + late);
        } else {
            let backoff = ledger.queues.settings().backoff;
            self.retry.get_or_insert((ledger.now + backoff, backoff));
        }
    }

    pub(crate) fn room_freed(&mut self) {
        self.has_freed_room = true;
    }

    pub(crate) fn slack_changed(&mut self, slot: Slot) {
        self.slack_changes.insert(slot);
    }

    /// The queues have new numbers or new rules, or what was decided here has been undone.
    pub(crate) fn start_over(&mut self) {
        self.over_max.clear();
        self.is_set = false;
    }

    pub(crate) fn run(&mut self, ledger: &mut Ledger, order: &mut Order) {
        let (now, settings) = (ledger.now, *ledger.queues.settings());
        if !std::mem::replace(&mut self.is_set, true) {
            self.set_timers(ledger);
        }
        let mut claims = false;
        while self.first_claims.first().is_some_and(|at| *at <= now) {
            claims = self.first_claims.pop_first().is_some();
        }
        if std::mem::take(&mut self.has_freed_room)
            && let Some((at, _)) = self.retry
        {
            self.retry = Some((at.min(now + settings.backoff), settings.backoff));
        }
        if claims || self.retry.is_some_and(|(at, _)| at <= now) {
            let doubled = self.retry.filter(|_| !claims).map(|(_, last)| last + last);
            let backoff = doubled
                .unwrap_or(settings.backoff)
                .min(settings.max_backoff);
            claims = order
                .leaves_with_blocked_jobs()
                .any(|it| ledger.queues.is_guaranteed(it));
            self.retry = claims.then_some((now + backoff, backoff));
        }
        if self.excess_due.is_some_and(|at| at <= now) {
            self.excess_due = Some(now + settings.excess_interval);
            ledger.queues.check_excess();
            claims |= ledger.queues.has_exposed_leaf();
        }
        if claims {
            ledger.queues.refresh();
            order.widen(|offer| offer.claims = true);
        }
        if self.usage_due.is_some_and(|at| at <= now) {
            self.usage_due = Some(now + settings.usage_interval);
            self.usage = ledger.queues.advance_usage(now);
        }
        while self.over_max.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, queue)) = self.over_max.pop_first()
        {
            self.enforce_max(queue, ledger);
        }
        while let Some(slot) = self.slack_changes.pop_first() {
            self.revoke(slot, ledger);
        }
    }

    fn set_timers(&mut self, ledger: &Ledger) {
        let (now, queues) = (ledger.now, &ledger.queues);
        self.usage_due = queues.decays_usage().then_some(now);
        self.excess_due = queues
            .checks_excess()
            .then(|| now + queues.settings().excess_interval);
        for id in (0..queues.len()).filter(|id| excess(*id, queues).positive().next().is_some()) {
            let is_on = queues.config.partitions[queues[id].partition].quota_preemption;
            let delay = queues[id].properties.quota_delay.filter(|_| is_on);
            self.over_max.extend(delay.map(|delay| (now + delay, id)));
        }
        let free = &ledger.stock(SLACK).free;
        self.slack_changes
            .extend((0..free.len()).filter(|slot| free[*slot] < 0));
    }

    /// Evicts a queue's cheapest work until it is within its max, from leaves that stay within their
    /// guarantees if that is enough.
    fn enforce_max(&mut self, queue: QueueId, ledger: &mut Ledger) {
        ledger.queues.refresh();
        let victims = cheapest_first(ledger, ledger.all_runs(), |run| {
            ledger.queues.is_within(run.account.leaf, queue)
        });
        for keeps_guarantees in [true, false] {
            for &(slot, position) in &victims {
                let (queues, run) = (&ledger.queues, &ledger.runs(slot)[position]);
                let (leaf, size) = (&queues[run.account.leaf], queues.victim_size(&run.account));
                let helps = excess(queue, queues).positive().any(|(it, _)| {
                    size[it] > 0
                        && (!keeps_guarantees || leaf.kept()[it] - size[it] >= leaf.assured[it])
                });
                if helps {
                    self.evict(slot, position, StopReason::OverQuota, ledger);
                }
            }
        }
    }

    fn revoke(&mut self, slot: Slot, ledger: &mut Ledger) {
        let is_over = |ledger: &Ledger| {
            let kept = ledger.runs(slot).iter().filter(|run| !run.is_stopping());
            kept.map(|run| run.holds(&Resource::SLACK)).sum::<i64>()
                > ledger.stock(SLACK).usable[slot]
        };
        let runs = ledger.runs(slot).iter().map(|run| (slot, run));
        for (slot, position) in cheapest_first(ledger, runs, |run| run.template.job.revocable) {
            if is_over(ledger) {
                self.evict(slot, position, StopReason::Revoked, ledger);
            }
        }
    }

    fn evict(&mut self, slot: Slot, position: usize, reason: StopReason, ledger: &mut Ledger) {
        let account = ledger.runs(slot)[position].account.clone();
        let grace = ledger.queues[account.leaf].properties.grace();
        for (_, id) in ledger.stop_whole(slot, position) {
            let stops = self.stops.entry(account.key.clone()).or_default();
            stops.push(Stop { id, reason, grace });
        }
    }
}

/// By how much a queue is over its max, where it is positive.
fn excess(id: QueueId, queues: &Queues) -> Amounts {
    let (max, kept) = (queues[id].max, queues[id].kept());
    Amounts::from_fn(|measure| max[measure].map_or(0, |max| kept[measure] - max))
}

fn cheapest_first<'a>(
    ledger: &'a Ledger,
    runs: impl Iterator<Item = (Slot, &'a Run)>,
    is_chosen: impl Fn(&Run) -> bool,
) -> Vec<(Slot, usize)> {
    let may_go = |run: &Run| run.template.job.revocable || ledger.queues.is_evictable(run);
    let mut runs: Vec<_> = runs
        .filter(|(_, run)| is_chosen(run) && may_go(run))
        .collect();
    runs.sort_by_cached_key(|(_, run)| (rank_of_victim(ledger, run), Reverse(run.since), run.id));
    let positions = runs.into_iter();
    positions
        .filter_map(|(slot, run)| Some((slot, ledger.position(slot, run.id)?)))
        .collect()
}

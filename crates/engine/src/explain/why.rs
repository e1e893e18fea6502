//! Why a blocked workload waits: the one thing that blocks it, and the smallest change that would let it start.

use std::sync::Arc;

use muster_model::metrics::Metrics;
use muster_model::queue::QueuePath;
use muster_model::queue::report::{Blocker, Why};
use muster_model::time::{Span, Timestamp};

use super::View;
use super::shortfall::Examiner;
use crate::blocked::{Obstacle, Unmet};
use crate::count_of;
use crate::fit::{Unit, forecast};
use crate::ids::WorkloadId;
use crate::ledger::Run;
use crate::preemption::ReclaimRights;
use crate::queues::{LimitCheck, Rule};
use crate::resources::Amounts;

const MAX_HOLDERS: usize = 3;
/// With more units ahead than this, no start is forecast.
const MAX_AHEAD: usize = 200;

pub fn because(queue: &QueuePath, blocker: Blocker, reason: String, remedy: String) -> Why {
    Why {
        queue: queue.clone(),
        blocker,
        reason,
        ahead: None,
        holders: Vec::new(),
        remedy,
        expected_start: None,
    }
}

fn explain(unit: &Unit, blocker: Blocker, reason: String, remedy: String) -> Why {
    let membership = unit.workload().membership.clone().unwrap_or_default();
    because(&membership.queue, blocker, reason, remedy)
}

impl View<'_> {
    /// `None` unless the workload is blocked.
    pub fn why(&mut self, id: &WorkloadId) -> Option<Why> {
        let (turn, blocked) = self.order.blocked(id)?;
        let (unmet, queues) = (blocked.first(), &self.ledger.queues);
        let (unit, is_hopeless) = (&unmet.unit, unmet.is_hopeless());
        let ahead = (self.order.blocked_in(turn.leaf)).take_while(|(other, _)| *other < turn);
        let ahead = ahead.filter(|(_, other)| other.unmet.iter().any(Unmet::lacks_only_room));
        let ahead = count_of(ahead.count());
        let delay_end = blocked.since + queues[turn.leaf].properties.preemption_delay();
        let will_reclaim = !is_hopeless
            && delay_end > self.ledger.now
            && ReclaimRights::of(unit, true, queues).is_some_and(|rights| rights.is_guaranteed);
        let mut why = if let Some(check) = unmet.violation(queues).filter(|_| !is_hopeless) {
            self.over_limit(unit, &check)
        } else if let Obstacle::Reserved(holder) = &unmet.obstacle
            && unmet.has_room(&blocked.preemptor, &mut self.ledger, None)
        {
            self.behind(unit, holder)
        } else {
            self.short_of_room(unit, is_hopeless, ahead)
        };
        if will_reclaim {
            why.remedy = format!(
                "wait, for it is within its guarantee and may reclaim soon; or {}",
                why.remedy
            );
            why.expected_start = why.expected_start.into_iter().chain([delay_end]).min();
        }
        why.ahead = Some(ahead);
        Some(why)
    }

    fn over_limit(&self, unit: &Unit, check: &LimitCheck) -> Why {
        let queues = &self.ledger.queues;
        let counts = |run: &&Run| {
            let class = run.account.class();
            queues.is_within(run.account.leaf, check.queue)
                && match &check.rule {
                    Rule::Max | Rule::Static | Rule::Applications => true,
                    Rule::Holder(name) | Rule::HolderApplications(name) => {
                        run.account.is_held_against(name)
                    }
                    Rule::NonPreemptible => !class.is_preemptible,
                    Rule::Controllers => class.is_controller,
                    Rule::Revocable => class.is_revocable,
                }
        };
        let runs = || self.ledger.all_runs().map(|(_, run)| run).filter(counts);
        let weight = |amounts: &Amounts| amounts[check.resource] as f64;
        let mut ends: Vec<_> = match check.rule.counts_applications() {
            true => (self.holdings(runs(), weight, usize::MAX).iter())
                .filter_map(|holding| Some((holding.until?, 1)))
                .collect(),
            false => runs()
                .filter_map(|run| Some((run.end()?, run.account.size[check.resource])))
                .collect(),
        };
        ends.sort_unstable();
        let mut excess = check.excess();
        let enough = ends.into_iter().find(|(_, amount)| {
            excess -= amount;
            excess <= 0
        });
        let (reason, remedy) = (check.describe(queues), self.remedy_for_limit(check));
        Why {
            holders: self.holdings(runs(), weight, MAX_HOLDERS),
            expected_start: enough.map(|(end, _)| end),
            ..explain(unit, Blocker::QueueLimit, reason, remedy)
        }
    }

    fn remedy_for_limit(&self, check: &LimitCheck) -> String {
        let queues = &self.ledger.queues;
        let path = &queues[check.queue].path;
        let needed = check.show(check.used + check.asked, queues);
        let change = match &check.rule {
            Rule::Max => format!("raise the max of {path} to {needed}"),
            Rule::Static => "lower a static guarantee".to_owned(),
            Rule::Applications => format!("raise the maxapplications of {path} to {needed}"),
            Rule::Holder(name) | Rule::HolderApplications(name) => {
                format!("raise the limit of {name} to {needed}")
            }
            Rule::NonPreemptible if check.limit == 0 => "make the job preemptible".to_owned(),
            Rule::NonPreemptible => {
                format!("make the job preemptible, or raise the guarantee to {needed}")
            }
            Rule::Controllers => format!("raise controller.limit in {path}"),
            Rule::Revocable => format!("raise slack.limit in {path}"),
        };
        if check.asked > check.limit {
            change
        } else if check.rule.counts_applications() {
            format!("let one of the running jobs end, or {change}")
        } else {
            let excess = check.show(check.excess(), queues);
            format!("free {excess} in {path}, or {change}")
        }
    }

    fn behind(&self, unit: &Unit, holder: &WorkloadId) -> Why {
        // These words are shown to every reader of the waiting work, unlike a `Holding`, which is concealed for each.
        let (name, workload) = (holder.name_for(unit.id()), unit.workload());
        let reservation = self.reservations.of(holder);
        let in_same_queue = reservation.filter(|held| held.unit.account.leaf == unit.account.leaf);
        let command = (in_same_queue.filter(|_| name.is_some()))
            .and_then(|held| (self.vocabulary).move_command(workload, Some(held.unit.workload())));
        let overtake = command.unwrap_or_else(|| {
            let name = name.unwrap_or("that work");
            format!("give it a higher priority than {name} has")
        });
        let start = reservation.and_then(|held| held.start);
        let window = start.map(|start| (start - self.ledger.now).0 / Span::seconds(1).0);
        let setting = self.vocabulary.time_limit_setting(workload);
        let remedy = match setting.zip(window.filter(|seconds| *seconds > 1)) {
            Some((setting, seconds)) => format!(
                "set {setting} to {} or less, so that it ends before then; or {overtake}",
                Span::seconds(seconds * 9 / 10)
            ),
            None => overtake,
        };
        let holding = reservation.map(|held| {
            let until = (start.zip(held.unit.duration())).map(|(start, span)| start + span);
            self.holding(&held.unit.account, 0, &held.unit.size, until)
        });
        let name = name.map_or(Metrics::UNNAMED_HOLDER.into(), |id| format!("job {id:?}"));
        let reason = format!("{}{name}, which is ahead of it in line", Metrics::RESERVED);
        Why {
            expected_start: holding.as_ref().and_then(|holding| holding.until),
            holders: holding.into_iter().collect(),
            ..explain(unit, Blocker::Line, reason, remedy)
        }
    }

    fn short_of_room(&mut self, unit: &Arc<Unit>, is_hopeless: bool, ahead: u32) -> Why {
        let examiner = Examiner {
            unit,
            is_hopeless,
            vocabulary: self.vocabulary,
        };
        let mut found = examiner.examine(&mut self.ledger);
        if ahead > 0 && !is_hopeless && found.blocker == Blocker::Shortfall {
            found.blocker = Blocker::Line;
            found.reason = format!("it is number {} in line, and {}", ahead + 1, found.reason);
            if let Some(command) = self.vocabulary.move_command(unit.workload(), None) {
                found.remedy = format!("{command}, and {}", found.remedy);
            }
        }
        let expected_start = match self.reservations.of(unit.id()) {
            Some(reservation) => reservation.start,
            None if is_hopeless => None,
            None => self.expected_start(unit),
        };
        let runs = found.slots.iter().flat_map(|slot| self.ledger.runs(*slot));
        Why {
            holders: self.holdings(runs, |size| size[found.resource] as f64, MAX_HOLDERS),
            expected_start,
            ..explain(unit, found.blocker, found.reason, found.remedy)
        }
    }

    /// Plays the leaf's line forward in order, if everything in it has a time limit.
    fn expected_start(&mut self, unit: &Arc<Unit>) -> Option<Timestamp> {
        let line = self.order.blocked_in(unit.account.leaf);
        let ahead = line.take_while(|(turn, _)| turn.id != *unit.id());
        let ahead = ahead.flat_map(|(_, blocked)| &blocked.unmet);
        let units = (ahead.filter(|unmet| unmet.lacks_only_room()))
            .flat_map(|unmet| std::iter::repeat_n(&unmet.unit, unmet.units as usize));
        let mut units: Vec<_> = units.take(MAX_AHEAD + 1).collect();
        if units.len() > MAX_AHEAD || self.ledger.timed().is_empty() {
            return None;
        }
        units.push(unit);
        forecast(&units, &mut self.ledger)
    }
}

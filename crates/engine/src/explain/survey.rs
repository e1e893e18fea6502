//! Why each waiting copy waits, and above all whether more nodes would help. They would for those that
//! the queues have room for, each counted on top of all that wait ahead of it.

use std::sync::Arc;

use muster_model::metrics::Metrics;

use super::Vocabulary;
use super::shortfall::Examiner;
use crate::blocked::{Obstacle, Unmet};
use crate::count_of;
use crate::fit::Unit;
use crate::ids::{QueueId, ResourceId, WorkloadId};
use crate::ledger::{Ledger, Transaction};
use crate::order::Order;
use crate::queues::LimitCheck;
use crate::reservations::Reservations;
use crate::workload::Shape;

/// For each workload, findings that cover its waiting copies in their order.
pub type Survey = Vec<(WorkloadId, Vec<Finding>)>;

/// About the next so many of a workload's copies: those of one shape, or with `None` of any.
pub struct Finding {
    pub shape: Option<Arc<Shape>>,
    pub copies: u32,
    pub cause: WaitCause,
}

/// Why some copies wait, without the figures, which change all the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    Full,
    /// Not even empty nodes would have room.
    Hopeless,
    Reserved,
    Limit(QueueId, ResourceId),
    /// Its queue has room for it, but not beside those ahead or what is held for one.
    Crowded(QueueId, ResourceId),
    /// There is room for it, but not for the rest of its gang.
    Gang,
}

/// The words for it cost a look at every node, and are found only when needed.
#[derive(Clone)]
pub struct WaitCause {
    pub kind: WaitKind,
    unit: Arc<Unit>,
    limit: Option<LimitCheck>,
}

impl WaitCause {
    pub fn describe(&self, ledger: &mut Ledger, vocabulary: &dyn Vocabulary) -> String {
        let limit = (self.limit.as_ref()).map(|check| check.describe(&ledger.queues));
        let is_held = (self.limit.as_ref()).is_some_and(|check| check.held_for.is_some());
        match (self.kind, limit) {
            (WaitKind::Crowded(..), Some(limit)) if !is_held => {
                format!("with what waits ahead of it, {limit}")
            }
            (_, Some(limit)) => limit,
            // The holder is not named, since it may be in another namespace.
            (WaitKind::Reserved, None) => {
                "the room that it fits in is reserved for work that is ahead of it in line".into()
            }
            (kind, None) => {
                let examiner = Examiner {
                    unit: &self.unit,
                    is_hopeless: kind == WaitKind::Hopeless,
                    vocabulary,
                };
                let reason = examiner.reason_with_counts(ledger);
                match kind {
                    WaitKind::Hopeless => format!("{reason}; {}", Metrics::NEVER_FITS),
                    _ => reason,
                }
            }
        }
    }
}

fn finding(unit: &Arc<Unit>, shape: Option<&Arc<Shape>>, copies: u32, kind: WaitKind) -> Finding {
    Finding {
        shape: shape.cloned(),
        copies,
        cause: WaitCause {
            kind,
            unit: unit.clone(),
            limit: None,
        },
    }
}

pub(crate) fn survey<'a>(
    ids: impl Iterator<Item = &'a WorkloadId>,
    (order, reservations): (&Order, &Reservations),
    ledger: &mut Ledger,
) -> Survey {
    let mut all: Vec<_> = ids.filter_map(|id| order.blocked(id)).collect();
    // What no present node could take must not hide from an autoscaler what one could.
    all.sort_unstable_by_key(|(turn, blocked)| (blocked.first().is_hopeless(), *turn));
    let broken_alone = all.iter().map(|(_, blocked)| {
        let checks = (blocked.unmet.iter()).map(|unmet| unmet.violation(ledger, reservations));
        checks.collect::<Vec<_>>()
    });
    let broken_alone: Vec<_> = broken_alone.collect();
    let mut trial = ledger.begin();
    let of_each = all
        .iter()
        .zip(broken_alone)
        .map(|((turn, blocked), checks)| {
            let each = blocked.unmet.iter().zip(checks);
            let findings = each.flat_map(|(unmet, check)| examine(unmet, check, &mut trial));
            (turn.id.clone(), findings.collect())
        });
    of_each.collect()
}

/// Books as many of the units as the queues have room for. `broken_alone` is the limit that one breaks by itself.
fn examine(
    unmet: &Unmet,
    broken_alone: Option<LimitCheck>,
    trial: &mut Transaction<'_>,
) -> Vec<Finding> {
    let (unit, account) = (&unmet.unit, &unmet.unit.account);
    // The members that a gang has beyond its minimum are tried shape by shape.
    let shape = (unit.shapes().next()).filter(|_| unit.is_gang() && !unmet.is_whole);
    let all = if unmet.is_whole {
        u32::MAX
    } else {
        unmet.units
    };
    let over_limit = |copies, kind: fn(QueueId, ResourceId) -> WaitKind, check: LimitCheck| {
        let mut found = finding(unit, shape, copies, kind(check.queue, check.resource));
        found.cause.limit = Some(check);
        found
    };
    if let Some(check) = broken_alone {
        let kind = if check.held_for.is_some() {
            WaitKind::Crowded
        } else {
            WaitKind::Limit
        };
        return vec![over_limit(all, kind, check)];
    }
    let allowed = match trial.queues.violation(account, &unmet.need) {
        Some(_) => 0,
        None => u32::try_from(trial.queues.headroom(account, &unit.size)).unwrap_or(u32::MAX),
    };
    let (allowed, mut findings) = (allowed.min(unmet.units), Vec::new());
    if allowed > 0 {
        if trial.queues.config.has_tree {
            trial.book_waiting(account.with_size(unit.size.times(allowed.into())));
        }
        let kind = match &unmet.obstacle {
            _ if unmet.is_hopeless() => WaitKind::Hopeless,
            Obstacle::Reserved(_) => WaitKind::Reserved,
            _ => WaitKind::Full,
        };
        match unmet.is_whole {
            true => findings = divide_gang(unit, kind, trial),
            false => findings.push(finding(unit, shape, allowed, kind)),
        }
    }
    if allowed < unmet.units
        && let Some(check) = trial.queues.violation(account, &unmet.need)
    {
        findings.push(over_limit(all - allowed, WaitKind::Crowded, check));
    }
    findings
}

/// Tells the members that a gang lacks room for from those that only wait with them.
fn divide_gang(unit: &Arc<Unit>, lacking: WaitKind, ledger: &mut Ledger) -> Vec<Finding> {
    let (mut trial, mut fitting) = (ledger.begin(), Vec::new());
    for part in &unit.parts {
        let (requirements, mut count) = (&part.requirements, 0);
        for slot in trial
            .fleet
            .feasible(&requirements.shape.filters)
            .slots
            .iter()
        {
            while count < part.copies as usize
                && let Some(room) = requirements.room_on(&trial, slot, unit.copies())
            {
                trial.hold(&room);
                count += 1;
            }
        }
        fitting.push(count_of(count));
    }
    if fitting.iter().sum::<u32>() == unit.copies() {
        // The room is there, and kept for another.
        fitting.fill(0);
    }
    let parts = unit.parts.iter().zip(fitting).flat_map(|(part, fitting)| {
        let shape = Some(&part.requirements.shape);
        [
            finding(unit, shape, fitting, WaitKind::Gang),
            finding(unit, shape, part.copies - fitting, lacking),
        ]
    });
    (parts.chain([finding(unit, None, u32::MAX, WaitKind::Gang)])).collect()
}

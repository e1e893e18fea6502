//! What it costs to take a run's room.

use std::cmp::Reverse;

use muster_model::queue::PreemptionProtection;

use crate::ledger::{Ledger, Run, RunAt};

/// Lower is cheaper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Price {
    /// It is stopping already, and only has to be waited for.
    Wait,
    Evict {
        /// Outranks priority. Below 16.
        tier: u8,
        priority: i32,
        /// How far its group is past the number of runs that it can spare at once.
        overdrawn: u32,
        /// How many go with it, for a gang goes whole.
        runs: u32,
    },
}

impl Price {
    /// Revocable work is cheapest, then the least protected, then that of low priority.
    pub(super) fn within_leaf(ledger: &Ledger, run: &Run, overdrawn: u32) -> Self {
        Self::evict(ledger, run, protection_level(run), overdrawn)
    }

    /// Revocable work is cheapest, then the least protected, then what has yet to begin, then what is
    /// no controller, then that of low priority.
    pub(super) fn between_queues(ledger: &Ledger, run: &Run) -> Self {
        let (has_begun, is_controller) = (run.status.has_begun, run.account.class().is_controller);
        let tier = protection_level(run) << 2 | u8::from(has_begun) << 1 | u8::from(is_controller);
        Self::evict(ledger, run, tier, 0)
    }

    fn evict(ledger: &Ledger, run: &Run, tier: u8, overdrawn: u32) -> Self {
        Self::Evict {
            tier,
            priority: run.template.priority,
            overdrawn,
            runs: (ledger.queues.gang_of(&run.account)).map_or(1, |gang| gang.runs),
        }
    }
}

fn protection_level(run: &Run) -> u8 {
    match run.status.protection {
        _ if run.account.class().is_revocable => 0,
        PreemptionProtection::None => 1,
        PreemptionProtection::OptedOut => 2,
        PreemptionProtection::Budget | PreemptionProtection::Total => 3,
    }
}

/// By their price between queues, and then the youngest first.
pub(super) fn cheapest_first<'a>(
    ledger: &'a Ledger,
    runs: impl Iterator<Item = (RunAt, &'a Run)>,
) -> Vec<RunAt> {
    let mut runs: Vec<_> = runs.collect();
    runs.sort_by_cached_key(|(_, run)| {
        let price = Price::between_queues(ledger, run);
        (price, Reverse(run.status.since), run.id)
    });
    runs.into_iter().map(|(at, _)| at).collect()
}

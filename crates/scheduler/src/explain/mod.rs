//! What the scheduler can say about queues, waiting work and nodes. Asking brings entitlements
//! and reservations up to date, and starts or stops nothing.

mod apps;
mod elsewhere;
mod holders;
mod load;
mod nodes;
mod queues;
mod room;
mod shortfall;
mod why;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::queue::report::RunReport;

pub use self::load::{LongestWait, PoolLoad};
pub use self::nodes::{cheapest_to_vacate, misfit};

pub(crate) use self::shortfall::why_no_room;

pub fn run_report(allocation: &Allocation) -> RunReport {
    let stop = allocation.progress().stop;
    RunReport {
        id: allocation.id(),
        name: allocation.name(),
        namespace: allocation.key().namespace().to_owned(),
        job: allocation.key().id().to_owned(),
        queue: allocation.template.membership.queue.clone(),
        node: allocation.node(),
        state: allocation.run_state(),
        description: stop.map(StopReason::description).unwrap_or_default(),
        create_time: allocation.create_time,
    }
}

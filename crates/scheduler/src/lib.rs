//! Decides what runs where. Changes, time and a seed go in; plans come out.
//!
//! A job's evaluation is *reconciled* into stops, updates and asks; asks are *started* in the *order*
//! of the *queues*, by being *placed* on the *ledger*; the [`Planner`] cuts that work into plans and runs ahead of the log.

mod ask;
mod census;
pub mod check;
mod chores;
mod dry_run;
pub mod entitlement;
pub mod explain;
mod fleet;
mod fragmentation;
mod guests;
mod ledger;
mod order;
mod place;
mod planner;
mod pools;
mod queues;
mod reconcile;
mod reservations;
mod shape;
mod start;
#[cfg(test)]
mod tests;
pub mod upkeep;
mod waiting;
mod work;

pub use dry_run::{DryRun, dry_run};
pub use guests::Answers;
pub use planner::Planner;
pub use reconcile::UpdateCounts;

/// Counts here are bounded by validation, or by the number of nodes, far below `u32::MAX`.
fn count_of(length: usize) -> u32 {
    length.try_into().unwrap_or(u32::MAX)
}

//! The real state machine, scheduler and leader's duties, on a simulated clock and under faults.
//!
//! One seed decides everything: the nodes, what users ask for, and what goes wrong when. Raft
//! itself is not simulated, only what it promises: a leader's proposals commit in order, late,
//! and, if it is replaced, only up to some point.

mod clock;
mod describe;
mod history;
mod injection;
mod judge;
mod leader;
mod log;
mod machine;
#[cfg(test)]
mod tests;
mod users;
mod violation;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::violation::{Failure, Invariant, Violation};
use self::world::World;

/// What a seed put the cluster through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub entries: u64,
    pub allocations: u64,
    pub evictions: u64,
    pub refused_plans: u64,
    pub leader_changes: u64,
    pub nodes_lost: u64,
    pub lost_proposals: u64,
    pub broken_connections: u64,
    pub reboots: u64,
    pub full_disks: u64,
    pub clock_jumps: u64,
    pub restores: u64,
    pub older_disks: u64,
    pub orphans: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.entries += other.entries;
        self.allocations += other.allocations;
        self.evictions += other.evictions;
        self.refused_plans += other.refused_plans;
        self.leader_changes += other.leader_changes;
        self.nodes_lost += other.nodes_lost;
        self.lost_proposals += other.lost_proposals;
        self.broken_connections += other.broken_connections;
        self.reboots += other.reboots;
        self.full_disks += other.full_disks;
        self.clock_jumps += other.clock_jumps;
        self.restores += other.restores;
        self.older_disks += other.older_disks;
        self.orphans += other.orphans;
    }
}

/// Runs one seed, and tells `trace` of each step.
pub fn run(seed: u64, trace: Option<&mut dyn FnMut(&str)>) -> Result<Tally, Failure> {
    run_flawed(seed, None, trace)
}

/// A mistake in the parts that are simulated, for tests to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    NodesDoNotWaitForRoom,
    NodesDoNotRepeatReports,
    LeadersBlameNodesForTheirAbsence,
    ThePlannerMissesEntries,
    NodesTrustAnyServers,
    NodesForgetResults,
    NodesTakeRebootsForSuccess,
    NodesCollectEveryDisk,
    LeadersDoNotWaitForNodes,
    TimersFollowTheWallClock,
}

fn run_flawed(
    seed: u64,
    flaw: Option<Flaw>,
    trace: Option<&mut dyn FnMut(&str)>,
) -> Result<Tally, Failure> {
    let trace = trace.map(|trace| trace as &mut dyn FnMut(&str));
    let simulation = AssertUnwindSafe(move || World::new(seed, flaw, trace).run());
    catch_unwind(simulation).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Failure::Panic(text.unwrap_or_default().to_owned()))
    })
}

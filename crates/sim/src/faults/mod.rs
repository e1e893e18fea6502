//! The real state machine, scheduler and leader's duties, on a simulated clock and under faults.
//!
//! One seed decides everything: the nodes, what users ask for, and what goes wrong when. Raft
//! itself is not simulated, only what it promises: a leader's proposals commit in order, late,
//! and, if it is replaced, only up to some point.

mod clock;
mod conditions;
mod describe;
mod history;
mod injection;
mod judge;
mod kubernetes;
mod leader;
mod log;
mod machine;
mod slurm;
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
    pub bound_pods: u64,
    pub evicted_pods: u64,
    pub refused_bindings: u64,
    pub batch_jobs: u64,
    /// Jobs that a repeated submission made, beside the first.
    pub duplicate_batch_jobs: u64,
    pub preempted_batch_jobs: u64,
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
        self.bound_pods += other.bound_pods;
        self.evicted_pods += other.evicted_pods;
        self.refused_bindings += other.refused_bindings;
        self.batch_jobs += other.batch_jobs;
        self.duplicate_batch_jobs += other.duplicate_batch_jobs;
        self.preempted_batch_jobs += other.preempted_batch_jobs;
    }
}

/// Runs one seed, and tells `trace` of each step.
pub fn run(seed: u64, trace: Option<&mut dyn FnMut(&str)>) -> Result<Tally, Failure> {
    run_with(seed, Backends::of_seed(seed), None, trace)
}

/// The other systems that share the queues with muster's own machines.
#[derive(Clone, Copy, Debug)]
struct Backends {
    kubernetes: bool,
    slurm: bool,
}

impl Backends {
    /// Any four seeds in a row have every combination.
    fn of_seed(seed: u64) -> Self {
        Self {
            kubernetes: seed & 1 != 0,
            slurm: seed & 2 != 0,
        }
    }
}

/// A mistake in the parts that are simulated, for tests to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(test), expect(dead_code, reason = "only tests plant flaws"))]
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
    ListingsOmitBoundPods,
    ListingsShowBoundPodsAsWaiting,
    LeadersIgnoreCheckpoints,
    WatchesMissDeletions,
    BindersIgnoreGangs,
    BindersForgetGangsOnceBound,
    BindersNeverRetry,
    BindersIgnoreNewNodes,
    BindersKeepDeletedPods,
    BindersGiveUpOnLateBindings,
    BatchJobsTakeNoClaim,
    DispatchersDoNotWaitForRoom,
    DispatchersSplitGangs,
    DispatchersSubmitOnlyOnce,
    DispatchersKeepDirectories,
    DispatchersDoNotSearch,
    DispatchersTakePreemptionForSuccess,
}

fn run_with(
    seed: u64,
    backends: Backends,
    flaw: Option<Flaw>,
    trace: Option<&mut dyn FnMut(&str)>,
) -> Result<Tally, Failure> {
    let trace = trace.map(|trace| trace as &mut dyn FnMut(&str));
    let simulation = AssertUnwindSafe(move || World::new(seed, backends, flaw, trace).run());
    catch_unwind(simulation).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Failure::Panic(text.unwrap_or_default().to_owned()))
    })
}

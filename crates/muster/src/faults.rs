//! `muster sim faults`: many seeds on every core, or one seed step by step.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use miette::{Result, bail, miette};
use muster_sim::faults::{self, Failure, Tally};

use crate::output::{self, Pairs, say};

const FAILURES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Faults {
    /// How many seeds to run
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// The first of them
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    from: u32,
    /// Run this seed alone, and print every step
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "from"])]
    replay: Option<u64>,
}

impl Faults {
    pub(crate) fn run(self) -> Result<()> {
        if let Some(seed) = self.replay {
            let outcome = faults::run(seed, Some(&mut |line| say!("{line}")));
            return outcome.map(print).map_err(|broken| miette!("{broken}"));
        }
        let (all, mut failures) = self.run_many();
        print(all);
        failures.sort_by_key(|(seed, _)| *seed);
        for (seed, broken) in failures.iter().take(FAILURES_SHOWN) {
            say!("seed {seed}: {broken}");
        }
        if let Some((first, _)) = failures.first() {
            bail!(
                help = format!("follow one with `muster sim faults -replay {first}`"),
                "{} of {} seeds failed",
                failures.len(),
                self.seeds
            );
        }
        say!("All {} seeds passed.", self.seeds);
        Ok(())
    }

    fn run_many(&self) -> (Tally, Vec<(u64, Failure)>) {
        let (next, end) = (
            AtomicU64::new(self.from.into()),
            u64::from(self.from) + u64::from(self.seeds),
        );
        let progress = output::spinner("running seeds");
        let (sender, outcomes) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
                let (sender, next) = (sender.clone(), &next);
                scope.spawn(move || {
                    let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                    for seed in seeds.take_while(|seed| *seed < end) {
                        sender.send((seed, faults::run(seed, None))).ok();
                    }
                });
            }
            drop(sender);
            let (mut all, mut failures) = (Tally::default(), Vec::new());
            for (done, (seed, outcome)) in outcomes.into_iter().enumerate() {
                match outcome {
                    Ok(tally) => all += tally,
                    Err(broken) => failures.push((seed, broken)),
                }
                progress.set_message(format!(
                    "{done} of {} seeds, {} failed",
                    self.seeds,
                    failures.len()
                ));
            }
            progress.finish_and_clear();
            (all, failures)
        })
    }
}

fn print(tally: Tally) {
    Pairs::default()
        .with("Entries Checked", tally.entries)
        .with("Allocations", tally.allocations)
        .with("Evictions", tally.evictions)
        .with("Refused Plans", tally.refused_plans)
        .with("Leader Changes", tally.leader_changes)
        .with("Lost Proposals", tally.lost_proposals)
        .with("Broken Connections", tally.broken_connections)
        .with("Nodes Lost", tally.nodes_lost)
        .with("Reboots", tally.reboots)
        .with("Full Disks", tally.full_disks)
        .with("Clock Jumps", tally.clock_jumps)
        .with("Restores", tally.restores)
        .with("Older Disks", tally.older_disks)
        .with("Orphans", tally.orphans)
        .with("Bound Pods", tally.bound_pods)
        .with("Evicted Pods", tally.evicted_pods)
        .with("Refused Bindings", tally.refused_bindings)
        .with("Batch Jobs", tally.batch_jobs)
        .with("Duplicate Batch Jobs", tally.duplicate_batch_jobs)
        .with("Preempted Batch Jobs", tally.preempted_batch_jobs)
        .print();
}

//! Tests of the built binary, as a user drives it.

// Makes `#[test]` register a function with `harness`, in every module.
#[macro_use]
extern crate muster_test_macro;

mod agent;
mod clocks;
mod cluster;
mod commands;
mod console;
mod dev_run;
mod devices;
mod diagnosis;
mod discovery;
mod disks;
mod docker;
mod exec;
mod finished_work;
mod fleet;
mod formatting;
mod hand_over;
mod harness;
mod identities;
mod import;
mod job_restart;
mod kept_disks;
mod kubernetes;
mod large_templates;
mod leaving;
mod life_cycles;
mod machine;
mod manual;
mod monitoring;
mod newcomers;
mod node_disks;
mod nomad_commands;
mod pbs;
mod pbs_gangs;
mod provisions;
mod queues;
mod recovery;
mod restore;
mod secrets;
mod security;
mod servers;
mod shell;
mod short_tasks;
mod slurm;
mod slurm_access;
mod slurm_jobs;
mod slurm_pitfalls;
mod slurm_queues;
mod slurm_restore;
mod slurm_signals;
mod slurm_sites;
mod storage;
mod submit;
mod tasks;
mod vault;

fn main() -> std::process::ExitCode {
    harness::run()
}

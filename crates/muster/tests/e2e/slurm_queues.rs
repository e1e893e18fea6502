//! A real Slurm beside muster's own node, under the same queues; and its jobs while servers crash.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::cluster::{until, wait_for};
use crate::slurm::{Site, Slurm, hpc_job};
use crate::slurm_jobs::with_options;

/// Its own node has room for one task at a time.
fn site_with_node(slurm: &Arc<Slurm>) -> Site {
    slurm.site_with("", "client { cpu_total_compute = 15 }", &["-dev"])
}

/// Shell text that adds a line to `$SCRATCH/ran`, saying what runs and where.
const NOTE: &str = "echo $NOMAD_ALLOC_NAME $${SLURM_JOB_ID:+in-slurm} >>$SCRATCH/ran";

fn noting(id: &str, pool: &str, then: &str) -> Value {
    hpc_job(id, pool, &format!("{NOTE}; {then}"))
}

fn notes(site: &Site) -> Vec<String> {
    let mut lines: Vec<_> = site.read("ran").lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn work_overflows_to_slurm_and_from_it_and_never_runs_in_both() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = site_with_node(&slurm);
    let overflowing = |mut job: Value, pool: &str| {
        job["Overflow"] = json!({"Pool": pool, "After": 1_000_000_000});
        job
    };
    until(
        || site.server.get("/v1/node/pool/default/nodes")[0]["Status"].clone(),
        "ready",
    );
    let mut sweep = overflowing(noting("sweep", "default", &wait_for("go")), "hpc");
    sweep["TaskGroups"][0]["Count"] = 3.into();
    site.submit(&sweep);
    let swept = ["sweep.g[0]", "sweep.g[1] in-slurm", "sweep.g[2] in-slurm"];
    until(|| notes(&site), swept);

    // It keeps its place in Slurm's queue for as long as the node is full.
    let stuck = with_options(noting("stuck", "hpc-batch", "true"), &["--hold"]);
    let first = site.place(&overflowing(stuck, "default"));
    site.await_event(&first, "JobHeldUser");
    site.run("job why stuck").prints("JobHeldUser");
    site.touch("go");
    let second = &site.allocations("stuck", 2)[1];
    site.await_status(second, "complete");
    assert_eq!(slurm.field(&first, "State"), "CANCELLED");
    until(
        || site.server.get("/v1/job/sweep")["Status"].clone(),
        "dead",
    );
    assert_eq!(notes(&site), [&["stuck.g[0]"], &swept[..]].concat());
}

#[test]
fn work_overflows_from_a_partition_that_will_not_take_it() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = site_with_node(&slurm);
    site.wrap("sbatch", "echo 'sbatch: error: Batch job submission failed: Required partition not available (inactive or drain)' >&2; exit 1");
    let mut sweep = noting("sweep", "hpc-batch", "true");
    sweep["Overflow"] = json!({"Pool": "default", "After": 1_000_000_000});
    sweep["TaskGroups"][0]["Count"] = 12.into();
    site.submit(&sweep);
    until(
        || site.server.get("/v1/job/sweep")["Status"].clone(),
        "dead",
    );
    let mut expected: Vec<_> = (0..12).map(|index| format!("sweep.g[{index}]")).collect();
    expected.sort();
    assert_eq!(notes(&site), expected);
}

#[test]
fn one_queues_max_holds_across_slurm_and_own_nodes() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = site_with_node(&slurm);
    let queues = "partitions: [{queues: [{name: lab, resources: {max: {memory: 32Mi}}}]}]";
    site.server
        .change("PUT", "/v1/queues/config", &json!({"Source": queues}));
    let in_lab = |id, pool| {
        let mut job = noting(id, pool, &wait_for(id));
        job["Queue"] = "lab".into();
        job
    };
    let is_held = |id: &str| {
        site.run(&format!("job why {id}"))
            .prints("root.lab has a max of 32Mi");
        site.allocations(id, 0);
    };
    // What is only queued in Slurm is charged too.
    let queued = site.place(&with_options(in_lab("queued", "hpc-batch"), &["--hold"]));
    site.await_event(&queued, "JobHeldUser");
    site.await_status(&site.place(&in_lab("own", "default")), "running");
    site.submit(&in_lab("third", "hpc-batch"));
    is_held("third");

    site.touch("own");
    site.await_status(&site.allocations("third", 1)[0], "running");
    site.submit(&in_lab("fourth", "default"));
    is_held("fourth");
    site.stop("queued", false);
    site.await_status(&site.allocations("fourth", 1)[0], "running");
    for id in ["third", "fourth"] {
        site.touch(id);
        site.await_status(&site.allocations(id, 1)[0], "complete");
    }
    assert_eq!(
        notes(&site),
        ["fourth.g[0]", "own.g[0]", "third.g[0] in-slurm"]
    );
}

#[test]
fn an_excluded_node_gets_no_new_job_even_after_a_restart() {
    let Some(slurm) = Slurm::shared() else { return };
    let mut site = slurm.site("");
    site.run("node pool list").prints("hpc-batch").prints("4/4");
    site.run("node status n3").prints("GPUs Used");
    site.run("node device -disable n3 0")
        .exits(1)
        .complains("no switch for a single one");
    site.run("node eligibility -disable n9").exits(1);
    for node in ["n1", "n2"] {
        site.run(&format!("node eligibility -disable {node}"))
            .exits(0);
    }
    site.server.end(Signal::SIGKILL);
    site.server.start_again();
    until(
        || site.run("node status").stdout.matches("ineligible").count(),
        2,
    );

    let run_without = |id, others: &str| {
        let job = hpc_job(id, "hpc-batch", "echo $SLURMD_NODENAME");
        site.finish(&with_options(job, &["--exclude", others]), "complete")
    };
    let (id, node) = run_without("first", "n3");
    assert_eq!(node, "n4\n");
    site.run(&format!("alloc status {id}")).prints("= n4");
    site.run("node status n4").prints(&id[..8]);

    let job = hpc_job("second", "hpc-batch", "echo $SLURMD_NODENAME");
    let id = site.place(&with_options(job, &["--exclude", "n[3-4]"]));
    site.await_event(&id, "does not fit while n1 and 1 more are ineligible");
    site.run("node eligibility -enable n1").exits(0);
    until(|| site.run(&format!("alloc logs {id}")).stdout, "n1\n");
}

#[test]
fn a_queued_job_is_told_its_exclusions_after_a_failure_and_after_a_restart() {
    let Some(slurm) = Slurm::shared() else { return };
    let mut site = slurm.site("");
    let id = site.place(&with_options(
        hpc_job("held", "hpc-batch", "true"),
        &["--hold"],
    ));
    site.await_event(&id, "JobHeldUser");
    let job = slurm.field(&id, "JobID");
    let is_excluded = || {
        slurm
            .run(&format!("squeue -h -j {job} -o %x"))
            .contains("n1")
    };
    let failing = "case $* in *ExcNodeList*) echo >>$SCRATCH/failed; exit 1;; esac; real \"$@\"";

    site.wrap("scontrol", failing);
    site.run("node eligibility -disable n1").exits(0);
    until(|| site.read("failed").is_empty(), false);
    site.wrap("scontrol", "real \"$@\"");
    until(is_excluded, true);

    site.wrap("scontrol", failing);
    site.run("node eligibility -enable n1").exits(0);
    site.server.end(Signal::SIGKILL);
    site.remove("bin/scontrol");
    site.server.start_again();
    until(is_excluded, false);
    site.stop("held", false);
    until(|| slurm.field(&id, "State"), "CANCELLED");
}

/// `MUSTER_TEST_SEED` chooses other moments.
#[test]
fn each_of_200_jobs_runs_once_while_the_server_is_killed_and_the_controller_paused() {
    const JOBS: usize = 200;
    const ROUNDS: usize = 10;
    let Some(slurm) = Slurm::own("") else { return };
    let mut site = slurm.site("command_timeout = \"15s\"");
    site.wrap("sbatch", "echo >>$SCRATCH/submits; real \"$@\"");
    let submits = |site: &Site| site.read("submits").lines().count();
    let seed = std::env::var("MUSTER_TEST_SEED").map_or(1, |it| it.parse().unwrap());
    let mut dice = StdRng::seed_from_u64(seed);
    let ids: Vec<_> = (0..JOBS).map(|number| format!("j{number:03}")).collect();
    for (round, ids) in ids.chunks(JOBS / ROUNDS).enumerate() {
        let (before, pauses) = (submits(&site), round % 3 == 1);
        if pauses {
            until(|| site.health(), "");
        }
        for id in ids {
            site.submit(&hpc_job(
                id,
                "hpc-batch",
                "echo $NOMAD_JOB_ID >>$SCRATCH/ran",
            ));
        }
        until(|| submits(&site) > before, true);
        if pauses {
            slurm.signal_controller(Signal::SIGSTOP);
        }
        // The longest outlast the five seconds after which sbatch gives up.
        let longest = if pauses { 8000 } else { 1500 };
        sleep(Duration::from_millis(dice.random_range(0..longest)));
        site.server.end(Signal::SIGKILL);
        site.server.start_again();
        if pauses {
            sleep(Duration::from_millis(dice.random_range(0..2000)));
            slurm.signal_controller(Signal::SIGCONT);
        }
        until(
            || site.server.get("/v1/hpc")[0]["SampleTime"].is_null(),
            false,
        );
    }
    for id in &ids {
        site.await_status(&site.allocations(id, 1)[0], "complete");
    }
    until(|| slurm.run("squeue -h"), "");
    assert_eq!(notes(&site), ids);
    println!("sbatch was called {} times", submits(&site));

    ids.iter().for_each(|id| site.stop(id, true));
    site.server.end(Signal::SIGKILL);
    site.server.start_again();
    until(|| site.directories().len(), 0);
    let records = || {
        site.server
            .request("GET", "/v1/allocations", "")
            .1
            .matches("BatchJob")
            .count()
    };
    until(records, 0);
    assert_eq!(
        site.server.get("/v1/allocations").as_array().unwrap().len(),
        JOBS
    );
}

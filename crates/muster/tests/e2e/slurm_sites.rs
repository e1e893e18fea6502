//! A real Slurm under a site's rules: limits that refuse jobs, private jobs, and administrators' changes.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{until, wait_for};
use crate::machine::{has, succeeds};
use crate::slurm::{Slurm, hpc_job, peer};
use crate::slurm_jobs::{AWAIT_SIGNAL, with_options};
use crate::slurm_pitfalls::await_calls;

#[test]
fn a_job_that_cannot_be_launched_is_explained() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("");
    let job = with_options(hpc_job("absent", "hpc-batch", "true"), &["--input=/absent"]);
    let (id, _) = site.finish(&job, "failed");
    site.await_event(&id, "could not be launched");
}

/// Such limits need an accounting database, so a wrapper replays what `sbatch` said with one.
#[test]
fn a_refusal_holds_up_no_job_that_asks_for_something_else() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("");
    let recorded = peer("slurm-output");
    site.wrap(
        "sbatch",
        &format!(
            "[ -e $SCRATCH/lifted ] || for word; do case $word in
              --comment=sbatch-*) cat {recorded:?}/${{word#*=}}.err >&2; exit 1;;
              --cpus-per-task=2) cat {recorded:?}/sbatch-submit-limit.err >&2; exit 1;;
            esac; done; real \"$@\""
        ),
    );
    let refused = |case: &str| {
        let mut job = hpc_job(case, "hpc-batch", "true");
        job["Priority"] = 90.into();
        site.place(&with_options(job, &[&format!("--comment=sbatch-{case}")]))
    };
    let [large, limited, unanswered] = ["group-limit", "submit-limit", "timed-out"].map(refused);
    site.await_status(&large, "failed");
    site.await_event(&large, "QOSGrpCpuLimit");
    site.await_event(&limited, "QOSMaxSubmitJobPerUserLimit");
    site.await_event(&unanswered, "No answer from Slurm");

    // Nor does one group hold up another of its job.
    let mut job = hpc_job("mixed", "hpc-batch", "true");
    let mut wide: Value = job["TaskGroups"][0].clone();
    (wide["Name"], wide["Tasks"][0]["Resources"]) =
        ("a".into(), json!({"Cores": 2, "MemoryMB": 16}));
    job["TaskGroups"].as_array_mut().unwrap().insert(0, wide);
    site.submit(&job);
    let groups = site.allocations("mixed", 2);
    site.await_event(&groups[0], "does not take it for now");
    site.await_status(&groups[1], "complete");
    site.finish(&hpc_job("plain", "hpc-batch", "true"), "complete");

    site.touch("lifted");
    for id in [&limited, &unanswered, &groups[0]] {
        site.await_status(id, "complete");
    }
}

/// Slurm hides nothing from root, so a wrapper makes the listing of all jobs as another user.
#[test]
fn a_job_that_is_hidden_from_the_listing_is_followed_to_its_end() {
    let as_other = ["--reuid=daemon", "true"];
    if !has("setpriv, as root", succeeds("setpriv", &as_other)) {
        return;
    }
    let Some(slurm) = Slurm::own("PrivateData=jobs") else {
        return;
    };
    let site = slurm.site("file_grace = \"1ms\"");
    site.wrap("sacct", "echo >>$SCRATCH/accounts; exit 1");
    site.wrap(
        "squeue",
        "case \" $* \" in *' -u '*) real \"$@\"; exit;; esac; echo >>$SCRATCH/polls
        PATH=${PATH#*:} setpriv --reuid=daemon squeue \"$@\" | tee -a $SCRATCH/listed",
    );
    let running = site.place(&hpc_job("running", "hpc-batch", AWAIT_SIGNAL));
    let held = hpc_job("queued", "hpc-batch", &wait_for("go"));
    let queued = site.place(&with_options(held, &["--hold"]));
    site.await_status(&running, "running");
    site.await_event(&queued, "JobHeldUser");
    await_calls(&site, "polls");
    assert_eq!(
        [&running, &queued].map(|id| site.status(id)),
        ["running", "pending"]
    );

    let name = slurm.field(&running, "Name");
    slurm.run(&format!("scancel {}", slurm.field(&running, "JobID")));
    site.await_event(&running, "Cancelled in Slurm");
    // A late copy of a job that has ended is found too.
    let stray = slurm.run(&format!("sbatch --parsable --hold -J {name} --wrap true"));
    until(
        || slurm.run(&format!("squeue -h -t all -j {stray} -o %T")),
        "CANCELLED",
    );
    slurm.run(&format!(
        "scontrol release {}",
        slurm.field(&queued, "JobID")
    ));
    site.touch("go");
    site.await_status(&queued, "complete");
    assert_eq!(
        (site.read("listed"), site.read("accounts")),
        Default::default()
    );
}

#[test]
fn exclusions_that_others_gave_a_queued_job_outlast_musters_and_its_leaders() {
    let Some(slurm) = Slurm::shared() else { return };
    let mut site = slurm.site("");
    site.run("node eligibility -disable n1").exits(0);
    let id = site.place(&with_options(
        hpc_job("held", "hpc-batch", "true"),
        &["--hold"],
    ));
    site.await_event(&id, "JobHeldUser");
    let job = slurm.field(&id, "JobID");
    let excluded = || {
        slurm.run(&format!(
            "echo $(scontrol show hostnames \"$(squeue -h -j {job} -o %x)\" | sort)"
        ))
    };
    slurm.run(&format!("scontrol update job={job} ExcNodeList=n1,n3"));

    site.server.end(Signal::SIGKILL);
    site.wrap("squeue", "echo >>$SCRATCH/polls; real \"$@\"");
    site.wrap("scontrol", "echo \"$*\" >>$SCRATCH/calls; real \"$@\"");
    site.server.start_again();
    await_calls(&site, "polls");
    assert_eq!(excluded(), "n1 n3");
    assert!(
        !fs::read_to_string(site.scratch("calls"))
            .unwrap()
            .contains("ExcNodeList")
    );

    for (changes, expected) in [
        (&["-disable n3", "-disable n2"][..], "n1 n2 n3"),
        (&["-enable n3", "-enable n2", "-enable n1"], "n3"),
    ] {
        for change in changes {
            site.run(&format!("node eligibility {change}")).exits(0);
        }
        until(excluded, expected);
    }
    site.stop("held", false);
    until(|| slurm.field(&id, "State"), "CANCELLED");
}

//! What has gone wrong for other programs that submit to Slurm.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{FOREVER, until, wait_for};
use crate::slurm::{Site, Slurm, hpc_job, side_by_side};
use crate::slurm_jobs::{exit_code, with_options};

/// Shell text that adds a line to a file in `$SCRATCH`.
fn tally(name: &str) -> String {
    format!("echo $SLURM_JOB_ID >>$SCRATCH/{name}")
}

fn count(site: &Site, name: &str) -> usize {
    site.read(name).lines().count()
}

/// Waits until a wrapper has tallied a few more calls.
pub(crate) fn await_calls(site: &Site, name: &str) {
    let before = count(site, name);
    until(|| count(site, name) > before + 3, true);
}

/// Has `squeue` leave out every job whose name is in `$SCRATCH/purged`, as Slurm does some minutes
/// after a job's end.
fn purging(site: &Site) {
    site.touch("purged");
    let script = "echo >>$SCRATCH/polls; all=$(real \"$@\") || exit; echo \"$all\" | grep -vFf $SCRATCH/purged; true";
    site.wrap("squeue", script);
}

fn purge(site: &Site, id: &str) {
    let mut file = fs::File::options()
        .append(true)
        .open(site.scratch("purged"))
        .unwrap();
    std::io::Write::write_all(&mut file, format!("{id}\n").as_bytes()).unwrap();
}

#[test]
fn a_controller_that_does_not_answer_loses_and_doubles_nothing() {
    let Some(slurm) = Slurm::own("") else { return };
    let mut site = slurm.site("command_timeout = \"20s\"");
    site.wrap("sbatch", "echo >>$SCRATCH/submits; real \"$@\"");
    let steady = site.place(&hpc_job(
        "steady",
        "hpc-batch",
        &format!("{}; {}", tally("steady"), wait_for("go")),
    ));
    let queued = site.place(&with_options(
        hpc_job("queued", "hpc-batch", &tally("queued")),
        &["--hold"],
    ));
    site.await_status(&steady, "running");
    site.await_event(&queued, "JobHeldUser");

    // sbatch times out, and yet the controller takes the job when it goes on.
    slurm.signal_controller(Signal::SIGSTOP);
    let [late, dropped] =
        ["late", "dropped"].map(|name| site.place(&hpc_job(name, "hpc-batch", &tally(name))));
    until(|| count(&site, "submits"), 4);
    site.stop("dropped", false);
    site.await_event(&late, "No answer from Slurm");
    until(|| site.health().contains("listing jobs"), true);
    site.server.end(Signal::SIGKILL);
    site.server.start_again();
    until(|| site.health().contains("listing jobs"), true);
    let states = [&steady, &queued, &late, &dropped].map(|id| site.status(id));
    assert_eq!(states, ["running", "pending", "pending", "pending"]);

    slurm.signal_controller(Signal::SIGCONT);
    site.touch("go");
    slurm.run(&format!(
        "scontrol release {}",
        slurm.field(&queued, "JobID")
    ));
    for id in [&steady, &queued, &late, &dropped] {
        site.await_status(id, "complete");
    }
    until(|| slurm.run("squeue -h"), "");
    assert_eq!(
        ["steady", "queued", "late", "dropped"].map(|it| count(&site, it)),
        [1, 1, 1, 0]
    );
    until(|| site.health(), "");
}

#[test]
fn a_failed_node_or_a_requeue_never_makes_two_copies() {
    let Some(slurm) = Slurm::own("") else { return };
    let site = slurm.site("");
    // A second copy finds the lock taken.
    let script = |name| {
        format!(
            "exec 9>$SCRATCH/{name}.lock; flock -n 9 || exit 66; {}; [ $(wc -l <$SCRATCH/{name}) = 2 ] || {FOREVER}",
            tally(name)
        )
    };
    let upset = |name, nodes, ending: &str, act: &dyn Fn(&str) -> String| {
        let mut job = with_options(
            hpc_job(name, "hpc-batch", &script(name)),
            &["--exclude", nodes],
        );
        job["TaskGroups"][0]["ReschedulePolicy"] = json!({"Attempts": 1, "Interval": 3_600_000_000_000_u64, "Delay": 5_000_000_000_u64, "DelayFunction": "constant", "Unlimited": false});
        let first = site.place(&job);
        until(|| count(&site, name), 1);
        slurm.run(&act(&first));
        site.await_event(&first, ending);
        site.await_status(&site.allocations(name, 2)[1], "complete");
        assert_eq!(count(&site, name), 2);
    };
    let fail_node = |id: &str| {
        format!(
            "scontrol update nodename={} state=down reason=test",
            slurm.field(id, "NodeList")
        )
    };
    let requeue = |id: &str| {
        format!(
            "scontrol update job={0} requeue=1; scontrol requeue {0}",
            slurm.field(id, "JobID")
        )
    };
    side_by_side(&[
        &|| upset("node", "n[3-4],unknown", "NODE_FAIL", &fail_node),
        &|| upset("requeued", "n[1-2]", "Preempted in Slurm", &requeue),
    ]);
}

#[test]
fn a_result_arrives_whatever_slurm_forgets() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("file_grace = \"15s\"");
    purging(&site);
    site.wrap("sacct", "cat $SCRATCH/accounts");
    let started = |name, script: &str| {
        let id = site.place(&hpc_job(name, "hpc-batch", script));
        site.await_status(&id, "running");
        id
    };
    let purged_between_polls = || {
        let id = started("purged", &format!("{}; exit 7", wait_for("end")));
        purge(&site, &id);
        site.touch("end");
        site.await_status(&id, "failed");
        assert_eq!(exit_code(&site, &id), 7);
    };
    let only_in_the_accounts = || {
        let id = started("accounted", FOREVER);
        let [job, user, name] = ["JobID", "UserName", "Name"].map(|it| slurm.field(&id, it));
        fs::write(
            site.scratch("accounts"),
            format!("{job}|CANCELLED by 1000|0:15|{user}|{name}\n"),
        )
        .unwrap();
        purge(&site, &id);
        slurm.run(&format!("scancel {job}"));
        site.await_event(&id, "Cancelled in Slurm");
    };
    let killed_without_an_exit_file = || {
        // Its parent is its supervisor, and that one's is the job script.
        let id = started(
            "killed",
            &format!(
                "{}; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat)",
                wait_for("kill")
            ),
        );
        purge(&site, &id);
        site.touch("kill");
        site.await_status(&id, "lost");
    };
    side_by_side(&[
        &purged_between_polls,
        &only_in_the_accounts,
        &killed_without_an_exit_file,
        &|| files_may_come_late(&slurm),
        &|| a_time_limit_fails_the_job(&slurm),
    ]);
}

/// The directory is hidden while the server cannot list jobs, and stays hidden for some polls more.
fn files_may_come_late(slurm: &std::sync::Arc<Slurm>) {
    let site = slurm.site("");
    let id = site.place(&hpc_job(
        "late",
        "hpc-batch",
        &format!("{}; echo done", wait_for("end")),
    ));
    site.await_status(&id, "running");
    site.wrap("squeue", "exit 1");
    until(|| site.health().contains("listing jobs"), true);
    site.touch("end");
    until(|| slurm.field(&id, "State"), "COMPLETED");
    let directory = site.directories().remove(0);
    let files = [("exit", "hidden-exit"), ("0/journal", "hidden-journal")];
    for (file, hidden) in files {
        fs::rename(directory.join(file), site.scratch(hidden)).unwrap();
    }
    purging(&site);
    purge(&site, &id);
    await_calls(&site, "polls");
    assert_eq!(site.status(&id), "running");
    for (file, hidden) in files {
        fs::rename(site.scratch(hidden), directory.join(file)).unwrap();
    }
    site.await_status(&id, "complete");
}

/// The task keeps its script from writing an exit file, as a SIGKILL may. Slurm looks at time limits
/// twice a minute, so the limit is made to have passed already.
fn a_time_limit_fails_the_job(slurm: &std::sync::Arc<Slurm>) {
    let site = slurm.site("");
    let mut job = with_options(
        hpc_job(
            "slow",
            "hpc-batch",
            &format!("mkdir ../../../exit.new; {FOREVER}"),
        ),
        &["--time=1"],
    );
    job["TaskGroups"][0]["ReschedulePolicy"] = json!({"Attempts": 0, "Unlimited": false});
    let id = site.place(&job);
    site.await_status(&id, "running");
    slurm.run(&format!(
        "scontrol update job={} EndTime=now+1",
        slurm.field(&id, "JobID")
    ));
    site.await_status(&id, "failed");
    site.await_event(&id, "time limit");
    assert!(!site.directories()[0].join("exit").exists());
}

#[test]
fn a_job_dir_that_is_out_of_reach_loses_no_result() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("file_grace = \"1s\"");
    let id = site.place(&hpc_job("unmounted", "hpc-batch", &wait_for("end")));
    site.await_status(&id, "running");
    site.wrap("squeue", "exit 1");
    until(|| site.health().contains("listing jobs"), true);
    site.touch("end");
    until(|| slurm.field(&id, "State"), "COMPLETED");
    fs::rename(site.scratch("jobs"), site.scratch("away")).unwrap();
    purging(&site);
    purge(&site, &id);
    until(|| site.health().contains("cannot reach"), true);
    assert_eq!(site.status(&id), "running");
    fs::rename(site.scratch("away"), site.scratch("jobs")).unwrap();
    site.await_status(&id, "complete");
}

#[test]
fn a_sites_ways_do_not_lose_a_job() {
    let Some(slurm) = Slurm::shared() else { return };
    let moved_and_renamed = || {
        let site = slurm.site("");
        let id = site.place(&with_options(
            hpc_job("moved", "hpc-urgent", "echo $SLURM_JOB_PARTITION"),
            &["--hold"],
        ));
        site.await_event(&id, "JobHeldUser");
        let job = slurm.field(&id, "JobID");
        // Without an accounting database, Slurm 26.05 refuses the move.
        let partition = slurm.run(&format!(
            "scontrol update job={job} partition=batch; scontrol update job={job} name=other && \
            squeue -h -j {job} -o %P && scontrol release {job}"
        ));
        site.await_status(&id, "complete");
        assert_eq!(site.log(&id, "main.stdout").trim(), partition);
    };
    let wrapped = || {
        let site = slurm.site("");
        for (name, script) in [
            ("suffix", "echo \"$(real \"$@\");cluster\""),
            ("silent", "real \"$@\" >/dev/null"),
            ("banner", "real \"$@\"; echo Balance:; echo 999999"),
            ("twice", "real \"$@\" >/dev/null; real \"$@\""),
        ] {
            site.wrap("sbatch", script);
            let (id, _) = site.finish(&hpc_job(name, "hpc-batch", &tally(name)), "complete");
            site.await_event(
                &id,
                &format!("Completed in Slurm as job {}", site.read(name).trim()),
            );
            assert_eq!(count(&site, name), 1);
        }
    };
    let inherited_variables = || {
        let mut site = slurm.site("");
        site.server.end(Signal::SIGTERM);
        for (name, value) in [
            ("SLURM_MEM_PER_NODE", "9999"),
            ("SQUEUE_PARTITION", "urgent"),
            ("SERVERS_SECRET", "s"),
        ] {
            site.server.set_variable(name, value.as_ref());
        }
        site.server.start_again();
        let job = hpc_job(
            "steps",
            "hpc-batch",
            "SLURM_OVERLAP=1 srun echo step$SERVERS_SECRET",
        );
        assert_eq!(
            site.finish(&with_options(job, &["--mem-per-cpu=16"]), "complete")
                .1,
            "step\n"
        );
    };
    side_by_side(&[&moved_and_renamed, &wrapped, &inherited_variables, &|| {
        the_eleventh_waits(&slurm)
    }]);
}

/// Such limits need an accounting database, so a wrapper enforces this one.
fn the_eleventh_waits(slurm: &std::sync::Arc<Slurm>) {
    let site = slurm.site("");
    site.wrap(
        "sbatch",
        "exec 9>$SCRATCH/lock; flock 9
        [ $(squeue -h -o %k | grep -c limited) -lt 10 ] && { real \"$@\"; exit; }
        echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1",
    );
    let mut job = with_options(
        hpc_job("many", "hpc-batch", &tally("ran")),
        &["--hold", "--comment=limited"],
    );
    job["TaskGroups"][0]["Count"] = 11.into();
    site.submit(&job);
    let ids = site.allocations("many", 11);
    let release =
        "squeue -h -t pending -o '%i %k' | sed -n 's/ limited//p' | xargs -r scontrol release";
    until(
        || {
            ids.iter()
                .any(|id| site.story(id).contains("does not take it for now"))
        },
        true,
    );
    until(
        || {
            slurm.run(&format!("{release} || true"));
            std::thread::sleep(std::time::Duration::from_millis(300));
            count(&site, "ran")
        },
        11,
    );
    ids.iter().for_each(|id| site.await_status(id, "complete"));
}

#[test]
fn strays_stay_until_they_are_released_and_other_peoples_jobs_are_left_alone() {
    let Some(slurm) = Slurm::shared() else { return };
    let mut site = slurm.site("sweep_interval = \"1s\"");
    let id = site.place(&hpc_job("kept", "hpc-batch", &wait_for("go")));
    site.await_status(&id, "running");
    let name = slurm.field(&id, "Name");
    let [stray, foreign] = [
        "00000000-0000-0000-0000-00000000000",
        "00000000-0000-0000-0000-00000000001",
    ]
    .map(|it| format!("{it}1"));
    let names = [name.replace(&id, &stray), format!("muster-0-{foreign}")];
    for name in &names {
        fs::create_dir(site.scratch("jobs").join(name)).unwrap();
        slurm.run(&format!("sbatch --hold -o /dev/null -J {name} --wrap true"));
    }
    // Nothing has run in a draft, or in a directory whose claim muster took.
    let [draft, sealed] = ["2.draft", "3"].map(|end| {
        site.scratch("jobs")
            .join(name.replace(&id, &format!("{}{end}", &stray[..35])))
    });
    fs::create_dir(draft).unwrap();
    fs::create_dir(site.scratch("sealed")).unwrap();
    std::os::unix::fs::symlink("job.cancelled", site.scratch("sealed/claim")).unwrap();
    fs::rename(site.scratch("sealed"), sealed).unwrap();
    until(|| site.directories().len(), 3);
    until(|| site.run("node orphans").stdout.contains(&names[0]), true);
    assert_eq!(slurm.field(&stray, "State"), "PENDING");
    site.run(&format!("node orphans release {stray}")).exits(0);
    until(|| slurm.field(&stray, "State"), "CANCELLED");
    until(|| site.directories().len(), 2);
    assert_eq!(slurm.field(&foreign, "State"), "PENDING");
    slurm.run("sbatch --hold -o /dev/null -J 'two|lines\n1|COMPLETED|' --wrap true");
    let others = || site.run("node pool jobs hpc-batch").stdout;
    until(|| others().contains("two|lines 1|COMPLETED|"), true);
    assert!(others().contains(&names[1]) && !others().contains(&name));

    // A purge that the server had no time to act on is finished when it comes back.
    site.wrap("rm", "exit 1");
    site.touch("go");
    site.await_status(&id, "complete");
    site.stop("kept", true);
    until(|| site.health().contains("removing directories"), true);
    site.server.end(Signal::SIGKILL);
    site.remove("bin/rm");
    site.server.start_again();
    until(
        || site.directories(),
        [site.scratch("jobs").join(&names[1])],
    );
}

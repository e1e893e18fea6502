//! Jobs on a real Slurm, as their owners see them.

use std::fs;
use std::io::BufRead;

use serde_json::{Value, json};

use crate::cluster::{FOREVER, is_alive, task, until, wait_for};
use crate::slurm::{Site, Slurm, hpc_job, side_by_side};

pub(crate) const HOSTILE: &str =
    "a'b\"c $(touch $SCRATCH/ran) `touch $SCRATCH/ran` \\ \u{81}é *\n#SBATCH -N9\n; %j !";
/// It goes on until it gets a signal, and is quick to act on one.
pub(crate) const AWAIT_SIGNAL: &str = "while :; do sleep 600 & wait; done";

pub(crate) fn main_task(job: &mut Value) -> &mut Value {
    &mut job["TaskGroups"][0]["Tasks"][0]
}

pub(crate) fn with_options(mut job: Value, options: &[&str]) -> Value {
    job["HPC"] = json!({"Options": options});
    job
}

pub(crate) fn gang_of_two(id: &str, pool: &str, script: &str) -> Value {
    let mut job = hpc_job(id, pool, script);
    job["Gang"] = json!({});
    job["TaskGroups"][0]["Count"] = 2.into();
    job
}

pub(crate) fn exit_code(site: &Site, id: &str) -> Value {
    let allocation = site.allocation(id);
    let events = allocation["TaskStates"]["main"]["Events"]
        .as_array()
        .unwrap();
    let last = events.iter().rfind(|it| it["Type"] == "Terminated");
    last.unwrap()["ExitCode"].clone()
}

#[test]
fn a_job_file_runs_on_slurm_as_on_musters_own_nodes() {
    let Some(slurm) = Slurm::shared() else { return };
    let site =
        slurm.site("pool \"quick\" {\n partition = \"batch\"\n options = [\"--comment=quick\"]\n}");
    side_by_side(&[
        &|| output_and_exit_code(&site, &slurm),
        &|| text_stays_text(&site),
        &|| tasks_keep_their_order_and_restart(&site),
        &|| logs_can_be_followed(&site),
        &|| what_cannot_work_is_refused(&site),
    ]);
    assert_eq!(site.directories().len(), 6);
    for job in ["good", "bad", "text", "order", "follow", "rejected"] {
        site.stop(job, true);
    }
    until(|| site.directories().len(), 0);
}

fn output_and_exit_code(site: &Site, slurm: &Slurm) {
    let mut job = hpc_job(
        "good",
        "quick",
        "echo $NOMAD_JOB_ID $NOMAD_MEMORY_LIMIT $SLURM_CPUS_PER_TASK; pwd",
    );
    main_task(&mut job)["Resources"] = json!({"CPU": 2600, "MemoryMB": 64});
    job["TaskGroups"][0]["MaxRunDuration"] = 90_000_000_000_u64.into();
    let (id, output) = site.finish(&job, "complete");
    assert!(
        output.starts_with("good 64 2\n") && output.ends_with("/main\n"),
        "{output}"
    );
    let asked = ["MinMemory", "TimeLimit", "Comment"].map(|it| slurm.field(&id, it));
    assert_eq!(asked, ["64M", "2:00", "quick"]);

    let (id, _) = site.finish(
        &hpc_job("bad", "hpc", "echo out of luck >&2; exit 7"),
        "failed",
    );
    assert_eq!(exit_code(site, &id), 7);
    let shown = site.run(&format!("alloc status {id}"));
    shown.prints(&format!("job {}", slurm.field(&id, "JobID")));
    shown.prints("out of luck");
}

fn text_stays_text(site: &Site) {
    let mut job = hpc_job("text", "hpc-batch", "");
    let name = "it's $(touch ran) `x` \"é\"";
    (job["Name"], job["Meta"]) = (name.into(), json!({"a.b": HOSTILE}));
    let script =
        "#!/bin/bash\nprintf '%s|' \"$1\" \"$2\"; printenv NOMAD_JOB_NAME A NOMAD_META_a.b";
    let mut other = task(name, "echo $NOMAD_TASK_NAME; cat local/*", json!({}));
    other["Templates"] = json!([{"EmbeddedTmpl": HOSTILE, "DestPath": "local/-a 'b'"}]);
    let main = main_task(&mut job);
    main["Templates"] = json!([{"EmbeddedTmpl": script, "DestPath": "local/a=b"}]);
    main["Config"] = json!({"command": "a=b", "args": [HOSTILE, "${attr.unique.hostname}"]});
    main["Env"] = json!({"A": HOSTILE, "OPTIND": "x[$(touch $SCRATCH/ran)]", "UID": "1"});
    job["TaskGroups"][0]["Tasks"]
        .as_array_mut()
        .unwrap()
        .push(other);
    let (id, output) = site.finish(&with_options(job, &["-w", "n2"]), "complete");
    assert_eq!(
        output,
        format!("{HOSTILE}|n2|{name}\n{HOSTILE}\n{HOSTILE}\n")
    );
    let mut directories = site.directories().into_iter();
    let directory = directories
        .find(|it| it.to_str().unwrap().ends_with(&id))
        .unwrap();
    let log = fs::read_to_string(directory.join(format!("0/work/alloc/logs/{name}.stdout.0")));
    assert_eq!(log.unwrap(), format!("{name}\n{HOSTILE}"));
    assert!(!site.scratch("ran").exists());
    let mode = |name| {
        std::os::unix::fs::MetadataExt::mode(&directory.join(name).metadata().unwrap()) & 0o777
    };
    assert_eq!([mode(""), mode("0/task.0.sh")], [0o700, 0o600]);
}

fn tasks_keep_their_order_and_restart(site: &Site) {
    let say = |word: &str| format!("echo {word} >>$SCRATCH/order");
    let hooked = |name, script: &str, hook, sidecar| {
        task(
            name,
            script,
            json!({"Lifecycle": {"Hook": hook, "Sidecar": sidecar}}),
        )
    };
    let main = format!(
        "{}; {}; [ -e again ] || {{ touch again; exit 3; }}",
        wait_for("side"),
        say("main")
    );
    let side = format!(
        "trap '{}; exit' TERM; touch $SCRATCH/side; {AWAIT_SIGNAL}",
        say("side")
    );
    let mut job = hpc_job("order", "hpc-batch", &main);
    let group = &mut job["TaskGroups"][0];
    group["RestartPolicy"] = json!({"Attempts": 1, "Delay": 100_000_000, "Mode": "fail"});
    group["Tasks"].as_array_mut().unwrap().extend([
        hooked("after", &say("after"), "poststop", false),
        hooked("side", &side, "prestart", true),
        hooked(
            "before",
            &format!("sleep 0.2; {}", say("before")),
            "prestart",
            false,
        ),
    ]);
    let (id, _) = site.finish(&job, "complete");
    assert_eq!(site.read("order"), "before\nmain\nmain\nside\nafter\n");
    assert_eq!(site.allocation(&id)["TaskStates"]["main"]["Restarts"], 1);
}

fn logs_can_be_followed(site: &Site) {
    let script =
        "echo s >secrets/s; ln -s $PWD/secrets/s local/in; ln -s /etc/passwd local/out; echo one";
    let script = format!("{script}; {}; echo two", wait_for("go"));
    let id = site.place(&hpc_job("follow", "hpc-batch", &script));
    site.await_status(&id, "running");
    let path = format!("/v1/client/fs/logs/{id}?task=main&type=stdout&plain=true&follow=true");
    let mut lines = site.server.open("GET", &path, "").1.lines();
    assert_eq!(lines.next().unwrap().unwrap(), "one");
    site.touch("go");
    assert_eq!(lines.next().unwrap().unwrap(), "two");
    site.run(&format!("alloc fs {id} main")).prints("local/");
    for link in ["in", "out"] {
        let (status, text) = site.server.request(
            "GET",
            &format!("/v1/client/fs/cat/{id}?path=main/local/{link}"),
            "",
        );
        assert!(
            status >= 400 && text.contains("leads out"),
            "{status} {text}"
        );
    }
    site.await_status(&id, "complete");
}

fn what_cannot_work_is_refused(site: &Site) {
    let job = hpc_job("refused", "hpc-batch", "true");
    let with = |key: &str, value: Value| {
        let mut job = job.clone();
        main_task(&mut job)[key] = value;
        job
    };
    let gpus = |name, count| json!({"Devices": [{"Name": name, "Count": count}]});
    for (job, expected) in [
        (
            with_options(job.clone(), &["--part=urgent"]),
            "(--partition) is not allowed",
        ),
        (
            with("Artifacts", json!([{"GetterSource": "http://127.0.0.1/a"}])),
            "an artifact block",
        ),
        (
            with(
                "Templates",
                json!([{"EmbeddedTmpl": "{{ 1 }}", "DestPath": "a"}]),
            ),
            "a template with actions",
        ),
        (with("User", "somebody".into()), "it would run as"),
        (
            with("Config", json!({"command": "a", "oom_score_adj": 5})),
            "config.oom_score_adj",
        ),
        (with("Resources", gpus("nvidia/gpu", 3)), "3 GPU(s) each"),
        (with("Resources", gpus("nvidia/gpu/H100", 1)), "of type"),
    ] {
        let (status, text) = site.offer(&job);
        assert!(
            status != 200 && text.contains(expected),
            "{expected}: {status} {text}"
        );
    }
    // Only Slurm can know this.
    let job = with_options(
        hpc_job("rejected", "hpc-batch", "true"),
        &["--constraint=nope"],
    );
    let (id, _) = site.finish(&job, "failed");
    site.await_event(&id, "Invalid feature specification");
}

#[test]
fn a_gang_is_one_job_whose_ranks_know_each_other() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("");
    let script = "echo $RANK/$WORLD_SIZE $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $MUSTER_PEERS $0 $MASTER_PORT $NOMAD_ADDR_meet";
    let mut job = gang_of_two("gang", "hpc", &format!("{script}; {}", wait_for("go")));
    job["TaskGroups"][0]["Networks"] = json!([{"DynamicPorts": [{"Label": "meet"}]}]);
    let main = main_task(&mut job);
    main["Resources"]["Devices"] = json!([{"Name": "nvidia/gpu", "Count": 2}]);
    main["Config"]["args"]
        .as_array_mut()
        .unwrap()
        .push("${MASTER_ADDR}".into());
    let together = || {
        site.submit(&job);
        let ranks = site.allocations("gang", 2);
        site.await_event(&ranks[1], "2 of 2 ranks running");
        site.touch("go");
        ranks
            .iter()
            .for_each(|id| site.await_status(id, "complete"));
        assert_eq!(slurm.field(&ranks[0], "NumNodes"), "2");
        let said: Vec<_> = ranks.iter().map(|id| site.log(id, "main.stdout")).collect();
        let meeting = said[0].split_whitespace().last().unwrap();
        let (address, port) = meeting.split_once(':').unwrap();
        assert!(
            address
                .parse::<std::net::Ipv4Addr>()
                .is_ok_and(|it| (1..224).contains(&it.octets()[0]))
        );
        for (rank, node) in ["n3", "n4"].iter().enumerate() {
            let expected =
                format!("{rank}/2 {node} 0,1 {address},{address} {address} {port} {address}:");
            assert!(said[rank].starts_with(&expected), "{said:?}");
        }
    };
    let one_fails = || {
        let stays = format!("trap 'echo told; exit' TERM; touch $SCRATCH/up; {AWAIT_SIGNAL}");
        let script = format!(
            "[ $RANK = 0 ] && {{ {stays}; }}; {}; exit 9",
            wait_for("up")
        );
        site.submit(&gang_of_two("broken", "hpc-batch", &script));
        let ranks = site.allocations("broken", 2);
        ranks.iter().for_each(|id| site.await_status(id, "failed"));
        assert_eq!(exit_code(&site, &ranks[1]), 9);
        assert_eq!(site.log(&ranks[0], "main.stdout"), "told\n");
        site.await_event(&ranks[0], "rank 1 exited with 9");
    };
    side_by_side(&[&together, &one_fails]);
}

#[test]
fn a_stopped_job_is_cancelled_wherever_it_is() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("");
    let queued = || {
        let id = site.place(&with_options(
            hpc_job("queued", "hpc-batch", "touch $SCRATCH/ran"),
            &["--hold"],
        ));
        site.await_event(&id, "JobHeldUser");
        site.run("job why queued").prints("JobHeldUser");
        site.stop("queued", false);
        site.await_status(&id, "complete");
        assert_eq!(slurm.field(&id, "State"), "CANCELLED");
        assert!(!site.scratch("ran").exists());
    };
    // Slurm's own cancel would send SIGTERM, and SIGKILL two seconds later.
    let running = |name: &str, mut job: Value, count| {
        let script = format!("trap 'sleep 3; echo saved; exit' INT; echo up; {AWAIT_SIGNAL}");
        let main = main_task(&mut job);
        (main["Config"]["args"][1], main["KillSignal"]) = (script.into(), "SIGINT".into());
        main["KillTimeout"] = 60_000_000_000_u64.into();
        site.submit(&job);
        let ids = site.allocations(name, count);
        ids.iter()
            .for_each(|id| until(|| site.log(id, "main.stdout"), "up\n"));
        site.stop(name, false);
        for id in &ids {
            site.await_status(id, "complete");
            assert_eq!(site.log(id, "main.stdout"), "up\nsaved\n");
        }
        assert_eq!(slurm.field(&ids[0], "State"), "CANCELLED");
    };
    let deaf_and_purged = || {
        let mut job = hpc_job(
            "deaf",
            "hpc-batch",
            &format!("trap '' TERM; echo $$ >$SCRATCH/pid; {FOREVER}"),
        );
        main_task(&mut job)["KillTimeout"] = 1_000_000_000.into();
        let id = site.place(&job);
        until(|| site.read("pid").ends_with('\n'), true);
        site.stop("deaf", true);
        until(
            || {
                site.directories()
                    .iter()
                    .any(|it| it.to_str().unwrap().ends_with(&id))
            },
            false,
        );
        assert!(!is_alive(site.read("pid").trim()));
    };
    let by_somebody_else = || {
        let id = site.place(&hpc_job(
            "theirs",
            "hpc-batch",
            &format!("trap 'exit 0' TERM; {AWAIT_SIGNAL}"),
        ));
        site.await_status(&id, "running");
        slurm.run(&format!("scancel {}", slurm.field(&id, "JobID")));
        site.await_status(&id, "failed");
        site.await_event(&id, "Cancelled in Slurm");
    };
    side_by_side(&[
        &queued,
        &|| running("running", hpc_job("running", "hpc-batch", ""), 1),
        &|| running("both", gang_of_two("both", "hpc-batch", ""), 2),
        &deaf_and_purged,
        &by_somebody_else,
    ]);
}

#[test]
fn a_preempted_job_checkpoints_and_comes_back_with_its_data() {
    let Some(slurm) = Slurm::own("") else { return };
    let site = slurm.site("");
    let state = "$NOMAD_ALLOC_DIR/data/step";
    let script = format!(
        "[ -e {state} ] && exec cat {state} local/own
        trap 'sleep 1; echo saved $NOMAD_ALLOC_INDEX >{state}; echo own >local/own; exit 0' INT
        echo up; {AWAIT_SIGNAL}"
    );
    let alone = with_options(hpc_job("alone", "hpc-batch", &script), &["-w", "n3"]);
    let gang = with_options(gang_of_two("gang", "hpc-batch", &script), &["-w", "n[3-4]"]);
    let jobs = [("alone", 1), ("gang", 2)];

    for (mut job, (name, count)) in [alone, gang].into_iter().zip(jobs) {
        main_task(&mut job)["KillSignal"] = "SIGINT".into();
        site.submit(&job);
        for id in site.allocations(name, count) {
            until(|| site.log(&id, "main.stdout"), "up\n");
        }
    }
    until(
        || slurm.run("squeue -h -s -o %j").contains("sentinel"),
        true,
    );
    slurm.run("sbatch -p urgent -N2 --exclusive -o /dev/null --wrap true");
    for (name, count) in jobs {
        let ids = site.allocations(name, 2 * count);
        for (index, (old, new)) in ids[..count].iter().zip(&ids[count..]).enumerate() {
            site.await_event(old, "Preempted in Slurm");
            assert_eq!(site.allocation(old)["DesiredStatus"], "evict");
            site.await_status(new, "complete");
            assert_eq!(
                site.log(new, "main.stdout"),
                format!("saved {index}\nown\n")
            );
        }
    }
}

#[test]
fn a_prolog_and_a_suspension_show() {
    let Some(slurm) = Slurm::own("") else { return };
    let site = slurm.site("");
    let prolog = format!(
        "#!/bin/sh\nuntil [ -e {:?} ]; do /bin/sleep 0.1; done\n",
        site.scratch("ready")
    );
    slurm.run(&format!("printf %s '{prolog}' >prolog"));
    let id = site.place(&hpc_job(
        "slow",
        "hpc-batch",
        &format!("{}; echo done", wait_for("go")),
    ));
    site.await_event(&id, "the prolog runs");
    assert_eq!(site.status(&id), "pending");
    site.touch("ready");
    site.await_status(&id, "running");
    let job = slurm.field(&id, "JobID");
    slurm.run(&format!("scontrol suspend {job}"));
    site.await_event(&id, "Suspended in Slurm");
    slurm.run(&format!("scontrol resume {job}"));
    site.touch("go");
    site.await_status(&id, "complete");
    assert_eq!(site.log(&id, "main.stdout"), "done\n");
}

#[test]
fn caps_priorities_and_moves_reach_slurm() {
    let Some(slurm) = Slurm::shared() else { return };
    let site = slurm.site("");
    let capped = || {
        let script = format!(
            "echo $NOMAD_ALLOC_INDEX >>$SCRATCH/began; {}",
            wait_for("go")
        );
        let mut job = hpc_job("capped", "hpc-batch", &script);
        (job["HPC"], job["TaskGroups"][0]["Count"]) = (json!({"MaxSlots": 1}), 2.into());
        site.submit(&job);
        let ids = site.allocations("capped", 2);
        site.await_status(&ids[0], "running");
        until(
            || site.run("job why capped").stdout.contains("max_slots"),
            true,
        );
        assert_eq!(slurm.field(&ids[1], "State"), "");
        site.touch("go");
        site.await_status(&ids[1], "complete");
        assert_eq!(site.read("began"), "0\n1\n");
    };
    let in_order = || {
        let ids = [("first", 50), ("second", 50), ("vital", 80)].map(|(name, priority)| {
            let mut job = with_options(hpc_job(name, "hpc-urgent", "true"), &["--begin=now+1hour"]);
            job["Priority"] = priority.into();
            site.place(&job)
        });
        let nices = || ids.each_ref().map(|id| slurm.field(id, "Nice"));
        until(nices, ["1000", "1000", "0"]);
        site.await_event(&ids[1], "BeginTime");
        site.run("job move -before first second").exits(0);
        until(nices, ["2000", "1000", "0"]);
    };
    side_by_side(&[&capped, &in_order]);
}

//! `job restart` and `job action`.

use serde_json::{Value, json};

use crate::cluster::{Cluster, FOREVER, job, task, until};

/// A task that notes each of its starts in `$SCRATCH/name`.
fn noting(name: &str, more: Value) -> Value {
    task(
        name,
        &format!("echo $NOMAD_ALLOC_ID >> $SCRATCH/{name}; {FOREVER}"),
        more,
    )
}

/// The allocations that run and are meant to.
fn running(cluster: &Cluster) -> Vec<Value> {
    let mut all = cluster
        .server
        .get("/v1/allocations")
        .as_array()
        .unwrap()
        .clone();
    all.retain(|one| one["ClientStatus"] == "running" && one["DesiredStatus"] == "run");
    all
}

/// Of one task, over those allocations. Each has to be running.
fn restarts(cluster: &Cluster, task: &str) -> u64 {
    let all = running(cluster);
    let states = all.iter().map(|allocation| &allocation["TaskStates"][task]);
    let states = states.inspect(|state| assert_eq!(state["State"], "running"));
    states
        .map(|state| state["Restarts"].as_u64().unwrap())
        .sum()
}

#[test]
fn a_job_is_restarted_in_place_batch_by_batch() {
    let cluster = Cluster::start();
    let setup = task(
        "setup",
        "echo ran >> $SCRATCH/setup",
        json!({"Lifecycle": {"Hook": "prestart"}}),
    );
    let tasks = [setup, noting("a", json!({})), noting("b", json!({}))];
    cluster.submit(&job("shop", "service", json!({"Count": 3, "Tasks": tasks})));
    until(|| cluster.words("a").len() + cluster.words("b").len(), 6);
    let is_up = |allocation: &&Value| {
        ["a", "b"]
            .iter()
            .all(|task| allocation["TaskStates"][task]["State"] == "running")
    };
    until(|| running(&cluster).iter().filter(is_up).count(), 3);
    let counts = || [restarts(&cluster, "a"), restarts(&cluster, "b")];

    for (flags, complaint) in [
        ("-task c shop", "no task \"c\""),
        ("-group h shop", "no group"),
        ("sh", "not confirmed"),
    ] {
        cluster
            .run(&format!("job restart {flags}"), "")
            .exits(1)
            .complains(complaint);
    }
    assert_eq!(counts(), [0, 0]);
    let run = cluster.run(
        "job restart -batch-size 50% -batch-wait 10ms -task a shop",
        "",
    );
    run.exits(0).prints("Batch 1 of 2: 2 allocations");
    assert_eq!(counts(), [3, 0]);
    let run = cluster.run("job restart -batch-wait ask shop", "y\nn\n");
    run.exits(1).complains("1 of 3 allocations not restarted");
    assert_eq!((counts(), cluster.words("setup").len()), ([5, 2], 3));
    cluster
        .run("job restart -all-tasks -batch-size 9 -group g shop", "")
        .exits(0);
    assert_eq!((counts(), cluster.words("setup").len()), ([8, 5], 6));
}

#[test]
fn rescheduling_replaces_each_allocation_of_any_type_of_job() {
    let cluster = Cluster::start();
    for kind in ["service", "batch", "system"] {
        let old = cluster.place(&job(
            kind,
            kind,
            json!({"Tasks": [noting(kind, json!({}))]}),
        ));
        cluster.await_status(&old, "running");
        cluster
            .run(&format!("job restart -reschedule {kind}"), "")
            .exits(0)
            .prints("was replaced");
        let mut now = running(&cluster);
        now.retain(|allocation| allocation["JobID"] == kind);
        assert!(now.len() == 1 && now[0]["ID"] != old.as_str(), "{now:?}");
    }
}

#[test]
fn a_restart_stops_at_a_replacement_that_cannot_be_placed() {
    let cluster = Cluster::start();
    cluster.submit(&job(
        "shop",
        "service",
        json!({"Count": 4, "Tasks": [noting("a", json!({}))]}),
    ));
    until(|| running(&cluster).len(), 4);
    cluster.run("node eligibility -disable n1", "").exits(0);
    for (flags, left) in [("-yes -on-error fail", 3), ("-on-error ask", 2)] {
        let run = cluster.run(&format!("job restart -reschedule {flags} shop"), "");
        run.exits(1).complains("no replacement has been placed");
        assert_eq!(running(&cluster).len(), left);
    }
    let run = cluster.run("job restart -reschedule -yes shop", "");
    run.exits(1).complains("2 of 2 allocations did not restart");
}

#[test]
fn an_action_runs_in_its_task_with_our_input_and_gives_its_status() {
    let cluster = Cluster::start();
    let script = "read word; echo $word from $NOMAD_TASK_NAME; exit 3";
    let actions =
        json!({"Actions": [{"Name": "greet", "Command": "/bin/sh", "Args": ["-c", script]}]});
    let tasks = [task("a", FOREVER, json!({})), task("b", FOREVER, actions)];
    let id = cluster.place(&job("shop", "service", json!({"Tasks": tasks})));
    until(
        || cluster.allocation(&id)["TaskStates"]["b"]["State"].clone(),
        "running",
    );
    for line in [
        "job action -job shop greet".to_owned(),
        format!("action -alloc {id} -task b greet"),
    ] {
        cluster
            .run(&line, "hello\n")
            .exits(3)
            .prints("hello from b");
    }
    let run = cluster.run("action -job shop -task a greet", "");
    run.exits(1)
        .complains("no such task with an action \"greet\"");
}

//! Disks that cannot pass to a replacement.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, job, task, until};
use crate::hand_over::{QUICK_HEARTBEATS, begin, collect_all, data, description, keeper};
use crate::shell::{Run, muster};

fn cli(cluster: &Cluster, line: &str) -> Run {
    let mut command = muster(line);
    command.env("MUSTER_ADDR", &cluster.server.address);
    Run::of(command, "")
}

fn kept(cluster: &Cluster) -> Vec<String> {
    let list = cluster.server.get("/v1/allocations?kept_disk=true");
    let all = list.as_array().unwrap().iter();
    all.map(|one| one["ID"].as_str().unwrap().into()).collect()
}

/// Collects all that may go. A job on `n1` comes after, so that the node has heard of all before it.
fn collect_thoroughly(cluster: &Cluster) {
    collect_all(cluster);
    let rule = json!({"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": "n1"});
    let group = json!({"Tasks": [task("main", "true", json!({}))], "Constraints": [rule]});
    cluster.finish(&job("marker", "batch", group), "complete");
    cluster.node.change("PUT", "/v1/client/gc", &Value::Null);
}

#[test]
fn the_disk_of_a_node_that_was_down_is_kept_until_it_is_released() {
    let mut cluster = Cluster::with_server_settings(QUICK_HEARTBEATS);
    let disk = json!({"Migrate": true, "MigrateTimeout": 1_000_000_000});
    let first = begin(&cluster, &disk);
    let _other = cluster.add_node("n2", "");
    let table = data(&cluster, "n1", &first).join("table");
    fs::write(&table, "row").unwrap();
    cluster.node.end(Signal::SIGKILL);
    cluster.await_status(&first, "lost");
    cluster.server.change("PUT", "/v1/system/gc", &Value::Null);
    assert_eq!(cluster.described_node()["Status"], "down");

    let second = cluster.place(&keeper(2, "n2", &disk));
    cluster.await_status(&second, "running");
    let (story, release) = (
        cluster.story(&second),
        format!("alloc release {}", &first[..8]),
    );
    assert!(
        story.contains("on node n1") && story.contains(&release),
        "{story}"
    );
    cluster.halt("keeper", &second);
    cluster.server.change("PUT", "/v1/system/gc", &Value::Null);
    assert_eq!(cluster.described_node()["Status"], "down");
    cluster.node.start_again();
    collect_thoroughly(&cluster);
    assert!(table.exists());
    for line in ["alloc disks".into(), format!("alloc status {second}")] {
        let shown = cli(&cluster, &line).stdout;
        let names_place = |line: &str| line.starts_with(&first[..8]) && line.contains("n1");
        assert!(shown.lines().any(names_place), "{shown}");
    }

    let refused = cli(&cluster, &format!("alloc release {second}"));
    assert!(
        refused.stderr.contains("has no kept disk"),
        "{}",
        refused.stderr
    );
    cli(&cluster, &release);
    until(|| table.exists(), false);
    cluster.server.change("PUT", "/v1/system/gc", &Value::Null);
    assert_eq!(cluster.server.get("/v1/job/keeper"), Value::Null);
}

#[test]
fn each_sticky_disk_that_was_left_behind_is_kept_until_the_purge() {
    let cluster = Cluster::with_settings("", "client { gc_max_allocs = 1 }");
    let _other = cluster.add_node("n2", "");
    let disk = json!({"Sticky": true});
    let mut ids = vec![begin(&cluster, &disk)];
    for (release, node) in [(2, "n2"), (3, "n2"), (4, "n1")] {
        ids.push(cluster.place(&keeper(release, node, &disk)));
        until(|| cluster.words("found").len(), release as usize);
        cluster.await_status(ids.last().unwrap(), "running");
    }
    collect_thoroughly(&cluster);
    let diaries = [("n1", &ids[0]), ("n2", &ids[2])];
    let diaries = diaries.map(|(node, id)| data(&cluster, node, id).join("diary"));
    assert!(diaries.iter().all(|diary| diary.exists()));
    assert_eq!(kept(&cluster), [&*ids[0], &*ids[2]]);

    let purge = "/v1/job/keeper?purge=true";
    cluster.server.change("DELETE", purge, &Value::Null);
    let is_any_left = || {
        collect_all(&cluster);
        diaries.iter().any(|diary| diary.exists())
    };
    until(is_any_left, false);
}

#[test]
fn a_replacement_waits_for_as_long_as_the_source_is_up() {
    let cluster = Cluster::start();
    let _other = cluster.add_node("n2", "");
    let disk = json!({"Migrate": true, "MigrateTimeout": 1_000_000_000});
    let first = begin(&cluster, &disk);
    // A source refuses to send a disk that has this mark.
    let obstacle = cluster.scratch(&format!("node/alloc/{first}/.moved"));
    fs::write(&obstacle, "").unwrap();
    let second = cluster.place(&keeper(2, "n2", &disk));
    cluster.await_status(&first, "complete");
    until(|| description(&cluster, &second).contains("held up"), true);
    let since = Instant::now();
    let has_outlasted_the_timeout = || {
        assert_eq!(cluster.allocation(&second)["ClientStatus"], "pending");
        since.elapsed() > Duration::from_secs(4)
    };
    until(has_outlasted_the_timeout, true);
    collect_all(&cluster);
    fs::remove_file(obstacle).unwrap();
    until(|| cluster.words("found"), ["1:0:", "2:1:1"]);
    cluster.await_status(&second, "running");
    assert!(kept(&cluster).is_empty());
}

#[test]
fn a_failed_copys_checkpoint_waits_for_its_retry_through_a_new_priority_and_a_mended_job() {
    let cluster = Cluster::start();
    let script = "[ -e ../alloc/data/step ] || { touch ../alloc/data/step; exit 1; }";
    let group =
        json!({"EphemeralDisk": {"Sticky": true}, "Tasks": [task("main", script, json!({}))]});
    let mut train = job("train", "batch", group);
    train["TaskGroups"][0]["ReschedulePolicy"] = json!({"Unlimited": true, "Attempts": 0, "Delay": 600_000_000_000u64, "DelayFunction": "constant"});
    let first = cluster.place(&train);
    cluster.await_status(&first, "failed");
    train["Priority"] = 60.into();
    cluster.submit(&train);
    // The node has heard of the new version once it has run a later job.
    let probe = json!({"Tasks": [task("main", "true", json!({}))]});
    cluster.await_status(&cluster.place(&job("probe", "batch", probe)), "complete");
    assert_eq!(cluster.node.request("GET", "/v1/client/gc", "").0, 200);
    assert!(
        cluster
            .scratch(&format!("node/alloc/{first}/alloc/data/step"))
            .exists()
    );

    train["TaskGroups"][0]["Tasks"][0]["Env"] = json!({"MENDED": "yes"});
    cluster.await_status(&cluster.place(&train), "complete");
}

#[test]
fn the_disk_that_a_promoted_canary_went_without_is_kept() {
    let cluster = Cluster::start();
    let release = |number| {
        let mut job = keeper(number, "n1", &json!({"Sticky": true}));
        job["TaskGroups"][0]["Update"] =
            json!({"Canary": 1, "AutoPromote": true, "MinHealthyTime": 1_000_000});
        job
    };
    let first = cluster.place(&release(1));
    until(|| cluster.words("found").len(), 1);
    cluster.submit(&release(2));
    cluster.await_status(&first, "complete");
    collect_thoroughly(&cluster);
    assert_eq!(kept(&cluster), [&*first]);
    assert!(data(&cluster, "n1", &first).join("diary").exists());
}

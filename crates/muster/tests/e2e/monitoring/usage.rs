//! What a node says of real tasks, and the bound on how much it says.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::scrape;
use crate::cluster::{Cluster, FOREVER, job, task, until, wait_for};
use crate::exec::{Isolating, jailed};
use crate::machine::succeeds;

const MIB: f64 = 1024.0 * 1024.0;

/// Of the metric's series that have this text among their labels. `None` if there are none.
fn sum_in(text: &str, name: &str, labels: &str) -> Option<f64> {
    let lines = text
        .lines()
        .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(labels));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .reduce(|sum, value| sum + value)
}

fn sum(cluster: &Cluster, name: &str, labels: &str) -> Option<f64> {
    sum_in(&scrape(&cluster.node), name, labels)
}

fn service(id: &str, task: Value) -> Value {
    job(id, "service", json!({"Tasks": [task]}))
}

/// Shell text that uses one second of CPU, by the kernel's count, and up to a few hundredths more.
const BURN: &str = "sh -c 'while read -r line < /proc/$$/stat; set -- $line; shift 13; [ $(($1 + $2)) -lt 100 ]; do :; done'";

#[test]
fn cpu_memory_and_disk_are_what_the_task_used() {
    let Some(Isolating { cluster, .. }) = &Isolating::start("usage", "") else {
        return;
    };
    // `dd` holds its buffer for as long as nobody reads from the pipe.
    let script = format!(
        "{BURN}; head -c 3M /dev/zero > local/file; echo done; dd if=/dev/zero bs=20M | sleep 600"
    );
    let tasks = [
        ("jailed", jailed(&script, json!({}))),
        ("plain", task("main", &script, json!({}))),
    ];
    for (name, mut task) in tasks.clone() {
        task["Resources"] = json!({"CPU": 500, "MemoryMB": 64});
        let id = cluster.launch(&service(name, task));
        until(|| cluster.log(&id, "stdout"), "done\n");
    }
    for (name, _) in tasks {
        let value = |metric| sum(cluster, metric, &format!("job_id={name:?}")).unwrap_or(-1.0);
        until(|| value("muster_task_memory_bytes") >= 20.0 * MIB, true);
        until(|| value("muster_group_disk_bytes") >= 3.0 * MIB, true);
        for (metric, least, most) in [
            ("muster_task_cpu_seconds_total", 0.95, 1.6),
            ("muster_task_memory_bytes", 20.0 * MIB, 30.0 * MIB),
            ("muster_task_memory_requested_bytes", 64.0 * MIB, 64.0 * MIB),
            ("muster_task_memory_limit_ratio", 20.0 / 64.0, 30.0 / 64.0),
            ("muster_group_disk_bytes", 3.0 * MIB, 4.0 * MIB),
            (
                "muster_group_disk_requested_bytes",
                300.0 * MIB,
                300.0 * MIB,
            ),
            ("muster_task_running", 1.0, 1.0),
        ] {
            let value = value(metric);
            assert!(
                (least..=most).contains(&value),
                "{metric} of {name} is {value}"
            );
        }
    }
    let node = &cluster.described_node();
    let total = node["Attributes"]["memory.totalbytes"]
        .as_str()
        .unwrap()
        .parse::<f64>()
        .unwrap();
    assert!((sum(cluster, "muster_host_memory_bytes", "").unwrap() - total).abs() < MIB);
    assert!(
        sum(cluster, "muster_host_cpu_seconds_total", "")
            > sum(cluster, "muster_task_cpu_seconds_total", "")
    );
}

#[test]
fn cpu_counts_once_whether_a_task_ends_unseen_or_outlives_its_agent() {
    let mut cluster = Cluster::start();
    let script = format!("{BURN}; echo done; {}; {BURN}", wait_for("go"));
    let id = cluster.launch(&service("s", task("main", &script, json!({}))));
    until(|| cluster.log(&id, "stdout"), "done\n");
    cluster.node.end(Signal::SIGTERM);
    cluster.node.start_again();
    until(
        || sum(&cluster, "muster_task_memory_bytes", "") > Some(0.0),
        true,
    );
    cluster.touch("go");
    cluster.await_status(&id, "failed");
    let used = sum(&cluster, "muster_task_cpu_seconds_total", "").unwrap();
    assert!((0.9..1.6).contains(&used), "{used}");
    assert_eq!(sum(&cluster, "muster_task_starts_total", ""), Some(0.0));
}

#[test]
fn kills_for_memory_and_restarts_outlast_their_allocations() {
    let Some(Isolating { cluster, .. }) = &Isolating::start("killed", "") else {
        return;
    };
    assert_eq!(sum(cluster, "muster_task_oom_kills_total", ""), None);
    let mut greedy = service(
        "greedy",
        jailed(
            "exec dd if=/dev/zero of=/dev/null bs=64M count=1",
            json!({}),
        ),
    );
    let (second, hour) = (1_000_000_000_u64, 3_600_000_000_000_u64);
    let group = &mut greedy["TaskGroups"][0];
    group["RestartPolicy"] =
        json!({"Attempts": 1, "Delay": second / 100, "Interval": hour, "Mode": "fail"});
    group["ReschedulePolicy"] = json!({"Attempts": 1, "Unlimited": false, "Interval": hour, "Delay": 5 * second, "DelayFunction": "constant"});
    group["Update"] = json!({"MaxParallel": 0});
    cluster.submit(&greedy);
    until(
        || cluster.server.get("/v1/job/greedy/summary")["Summary"]["g"]["Failed"].clone(),
        2,
    );
    cluster.node.request("PUT", "/v1/client/gc", "");
    let counters = || {
        let text = scrape(&cluster.node);
        [
            "oom_kills_total",
            "failures_total",
            "starts_total",
            "restarts_total",
            "running",
        ]
        .map(|name| sum_in(&text, &format!("muster_task_{name}"), "job_id=\"greedy\"").unwrap())
    };
    assert_eq!(counters(), [0.0; 5]);
    assert_eq!(counters(), [4.0, 4.0, 4.0, 2.0, 0.0]);
}

#[test]
fn a_failing_check_shows_on_the_node_and_on_the_leader() {
    let cluster = Cluster::start();
    let args = [
        "-c".to_owned(),
        format!("test -e {} || exit 2", cluster.scratch("well").display()),
    ];
    let check = json!({"Type": "script", "Command": "/bin/sh", "Args": args, "Interval": 1_000_000_000_u64, "Timeout": 5_000_000_000_u64});
    let services = json!({"Services": [{"Name": "web", "Provider": "consul", "Checks": [check]}]});
    cluster.launch(&service("web", task("main", FOREVER, services)));
    let failing = || sum(&cluster, "muster_group_checks", "status=\"failing\"");
    let healthy = || {
        sum_in(
            &scrape(&cluster.server),
            "muster_service_healthy",
            "job_id=\"web\"",
        )
    };
    until(failing, Some(1.0));
    until(
        || sum(&cluster, "muster_group_check_failures_total", "") >= Some(2.0),
        true,
    );
    assert_eq!(healthy(), Some(0.0));
    cluster.touch("well");
    until(failing, Some(0.0));
    until(healthy, Some(1.0));
    assert_eq!(
        sum(&cluster, "muster_group_checks", "status=\"passing\""),
        Some(1.0)
    );
}

#[test]
fn many_jobs_make_a_bounded_number_of_series_and_the_totals_stay_right() {
    let cluster = Cluster::start();
    let batch = |id: &str, count: u32| {
        job(
            id,
            "batch",
            json!({"Count": count, "Tasks": [task("main", "true", json!({}))]}),
        )
    };
    let await_starts = |count: f64| {
        until(
            || sum(&cluster, "muster_task_starts_total", ""),
            Some(count),
        )
    };
    let names = || -> BTreeSet<String> {
        let text = scrape(&cluster.node);
        let ids = text
            .lines()
            .filter_map(|line| line.split("job_id=\"").nth(1)?.split('"').next());
        ids.map(String::from).collect()
    };
    let mut parent = batch("parent", 1);
    parent["ParameterizedJob"] = json!({});
    cluster.submit(&parent);
    cluster.submit(&batch("sweep", 40));
    for number in 0..5 {
        cluster
            .server
            .change("PUT", "/v1/job/parent/dispatch", &json!({}));
        cluster.submit(&batch(&format!("single-{number}"), 1));
    }
    await_starts(50.0);
    assert_eq!(
        names(),
        ["(other)", "parent", "sweep"].map(String::from).into()
    );

    (0..220).for_each(|number| cluster.submit(&batch(&format!("pair-{number}"), 2)));
    await_starts(490.0);
    assert_eq!(names().len(), 201);
    assert_eq!(
        sum(&cluster, "muster_task_starts_total", "(other)"),
        Some(5.0 + 22.0 * 2.0)
    );
    cluster.launch(&service("web", task("main", FOREVER, json!({}))));
    assert!(names().contains("web"));
}

/// With an imitation of NVIDIA's library, in which GPU-2 is half busy and has 2 GiB in use.
#[test]
fn a_gpu_counts_for_its_task_and_a_driver_that_hangs_stops_no_scrape() {
    let mut cluster = Cluster::with_settings(
        "",
        "plugin \"nomad-device-nvidia\" {\n config { ignored_gpu_ids = [\"GPU-1\"] }\n}",
    );
    let [source, library] = ["nvml.c", "libnvidia-ml.so.1"].map(|name| cluster.scratch(name));
    fs::write(&source, include_str!("../nvml.c")).unwrap();
    assert!(succeeds(
        "cc",
        &[
            "-shared",
            "-fPIC",
            "-o",
            library.to_str().unwrap(),
            source.to_str().unwrap()
        ]
    ));
    let directory = cluster.scratch("");
    cluster.node.end(Signal::SIGTERM);
    cluster.node.set_variable("LD_LIBRARY_PATH", &directory);
    cluster.node.start_again();
    let mut train = task("main", FOREVER, json!({}));
    train["Resources"]["Devices"] = json!([{"Name": "nvidia/gpu/Model X"}]);
    cluster.launch(&service("train", train));
    for (metric, labels, expected) in [
        ("muster_gpu_busy_ratio", "GPU-2", 0.5),
        ("muster_gpu_memory_bytes", "GPU-2", 16384.0 * MIB),
        ("muster_task_requested_gpus", "train", 1.0),
        ("muster_task_busy_gpus", "train", 0.5),
        ("muster_task_gpu_memory_bytes", "train", 2048.0 * MIB),
    ] {
        until(|| sum(&cluster, metric, labels), Some(expected));
    }
    assert_eq!(sum(&cluster, "muster_gpu_busy_ratio", "MIG"), None);

    cluster.touch("hang");
    until(
        || sum(&cluster, "muster_client_stale_readings", ""),
        Some(1.0),
    );
    assert_eq!(sum(&cluster, "muster_task_running", "train"), Some(1.0));
    fs::remove_file(cluster.scratch("hang")).unwrap();
    until(
        || sum(&cluster, "muster_client_stale_readings", ""),
        Some(0.0),
    );
}

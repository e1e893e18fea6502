//! Starting and stopping agents, and simulated nodes.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Agent, Cluster, FOREVER, is_alive, job, muster, task, until};

#[test]
fn a_dev_agent_leaves_no_process_however_it_ends() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let directory = tempfile::tempdir().unwrap();
        let mut agent = Agent::start(directory.path(), "dev", "", &["-dev"]);
        let script = format!("setsid sleep 600 & echo $$ $! > $SCRATCH/pids; {FOREVER}");
        let group = json!({"Tasks": [task("main", &script, json!({}))]});
        agent.change(
            "PUT",
            "/v1/jobs",
            &json!({"Job": job("idle", "service", group)}),
        );
        let pids = || fs::read_to_string(directory.path().join("pids")).unwrap_or_default();
        let living = || {
            pids()
                .split_whitespace()
                .filter(|pid| is_alive(pid))
                .count()
        };
        until(living, 2);
        if agent.end(signal).success() {
            assert_eq!(living(), 0);
            assert!(!Path::new(&agent.fact("Data")).exists());
        } else {
            assert_eq!(signal, Signal::SIGKILL);
            until(living, 0);
        }
    }
}

#[test]
fn a_bad_start_names_its_cause() {
    let cluster = Cluster::start();
    let typo = cluster.scratch("typo.hcl");
    fs::write(&typo, "client {\n  enabeld = true\n}\n").unwrap();
    for (config, expected) in [
        (typo, ["typo.hcl:2:3", "did you mean \"enabled\"?"]),
        (cluster.scratch("s1.hcl"), ["locked", "data_dir"]),
    ] {
        let output = muster()
            .args(["agent", "-config"])
            .arg(config)
            .output()
            .unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{complaint}");
        assert!(
            expected.iter().all(|part| complaint.contains(part)),
            "{complaint}"
        );
    }
}

#[test]
fn a_client_passes_requests_on_and_keeps_its_metadata() {
    let mut cluster = Cluster::start();
    let id = cluster.node.fact("Node");
    assert_eq!(cluster.node.get("/v1/nodes")[0]["ID"], id);
    let changes = json!({"Meta": {"rack": null, "row": "4"}});
    cluster.server.change(
        "POST",
        &format!("/v1/client/metadata?node_id={id}"),
        &changes,
    );
    let meta = || cluster.server.get(&format!("/v1/node/{id}"))["Meta"].clone();
    until(meta, json!({"row": "4"}));
    cluster.node.end(Signal::SIGKILL);
    cluster.node.start_again();
    assert_eq!(cluster.node.fact("Node"), id);
    assert_eq!(
        cluster.node.get("/v1/client/metadata")["Meta"],
        json!({"row": "4"})
    );
}

#[test]
fn simulated_nodes_finish_batch_work() {
    let cluster = Cluster::start();
    let simulate = |flags: &[&str]| {
        let mut command = muster();
        command.args([
            "sim",
            "nodes",
            "--count=3",
            "--address",
            &cluster.server.address,
        ]);
        command.args(flags).spawn().unwrap()
    };
    assert!(simulate(&["--register-only"]).wait().unwrap().success());
    assert_eq!(cluster.server.get("/v1/nodes").as_array().unwrap().len(), 4);
    let mut work = task("main", "", json!({}));
    work["Driver"] = "exec".into();
    cluster.submit(&job("work", "batch", json!({"Count": 5, "Tasks": [work]})));
    let mut fleet = simulate(&["--batch-time=1ms"]);
    let done = || cluster.server.get("/v1/job/work/summary")["Summary"]["g"]["Complete"].clone();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| until(done, 5)));
    fleet.kill().unwrap();
    fleet.wait().unwrap();
    outcome.unwrap();
}

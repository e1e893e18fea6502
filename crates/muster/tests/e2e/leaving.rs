//! Nodes that drain themselves as they shut down.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, FOREVER, job, task, until};

#[test]
fn a_node_drains_itself_for_the_signal_that_says_so_and_comes_back_as_eligible_as_it_was() {
    let settings =
        "leave_on_terminate = true\nclient {\n drain_on_shutdown { deadline = \"1m\" }\n}";
    let mut cluster = Cluster::with_settings("", settings);
    let service = job(
        "web",
        "service",
        json!({"Tasks": [task("t", FOREVER, json!({}))]}),
    );
    let id = cluster.place(&service);
    cluster.await_status(&id, "running");
    let node = format!("/v1/node/{}", cluster.node.fact("Node"));
    let eligibility =
        |cluster: &Cluster| cluster.server.get(&node)["SchedulingEligibility"].clone();

    assert!(cluster.node.end(Signal::SIGINT).success());
    assert_eq!(eligibility(&cluster), "eligible");
    cluster.node.start_again();
    assert!(cluster.node.end(Signal::SIGTERM).success());
    assert_eq!(cluster.allocation(&id)["ClientStatus"], "complete");
    assert_eq!(eligibility(&cluster), "ineligible");
    cluster.node.start_again();
    until(|| eligibility(&cluster), "eligible");

    cluster.server.change(
        "PUT",
        &format!("{node}/eligibility"),
        &json!({"Eligibility": "ineligible"}),
    );
    for _ in 0..2 {
        assert!(cluster.node.end(Signal::SIGTERM).success());
        assert_eq!(eligibility(&cluster), "ineligible");
        assert!(!cluster.scratch("node/client/drained").exists());
        cluster.node.start_again();
    }
}

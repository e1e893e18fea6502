//! Picking up from Kubernetes alone: after a restart, a new leader, a broken watch or an outage.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::relay::{Fault, Relay};
use super::scene::{POOL, Scene, app, apps, ask, cores_used, merged, pod, text};
use crate::cluster::{Agent, job, task, until};

const POD_LISTING: &str = "GET /api/v1/pods?&limit";
const POD_WATCH: &str = "GET /api/v1/pods?&watch";

fn trouble(agent: &Agent) -> String {
    text(&agent.get("/v1/agent/health?type=pools")["pools"][POOL]["message"])
}

#[test]
fn bound_pods_count_before_their_node_is_known_and_whatever_their_queue() {
    let Some(scene) = Scene::new() else { return };
    let mut agent = scene.muster();
    scene.apply_queues(
        &agent,
        "[{name: ml, resources: {max: {vcore: 2}}}, {name: web}]",
    );
    agent.end(Signal::SIGKILL);
    let queued = |name, cpu, queue, node| {
        let more = json!({"metadata": {"labels": {"queue": queue}}, "spec": {"nodeName": node}});
        scene.add(&pod(name, cpu, merged(more, app(name))));
    };
    queued("over-quota", 3, "root.ml", "n1");
    queued("homeless", 2, "root.gone", "n1");
    queued("large", 2, "root.web", "");
    queued("small", 1, "root.web", "");
    scene.add(&pod(
        "foreign",
        2,
        json!({"spec": {"nodeName": "n1", "schedulerName": "other"}}),
    ));
    agent.start_again();
    scene.await_reason("small", "Unschedulable");
    assert_eq!(cores_used(&agent, "root.ml"), 3.0);
    assert_eq!(cores_used(&agent, "root.@recovery@"), 2.0);
    scene.add_node("n1", 8);
    scene.await_bound("small");
    assert_eq!(scene.node_of("large"), "");
}

#[test]
fn nothing_is_bound_until_all_is_listed_and_health_tells_of_the_overrun() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 2);
    scene.add(&pod("p", 1, json!({})));
    let relay = Relay::start(&scene);
    relay.set(Fault::Hold, "persistentvolumeclaims");
    let agent = scene.server("s1", &relay.kubeconfig, "recovery_timeout = \"1s\"", &[]);
    until(
        || trouble(&agent).ends_with("still listing volume claims"),
        true,
    );
    assert_eq!(
        agent.request("GET", "/v1/agent/health?type=pools", "").0,
        500
    );
    assert_eq!(relay.requests("POST"), [""; 0]);
    relay.mend();
    scene.await_bound("p");
    assert_eq!(trouble(&agent), "ok");
}

#[test]
fn a_closed_watch_is_resumed_and_misses_nothing() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 2);
    scene.add(&pod("old", 2, json!({})));
    let relay = Relay::start(&scene);
    let _agent = scene.server("s1", &relay.kubeconfig, "", &[]);
    scene.await_event("old", "Scheduled");
    relay.set(Fault::Hold, POD_WATCH);
    relay.cut();
    relay.await_requests(POD_WATCH, 2);
    scene.delete(&scene.path("old"));
    scene.add(&pod("new", 2, json!({})));
    relay.mend();
    scene.await_bound("new");
    assert_eq!(relay.requests(POD_LISTING).len(), 1);
}

#[test]
fn a_new_leader_carries_on_and_overcommits_nothing() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    let kubeconfig = scene.file("muster.kubeconfig");
    let first = scene.server("s1", &kubeconfig, "", &["-bootstrap-expect=3"]);
    let flags = ["-bootstrap-expect=3", "-retry-join", &first.fact("Server")];
    let mut servers = Vec::from(["s2", "s3"].map(|it| scene.server(it, &kubeconfig, "", &flags)));
    servers.push(first);
    scene.add(&pod("old", 3, app("old")));
    scene.add(&pod("waiting", 2, app("waiting")));
    scene.await_bound("old");
    scene.await_reason("waiting", "Unschedulable");

    let leader = || servers[0].get("/v1/status/leader");
    until(
        || servers.iter().any(|it| it.fact("Server") == leader()),
        true,
    );
    let leader = leader();
    servers.retain(|it| it.fact("Server") != leader);
    scene.add(&pod("new", 1, app("new")));
    scene.await_bound("new");
    until(
        || apps(&servers[0]),
        ["new Running", "old Running", "waiting Running"],
    );
    assert_eq!(
        (cores_used(&servers[1], "root"), scene.node_of("waiting")),
        (4.0, "".into())
    );
    scene.delete(&scene.path("old"));
    scene.await_bound("waiting");
}

/// One restart of the API server serves two schedulers. The first sees the outage. The second is
/// kept from it, and so meets a real 410.
#[test]
fn an_outage_stalls_only_this_pool_and_a_410_brings_a_new_listing() {
    let Some(scene) = Scene::new() else { return };
    let for_second = |name: &str| {
        let spec =
            json!({"schedulerName": "second", "nodeSelector": {"kubernetes.io/hostname": "n2"}});
        pod(name, 2, json!({"spec": spec}))
    };
    scene.add_node("n2", 2);
    scene.add(&for_second("vanishing"));
    let relay = Relay::start(&scene);
    let mut second = scene.server("s2", &relay.kubeconfig, "scheduler_name = \"second\"", &[]);
    let log = scene.scratch("second.log");
    second.end(Signal::SIGKILL);
    second.log_to(&log);
    second.start_again();
    scene.await_bound("vanishing");
    until(|| cores_used(&second, "root"), 2.0);

    scene.add_node("n1", 2);
    scene.add(&pod("before", 1, json!({})));
    let (kubeconfig, settings) = (
        scene.file("muster.kubeconfig"),
        "recovery_timeout = \"1ms\"",
    );
    let first = scene.server("s1", &kubeconfig, settings, &[]);
    scene.await_bound("before");

    relay.set(Fault::Hold, "GET");
    relay.cut();
    scene.delete(&scene.path("vanishing"));
    scene.add(&for_second("unseen"));
    scene.down();
    until(
        || trouble(&first).contains("no answer from the API server"),
        true,
    );
    scene.apply_queues(&first, "[{name: default, resources: {max: {vcore: 9}}}]");
    let mut native = task("main", "", json!({}));
    native["Driver"] = "exec".into();
    let native = job("native", "batch", json!({"Tasks": [native]}));
    first.change("PUT", "/v1/jobs", &json!({"Job": native}));
    let simulate = format!(
        "sim nodes --count=1 --register-only --address {}",
        first.address
    );
    ask(&first, &simulate).exits(0);
    until(
        || first.get("/v1/job/native/allocations")[0].is_object(),
        true,
    );

    scene.up();
    relay.mend();
    scene.await_bound("unseen");
    assert!(fs::read_to_string(log).unwrap().contains("answered 410"));
    assert_eq!(cores_used(&second, "root"), 2.0);
    scene.add(&pod("after", 1, json!({})));
    assert_eq!(scene.await_bound("after"), "n1");
    assert_eq!(trouble(&first), "ok");
}

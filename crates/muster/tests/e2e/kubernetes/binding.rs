//! What can happen between a placement and its binding.

use serde_json::json;

use super::relay::{Fault, Relay};
use super::scene::{NODES, Scene, cores_used, lacking, pod};
use crate::cluster::{Agent, until};

const BINDING: &str = "/binding";

/// A node `n1` of four cores, and a pod `p` of three whose binding has met the fault.
fn mid_bind(scene: &Scene, fault: Fault) -> (Agent, Relay) {
    scene.add_node("n1", 4);
    scene.add(&pod("p", 3, json!({})));
    let relay = Relay::start(scene);
    relay.set(fault, BINDING);
    let agent = scene.server("s1", &relay.kubeconfig, "", &[]);
    relay.await_requests(BINDING, 1);
    until(|| cores_used(&agent, "root.default"), 3.0);
    (agent, relay)
}

/// Shows that exactly this many cores of `n1` are free.
#[track_caller]
fn fill(scene: &Scene, cores: u32) {
    scene.add(&pod("filler", cores, json!({})));
    assert_eq!(scene.await_bound("filler"), "n1");
    scene.add(&pod("excess", 1, json!({})));
    scene.await_reason("excess", "Unschedulable");
}

#[test]
fn a_pod_that_is_deleted_mid_bind_leaks_nothing_and_its_namesake_is_not_bound_for_it() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::Hold);
    scene.delete(&scene.path("p"));
    until(|| cores_used(&agent, "root.default"), 0.0);
    scene.add(&pod("p", 5, json!({})));
    relay.mend();
    relay.await_requests("/pods/p HTTP", 1);
    fill(&scene, 4);
    assert_eq!(scene.node_of("p"), "");
}

#[test]
fn a_node_that_is_replaced_mid_bind_gets_no_phantom() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::Refuse);
    scene.delete(&format!("{NODES}/n1"));
    scene.add_node("n1", 2);
    scene.await_reason("p", "Unschedulable");
    assert_eq!(cores_used(&agent, "root.default"), 0.0);
    relay.mend();
    fill(&scene, 2);
}

#[test]
fn a_binding_that_reaches_a_replaced_node_counts_once() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::Hold);
    scene.delete(&format!("{NODES}/n1"));
    scene.add_node("n1", 5);
    relay.mend();
    scene.await_bound("p");
    fill(&scene, 2);
    scene.delete(&scene.pods());
    until(|| cores_used(&agent, "root.default"), 0.0);
}

#[test]
fn a_binding_that_keeps_failing_is_forgotten_and_tried_again() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::Refuse);
    scene.await_event(
        "p",
        "PodBindFailure: It is requeued: the API server answered 500",
    );
    assert!(relay.requests(BINDING).len() >= 8);
    relay.mend();
    scene.await_bound("p");
    fill(&scene, 1);
    assert_eq!(cores_used(&agent, "root.default"), 4.0);
}

#[test]
fn a_binding_whose_reply_is_lost_counts() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::LoseReply);
    scene.await_bound("p");
    // The pod itself has to say so.
    relay.set(Fault::Hold, "watch=true");
    relay.cut();
    scene.await_event("p", "Scheduled");
    relay.mend();
    fill(&scene, 1);
    assert_eq!(cores_used(&agent, "root.default"), 4.0);
    assert!(lacking(scene.events("p"), "PodBindFailure").is_some());
}

#[test]
fn a_pod_that_someone_else_binds_first_is_charged_where_it_is() {
    let Some(scene) = Scene::new() else { return };
    let (agent, relay) = mid_bind(&scene, Fault::Hold);
    scene.add_node("n2", 3);
    scene.bind("p", "n2");
    relay.mend();
    fill(&scene, 4);
    assert_eq!(cores_used(&agent, "root.default"), 7.0);
}

#[test]
fn neither_a_stuck_event_nor_a_stuck_binding_delays_other_bindings() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 40);
    let relay = Relay::start(&scene);
    relay.set(Fault::Hold, "/events");
    let _agent = scene.server("s1", &relay.kubeconfig, "bind_concurrency = 2", &[]);
    let names: Vec<_> = (0..12).map(|number| format!("p{number}")).collect();
    for name in &names {
        scene.add(&pod(name, 1, json!({})));
        scene.await_bound(name);
    }
    relay.set(Fault::Hold, "/stuck/binding");
    scene.add(&pod("stuck", 1, json!({})));
    relay.await_requests("/stuck/binding", 1);
    scene.add(&pod("next", 1, json!({})));
    scene.await_bound("next");
    relay.mend();
    for name in names.iter().map(String::as_str).chain(["stuck", "next"]) {
        scene.await_event(name, "Scheduled");
    }
}

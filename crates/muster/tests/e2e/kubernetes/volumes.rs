//! Volume binding, with the real controller that binds claims. The tests play the provisioner.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use super::rules::await_waiting;
use super::scene::{NODES, Process, Scene, merged, node, pod, text};
use super::storage::{self, CLASSES, DRIVER, SELECTED_NODE, VOLUMES, ZONE};
use crate::cluster::until;
use crate::machine::{has, succeeds};

const HOST: &str = "kubernetes.io/hostname";

/// The nodes `a`, `b` and `c`, each in a zone of its name, and the class `local`.
fn scene() -> Option<Scene> {
    let is_installed = succeeds("kube-controller-manager", &["--version"]);
    has("kube-controller-manager", is_installed).then_some(())?;
    let scene = Scene::new()?;
    for name in ["a", "b", "c"] {
        let zone = json!({"metadata": {"labels": {ZONE: name}}});
        scene.create(NODES, &merged(node(name, 8), zone));
    }
    let local = storage::class("local", "kubernetes.io/no-provisioner");
    scene.create(CLASSES, &local);
    Some(scene)
}

fn controller(scene: &Scene) -> Process {
    let mut command = Command::new("kube-controller-manager");
    command.arg("--kubeconfig").arg(scene.file("kubeconfig"));
    command.args(["--secure-port=0", "--leader-elect=false"]);
    command.args(["--controllers=persistentvolume-binder-controller"]);
    command.args(["--pvclaimbinder-sync-period=1s", "--kube-api-qps=500"]);
    let log = File::create(scene.scratch("controller.log")).unwrap();
    Process(command.stderr(log).spawn().unwrap())
}

fn add_local(scene: &Scene, name: &str, node: &str, gibibytes: u32) {
    let site = json!({"spec": {"nodeAffinity": storage::reachable_from(HOST, node)}});
    let volume = storage::volume(name, "local", gibibytes);
    scene.create(VOLUMES, &merged(volume, site));
    storage::make_available(scene, name);
}

fn add_claim(scene: &Scene, name: &str, class: &str, gibibytes: u32) -> Value {
    let claim = storage::claim(name, class, gibibytes);
    scene.create(&storage::claims(&scene.namespace), &claim)
}

fn add_user(scene: &Scene, name: &str, claims: &[&str]) {
    let volumes: Vec<_> = claims.iter().map(|it| storage::mount(it)).collect();
    scene.add(&pod(name, 1, json!({"spec": {"volumes": volumes}})));
}

fn claim_path(scene: &Scene, name: &str) -> String {
    format!("{}/{name}", storage::claims(&scene.namespace))
}

fn volume_of(scene: &Scene, claim: &str) -> String {
    text(&scene.get(&claim_path(scene, claim))["spec"]["volumeName"])
}

/// The claim that a volume is set aside for.
fn claim_of(scene: &Scene, volume: &str) -> String {
    text(&scene.get(&format!("{VOLUMES}/{volume}"))["spec"]["claimRef"]["name"])
}

#[test]
fn a_pod_waits_for_its_claim_to_exist_and_be_bound_and_then_follows_the_volume() {
    let Some(scene) = scene() else { return };
    let immediate = json!({"volumeBindingMode": "Immediate"});
    scene.create(CLASSES, &merged(storage::class("now", DRIVER), immediate));
    let (_muster, _controller) = (scene.muster(), controller(&scene));
    add_user(&scene, "p", &["data"]);
    await_waiting(&scene, "p", "data does not exist");
    add_claim(&scene, "data", "now", 1);
    await_waiting(&scene, "p", "data is not bound yet");

    let site = json!({"spec": {"nodeAffinity": storage::reachable_from(HOST, "b")}});
    scene.create(VOLUMES, &merged(storage::volume("v", "now", 1), site));
    assert_eq!(scene.await_bound("p"), "b");
}

#[test]
fn claims_get_the_smallest_volumes_of_one_node_and_the_pod_is_bound_only_after_them() {
    let Some(scene) = scene() else { return };
    add_local(&scene, "lone", "a", 5);
    for (name, size) in [("tiny", 1), ("small", 2), ("middle", 6), ("large", 9)] {
        add_local(&scene, name, "c", size);
    }
    add_claim(&scene, "logs", "local", 2);
    add_claim(&scene, "data", "local", 2);
    let _muster = scene.muster();
    add_user(&scene, "p", &["logs", "data"]);
    until(|| claim_of(&scene, "middle"), "logs");
    assert_eq!(claim_of(&scene, "small"), "data");
    // Others go ahead meanwhile.
    add_user(&scene, "plain", &[]);
    scene.await_bound("plain");
    assert_eq!(scene.node_of("p"), "");

    let _controller = controller(&scene);
    assert_eq!(scene.await_bound("p"), "c");
    assert_eq!(volume_of(&scene, "logs"), "middle");
    for unused in ["lone", "tiny", "large"] {
        assert_eq!(claim_of(&scene, unused), "");
    }
}

#[test]
fn pods_that_come_together_share_out_the_volumes_and_the_last_waits_for_a_new_one() {
    let Some(scene) = scene() else { return };
    let names: Vec<_> = (0..6).map(|it| format!("p{it}")).collect();
    for (name, node) in names.iter().zip(["a", "b", "c"].into_iter().cycle()) {
        add_local(&scene, name, node, 1);
        add_claim(&scene, name, "local", 1);
        add_user(&scene, name, &[name]);
    }
    let (_muster, _controller) = (scene.muster(), controller(&scene));
    let mut volumes = BTreeSet::new();
    for name in &names {
        let (node, volume) = (scene.await_bound(name), volume_of(&scene, name));
        let site = &scene.get(&format!("{VOLUMES}/{volume}"))["spec"]["nodeAffinity"];
        assert_eq!(*site, storage::reachable_from(HOST, &node));
        assert!(volumes.insert(volume));
        let events = scene.events(name);
        assert!(
            !events.iter().any(|it| it.contains("Failure")),
            "{events:?}"
        );
    }

    add_claim(&scene, "late", "local", 1);
    add_user(&scene, "late", &["late"]);
    await_waiting(&scene, "late", "no volume for claim");
    add_local(&scene, "late", "b", 1);
    assert_eq!(scene.await_bound("late"), "b");
}

#[test]
fn a_volume_is_made_within_the_allowed_topologies_and_elsewhere_if_that_fails() {
    let Some(scene) = scene() else { return };
    let zones = json!({"matchLabelExpressions": [{"key": ZONE, "values": ["b", "c"]}]});
    let allowed = json!({"allowedTopologies": [zones]});
    scene.create(CLASSES, &merged(storage::class("made", DRIVER), allowed));
    let (claim, path) = (
        add_claim(&scene, "data", "made", 1),
        claim_path(&scene, "data"),
    );
    let (_muster, _controller) = (scene.muster(), controller(&scene));
    add_user(&scene, "p", &["data"]);
    let selected = || text(&scene.get(&path)["metadata"]["annotations"][SELECTED_NODE]);
    until(|| ["b", "c"].contains(&&*selected()), true);
    let second = if selected() == "b" { "c" } else { "b" };

    let give_up = json!({"metadata": {"annotations": {SELECTED_NODE: null}}});
    scene.patch(&path, &give_up);
    until(selected, second);
    scene.await_event("p", "PodVolumesBindFailure: ");
    assert_eq!(scene.node_of("p"), "");

    let reference =
        json!({"namespace": scene.namespace, "name": "data", "uid": claim["metadata"]["uid"]});
    let site = storage::reachable_from(ZONE, second);
    let made = json!({"spec": {"claimRef": reference, "nodeAffinity": site}});
    scene.create(VOLUMES, &merged(storage::volume("v", "made", 1), made));
    assert_eq!(scene.await_bound("p"), second);
}

#[test]
fn a_pod_whose_volume_is_deleted_while_it_waits_is_placed_anew() {
    let Some(scene) = scene() else { return };
    add_local(&scene, "first", "a", 1);
    add_claim(&scene, "data", "local", 1);
    let _muster = scene.muster();
    add_user(&scene, "p", &["data"]);
    until(|| claim_of(&scene, "first"), "data");

    scene.delete(&format!("{VOLUMES}/first"));
    add_local(&scene, "second", "b", 1);
    let _controller = controller(&scene);
    assert_eq!(scene.await_bound("p"), "b");
    // Nothing of it is left on its first node.
    scene.add(&pod(
        "all",
        8,
        json!({"spec": {"nodeSelector": {HOST: "a"}}}),
    ));
    scene.await_bound("all");
}

#[test]
fn a_choice_that_was_written_survives_a_restart_and_binds_all_who_share_the_claim() {
    let Some(scene) = scene() else { return };
    add_local(&scene, "large", "c", 9);
    add_claim(&scene, "data", "local", 1);
    let first = scene.muster();
    add_user(&scene, "p", &["data"]);
    until(|| claim_of(&scene, "large"), "data");
    drop(first);

    add_local(&scene, "small", "a", 1);
    add_user(&scene, "q", &["data"]);
    let _muster = scene.muster();
    add_user(&scene, "plain", &[]);
    scene.await_bound("plain");
    let _controller = controller(&scene);
    assert_eq!(["p", "q"].map(|it| scene.await_bound(it)), ["c", "c"]);
    assert_eq!(claim_of(&scene, "small"), "");
}

#[test]
fn an_attach_limit_and_a_claim_for_one_pod_hold_until_the_other_pod_has_gone() {
    let Some(scene) = scene() else { return };
    storage::limit_attachments(&scene, "a", 1);
    let on_a = json!({"spec": {"nodeAffinity": storage::reachable_from(HOST, "a")}});
    for (name, mode, more) in [
        ("one", "ReadWriteOnce", on_a.clone()),
        ("two", "ReadWriteOnce", on_a),
        ("sole", "ReadWriteOncePod", json!({})),
    ] {
        storage::add_bound(&scene, (&scene.namespace, name), mode, more);
    }
    let _muster = scene.muster();
    for (holder, claim, waiter, wanted, reason) in [
        ("p1", "one", "p2", "two", "attach limit"),
        ("q1", "sole", "q2", "sole", "ReadWriteOncePod"),
    ] {
        add_user(&scene, holder, &[claim]);
        scene.await_bound(holder);
        add_user(&scene, waiter, &[wanted]);
        await_waiting(&scene, waiter, reason);
        scene.delete(&scene.path(holder));
        scene.await_bound(waiter);
    }
}

#[test]
fn an_ephemeral_claim_has_to_be_the_pods_own() {
    let Some(scene) = scene() else { return };
    add_local(&scene, "v", "b", 1);
    let claim = storage::claim("p-scratch", "local", 1);
    scene.create(&storage::claims(&scene.namespace), &claim);
    let (_muster, _controller) = (scene.muster(), controller(&scene));
    let volume =
        json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim["spec"]}}});
    let created = scene.add(&pod("p", 1, json!({"spec": {"volumes": [volume]}})));
    await_waiting(&scene, "p", "was not made for this pod");

    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "controller": true,
        "uid": created["metadata"]["uid"]});
    let adopted = json!({"metadata": {"ownerReferences": [owner]}});
    scene.patch(&claim_path(&scene, "p-scratch"), &adopted);
    assert_eq!(scene.await_bound("p"), "b");
}

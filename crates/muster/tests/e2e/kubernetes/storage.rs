//! Volumes, claims and classes, and the part of the controllers that look after them.

use serde_json::{Value, json};

use super::scene::{Scene, merged};

pub(crate) const VOLUMES: &str = "/api/v1/persistentvolumes";
pub(crate) const CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
pub(crate) const DRIVER: &str = "disks.muster.test";
pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";
pub(crate) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

pub(crate) fn claims(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims")
}

/// Its claims wait for a pod.
pub(crate) fn class(name: &str, provisioner: &str) -> Value {
    json!({"metadata": {"name": name}, "provisioner": provisioner,
        "volumeBindingMode": "WaitForFirstConsumer"})
}

pub(crate) fn volume(name: &str, class: &str, gibibytes: u32) -> Value {
    json!({"metadata": {"name": name}, "spec": {"storageClassName": class,
        "capacity": {"storage": format!("{gibibytes}Gi")}, "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": DRIVER, "volumeHandle": name}}})
}

pub(crate) fn claim(name: &str, class: &str, gibibytes: u32) -> Value {
    json!({"metadata": {"name": name}, "spec": {"storageClassName": class,
        "resources": {"requests": {"storage": format!("{gibibytes}Gi")}},
        "accessModes": ["ReadWriteOnce"]}})
}

/// An entry in a pod's `volumes`.
pub(crate) fn mount(claim: &str) -> Value {
    json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
}

/// A volume's `nodeAffinity`.
pub(crate) fn reachable_from(key: &str, value: &str) -> Value {
    let label = json!({"key": key, "operator": "In", "values": [value]});
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [label]}]}})
}

pub(crate) fn limit_attachments(scene: &Scene, node: &str, count: u32) {
    let driver = json!({"name": DRIVER, "nodeID": node, "allocatable": {"count": count}});
    let object = json!({"metadata": {"name": node}, "spec": {"drivers": [driver]}});
    scene.create("/apis/storage.k8s.io/v1/csinodes", &object);
}

pub(crate) fn make_available(scene: &Scene, volume: &str) {
    let available = json!({"status": {"phase": "Available"}});
    scene.patch(&format!("{VOLUMES}/{volume}/status"), &available);
}

/// The patch by which the controller binds a claim.
pub(crate) fn bound_to(volume: &str) -> Value {
    json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"volumeName": volume}})
}

/// A claim and a volume of one name that are bound to each other. `more` is merged into the volume.
pub(crate) fn add_bound(scene: &Scene, (namespace, name): (&str, &str), mode: &str, more: Value) {
    let modes = json!({"spec": {"accessModes": [mode]}});
    let reference = json!({"spec": {"claimRef": {"namespace": namespace, "name": name}}});
    let parts = [modes.clone(), reference, more];
    scene.create(
        VOLUMES,
        &parts.into_iter().fold(volume(name, "", 1), merged),
    );
    let claim = merged(merged(claim(name, "", 1), modes), bound_to(name));
    scene.create(&claims(namespace), &claim);
}

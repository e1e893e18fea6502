//! Plain pods.

use serde_json::json;

use super::scene::{Scene, pod};

#[test]
fn the_service_account_may_bind_pods_and_may_not_read_secrets() {
    let Some(scene) = Scene::new() else { return };
    scene.add(&pod("p", 1, json!({})));
    let account = "--as=system:serviceaccount:muster:muster";
    let rights = scene.kubectl(&["auth", "can-i", "--list", "--namespace=muster", account]);
    assert!(rights.contains("pods/binding") && !rights.contains("secrets"));
}

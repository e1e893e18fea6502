//! How muster finds the API server.

use std::fs;
use std::process::Stdio;
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::scene::{Process, Scene, pod, text};
use crate::harness::in_this_test;
use crate::machine::has;
use crate::shell::{Run, muster};

const SERVER: &str = "server { enabled = true }\nports {\n http = 0\n rpc = 0\n serf = 0\n}";

/// Gives this thread, and what it starts, an empty `/var/run` of its own.
fn hide_run_directory() -> nix::Result<()> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount(
        Some("tmpfs"),
        "/var/run",
        Some("tmpfs"),
        MsFlags::empty(),
        none,
    )
}

#[test]
fn an_empty_block_uses_the_credentials_of_musters_own_pod() {
    let Some(scene) = Scene::new() else { return };
    let kubeconfig = fs::read(scene.file("muster.kubeconfig")).unwrap();
    let kubeconfig: Value = serde_json::from_slice(&kubeconfig).unwrap();
    let files = [
        ("token", text(&kubeconfig["users"][0]["user"]["token"])),
        ("ca.crt", fs::read_to_string(scene.file("ca.crt")).unwrap()),
        ("namespace", "muster".into()),
    ];
    let (config, data) = (scene.scratch("agent.hcl"), scene.scratch("data"));
    fs::write(
        &config,
        format!("data_dir = {data:?}\n{SERVER}\nkubernetes \"k\" {{}}"),
    )
    .unwrap();
    let mut command = muster("agent -log-level=warn -config");
    command.arg(config).stdout(Stdio::null());
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("KUBERNETES_SERVICE_PORT", scene.port().to_string());
    let start = move || {
        has("a mount namespace", hide_run_directory().is_ok()).then(|| {
            let directory = "/var/run/secrets/kubernetes.io/serviceaccount";
            fs::create_dir_all(directory).unwrap();
            for (name, content) in files {
                fs::write(format!("{directory}/{name}"), content).unwrap();
            }
            Process(command.spawn().unwrap())
        })
    };
    let Some(_agent) = thread::spawn(in_this_test(start)).join().unwrap() else {
        return;
    };
    scene.add_node("n1", 1);
    scene.add(&pod("p", 1, json!({})));
    scene.await_bound("p");
}

#[test]
fn unusable_credentials_stop_the_agent_and_are_not_quoted() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name| directory.path().join(name);
    fs::write(file("broken"), "users: [token: hush\n").unwrap();
    fs::write(file("bare"), "contexts: []\n").unwrap();
    for (settings, expected) in [
        ("", "muster is in no pod"),
        ("kubeconfig = \"absent\"", "absent: No such file"),
        ("kubeconfig = \"broken\"", "broken is not a kubeconfig"),
        ("kubeconfig = \"bare\"\ncontext = \"prod\"", "prod"),
    ] {
        let data = file("data");
        let config = format!("data_dir = {data:?}\n{SERVER}\nkubernetes \"k\" {{\n{settings}\n}}");
        fs::write(file("agent.hcl"), config).unwrap();
        let mut command = muster("agent -config agent.hcl");
        command.current_dir(directory.path());
        command.env_remove("KUBERNETES_SERVICE_HOST");
        let run = Run::of(command, "");
        run.exits(1).complains(expected);
        assert!(!run.stderr.contains("hush"), "{}", run.stderr);
    }
}

//! Jobs as pods, with the test as the kubelet. `real_kubelet` runs them for real.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::relay::{Fault, Relay};
use super::scene::{NODES, POOL, Scene, ask, cores_used, merged, node, pod, text};
use crate::cluster::{Agent, until};
use crate::shell::Run;

const PODS: &str = "/api/v1/namespaces/muster-jobs/pods";
const SECRETS: &str = "/api/v1/namespaces/muster-jobs/secrets";
const SETTINGS: &str = "job_namespace = \"muster-jobs\"";

fn server(scene: &Scene) -> Agent {
    let agent = scene.server("s1", &scene.file("muster.kubeconfig"), SETTINGS, &[]);
    until(
        || agent.get("/v1/node/pools").to_string().contains(POOL),
        true,
    );
    agent
}

/// Each text goes into its block.
fn run(scene: &Scene, agent: &Agent, name: &str, [job, group, task]: [&str; 3]) -> Run {
    let file = scene.scratch(&format!("{name}.hcl"));
    let text = format!(
        "job {name:?} {{\n type = \"batch\"\n node_pool = {POOL:?}\n{job}\n group \"g\" {{\n{group}\n restart {{ attempts = 0 }}\n\
        reschedule {{ attempts = 0 }}\n task \"t\" {{\n driver = \"docker\"\n config {{ image = \"none\" }}\n{task}\n}}\n}}\n}}\n"
    );
    fs::write(&file, text).unwrap();
    ask(agent, &format!("job run -detach {}", file.display()))
}

fn statuses(agent: &Agent, job: &str) -> Vec<String> {
    let all = agent.get(&format!("/v1/job/{job}/allocations"));
    let mut all: Vec<_> = all
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| text(&it["ClientStatus"]))
        .collect();
    all.sort();
    all
}

/// The names of those that are bound and have not ended.
fn placed(scene: &Scene) -> Vec<String> {
    let pods = scene.list(&format!(
        "{PODS}?fieldSelector=spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    ));
    pods.iter()
        .map(|it| text(&it["metadata"]["name"]))
        .collect()
}

fn await_placed(scene: &Scene, count: usize) -> Vec<String> {
    until(|| placed(scene).len(), count);
    placed(scene)
}

/// Without an exit code, it runs.
fn set_state(scene: &Scene, pod: &str, code: Option<i32>) {
    let (phase, state) = match code {
        None => ("Running", json!({"running": {}})),
        Some(code) => (
            if code == 0 { "Succeeded" } else { "Failed" },
            json!({"terminated": {"exitCode": code}}),
        ),
    };
    let name = &scene.get(&format!("{PODS}/{pod}"))["spec"]["containers"][0]["name"];
    let status = json!({"phase": phase, "containerStatuses": [{"name": name, "state": state}]});
    scene.patch(&format!("{PODS}/{pod}/status"), &json!({"status": status}));
}

#[test]
fn what_a_pod_cannot_do_is_refused_by_name() {
    let Some(scene) = Scene::new() else { return };
    let agent = server(&scene);
    for (blocks, expected) in [
        (
            ["", "", "artifact { source = \"http://localhost/a\" }"],
            "task \"t\": an artifact block cannot work in a pod",
        ),
        (["", "", "user = \"ada\""], "takes only numbers"),
        (
            [
                "",
                "",
                "template {\n data = \"{{ timestamp }}\"\n destination = \"local/a\"\n}",
            ],
            "a template with actions",
        ),
        (
            [
                "",
                "volume \"v\" {\n type = \"host\"\n source = \"data\"\n}",
                "",
            ],
            "among the pool's job_volumes",
        ),
        (
            [
                "constraint {\n attribute = \"${node.class}\"\n value = \"a\"\n}",
                "",
                "",
            ],
            "constraint ${node.class} = a cannot be kept",
        ),
    ] {
        run(&scene, &agent, "j", blocks)
            .exits(1)
            .complains(expected);
    }
    ask(&agent, &format!("submit -pool {POOL} -- true"))
        .exits(1)
        .complains("a pod needs an image");
    assert_eq!(agent.get("/v1/jobs"), json!([]));
}

#[test]
fn a_job_counts_once_in_its_queue_gets_its_gpus_and_is_reclaimed_like_any_pod() {
    let Some(scene) = Scene::new() else { return };
    let agent = server(&scene);
    scene.apply_queues(&agent, "[{name: a, maxapplications: 1}, {name: b, resources: {guaranteed: {vcore: 2}}, properties: {preemption.delay: 1s}}]");
    scene.add_node("plain", 1);
    let gpus = json!({"nvidia.com/gpu": "2"});
    let more = json!({"spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}, "status": {"capacity": gpus, "allocatable": gpus}});
    scene.create(NODES, &merged(node("gpu", 2), more));
    let task = "env { TOKEN = \"hush\" }\n resources {\n cores = 1\n device \"nvidia/gpu\" {}\n}";
    run(
        &scene,
        &agent,
        "train",
        ["queue = \"root.a\"\n gang {}", "count = 2", task],
    )
    .exits(0);
    let members = await_placed(&scene, 2);
    members
        .iter()
        .for_each(|name| set_state(&scene, name, None));
    until(|| statuses(&agent, "train"), ["running"; 2]);
    assert_eq!(cores_used(&agent, "root.a"), 2.0);
    let first = scene.get(&format!("{PODS}/{}", members[0]));
    assert_eq!(first["spec"]["nodeName"], "gpu");
    assert!(!first.to_string().contains("hush"));

    let owed = json!({"metadata": {"labels": {"queue": "root.b"}}, "spec": {"tolerations": [{"operator": "Exists"}]}});
    scene.add(&pod("owed", 2, owed));
    for name in &members {
        until(
            || scene.get(&format!("{PODS}/{name}"))["metadata"]["deletionTimestamp"].is_string(),
            true,
        );
        set_state(&scene, name, Some(143));
        scene.delete(&format!("{PODS}/{name}"));
    }
    scene.await_bound("owed");
    until(
        || statuses(&agent, "train"),
        ["complete", "complete", "pending", "pending"],
    );
    until(
        || {
            ask(&agent, "job why train")
                .stdout
                .contains("queued as pod muster-jobs/train-")
        },
        true,
    );
    ask(&agent, "job stop -purge -detach train").exits(0);
    until(|| scene.list(PODS).len() + scene.list(SECRETS).len(), 0);
}

#[test]
fn a_pod_is_made_once_across_crashes_and_its_result_outlasts_its_deletion() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    let relay = Relay::start(&scene);
    relay.set(Fault::Hold, "muster-jobs/secrets");
    let mut agent = scene.server("s1", &relay.kubeconfig, SETTINGS, &[]);
    until(|| run(&scene, &agent, "once", [""; 3]).code, Some(0));
    relay.await_requests("muster-jobs/secrets", 1);
    agent.end(Signal::SIGKILL);
    relay.mend();
    let made = scene.list(PODS);
    assert!(made[0]["spec"]["schedulingGates"].is_array());
    agent.start_again();
    let name = await_placed(&scene, 1).remove(0);
    assert_eq!(
        scene.get(&format!("{PODS}/{name}"))["metadata"]["uid"],
        made[0]["metadata"]["uid"]
    );

    agent.end(Signal::SIGKILL);
    let ended = json!({"terminated": {"exitCode": 0, "finishedAt": "2020-01-01T00:00:00Z"}});
    let status =
        json!({"phase": "Succeeded", "containerStatuses": [{"name": "t", "state": ended}]});
    scene.patch(&format!("{PODS}/{name}/status"), &json!({"status": status}));
    scene.delete(&format!("{PODS}/{name}"));
    agent.start_again();
    until(|| statuses(&agent, "once"), ["complete"]);
    until(|| scene.list(PODS).len(), 0);
    assert_eq!(agent.get("/v1/job/once")["Status"], "dead");
}

#[test]
fn after_a_restore_finished_pods_count_and_others_run_on() {
    let Some(scene) = Scene::new() else { return };
    let agent = server(&scene);
    run(
        &scene,
        &agent,
        "before",
        ["", "count = 2", "resources { cores = 1 }"],
    )
    .exits(0);
    until(|| scene.list(PODS).len(), 2);
    run(
        &scene,
        &agent,
        "next",
        ["after = [\"before\"]", "count = 2", ""],
    )
    .exits(0);
    let backup = scene.scratch("backup");
    ask(
        &agent,
        &format!("operator snapshot save {}", backup.display()),
    )
    .exits(0);
    scene.add_node("n1", 4);
    await_placed(&scene, 2)
        .iter()
        .for_each(|name| set_state(&scene, name, Some(0)));
    until(|| statuses(&agent, "before"), ["complete"; 2]);
    let next = await_placed(&scene, 2);
    set_state(&scene, &next[0], Some(0));
    set_state(&scene, &next[1], None);
    run(&scene, &agent, "unknown", [""; 3]).exits(0);
    until(|| statuses(&agent, "next"), ["complete", "running"]);
    let running = await_placed(&scene, 2);

    ask(
        &agent,
        &format!("operator snapshot restore {}", backup.display()),
    )
    .exits(0);
    until(
        || ask(&agent, "node orphans").stdout.contains("unknown"),
        true,
    );
    until(
        || [statuses(&agent, "before"), statuses(&agent, "next")].concat(),
        ["complete", "complete", "complete", "running"],
    );
    assert_eq!((placed(&scene), scene.list(PODS).len()), (running, 5));
    set_state(&scene, &next[1], Some(0));
    until(|| text(&agent.get("/v1/job/next")["Status"]), "dead");
}

#[test]
fn a_large_array_waits_as_few_pods() {
    let Some(scene) = Scene::new() else { return };
    let agent = server(&scene);
    ask(
        &agent,
        &format!("submit -pool {POOL} -image none -array 0-99999 -cpus 1 -mem 1G -- true"),
    )
    .exits(0);
    let count = |path: &str| agent.get(path).as_array().map(Vec::len);
    until(|| count("/v1/allocations"), Some(256));
    scene.add_node("n1", 2);
    await_placed(&scene, 2)
        .iter()
        .for_each(|name| set_state(&scene, name, None));
    until(|| count("/v1/allocations"), Some(258));
}

#[test]
fn a_pod_that_the_api_server_refuses_fails_with_its_words() {
    let Some(scene) = Scene::new() else { return };
    let agent = scene.server(
        "s1",
        &scene.file("muster.kubeconfig"),
        "job_namespace = \"nowhere\"",
        &[],
    );
    until(|| run(&scene, &agent, "lost", [""; 3]).code, Some(0));
    until(|| statuses(&agent, "lost"), ["failed"]);
    let events: Value =
        agent.get("/v1/job/lost/allocations")[0]["TaskStates"]["t"]["Events"].take();
    assert!(events.to_string().contains("nowhere"), "{events}");
}

#[test]
fn a_gang_that_a_resource_quota_keeps_refusing_starts_once_there_is_room() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    set_quota(&scene, "pods", 2, &[]);
    let relay = Relay::start(&scene);
    let agent = scene.server("s1", &relay.kubeconfig, SETTINGS, &[]);
    until(
        || run(&scene, &agent, "train", ["gang {}", "count = 2", ""]).code,
        Some(0),
    );
    until(
        || {
            ask(&agent, "job why train")
                .stdout
                .contains("exceeded quota")
        },
        true,
    );
    let creation = "POST /api/v1/namespaces/muster-jobs/pods";
    relay.await_requests(creation, relay.requests(creation).len() + 1);
    set_quota(&scene, "pods", 0, &[]);
    await_placed(&scene, 2);
}

/// No controller runs, so the test says how much of it is used.
fn set_quota(scene: &Scene, measure: &str, used: u32, scopes: &[&str]) {
    let (quotas, hard) = (
        "/api/v1/namespaces/muster-jobs/resourcequotas",
        json!({measure: "2"}),
    );
    if scene.list(quotas).is_empty() {
        scene.create(
            quotas,
            &json!({"metadata": {"name": "few"}, "spec": {"hard": hard, "scopes": scopes}}),
        );
    }
    let status = json!({"status": {"hard": hard, "used": {measure: used.to_string()}}});
    scene.patch(&format!("{quotas}/few/status"), &status);
}

fn submit(scene: &Scene, agent: &Agent, name: &str, blocks: [&str; 3]) {
    until(|| run(scene, agent, name, blocks).code, Some(0));
}

#[test]
fn ended_pods_lose_their_secrets_and_make_room_for_their_jobs_next_ones() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    set_quota(&scene, "count/pods", 0, &[]);
    let agent = server(&scene);
    submit(&scene, &agent, "sweep", ["", "count = 3", ""]);
    let first = await_placed(&scene, 2);
    let names = |path| -> Vec<_> {
        (scene.list(path).iter())
            .map(|each| text(&each["metadata"]["name"]))
            .collect()
    };
    set_state(&scene, &first[0], Some(1));
    until(|| names(SECRETS), [first[1].clone()]);
    set_state(&scene, &first[1], Some(0));
    until(|| names(PODS), [first[0].clone()]);
    set_quota(&scene, "count/pods", 1, &[]);
    await_placed(&scene, 1);
    assert_eq!(statuses(&agent, "sweep"), ["complete", "failed", "pending"]);
}

#[test]
fn the_pods_of_earlier_tries_make_room_for_a_restart() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    set_quota(&scene, "count/pods", 1, &[]);
    let agent = server(&scene);
    submit(
        &scene,
        &agent,
        "retry",
        ["", "", "restart {\n attempts = 1\n delay = \"1s\"\n}"],
    );
    set_state(&scene, &await_placed(&scene, 1)[0], Some(1));
    until(|| scene.list(PODS).len(), 0);
    set_quota(&scene, "count/pods", 1, &[]);
    await_placed(&scene, 1);
}

#[test]
fn a_gang_that_fits_nowhere_gives_up_its_share_of_a_quota_and_runs_later() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    set_quota(&scene, "pods", 0, &[]);
    let agent = server(&scene);
    submit(
        &scene,
        &agent,
        "huge",
        ["gang {}", "count = 2", "resources { cores = 8 }"],
    );
    until(
        || {
            ask(&agent, "job why huge")
                .stdout
                .contains("could never fit")
        },
        true,
    );
    submit(&scene, &agent, "small", ["", "", ""]);
    until(|| scene.list(PODS).len(), 0);
    set_quota(&scene, "pods", 0, &[]);
    let small = await_placed(&scene, 1);
    assert!(small[0].starts_with("small"), "{small:?}");
    set_state(&scene, &small[0], Some(0));
    scene.add_node("n2", 32);
    until(
        || {
            set_quota(&scene, "pods", 0, &[]);
            placed(&scene).len()
        },
        2,
    );
    assert!(!statuses(&agent, "huge").contains(&"failed".into()));
}

#[test]
fn a_pod_that_a_quota_keeps_from_getting_a_deadline_is_stopped_by_deleting_it() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    set_quota(&scene, "pods", 2, &["Terminating"]);
    let agent = server(&scene);
    submit(&scene, &agent, "long", ["", "", ""]);
    let pod = await_placed(&scene, 1).remove(0);
    set_state(&scene, &pod, None);
    until(|| statuses(&agent, "long"), ["running"]);
    ask(&agent, "job stop -detach long").exits(0);
    until(
        || scene.get(&format!("{PODS}/{pod}"))["metadata"]["deletionTimestamp"].is_string(),
        true,
    );
    set_state(&scene, &pod, Some(143));
    until(|| statuses(&agent, "long"), ["complete"]);
}

#[test]
fn a_sidecar_that_keeps_failing_ends_its_pod() {
    let Some(scene) = Scene::new() else { return };
    scene.add_node("n1", 4);
    let agent = server(&scene);
    let sidecar = "task \"proxy\" {\n driver = \"docker\"\n config { image = \"none\" }\n\
        lifecycle {\n hook = \"prestart\"\n sidecar = true\n}\n}";
    submit(&scene, &agent, "pair", ["", sidecar, ""]);
    let pod = format!("{PODS}/{}", await_placed(&scene, 1).remove(0));
    let waiting = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    let status =
        json!({"initContainerStatuses": [{"name": "proxy", "restartCount": 1, "state": waiting}]});
    scene.patch(&format!("{pod}/status"), &json!({"status": status}));
    until(
        || scene.get(&pod)["spec"]["activeDeadlineSeconds"].clone(),
        json!(1),
    );
    assert!(
        scene.get(&pod)["metadata"]["annotations"]
            .to_string()
            .contains("keeps failing")
    );
}

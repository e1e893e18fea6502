//! Pods in the queues: quotas, evictions, and what the command line says about them.

use serde_json::{Value, json};

use super::scene::{PLUGIN_GROUPS, POOL, Scene, app, ask, cores_used, merged, pod, text};
use crate::cluster::{Agent, until};

fn in_queue(queue: &str, id: &str) -> Value {
    merged(app(id), json!({"metadata": {"labels": {"queue": queue}}}))
}

/// The reasons of some pods' `PodScheduled` conditions.
fn reasons<const N: usize>(scene: &Scene, pods: [&str; N]) -> [String; N] {
    pods.map(|it| text(&scene.condition(it, "PodScheduled")["reason"]))
}

/// The pods that have been told to stop. With no kubelet they never do.
fn terminating(scene: &Scene) -> Vec<String> {
    let pods = scene.list(&scene.pods()).into_iter();
    let told = pods.filter(|it| !it["metadata"]["deletionTimestamp"].is_null());
    told.map(|it| text(&it["metadata"]["name"])).collect()
}

fn urgent(scene: &Scene) -> Value {
    let class = json!({"metadata": {"name": "urgent"}, "value": 1000});
    scene.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class);
    merged(
        app("urgent"),
        json!({"spec": {"priorityClassName": "urgent"}}),
    )
}

#[track_caller]
fn assert_says(agent: &Agent, line: &str, parts: &[&str]) {
    let run = ask(agent, line);
    let words = run.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(
            words.contains(part),
            "no {part:?} in:\n{}{}",
            run.stdout,
            run.stderr
        );
    }
}

#[test]
fn of_five_pods_with_quota_for_one_only_one_is_unschedulable() {
    let Some(scene) = Scene::new() else { return };
    let agent = scene.muster();
    scene.apply_queues(&agent, "[{name: a, resources: {max: {vcore: 1}}}]");
    let pods = ["p0", "p1", "p2", "p3", "p4"];
    for name in pods {
        scene.add(&pod(name, 1, in_queue("a", name)));
    }
    let skipped = "SchedulingSkipped";
    let expected = ["Unschedulable", skipped, skipped, skipped, skipped];
    until(|| reasons(&scene, pods), expected.map(String::from));

    scene.add_node("n", 8);
    scene.await_bound("p0");
    assert_eq!(reasons(&scene, ["p1", "p4"]), [skipped; 2]);
}

#[test]
fn the_part_of_a_pod_group_that_does_not_fit_is_unschedulable() {
    let Some(scene) = Scene::new() else { return };
    scene.add_pod_group(PLUGIN_GROUPS, "g", json!({"minMember": 4}));
    scene.add_node("n", 2);
    let pods = ["p0", "p1", "p2", "p3"];
    for name in pods {
        let labels = json!({"scheduling.x-k8s.io/pod-group": "g"});
        scene.add(&pod(name, 1, json!({"metadata": {"labels": labels}})));
    }
    let _agent = scene.muster();
    let lacking = || {
        reasons(&scene, pods)
            .iter()
            .filter(|it| *it == "Unschedulable")
            .count()
    };
    until(lacking, 2);
    let message = scene.await_reason("p3", "Unschedulable");
    assert!(
        message.contains("room for 2 of the gang's 4 members"),
        "{message}"
    );
    assert_eq!(pods.map(|it| scene.node_of(it)), [""; 4]);

    scene.add_node("m", 2);
    pods.iter().for_each(|it| drop(scene.await_bound(it)));
}

#[test]
fn a_victim_that_never_terminates_stalls_no_other_pod() {
    let Some(scene) = Scene::new() else { return };
    let agent = scene.muster();
    scene.add_node("n", 3);
    scene.add(&pod("low", 2, app("low")));
    scene.await_bound("low");
    scene.add(&pod("high", 2, urgent(&scene)));
    until(|| terminating(&scene), vec!["low".to_owned()]);
    assert_says(
        &agent,
        "queue status default",
        &["it makes way for application \"urgent\""],
    );

    scene.add_node("m", 1);
    scene.add(&pod("other", 1, app("other")));
    scene.await_bound("other");
    assert_eq!(scene.node_of("high"), "");
    scene.delete(&scene.path("low"));
    assert_eq!(scene.await_bound("high"), "n");
}

#[test]
fn a_pod_that_a_disruption_budget_protects_is_evicted_last() {
    let Some(scene) = Scene::new() else { return };
    let budgets = format!(
        "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
        scene.namespace
    );
    let selector = json!({"matchLabels": {"applicationId": "kept"}});
    let spec = json!({"minAvailable": 2, "selector": selector});
    scene.create(&budgets, &json!({"metadata": {"name": "b"}, "spec": spec}));
    // Whichever way ties are broken, one of the protected pods would otherwise be chosen.
    for (name, id) in [("a", "kept"), ("b", "loose"), ("c", "kept")] {
        scene.add_node(name, 1);
        scene.add(&pod(
            name,
            1,
            merged(app(id), json!({"spec": {"nodeName": name}})),
        ));
    }
    let (_agent, urgent) = (scene.muster(), urgent(&scene));
    scene.add(&pod("first", 1, urgent.clone()));
    until(|| terminating(&scene), vec!["b".to_owned()]);
    scene.add(&pod("second", 1, urgent));
    until(|| terminating(&scene).len(), 2);
}

#[test]
fn a_queue_reclaims_its_guarantee() {
    let Some(scene) = Scene::new() else { return };
    let agent = scene.muster();
    let owner =
        "{name: a, resources: {guaranteed: {vcore: 1}}, properties: {preemption.delay: 1s}}";
    scene.apply_queues(&agent, &format!("[{owner}, {{name: b}}]"));
    scene.add_node("n", 2);
    let opted_out =
        json!({"metadata": {"annotations": {"yunikorn.apache.org/allow-preemption": "false"}}});
    scene.add(&pod("old", 1, in_queue("b", "borrower")));
    scene.await_bound("old");
    scene.add(&pod(
        "young",
        1,
        merged(in_queue("b", "borrower"), opted_out),
    ));
    scene.await_bound("young");

    scene.add(&pod("claimant", 1, in_queue("a", "owner")));
    until(|| terminating(&scene), vec!["old".to_owned()]);
    scene.delete(&scene.path("old"));
    scene.await_bound("claimant");
}

#[test]
fn one_max_holds_across_pods_and_jobs() {
    let Some(scene) = Scene::new() else { return };
    let config = format!(
        "kubernetes {POOL:?} {{\n kubeconfig = {:?}\n}}\n",
        scene.file("muster.kubeconfig")
    );
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "both", &config, &["-dev"]);
    scene.apply_queues(&agent, "[{name: a, resources: {max: {pods: 2}}}]");
    scene.add_node("n", 8);
    let submit = |id: &str| {
        let task = json!({"Name": "t", "Driver": "raw_exec",
            "Config": {"command": "sleep", "args": ["600"]}});
        let group = json!({"Name": "g", "Tasks": [task]});
        agent.change(
            "PUT",
            "/v1/jobs",
            &json!({"Job": {"ID": id, "Queue": "a", "TaskGroups": [group]}}),
        );
    };
    let placed = |id: &str| agent.get(&format!("/v1/job/{id}/allocations")) != json!([]);
    submit("first");
    until(|| placed("first"), true);
    scene.add(&pod("p0", 1, in_queue("a", "pods")));
    scene.await_bound("p0");

    submit("second");
    until(
        || agent.get("/v1/job/second/why")["Blocker"].clone(),
        "queue-limit",
    );
    assert_says(
        &agent,
        "job why second",
        &["root.a has a max of 2 pods", "pods in root.a"],
    );
    scene.add(&pod("p1", 1, in_queue("a", "later")));
    let message = scene.await_reason("p1", "SchedulingSkipped");
    assert!(message.contains("root.a has a max of 2 pods"), "{message}");

    // A pod's end lets the job start, and a job's end the pod.
    scene.delete(&scene.path("p0"));
    until(|| placed("second"), true);
    assert_eq!(scene.node_of("p1"), "");
    assert_eq!(ask(&agent, "job stop -detach first").code, Some(0));
    scene.await_bound("p1");
}

#[test]
fn a_namespaces_quota_limits_the_queue_that_is_created_for_it() {
    let Some(scene) = Scene::new() else { return };
    let (agent, file) = (scene.muster(), scene.scratch("queues.yaml"));
    let rules = "placementrules: [{name: tag, value: namespace, create: true}]";
    std::fs::write(
        &file,
        format!("partitions: [{{queues: [{{name: a}}], {rules}}}]"),
    )
    .unwrap();
    until(
        || ask(&agent, &format!("queue apply {}", file.display())).code,
        Some(0),
    );
    let set_quota = |cores: u32| {
        let quota = json!({"cpu": cores.to_string()}).to_string();
        let annotations = json!({"yunikorn.apache.org/namespace.quota": quota});
        let path = format!("/api/v1/namespaces/{}", scene.namespace);
        scene.patch(&path, &json!({"metadata": {"annotations": annotations}}));
    };
    set_quota(1);
    scene.add(&pod("p0", 1, json!({})));
    scene.add(&pod("p1", 1, json!({})));
    scene.await_reason("p1", "SchedulingSkipped");
    scene.add_node("n", 8);
    scene.await_bound("p0");
    assert_eq!(
        cores_used(&agent, &format!("root.{}", scene.namespace)),
        1.0
    );
    set_quota(2);
    scene.await_bound("p1");
}

#[test]
fn the_command_line_shows_and_kills_applications() {
    let Some(scene) = Scene::new() else { return };
    let agent = scene.muster();
    scene.add_node("n", 2);
    scene.add(&pod("driver", 1, app("spark-1")));
    scene.await_bound("driver");
    scene.add(&pod("executor", 2, app("spark-1")));
    scene.await_reason("executor", "Unschedulable");

    let lack = "no node has room for it; the closest, n, lacks 1 cpu";
    let row = format!(
        "spark-1 {POOL} {} root.default Running 1 1 1 vcore",
        scene.namespace
    );
    assert_says(&agent, "app list", &[&row]);
    assert_says(&agent, "app list -pool default", &["No applications found"]);
    assert_says(
        &agent,
        "app status spark",
        &["executor waiting - 0 2 vcore", "driver bound n", lack],
    );
    for line in ["app why spark", "job why spark-1"] {
        assert_says(
            &agent,
            line,
            &["Application \"spark-1\" is in root.default", lack],
        );
    }
    let name = format!("spark-1 (app in {POOL})");
    assert_says(
        &agent,
        "queue status default",
        &[&format!("{name} 0 1 2 vcore"), &format!("{name} 1 1 vcore")],
    );
    assert_says(&agent, "node pool list", &[POOL]);

    assert!(ask(&agent, "app kill spark").stderr.contains("not found"));
    assert_says(&agent, "app kill spark-1", &["are being deleted"]);
    until(
        || (terminating(&scene), scene.list(&scene.pods()).len()),
        (vec!["driver".to_owned()], 1),
    );
}

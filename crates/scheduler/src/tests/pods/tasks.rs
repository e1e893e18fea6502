//! Nodes and tasks as they come, change and go.

use std::sync::Arc;

use muster_model::external::report::TaskState;
use muster_model::external::{Cause, Change, Decision, Node, Status};
use muster_model::queue::report::Blocker;
use muster_model::rules::NodeTraits;

use super::host::{Host, POOL, bound, shape};

#[test]
fn foreign_tasks_take_room_and_no_queue() {
    let mut host = Host::new("");
    host.node("n", "cpu=4");
    let (foreign, app) = (host.foreign("n", "cpu=3"), host.app("default"));
    let tasks = host.add(app, 2, "cpu=1");
    host.settle();
    assert_eq!(host.causes(&tasks), [None, Some(Cause::Room)]);
    assert_eq!(
        host.why(tasks[1]),
        "no node has room for it; the closest, n, lacks 1 cpu"
    );
    assert_eq!(host.used("root"), 1000);
    host.remove(&[foreign]);
    host.settle();
    assert_eq!(host.started(&tasks), 2);
}

#[test]
fn tasks_count_on_a_node_that_comes_after_them_or_comes_back() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.add_with(app, 2, "cpu=1", |it| it.status = bound("n"));
    let waiting = host.add(app, 2, "cpu=1");
    host.settle();
    assert_eq!(host.used("root.default"), 2000);
    host.node("n", "cpu=3");
    host.settle();
    assert_eq!(host.started(&waiting), 1);

    // The third is being bound all the while.
    host.tell(Change::NodeGone("n".into()));
    host.settle();
    host.node("n", "cpu=3");
    host.settle();
    assert_eq!((host.started(&waiting), host.used("root")), (1, 3000));
}

#[test]
fn a_node_whose_gpus_drop_below_their_use_takes_other_tasks() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=8 nvidia.com/gpu=2");
    host.add(app, 2, "cpu=1 nvidia.com/gpu=1");
    host.bind();
    host.node("n", "cpu=8 nvidia.com/gpu=1");
    let (gpu, plain) = (
        host.add(app, 1, "nvidia.com/gpu=1"),
        host.add(app, 1, "cpu=1"),
    );
    host.settle();
    assert_eq!((host.started(&gpu), host.started(&plain)), (0, 1));
}

#[test]
fn every_resource_is_counted_exactly() {
    for (resource, each, all) in [
        ("memory", "1000001", "3000002"),
        ("cpu", "1m", "2m"),
        ("hugepages-2Mi", "2Mi", "5Mi"),
        ("example.com/dongle", "1", "2"),
        ("pods", "1", "2"),
    ] {
        let mut host = Host::new("");
        let app = host.app("default");
        host.node("n", &format!("{resource}={all}"));
        let tasks = host.add(app, 3, &format!("{resource}={each}"));
        host.settle();
        assert_eq!(host.started(&tasks), 2, "{resource}");
    }
}

#[test]
fn a_resize_is_charged_at_once() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=4");
    let first = host.add(app, 1, "cpu=1")[0];
    host.bind();
    host.update(first, |it| it.shape = shape("cpu=4"));
    let second = host.add(app, 1, "cpu=2");
    host.settle();
    assert_eq!((host.started(&second), host.used("root")), (0, 4000));
    host.update(first, |it| it.shape = shape("cpu=2"));
    host.settle();
    assert_eq!((host.started(&second), host.used("root")), (1, 4000));
}

#[test]
fn a_placement_stands_until_it_is_forgotten() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=1");
    let tasks = host.add(app, 2, "cpu=1");
    host.settle();
    host.update(tasks[0], |it| {
        it.status = Status::Held("backing off".into())
    });
    host.settle();
    assert_eq!(host.node_of(tasks[1]), None);
    host.tell(Change::Forget(tasks[0]));
    host.settle();
    assert_eq!(
        (host.node_of(tasks[0]), host.node_of(tasks[1])),
        (None, Some("n"))
    );
    host.remove(&tasks[1..]);
    host.settle();
    assert_eq!(host.used("root"), 0);
}

#[test]
fn a_task_is_told_once_why_it_waits() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=2");
    let tasks = host.add(app, 2, "cpu=2");
    host.bind();
    // As when its own condition comes back, and others join it.
    host.update(tasks[1], |_| ());
    host.add(app, 1, "cpu=2");
    host.node("m", "cpu=1");
    host.settle();
    let is_told = |it: &&Decision| matches!(it, Decision::Waits { task, .. } if *task == tasks[1]);
    assert_eq!(host.heard.iter().filter(is_told).count(), 1);
}

#[test]
fn nothing_is_placed_on_a_cordoned_node_or_while_paused() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=1");
    let traits = Arc::new(NodeTraits {
        cordoned: true,
        ..NodeTraits::default()
    });
    let node = host.nodes["n"].clone();
    host.tell(Change::Node(Box::new(Node { traits, ..node })));
    let tasks = host.add(app, 1, "cpu=1");
    host.settle();
    assert_eq!(host.causes(&tasks), [Some(Cause::Room)]);
    host.tell(Change::Paused(true));
    host.node("n", "cpu=1");
    host.settle();
    assert_eq!(host.started(&tasks), 0);
    host.tell(Change::Paused(false));
    host.settle();
    assert_eq!(host.started(&tasks), 1);
}

#[test]
fn more_tasks_than_a_slice_are_all_placed() {
    let mut host = Host::new("");
    host.cluster.planner.slice = 7;
    let app = host.app("default");
    (0..5).for_each(|number| host.node(&format!("n{number}"), "cpu=10"));
    let tasks = host.add(app, 60, "cpu=1");
    host.settle();
    assert_eq!(host.started(&tasks[..50]), 50);
    assert_eq!(host.causes(&tasks[50..]), [Some(Cause::Room); 10]);
}

#[test]
fn jobs_and_pods_keep_to_their_own_nodes() {
    let mut host = Host::new("");
    host.cluster.say("node own cpu=100").unwrap();
    host.node("n", "cpu=1000 memory=1000Gi disk=1000Gi");
    host.settle();
    host.cluster.say("job j node_pool=all count=2").unwrap();
    let app = host.app("default");
    host.tell(Change::NodeGone("n".into()));
    let tasks = host.add(app, 1, "");
    host.settle();
    assert_eq!(
        (host.cluster.allocations().len(), host.started(&tasks)),
        (1, 0)
    );
}

#[test]
fn an_application_shows_its_tasks_and_can_be_killed() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=1");
    host.add(app, 2, "cpu=1");
    host.add_with(app, 1, "cpu=1", |it| {
        it.status = Status::Held("it has a gate".into())
    });
    host.bind();
    let now = host.now();
    let status = host
        .cluster
        .planner
        .explainer()
        .app_statuses("app1", now)
        .remove(0);
    let states: Vec<_> = status
        .tasks
        .iter()
        .map(|it| (it.state, &*it.node, &*it.reason))
        .collect();
    let full = "no node has room for it; the closest, n, lacks 1 cpu";
    assert_eq!(
        states,
        [
            (TaskState::Held, "", "it has a gate"),
            (TaskState::Waiting, "", full),
            (TaskState::Bound, "n", "")
        ]
    );
    assert_eq!((status.app.running, status.app.waiting), (1, 2));
    assert_eq!(
        (status.why.blocker, &*status.why.reason),
        (Blocker::Shortfall, full)
    );
    let holder = &status.why.holders[0];
    assert_eq!((&*holder.namespace, &*holder.job), ("default", "app1"));

    assert!(!host.cluster.planner.kill_app(POOL, "app2"));
    assert!(host.cluster.planner.kill_app(POOL, "app1"));
    host.settle();
    assert_eq!(host.heard.last(), Some(&Decision::Kill { app }));
}

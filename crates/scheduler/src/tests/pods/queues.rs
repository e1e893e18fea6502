//! Applications in the queues.

use muster_model::external::Cause::{Quota, Room};
use muster_model::external::{App, Change, LeafTerms, Status};
use muster_model::queue::{self, QueuePath};

use super::host::{Host, amounts, bound};

fn quota(text: &str) -> queue::Quota {
    (amounts(text)
        .iter()
        .map(|(it, amount)| (it.clone(), amount)))
    .collect()
}

#[test]
fn only_what_the_quota_has_room_for_waits_for_nodes() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 1}}}");
    let (one, other) = (host.app("a"), host.app("a"));
    let tasks = [host.add(one, 3, "cpu=1"), host.add(other, 2, "cpu=1")].concat();
    host.settle();
    assert_eq!(
        host.causes(&tasks),
        [Room, Quota, Quota, Quota, Quota].map(Some)
    );
    assert_eq!(host.used("root.a"), 0);
    host.remove(&tasks[..3]);
    host.settle();
    assert_eq!(host.causes(&tasks[3..]), [Room, Quota].map(Some));
    host.node("n", "cpu=9");
    host.settle();
    assert_eq!(host.causes(&tasks[3..]), [None, Some(Quota)]);
    assert_eq!(
        host.why(tasks[4]),
        "root.a has a max of 1 vcore; 1 vcore is in use, and it asks for 1 vcore"
    );
}

#[test]
fn what_no_node_could_take_hides_nothing_from_an_autoscaler() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 4}}}");
    let app = host.app("a");
    host.node("n", "cpu=1");
    let (huge, small) = (host.add(app, 1, "cpu=3"), host.add(app, 2, "cpu=1"));
    host.settle();
    assert_eq!(host.causes(&small), [None, Some(Room)]);
    assert_eq!(host.causes(&huge), [Some(Quota)]);
}

#[test]
fn rules_and_acls_give_a_queue_or_a_rejection() {
    let rules = "placementrules: [{name: provided}, {name: tag, value: namespace, create: true, \
        parent: {name: tag, value: namespace.parentqueue}}]";
    let mut host = Host::new(&format!(
        "{{name: a, submitacl: ann}}, {{name: teams, parent: true, submitacl: '*'}}; {rules}"
    ));
    let as_ann = |app: &mut App| (app.queue, app.submitter.user) = (Some("a".into()), "ann".into());
    let (ann, stranger) = (host.app_with(as_ann), host.app("a"));
    let team = host.app_with(|app| app.parent_queue = Some("root.teams".into()));
    let running = host.app_with(|app| app.is_running = true);
    host.node("n", "cpu=9");
    let refused = host.add(stranger, 1, "cpu=1");
    host.add_with(running, 1, "cpu=2", |it| it.status = bound("n"));
    host.settle();
    assert_eq!(host.queues[&ann], Ok(QueuePath::parse("a").unwrap()));
    assert_eq!(
        host.queues[&team],
        Ok(QueuePath::parse("teams.default").unwrap())
    );
    assert_eq!(host.queues[&running], Ok(QueuePath::recovery()));
    let why = "it has no queue: queue \"root.a\" has no ACL that admits user \"anonymous\"";
    assert_eq!(host.queues[&stranger], Err(why.to_owned()));
    assert_eq!(
        (host.started(&refused), host.used("root.@recovery@")),
        (0, 2000)
    );
}

#[test]
fn an_application_counts_once_whatever_its_tasks() {
    let mut host = Host::new("{name: a, maxapplications: 1}");
    let (one, other) = (host.app("a"), host.app("a"));
    host.node("n", "cpu=9");
    let first = [host.add(one, 1, "cpu=1"), host.add(one, 1, "cpu=2")].concat();
    let second = host.add(other, 1, "cpu=1");
    host.settle();
    assert_eq!(
        (host.started(&first), host.causes(&second)),
        (2, vec![Some(Quota)])
    );
    host.remove(&first[..1]);
    host.settle();
    assert_eq!(host.started(&second), 0);
    host.remove(&first[1..]);
    host.settle();
    assert_eq!(host.started(&second), 1);
}

#[test]
fn a_users_limit_holds_across_applications() {
    let mut host = Host::new("{name: a, limits: [{users: [ann], maxresources: {vcore: 2}}]}");
    host.node("n", "cpu=9");
    let started = ["ann", "ann", "bo"].map(|user| {
        let app =
            host.app_with(|it| (it.queue, it.submitter.user) = (Some("a".into()), user.into()));
        let tasks = host.add(app, 3, "cpu=1");
        host.settle();
        host.started(&tasks)
    });
    assert_eq!(started, [2, 0, 3]);
}

#[test]
fn a_created_leaf_takes_its_namespaces_terms_as_they_change() {
    let tree = "{name: default}; placementrules: [{name: tag, value: namespace, create: true}]";
    let mut host = Host::new(tree);
    let terms = |max| LeafTerms {
        max: quota(max),
        ..LeafTerms::default()
    };
    let app = host.app_with(|it| (it.namespace, it.leaf) = ("ml".into(), terms("cpu=1")));
    host.node("n", "cpu=9 example.com/dongle=9");
    let tasks = host.add(app, 5, "cpu=1 example.com/dongle=1");
    host.settle();
    assert_eq!((host.started(&tasks), host.used("root.ml")), (1, 1000));
    for (max, started) in [("cpu=2", 2), ("example.com/dongle=3", 3), ("", 5)] {
        // They outlast a new file.
        host.cluster.say(&format!("queues {tree}")).unwrap();
        host.settle();
        let (leaf, told) = (terms(max), host.apps[&app].clone());
        host.tell(Change::App(app, Box::new(App { leaf, ..told })));
        host.settle();
        assert_eq!(host.started(&tasks), started, "{max}");
    }
}

#[test]
fn a_max_may_name_an_extended_resource() {
    let mut host = Host::new("{name: a, resources: {max: {amd.com/gpu: 2}}}");
    let app = host.app("a");
    host.node("n", "amd.com/gpu=8");
    let tasks = host.add(app, 3, "amd.com/gpu=1");
    host.settle();
    assert_eq!(host.causes(&tasks), [None, None, Some(Quota)]);
    assert!(
        host.why(tasks[2])
            .starts_with("root.a has a max of 2 amd.com/gpu")
    );
}

#[test]
fn a_fair_leaf_evens_out_applications() {
    let mut host = Host::new("{name: a, properties: {application.sort.policy: fair}}");
    let (one, other) = (host.app("a"), host.app("a"));
    let shapes = ["cpu=1", "cpu=1 memory=1", "cpu=1 memory=2"];
    let first = shapes.map(|it| host.add(one, 4, it)).concat();
    let second = host.add(other, 12, "cpu=1");
    host.node("n", "cpu=8 memory=1Gi");
    host.settle();
    assert_eq!((host.started(&first), host.started(&second)), (4, 4));
}

#[test]
fn an_application_of_many_shapes_gets_about_its_fair_share() {
    let mut host = Host::new("{name: a, properties: {application.sort.policy: fair}}");
    let (one, other) = (host.app("a"), host.app("a"));
    let each = (1..=90).flat_map(|it| host.add(one, 1, &format!("cpu=1 memory={it}")));
    let unlike: Vec<_> = each.collect();
    host.add(other, 90, "cpu=1");
    host.node("n", "cpu=90 memory=1Gi");
    host.settle();
    assert!((42..=48).contains(&host.started(&unlike)));
}

#[test]
fn one_max_holds_across_jobs_and_pods_and_a_change_of_leader() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 4}}}");
    host.cluster.say("node own cpu=25000").unwrap();
    host.cluster.say("job j queue=a cpu=2500").unwrap();
    let app = host.app("a");
    host.node("n", "cpu=9");
    host.settle();
    let tasks = host.add(app, 3, "cpu=1");
    host.bind();
    host.cluster.say("job k queue=a cpu=2500").unwrap();
    let late = host.add(app, 1, "cpu=1");
    host.settle();
    assert_eq!((host.started(&tasks), host.started(&late)), (3, 0));
    assert_eq!(host.cluster.allocations().len(), 1);

    host.remove(&late);
    host.change_leader();
    host.remove(&tasks[..1]);
    host.settle();
    assert_eq!(
        (host.used("root.a"), host.cluster.allocations().len()),
        (4000, 1)
    );
    host.tell(Change::Listed);
    host.settle();
    assert_eq!(
        (host.used("root.a"), host.cluster.allocations().len()),
        (4000, 2)
    );
}

#[test]
fn a_dry_run_counts_what_pods_use_of_a_queue() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 2}}}");
    host.cluster.say("node own").unwrap();
    let app = host.app("a");
    host.node("n", "cpu=9");
    host.add(app, 2, "cpu=1");
    host.bind();
    host.change_leader();
    let plan = host.cluster.look("plan j type=batch queue=a").unwrap();
    assert!(
        plan.concat().contains("root.a has a max of 2 vcore"),
        "{plan:?}"
    );
}

#[test]
fn nothing_is_placed_before_the_listing_is_complete() {
    let mut host = Host::new("");
    let app = host.app("default");
    host.node("n", "cpu=2");
    host.change_leader();
    let waiting = host.add(app, 2, "cpu=1");
    host.settle();
    assert_eq!(host.started(&waiting), 0);
    host.foreign("n", "cpu=1");
    host.tell(Change::Listed);
    host.settle();
    assert_eq!(host.started(&waiting), 1);
}

#[test]
fn a_removed_queue_drains_and_then_its_applications_move() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 1}}}, {name: b}");
    let (running, idle) = (host.app("a"), host.app("b"));
    host.node("n", "cpu=9");
    let tasks = host.add(running, 2, "cpu=1");
    host.bind();
    host.change_leader();
    host.tell(Change::Listed);
    host.settle();
    host.cluster.say("queues {name: default}").unwrap();
    host.settle();
    assert_eq!((host.started(&tasks), host.used("root.a")), (1, 1000));
    assert_eq!(host.queues[&idle], Ok(QueuePath::parse("default").unwrap()));
}

#[test]
fn a_gated_task_needs_quota_and_no_node() {
    let mut host = Host::new("{name: a, resources: {max: {vcore: 2}}}");
    let app = host.app("a");
    let tasks = host.add_with(app, 3, "cpu=1", |it| it.status = Status::Gated);
    host.bind();
    assert_eq!(host.causes(&tasks), [None, None, Some(Quota)]);
    assert_eq!(host.tasks[&tasks[0]].status, Status::Admitted);
    host.node("n", "cpu=1");
    host.update(tasks[0], |it| it.status = bound("n"));
    host.settle();
    assert_eq!((host.started(&tasks), host.used("root.a")), (2, 2000));
    host.remove(&tasks[..1]);
    host.settle();
    assert_eq!(host.assumed.get(&tasks[2]), Some(&None));
}

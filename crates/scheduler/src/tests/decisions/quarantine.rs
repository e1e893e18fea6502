//! Quarantine blames the right party, and a broken node costs little work.

use std::collections::BTreeSet;

use muster_model::allocation::ClientStatus;
use muster_model::time::Span;

use super::{obey, tell};
use crate::tests::cluster::Cluster;
use crate::tests::random::Random;

/// Runs a sweep on nodes that end each run as `fails` says, and gives the nodes that were ever in quarantine.
fn sweep(
    cluster: &mut Cluster,
    name: &str,
    mut fails: impl FnMut(&str) -> bool,
) -> BTreeSet<String> {
    let retry = "reschedule.attempts=1 reschedule.interval=24h reschedule.delay=5s reschedule.unlimited=false";
    tell(
        cluster,
        &format!("job {name} type=batch count=60 cpu=500 {retry}"),
    );
    let mut suspects = BTreeSet::new();
    for _ in 0..150 {
        for allocation in cluster.allocations().into_iter().filter(|it| it.is_live()) {
            let status = if fails(&cluster.node_name(&allocation)) {
                ClientStatus::Failed
            } else {
                ClientStatus::Complete
            };
            cluster.report(&[allocation], status, None);
        }
        obey(cluster);
        cluster.wait(Span::seconds(2));
        suspects.extend(
            cluster
                .state
                .quarantines()
                .map(|it| cluster.state.node_name(&it.suspect.node)),
        );
    }
    suspects
}

fn of_nodes(count: usize) -> Cluster {
    let mut cluster = Cluster::new();
    (0..count).for_each(|number| tell(&mut cluster, &format!("node n{number}")));
    cluster
}

#[test]
fn a_broken_node_costs_a_sweep_nothing() {
    let mut cluster = of_nodes(4);
    assert_eq!(
        sweep(&mut cluster, "sweep", |node| node == "n2"),
        ["n2".to_owned()].into()
    );
    let done = cluster
        .allocations()
        .into_iter()
        .filter(|it| it.status() == ClientStatus::Complete);
    assert_eq!(done.map(|it| it.index()).collect::<BTreeSet<_>>().len(), 60);
}

#[test]
fn work_that_fails_everywhere_or_by_chance_blames_no_node() {
    for percent in [100, 70, 50, 20] {
        let mut random = Random::new(percent.into());
        assert_eq!(
            sweep(&mut of_nodes(5), "sweep", |_| random.below(100) < percent),
            BTreeSet::new(),
            "{percent}%"
        );
    }
}

#[test]
fn one_tenant_cannot_empty_the_cluster() {
    let mut cluster = of_nodes(6);
    for name in ["first", "second"] {
        sweep(&mut cluster, name, |node| node != "n0");
        assert!(cluster.state.quarantines().count() <= 1);
    }
}

#[test]
fn a_job_that_fails_each_trial_by_itself_comes_to_an_end() {
    let mut cluster = of_nodes(4);
    sweep(&mut cluster, "sweep", |node| node == "n2");
    assert_eq!(cluster.state.quarantines().count(), 1);
    let pinned = "constraint='${node.unique.name} = n2'";
    tell(
        &mut cluster,
        &format!(
            "job bad type=batch job.meta.user=other {pinned} reschedule.attempts=1 reschedule.interval=24h reschedule.unlimited=false"
        ),
    );
    for _ in 0..10 {
        let _ = cluster.say("fail bad");
        obey(&mut cluster);
        cluster.wait(Span::minutes(61));
    }
    assert_eq!(
        cluster
            .allocations()
            .iter()
            .filter(|it| it.key().id() == "bad")
            .count(),
        3
    );
}

#[test]
fn a_sweep_of_short_runs_without_retries_outlasts_a_broken_node() {
    for (count, cpu) in [(40, 500), (10, 1000)] {
        let mut cluster = of_nodes(4);
        tell(
            &mut cluster,
            &format!(
                "job sweep type=batch count={count} cpu={cpu} reschedule.attempts=0 reschedule.unlimited=false"
            ),
        );
        for _ in 0..1500 {
            for run in cluster.allocations().into_iter().filter(|it| it.is_live()) {
                if cluster.node_name(&run) == "n2" {
                    cluster.report(&[run], ClientStatus::Failed, None);
                } else if run.create_time + Span::seconds(3) <= cluster.now {
                    cluster.report(&[run], ClientStatus::Complete, None);
                }
            }
            obey(&mut cluster);
            cluster.wait(Span::millis(20));
        }
        let done = cluster
            .allocations()
            .into_iter()
            .filter(|it| it.status() == ClientStatus::Complete);
        assert_eq!(done.count(), count);
    }
}

/// Runs 60 copies that allow no retry until the job has ended. `fails` is given a node and an index, and a failure comes at once.
/// Returns how many runs there were, how many succeeded, and the most that was in quarantine at a time.
fn sweep_without_retries(
    cluster: &mut Cluster,
    seconds: impl Fn(u32) -> i64,
    fails: impl Fn(&str, u32) -> bool,
) -> (usize, usize, usize) {
    tell(
        cluster,
        "job sweep type=batch count=60 cpu=250 reschedule.attempts=0 reschedule.unlimited=false",
    );
    let own = |cluster: &Cluster| {
        Vec::from_iter(
            cluster
                .allocations()
                .into_iter()
                .filter(|run| run.key().id() == "sweep"),
        )
    };
    let (mut quarantines, began) = (0, cluster.now);
    for _ in 0..2000 {
        if cluster.now >= began + Span::seconds(25) {
            let others = cluster
                .allocations()
                .into_iter()
                .filter(|run| run.key().id() != "sweep" && run.is_live());
            others.for_each(|run| cluster.report(&[run], ClientStatus::Complete, None));
        }
        let mut pause = Span::seconds(1);
        for run in own(cluster).into_iter().filter(|run| run.is_live()) {
            if fails(&cluster.node_name(&run), run.index()) {
                cluster.report(&[run], ClientStatus::Failed, None);
                pause = Span::millis(20);
            } else if run.create_time + Span::seconds(seconds(run.index())) <= cluster.now {
                cluster.report(&[run], ClientStatus::Complete, None);
                pause = Span::millis(20);
            }
        }
        obey(cluster);
        cluster.wait(pause);
        quarantines = quarantines.max(cluster.state.quarantines().count());
        if cluster
            .state
            .jobs(..)
            .all(|job| job.status == muster_state::JobStatus::Dead)
        {
            break;
        }
    }
    let runs = own(cluster);
    (
        runs.len(),
        runs.iter().filter(|run| run.has_succeeded()).count(),
        quarantines,
    )
}

#[test]
fn a_stretch_of_bad_inputs_blames_no_node_and_runs_once() {
    for stretch in [30..34, 30..40, 20..40, 45..60] {
        let outcome = sweep_without_retries(
            &mut of_nodes(4),
            |index| (3 + index * 7 % 13).into(),
            |_, index| stretch.contains(&index),
        );
        assert_eq!(outcome, (60, 60 - stretch.len(), 0), "{stretch:?}");
    }
}

#[test]
fn two_broken_nodes_do_not_excuse_each_other_although_only_one_may_be_taken_out() {
    let (_, succeeded, quarantines) = sweep_without_retries(
        &mut of_nodes(4),
        |_| 20,
        |node, _| ["n1", "n2"].contains(&node),
    );
    assert_eq!((succeeded, quarantines), (60, 1));
}

#[test]
fn a_broken_node_that_is_the_only_free_one_does_not_swallow_a_sweep() {
    let mut cluster = of_nodes(4);
    tell(
        &mut cluster,
        "job busy type=batch count=3 cpu=1000 constraint='${node.unique.name} != n2'",
    );
    let (_, succeeded, quarantines) =
        sweep_without_retries(&mut cluster, |_| 20, |node, _| node == "n2");
    assert_eq!((succeeded, quarantines), (60, 1));
}

#[test]
fn a_job_that_fails_everywhere_is_not_held_up_for_long() {
    for nodes in [1, 4] {
        let mut cluster = of_nodes(nodes);
        let began = cluster.now;
        assert_eq!(
            sweep_without_retries(&mut cluster, |_| 0, |_, _| true),
            (60, 0, 0)
        );
        assert!(cluster.now - began < Span::seconds(10), "{nodes}");
    }
}

#[test]
fn one_good_node_among_broken_ones_runs_the_whole_sweep() {
    let (_, succeeded, quarantines) =
        sweep_without_retries(&mut of_nodes(4), |_| 8, |node, _| node != "n3");
    assert_eq!((succeeded, quarantines), (60, 1));
}

#[test]
fn a_node_that_breaks_while_older_runs_still_succeed_there_costs_nothing() {
    // The first 16 start at once, on nodes that are whole.
    let outcome = sweep_without_retries(
        &mut of_nodes(4),
        |index| (3 + index * 7 % 13).into(),
        |node, index| node == "n2" && index >= 16,
    );
    assert_eq!(outcome.1, 60);
}

#[test]
fn a_broken_node_does_not_swallow_a_loop_of_single_jobs() {
    let (mut cluster, mut broken, mut lost) = (of_nodes(4), None, 0);
    for number in 0..15 {
        tell(
            &mut cluster,
            &format!(
                "job trial-{number} type=batch cpu=250 reschedule.attempts=0 reschedule.unlimited=false"
            ),
        );
        let new = cluster
            .allocations()
            .into_iter()
            .filter(|run| run.key().id() == format!("trial-{number}"));
        for run in new.collect::<Vec<_>>() {
            let node = cluster.node_name(&run);
            let fails = *broken.get_or_insert(node.clone()) == node;
            lost += usize::from(fails);
            cluster.report(
                &[run],
                if fails {
                    ClientStatus::Failed
                } else {
                    ClientStatus::Running
                },
                None,
            );
        }
        obey(&mut cluster);
        cluster.wait(Span::millis(200));
    }
    assert_eq!(lost, 3);
}

/// For a while, runs fail at once on n2 and go on elsewhere. Returns how many have failed so far.
fn fail_on_n2(cluster: &mut Cluster, time: Span) -> usize {
    let end = cluster.now + time;
    while cluster.now < end {
        let mut doomed = cluster.allocations();
        doomed.retain(|run| run.is_live() && cluster.node_name(run) == "n2");
        if doomed.is_empty() {
            cluster.wait(Span::seconds(2));
        } else {
            cluster.report(&doomed, ClientStatus::Failed, None);
            cluster.wait(Span::millis(20));
        }
        obey(cluster);
    }
    cluster
        .allocations()
        .iter()
        .filter(|run| run.status() == ClientStatus::Failed)
        .count()
}

const NO_RETRY: &str = "type=batch cpu=250 reschedule.attempts=0 reschedule.unlimited=false";
const HOG: &str = "job busy type=batch count=3 cpu=1000 constraint='${node.unique.name} != n2'";

#[test]
fn a_sweep_waits_out_long_work_on_the_good_nodes() {
    let mut cluster = of_nodes(4);
    tell(&mut cluster, HOG);
    cluster.wait(Span::seconds(1));
    tell(&mut cluster, &format!("job sweep count=200 {NO_RETRY}"));
    assert!(fail_on_n2(&mut cluster, Span::minutes(70)) < 100);
    // The good nodes finish the sweep in less than one pause.
    for _ in 0..40 {
        let mut good = cluster.allocations();
        good.retain(|run| run.is_live() && cluster.node_name(run) != "n2");
        if !good.is_empty() {
            cluster.report(&good, ClientStatus::Complete, None);
        }
        obey(&mut cluster);
        fail_on_n2(&mut cluster, Span::seconds(3));
    }
    let done = cluster
        .allocations()
        .into_iter()
        .filter(|run| run.key().id() == "sweep" && run.has_succeeded());
    assert_eq!(done.count(), 200);
}

#[test]
fn work_that_can_run_only_where_it_fails_comes_to_an_end() {
    let mut cluster = of_nodes(4);
    tell(
        &mut cluster,
        &format!("job sweep count=100 {NO_RETRY} constraint='${{node.unique.name}} = n2'"),
    );
    assert_eq!(fail_on_n2(&mut cluster, Span::minutes(7)), 100);
}

#[test]
fn waiting_single_jobs_try_a_doubtful_node_one_at_a_time() {
    let mut cluster = of_nodes(4);
    tell(&mut cluster, HOG);
    cluster.wait(Span::seconds(1));
    (0..30).for_each(|number| tell(&mut cluster, &format!("job trial-{number} {NO_RETRY}")));
    // The four that fit at first, and one after each of the pauses of 5, 10, 20, 40, 80 and 160 seconds.
    assert_eq!(fail_on_n2(&mut cluster, Span::minutes(8)), 10);
}

#[test]
fn long_single_jobs_speak_against_a_node_before_any_has_finished() {
    let mut cluster = of_nodes(4);
    for number in 0..3 {
        tell(
            &mut cluster,
            &format!("job early-{number} {NO_RETRY} constraint='${{node.unique.name}} = n2'"),
        );
    }
    tell(&mut cluster, "fail early-0");
    tell(&mut cluster, "fail early-1");
    tell(&mut cluster, "fail early-2");
    cluster.wait(Span::seconds(1));
    (0..30).for_each(|number| tell(&mut cluster, &format!("job trial-{number} {NO_RETRY}")));
    assert!(fail_on_n2(&mut cluster, Span::minutes(1)) <= 6);
    assert_eq!(cluster.state.quarantines().count(), 1);
}

#[test]
fn work_that_is_mended_blames_no_node_for_what_it_failed_before() {
    let mut cluster = of_nodes(4);
    tell(&mut cluster, HOG);
    cluster.wait(Span::seconds(1));
    (0..30).for_each(|number| tell(&mut cluster, &format!("job trial-{number} {NO_RETRY}")));
    assert_eq!(fail_on_n2(&mut cluster, Span::minutes(2)), 8);
    let hogs = cluster.select("busy");
    cluster.report(&hogs, ClientStatus::Complete, None);
    for _ in 0..60 {
        obey(&mut cluster);
        cluster.wait(Span::seconds(1));
        assert_eq!(cluster.state.quarantines().count(), 0);
    }
}

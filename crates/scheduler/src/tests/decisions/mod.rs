//! Rebalancing and elastic gangs come to rest, and what-ifs come true.

mod quarantine;
pub(super) mod script;

use std::collections::{BTreeMap, BTreeSet};

use muster_model::allocation::ClientStatus;
use muster_model::rebalance::Stage;
use muster_model::time::{Span, Timestamp};
use proptest::prelude::*;

use super::cluster::Cluster;
use super::random::Random;
use super::seeded;

/// Lets the nodes do at once all that they are told, and says whether there was anything.
fn obey(cluster: &mut Cluster) -> bool {
    let first = cluster.state.index();
    for _ in 0..200 {
        let before = cluster.state.index();
        cluster.settle();
        let _ = cluster.say("exit");
        cluster.settle();
        let _ = cluster.say("prepared");
        cluster.settle();
        let mut new = cluster.select("");
        new.retain(|it| {
            cluster.may_start(it) && !it.awaits_gang() && it.status() == ClientStatus::Pending
        });
        if !new.is_empty() {
            cluster.report(&new, ClientStatus::Running, Some(true));
        }
        if cluster.state.index() == before {
            return before != first;
        }
    }
    panic!("the cluster does not come to rest");
}

fn tell(cluster: &mut Cluster, line: &str) {
    cluster
        .say(line)
        .unwrap_or_else(|why| panic!("{line}: {why}"));
    obey(cluster);
}

fn with_nodes(random: &mut Random) -> (Cluster, u32) {
    let (mut cluster, count) = (Cluster::new(), 3 + random.below(4));
    for number in 0..count {
        tell(
            &mut cluster,
            &format!(
                "node n{number} cpu={} memory=9000 meta.rack=r{}",
                1000 + 500 * random.below(3),
                number % 2
            ),
        );
    }
    (cluster, count)
}

/// How many of each job's allocations are live.
fn sizes(cluster: &Cluster) -> BTreeMap<String, usize> {
    let mut sizes = BTreeMap::new();
    for allocation in cluster.allocations().iter().filter(|it| it.is_live()) {
        *sizes.entry(allocation.key().id().to_owned()).or_default() += 1;
    }
    sizes
}

fn scattered(random: &mut Random) -> Cluster {
    let (mut cluster, nodes) = with_nodes(random);
    tell(&mut cluster, "config spread");
    let away: Vec<_> = (0..nodes)
        .filter(|number| number % 2 == 1 && random.below(4) > 0)
        .collect();
    away.iter()
        .for_each(|number| tell(&mut cluster, &format!("ineligible n{number}")));
    for number in 0..2 + random.below(4) {
        let kind = random.pick(&[
            "type=batch",
            "type=batch preemptible=false",
            "preemptible=true",
            "preemptible=true spread.attribute='\"${meta.rack}\"'",
        ]);
        tell(
            &mut cluster,
            &format!(
                "job j{number} {kind} count={} cpu={}",
                1 + random.below(3),
                100 + 50 * random.below(6)
            ),
        );
    }
    away.iter()
        .for_each(|number| tell(&mut cluster, &format!("eligible n{number}")));
    tell(
        &mut cluster,
        &format!(
            "job wide type=batch gang count=2 cpu={}",
            900 + 100 * random.below(5)
        ),
    );
    cluster
}

/// Gives the number of moves.
fn rebalance_to_rest(cluster: &mut Cluster, goals: &str) -> usize {
    let mut total = 0;
    for _ in 0..12 {
        let (before, moves) = (sizes(cluster), cluster.rebalance(goals));
        if moves == 0 {
            return total;
        }
        total += moves;
        for _ in 0..200 {
            obey(cluster);
            cluster.wait(Span::seconds(1));
            if cluster.planner.rebalance().unwrap().stage != Stage::Moving {
                break;
            }
        }
        obey(cluster);
        assert_ne!(cluster.planner.rebalance().unwrap().stage, Stage::Moving);
        let after = sizes(cluster);
        assert!(
            before
                .iter()
                .all(|(job, size)| after.get(job) >= Some(size)),
            "{before:?} became {after:?}"
        );
    }
    panic!("rebalancing for {goals} does not come to rest");
}

#[test]
fn rebalancing_comes_to_rest_and_costs_no_job_a_copy() {
    let mut moves = BTreeMap::<&str, usize>::new();
    for seed in 0..120 {
        let mut random = Random::new(seed);
        let mut cluster = scattered(&mut random);
        let goals =
            ["room", "empty", "spread", "room,empty,spread"][usize::try_from(seed % 4).unwrap()];
        let pinned = |cluster: &Cluster| -> BTreeSet<_> {
            let all = cluster
                .allocations()
                .into_iter()
                .filter(|it| it.is_live() && !it.job().is_preemptible());
            all.map(|it| it.id()).collect()
        };
        let before = pinned(&cluster);
        *moves.entry(goals).or_default() += rebalance_to_rest(&mut cluster, goals);
        assert!(before.is_subset(&pinned(&cluster)), "seed {seed}");
    }
    assert!(moves.values().all(|count| *count > 0), "{moves:?}");
}

/// For each job, how many allocations other than those have begun, and when the first did.
fn record(
    cluster: &Cluster,
    known: &BTreeSet<muster_model::id::AllocId>,
) -> BTreeMap<String, (u32, Option<Timestamp>)> {
    let mut starts = BTreeMap::<_, (u32, Option<Timestamp>)>::new();
    for allocation in cluster
        .allocations()
        .iter()
        .filter(|it| !known.contains(&it.id()))
    {
        if let Some(began) = allocation.progress().began {
            let (count, first) = starts.entry(allocation.key().id().to_owned()).or_default();
            (*count, *first) = (
                *count + 1,
                Some(first.map_or(began, |first| first.min(began))),
            );
        }
    }
    starts
}

fn timed_job(random: &mut Random, name: &str) -> String {
    let kind = random.pick(&["", "", "gang"]);
    format!(
        "job {name} type=batch {kind} queue={} count={} cpu={} max_run_duration={}m",
        random.pick(&["root.a", "root.b"]),
        1 + random.below(3),
        300 + 100 * random.below(7),
        5 + random.below(20),
    )
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn elastic_gangs_come_to_rest_within_their_bounds(seed: u64) {
        let mut random = Random::new(seed);
        let (mut cluster, _) = with_nodes(&mut random);
        tell(&mut cluster, "config preempt");
        let mut bounds = BTreeMap::new();
        for number in 0..3 {
            let least = 1 + random.below(2);
            let most = least + random.below(6);
            tell(&mut cluster, &format!("job e{number} type=batch gang constraint='x distinct_hosts false' priority={} min_count={least} count={most} cpu=500", 20 + 10 * random.below(3)));
            bounds.insert(format!("e{number}"), least as usize..=most as usize);
        }
        for _ in 0..6 {
            let line = match random.below(3) {
                0 => "stop urgent".to_owned(),
                _ => format!("job urgent type=batch priority=90 count={} cpu=500", 1 + random.below(5)),
            };
            let _ = cluster.say(&line);
            for _ in 0..8 {
                obey(&mut cluster);
                cluster.wait(Span::seconds(40));
            }
            obey(&mut cluster);
            let settled = cluster.allocations().len();
            cluster.wait(Span::minutes(10));
            obey(&mut cluster);
            prop_assert_eq!(cluster.allocations().len(), settled);
            let sizes = sizes(&cluster);
            for (job, size) in sizes.iter().filter(|(job, _)| *job != "urgent") {
                prop_assert!(bounds[job].contains(size), "{job} has {size}");
            }
            // Every member takes the same, so a gang that could grow leaves no room.
            let room: i64 = cluster.state.nodes(..).map(|node| node.fingerprint.usable(&muster_model::resources::Resource::CPU) / 500).sum();
            let could_grow = bounds.iter().any(|(job, bounds)| sizes.get(job).is_some_and(|size| size < bounds.end()));
            let all_started = bounds.keys().all(|job| sizes.contains_key(job));
            prop_assert!(!(could_grow && all_started) || sizes.values().sum::<usize>() == usize::try_from(room).unwrap(), "{sizes:?} in room for {room}");
        }
    }

    #[test]
    fn a_what_if_comes_true(seed: u64) {
        let mut random = Random::new(seed);
        let (mut cluster, nodes) = with_nodes(&mut random);
        tell(&mut cluster, "queues {name: a, resources: {guaranteed: {memory: 300M}}}, {name: b}");
        for number in 0..4 + random.below(5) {
            tell(&mut cluster, &timed_job(&mut random, &format!("j{number}")));
            cluster.wait(Span::seconds(1));
        }
        obey(&mut cluster);
        let known: BTreeSet<_> = cluster.allocations().iter().map(|it| it.id()).collect();
        let (change, horizon) = (timed_job(&mut random, "new"), Span::minutes(240));
        let (change, real) = match random.below(3) {
            0 => (String::new(), "wait 0s".to_owned()),
            1 => (format!("remove n{}", nodes - 1), format!("purge-node n{}", nodes - 1)),
            _ => (change.clone(), change),
        };
        let forecast = cluster.what_if(&change, horizon);
        tell(&mut cluster, &real);
        while cluster.now < forecast.until {
            let ends = cluster.state.allocations().deadlines().map(|(at, _)| at).find(|at| *at > cluster.now);
            let next = [ends, cluster.planner.next_deadline(), crate::upkeep::due(&cluster.state, cluster.now).next];
            cluster.now = next.into_iter().flatten().fold(forecast.until, Timestamp::min).max(cluster.now + Span::millis(1));
            let mut over = cluster.select("");
            over.retain(|it| it.is_live() && it.deadline().is_some_and(|end| end <= cluster.now));
            if !over.is_empty() {
                cluster.report(&over, ClientStatus::Complete, None);
            }
            obey(&mut cluster);
        }
        let foretold = forecast.work.iter().filter(|it| it.with_change.started > 0);
        let foretold: BTreeMap<_, _> = foretold.map(|it| (it.name.clone(), (it.with_change.started, it.with_change.first_start))).collect();
        prop_assert_eq!(record(&cluster, &known), foretold);
    }
}

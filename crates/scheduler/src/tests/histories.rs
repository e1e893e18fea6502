//! Random histories of updates, failures and drains.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::cluster::Cluster;
use super::random::Random;
use super::seeded;

const NODES: u32 = 5;

fn job_names(cluster: &Cluster) -> Vec<String> {
    cluster
        .state
        .jobs(..)
        .map(|record| record.key.id().to_owned())
        .collect()
}

/// Lets nodes, operators and time do all that the cluster could be waiting for.
fn heal(cluster: &mut Cluster) {
    for number in 0..NODES {
        cluster.try_saying(&format!("node n{number}"));
    }
    for spare in 0..9 {
        cluster.try_saying(&format!("node spare{spare} cpu=9000 memory=9000 cores=12 gpu:T4=9 meta.tier=5 meta.rack=a{spare} network:default=10.0.0.2"));
    }
    // A new version ends any deployment that has failed or is paused.
    for name in job_names(cluster) {
        cluster.try_saying(&format!(
            "job {name} job.meta.healed=yes network=- device=-"
        ));
    }
    for _ in 0..25 {
        let promotions = job_names(cluster)
            .into_iter()
            .map(|name| format!("promote {name}"));
        for line in [
            "exit".to_owned(),
            "healthy".to_owned(),
            "wait 20s".to_owned(),
        ]
        .into_iter()
        .chain(promotions)
        {
            let _ = cluster.say(&line);
            cluster.settle();
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    /// This also shows that freed room wakes every job that can use it.
    #[test]
    fn reconciling_twice_changes_nothing(seed: u64, events in prop::collection::vec(any::<u64>(), 1..50)) {
        let mut cluster = Cluster::random(seed, NODES);
        for event in events {
            cluster.try_saying(&Random::new(event).event(NODES));
            cluster.settle();
            let before = *cluster.state.indexes();
            // An operator's evaluation retries a system job's failures, which is a change on purpose.
            let has_failures = cluster.allocations().iter().any(|it| it.key().id() == "daemon" && it.has_ended() && it.is_wanted());
            for name in job_names(&cluster).into_iter().filter(|name| name != "daemon" || !has_failures) {
                cluster.say(&format!("eval {name}")).unwrap();
            }
            cluster.changes.clear();
            cluster.settle();
            let after = *cluster.state.indexes();
            prop_assert_eq!((after.allocations, after.deployments), (before.allocations, before.deployments), "{:#?}", cluster.transcript());
        }
    }

    #[test]
    fn histories_converge_with_unique_names(seed: u64, events in prop::collection::vec(any::<u64>(), 1..60)) {
        let mut cluster = Cluster::random(seed, NODES);
        for event in events {
            cluster.try_saying(&Random::new(event).event(NODES));
            cluster.settle();
        }
        heal(&mut cluster);
        let shown = cluster.look("show");
        for record in cluster.state.jobs(..).filter(|record| !record.job().job_type().is_system()) {
            let live = cluster.select(&format!("{}.", record.key.id()));
            let names: BTreeSet<_> = live.iter().map(|allocation| allocation.index()).collect();
            let count = record.job().groups[0].count() as usize;
            prop_assert_eq!((live.len(), names.len()), (count, count), "{:?}: {:#?}", record.key, shown);
            prop_assert!(live.iter().all(|it| it.is_live() && !it.canary && it.job().version() == record.job().version()), "{:#?}", shown);
            prop_assert!(cluster.state.deployments().of_job(&record.key).all(|deployment| !deployment.status.is_active()));
        }
    }
}

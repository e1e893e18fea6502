//! Random histories. After each step the host checks the planner against its own account.

use std::collections::BTreeSet;

use muster_model::external::{Change, PreemptionProtection, Status, TaskId};
use muster_model::resources::Resource;
use muster_model::time::Span;
use proptest::prelude::*;

use super::host::{Host, shape};
use crate::tests::random::Random;
use crate::tests::seeded;

const TREE: &str = "{name: p, resources: {max: {vcore: 10}}, queues: [\
    {name: a, resources: {guaranteed: {vcore: 4}, max: {vcore: 8}}}, \
    {name: b, resources: {guaranteed: {vcore: 2}}, properties: {application.sort.policy: fair}}]}, \
    {name: c, maxapplications: 2}";
const LEAVES: [&str; 3] = ["root.p.a", "root.p.b", "root.c"];

fn pick<T>(random: &mut Random, items: impl Iterator<Item = T>) -> Option<T> {
    let mut items: Vec<_> = items.collect();
    let count = muster_engine::count_of(items.len());
    (count > 0).then(|| items.swap_remove(random.below(count) as usize))
}

impl Host {
    fn act(&mut self, random: &mut Random) {
        let (node, cores) = (
            format!("n{}", random.below(4)),
            format!("cpu={}", 1 + random.below(3)),
        );
        let app = pick(random, self.apps.keys().copied());
        let task = pick(random, self.tasks.keys().copied());
        match (random.below(20), app, task) {
            (0 | 1, ..) => self.node(&node, &format!("cpu={}", 2 + random.below(5))),
            (2, ..) => self.tell(Change::NodeGone(node.into())),
            (3, ..) | (_, None, _) => {
                let app = self.app(LEAVES[random.below(3) as usize]);
                self.gang(app, 2 + random.below(2));
            }
            (4, ..) => drop(self.foreign(&node, &cores)),
            (5 | 6, ..) => self.confirm(),
            (7, ..) => self.remove(&self.evicted.clone()),
            (8, _, Some(task)) => self.remove(&[task]),
            (9, _, Some(task)) => self.tell(Change::Forget(task)),
            (10, _, Some(task)) => self.update(task, |it| it.shape = shape(&cores)),
            (11, _, Some(task)) => {
                let now = self.now();
                self.update(task, |it| match &mut it.status {
                    Status::Bound { ends, .. } => *ends = ends.or(Some(now)),
                    Status::Waiting => it.status = Status::Held("held".into()),
                    Status::Held(_) => it.status = Status::Waiting,
                    Status::Gated | Status::Admitted => (),
                });
            }
            (12, Some(app), _) if random.below(3) == 0 => self.tell(Change::AppGone(app)),
            (13, ..) if random.below(3) == 0 => {
                self.change_leader();
                self.tell(Change::Listed);
                self.evicted.clear();
            }
            (14, ..) => self.cluster.say(&format!("queues {TREE}")).unwrap(),
            (_, Some(app), _) => {
                let [priority, kind, protection] = [3, 6, 4].map(|it| random.below(it));
                self.add_with(app, 1 + random.below(3) as usize, &cores, |it| {
                    it.priority = priority.cast_signed();
                    it.gang = (kind < 2).then(|| "g".into());
                    it.protection = if protection == 0 {
                        PreemptionProtection::Budget
                    } else {
                        PreemptionProtection::None
                    };
                    if kind == 5 {
                        it.status = Status::Gated;
                    }
                });
            }
        }
    }

    fn is_in(&self, id: TaskId, queue: &str) -> bool {
        let app = self.tasks[&id].app;
        app.is_some_and(|it| self.queues[&it].as_ref().unwrap().is_within(queue))
    }

    fn started_in(&self, queue: &str) -> impl Iterator<Item = TaskId> {
        (self.tasks.keys().copied())
            .filter(move |id| self.has_started(*id) && self.is_in(*id, queue))
    }

    fn cores(&self, tasks: impl Iterator<Item = TaskId>) -> i64 {
        (tasks.map(|id| self.tasks[&id].shape.request.get(&Resource::VCORE))).sum()
    }

    /// The checker does not count applications.
    fn check_applications(&self) {
        let running = self.started_in("root.c").map(|id| self.tasks[&id].app);
        assert!(running.collect::<BTreeSet<_>>().len() <= 2);
    }

    /// The queues' books are the sum of what has started or is promised room, and whatever waits has
    /// been told why.
    fn check_books(&mut self) {
        let now = self.now();
        for leaf in LEAVES {
            let mut promised = 0;
            for app in self
                .apps
                .values()
                .filter(|it| it.queue.as_deref() == Some(leaf))
            {
                let status = self
                    .cluster
                    .planner
                    .explainer()
                    .app_statuses(&app.name, now)
                    .remove(0);
                for task in status.tasks {
                    match task.state.as_str() {
                        "reserved" => promised += task.request[&Resource::VCORE],
                        "waiting" => assert_ne!(task.reason, "", "{} is not told why", task.name),
                        _ => (),
                    }
                }
            }
            assert_eq!(
                self.used(leaf),
                self.cores(self.started_in(leaf)) + promised,
                "{leaf}"
            );
        }
    }

    /// With room for all, nothing waits; and once all is gone, nothing is left.
    fn check_end(&mut self) {
        self.cluster
            .say("queues {name: p, queues: [{name: a}, {name: b}]}, {name: c}")
            .unwrap();
        (0..4).for_each(|number| self.node(&format!("n{number}"), "cpu=1000"));
        (self.apps.clone().into_keys()).for_each(|app| self.gang(app, 1));
        self.wait(Span::minutes(2));
        for (id, task) in &self.tasks {
            assert!(
                self.has_started(*id) || matches!(task.status, Status::Held(_)),
                "{id:?} waits"
            );
        }
        (self.apps.clone().into_keys()).for_each(|app| self.tell(Change::AppGone(app)));
        self.remove(&self.tasks.keys().copied().collect::<Vec<_>>());
        self.settle();
        let planner = &mut self.cluster.planner;
        assert!(
            planner
                .explainer()
                .queue_reports()
                .iter()
                .all(|it| it.demand.is_empty() && it.running_jobs == 0)
        );
        assert_eq!(
            (
                planner.engine.ledger.all_runs().count(),
                planner.engine.order.workloads()
            ),
            (0, Vec::new())
        );
        assert!(planner.pods.pools[0].is_vacant() && planner.engine.reservations.is_empty());
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn no_history_breaks_a_limit_or_leaks(seed: u64) {
        let (mut host, mut random) = (Host::new(TREE), Random::new(seed));
        for _ in 0..80 {
            host.settle();
            host.act(&mut random);
            host.wait(Span::millis([250, 250, 31_000][random.below(3) as usize]));
            while host.cluster.planner.pods.pools[0].survey_due().is_some() {
                host.settle();
            }
            host.check_applications();
            host.check_books();
        }
        host.check_end();
    }
}

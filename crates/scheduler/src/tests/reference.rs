//! A plain, slow placer that looks at every node, and the property that the fast one matches it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_model::allocation::{Placement, StopReason, Template};
use muster_model::id::{AllocId, JobKey, NodeId};
use muster_model::job::operator::{Matcher, Operator};
use muster_model::job::{Job, Spread, TaskGroup};
use muster_model::node::Fingerprint;
use muster_model::resources::{Grant, Resource};
use muster_model::scheduler_config::Algorithm;
use muster_state::{State, Step};
use proptest::prelude::*;

use super::cluster::Cluster;
use super::random::Random;
use super::seeded;
use muster_engine::fragmentation::GpuShape;

/// The fast placer works in single precision.
pub(super) const TOLERANCE: f64 = 2e-4;

#[derive(Clone)]
struct Run {
    id: AllocId,
    node: NodeId,
    template: Arc<Template>,
    grant: Grant,
    stopping: bool,
}

/// One copy to place, and all the runs that there are.
struct Question<'a> {
    state: &'a State,
    runs: &'a [Run],
    key: &'a JobKey,
    job: &'a Job,
    group: &'a TaskGroup,
    failed_on: Vec<NodeId>,
    mix: &'a [(GpuShape, f64)],
}

fn value(operand: &str, node: &Fingerprint) -> Option<String> {
    node.property(operand.trim_start_matches("${").trim_end_matches('}'))
}

fn holds(left: &str, operator: &str, right: &str, node: &Fingerprint) -> bool {
    Matcher::new(Operator::parse(operator).unwrap(), Some(right))
        .unwrap()
        .matches(value(left, node).as_deref())
}

/// `room` is CPU and memory as (asked, free, usable).
pub(super) fn packing(algorithm: Algorithm, room: [[f64; 3]; 2]) -> f64 {
    let emptiness = (room
        .iter()
        .map(|[asked, free, usable]| 10f64.powf((free - asked) / usable))
        .sum::<f64>()
        - 2.0)
        / 18.0;
    let [cpu, memory] = room.map(|[asked, free, usable]| (asked / usable, free / usable));
    let cosine =
        (cpu.0 * cpu.1 + memory.0 * memory.1) / (cpu.0.hypot(memory.0) * cpu.1.hypot(memory.1));
    match algorithm {
        Algorithm::Spread => emptiness,
        Algorithm::Binpack if room.iter().all(|[_, free, usable]| free == usable) => 0.0,
        Algorithm::Binpack => (1.0 - emptiness) * (0.03 + 0.97 * cosine.powi(16)),
    }
}

impl Question<'_> {
    fn nodes(&self) -> impl Iterator<Item = &Fingerprint> {
        self.state
            .nodes(..)
            .filter(|node| node.takes_work())
            .map(|node| &*node.fingerprint)
            .filter(|node| self.admits(node))
    }

    /// The nodes of the job's live runs. The random jobs have one group.
    fn homes(&self) -> impl Iterator<Item = &Fingerprint> {
        let own = self
            .runs
            .iter()
            .filter(|run| run.template.key == *self.key && !run.stopping);
        own.filter_map(|run| self.state.node(run.node))
            .filter(|node| node.status.as_str() == "ready")
            .map(|node| &*node.fingerprint)
    }

    fn admits(&self, node: &Fingerprint) -> bool {
        self.job
            .constraints
            .iter()
            .chain(&self.group.constraints)
            .all(|rule| match rule.operator.as_str() {
                "distinct_hosts" => self.homes().all(|home| home.id != node.id),
                "distinct_property" => {
                    let own = value(&rule.attribute, node);
                    own.is_some()
                        && self
                            .homes()
                            .filter(|home| value(&rule.attribute, home) == own)
                            .count()
                            < rule.value.parse().unwrap()
                }
                operator => holds(&rule.attribute, operator, &rule.value, node),
            })
    }

    /// CPU and memory as (asked, free, usable), if the copy fits once the runs that are `gone` have ended.
    fn room(&self, node: &Fingerprint, gone: impl Fn(&Run) -> bool) -> Option<[[f64; 3]; 2]> {
        let own_stopping = |run: &Run| run.stopping && run.template.key == *self.key;
        let there: Vec<_> = self
            .runs
            .iter()
            .filter(|run| run.node == node.id && !own_stopping(run) && !gone(run))
            .collect();
        let asked = self.group.tasks[0].resources();
        let ports: Vec<_> = there
            .iter()
            .flat_map(|run| &run.grant.ports)
            .map(|port| port.port)
            .collect();
        let ports_fit = self
            .group
            .networks
            .iter()
            .flat_map(|network| network.ports())
            .all(|port| match port.number() {
                0 => node
                    .dynamic_ports
                    .clone()
                    .any(|number| !ports.contains(&number)),
                number => !ports.contains(&number),
            });
        // A run shares these with those that it waits for.
        let cores = there
            .iter()
            .flat_map(|run| &run.grant.cores)
            .flat_map(|grant| &grant.cores);
        let cores = cores.collect::<BTreeSet<_>>().len();
        let devices = there
            .iter()
            .flat_map(|run| &run.grant.devices)
            .flat_map(|grant| &grant.instances);
        let devices = devices.collect::<BTreeSet<_>>().len();
        let things_fit = cores + asked.cores() as usize <= node.reservable_cores.len()
            && (asked.devices.is_empty()
                || node
                    .devices
                    .iter()
                    .any(|group| devices < group.instances.len()));
        let amounts = [
            (
                Resource::CPU,
                asked.cpu() + i64::from(asked.cores()) * node.mhz_per_core(),
            ),
            (Resource::MEMORY, asked.memory_mb()),
            (Resource::DISK, self.group.ephemeral_disk().size_mb()),
        ];
        let [cpu, memory, disk] = amounts.map(|(resource, amount)| {
            let held = there.iter().map(|run| {
                run.template.demand.get(&resource)
                    + if resource == Resource::CPU {
                        run.grant.core_mhz()
                    } else {
                        0
                    }
            });
            [
                amount,
                node.usable(&resource) - held.sum::<i64>(),
                node.usable(&resource),
            ]
            .map(|number| number as f64)
        });
        (ports_fit
            && things_fit
            && [cpu, memory, disk]
                .iter()
                .all(|[asked, free, _]| asked <= free))
        .then_some([cpu, memory])
    }

    fn score(&self, node: &Fingerprint) -> Option<f64> {
        let room = self.room(node, |_| false)?;
        let mut terms = vec![packing(
            self.state.scheduler_config().scheduler_algorithm,
            room,
        )];
        if self.state.scheduler_config().scheduler_algorithm == Algorithm::Binpack {
            terms[0] = self.beside_gpus(node, room, terms[0]).unwrap_or(terms[0]);
        }
        let present = self.homes().filter(|home| home.id == node.id).count();
        terms
            .extend((present > 0).then(|| -(present as f64 + 1.0) / f64::from(self.group.count())));
        terms.extend(self.failed_on.contains(&node.id).then_some(-1.0));
        let affinities = &self.group.affinities;
        let matched = affinities
            .iter()
            .filter(|it| holds(&it.attribute, &it.operator, &it.value, node));
        let weights: f64 = affinities
            .iter()
            .map(|it| f64::from(it.weight()).abs())
            .sum();
        terms.extend(
            (weights > 0.0)
                .then(|| matched.map(|it| f64::from(it.weight())).sum::<f64>() / weights),
        );
        let wants_device = !self.group.tasks[0].resources().devices.is_empty();
        terms.extend(
            wants_device.then(|| f64::from(u8::from(node.devices[0].model.name == "A100"))),
        );
        let spread: f64 = self
            .group
            .spreads
            .iter()
            .map(|spread| self.spread(spread, node))
            .sum();
        terms.extend((spread.abs() > 1e-6).then_some(spread));
        Some(terms.iter().sum::<f64>() / terms.len() as f64)
    }

    /// The random jobs take whole GPUs, one each.
    fn beside_gpus(
        &self,
        node: &Fingerprint,
        [cpu, memory]: [[f64; 3]; 2],
        fit: f64,
    ) -> Option<f64> {
        let there = self
            .runs
            .iter()
            .filter(|run| run.node == node.id && !(run.stopping && run.template.key == *self.key));
        let taken: BTreeSet<_> = there
            .flat_map(|run| &run.grant.devices)
            .flat_map(|it| &it.instances)
            .collect();
        let idle = (node.devices.first()?.instances.len() - taken.len()) as f64;
        let waste = |gpus: f64, cpu: f64, memory: f64| {
            let usable = self.mix.iter().map(|(shape, weight)| {
                let copies = gpus.min(
                    (cpu / shape.cpu.max(1) as f64)
                        .floor()
                        .max(if shape.cpu == 0 { gpus } else { 0.0 }),
                );
                let copies = copies.min((memory / shape.memory as f64).floor());
                if copies > 0.0 {
                    weight * (gpus + copies) / 2.0
                } else {
                    0.0
                }
            });
            gpus - usable.sum::<f64>()
        };
        let asked = self.group.tasks[0].resources().devices.len() as f64;
        let more = waste(idle - asked, cpu[1] - cpu[0], memory[1] - memory[0])
            - waste(idle, cpu[1], memory[1]);
        let harm = more + idle / 8000.0 - fit / 20_000.0;
        (idle > 0.0 && !self.mix.is_empty()).then(|| -harm / (1.0 + harm.abs()))
    }

    fn spread(&self, spread: &Spread, node: &Fingerprint) -> f64 {
        let Some(own) = value(&spread.attribute, node) else {
            return -1.0;
        };
        let mut used = BTreeMap::<String, f64>::new();
        self.homes()
            .filter_map(|home| value(&spread.attribute, home))
            .for_each(|value| *used.entry(value).or_default() += 1.0);
        let count = |value: &str| used.get(value).copied().unwrap_or(0.0);
        if spread.targets.is_empty() {
            let (least, most) = (
                used.values().copied().fold(f64::MAX, f64::min),
                used.values().copied().fold(0.0, f64::max),
            );
            return match count(&own) {
                _ if used.is_empty() => 0.0,
                count if count != least => (least - count) / least,
                _ if least == most => -1.0,
                _ => (most - least) / least,
            };
        }
        let weight = f64::from(spread.weight())
            / self
                .group
                .spreads
                .iter()
                .map(|it| f64::from(it.weight()))
                .sum::<f64>();
        let mut buckets: Vec<_> = spread
            .targets
            .iter()
            .map(|target| (f64::from(target.percent), count(&target.value)))
            .collect();
        buckets.push(
            buckets
                .iter()
                .fold((100.0, used.values().sum()), |rest, listed| {
                    (rest.0 - listed.0, rest.1 - listed.1)
                }),
        );
        let towards = |&(percent, used): &(f64, f64)| {
            let want = percent * f64::from(self.group.count()) / 100.0;
            (percent > 0.0).then(|| (want - used - 1.0) / want * weight)
        };
        match spread.targets.iter().position(|target| target.value == own) {
            Some(listed) => towards(&buckets[listed])
                .unwrap_or_else(|| buckets.iter().filter_map(towards).fold(-1.0, f64::min)),
            None => buckets.last().and_then(towards).unwrap_or(-1.0),
        }
    }

    /// The lowest priority up to which runs have to go for the copy to fit anywhere.
    fn cheapest_eviction(&self) -> Option<i32> {
        if !self
            .state
            .scheduler_config()
            .preemption_config
            .allows(self.job.job_type())
        {
            return None;
        }
        let goes = |run: &Run, limit| {
            run.stopping || (run.template.key != *self.key && run.template.job.priority() <= limit)
        };
        (0..=(self.job.priority() - 10).max(0))
            .step_by(10)
            .find(|limit| {
                self.nodes()
                    .any(|node| self.room(node, |run| goes(run, *limit)).is_some())
            })
    }

    fn check(&self, row: &Placement, seen: &mut Seen) {
        let node = self
            .nodes()
            .find(|node| node.id == row.node)
            .expect("the chosen node is not feasible");
        if let Some(best) = self
            .nodes()
            .filter_map(|node| self.score(node))
            .reduce(f64::max)
        {
            let chosen = self
                .score(node)
                .expect("it evicts or waits although a node has room");
            assert!(
                best - chosen < TOLERANCE,
                "chose a score of {chosen} over {best}"
            );
            assert!(
                (f64::from(row.scores[0].terms.mean()) - chosen).abs() < TOLERANCE,
                "recorded {:?}, not {chosen}",
                row.scores[0]
            );
            seen.scored += 1;
            return;
        }
        let origin = row.origin();
        let victims = self
            .runs
            .iter()
            .filter(|run| origin.preempted.contains(&run.id));
        assert_eq!(
            Some(
                victims
                    .map(|run| run.template.job.priority())
                    .max()
                    .unwrap_or(0)
            ),
            self.cheapest_eviction()
        );
        for spared in &origin.preempted {
            assert!(
                self.room(node, |run| run.id != *spared
                    && origin.waits_for.contains(&run.id))
                    .is_none(),
                "a needless victim"
            );
            seen.victims += 1;
        }
    }
}

#[derive(Default)]
struct Seen {
    scored: usize,
    victims: usize,
    failures: usize,
}

/// Replays a step on a list of runs, checking each of its choices.
fn check_step(cluster: &Cluster, runs: &mut Vec<Run>, step: &Step, seen: &mut Seen) {
    let (state, mix) = (
        &*cluster.state,
        &cluster.planner.engine.ledger.gpu_mix.weights,
    );
    let stop = |runs: &mut Vec<Run>, id| {
        runs.iter_mut()
            .filter(|run| run.id == id)
            .for_each(|run| run.stopping = true)
    };
    let with_a_start = |reason| matches!(reason, StopReason::Updating | StopReason::Preempted(_));
    step.stops
        .iter()
        .filter(|it| !with_a_start(it.reason))
        .for_each(|it| stop(runs, it.id));
    let Some(record) = state.job(&step.job) else {
        return;
    };
    let by_node = record.job().job_type().is_system();
    for starts in &step.starts {
        let template = Arc::new(
            starts
                .template
                .with_job(record.version(starts.template.job).unwrap().job.clone()),
        );
        for row in &starts.rows {
            let origin = row.origin();
            step.stops
                .iter()
                .filter(|it| Some(it.id) == origin.previous)
                .for_each(|it| stop(runs, it.id));
            let failed_on = origin
                .reschedules
                .iter()
                .map(|failure| failure.node)
                .collect();
            if !by_node {
                Question {
                    state,
                    runs,
                    key: &step.job,
                    job: &template.job,
                    group: template.task_group(),
                    failed_on,
                    mix,
                }
                .check(row, seen);
            }
            origin.preempted.iter().for_each(|id| stop(runs, *id));
            runs.push(Run {
                id: row.id,
                node: row.node,
                template: template.clone(),
                grant: row.grant().clone(),
                stopping: false,
            });
        }
    }
    // Only for a first version is it certain which shape was turned away.
    if !by_node
        && record.job().version() == 0
        && step
            .verdict
            .as_ref()
            .is_some_and(|verdict| !verdict.failures.is_empty())
    {
        let question = Question {
            state,
            runs,
            key: &step.job,
            job: record.job(),
            group: &record.job().groups[0],
            failed_on: Vec::new(),
            mix,
        };
        assert!(
            question.nodes().all(|node| question.score(node).is_none()),
            "it blocks although a node has room"
        );
        assert_eq!(question.cheapest_eviction(), None);
        seen.failures += 1;
    }
}

fn settle_checking(cluster: &mut Cluster, seen: &mut Seen) {
    while cluster.commit() || cluster.plan() {
        let Some(plan) = cluster.in_flight.front() else {
            continue;
        };
        let charged = cluster
            .state
            .allocations()
            .range(..)
            .filter(|allocation| !allocation.has_ended());
        let runs = charged.map(|it| Run {
            id: it.id(),
            node: it.node(),
            template: it.template.clone(),
            grant: it.grant().clone(),
            stopping: !it.is_wanted(),
        });
        let mut runs: Vec<_> = runs.collect();
        plan.steps
            .iter()
            .for_each(|step| check_step(cluster, &mut runs, step, seen));
    }
}

#[test]
fn the_fast_placer_scores_the_same_as_a_search_of_all_nodes() {
    let seen = std::cell::RefCell::new(Seen::default());
    proptest!(seeded(150), |(seed: u64, nodes in 1..14u32, events in prop::collection::vec(any::<u64>(), 1..50))| {
        let mut cluster = Cluster::random(seed, nodes);
        for event in events {
            cluster.try_saying(&Random::new(event).event(nodes));
            settle_checking(&mut cluster, &mut seen.borrow_mut());
        }
    });
    let Seen {
        scored,
        victims,
        failures,
    } = seen.into_inner();
    assert!(
        scored > 1000 && victims > 10 && failures > 10,
        "too little was compared: {scored}, {victims}, {failures}"
    );
}

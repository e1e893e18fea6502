//! The planner places pods as a plain search of all nodes would, whatever rules they have, and
//! leaves none waiting that has a node.

mod gangs;
mod plain;
mod random;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};

use muster_model::external::{
    App, AppId, Cause, Change, Decision, Node, PreemptionProtection, Shape, Status, Task, TaskId,
};
use muster_model::rules::Shared;
use muster_model::time::{Span, Timestamp};
use muster_state::State;
use proptest::prelude::*;

use self::plain::{NO_ROOM, Picture, Run};
use super::cluster::START;
use super::random::Random;
use super::reference::TOLERANCE;
use super::seeded;
use crate::Planner;

const POOL: &str = "k8s";
const APP: AppId = AppId(1);
/// Too large to tell apart in 15 bits, or by magnitude.
const PRIORITIES: [i32; 4] = [-1_000_000_000, 0, 1_000_000, 1_000_001];

/// A planner, and a picture of what it has been told and has decided.
struct Twin {
    planner: Planner,
    decisions: mpsc::Receiver<Vec<Decision>>,
    now: Timestamp,
    picture: Picture,
    tasks: BTreeMap<TaskId, Task>,
    waiting: BTreeSet<TaskId>,
    last_id: u64,
    /// How often each thing has been checked.
    seen: BTreeMap<&'static str, usize>,
}

impl Twin {
    fn new() -> Self {
        let (sender, decisions) = mpsc::channel();
        let mut planner = Planner::new(Arc::new(State::new()), 1, [1; 32]);
        planner.host(POOL, move |it| sender.send(it.decisions).unwrap());
        let app = App {
            name: "all".into(),
            is_loose: true,
            ..App::default()
        };
        let changes = vec![Change::Listed, Change::App(APP, Box::new(app))];
        planner.observe_pods(POOL, changes, START);
        Self {
            planner,
            decisions,
            now: START,
            picture: Picture::default(),
            tasks: BTreeMap::new(),
            waiting: BTreeSet::new(),
            last_id: 0,
            seen: BTreeMap::new(),
        }
    }

    fn tell(&mut self, change: Change) {
        self.planner.observe_pods(POOL, vec![change], self.now);
    }

    fn decide(&mut self) -> Vec<Decision> {
        self.now += Span::seconds(1);
        self.planner.next_plan(self.now);
        while (self.planner.next_deadline()).is_some_and(|it| it <= self.now) {
            self.planner.next_plan(self.now);
        }
        self.decisions.try_iter().flatten().collect()
    }

    fn put_node(&mut self, node: Node) {
        self.picture.nodes.insert(node.name.clone(), node.clone());
        self.tell(Change::Node(Box::new(node)));
    }

    fn add(&mut self, shape: &Shared<Shape>, adjust: impl FnOnce(&mut Task)) -> TaskId {
        self.last_id += 1;
        let mut task = Task {
            app: Some(APP),
            namespace: "a".into(),
            name: self.last_id.to_string().into(),
            created: self.now,
            shape: shape.clone(),
            status: Status::Waiting,
            priority: 0,
            gang: None,
            is_placeholder: false,
            evicts: false,
            protection: PreemptionProtection::None,
        };
        adjust(&mut task);
        let id = TaskId(self.last_id);
        self.waiting.insert(id);
        self.tasks.insert(id, task.clone());
        if let Status::Bound { node, .. } = &task.status {
            self.start(id, node);
        }
        self.tell(Change::Task(id, task));
        id
    }

    fn start(&mut self, id: TaskId, node: &Arc<str>) {
        let task = &self.tasks[&id];
        let question = self.picture.ask(&task.shape, &self.picture.nodes[node]);
        let run = Run {
            id,
            node: node.clone(),
            shape: task.shape.clone(),
            priority: task.app.map(|_| task.priority),
            stopping: false,
            volumes: question.volumes().unwrap(),
        };
        self.picture.runs.push(run);
        assert!(self.waiting.remove(&id));
    }

    fn remove(&mut self, id: TaskId) {
        self.picture.runs.retain(|run| run.id != id);
        self.waiting.remove(&id);
        self.tasks.remove(&id);
        self.tell(Change::TaskGone(id));
    }

    fn saw(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn check(&mut self, decision: Decision) {
        match decision {
            Decision::Placed { task, node } => {
                let shape = &self.tasks[&task].shape;
                let question = self.picture.ask(shape, &self.picture.nodes[&node]);
                assert_eq!(question.broken(), None);
                let (chosen, best) = (question.score(), self.picture.best(shape).unwrap());
                assert!(best - chosen < TOLERANCE, "chose {chosen} over {best}");
                self.start(task, &node);
                self.saw("a placement");
            }
            Decision::Waits { task, why, .. } => {
                let (shape, nodes) = (&self.tasks[&task].shape, self.picture.nodes.values());
                let broken = nodes.flat_map(|node| self.picture.ask(shape, node).all_broken());
                let rules: BTreeSet<_> = broken.collect();
                // Only the commonest few reasons are given.
                let is_named = rules.iter().any(|it| why.contains(it));
                assert!(is_named || rules.is_empty(), "{why:?} lacks {rules:?}");
                let named = rules.into_iter().filter(|it| why.contains(it));
                named.for_each(|rule| self.saw(rule));
            }
            Decision::Accepted { .. } => (),
            other => panic!("{other:?}"),
        }
    }

    fn settle(&mut self) {
        self.decide().into_iter().for_each(|it| self.check(it));
        for id in &self.waiting {
            let shape = &self.tasks[id].shape;
            assert_eq!(self.picture.best(shape), None, "{shape:?} still waits");
        }
    }

    /// The lowest priority up to which runs have to go for a copy to fit anywhere. A peer that it
    /// needs is taken to stay, so this may be too high for a copy with an affinity.
    fn cheapest_eviction(&self, shape: &Shape) -> Option<i32> {
        PRIORITIES.into_iter().find(|limit| {
            self.picture.nodes.values().any(|node| {
                let question = self.picture.ask(shape, node);
                let rest = self.picture.without(|run| {
                    run.node == node.name
                        && (run.stopping || run.priority.is_some_and(|it| it <= *limit))
                        && !question.is_needed(&run.shape.profile.identity)
                });
                rest.ask(shape, node).broken().is_none()
            })
        })
    }

    /// Adds some tasks that may evict any other, and takes each and its victims away again.
    fn intrude(&mut self, random: &mut Random) {
        let runs = self.picture.runs.iter();
        let stopping: Vec<_> = runs.filter(|it| it.stopping).map(|it| it.id).collect();
        stopping.into_iter().for_each(|id| self.remove(id));
        for _ in 0..8 {
            self.settle();
            let shape = random.ruled_shape(true);
            if self.picture.best(&shape).is_none() {
                self.check_eviction(&shape);
            }
        }
    }

    fn check_eviction(&mut self, shape: &Shared<Shape>) {
        let cheapest = self.cheapest_eviction(shape);
        let id = self.add(shape, |it| (it.priority, it.evicts) = (i32::MAX, true));
        let (mut victims, mut is_promised, mut others) = (Vec::new(), false, Vec::new());
        for decision in self.decide() {
            match decision {
                Decision::Evict { task, .. } => victims.push(task),
                Decision::Waits { task, cause, .. } if task == id => {
                    is_promised = cause == Cause::Victims;
                }
                Decision::Placed { task, .. } => others.push(task),
                _ => (),
            }
        }
        assert_eq!(is_promised, !victims.is_empty());
        let runs = || (self.picture.runs.iter()).filter(|run| victims.contains(&run.id));
        let dearest = runs().map(|run| run.priority.unwrap()).max();
        if shape.profile.demands.affinity.is_empty() {
            assert_eq!(dearest, cheapest);
        } else if let Some(cheapest) = cheapest {
            assert!(dearest.is_some_and(|it| it <= cheapest));
        }
        if let Some(node) = runs().next().map(|run| &self.picture.nodes[&run.node]) {
            let broken = |spared| {
                let is_gone = |run: &Run| victims.contains(&run.id) && Some(run.id) != spared;
                self.picture.without(is_gone).ask(shape, node).broken()
            };
            assert_eq!(broken(None), None);
            let for_rules = victims
                .iter()
                .map(|it| broken(Some(*it)).expect("needless"));
            if for_rules.filter(|it| *it != NO_ROOM).count() > 0 {
                self.saw("an eviction for a rule");
            }
        }
        for id in [id].into_iter().chain(victims).chain(others) {
            self.remove(id);
        }
    }

    fn happen(&mut self, random: &mut Random, nodes: u32) {
        let node: Arc<str> = format!("n{}", random.below(nodes)).into();
        let exists = self.picture.nodes.contains_key(&node);
        let runs = self.picture.runs.iter().filter(|run| run.node == node);
        let there: Vec<_> = runs.map(|run| run.id).collect();
        let one = there.get(random.below(3) as usize).copied();
        match random.below(20) {
            0..2 => self.put_node(random.labelled_node(node[1..].parse().unwrap())),
            2 if exists => {
                there.into_iter().for_each(|id| self.remove(id));
                self.picture.nodes.remove(&node);
                self.tell(Change::NodeGone(node));
            }
            3..6 => one.into_iter().for_each(|id| self.remove(id)),
            6 | 7 => {
                if let Some(run) = self.picture.runs.iter_mut().find(|it| Some(it.id) == one) {
                    let (id, ends) = (run.id, Some(self.now + Span::seconds(1_000_000)));
                    run.stopping = true;
                    let mut task = self.tasks[&id].clone();
                    task.status = Status::Bound { node, ends };
                    self.tell(Change::Task(id, task));
                }
            }
            8 | 9 if exists => {
                let status = Status::Bound { node, ends: None };
                self.add(&random.ruled_shape(true), |it| {
                    (it.app, it.status) = (None, status)
                });
            }
            10 | 11 => self.intrude(random),
            _ => {
                let (shape, priority) = (random.ruled_shape(false), random.below(4) as usize);
                let has_own_claims = shape.profile.storage.iter().any(|it| !it.open.is_empty());
                for _ in 0..=random.below(if has_own_claims { 1 } else { 7 }) {
                    self.add(&shape, |it| it.priority = PRIORITIES[priority]);
                }
            }
        }
    }
}

#[test]
fn pods_are_placed_woken_and_evicted_as_by_a_search_of_all_nodes() {
    let seen = std::cell::RefCell::new(BTreeMap::new());
    proptest!(seeded(100), |(seed: u64, nodes in 1..14u32, events in prop::collection::vec(any::<u64>(), 1..40))| {
        let (mut twin, mut random) = (Twin::new(), Random::new(seed));
        (0..nodes).for_each(|number| twin.put_node(random.labelled_node(number)));
        for event in events {
            twin.happen(&mut Random::new(event), nodes);
            twin.settle();
        }
        for (what, count) in twin.seen {
            *seen.borrow_mut().entry(what).or_insert(0) += count;
        }
    });
    let seen = seen.into_inner();
    // Each of the 13 rules has been named, and so have placements and evictions been checked.
    assert!(
        seen.len() == 15 && seen.values().all(|count| *count >= 10),
        "too little was compared: {seen:?}"
    );
}

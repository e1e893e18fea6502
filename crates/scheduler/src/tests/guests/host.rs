//! A stand-in for another system. It keeps its own account of its nodes and tasks, and holds each
//! decision against that, with no help from the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use muster_model::guest::{
    App, AppId, Cause, Change, Decision, Node, Shape, Shelter, Status, Task, TaskId,
};
use muster_model::queue::{QueuePath, quantity};
use muster_model::resources::{Resource, Resources};
use muster_model::rules::Shared;
use muster_model::time::{Span, Timestamp};
use muster_state::Command;

use crate::tests::cluster::Cluster;

pub(super) const POOL: &str = "k8s";

/// Reads `cpu=1 memory=2Gi`.
pub(super) fn amounts(text: &str) -> Resources {
    let each = text.split_whitespace().map(|word| {
        let (name, amount) = word.split_once('=').unwrap();
        let resource = quantity::resource(name);
        (
            resource.clone(),
            quantity::parse(&resource, amount).unwrap(),
        )
    });
    each.collect()
}

pub(super) fn shape(request: &str) -> Shared<Shape> {
    Shared::new(Shape {
        request: amounts(&format!("pods=1 {request}")),
        ..Shape::default()
    })
}

pub(super) fn bound(node: &str) -> Status {
    Status::Bound {
        node: node.into(),
        ends: None,
    }
}

pub(super) struct Host {
    pub(super) cluster: Cluster,
    decisions: Receiver<Vec<Decision>>,
    pub(super) nodes: BTreeMap<Arc<str>, Node>,
    pub(super) apps: BTreeMap<AppId, App>,
    pub(super) tasks: BTreeMap<TaskId, Task>,
    pub(super) minimums: BTreeMap<(AppId, Arc<str>), u32>,
    /// The queue of each application, or why it has none.
    pub(super) queues: BTreeMap<AppId, Result<QueuePath, String>>,
    /// What has been placed or admitted, and not yet confirmed.
    pub(super) assumed: BTreeMap<TaskId, Option<Arc<str>>>,
    pub(super) waits: BTreeMap<TaskId, (Cause, Arc<str>)>,
    pub(super) evicted: Vec<TaskId>,
    pub(super) heard: Vec<Decision>,
    unsent: Vec<Change>,
    serial: u64,
}

fn listen(cluster: &mut Cluster) -> Receiver<Vec<Decision>> {
    let (sender, decisions) = mpsc::channel();
    (cluster.planner).host(POOL, move |it| sender.send(it.decisions).unwrap());
    decisions
}

impl Host {
    /// `queues` is as in scenarios.
    pub(super) fn new(queues: &str) -> Self {
        let mut cluster = Cluster::new();
        if !queues.is_empty() {
            cluster.say(&format!("queues {queues}")).unwrap();
        }
        Self {
            decisions: listen(&mut cluster),
            cluster,
            nodes: BTreeMap::new(),
            apps: BTreeMap::new(),
            tasks: BTreeMap::new(),
            minimums: BTreeMap::new(),
            queues: BTreeMap::new(),
            assumed: BTreeMap::new(),
            waits: BTreeMap::new(),
            evicted: Vec::new(),
            heard: Vec::new(),
            unsent: vec![Change::Listed],
            serial: 0,
        }
    }

    pub(super) fn tell(&mut self, change: Change) {
        match &change {
            Change::Node(node) => drop(self.nodes.insert(node.name.clone(), Node::clone(node))),
            Change::NodeGone(name) => drop(self.nodes.remove(name)),
            Change::App(id, app) => drop(self.apps.insert(*id, App::clone(app))),
            Change::AppGone(id) => {
                self.apps.remove(id);
                self.tasks.retain(|_, task| task.app != Some(*id));
                self.assumed.retain(|id, _| self.tasks.contains_key(id));
            }
            Change::Task(id, task) => {
                if matches!(task.status, Status::Bound { .. } | Status::Admitted) {
                    self.assumed.remove(id);
                }
                self.tasks.insert(*id, task.clone());
            }
            Change::TaskGone(id)
            | Change::Swap {
                placeholder: id, ..
            } => {
                self.tasks.remove(id);
                self.assumed.remove(id);
            }
            Change::Forget(id) => drop(self.assumed.remove(id)),
            Change::Gang { app, name, minimum } => match minimum {
                Some(minimum) => drop(self.minimums.insert((*app, name.clone()), *minimum)),
                None => drop(self.minimums.remove(&(*app, name.clone()))),
            },
            Change::Listed | Change::Paused(_) => (),
        }
        self.unsent.push(change);
    }

    pub(super) fn node(&mut self, name: &str, allocatable: &str) {
        self.tell(Change::Node(Box::new(Node {
            name: name.into(),
            allocatable: amounts(&format!("pods=100 {allocatable}")),
            ..Node::default()
        })));
    }

    pub(super) fn app(&mut self, queue: &str) -> AppId {
        self.app_with(|app| app.queue = Some(queue.to_owned()))
    }

    pub(super) fn app_with(&mut self, change: impl FnOnce(&mut App)) -> AppId {
        self.serial += 1;
        let mut app = App {
            name: format!("app{}", self.serial),
            namespace: "default".to_owned(),
            created: self.cluster.now,
            ..App::default()
        };
        change(&mut app);
        self.tell(Change::App(AppId(self.serial), Box::new(app)));
        AppId(self.serial)
    }

    pub(super) fn gang(&mut self, app: AppId, minimum: u32) {
        let (name, minimum) = ("g".into(), Some(minimum));
        self.tell(Change::Gang { app, name, minimum });
    }

    pub(super) fn add(&mut self, app: AppId, count: usize, request: &str) -> Vec<TaskId> {
        self.add_with(app, count, request, |_| ())
    }

    pub(super) fn add_with(
        &mut self,
        app: AppId,
        count: usize,
        request: &str,
        change: impl Fn(&mut Task),
    ) -> Vec<TaskId> {
        let each = (0..count).map(|_| {
            self.serial += 1;
            let mut task = Task {
                app: Some(app),
                namespace: "default".into(),
                name: format!("task{}", self.serial).into(),
                created: self.cluster.now,
                shape: shape(request),
                status: Status::Waiting,
                priority: 0,
                gang: None,
                is_placeholder: false,
                evicts: true,
                shelter: Shelter::None,
            };
            change(&mut task);
            self.tell(Change::Task(TaskId(self.serial), task));
            TaskId(self.serial)
        });
        each.collect()
    }

    pub(super) fn foreign(&mut self, node: &str, request: &str) -> TaskId {
        let change = |it: &mut Task| (it.app, it.status) = (None, bound(node));
        self.add_with(AppId(0), 1, request, change)[0]
    }

    pub(super) fn update(&mut self, id: TaskId, change: impl FnOnce(&mut Task)) {
        let mut task = self.tasks[&id].clone();
        change(&mut task);
        self.tell(Change::Task(id, task));
    }

    pub(super) fn remove(&mut self, tasks: &[TaskId]) {
        (tasks.iter()).for_each(|id| self.tell(Change::TaskGone(*id)));
    }

    /// Confirms all that has been placed or admitted.
    pub(super) fn bind(&mut self) {
        self.settle();
        for (id, node) in self.assumed.clone() {
            let status = node.map_or(Status::Admitted, |node| bound(&node));
            self.update(id, |task| task.status = status);
        }
        self.settle();
    }

    /// Sends what has been told, and waits long enough to hear why the rest waits.
    pub(super) fn settle(&mut self) {
        self.wait(Span::millis(250));
    }

    pub(super) fn wait(&mut self, span: Span) {
        let changes = std::mem::take(&mut self.unsent);
        (self.cluster.planner).take_guests(POOL, changes, self.cluster.now);
        self.cluster.settle();
        self.cluster.wait(span);
        while let Ok(decisions) = self.decisions.try_recv() {
            decisions
                .into_iter()
                .for_each(|decision| self.hear(decision));
        }
    }

    fn hear(&mut self, decision: Decision) {
        self.heard.push(decision.clone());
        match decision {
            Decision::Accepted { app, queue } => drop(self.queues.insert(app, Ok(queue))),
            Decision::Rejected { app, why } => drop(self.queues.insert(app, Err(why))),
            Decision::Placed { task, node } => self.assume(task, Some(node)),
            Decision::Admitted { task } => self.assume(task, None),
            Decision::Evict { task, .. } => {
                let app = self.tasks.get(&task).map(|it| it.app);
                assert_ne!(app, Some(None), "a foreign task is evicted");
                self.evicted.push(task);
            }
            Decision::Waits { task, cause, why } => drop(self.waits.insert(task, (cause, why))),
            Decision::Kill { .. } => (),
        }
    }

    fn assume(&mut self, id: TaskId, node: Option<Arc<str>>) {
        self.waits.remove(&id);
        // The decision may have crossed a change.
        if !self.tasks.contains_key(&id) || self.is_confirmed(id) {
            return;
        }
        let before = self.assumed.insert(id, node);
        assert_eq!(before, None, "{id:?} is placed twice");
    }

    fn is_confirmed(&self, id: TaskId) -> bool {
        matches!(
            self.tasks[&id].status,
            Status::Bound { .. } | Status::Admitted
        )
    }

    /// A new leader, which has the checkpoint and has been told everything but that this is all.
    pub(super) fn change_leader(&mut self) {
        self.settle();
        let (pool, checkpoint) = (POOL.to_owned(), self.cluster.planner.checkpoint(POOL));
        let checkpoint = Some(Arc::new(checkpoint.unwrap()));
        (self
            .cluster
            .apply(Command::RecordGuests { pool, checkpoint }))
        .unwrap();
        self.cluster.restart();
        self.decisions = listen(&mut self.cluster);
        (self.assumed, self.waits) = Default::default();
        for (id, mut app) in self.apps.clone() {
            app.is_running = self
                .tasks
                .iter()
                .any(|(it, task)| task.app == Some(id) && self.is_confirmed(*it));
            self.tell(Change::App(id, Box::new(app)));
        }
        for (id, task) in self.tasks.clone() {
            self.tell(Change::Task(id, task));
        }
        for ((app, name), minimum) in self.minimums.clone() {
            let minimum = Some(minimum);
            self.tell(Change::Gang { app, name, minimum });
        }
        for node in self.nodes.clone().into_values() {
            self.tell(Change::Node(Box::new(node)));
        }
    }

    pub(super) fn has_started(&self, id: TaskId) -> bool {
        self.assumed.contains_key(&id) || self.is_confirmed(id)
    }

    pub(super) fn started(&self, tasks: &[TaskId]) -> usize {
        let present = tasks.iter().filter(|id| self.tasks.contains_key(id));
        present.filter(|id| self.has_started(**id)).count()
    }

    pub(super) fn node_of(&self, id: TaskId) -> Option<&str> {
        match &self.tasks[&id].status {
            Status::Bound { node, .. } => Some(node),
            _ => self.assumed.get(&id)?.as_deref(),
        }
    }

    pub(super) fn causes(&self, tasks: &[TaskId]) -> Vec<Option<Cause>> {
        (tasks.iter().map(|id| Some(self.waits.get(id)?.0))).collect()
    }

    pub(super) fn why(&self, id: TaskId) -> &str {
        &self.waits[&id].1
    }

    /// How much of a resource a node has left.
    pub(super) fn free(&self, node: &str, resource: &Resource) -> i64 {
        let there = self
            .tasks
            .iter()
            .filter(|(id, _)| self.node_of(**id) == Some(node));
        let used: i64 = there.map(|(_, it)| it.shape.request.get(resource)).sum();
        self.nodes[node].allocatable.get(resource) - used
    }

    /// In thousandths of a core, as the planner reports it.
    pub(super) fn used(&mut self, queue: &str) -> i64 {
        let mut reports = self.cluster.planner.queue_reports().into_iter();
        let report = reports.find(|it| it.name.as_str() == queue);
        (report.and_then(|it| it.used.get(&Resource::VCORE).copied())).unwrap_or(0)
    }

    pub(super) fn now(&self) -> Timestamp {
        self.cluster.now
    }
}

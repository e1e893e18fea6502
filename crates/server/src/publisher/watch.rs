//! Wakes those who wait for a change, and only those whom it can concern.

use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use muster_model::id::{AllocId, DeploymentId, EvalId, JobKey, NodeId};
use muster_state::Change;
use tokio::sync::Notify;

use crate::locking::Lock;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Jobs,
    Job(JobKey),
    Allocations,
    Allocation(AllocId),
    JobAllocations(JobKey),
    NodeAllocations(NodeId),
    /// What a node has to hear of, which leaves out its own reports.
    Orders(NodeId),
    Evaluations,
    Evaluation(EvalId),
    JobEvaluations(JobKey),
    Deployments,
    Deployment(DeploymentId),
    JobDeployments(JobKey),
    Access,
    Trust,
    Nodes,
    Node(NodeId),
    Services,
    /// By name, in any namespace.
    Service(String),
    Variables,
    /// CSI volumes, and the claims on volumes of either kind.
    Volumes,
    /// Namespaces, pools and the scheduler's configuration, all of which change rarely.
    Settings,
}

fn topics_of(change: &Change, mut touch: impl FnMut(Topic)) {
    match change {
        Change::Job(delta) => {
            touch(Topic::Jobs);
            touch(Topic::Job(delta.latest().key.clone()));
        }
        Change::Allocation(delta) => {
            let allocation = delta.latest();
            touch(Topic::Allocations);
            touch(Topic::Allocation(allocation.id()));
            touch(Topic::JobAllocations(allocation.key().clone()));
            touch(Topic::NodeAllocations(allocation.node()));
            let before = delta.before().map(|old| old.order_index);
            if before != delta.after().map(|new| new.order_index) {
                touch(Topic::Orders(allocation.node()));
            }
            let [old, new] =
                [delta.before(), delta.after()].map(|it| it.map_or(&[][..], |it| it.services()));
            if old != new {
                touch(Topic::Services);
                old.iter()
                    .chain(new)
                    .for_each(|it| touch(Topic::Service(it.name.clone())));
            }
        }
        Change::Variable(_) => touch(Topic::Variables),
        Change::Volumes => touch(Topic::Volumes),
        Change::Evaluation(delta) => {
            touch(Topic::Evaluations);
            touch(Topic::Evaluation(delta.latest().id));
            touch(Topic::JobEvaluations(delta.latest().job.clone()));
        }
        Change::Deployment(delta) => {
            touch(Topic::Deployments);
            touch(Topic::Deployment(delta.latest().id));
            touch(Topic::JobDeployments(delta.latest().job.clone()));
        }
        Change::Access => touch(Topic::Access),
        Change::Trust => touch(Topic::Trust),
        Change::Node(delta) => {
            touch(Topic::Nodes);
            touch(Topic::Node(delta.latest().id()));
        }
        Change::Namespace(_) | Change::Pool(_) | Change::SchedulerConfig | Change::Queues => {
            touch(Topic::Settings)
        }
        Change::Slack(_) | Change::Collected(..) | Change::Runs(_) | Change::Restrictions => (),
    }
}

/// What has happened to a watch's topics.
#[derive(Default)]
pub(crate) struct Touched {
    pub(crate) topics: HashSet<Topic>,
    /// The most watches that any of them woke.
    pub(crate) audience: usize,
}

#[derive(Default)]
struct Bell {
    notify: Notify,
    /// Only for a watch that asks which topics were touched.
    touched: Option<Mutex<Touched>>,
}

#[derive(Default)]
struct Waiting {
    /// By the address of the bell.
    bells: HashMap<usize, Arc<Bell>>,
    /// The last round in which they were rung. A plan may touch one topic thousands of times.
    rung: u64,
}

impl Waiting {
    fn ring(&self, topic: &Topic) {
        for bell in self.bells.values() {
            if let Some(touched) = &bell.touched {
                let mut touched = touched.locked();
                touched.topics.insert(topic.clone());
                touched.audience = touched.audience.max(self.bells.len());
            }
            bell.notify.notify_one();
        }
    }
}

#[derive(Default)]
struct Registry {
    topics: HashMap<Topic, Waiting>,
    round: u64,
}

#[derive(Default)]
pub(super) struct Watchers(Mutex<Registry>);

impl Watchers {
    pub(super) fn wake<'a>(&self, changes: impl Iterator<Item = &'a Change>) {
        let Registry { topics, round } = &mut *self.0.locked();
        if topics.is_empty() {
            return;
        }
        *round += 1;
        for change in changes {
            topics_of(change, |topic| {
                if let Some(waiting) = topics.get_mut(&topic).filter(|it| it.rung != *round) {
                    waiting.rung = *round;
                    waiting.ring(&topic);
                }
            });
        }
    }

    pub(super) fn wake_all(&self) {
        for (topic, waiting) in &self.0.locked().topics {
            waiting.ring(topic);
        }
    }
}

/// An interest in some topics.
pub(crate) struct Watch {
    watchers: Arc<Watchers>,
    bell: Arc<Bell>,
    topics: HashSet<Topic>,
}

impl Watch {
    pub(super) fn new(watchers: Arc<Watchers>) -> Self {
        Self {
            watchers,
            bell: Arc::default(),
            topics: HashSet::default(),
        }
    }

    /// Makes it a watch of no topics yet, which remembers those that are touched.
    pub(crate) fn remembering(mut self) -> Self {
        self.replace([]);
        self.bell = Arc::new(Bell {
            notify: Notify::new(),
            touched: Some(Mutex::default()),
        });
        self
    }

    /// Since the last call. A state that is read afterwards has all of these changes.
    pub(crate) fn take_touched(&self) -> Touched {
        let touched = self.bell.touched.as_ref();
        touched.map_or_else(Touched::default, |touched| {
            std::mem::take(&mut *touched.locked())
        })
    }

    pub(crate) fn add(&mut self, topic: Topic) {
        if self.topics.insert(topic.clone()) {
            let mut registry = self.watchers.0.locked();
            let waiting = registry.topics.entry(topic).or_default();
            waiting.bells.insert(self.address(), self.bell.clone());
        }
    }

    /// Watches these topics and no others. Says whether any is new.
    pub(crate) fn replace(&mut self, topics: impl IntoIterator<Item = Topic>) -> bool {
        let wanted: HashSet<_> = topics.into_iter().collect();
        let dropped: Vec<_> = self.topics.extract_if(|it| !wanted.contains(it)).collect();
        dropped.iter().for_each(|topic| self.unregister(topic));
        let grows = wanted.len() > self.topics.len();
        wanted.into_iter().for_each(|topic| self.add(topic));
        grows
    }

    /// Ends at once if a topic was touched since the last time that it ended. Safe to cancel.
    pub(crate) async fn changed(&self) {
        self.bell.notify.notified().await;
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.bell).addr()
    }

    fn unregister(&self, topic: &Topic) {
        let mut registry = self.watchers.0.locked();
        if let Some(waiting) = registry.topics.get_mut(topic) {
            waiting.bells.remove(&self.address());
            if waiting.bells.is_empty() {
                registry.topics.remove(topic);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.topics.iter().for_each(|topic| self.unregister(topic));
    }
}

//! The cluster itself: the only store of its pods and nodes, with a controller that replaces pods.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::time::{Span, Timestamp};

use super::{Event, Session};
use crate::faults::Flaw;
use crate::faults::clock::{Clock, START};
use crate::faults::conditions::Conditions;
use crate::faults::violation::{Checked, Violation, ensure};

const GRACE_PERIOD: Span = Span::seconds(10);

/// Counts the changes to the cluster, as Kubernetes' `resourceVersion` does.
pub(super) type Version = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::faults) struct PodId(pub(super) u64);

/// Millicores and mebibytes.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::faults) struct Size {
    pub(super) cpu: i64,
    pub(super) memory: i64,
}

/// What all the pods of one workload have in common.
#[derive(Clone, Copy, Debug)]
pub(in crate::faults) struct Spec {
    /// `None` for a pod that another scheduler has bound.
    pub(super) workload: Option<usize>,
    pub(super) queue: Option<&'static str>,
    pub(super) size: Size,
    pub(super) priority: i32,
    /// How many pods have to start together.
    pub(super) gang: Option<usize>,
}

#[derive(Clone, Debug)]
pub(in crate::faults) struct Pod {
    pub(super) spec: Spec,
    pub(super) created: Timestamp,
    pub(super) bound: Option<Bound>,
    /// Set once it is being deleted: when its grace period is over.
    pub(super) ends: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub(in crate::faults) struct Bound {
    pub(super) node: Arc<str>,
    by: Option<Session>,
    version: Version,
}

/// A request to bind a pod.
#[derive(Clone, Debug)]
pub(in crate::faults) struct Binding {
    pub(super) pod: PodId,
    pub(super) node: Arc<str>,
    pub(super) session: Session,
    /// How much of the watch the planner had been given when it chose the node.
    pub(super) seen: Version,
}

#[derive(Debug)]
pub(in crate::faults) enum Update {
    Listing(Vec<Update>),
    Node(Arc<str>, Size),
    NodeGone(Arc<str>),
    Pod(PodId, Pod),
    PodGone(PodId),
    Reachable(bool),
}

pub(super) struct Node {
    pub(super) size: Size,
    /// A node that has vanished may come back under its name.
    pub(super) is_present: bool,
}

pub(super) struct Workload {
    pub(super) spec: Spec,
    pub(super) replicas: usize,
}

struct Watch {
    session: Session,
    /// When the last update that was sent arrives.
    sent_until: Timestamp,
}

pub(super) struct ApiServer {
    pub(super) nodes: BTreeMap<Arc<str>, Node>,
    pub(super) workloads: BTreeMap<usize, Workload>,
    pub(super) pods: BTreeMap<PodId, Pod>,
    pub(super) down_until: Timestamp,
    pub(super) last_change: Timestamp,
    version: Version,
    watch: Option<Watch>,
}

impl Size {
    /// How many times `other` fits in this.
    pub(super) fn copies_of(self, other: Self) -> i64 {
        ((self.cpu / other.cpu).min(self.memory / other.memory)).max(0)
    }
}

impl Pod {
    pub(super) fn is_on(&self, node: &str) -> bool {
        (self.bound.as_ref()).is_some_and(|bound| *bound.node == *node)
    }
}

impl ApiServer {
    pub(super) fn new() -> Self {
        Self {
            nodes: BTreeMap::new(),
            workloads: BTreeMap::new(),
            pods: BTreeMap::new(),
            down_until: START,
            last_change: START,
            version: 0,
            watch: None,
        }
    }

    pub(super) fn present_nodes(&self) -> impl Iterator<Item = (&Arc<str>, &Node)> {
        self.nodes.iter().filter(|(_, node)| node.is_present)
    }

    /// What a node has left beside those of its pods that `counts` picks.
    pub(super) fn free(&self, node: &str, counts: impl Fn(&Pod) -> bool) -> Size {
        let residents = (self.pods.values()).filter(|pod| pod.is_on(node) && counts(pod));
        residents.fold(self.nodes[node].size, |free, pod| Size {
            cpu: free.cpu - pod.spec.size.cpu,
            memory: free.memory - pod.spec.size.memory,
        })
    }

    /// Sends a listing, and from then on every change. Any earlier watch ends.
    pub(super) fn watch(&mut self, session: Session, clock: &mut Clock, conditions: &Conditions) {
        let sent_until = self.down_until;
        self.watch = Some(Watch {
            session,
            sent_until,
        });
        let nodes =
            (self.present_nodes()).map(|(name, node)| Update::Node(name.clone(), node.size));
        let pods = (self.pods.iter()).map(|(id, pod)| Update::Pod(*id, pod.clone()));
        let listing = Update::Listing(pods.chain(nodes).collect());
        self.publish(listing, clock, conditions);
    }

    fn publish(&mut self, update: Update, clock: &mut Clock, conditions: &Conditions) {
        (self.version, self.last_change) = (self.version + 1, clock.now);
        if let Some(watch) = &mut self.watch {
            watch.sent_until = conditions.arrival(clock, watch.sent_until);
            let event = Event::Watch(watch.session, self.version, update);
            clock.at(watch.sent_until, event);
        }
    }

    fn put_pod(&mut self, id: PodId, pod: Pod, clock: &mut Clock, conditions: &Conditions) {
        self.pods.insert(id, pod.clone());
        self.publish(Update::Pod(id, pod), clock, conditions);
    }

    pub(super) fn go_down(&mut self, until: Timestamp, clock: &mut Clock, conditions: &Conditions) {
        self.down_until = self.down_until.max(until);
        self.publish(Update::Reachable(false), clock, conditions);
        if let Some(watch) = &mut self.watch {
            watch.sent_until = watch.sent_until.max(until);
        }
        self.publish(Update::Reachable(true), clock, conditions);
    }

    pub(super) fn put_node(
        &mut self,
        name: Arc<str>,
        size: Size,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let is_present = true;
        self.nodes.insert(name.clone(), Node { size, is_present });
        self.publish(Update::Node(name, size), clock, conditions);
    }

    /// Its pods stay until [`Self::run_controllers`] notices them.
    pub(super) fn remove_node(
        &mut self,
        name: Arc<str>,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        if let Some(node) = self.nodes.get_mut(&name) {
            node.is_present = false;
            self.publish(Update::NodeGone(name), clock, conditions);
        }
    }

    /// With a node, it is another scheduler's, which binds it only if it fits.
    pub(super) fn create_pod(
        &mut self,
        spec: Spec,
        node: Option<Arc<str>>,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        if (node.as_ref()).is_some_and(|node| self.free(node, |_| true).copies_of(spec.size) == 0) {
            return;
        }
        let version = self.version + 1;
        let pod = Pod {
            spec,
            created: clock.now,
            bound: node.map(|node| Bound {
                node,
                by: None,
                version,
            }),
            ends: None,
        };
        self.put_pod(PodId(version), pod, clock, conditions);
    }

    /// A pod that runs takes time to stop, and now and then far more than its grace period.
    pub(super) fn delete_pod(&mut self, id: PodId, clock: &mut Clock, conditions: &Conditions) {
        let Some(mut pod) = self.pods.get(&id).filter(|pod| pod.ends.is_none()).cloned() else {
            return;
        };
        if pod.bound.is_none() {
            return self.remove_pod(id, clock, conditions);
        }
        pod.ends = Some(clock.now + GRACE_PERIOD);
        self.put_pod(id, pod, clock, conditions);
        let is_stuck = conditions.has_faults && clock.one_in(6);
        clock.soon(if is_stuck { 90_000 } else { 10_000 }, Event::PodGone(id));
    }

    pub(super) fn remove_pod(&mut self, id: PodId, clock: &mut Clock, conditions: &Conditions) {
        let was_present = self.pods.remove(&id).is_some();
        if was_present && !(conditions.has(Flaw::WatchesMissDeletions) && clock.one_in(3)) {
            self.publish(Update::PodGone(id), clock, conditions);
        }
    }

    /// Says whether the pod was there to be bound. Like Kubernetes, it does not look at the node.
    ///
    /// The node must hold all that the leader behind the binding has put there or been told of. What
    /// another scheduler or another leader has bound meanwhile is beyond that leader's control.
    pub(super) fn bind(
        &mut self,
        binding: Binding,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Result<bool, Violation> {
        let (id, node) = (binding.pod, &binding.node);
        let is_known = |pod: &Pod| {
            (pod.bound.as_ref()).is_some_and(|bound| {
                bound.by == Some(binding.session) || bound.version <= binding.seen
            })
        };
        let Some(mut pod) = self.pods.get(&id).cloned() else {
            return Ok(false);
        };
        ensure!(AtMostOnce, !is_known(&pod), "pod {} is bound twice", id.0);
        if pod.bound.is_some() {
            return Ok(false);
        }
        self.check_room(id, node, is_known)?;
        pod.bound = Some(Bound {
            node: node.clone(),
            by: Some(binding.session),
            version: self.version + 1,
        });
        self.put_pod(id, pod, clock, conditions);
        Ok(true)
    }

    fn check_room(&self, id: PodId, node: &str, counts: impl Fn(&Pod) -> bool) -> Checked {
        let (free, size) = (self.free(node, counts), self.pods[&id].spec.size);
        ensure!(
            Capacity,
            free.copies_of(size) > 0,
            "pod {} of {size:?} is bound to {node}, which really has {free:?} left",
            id.0
        );
        Ok(())
    }

    /// Keeps each workload at its number of replicas, and in time removes the pods of vanished nodes.
    pub(super) fn run_controllers(&mut self, clock: &mut Clock, conditions: &Conditions) {
        let (mut missing, mut surplus) = (Vec::new(), Vec::new());
        for (number, workload) in &self.workloads {
            let pods = self.pods.iter();
            let own =
                pods.filter(|(_, pod)| pod.spec.workload == Some(*number) && pod.ends.is_none());
            let lacking = workload.replicas.saturating_sub(own.clone().count());
            missing.extend(std::iter::repeat_n(workload.spec, lacking));
            surplus.extend(own.skip(workload.replicas).map(|(id, _)| *id));
        }
        for spec in missing {
            self.create_pod(spec, None, clock, conditions);
        }
        for id in surplus {
            self.delete_pod(id, clock, conditions);
        }
        for (id, pod) in &self.pods {
            let node = pod.bound.as_ref().map(|bound| &self.nodes[&bound.node]);
            if node.is_some_and(|node| !node.is_present) {
                clock.soon(40_000, Event::PodGone(*id));
            }
        }
    }
}

//! A simulated Kubernetes cluster, whose pods the real planner places in the same queues as jobs.

mod api_server;
mod binder;
mod flaws;
mod judge;

use std::sync::Arc;

use muster_model::external::{Change, Decision, Status};
use muster_model::time::Timestamp;
use muster_state::{Command, State};

use self::api_server::{ApiServer, Binding, PodId, Size, Spec, Update, Version, Workload};
use self::binder::Binder;
use super::clock::Clock;
use super::conditions::Conditions;
use super::leader::Leader;
use super::users::QUEUES;
use super::violation::Checked;
use super::{Flaw, Tally};

pub(super) const POOL: &str = "k8s";
const WORKLOADS: usize = 5;

/// Numbers the leaders that have listed the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Session(u64);

#[derive(Debug)]
pub(super) enum Event {
    /// A user or a fault is about to cause one of the next events.
    Disturb,
    Scale(Spec, usize),
    NodeJoins(Arc<str>, Size),
    NodeVanishes(Arc<str>),
    OtherSchedulerBinds(Spec, Arc<str>),
    Outage,
    Delete(PodId),
    PodGone(PodId),
    Bind(Binding),
    // The rest are for one leader's binder.
    List(Session),
    Watch(Session, Version, Update),
    /// With how much of the watch the planner had been given.
    Decided(Session, Version, Vec<Decision>),
    Refused(Session, PodId),
    Retry(Session, PodId),
}

pub(super) struct Kubernetes {
    api: ApiServer,
    /// The latest leader's.
    binder: Option<Binder>,
    /// When the last decisions that the planner sent reach the binder.
    decided_until: Timestamp,
    has_queues: bool,
    pub(super) tally: Tally,
}

fn random_size(choices: &[i64], clock: &mut Clock) -> Size {
    Size {
        cpu: clock.pick(choices),
        memory: clock.pick(choices),
    }
}

impl Kubernetes {
    pub(super) fn new(has_queues: bool, clock: &mut Clock) -> Self {
        for number in 0..2 + clock.below(2) {
            let size = random_size(&[1000, 1500, 2500], clock);
            clock.soon(1000, Event::NodeJoins(format!("k{number}").into(), size));
        }
        clock.soon(5000, Event::Disturb);
        Self {
            api: ApiServer::new(),
            binder: None,
            decided_until: clock.now,
            has_queues,
            tally: Tally::default(),
        }
    }

    pub(super) fn add_spare_node(&self, clock: &mut Clock) {
        let (cpu, memory) = (100_000, 100_000);
        clock.soon(1000, Event::NodeJoins("spare".into(), Size { cpu, memory }));
    }

    pub(super) fn last_change(&self) -> Timestamp {
        self.api.last_change
    }

    /// See [`Binder::capped_cpu`].
    pub(super) fn capped_cpu(&self) -> i64 {
        self.binder.as_ref().map_or(0, Binder::capped_cpu)
    }

    /// A new leader knows only the stored checkpoint until it has listed the cluster.
    pub(super) fn follow(
        &mut self,
        leader: &mut Leader,
        state: &Arc<State>,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        let session = Session(self.binder.as_ref().map_or(0, |old| old.session.0 + 1));
        let offset = leader.offset;
        let planner = leader.planner(state);
        self.binder = Some(Binder::new(session, state, planner, offset));
        if conditions.has(Flaw::LeadersIgnoreCheckpoints) {
            planner.drop_checkpoint(POOL);
        }
        let delay = clock.pick(&[100, 3000, 30_000]);
        clock.soon(delay, Event::List(session));
    }

    /// Runs the cluster's controllers, and stores the pool's checkpoint if that has changed.
    pub(super) fn tick(
        &mut self,
        leader: Option<&mut Leader>,
        state: &Arc<State>,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        if self.api.down_until <= clock.now {
            self.api.run_controllers(clock, conditions);
        }
        if let Some(leader) = leader
            && let Some(present) = leader.planner(state).checkpoint(POOL)
            && state
                .checkpoint(POOL)
                .is_none_or(|stored| **stored != present)
        {
            let (pool, checkpoint) = (POOL.to_owned(), Some(Arc::new(present)));
            leader.request(Command::RecordCheckpoint { pool, checkpoint }, state, clock);
        }
    }

    pub(super) fn handle(
        &mut self,
        event: Event,
        leader: Option<&mut Leader>,
        state: &Arc<State>,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        let api = &mut self.api;
        match event {
            Event::Disturb if conditions.has_faults => {
                clock.soon(9000, Event::Disturb);
                let event = self.random_event(clock);
                clock.soon(10, event);
            }
            Event::Disturb => {}
            Event::Scale(spec, replicas) => {
                let workload = spec
                    .workload
                    .map(|number| (number, Workload { spec, replicas }));
                api.workloads.extend(workload);
            }
            Event::NodeJoins(name, size) => api.put_node(name, size, clock, conditions),
            Event::NodeVanishes(name) => {
                clock.soon(
                    90_000,
                    Event::NodeJoins(name.clone(), api.nodes[&name].size),
                );
                api.remove_node(name, clock, conditions);
            }
            Event::OtherSchedulerBinds(spec, node) => {
                api.create_pod(spec, Some(node), clock, conditions)
            }
            Event::Outage => api.go_down(clock.within(20_000), clock, conditions),
            Event::Delete(pod) => api.delete_pod(pod, clock, conditions),
            Event::PodGone(pod) => api.remove_pod(pod, clock, conditions),
            Event::Bind(binding) => self.bind(binding, clock, conditions)?,
            Event::List(session)
            | Event::Watch(session, ..)
            | Event::Decided(session, ..)
            | Event::Refused(session, _)
            | Event::Retry(session, _) => {
                let is_current = self
                    .binder
                    .as_ref()
                    .is_some_and(|binder| binder.session == session);
                if let Some(leader) = leader.filter(|_| is_current) {
                    let changes = self.run_binder(event, clock, conditions);
                    if !changes.is_empty() {
                        leader.tell_planner(POOL, changes, state, clock);
                        self.forward_decisions(state, clock, conditions)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn random_event(&self, clock: &mut Clock) -> Event {
        let nodes: Vec<_> = self.api.nodes.keys().collect();
        let pods: Vec<_> = self.api.pods.keys().copied().collect();
        let size = random_size(&[200, 400, 700], clock);
        let foreign = Spec {
            workload: None,
            queue: None,
            size,
            priority: 0,
            gang: None,
        };
        match clock.below(16) {
            0 | 1 if !pods.is_empty() => Event::PodGone(clock.pick(&pods)),
            2 if !pods.is_empty() => Event::Delete(clock.pick(&pods)),
            3 if !nodes.is_empty() => Event::NodeVanishes(clock.pick(&nodes).clone()),
            4 if !nodes.is_empty() => {
                Event::OtherSchedulerBinds(foreign, clock.pick(&nodes).clone())
            }
            5 => Event::Outage,
            _ => {
                let number = clock.below(WORKLOADS);
                let new = Spec {
                    workload: Some(number),
                    queue: Some(clock.pick(&QUEUES)).filter(|_| self.has_queues),
                    priority: clock.pick(&[10, 30, 50, 80]),
                    gang: (number < 2).then(|| 2 + clock.below(2)),
                    size,
                };
                let spec = self
                    .api
                    .workloads
                    .get(&number)
                    .map_or(new, |known| known.spec);
                let replicas = match clock.one_in(5) {
                    true => 0,
                    false => spec.gang.unwrap_or(1) + clock.below(3),
                };
                Event::Scale(spec, replicas)
            }
        }
    }

    fn bind(&mut self, binding: Binding, clock: &mut Clock, conditions: &Conditions) -> Checked {
        if clock.now < self.api.down_until || (conditions.has_faults && clock.one_in(8)) {
            self.tally.refused_bindings += 1;
            clock.soon(2000, Event::Refused(binding.session, binding.pod));
        } else if self.api.bind(binding, clock, conditions)? {
            self.tally.bound_pods += 1;
        }
        Ok(())
    }

    /// Returns what the planner has to be told.
    fn run_binder(
        &mut self,
        event: Event,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Vec<Change> {
        let Some(binder) = &mut self.binder else {
            return Vec::new();
        };
        match event {
            Event::List(session) => self.api.watch(session, clock, conditions),
            Event::Watch(_, version, update) => {
                binder.seen = version;
                let is_listing = matches!(update, Update::Listing(_));
                let mut changes = binder.translate(update);
                if let Some(flaw) = conditions.flaw {
                    changes.retain_mut(|change| flaws::distort(flaw, change, is_listing));
                }
                return changes;
            }
            Event::Decided(session, seen, decisions) => {
                for decision in decisions {
                    self.carry_out(decision, session, seen, clock, conditions);
                }
            }
            Event::Refused(session, pod) if binder.is_unbound(pod) => {
                clock.soon(2000, Event::Retry(session, pod));
                return binder.undo_placement(pod);
            }
            Event::Retry(_, pod) if !conditions.has(Flaw::BindersNeverRetry) => {
                return Vec::from_iter(binder.describe(pod, Status::Waiting));
            }
            _ => {}
        }
        Vec::new()
    }

    /// A request that has been sent arrives, whatever becomes of its leader.
    fn carry_out(
        &mut self,
        decision: Decision,
        session: Session,
        seen: Version,
        clock: &mut Clock,
        conditions: &Conditions,
    ) {
        match decision {
            Decision::Placed { task, node } => {
                let pod = PodId(task.0);
                if !self
                    .binder
                    .as_ref()
                    .is_some_and(|binder| binder.knows_node(&node))
                {
                    return clock.soon(1, Event::Refused(session, pod));
                }
                let arrival = conditions.arrival(clock, clock.now);
                clock.at(
                    arrival,
                    Event::Bind(Binding {
                        pod,
                        node,
                        session,
                        seen,
                    }),
                );
                if conditions.has(Flaw::BindersGiveUpOnLateBindings) {
                    clock.soon(2000, Event::Refused(session, pod));
                }
            }
            Decision::Evict { task, .. } => {
                self.tally.evicted_pods += 1;
                let arrival = conditions.arrival(clock, self.api.down_until);
                clock.at(arrival, Event::Delete(PodId(task.0)));
            }
            _ => {}
        }
    }

    /// To be called whenever the planner has run. Its decisions cross changes on their way to the binder.
    pub(super) fn forward_decisions(
        &mut self,
        state: &State,
        clock: &mut Clock,
        conditions: &Conditions,
    ) -> Checked {
        if let Some(binder) = &mut self.binder {
            let decisions = binder.take_decisions(state, conditions)?;
            if !decisions.is_empty() {
                self.decided_until = clock.within(50).max(self.decided_until);
                let event = Event::Decided(binder.session, binder.seen, decisions);
                clock.at(self.decided_until, event);
            }
        }
        Ok(())
    }

    pub(super) fn check_at_rest(&self, state: &State, has_room: bool) -> Checked {
        judge::checkpoint_matches_the_cluster(&self.api, state)?;
        match has_room {
            true => judge::every_pod_is_bound(&self.api),
            false => judge::all_that_fits_is_bound(&self.api, state),
        }
    }

    pub(super) fn describe(&self) -> Vec<String> {
        let nodes = self.api.present_nodes();
        let nodes = nodes.map(|(name, node)| format!("{name}: {:?}", node.size));
        let pods = (self.api.pods.iter()).map(|(id, pod)| format!("pod {}: {pod:?}", id.0));
        nodes.chain(pods).collect()
    }
}

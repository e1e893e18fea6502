//! What to commit and what to ask of Kubernetes for one dispatch, given its pods. It does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use muster_backend::store::{Changes, Due, Interruption};
use muster_model::allocation::{Allocation, Report};
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::job::Task;
use muster_model::metrics::Metrics;
use muster_model::time::{Span, Timestamp};
use muster_state::State;

use super::pod::JobPod;
use super::quotas::{Concession, OVER_QUOTA, QuotaRefusal, spent_pods};
use super::reports::{self, Fate, News, Role, exit_code};
use super::requests::{PodRef, Request};
use crate::job_pods::{
    NOT_BEFORE_NOTE, RESTARTS_NOTE, UIDS_NOTE, YIELDS_NOTE, pod_name, restarts_of,
};

/// How long a container may fail to start, as for an image that cannot be pulled, before its task has failed.
const PATIENCE: Span = Span::minutes(2);
const QUOTA_PAUSE: Span = Span::seconds(5);

/// What the leader remembers of one dispatch.
#[derive(Default)]
pub(super) struct Memory {
    /// By name.
    pub(super) pods: BTreeMap<String, JobPod>,
    /// The uids of the pods that the API server has said are gone.
    pub(super) gone: HashSet<String>,
    /// Since when each pod's containers have failed to start.
    troubled: HashMap<String, Timestamp>,
    /// Why its pods could not be made, and whether that is for good.
    pub(super) refusal: Option<(String, bool)>,
    pub(super) quota_refusal: Option<QuotaRefusal>,
    /// Why the last step's requests failed.
    pub(super) failure: Option<String>,
    /// After a ResourceQuota has refused a gang: when its pods are made again.
    paused_until: Option<Timestamp>,
    pub(super) is_cleared: bool,
}

/// The changes are committed first.
#[derive(Default)]
pub(super) struct Step {
    pub(super) changes: Changes,
    pub(super) requests: Vec<Request>,
    /// Its pods are to be made.
    pub(super) creates: bool,
}

impl Step {
    pub(super) fn has_changes(&self) -> bool {
        let Changes {
            records,
            member_interruptions,
            reports,
            closed,
            ..
        } = &self.changes;
        !(records.is_empty()
            && member_interruptions.is_empty()
            && reports.is_empty()
            && closed.is_empty())
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_changes() && self.requests.is_empty() && !self.creates
    }
}

pub(super) fn roles(tasks: &[Task]) -> impl Iterator<Item = Role<'_>> {
    tasks.iter().map(|task| Role {
        name: &task.name,
        is_sidecar: task.is_sidecar(),
    })
}

pub(super) fn next(
    record: &Dispatch,
    (due, concession): (Due, Option<Concession>),
    memory: &mut Memory,
    state: &State,
    now: Timestamp,
) -> Step {
    let mut planner = Planner {
        record,
        due,
        concession,
        state,
        now,
        new: record.clone(),
        step: Step::default(),
    };
    match due {
        Due::CleanUp if memory.pods.is_empty() && memory.is_cleared => {
            planner.step.changes.closed.push(record.id)
        }
        Due::CleanUp => planner.step.requests.push(Request::Clear),
        Due::Keep => {}
        _ => planner.follow(memory),
    }
    if concession == Some(Concession::DropEndedPods) {
        (planner.step.requests)
            .extend(spent_pods(record, memory).map(|pod| Request::Delete(pod.into())));
    }
    planner.release(memory);
    if planner.new != *record {
        planner.step.changes.records.push(planner.new);
    }
    planner.step
}

/// For pods that the state has not taken back. One that still has its gate was made by a leader that had been replaced, and
/// can never run. Any other stays.
pub(super) fn without_record(memory: &Memory) -> Step {
    let requests = memory.pods.values().filter_map(|pod| match pod.is_deleted {
        false => pod.is_gated.then(|| Request::Delete(pod.into())),
        true => (pod.has_finalizer && pod.end.is_some()).then(|| Request::Release(pod.into())),
    });
    Step {
        requests: requests.collect(),
        ..Step::default()
    }
}

struct Planner<'a> {
    record: &'a Dispatch,
    due: Due,
    concession: Option<Concession>,
    state: &'a State,
    now: Timestamp,
    new: Dispatch,
    step: Step,
}

impl<'a> Planner<'a> {
    fn members(&self) -> impl Iterator<Item = Option<&'a Arc<Allocation>>> + use<'a> {
        let state = self.state;
        self.record
            .allocations
            .iter()
            .map(|id| state.allocations().get(*id))
    }

    fn yields(&self) -> bool {
        self.new.notes.contains_key(YIELDS_NOTE)
    }

    fn is_paused(&self, memory: &Memory) -> bool {
        memory.paused_until.is_some_and(|until| until > self.now)
    }

    /// Lets go of the pods whose ends are committed, and deletes any that is not its allocation's and never ran.
    fn release(&mut self, memory: &Memory) {
        let uids = self.record.notes.get(UIDS_NOTE);
        for pod in memory.pods.values() {
            let member = self.state.allocations().get(pod.allocation);
            let is_past = member.is_none_or(|member| member.has_ended())
                || pod.restarts < restarts_of(self.record);
            // Two gangs that are half made could otherwise keep each other under a ResourceQuota for ever.
            let is_given_up = uids.is_none() && (pod.is_deleted || self.is_paused(memory));
            let is_stray = pod.is_gated
                && (is_past || is_given_up || uids.is_some_and(|uids| !uids.contains(&pod.uid)));
            if is_stray && !pod.is_deleted {
                self.step.requests.push(Request::Delete(pod.into()));
            } else if pod.has_finalizer && (is_past || is_stray) && pod.end.is_some() {
                // A deleted pod's Secret goes with it, and its name may soon be another's.
                (self.step.requests)
                    .extend((!pod.is_deleted).then(|| Request::DeleteSecrets(pod.into())));
                self.step.requests.push(Request::Release(pod.into()));
            }
        }
    }

    fn follow(&mut self, memory: &mut Memory) {
        let Some(uids) = self.record.notes.get(UIDS_NOTE) else {
            return self.await_pods(memory);
        };
        let is_hopeless = |pod: &JobPod| pod.why_unplaced.contains(Metrics::NEVER_FITS);
        if self.concession == Some(Concession::YieldIfHopeless)
            && memory.pods.values().all(|pod| pod.node.is_none())
            && memory.pods.values().any(is_hopeless)
        {
            self.new.notes.insert(YIELDS_NOTE.into(), String::new());
        }
        let (mut pods, mut is_over) = (Vec::new(), true);
        for ((id, member), uid) in self
            .record
            .allocations
            .iter()
            .zip(self.members())
            .zip(uids.split(' '))
        {
            let name = pod_name(&self.record.job, *id, restarts_of(self.record));
            let pod = memory.pods.get(&name).filter(|pod| pod.uid == uid);
            pods.push(pod);
            let member = member.filter(|member| !member.has_ended());
            is_over &= match (pod, member) {
                (None, None) => true,
                (None, Some(member)) if memory.gone.contains(uid) => self.end(
                    member,
                    None,
                    Fate::Interrupted(Interruption::Lost, "its pod has gone".into()),
                ),
                // The watch may be behind.
                (None, Some(_)) => {
                    self.step.requests.push(Request::Inquire(PodRef {
                        name,
                        uid: uid.into(),
                    }));
                    false
                }
                (Some(pod), member) => match (Fate::of(pod), member) {
                    (Some(fate), Some(member)) => self.end(member, Some(pod), fate),
                    (Some(_), None) => true,
                    (None, member) => {
                        self.tend(member, pod, &mut memory.troubled);
                        false
                    }
                },
            };
        }
        if self.new.notes.contains_key(UIDS_NOTE) {
            self.describe(&pods, is_over, memory.failure.as_deref());
            self.introduce(&pods);
        }
    }

    /// For a record whose present pods have not been made, or not as far as the state knows.
    fn await_pods(&mut self, memory: &mut Memory) {
        let members: Vec<_> = self
            .members()
            .flatten()
            .filter(|member| !member.has_ended())
            .collect();
        if self.due == Due::Withdraw
            && restarts_of(self.record) == 0
            && memory.pods.values().all(|pod| pod.is_gated)
        {
            // It is cancelled like any other once this is committed.
            let stops = members
                .iter()
                .map(|member| (member.id(), Interruption::Withdrawn));
            return self.step.changes.member_interruptions.extend(stops);
        }
        let fate = match &memory.refusal {
            _ if matches!(self.due, Due::Cancel { .. }) => Some(Fate::Stopped),
            Some((why, true)) => Some(Fate::Failed(why.clone())),
            _ => None,
        };
        if let Some(fate) = fate {
            // After a restore there may be pods that run.
            let mut running = memory
                .pods
                .values()
                .filter(|pod| !pod.is_gated && pod.end.is_none())
                .peekable();
            if running.peek().is_some() {
                return (self.step.requests).extend(running.map(|pod| Request::Delete(pod.into())));
            }
            members
                .iter()
                .for_each(|member| self.report(member, None, &News::Ended(&fate)));
            self.new.status = match fate {
                Fate::Failed(why) => format!("its pod could not be made: {why}"),
                _ => "stopped before its pod was made".into(),
            };
            self.new.phase = Phase::Ended;
            return;
        }
        let is_held = self.concession == Some(Concession::HoldBack);
        let held = is_held
            .then_some("no node can take it, and other jobs wait for room under a ResourceQuota");
        if let Some(why) = held.or(memory.refusal.as_ref().map(|(why, _)| why.as_str())) {
            self.new.status = format!("its pod cannot be made yet: {why}");
            let status = self.new.status.clone();
            members
                .iter()
                .for_each(|member| self.report(member, None, &News::Ongoing(Some(&status))));
        }
        let is_over_quota =
            (memory.refusal.as_ref()).is_some_and(|(why, _)| why.contains(OVER_QUOTA));
        if is_over_quota && self.record.allocations.len() > 1 && !self.is_paused(memory) {
            memory.refusal = None;
            // By chance, so that two gangs do not keep meeting.
            memory.paused_until =
                Some(self.now + Span(rand::random_range(QUOTA_PAUSE.0..2 * QUOTA_PAUSE.0)));
        }
        if self.is_paused(memory) || is_held {
            return;
        }
        let not_before = self
            .record
            .notes
            .get(NOT_BEFORE_NOTE)
            .and_then(|text| text.parse().ok());
        self.step.creates = not_before.is_none_or(|time| Timestamp(time) <= self.now);
    }

    fn report(&mut self, member: &Allocation, pod: Option<&JobPod>, news: &News<'_>) {
        let old = member.progress();
        let last = (member.id(), old.status, &old.tasks);
        let new: Report = reports::report(
            last,
            roles(&member.group().tasks),
            (pod, news),
            (member.create_time, self.now),
        );
        if (new.status, &new.tasks) != (old.status, &old.tasks) {
            self.step.changes.reports.push(new);
        }
    }

    /// Says whether that was the allocation's last pod.
    fn end(&mut self, member: &Allocation, pod: Option<&JobPod>, fate: Fate) -> bool {
        let is_unplaced = pod.is_some_and(|pod| pod.node.is_none());
        let fate = match fate {
            Fate::Interrupted(..) if !member.is_wanted() => Fate::Stopped,
            Fate::Interrupted(Interruption::Cancelled, _) if self.record.overdue && is_unplaced => {
                Fate::Interrupted(
                    Interruption::Withdrawn,
                    "it moves to its job's other pool".into(),
                )
            }
            Fate::Interrupted(Interruption::Cancelled, _) if self.yields() && is_unplaced => {
                Fate::Interrupted(
                    Interruption::Preempted,
                    "its pod fits on no node, and has made room under a ResourceQuota".into(),
                )
            }
            // It was stopped in a history that a restore has undone.
            Fate::Stopped if member.is_wanted() => {
                Fate::Interrupted(Interruption::Preempted, "its pod was stopped".into())
            }
            other => other,
        };
        if let Some(delay) = pod.and_then(|pod| self.restart_delay(member, pod, &fate)) {
            self.report(member, pod, &News::Restart(delay));
            self.new.notes = [
                (
                    RESTARTS_NOTE.into(),
                    (restarts_of(self.record) + 1).to_string(),
                ),
                (NOT_BEFORE_NOTE.into(), (self.now + delay).0.to_string()),
            ]
            .into();
            (self.new.phase, self.new.status) = (
                Phase::Submitting,
                "its pod has failed, and another is about to follow".into(),
            );
            return false;
        }
        if let Fate::Interrupted(interruption, _) = &fate {
            (self.step.changes.member_interruptions).push((member.id(), *interruption));
        }
        self.report(member, pod, &News::Ended(&fate));
        true
    }

    /// Set if a task has failed whose `restart` block has an attempt left. A gang's addresses would not hold.
    fn restart_delay(&self, member: &Allocation, pod: &JobPod, fate: &Fate) -> Option<Span> {
        let may_restart = matches!(fate, Fate::Failed(_))
            && member.is_wanted()
            && !member.is_orphan()
            && member.template.roster.is_none();
        let policy = failed_task(member, pod).filter(|_| may_restart)?.restart();
        (pod.restarts < policy.attempts().into()).then(|| policy.delay())
    }

    /// For a pod that has not ended. Without a `member`, its allocation has.
    fn tend(
        &mut self,
        member: Option<&Arc<Allocation>>,
        pod: &JobPod,
        troubled: &mut HashMap<String, Timestamp>,
    ) {
        let trouble = pod.trouble();
        let since = match trouble {
            Some(_) => Some(*troubled.entry(pod.uid.clone()).or_insert(self.now)),
            None if pod.has_started() => troubled.remove(&pod.uid),
            None => None,
        };
        let is_final = |(_, is_hopeless): &(String, bool)| {
            *is_hopeless || since.is_some_and(|since| since + PATIENCE <= self.now)
        };
        let verdict = (trouble.clone().filter(is_final).map(|(why, _)| why))
            .or_else(|| verdict(member?, pod));
        let is_wanted = member.is_some_and(|member| member.is_wanted());
        let is_overdue = member.is_none_or(|member| member.progress().transition.kill);
        let priority = self.state.job(&self.record.job).map(|job| job.priority());
        let request = match () {
            () if pod.is_deleted => None,
            // A pod that has run is ended by its kubelet and stays, since its log would go with it.
            () if pod.is_stopped => {
                (is_overdue || !pod.has_started()).then(|| Request::Delete(pod.into()))
            }
            () if !is_wanted && pod.node.is_none() => {
                Some(Request::DeleteUnchanged(pod.into(), pod.version.clone()))
            }
            () if !is_wanted => Some(Request::Stop(pod.into(), pod.version.clone(), None)),
            () if verdict.is_some() => {
                Some(Request::Stop(pod.into(), pod.version.clone(), verdict))
            }
            () if (self.due == Due::Withdraw || self.yields()) && pod.node.is_none() => {
                Some(Request::DeleteUnchanged(pod.into(), pod.version.clone()))
            }
            () if pod.is_gated => Some(Request::LiftGate(pod.into())),
            () => priority
                .filter(|own| pod.priority != Some(*own))
                .map(|own| Request::SetPriority(pod.into(), own)),
        };
        self.step.requests.extend(request);
        let why = match (&pod.node, trouble) {
            (Some(node), Some((why, _))) => Some(format!("it cannot start on {node}: {why}")),
            (None, _) if !pod.why_unplaced.is_empty() => {
                Some(format!("its pod waits: {}", pod.why_unplaced))
            }
            _ => None,
        };
        if let Some(member) = member {
            self.report(member, Some(pod), &News::Ongoing(why.as_deref()));
        }
    }

    /// `pods` are by rank.
    fn describe(&mut self, pods: &[Option<&JobPod>], is_over: bool, failure: Option<&str>) {
        let (new, present) = (&mut self.new, || pods.iter().flatten());
        let started = (0..)
            .zip(pods)
            .filter(|(_, pod)| pod.is_some_and(JobPod::has_started));
        new.started.extend(started.map(|(rank, _)| rank));
        if let Some(nodes) = pods
            .iter()
            .map(|pod| pod.as_ref()?.node.clone())
            .collect::<Option<Vec<_>>>()
        {
            new.machines = nodes;
        }
        let unplaced = present().find(|pod| pod.node.is_none());
        let trouble = present().find_map(|pod| pod.trouble()).map(|(why, _)| why);
        let (phase, detail) = match unplaced {
            _ if is_over => (Phase::Ended, None),
            _ if matches!(self.due, Due::Cancel { .. }) => (Phase::Stopping, None),
            _ if present().count() < pods.len() => return,
            Some(pod) if present().all(|pod| pod.node.is_none()) => {
                (Phase::Queued, Some(pod.why_unplaced.clone()))
            }
            _ if present().all(|pod| pod.has_started()) => (Phase::Running, None),
            _ => (Phase::Starting, trouble.or(failure.map(String::from))),
        };
        let name = pod_name(&new.job, new.id, restarts_of(new));
        let others = if pods.len() > 1 {
            format!(" and {} more", pods.len() - 1)
        } else {
            String::new()
        };
        let detail = detail
            .filter(|text| !text.is_empty())
            .map(|text| format!(": {text}"))
            .unwrap_or_default();
        (new.phase, new.status) = (
            phase,
            format!("{phase} as pod {}/{name}{others}{detail}", new.directory),
        );
    }

    /// Tells a gang's pods each other's addresses, once all have one. Their containers wait for that.
    fn introduce(&mut self, pods: &[Option<&JobPod>]) {
        let is_gang = self
            .members()
            .flatten()
            .any(|member| member.template.roster.is_some());
        let untold: Vec<_> = pods
            .iter()
            .flatten()
            .filter(|pod| !pod.has_peers && pod.end.is_none())
            .collect();
        let addresses = pods
            .iter()
            .map(|pod| pod.as_ref()?.address.clone())
            .collect::<Option<_>>();
        if let (Some(addresses), Some(Some(first))) = (addresses, pods.first())
            && is_gang
            && self.due == Due::Follow
            && !untold.is_empty()
        {
            let untold = untold.into_iter().map(|pod| PodRef::from(*pod)).collect();
            (self.step.requests).push(Request::Introduce {
                addresses,
                owner: (*first).into(),
                untold,
            });
        }
    }
}

fn failed_task<'a>(member: &'a Allocation, pod: &JobPod) -> Option<&'a Task> {
    let code = |task: &Task| exit_code(pod.container(&task.name)?);
    (member.group().tasks.iter())
        .find(|task| !task.is_sidecar() && code(task).is_some_and(|code| code != 0))
}

/// Why a pod's other containers are to be stopped: a task has failed, or with an empty text its leader has succeeded.
fn verdict(member: &Allocation, pod: &JobPod) -> Option<String> {
    let main = || {
        member
            .group()
            .tasks
            .iter()
            .filter(|task| task.hook().is_none())
    };
    let code = |task: &Task| exit_code(pod.container(&task.name)?);
    main().find(|task| code(task).is_none())?;
    // The kubelet would restart a sidecar for ever.
    let mut sidecars = member.group().tasks.iter().filter(|task| task.is_sidecar());
    if let Some(task) = sidecars.find(|task| pod.relapses(&task.name) > task.restart().attempts()) {
        return Some(format!("task {:?} keeps failing", task.name));
    }
    let failed = main().find_map(|task| Some((task, code(task).filter(|code| *code != 0)?)));
    let failure = failed.map(|(task, code)| format!("task {:?} exited with {code}", task.name));
    failure.or_else(|| {
        main()
            .any(|task| task.leader && code(task).is_some())
            .then(String::new)
    })
}

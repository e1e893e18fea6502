//! One future: a state, its planner, and nodes that do at once what they are told.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::allocation::{Allocation, ClientStatus, Health, Report, StopReason};
use muster_model::id::AllocId;
use muster_model::job::JobType;
use muster_model::node::NodeStatus;
use muster_model::task_state::{TaskPhase, TaskState};
use muster_model::time::{Span, Timestamp};
use muster_state::{Change, Command, Delta, Entry, Refusal, State};

use super::Fork;
use super::fates::{Fates, Whose};
use super::pods::PodSystem;
use crate::{Planner, upkeep};

/// No real planner has it, so the ids that it draws are new.
const SEED: [u8; 32] = [0xfe; 32];

pub(super) struct World {
    state: Arc<State>,
    planner: Planner,
    term: u64,
    now: Timestamp,
    pools: Vec<PodSystem>,
    /// The allocations whose nodes may have something to report.
    unsettled: BTreeSet<AllocId>,
    next_event: Option<Timestamp>,
    fates: Fates,
}

fn whose(allocation: &Allocation) -> Whose<'_> {
    let key = allocation.key();
    (
        key.namespace(),
        key.id(),
        allocation.template.membership.queue.as_str(),
    )
}

impl World {
    pub(super) fn new(fork: &Fork) -> Self {
        let (state, now) = (fork.state.clone(), fork.now);
        let mut planner = Planner::with_nodes(
            &state,
            fork.nodes.iter().filter_map(|id| state.node(*id)),
            fork.term,
            SEED,
        );
        (planner.engine.ledger.now, planner.engine.ledger.gpu_mix) = (now, fork.gpu_mix.clone());
        planner.warden.look_again();
        planner.jobs.waiting_since = fork.waiting_since.clone();
        let unended = state.allocations().range(..).filter(|it| !it.has_ended());
        let mut world = Self {
            unsettled: unended
                .filter(|it| report_of(&state, it, now).is_some() || it.progress().began.is_none())
                .map(|it| it.id())
                .collect(),
            pools: fork
                .pools
                .iter()
                .map(|listing| PodSystem::new(listing.clone(), &mut planner, now))
                .collect(),
            term: fork.term,
            next_event: Some(now),
            fates: Fates::default(),
            state,
            planner,
            now,
        };
        // A reservation goes to whoever asks first, so those that have one do.
        world
            .planner
            .take_up_waiting_jobs(|job| fork.holders.contains(job));
        while world.plan() {}
        world
            .planner
            .take_up_waiting_jobs(|job| !fork.holders.contains(job));
        world
    }

    pub(super) fn pool(&mut self, name: &str) -> Result<&mut PodSystem, Refusal> {
        (self.pools.iter_mut().find(|pool| pool.name() == name))
            .ok_or_else(|| Refusal::NotFound(format!("pool {name:?}")))
    }

    pub(super) fn apply(&mut self, command: Command) -> Result<(), Refusal> {
        let plan = match &command {
            Command::Plan(plan) => Some(plan.clone()),
            _ => None,
        };
        let (index, mut changes) = (self.state.index() + 1, Vec::new());
        let entry = Entry {
            time: self.state.clock().steady(self.now),
            seed: [index << 32, !index],
            command,
        };
        let result = Arc::make_mut(&mut self.state).apply(index, self.term, entry, &mut changes);
        (self.planner).observe(
            &self.state,
            &changes,
            plan.as_deref().map(|plan| (plan, result.as_ref().err())),
        );
        for change in &changes {
            if let Change::Allocation(delta) = change {
                self.note(delta);
            }
        }
        result.map(drop)
    }

    fn note(&mut self, delta: &Delta<Allocation>) {
        let Some(new) = delta.after() else { return };
        self.unsettled.insert(new.id());
        let Some(old) = delta
            .before()
            .filter(|_| self.state.partition(new.node()).is_none())
        else {
            return;
        };
        let is_displaced = |why: StopReason| {
            why.is_eviction()
                || matches!(
                    why,
                    StopReason::Lost | StopReason::Migrating | StopReason::Requeued
                )
        };
        if old.is_live() && new.progress().stop.is_some_and(is_displaced) {
            self.fates.note_eviction(whose(new), self.now);
        } else if old.progress().began.is_none() && new.progress().began.is_some() {
            self.fates.note_start(whose(new), self.now);
        }
    }

    pub(super) fn wake(&mut self) {
        self.next_event = Some(self.now);
    }

    pub(super) fn next_event(&self) -> Option<Timestamp> {
        self.next_event
    }

    /// Does all that is due by then. Says whether there was the time to.
    pub(super) fn run_at(&mut self, now: Timestamp, has_time: &dyn Fn() -> bool) -> bool {
        if self.next_event.is_none_or(|next| next > now) {
            return true;
        }
        self.now = now;
        let over = self
            .state
            .allocations()
            .deadlines()
            .take_while(|(at, _)| *at <= now);
        self.unsettled.extend(over.map(|(_, id)| id));
        while has_time() {
            if self.report() || self.plan() {
                continue;
            }
            let due = upkeep::due(&self.state, now);
            let applied = due
                .commands
                .into_iter()
                .filter_map(|command| self.apply(command).ok());
            if applied.count() == 0 {
                let all = [self.planner.next_deadline(), due.next]
                    .into_iter()
                    .chain(self.pools.iter().map(PodSystem::next_end));
                self.next_event = all
                    .flatten()
                    .min()
                    .map(|next| next.max(now + Span::millis(1)));
                return true;
            }
        }
        false
    }

    /// Says whether anything happened, as does the next.
    fn plan(&mut self) -> bool {
        let mut has_news = false;
        for pool in &mut self.pools {
            has_news |= pool.step(&mut self.planner, &mut self.fates, self.now);
        }
        match self.planner.next_plan(self.now) {
            // The planner makes a refused one anew.
            Some(plan) => drop(self.apply(Command::Plan(plan))),
            None => {
                return has_news
                    || self.planner.is_cut_short()
                    || self.pools.iter_mut().any(PodSystem::has_heard);
            }
        }
        true
    }

    fn report(&mut self) -> bool {
        let (state, now, mut reports) = (&self.state, self.now, Vec::new());
        self.unsettled.retain(|id| {
            let Some(allocation) = state.allocations().get(*id) else {
                return false;
            };
            reports.extend(
                report_of(state, allocation, now).map(|report| (allocation.node(), vec![report])),
            );
            allocation.is_live() && allocation.progress().began.is_none()
        });
        !reports.is_empty() && self.apply(Command::ReportAllocations(reports)).is_ok()
    }

    pub(super) fn into_fates(mut self) -> Fates {
        for record in self.state.jobs(..) {
            let (key, job) = (&record.key, record.job());
            let mut queued: u32 = record.summary.values().map(|counts| counts.queued).sum();
            // A rollout that finds no room fails at its deadline, and then asks for nothing. Its copies have not started all the same.
            if job.job_type() == JobType::Service && !job.stop() {
                let wanted: usize = job.groups.iter().map(|group| group.count() as usize).sum();
                let live = self
                    .state
                    .allocations()
                    .of_job(key)
                    .filter(|run| run.is_live())
                    .count();
                queued = queued.max(muster_engine::count_of(wanted.saturating_sub(live)));
            }
            self.fates.note_waiting(
                (key.namespace(), key.id(), record.membership.queue.as_str()),
                queued,
            );
        }
        self.pools
            .iter()
            .for_each(|pool| pool.note_waiting(&mut self.fates));
        self.fates
    }
}

/// What its node would say next, if anything. When another system starts its runs is not known.
fn report_of(state: &State, allocation: &Allocation, now: Timestamp) -> Option<Report> {
    let (progress, origin) = (allocation.progress(), allocation.origin());
    let node = state
        .node(allocation.node())
        .filter(|node| node.status == NodeStatus::Ready)?;
    let mut awaited = origin
        .waits_for
        .iter()
        .chain(&origin.previous)
        .filter_map(|id| state.allocations().get(*id));
    let lacks_verdict =
        allocation.job().job_type() == JobType::Service && progress.health.is_none();
    let status = match () {
        () if allocation.has_ended() || progress.status == ClientStatus::Unknown => return None,
        () if !allocation.is_wanted() => ClientStatus::Complete,
        () if allocation.deadline().is_some_and(|end| end <= now)
            && !allocation.group().requeue_at_limit =>
        {
            ClientStatus::Complete
        }
        () if node.fingerprint.partition.is_some() || awaited.any(|other| !other.has_ended()) => {
            return None;
        }
        () if allocation.awaits_gang() && !progress.prepared => ClientStatus::Pending,
        () if !allocation.awaits_gang() && (progress.began.is_none() || lacks_verdict) => {
            ClientStatus::Running
        }
        () => return None,
    };
    let task = TaskState {
        phase: match status {
            ClientStatus::Pending => TaskPhase::Pending,
            ClientStatus::Running => TaskPhase::Running,
            _ => TaskPhase::Dead,
        },
        started: progress
            .began
            .or((status == ClientStatus::Running).then_some(now)),
        finished: status.has_ended().then_some(now),
        ..TaskState::default()
    };
    let health = Health {
        healthy: true,
        time: now,
        deployment: allocation.template.deployment,
    };
    Some(Report {
        id: allocation.id(),
        status,
        prepared: true,
        tasks: allocation
            .group()
            .tasks
            .iter()
            .map(|each| (each.name.clone(), task.clone()))
            .collect(),
        health: (status == ClientStatus::Running && lacks_verdict).then_some(health),
        services: Vec::new(),
        hand_over: None,
    })
}

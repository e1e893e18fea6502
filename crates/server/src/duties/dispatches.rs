//! The leader's duty towards dispatched work that is no dispatcher's: ending allocations that have
//! no record, and telling when queued work should overflow or come home.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use muster_backend::nodes::has_unused_partition;
use muster_backend::store::is_ready;
use muster_backend::{Backends, PoolKind};
use muster_model::allocation::{Allocation, ClientStatus, Report, StopReason};
use muster_model::dispatch::{BatchSystem, Phase};
use muster_model::id::AllocId;
use muster_model::task_state::{TaskEvent, TaskPhase};
use muster_model::time::{Span, Timestamp};
use muster_state::{Command, DispatchCommand, DispatchUpdate, Revision, State};
use tokio::time::{sleep, timeout};

use super::{Tools, dispatch_signal};
use crate::clock::now;

/// A look takes in all dispatched work, so a busy cluster gets no more than one in this time.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// Nothing signals when a job's other pool gains room.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Ordinarily a unit has been submitted by this long after it was placed.
const TIME_TO_SUBMIT: Span = Span::seconds(5);
/// More wait for the next look.
const MAX_PER_ENTRY: usize = 2048;
/// How many units the planner is asked to try at a time, the longest waiting first. If none of them
/// fits, the next look tries those behind them.
const MAX_TRIED: usize = 256;

pub(super) async fn run(tools: Tools) {
    let changed = dispatch_signal::subscribe(&tools.store);
    retire_unconfigured(&tools).await;
    let mut passed_over = 0;
    loop {
        let state = tools.store.state();
        let update = DispatchUpdate {
            reports: last_reports(
                &state,
                tools.store.now(),
                tools.config.heartbeats.failover_ttl.into(),
            ),
            overdue: overdue(&tools, &state, &mut passed_over).await,
            ..DispatchUpdate::default()
        };
        drop(state);
        if !(update.reports.is_empty() && update.overdue.is_empty()) {
            let command = Command::Dispatch(Box::new(DispatchCommand::Update(update)));
            tools.store.write(command).await.ok();
        }
        sleep(MIN_PAUSE).await;
        let _ = timeout(MAX_PAUSE, changed.notified()).await;
    }
}

/// The records of such a system stay, for a leader that has its block again.
async fn retire_unconfigured(Tools { store, config, .. }: &Tools) {
    let state = store.state();
    for system in state.dispatches().systems() {
        let retired = BatchSystem {
            pools: Default::default(),
            compute_pool: String::new(),
            auxiliary_pool: String::new(),
            ..BatchSystem::clone(system)
        };
        let is_due = retired != **system || has_unused_partition(&state, &system.name);
        if is_due
            && config
                .backends
                .all()
                .all(|backend| backend.name() != system.name)
        {
            tracing::warn!(system.name, "a back end is no longer configured");
            let command = DispatchCommand::Announce {
                system: retired,
                partitions: Vec::new(),
            };
            store.write(Command::Dispatch(Box::new(command))).await.ok();
        }
    }
}

/// A stopped allocation gets no record any more, so none of this can race with a submission.
///
/// One that has begun is given `grace`. After a restore, a back end hands in its allocations first and their records next,
/// perhaps under another leader.
fn last_reports(state: &State, now: Timestamp, grace: Span) -> Vec<Report> {
    let all = (state.partitions()).flat_map(|(node, _)| state.allocations().on_node(node.id()));
    let recordless =
        all.filter(|run| !run.has_ended() && state.dispatches().of(run.id()).is_none());
    let reports = recordless.filter_map(|allocation| {
        let (status, kind, message) = match allocation.progress().began {
            Some(_) if now < allocation.modify_time + grace => return None,
            Some(_) => (
                ClientStatus::Failed,
                "Driver Failure",
                "The record of its job in the batch system is missing",
            ),
            None if allocation.is_wanted() => return None,
            None => (
                ClientStatus::Complete,
                "Killed",
                "Stopped before it was submitted",
            ),
        };
        Some(last_report(allocation, status, kind, message))
    });
    reports.take(MAX_PER_ENTRY).collect()
}

fn last_report(allocation: &Allocation, status: ClientStatus, kind: &str, message: &str) -> Report {
    let (mut tasks, time) = (allocation.progress().tasks.to_tree(), now());
    for task in &allocation.group().tasks {
        let task = tasks.entry(task.name.clone()).or_default();
        (task.phase, task.finished) = (TaskPhase::Dead, task.finished.or(Some(time)));
        task.record(TaskEvent {
            kind: kind.to_owned(),
            time,
            message: message.to_owned(),
            fails_task: status == ClientStatus::Failed,
            details: Default::default(),
        });
    }
    Report {
        id: allocation.id(),
        status,
        prepared: false,
        tasks: tasks.into(),
        health: None,
        services: Vec::new(),
        hand_over: None,
    }
}

/// A unit that may move to its job's other pool.
struct Late {
    members: Vec<Arc<Allocation>>,
    /// It has been told to move.
    is_leaving: bool,
}

/// Work keeps its place in the other system's queue until its job's other pool has room for it.
async fn overdue(tools: &Tools, state: &State, passed_over: &mut usize) -> Vec<AllocId> {
    let (time, mut idle) = (tools.store.now(), IdleMachines::default());
    let mut late = Vec::from_iter(recorded(state, time).chain(unrecorded(state, time)));
    late.retain(|unit| {
        may_move(state, &unit.members[0], time)
            && (unit.is_leaving || idle.may_take(&unit.members, state, &tools.config.backends))
    });
    if late.iter().all(|unit| unit.is_leaving) {
        return Vec::new();
    }
    // Those that are on their way have their room already.
    late.sort_by_key(|unit| {
        (
            !unit.is_leaving,
            unit.members[0].create_index,
            unit.members[0].index(),
        )
    });
    let leaving = late.iter().filter(|unit| unit.is_leaving).count();
    if leaving + *passed_over >= late.len() {
        *passed_over = 0;
    }
    late.drain(leaving..leaving + *passed_over);
    late.truncate(leaving + MAX_TRIED);
    let units: Vec<_> = late.iter().map(|unit| unit.members.clone()).collect();
    let asked = (tools.inquiries).ask(move |planner| planner.explainer().has_room_to_move(&units));
    let answers = late.iter().zip(asked.await.unwrap_or_default());
    let fitting = answers.filter(|(unit, has_room)| *has_room && !unit.is_leaving);
    let fitting: Vec<_> = fitting
        .flat_map(|(unit, _)| &unit.members)
        .map(|member| member.id())
        .collect();
    *passed_over = if fitting.is_empty() {
        *passed_over + MAX_TRIED
    } else {
        0
    };
    fitting
}

/// A batch system admits any amount of work, so only its last sample tells whether work that came home would start.
#[derive(Default)]
struct IdleMachines(HashMap<String, usize>);

impl IdleMachines {
    /// True for any unit that is not on its way home to a batch system.
    fn may_take(
        &mut self,
        members: &[Arc<Allocation>],
        state: &State,
        backends: &Backends,
    ) -> bool {
        let home = members[0].job().pool();
        let Some(PoolKind::Dispatcher(system)) = PoolKind::of(state, home) else {
            return true;
        };
        if state.pool_of(&members[0]) == home {
            return true;
        }
        let count = || {
            let inventory = backends.dispatcher(&system.name)?.inventory()?;
            let mut ours = state.dispatches().all();
            let is_contested = ours
                .any(|record| record.pool == home && record.phase <= Phase::Queued)
                || inventory
                    .other_jobs
                    .iter()
                    .any(|job| job.queued && job.pool == home);
            let machines = inventory.machines_in(&inventory.pool(home)?.partition);
            let idle = machines.filter(|machine| machine.in_service && machine.used.cpus == 0);
            (!is_contested).then(|| idle.count())
        };
        let idle = self
            .0
            .entry(home.to_owned())
            .or_insert_with(|| count().unwrap_or(0));
        idle.checked_sub(members.len())
            .map(|left| *idle = left)
            .is_some()
    }
}

/// Whether it has come home before, and then had to leave again.
fn has_left_twice(state: &State, run: &Arc<Allocation>) -> bool {
    let previous = |of: &&Arc<Allocation>| state.allocations().get(of.origin().previous?);
    let earlier = std::iter::successors(previous(&run), previous);
    let withdrawn = earlier.take_while(|old| old.progress().stop == Some(StopReason::Overflowed));
    withdrawn.count() >= 2
}

/// Whether it has waited in its job's own pool for as long as the job allows, or waits in its overflow pool.
fn may_move(state: &State, first: &Arc<Allocation>, time: Timestamp) -> bool {
    let job = first.job();
    if state.pool_of(first) == job.pool() {
        return first.create_time + job.overflow_after() <= time;
    }
    // Room in another system is only a guess, and a wrong one must not send work back and forth for ever.
    PoolKind::of(state, job.pool()) == Some(PoolKind::Native) || !has_left_twice(state, first)
}

fn can_overflow(run: &Allocation) -> bool {
    run.job().overflow_pool().is_some() && !run.is_orphan() && run.is_live()
}

/// Whether it should have been submitted by now, so that its system must be refusing it.
fn is_held_up(run: &Allocation, time: Timestamp) -> bool {
    run.progress().began.is_none() && run.create_time + TIME_TO_SUBMIT <= time
}

fn recorded(state: &State, time: Timestamp) -> impl Iterator<Item = Late> {
    state.dispatches().all().filter_map(move |record| {
        let member = |id: &AllocId| {
            state
                .allocations()
                .get(*id)
                .filter(|run| can_overflow(run))
                .cloned()
        };
        let waits = match record.phase {
            Phase::Submitting => is_held_up(&*member(&record.id)?, time),
            phase => phase == Phase::Queued,
        };
        let members = record.allocations.iter().map(member);
        Some(Late {
            members: waits.then(|| members.collect::<Option<_>>())??,
            is_leaving: record.overdue,
        })
    })
}

/// Those that wait behind a submission which has been put off.
fn unrecorded(state: &State, time: Timestamp) -> impl Iterator<Item = Late> {
    let mut units = BTreeMap::<_, Vec<_>>::new();
    let all = (state.partitions()).flat_map(|(node, _)| state.allocations().on_node(node.id()));
    for run in all.filter(|run| {
        state.revision() >= Revision::Second && can_overflow(run) && is_held_up(run, time)
    }) {
        if is_ready(state, run) {
            // All members of one start come from one plan.
            let alone = Some(run.id()).filter(|_| run.template.roster.is_none());
            units
                .entry((run.key(), run.create_index, alone))
                .or_default()
                .push(run.clone());
        }
    }
    let is_whole = |members: &Vec<Arc<Allocation>>| {
        members.len()
            == (members[0].template.roster.as_ref()).map_or(1, |roster| roster.peers.len())
    };
    units.into_values().filter(is_whole).map(|members| Late {
        members,
        is_leaving: false,
    })
}

//! One poll of the dispatcher. It follows the rules of the `hpc` crate: commit a record before
//! submitting, submit again while there is no sign of a job, and take the claim before reporting an end.
//!
//! It remembers nothing between polls, so it learns the outcome of every submission from a listing.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::allocation::{Allocation, ClientStatus, Report, StopReason};
use muster_model::dispatch::{Dispatch, Phase};
use muster_model::id::NodeId;
use muster_model::job::packed::Packed;
use muster_model::recovery::{self, Holding};
use muster_model::task_state::{TaskEvent, TaskPhase, TaskState};
use muster_model::time::Timestamp;
use muster_state::{Command, DispatchCommand, DispatchUpdate, Inventory, State, Stop};

use super::POOL;
use super::cluster::{Claim, Cluster, End, Receipt, Stage};
use crate::faults::Flaw;
use crate::faults::clock::{Clock, TICK};
use crate::faults::conditions::Conditions;
use crate::faults::history::History;
use crate::faults::violation::{Checked, Violation};

pub(super) struct Poll<'a> {
    pub(super) cluster: &'a mut Cluster,
    pub(super) partition: NodeId,
    pub(super) state: &'a State,
    /// By the leader's clock.
    pub(super) now: Timestamp,
    pub(super) history: &'a History,
    pub(super) clock: &'a mut Clock,
    pub(super) conditions: &'a Conditions,
}

/// How far a dispatch's tasks have got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Running,
    Succeeded,
    Stopped,
    Failed,
}

pub(super) fn command(command: DispatchCommand) -> Command {
    Command::Dispatch(Box::new(command))
}

/// Whether an ended dispatch's directory is of no more use.
pub(super) fn is_spent(state: &State, record: &Dispatch) -> bool {
    let is_needed = |member: &Arc<Allocation>| {
        member.is_kept_orphan() || state.job(member.key()).is_some_and(|job| job.owns(member))
    };
    record.phase == Phase::Ended && !members(state, record).any(is_needed)
}

fn members<'a>(
    state: &'a State,
    record: &'a Dispatch,
) -> impl Iterator<Item = &'a Arc<Allocation>> {
    (record.allocations.iter()).filter_map(|id| state.allocations().get(*id))
}

impl Poll<'_> {
    /// Returns what is to be committed. Nothing is submitted until all earlier work is in the state.
    pub(super) fn run(mut self) -> Result<Vec<Command>, Violation> {
        let recovery = self.search();
        if !recovery.is_empty() {
            return Ok(recovery);
        }
        let mut update = DispatchUpdate {
            reports: self.reports_without_record(),
            ..DispatchUpdate::default()
        };
        for record in self.state.dispatches().all() {
            if record.phase != Phase::Ended {
                self.follow(record, &mut update)?;
            } else if is_spent(self.state, record)
                && !self.conditions.has(Flaw::DispatchersKeepDirectories)
            {
                self.cluster.remove_directory(record.id);
                update.closed.push(record.id);
            }
        }
        let has_news = update.records.len() + update.reports.len() + update.closed.len() > 0;
        let update = has_news.then_some(DispatchCommand::Update(update));
        let opened = self.new_records().map(DispatchCommand::Open);
        Ok(update.into_iter().chain(opened).map(command).collect())
    }

    /// The commands that take in the directories that have no record, after the servers lost history.
    fn search(&mut self) -> Vec<Command> {
        let (state, cluster) = (self.state, &*self.cluster);
        let (mut holdings, mut reopened, mut empty) = (Vec::new(), Vec::new(), Vec::new());
        for (id, directory) in &cluster.directories {
            if state.dispatches().of(*id).is_some()
                || self.conditions.has(Flaw::DispatchersDoNotSearch)
            {
                continue;
            }
            let Some(Receipt { record, members }) = &directory.receipt else {
                empty.push(*id);
                continue;
            };
            let holder = cluster
                .followed_job(*id)
                .filter(|(job, _)| directory.claim == Claim::Job(*job));
            let outcome = match holder.map(|(_, job)| job.stage) {
                Some(Stage::Ended(End::Succeeded)) => Some(Outcome::Succeeded),
                Some(Stage::Ended(End::Failed)) => Some(Outcome::Failed),
                _ => None,
            };
            let was_stopped = directory.has_stop_order && holder.is_some() && outcome.is_none();
            let stop = was_stopped.then_some(StopReason::Displaced);
            holdings.extend(members.iter().map(|member| {
                let report = outcome.map(|outcome| self.report(member, outcome, true));
                Holding {
                    job: Some(Packed(member.job().clone())),
                    receipts: vec![recovery::Receipt::new(member, stop, report)],
                }
            }));
            reopened.push(Arc::new(Dispatch {
                phase: outcome.map_or(Phase::Submitting, |_| Phase::Ended),
                job_id: holder.map(|(job, _)| job.0.to_string()),
                ..Dispatch::clone(record)
            }));
        }
        for id in empty {
            self.cluster.remove_directory(id);
        }
        if holdings.is_empty() && !state.node(self.partition).is_some_and(|node| node.awaited) {
            return Vec::new();
        }
        let mut commands = Inventory::entries(state, self.partition, holdings, None);
        commands.push(command(DispatchCommand::Update(DispatchUpdate {
            reopened,
            ..DispatchUpdate::default()
        })));
        commands
    }

    fn without_record(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        let all = self.state.allocations().on_node(self.partition);
        all.filter(|allocation| {
            !allocation.has_ended() && self.state.dispatches().of(allocation.id()).is_none()
        })
    }

    /// Ends the allocations that will never get a record.
    fn reports_without_record(&self) -> Vec<Report> {
        let reports =
            self.without_record()
                .filter_map(|allocation| match allocation.progress().began {
                    Some(_) => Some(self.report(allocation, Outcome::Failed, true)),
                    None if allocation.is_wanted() => None,
                    None => Some(self.report(allocation, Outcome::Stopped, false)),
                });
        reports.collect()
    }

    /// One for each allocation, or each whole gang, that waits for no other to end.
    fn new_records(&self) -> impl Iterator<Item = Arc<Dispatch>> {
        let splits_gangs = self.conditions.has(Flaw::DispatchersSplitGangs);
        let size = move |member: &Allocation| {
            let roster = member.template.roster.as_ref().filter(|_| !splits_gangs);
            roster.map_or(1, |roster| roster.peers.len())
        };
        let mut starts = BTreeMap::<_, Vec<_>>::new();
        for allocation in self
            .without_record()
            .filter(|allocation| self.is_ready(allocation))
        {
            let alone = (size(allocation) == 1).then(|| allocation.id());
            let start = (allocation.key(), allocation.create_index, alone);
            starts.entry(start).or_default().push(allocation);
        }
        let whole = (starts.into_values()).filter(move |members| members.len() == size(members[0]));
        whole.map(|mut members| {
            members.sort_by_key(|member| member.index());
            Arc::new(Dispatch {
                id: members[0].id(),
                system: POOL.into(),
                pool: POOL.into(),
                job: members[0].key().clone(),
                allocations: members.iter().map(|member| member.id()).collect(),
                user: String::new(),
                directory: String::new(),
                created: self.now,
                job_id: None,
                cancel: None,
                overdue: false,
                phase: Phase::Submitting,
                status: String::new(),
                machines: Vec::new(),
                started: Default::default(),
                stderr: String::new(),
                notes: BTreeMap::new(),
            })
        })
    }

    fn is_ready(&self, allocation: &Allocation) -> bool {
        let victims = allocation.origin().waits_for.iter();
        let victims = victims.filter_map(|id| self.state.allocations().get(*id));
        let mut awaited = victims.chain(self.state.forebears(allocation));
        allocation.is_live()
            && !allocation.is_orphan()
            && allocation.progress().began.is_none()
            && (awaited.all(|other| other.has_ended())
                || self.conditions.has(Flaw::DispatchersDoNotWaitForRoom))
    }

    fn follow(&mut self, old: &Arc<Dispatch>, update: &mut DispatchUpdate) -> Checked {
        let members: Vec<_> = members(self.state, old).cloned().collect();
        // Work that is being preempted has its grace period from the batch system.
        let is_left_to_run = |member: &Arc<Allocation>| {
            (member.progress().stop).is_none_or(|reason| reason == StopReason::Displaced)
        };
        let is_cancelled = old.cancel.is_some()
            || members.len() < old.allocations.len()
            || !members.iter().all(is_left_to_run);
        let (job, claim) = (
            self.cluster.followed_job(old.id),
            self.cluster.claim(old.id),
        );
        let mut record = Dispatch::clone(old);
        record.job_id = job.map(|(id, _)| id.0.to_string()).or(record.job_id);
        match job.map(|(_, job)| job.stage) {
            // The intent is stored before the cancel is sent.
            _ if is_cancelled && old.cancel.is_none() => record.cancel = Some(self.now),
            None if !is_cancelled && claim == Claim::Open && old.job_id.is_none() => {
                return self.submit(old, members);
            }
            Some(Stage::Queued | Stage::Running) if is_cancelled => {
                self.cluster.cancel(old.id, self.clock)
            }
            Some(Stage::Queued) => record.phase = Phase::Queued,
            Some(Stage::Running) => {
                record.phase = Phase::Running;
                let pending = members
                    .iter()
                    .filter(|member| member.status() == ClientStatus::Pending);
                (update.reports)
                    .extend(pending.map(|member| self.report(member, Outcome::Running, true)));
            }
            Some(Stage::Ended(end)) => self.conclude(&mut record, &members, end, update),
            None => self.conclude(&mut record, &members, End::NodeFailed, update),
        }
        if record != **old {
            update.records.push(Arc::new(record));
        }
        Ok(())
    }

    fn submit(&mut self, record: &Arc<Dispatch>, members: Vec<Arc<Allocation>>) -> Checked {
        let is_repeated = self.now - record.created > TICK + TICK;
        if is_repeated && self.conditions.has(Flaw::DispatchersSubmitOnlyOnce) {
            return Ok(());
        }
        for member in &members {
            self.history.check_unfinished(member)?;
        }
        let record = record.clone();
        self.cluster
            .submit(Receipt { record, members }, self.clock, self.conditions);
        Ok(())
    }

    fn conclude(
        &mut self,
        record: &mut Dispatch,
        members: &[Arc<Allocation>],
        end: End,
        update: &mut DispatchUpdate,
    ) {
        let was_sealed = self.cluster.claim(record.id) == Claim::Sealed;
        self.cluster.seal(record.id);
        let directory = &self.cluster.directories[&record.id];
        let (has_run, is_cancelled) = (directory.claim != Claim::Sealed, record.cancel.is_some());
        let (outcome, interruption) = match end {
            End::Succeeded => (Outcome::Succeeded, None),
            End::Preempted
                if self
                    .conditions
                    .has(Flaw::DispatchersTakePreemptionForSuccess) =>
            {
                (Outcome::Succeeded, None)
            }
            _ if is_cancelled => (Outcome::Stopped, None),
            _ if was_sealed => (Outcome::Failed, None),
            End::Failed => (Outcome::Failed, None),
            // The order came from a history that a restore has undone.
            _ if directory.has_stop_order => (Outcome::Stopped, Some(StopReason::Displaced)),
            End::Preempted => (Outcome::Stopped, Some(StopReason::Displaced)),
            End::Cancelled => (Outcome::Failed, Some(StopReason::Cancelled)),
            End::NodeFailed => (Outcome::Failed, Some(StopReason::Lost)),
        };
        record.phase = Phase::Ended;
        for member in members.iter().filter(|member| !member.has_ended()) {
            // A member that is still wanted, and was cancelled with its gang, has not done its work.
            let is_cut_short = is_cancelled && outcome == Outcome::Stopped && member.is_wanted();
            let outcome = if is_cut_short {
                Outcome::Failed
            } else {
                outcome
            };
            (update.stops).extend(interruption.map(|reason| Stop::new(member.id(), reason)));
            update.reports.push(self.report(member, outcome, has_run));
        }
    }

    fn report(&self, allocation: &Allocation, outcome: Outcome, has_run: bool) -> Report {
        let (status, phase) = match outcome {
            Outcome::Running => (ClientStatus::Running, TaskPhase::Running),
            Outcome::Succeeded | Outcome::Stopped => (ClientStatus::Complete, TaskPhase::Dead),
            Outcome::Failed => (ClientStatus::Failed, TaskPhase::Dead),
        };
        let exit = TaskEvent {
            kind: "Terminated".into(),
            details: [("exit_code".into(), "0".into())].into(),
            ..TaskEvent::default()
        };
        let task = TaskState {
            phase,
            events: Vec::from_iter((outcome == Outcome::Succeeded).then_some(exit)),
            failed: outcome == Outcome::Failed,
            started: has_run.then(|| allocation.progress().began.unwrap_or(self.now)),
            finished: status.has_ended().then_some(self.now),
            ..TaskState::default()
        };
        Report {
            id: allocation.id(),
            status,
            prepared: has_run,
            tasks: [(allocation.group().tasks[0].name.clone(), task)].into(),
            health: None,
            services: Vec::new(),
            hand_over: None,
        }
    }
}

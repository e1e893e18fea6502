//! Cancelling jobs, and clearing away what is left of them.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_model::dispatch::{Dispatch, Phase};
use muster_model::id::AllocId;

use super::link::Link;
use super::watching::Chores;
use super::{DispatchLoop, Done, HEIR_OF, Submission, WORKERS};
use crate::cancelling::Order;
use crate::shell::CommandError;
use crate::shell::quote;
use crate::store::Due;
use crate::system::{Row, Stage};
use crate::{directory, now};

/// Beyond its tasks' kill_timeout, for a script to wind up before the batch system is told to end it.
const WINDING_UP: Duration = Duration::from_secs(10);
/// Directories that one command removes. It has to end within the time-out.
const MAX_REMOVALS: usize = 100;

/// First in, first out, and each dispatch at most once. The records' `cancel` is what makes it durable.
#[derive(Default)]
pub(super) struct Cancels {
    queue: VecDeque<AllocId>,
    /// Those that are in the queue, or with a worker.
    entered: HashSet<AllocId>,
    /// Those whose last order failed, and when they may have the next.
    resting: BTreeMap<AllocId, Instant>,
}

impl DispatchLoop {
    /// For a dispatch that is no longer wanted. It may be called any number of times.
    pub(super) fn cancel(&mut self, id: AllocId) {
        let (Some(mut record), Some(tracked)) = (self.record(id), self.tracked.get_mut(&id)) else {
            return;
        };
        if tracked.submission == Submission::Owed {
            if !tracked.may_exist {
                return self.end_unrun(record, "");
            }
            tracked.submission = Submission::Made;
        }
        if record.cancel.is_none() {
            record.cancel = Some(now());
            self.edited.insert(id, record);
        }
        let now = Instant::now();
        self.cancels.resting.retain(|_, until| *until > now);
        if !self.cancels.resting.contains_key(&id) && self.cancels.entered.insert(id) {
            self.cancels.queue.push_back(id);
        }
    }

    /// For work that is to move while the batch system will not take it. A poll withdraws what may have a job.
    pub(super) fn withdraw_unsubmitted(&mut self, id: AllocId) {
        match self
            .tracked
            .get_mut(&id)
            .filter(|tracked| tracked.submission == Submission::Owed)
        {
            Some(tracked) if tracked.may_exist => tracked.submission = Submission::Made,
            Some(_) => self
                .changes
                .interruptions
                .push((id, crate::store::Interruption::Withdrawn)),
            None => {}
        }
    }

    pub(super) fn send_cancels(&mut self) {
        while self.cancels.entered.len() - self.cancels.queue.len() < WORKERS
            && let Some(id) = self.cancels.queue.pop_front()
        {
            let Some((user, commands, order)) = self.order_for(id) else {
                self.cancels.entered.remove(&id);
                continue;
            };
            let link = self.link.clone();
            self.tasks.spawn(async move {
                let outputs = link.run("cancel", &user, &commands).await;
                let last = outputs
                    .map_err(CommandError::from)
                    .and_then(|all| all[all.len() - 1].success());
                let failure =
                    last.inspect_err(|why| tracing::info!("cannot cancel {id} yet: {why}"));
                Done::Cancelled(id, failure.ok().map(|_| order))
            });
        }
    }

    /// `None` if it has ended, or has been told all that there is to tell for now.
    fn order_for(&self, id: AllocId) -> Option<(String, Vec<String>, Order)> {
        let (record, tracked, state) =
            (self.record(id)?, self.tracked.get(&id)?, self.store.state());
        let members = record
            .allocations
            .iter()
            .filter_map(|id| state.allocations().get(*id));
        let (mut grace, mut longest) = (Duration::ZERO, Duration::ZERO);
        for member in members {
            grace = grace.max(member.progress().transition.grace.to_duration());
            // Sidecars stop after the rest.
            let each = member
                .group()
                .tasks
                .iter()
                .map(|it| it.kill_timeout().to_duration().max(grace));
            longest = longest.max(each.sum());
        }
        let patience = match self.store.due(&record) {
            Due::Cancel { kill: true } => Duration::ZERO,
            _ => longest + WINDING_UP,
        };
        let order = tracked
            .cancelling
            .next(&tracked.live, patience, Instant::now())?;
        let system = self.link.system();
        let mut commands = vec![
            directory::mark_stopped(&record.directory, grace.as_secs()),
            directory::seal(&record.directory),
        ];
        commands.extend(order.jobs.iter().map(|job| match order.forcibly {
            true => system.cancel(job),
            // Only the claim's holder has a script that listens.
            false => format!(
                "[ \"$holder\" = {} ] && {} || {}",
                quote(job),
                system.ring(job),
                system.cancel(job)
            ),
        }));
        Some((record.user, commands, order))
    }

    pub(super) fn take_cancel(&mut self, id: AllocId, delivered: Option<Order>) {
        self.cancels.entered.remove(&id);
        match (delivered, self.tracked.get_mut(&id)) {
            (Some(order), Some(tracked)) => tracked.cancelling.delivered(order, Instant::now()),
            _ => {
                let until = Instant::now() + self.link.config().poll_interval;
                self.cancels.resting.insert(id, until);
            }
        }
    }

    /// Removes the directories of `spent` records, and then the records.
    pub(super) fn start_clean(&mut self, mut spent: Vec<Arc<Dispatch>>, all: &[Arc<Dispatch>]) {
        let heirs = all.iter().filter(|it| it.phase != Phase::Ended);
        let givers = heirs
            .filter_map(|it| it.notes.get(HEIR_OF))
            .flat_map(|it| it.split(' '));
        let givers: HashSet<AllocId> = givers.filter_map(|id| id.parse().ok()).collect();
        // A cancel that is still under way would make the directory again.
        let is_busy = |id: &AllocId| {
            givers.contains(id)
                || self.cancels.entered.contains(id)
                || self.changes.closed.contains(id)
        };
        spent.retain(|record| !is_busy(&record.id));
        if spent.is_empty()
            || self
                .next_clean
                .take_if(|due| *due <= Instant::now())
                .is_none()
        {
            return;
        }
        let link = self.link.clone();
        self.tasks.spawn(async move {
            let (count, mut by_user) = (spent.len(), BTreeMap::<_, Vec<_>>::new());
            for record in spent {
                let places = by_user.entry(record.user.clone()).or_default();
                places.push((record.id, record.directory.clone()));
            }
            let mut closed = Vec::new();
            for (user, places) in by_user {
                closed.extend(remove(&link, &user, &places).await);
            }
            let were_all = closed.len() == count;
            Done::Cleaned(closed, were_all)
        });
    }

    pub(super) fn take_clean(&mut self, closed: Vec<AllocId>, were_all: bool) {
        let pause = self.link.config().poll_interval * if were_all { 0 } else { 4 };
        self.next_clean = Some(Instant::now() + pause);
        self.changes.closed.extend(closed);
        self.scan_soon();
    }

    /// Cancels the jobs that are still there although their record says that the dispatch has ended.
    pub(super) fn dismiss_strays(&self, rest: &[Row], chores: &mut Chores) {
        let state = self.store.state();
        for row in rest
            .iter()
            .filter(|row| !row.has_ended() && row.stage != Stage::Stopping)
        {
            let record =
                directory::id_in(&row.name, &self.prefix).and_then(|id| state.dispatches().of(id));
            if record.is_some_and(|record| record.phase == Phase::Ended && record.user == row.user)
            {
                let name = &self.link.config().name;
                tracing::info!("{name}: cancelling the stray job {}", row.id);
                let dismissals = chores.dismissals.entry(row.user.clone());
                dismissals.or_default().push(row.id.clone());
            }
        }
    }
}

/// Gives those that are gone, or are marked as collected where directories are kept.
pub(super) async fn remove(link: &Link, user: &str, places: &[(AllocId, String)]) -> Vec<AllocId> {
    let command = match link.config().keep_directories {
        true => directory::mark_collected,
        false => directory::remove,
    };
    let (mut gone, mut trouble) = (Vec::new(), Ok(()));
    for places in places.chunks(MAX_REMOVALS) {
        let commands: Vec<_> = places.iter().map(|(_, place)| command(place)).collect();
        match link.run("clean", user, &commands).await {
            Ok(outputs) => {
                for ((id, _), output) in places.iter().zip(outputs) {
                    match output.success() {
                        Ok(_) => gone.push(*id),
                        Err(why) => trouble = Err(why),
                    }
                }
            }
            Err(no_answer) => trouble = Err(no_answer.into()),
        }
    }
    link.cluster
        .note(&format!("removing directories of {user}"), trouble);
    gone
}

//! Launches periodic jobs when their time comes.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_model::id::JobKey;
use muster_model::time::Timestamp;
use muster_state::{Change, Command, JobRecord, JobStatus, Registration, State};
use tokio::time::sleep;

use super::Tools;
use crate::store::{Batch, Store, WriteError, now};

/// Schedules follow the wall clock, which may be set while a timer runs.
const MAX_SLEEP: Duration = Duration::from_secs(5);

/// When the job is next due, which is in the past if a launch was missed.
fn next_launch(record: &JobRecord) -> Option<Timestamp> {
    let job = record.job();
    let periodic = job
        .periodic
        .as_ref()
        .filter(|periodic| periodic.enabled())?;
    if job.is_stopped() || job.is_parameterized() {
        return None;
    }
    periodic.next_after(record.last_launch?)
}

/// The command that starts a child of a periodic job.
pub(crate) fn launch(record: &JobRecord, time: Timestamp) -> Command {
    let child = Registration::new(record.job().launch(time));
    Command::RegisterJob(Registration {
        launch: Some(time),
        ..child
    })
}

/// What to do about a job now, if it is due. However many launches were missed, one is made up.
fn decide(state: &State, record: &JobRecord, now: Timestamp) -> Option<Command> {
    let due = next_launch(record).filter(|due| *due <= now)?;
    let periodic = record.job().periodic.as_ref()?;
    let missed_several = periodic.next_after(due).is_some_and(|next| next <= now);
    let time = if missed_several { now } else { due };
    let mut children = state.children_of(&record.key);
    Some(
        if periodic.prohibit_overlap() && children.any(|child| child.status != JobStatus::Dead) {
            Command::SkipLaunch {
                job: record.key.clone(),
                launch: time,
            }
        } else {
            launch(record, time)
        },
    )
}

fn periodic_jobs(batch: &Batch) -> impl Iterator<Item = &JobRecord> {
    batch.changes().filter_map(|change| match change {
        Change::Job(delta) => delta
            .after()
            .map(|it| &**it)
            .filter(|it| it.job().is_periodic()),
        _ => None,
    })
}

/// When to look at which job. An entry may be out of date: `decide` has the last word.
pub struct Calendar(BTreeSet<(Timestamp, JobKey)>);

impl Calendar {
    pub fn of(state: &State) -> Self {
        let mut calendar = Self(BTreeSet::new());
        state.jobs(..).for_each(|record| calendar.note(record));
        calendar
    }

    pub fn note(&mut self, record: &JobRecord) {
        self.0
            .extend(next_launch(record).map(|due| (due, record.key.clone())));
    }

    /// What to do about each job that is due. Either outcome changes the job's record, which puts
    /// its next launch on the calendar.
    pub fn launches(&mut self, state: &State, now: Timestamp) -> Vec<(JobKey, Command)> {
        let due: BTreeSet<_> = self.take_due(now).into_iter().collect();
        let decided = |job| Some((decide(state, state.job(&job)?, now)?, job));
        let commands = due.into_iter().filter_map(decided);
        commands.map(|(command, job)| (job, command)).collect()
    }

    fn take_due(&mut self, now: Timestamp) -> Vec<JobKey> {
        let mut due = Vec::new();
        while self.0.first().is_some_and(|(time, _)| *time <= now) {
            due.extend(self.0.pop_first().map(|(_, job)| job));
        }
        due
    }

    fn pause(&self, now: Timestamp) -> Duration {
        self.0.first().map_or(MAX_SLEEP, |(time, _)| {
            (*time - now).to_duration().min(MAX_SLEEP)
        })
    }
}

pub(super) async fn run(Tools { store, .. }: Tools) {
    let (state, mut batches) = store.feed(|batch| periodic_jobs(batch).next().is_some());
    let mut calendar = Calendar::of(&state);
    drop(state);
    loop {
        let time = now();
        for (job, command) in calendar.launches(&store.state(), time) {
            act(&store, job, command, time).await;
        }
        tokio::select! {
            batch = batches.recv() => match batch {
                Some(batch) => periodic_jobs(&batch).for_each(|record| calendar.note(record)),
                None => return,
            },
            () = sleep(calendar.pause(now())) => {}
        }
    }
}

async fn act(store: &Store, job: JobKey, command: Command, launch: Timestamp) {
    if let Err(WriteError::Refused(refusal)) = store.write(command).await {
        tracing::warn!(?job, %refusal, "cannot launch a periodic job");
        store.submit(Command::SkipLaunch { job, launch });
    }
}

#[cfg(test)]
mod tests {
    use muster_model::job::Job;
    use muster_model::time::Span;
    use muster_state::Entry;
    use serde_json::json;

    use super::*;

    fn minute(number: i64) -> Timestamp {
        Timestamp(0) + Span::minutes(number)
    }

    fn apply(state: &mut State, time: Timestamp, command: Command) {
        let (index, seed) = (state.index() + 1, [state.index(), 1]);
        state
            .apply(
                index,
                1,
                Entry {
                    time,
                    seed,
                    command,
                },
                &mut Vec::new(),
            )
            .unwrap();
    }

    /// The minutes at which a ten-minute schedule launches, if the leader looks only at `looks`.
    fn launches(prohibit_overlap: bool, looks: &[i64]) -> Vec<Timestamp> {
        let periodic = json!({"Spec": "*/10 * * * *", "ProhibitOverlap": prohibit_overlap});
        let job = json!({"ID": "p", "Type": "batch", "Periodic": periodic});
        let mut job: Job = serde_json::from_value(job).unwrap();
        job.canonicalize();
        let (key, mut state, mut launches) = (job.key(), State::new(), Vec::new());
        apply(
            &mut state,
            minute(1),
            Command::RegisterJob(Registration::new(job)),
        );
        for look in looks.iter().copied().map(minute) {
            while let Some(command) = decide(&state, state.job(&key).unwrap(), look) {
                if let Command::RegisterJob(registration) = &command {
                    launches.extend(registration.launch);
                }
                apply(&mut state, look, command);
            }
        }
        launches
    }

    #[test]
    fn each_launch_happens_once_however_late_it_is_noticed() {
        assert_eq!(launches(false, &[9, 10, 10, 29]), [10, 20].map(minute));
    }

    #[test]
    fn launches_missed_while_down_are_made_up_once() {
        assert_eq!(launches(false, &[55, 60]), [55, 60].map(minute));
    }

    #[test]
    fn an_unfinished_child_can_prohibit_the_next() {
        assert_eq!(launches(true, &[10, 20, 30]), [minute(10)]);
    }
}

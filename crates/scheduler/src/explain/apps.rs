//! The applications of other systems, their tasks, and why they wait.

use muster_model::guest::report::{AppReport, AppStatus, TaskReport, TaskState};
use muster_model::guest::{AppId, Status, TaskId};
use muster_model::id::JobKey;
use muster_model::queue::report::{Blocker, RunReport, RunState};
use muster_model::time::Timestamp;

use super::why::because;
use crate::guests::{App, Pool, Stage, Task, behind_victims};
use crate::ledger::Run;
use crate::queues::{Amounts, Names};
use crate::{Planner, count_of};

/// The most that an application's status lists of its tasks.
const MAX_TASKS: usize = 1000;

impl Planner {
    /// By pool, then oldest first.
    pub fn app_reports(&self) -> Vec<AppReport> {
        let pools = self.guests.iter();
        let each = pools.flat_map(|pool| pool.apps.values().map(|app| report(pool, app)));
        let mut reports: Vec<_> = each.collect();
        reports
            .sort_by(|a, b| (&a.pool, a.create_time, &a.id).cmp(&(&b.pool, b.create_time, &b.id)));
        reports
    }

    /// The applications of one name: at most one for each pool.
    pub fn app_statuses(&mut self, name: &str, now: Timestamp) -> Vec<AppStatus> {
        self.ledger.now = now;
        self.ledger.queues.refresh();
        self.reservations.refresh(&mut self.ledger);
        let pools = self.guests.iter().enumerate();
        let found: Vec<_> =
            (pools.filter_map(|(at, pool)| Some((at, pool.app_named(name)?)))).collect();
        (found.into_iter().map(|(at, id)| self.app_status(at, id))).collect()
    }

    fn app_status(&mut self, position: usize, id: AppId) -> AppStatus {
        let lines = self.guests[position].apps[&id].lines.iter();
        let first = lines.filter_map(|it| Some(self.order.waiting(it)?.0)).min();
        let first: Option<JobKey> = first.map(|turn| turn.job.clone());
        let in_line = first.and_then(|line| self.in_line(&line));
        let (pool, app) = (&self.guests[position], &self.guests[position].apps[&id]);
        let mut tasks: Vec<_> = app.tasks.iter().map(|it| (*it, &pool.tasks[it])).collect();
        tasks.sort_by_key(|(_, task)| (state_of(task), task.told.created));
        let tasks = tasks.into_iter().take(MAX_TASKS);
        let tasks: Vec<_> = tasks
            .map(|(id, task)| task_report(pool, id, task))
            .collect();
        let because = |blocker, reason: String, remedy: &str| {
            because(&app.membership, blocker, reason, remedy.to_owned())
        };
        let is_paused = self.state.scheduler_config().pause_eval_broker;
        let first = tasks.first().filter(|it| it.state <= TaskState::Reserved);
        let why = match (&app.rejection, in_line, first) {
            (Some(why), ..) => because(
                Blocker::QueueLimit,
                format!("it was rejected: {why}"),
                "change that, and submit it again",
            ),
            (.., Some(_)) if is_paused => because(
                Blocker::Delay,
                "the scheduler is paused".to_owned(),
                "muster operator scheduler set-config -pause-eval-broker=false",
            ),
            (.., Some(_)) if pool.is_paused => because(
                Blocker::Delay,
                format!("pool {:?} cannot be reached", pool.name),
                "",
            ),
            (_, Some(why), _) => why,
            (.., Some(task)) if task.reason.is_empty() => {
                because(Blocker::Delay, "the scheduler is working on it".into(), "")
            }
            (.., Some(task)) => because(
                Blocker::Delay,
                format!("{}: {}", task.name, task.reason),
                "",
            ),
            (.., None) => because(Blocker::Nothing, "nothing of it waits".to_owned(), ""),
        };
        AppStatus {
            app: report(pool, app),
            tasks,
            why,
        }
    }

    /// `None` unless the run is a guest that has been evicted.
    pub(super) fn guest_victim(&self, run: &Run) -> Option<RunReport> {
        let pool = (self.guests.iter()).find(|it| Some(&*it.name) == run.account.guest_pool())?;
        let task = pool.tasks.get(pool.runs.get(&run.id)?)?;
        let charge = task.charge.as_ref()?;
        Some(RunReport {
            description: charge.evicted.as_deref()?.to_owned(),
            id: run.id,
            name: task.told.name.to_string(),
            namespace: task.told.namespace.to_string(),
            job: run.account.key.id().to_owned(),
            queue: run.template.membership.queue.clone(),
            node: charge.node,
            state: RunState::Stopping,
            create_time: task.told.created,
        })
    }
}

fn report(pool: &Pool, app: &App) -> AppReport {
    let tasks = app.tasks.iter().map(|id| &pool.tasks[id]);
    let waiting = tasks.filter(|task| task.charge.is_none());
    let names = Names::default();
    AppReport {
        id: app.told.name.clone(),
        pool: pool.name.clone(),
        namespace: app.told.namespace.clone(),
        state: app.told.state.clone(),
        queue: (app.rejection.is_none()).then(|| app.membership.queue.clone()),
        user: app.told.submitter.name().to_owned(),
        create_time: app.told.created,
        running: app.running,
        used: names.usage(app.used),
        waiting: count_of(app.tasks.len()).saturating_sub(app.running),
        asks: names.usage(waiting.fold(Amounts::default(), |sum, it| sum + it.kind.size)),
    }
}

fn state_of(task: &Task) -> TaskState {
    let Some(charge) = &task.charge else {
        return match task.asks() {
            true => TaskState::Waiting,
            false => TaskState::Held,
        };
    };
    match charge.stage {
        _ if charge.is_stopping() => TaskState::Stopping,
        Stage::Promised(_) => TaskState::Reserved,
        _ if charge.home.is_none() => TaskState::Admitted,
        Stage::Assumed => TaskState::Placed,
        Stage::Confirmed => TaskState::Bound,
    }
}

fn task_report(pool: &Pool, id: TaskId, task: &Task) -> TaskReport {
    let (told, state) = (&task.told, state_of(task));
    let home = task.charge.as_ref().and_then(|it| it.home.as_deref());
    let reason = match (state, &told.status) {
        (TaskState::Held, Status::Held(why)) => why.to_string(),
        (TaskState::Waiting, _) => pool.last_told(id).unwrap_or_default().to_owned(),
        (TaskState::Reserved, _) => behind_victims(home),
        _ => String::new(),
    };
    let request = told.shape.request.iter();
    TaskReport {
        namespace: told.namespace.to_string(),
        name: told.name.to_string(),
        state,
        node: home.unwrap_or_default().to_owned(),
        priority: told.priority,
        gang: told.gang.as_deref().unwrap_or_default().to_owned(),
        placeholder: told.is_placeholder,
        request: request.map(|(it, amount)| (it.clone(), amount)).collect(),
        create_time: told.created,
        reason,
    }
}

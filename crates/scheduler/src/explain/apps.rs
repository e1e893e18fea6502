//! The applications of other systems, their tasks, and why they wait.

use muster_engine::count_of;
use muster_engine::resources::{Amounts, ResourceTable};
use muster_model::external::report::{AppReport, AppStatus, TaskReport, TaskState};
use muster_model::external::{Status, TaskId};
use muster_model::id::AllocId;
use muster_model::queue::report::{Blocker, RunReport, RunState};
use muster_model::time::Timestamp;

use super::why::because;
use super::{Explainer, RESUME_COMMAND};
use crate::pods::{App, Pool, Stage, Task, behind_victims};

/// The most that an application's status lists of its tasks.
const MAX_TASKS: usize = 1000;

impl Explainer<'_> {
    /// By pool, then oldest first.
    pub fn app_reports(&self) -> Vec<AppReport> {
        let (pools, resources) = (self.pods.pools.iter(), &self.engine.ledger.queues.resources);
        let each =
            pools.flat_map(|pool| pool.apps.values().map(|app| report(pool, app, resources)));
        let mut reports: Vec<_> = each.collect();
        reports
            .sort_by(|a, b| (&a.pool, a.create_time, &a.id).cmp(&(&b.pool, b.create_time, &b.id)));
        reports
    }

    /// The applications of one name: at most one for each pool.
    pub fn app_statuses(&self, name: &str, now: Timestamp) -> Vec<AppStatus> {
        let status =
            |pool: &Pool| Some(self.app_status(pool, &pool.apps[&pool.app_named(name)?], now));
        self.pods.pools.iter().filter_map(status).collect()
    }

    fn app_status(&self, pool: &Pool, app: &App, now: Timestamp) -> AppStatus {
        let blocked = app
            .sets
            .iter()
            .filter_map(|set| self.engine.order.blocked(set));
        let first = blocked.map(|(turn, _)| turn).min();
        let in_line = first.and_then(|turn| self.view(now).why(&turn.id));
        let mut tasks: Vec<_> = app
            .tasks
            .iter()
            .map(|task| (*task, &pool.tasks[task]))
            .collect();
        tasks.sort_by_key(|(_, task)| (state_of(task), task.spec.created));
        let tasks = tasks.into_iter().take(MAX_TASKS);
        let tasks: Vec<_> = tasks
            .map(|(id, task)| task_report(pool, id, task))
            .collect();
        let because = |blocker, reason: String, remedy: &str| {
            because(&app.membership, blocker, reason, remedy.to_owned())
        };
        let is_paused = self.state.scheduler_config().pause_eval_broker;
        let first = tasks
            .first()
            .filter(|task| task.state <= TaskState::Reserved);
        let why = match (&app.rejection, in_line, first) {
            (Some(why), ..) => because(
                Blocker::QueueLimit,
                format!("it was rejected: {why}"),
                "change that, and submit it again",
            ),
            (.., Some(_)) if is_paused => because(
                Blocker::Delay,
                "the scheduler is paused".to_owned(),
                RESUME_COMMAND,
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
            app: report(pool, app, &self.engine.ledger.queues.resources),
            tasks,
            why,
        }
    }
}

/// `None` unless the run is that of a pod that has been evicted.
pub(super) fn victim_report(pool: &Pool, run: AllocId) -> Option<RunReport> {
    let task = pool.tasks.get(pool.runs.get(&run)?)?;
    let (charge, app) = (task.charge.as_ref()?, pool.apps.get(&task.spec.app?)?);
    Some(RunReport {
        description: charge.evicted.as_deref()?.to_owned(),
        id: run,
        name: task.spec.name.to_string(),
        namespace: task.spec.namespace.to_string(),
        job: app.spec.name.clone(),
        queue: app.membership.queue.clone(),
        node: charge.node,
        state: RunState::Stopping,
        create_time: task.spec.created,
    })
}

fn report(pool: &Pool, app: &App, resources: &ResourceTable) -> AppReport {
    let tasks = app.tasks.iter().map(|id| &pool.tasks[id]);
    let waiting = tasks.filter(|task| task.charge.is_none());
    let asked: Amounts = waiting.map(|task| task.class.size.clone()).sum();
    AppReport {
        id: app.spec.name.clone(),
        pool: pool.name.clone(),
        namespace: app.spec.namespace.clone(),
        state: app.spec.state.clone(),
        queue: (app.rejection.is_none()).then(|| app.membership.queue.clone()),
        user: app.spec.submitter.name().to_owned(),
        create_time: app.spec.created,
        running: app.running,
        used: resources.usage(&app.used),
        waiting: count_of(app.tasks.len()).saturating_sub(app.running),
        asks: resources.usage(&asked),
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
        Stage::Nominated(_) => TaskState::Reserved,
        _ if charge.home.is_none() => TaskState::Admitted,
        Stage::Assumed => TaskState::Placed,
        Stage::Confirmed => TaskState::Bound,
    }
}

fn task_report(pool: &Pool, id: TaskId, task: &Task) -> TaskReport {
    let (spec, state) = (&task.spec, state_of(task));
    let home = task
        .charge
        .as_ref()
        .and_then(|charge| charge.home.as_deref());
    let reason = match (state, &spec.status) {
        (TaskState::Held, Status::Held(why)) => why.to_string(),
        (TaskState::Waiting, _) => pool.last_told(id).unwrap_or_default().to_owned(),
        (TaskState::Reserved, _) => behind_victims(home),
        _ => String::new(),
    };
    let request = spec.shape.request.iter();
    TaskReport {
        namespace: spec.namespace.to_string(),
        name: spec.name.to_string(),
        state,
        node: home.unwrap_or_default().to_owned(),
        priority: spec.priority,
        gang: spec.gang.as_deref().unwrap_or_default().to_owned(),
        placeholder: spec.is_placeholder,
        request: request
            .map(|(resource, amount)| (resource.clone(), amount))
            .collect(),
        create_time: spec.created,
        reason,
    }
}

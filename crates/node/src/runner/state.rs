//! What the parts of a runner, and its hooks, know about their allocation.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use muster_model::allocation::{Allocation, ClientStatus};
use muster_model::environment::Environment;
use muster_model::job::{Task, TextMap};
use muster_model::node::Fingerprint;
use muster_model::task_state::TaskEvent;
use tokio::sync::watch;

use super::agent::Agent;
use super::checks::Checks;
use super::desired::DesiredState;
use super::lifecycle::{Tasks, is_poststop};
use super::record::{TaskMut, TaskRecord};
use super::store::{Progress, Store};
use super::timers::Timers;
use crate::alloc_dir::AllocDir;
use crate::clock::Uptime;
use crate::confined::{Owner, TaskFiles};
use crate::context::NodeContext;
use crate::driver::{self, Driver, Launch, LoginError};
use crate::metrics::Account;
use crate::process::{Failure, Mount, Process};
use crate::redactor::Redactor;

pub(super) struct AllocState {
    pub(super) node: Arc<NodeContext>,
    pub(super) agent: Arc<dyn Agent>,
    pub(super) desired: DesiredState,
    pub(super) dir: AllocDir,
    pub(super) store: Store,
    /// The only part that outlasts the agent.
    pub(super) progress: Progress,
    pub(super) timers: Timers,
    /// By task, for those that run.
    pub(super) processes: BTreeMap<String, Arc<dyn Process>>,
    pub(super) checks: Checks,
    pub(super) account: Account,
    /// Tasks were found as an earlier agent left them, with no reboot since, so restarts need no server's word.
    pub(super) reattached: bool,
    /// When it took over the directories of an allocation that had just ended. It may well be short, too.
    pub(super) reused_directories_at: Option<Uptime>,
    /// By task.
    inputs: BTreeMap<String, TaskInputs>,
}

/// What hooks have provided for a task's driver.
#[derive(Default)]
pub(super) struct TaskInputs {
    /// The variables that its templates set, once all of them are rendered.
    pub(super) rendered: Option<TextMap>,
    /// Variables such as tokens, which neither the job nor a template can override.
    pub(super) credentials: TextMap,
    /// When a poststop task stops waiting for its tokens.
    pub(super) tokens_due: Option<Uptime>,
    /// Its Vault token, for its templates.
    pub(super) vault_token: watch::Sender<Option<String>>,
    /// Its Consul token, for its templates. It is empty if the task has no identity to log in with.
    pub(super) consul_token: Option<String>,
    /// What its `secret` blocks have read, once they all have.
    pub(super) secrets: Option<TextMap>,
    pub(super) volumes: Vec<Mount>,
}

impl AllocState {
    /// Reads what an earlier agent saved. Also says whether the machine may have rebooted since.
    pub(super) fn load(
        node: Arc<NodeContext>,
        agent: Arc<dyn Agent>,
        desired: DesiredState,
    ) -> (Self, bool) {
        let (id, clock) = (desired.allocation.id(), node.clock.clone());
        let store = Store::open(&node, &desired.allocation);
        let saved = store.progress().unwrap_or_else(|error| {
            tracing::warn!("{error}; going by what the tasks' supervisors recorded");
            None
        });
        let boot = clock.boot_id();
        // The file is not synced, so it may be lost in a power cut.
        let rebooted = (saved.as_ref())
            .is_none_or(|saved| saved.boot.as_ref().is_some_and(|last| *last != boot));
        let mut progress = saved.unwrap_or_default();
        progress.boot = Some(boot);
        progress.rebase_timers(rebooted, &*clock);
        progress.written = Some(clock.uptime());
        let state = Self {
            dir: AllocDir::new(&node.config.alloc_dir, id),
            account: node.metrics.account(desired.allocation.clone()),
            node,
            agent,
            desired,
            store,
            progress,
            timers: Timers::new(clock),
            processes: BTreeMap::new(),
            checks: Checks::default(),
            reattached: false,
            reused_directories_at: None,
            inputs: BTreeMap::new(),
        };
        (state, rebooted)
    }

    /// A cheap copy, through which tasks can be read while the state changes.
    pub(super) fn allocation(&self) -> Allocation {
        self.desired.allocation.clone()
    }

    pub(super) fn fingerprint(&self) -> Arc<Fingerprint> {
        self.node.fingerprint.borrow().clone()
    }

    pub(super) fn tasks(&self) -> Tasks<'_> {
        Tasks(self.desired.allocation.group(), &self.progress.tasks)
    }

    pub(super) fn record(&mut self, task: &str) -> &mut TaskRecord {
        self.progress.record(task, &*self.node.clock)
    }

    pub(super) fn task(&mut self, name: &str) -> TaskMut<'_> {
        let clock = &*self.node.clock;
        self.progress.record(name, clock).with_clock(clock)
    }

    pub(super) fn inputs(&mut self, task: &Task) -> &mut TaskInputs {
        self.inputs.entry(task.name.clone()).or_default()
    }

    /// Keeps what the task's `secret` blocks and templates have given it out of its events from now on.
    pub(super) fn redact_inputs(&mut self, task: &Task) {
        let inputs = self.inputs(task);
        let values = inputs
            .secrets
            .iter()
            .chain(&inputs.rendered)
            .flat_map(TextMap::values);
        self.record(&task.name).redactor = Redactor::new(values.map(String::as_str));
    }

    /// Adds the event to each task that is not dead, apart from poststop tasks.
    pub(super) fn log_to_live_tasks(&mut self, event: &TaskEvent) {
        let tasks = self.desired.allocation.group().tasks.iter();
        for task in tasks.filter(|task| !is_poststop(task)) {
            let record = self.progress.tasks.get_mut(&task.name);
            if let Some(record) = record.filter(|record| !record.is_dead()) {
                record.with_clock(&*self.node.clock).log(event.clone());
            }
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.desired.allocation.is_live() && !self.desired.conditions.abandoned
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.progress.teardown.is_some()
    }

    pub(super) fn has_begun(&self) -> bool {
        let mut tasks = self.progress.tasks.values();
        tasks.any(|task| task.state.started.is_some())
    }

    /// Whether the allocation has all the data that it will ever inherit.
    pub(super) fn has_disk(&self) -> bool {
        let allocation = &self.desired.allocation;
        !allocation.group().ephemeral_disk().is_sticky()
            || allocation.origin().previous.is_none()
            || self.progress.hand_over.disk.is_settled()
            || self.has_begun()
    }

    pub(super) fn is_free_to_start(&self) -> bool {
        let conditions = self.desired.conditions;
        self.reattached
            || (conditions.confirmed && (conditions.cleared || self.has_begun()) && self.has_disk())
    }

    pub(super) fn is_serving(&self, task: &str) -> bool {
        self.progress
            .tasks
            .get(task)
            .is_some_and(TaskRecord::is_serving)
    }

    /// Whether the task's templates or secrets set variables, which are not known yet.
    pub(super) fn lacks_variables(&self, task: &Task) -> bool {
        let inputs = self.inputs.get(&task.name);
        (task.templates.iter().any(|template| template.env())
            && inputs.is_none_or(|inputs| inputs.rendered.is_none()))
            || (!task.secrets.is_empty() && inputs.is_none_or(|inputs| inputs.secrets.is_none()))
    }

    /// An allocation has not ended, even if a task has failed, while another still uses its room.
    pub(super) fn status(&self) -> ClientStatus {
        let tasks = || self.progress.tasks.values();
        if tasks().any(TaskRecord::is_running) {
            ClientStatus::Running
        } else if !tasks().all(TaskRecord::is_dead) {
            ClientStatus::Pending
        } else if tasks().any(|task| task.state.failed) {
            ClientStatus::Failed
        } else {
            ClientStatus::Complete
        }
    }

    /// Where the agent may write on the task's behalf.
    pub(super) fn task_files(&self, task: &Task) -> Result<TaskFiles, LoginError> {
        let capabilities = self.node.drivers.capabilities(task);
        let account = driver::owner(&self.node.config, task, capabilities)?;
        Ok(TaskFiles {
            dir: self.dir.clone(),
            task: task.name.clone(),
            isolated: capabilities.is_isolated(),
            owner: Owner {
                user: account.as_ref().map(|account| account.user),
                group: account.as_ref().map(|account| account.group),
            },
        })
    }

    /// Runs `read` on the task's variables, as the task itself sees them.
    pub(super) fn with_environment<T>(
        &self,
        task: &Task,
        read: impl FnOnce(Environment<'_>) -> T,
    ) -> T {
        read(self.launch_inputs(task).launch(task).environment())
    }

    pub(super) fn launch_inputs(&self, task: &Task) -> LaunchInputs {
        let none = TaskInputs::default();
        let inputs = self.inputs.get(&task.name).unwrap_or(&none);
        let mut variables = inputs.rendered.clone().unwrap_or_default();
        variables.extend(inputs.credentials.clone());
        LaunchInputs {
            node: self.node.clone(),
            fingerprint: self.fingerprint(),
            allocation: self.allocation(),
            variables,
            volumes: inputs.volumes.clone(),
            secrets: inputs.secrets.clone().unwrap_or_default(),
            dir: self.dir.clone(),
            run_dir: self.store.dir.run_dir(&task.name),
            is_simple: self.store.is_simple,
            delays_logs: self.reused_directories_at.is_some(),
            is_restart: (self.progress.tasks.get(&task.name))
                .is_some_and(|record| record.state.started.is_some()),
        }
    }
}

/// Owns what one task's [`Launch`] borrows, so that background work can have it.
pub(super) struct LaunchInputs {
    node: Arc<NodeContext>,
    fingerprint: Arc<Fingerprint>,
    allocation: Allocation,
    variables: TextMap,
    volumes: Vec<Mount>,
    secrets: TextMap,
    dir: AllocDir,
    run_dir: PathBuf,
    is_simple: bool,
    delays_logs: bool,
    is_restart: bool,
}

impl LaunchInputs {
    pub(super) fn driver(&self, task: &Task) -> Result<&dyn Driver, Failure> {
        self.node.drivers.of(task).map_err(Failure::driver)
    }

    pub(super) fn launch<'a>(&'a self, task: &'a Task) -> Launch<'a> {
        Launch {
            config: &self.node.config,
            node: &self.fingerprint,
            devices: &self.node.devices,
            allocation: &self.allocation,
            task,
            capabilities: self.node.drivers.capabilities(task),
            volumes: &self.volumes,
            variables: &self.variables,
            secrets: &self.secrets,
            dir: &self.dir,
            run_dir: &self.run_dir,
            supervisors: self.is_simple.then_some(&self.node.supervisors),
            delays_logs: self.delays_logs,
            agent_variables: &self.node.agent_variables,
            is_restart: self.is_restart,
        }
    }
}

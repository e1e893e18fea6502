//! Taking over from earlier allocations: waiting for them, inheriting their data, and saying so.

use std::io;

use muster_api::link::{DiskSource, Estate};
use muster_model::allocation::DiskStage;
use muster_model::id::AllocId;
use muster_model::job::MigrateFailure;
use muster_model::task_state::TaskEvent;
use tokio::sync::watch;

use super::Hook;
use super::directory::{self, DirectoryError};
use crate::alloc_dir::AllocDir;
use crate::disk::{self, DiskOrigin, Fetch, FetchEvent, FetchTarget, StagingError};
use crate::files::FileError;
use crate::host::MIB;
use crate::process::Failure;
use crate::runner::background::{Background, Wakeup};
use crate::runner::events;
use crate::runner::state::AllocState;
use crate::tree;

#[derive(Debug, thiserror::Error)]
enum DiskError {
    #[error("the disk of {origin} cannot be had: {reason}")]
    Unavailable { origin: String, reason: String },
    #[error("cannot store the disk of {0}: {1}")]
    Store(String, StagingError),
    #[error("cannot put the inherited disk in place: {0}")]
    Install(io::Error),
    #[error(transparent)]
    Intent(FileError),
    #[error(transparent)]
    Directory(DirectoryError),
}

pub(super) struct Disk {
    transfer: Option<Transfer>,
    fetch: Background<(), FetchEvent>,
}

/// A disk that is on its way from another node.
struct Transfer {
    target: watch::Sender<FetchTarget>,
    /// How it is going, as the end of a sentence.
    progress: String,
    is_interrupted: bool,
}

fn amount(bytes: u64) -> String {
    match bytes {
        ..MIB => format!("{bytes} bytes"),
        _ => format!("{} MiB", bytes / MIB),
    }
}

fn origin(source: &DiskSource) -> String {
    format!(
        "allocation {} on node {}",
        source.allocation.short(),
        source.node_name
    )
}

impl Hook for Disk {
    fn poll(&mut self, state: &mut AllocState) {
        while let Some(((), event)) = self.fetch.take_message() {
            self.transfer_progressed(state, event);
        }
        self.take_over(state);
    }
}

impl Disk {
    pub(super) fn new(wakeup: &Wakeup) -> Self {
        Self {
            transfer: None,
            fetch: Background::new(wakeup),
        }
    }

    fn take_over(&mut self, state: &mut AllocState) {
        if let Some(disk_origin) = state.progress.installing {
            self.install(state, disk_origin);
        }
        let is_active = state.progress.built && !state.is_stopping() && state.is_wanted();
        if !is_active || state.has_disk() {
            self.cancel_transfer(state);
        } else if state.desired.conditions.confirmed {
            self.inherit(state);
        }
        let waiting = self
            .waiting(state)
            .filter(|_| is_active)
            .unwrap_or_default();
        if !waiting.is_empty()
            && state.progress.hand_over.waiting.is_empty()
            && !state.desired.conditions.cleared
        {
            state.log_to_live_tasks(&events::waiting(&describe_wait(state)));
        }
        state.progress.hand_over.waiting = waiting;
    }

    fn waiting(&self, state: &AllocState) -> Option<String> {
        let conditions = state.desired.conditions;
        let transfer = self.transfer.as_ref();
        let transfer = transfer.map(|transfer| {
            format!(
                "the disk of {}{}",
                origin(&transfer.target.borrow().source),
                transfer.progress
            )
        });
        match transfer {
            _ if state.has_begun() || !conditions.confirmed => None,
            None if conditions.cleared => None,
            None => Some(describe_wait(state)),
            Some(disk) if conditions.cleared => Some(format!("Migrating {disk}")),
            Some(disk) => Some(format!(
                "{}, and copying ahead {disk}",
                describe_wait(state)
            )),
        }
    }

    fn inherit(&mut self, state: &mut AllocState) {
        let (allocation, succession) = (state.allocation(), state.desired.succession.clone());
        let (settled, migrates) = (
            !succession.unsettled,
            allocation.group().ephemeral_disk().migrate(),
        );
        if let Estate::At(source) = &succession.estate
            && source.node != allocation.node()
            && migrates
        {
            return self.transfer_from(
                state,
                FetchTarget {
                    source: source.clone(),
                    settled,
                },
            );
        }
        self.cancel_transfer(state);
        match succession.estate {
            _ if !settled || !state.desired.conditions.cleared => {}
            // A predecessor that the servers lost may yet turn out to have started, and to have data.
            Estate::Nothing => state.progress.hand_over.disk = DiskStage::StartedEmpty,
            Estate::Forgotten(id) => {
                let what = format!("allocation {}", id.short());
                let reason = "the servers no longer know it, or its node";
                self.start_without_disk(state, &what, reason, Some(id));
            }
            Estate::At(source) if source.node != allocation.node() => {
                let reason = "it is sticky, but does not migrate";
                self.start_without_disk(state, &origin(&source), reason, Some(source.allocation));
            }
            Estate::At(source) => {
                let dir = AllocDir::new(&state.node.config.alloc_dir, source.allocation);
                if !dir.root().exists() {
                    let reason = "its directory is gone";
                    return self.start_without_disk(state, &origin(&source), reason, None);
                }
                let message = format!("Took over the disk of {}", origin(&source));
                self.accept(
                    state,
                    DiskOrigin::Neighbour(source.allocation),
                    &events::disk_arrived(&message),
                );
            }
        }
    }

    fn transfer_from(&mut self, state: &mut AllocState, target: FetchTarget) {
        if let Some(transfer) = &self.transfer {
            transfer
                .target
                .send_if_modified(|old| std::mem::replace(old, target.clone()) != target);
            return;
        }
        state.log_to_live_tasks(&events::migrating(&format!(
            "Copying the disk of {}",
            origin(&target.source)
        )));
        let (target, watched) = watch::channel(target);
        self.transfer = Some(Transfer {
            target,
            progress: String::new(),
            is_interrupted: false,
        });
        let fetch = Fetch::new(state.node.clone(), state.allocation());
        self.fetch.start((), |outbox| async move {
            fetch.run(watched, |event| outbox.send(event)).await;
        });
    }

    /// Whatever is still staged, perhaps by an earlier agent, is of no more use.
    fn cancel_transfer(&mut self, state: &AllocState) {
        self.transfer = None;
        self.fetch.cancel(&());
        let migrates = state.desired.allocation.group().ephemeral_disk().migrate();
        if let Some(staging) = migrates
            .then(|| state.dir.staging())
            .filter(|path| path.exists())
        {
            state
                .node
                .tasks
                .spawn_blocking(move || tree::remove_tree(&staging));
        }
    }

    fn transfer_progressed(&mut self, state: &mut AllocState, event: FetchEvent) {
        let is_wanted = state.is_wanted();
        let Some(transfer) = self.transfer.as_mut().filter(|_| is_wanted) else {
            return;
        };
        let source = transfer.target.borrow().source.clone();
        let origin = origin(&source);
        match event {
            FetchEvent::Moving { files, bytes } => {
                transfer.progress = format!(": {files} files and {} so far", amount(bytes))
            }
            FetchEvent::CopiedAhead => state.progress.hand_over.disk = DiskStage::CopiedAhead,
            FetchEvent::Interrupted(problem) => {
                transfer.progress = format!(", which is held up: {problem}");
                if !std::mem::replace(&mut transfer.is_interrupted, true) {
                    let message = format!(
                        "The copy from {origin} is held up, and will go on when it can: {problem}"
                    );
                    state.log_to_live_tasks(&events::migrating(&message));
                }
            }
            FetchEvent::Arrived {
                files,
                bytes,
                last_bytes,
                relayed,
            } => {
                let route = if relayed {
                    "through a server"
                } else {
                    "directly"
                };
                let (bytes, last_bytes) = (amount(bytes), amount(last_bytes));
                let message = format!(
                    "Received {files} files {route} from {origin}: {bytes} were sent, {last_bytes} of them after it ended"
                );
                self.accept(state, DiskOrigin::Staging, &events::disk_arrived(&message));
            }
            FetchEvent::Unavailable(problem) => {
                self.start_without_disk(state, &origin, &problem, Some(source.allocation))
            }
            FetchEvent::Gone(problem) => self.start_without_disk(state, &origin, &problem, None),
            FetchEvent::Failed(problem) => self.fail_all(state, DiskError::Store(origin, problem)),
        }
    }

    /// Once the first directory has moved the rest must follow, whatever else happens, so the intent is saved first.
    fn accept(&mut self, state: &mut AllocState, disk_origin: DiskOrigin, event: &TaskEvent) {
        state.progress.installing = Some(disk_origin);
        state.log_to_live_tasks(event);
        match state.store.save_intent(&state.progress) {
            Ok(()) => self.install(state, disk_origin),
            Err(error) => {
                state.progress.installing = None;
                self.fail_all(state, DiskError::Intent(error));
            }
        }
    }

    fn install(&mut self, state: &mut AllocState, disk_origin: DiskOrigin) {
        let allocation = state.allocation();
        let (config, tasks) = (&state.node.config, &allocation.group().tasks);
        let names: Vec<_> = tasks.iter().map(|task| task.name.clone()).collect();
        let installed = disk::install(&config.alloc_dir, disk_origin, &state.dir, &names);
        let installed = installed.map_err(DiskError::Install);
        state.progress.installing = None;
        if installed.is_ok() {
            state.progress.hand_over.disk = DiskStage::Inherited;
        }
        // The payload was in the `local/` that has just been replaced.
        let rebuild = |()| {
            tasks
                .iter()
                .try_for_each(|task| directory::build(state, task))
                .map_err(DiskError::Directory)
        };
        if let Err(error) = installed.and_then(rebuild) {
            self.fail_all(state, error);
        }
    }

    /// `keeper` is the allocation that has the data, unless that is known to be gone.
    fn start_without_disk(
        &mut self,
        state: &mut AllocState,
        origin: &str,
        reason: &str,
        keeper: Option<AllocId>,
    ) {
        let allocation = state.allocation();
        let disk = allocation.group().ephemeral_disk();
        let error = DiskError::Unavailable {
            origin: origin.into(),
            reason: reason.into(),
        };
        if disk.migrate() && disk.on_migrate_failure() == MigrateFailure::Fail {
            return self.fail_all(state, error);
        }
        let mut problem = error.to_string();
        state.progress.hand_over.disk = match keeper {
            Some(keeper) => {
                let id = keeper.short();
                problem += &format!(
                    ". What it holds is kept there until `muster alloc release {id}`, or the job's purge"
                );
                DiskStage::StartedEmpty
            }
            None => DiskStage::Inherited,
        };
        state.log_to_live_tasks(&events::starting_empty(&problem));
    }

    /// The allocation does not hold the disk, so its own replacement can try again.
    fn fail_all(&mut self, state: &mut AllocState, error: DiskError) {
        self.cancel_transfer(state);
        let failure = Failure::setup(error);
        for task in &state.allocation().group().tasks {
            if !state.record(&task.name).is_dead() {
                state.task(&task.name).not_started(&failure, task);
            }
        }
    }
}

fn describe_wait(state: &AllocState) -> String {
    let origin = state.desired.allocation.origin();
    let describe = |id: &AllocId| {
        let kind = if origin.preempted.contains(id) {
            "preempted"
        } else if origin.previous == Some(*id) || state.desired.succession.earlier.contains(id) {
            "previous"
        } else {
            "stopping"
        };
        format!("{kind} allocation {}", id.short())
    };
    let names: Vec<_> = state.desired.awaited.iter().map(describe).collect();
    match &names[..] {
        [] => "Waiting for an allocation that the servers gave up to end".into(),
        [first, second, _, _, ..] => format!(
            "Waiting for {first}, {second} and {} more to end",
            names.len() - 2
        ),
        _ => format!("Waiting for {} to end", names.join(" and ")),
    }
}

//! One run of a task as a container, from its creation to its removal.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum};
use bollard::query_parameters::{KillContainerOptions, StatsOptions, WaitContainerOptions};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use muster_model::task_state::Consumed;
use muster_model::time::Timestamp;
use nix::libc;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::logs::{Copier, Destination, nanoseconds};
use super::pins::Pins;
use super::witness::{self, EndCause};
use super::{Engine, EngineError, is_not_found, status};
use crate::driver::{Launch, is_meant_to_end};
use crate::files::{self, Durability, PRIVATE};
use crate::process::command::{Command, CommandError, Session};
use crate::process::{Exit, Failure, Process, Usage, signal_number};
use crate::supervisor::Control;
use crate::{host, now, reserved, tree};

// The files in the run's directory.
const RECORD: &str = "container";
const OUTCOME: &str = "container-outcome";
const BOOKMARK: &str = "container-logs";

/// Between attempts to reach an engine that is away. The container may well run on meanwhile.
pub(super) const RETRY: Duration = Duration::from_secs(1);
const WITNESS_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_SAMPLE: Duration = Duration::from_secs(1);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
const STATS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    id: String,
    /// A container that is found stopped after a reboot has finished only if its witness says so.
    boot: String,
    time: Timestamp,
    address: Option<IpAddr>,
    stop_signal: i32,
    logs: Option<Destination>,
    #[serde(default)]
    pins: Option<Pins>,
}

/// `None` while it runs.
type Ended = Option<Option<Exit>>;

pub(super) struct Container {
    engine: Engine,
    record: Record,
    ended: watch::Receiver<Ended>,
    /// The job or an operator has sent it a signal, so an exit in answer is its own.
    was_signalled: Arc<AtomicBool>,
    _watcher: AbortOnDropHandle<()>,
}

impl Container {
    pub(super) async fn start(
        engine: &Engine,
        launch: &Launch<'_>,
        definition: ContainerCreateBody,
    ) -> Result<Arc<Self>, Failure> {
        tree::remove_tree(launch.run_dir).map_err(Failure::transient)?;
        files::create_dir(launch.run_dir, PRIVATE).map_err(Failure::transient)?;
        let id = engine.create(name(launch), definition).await;
        let mut record = Record {
            id: id.map_err(|error| failure("create", error))?,
            boot: host::boot(),
            time: now(),
            address: None,
            stop_signal: libc::SIGTERM,
            logs: launch.log_limits().map(|limits| Destination {
                directory: launch.dir.logs(),
                task: launch.task.name.clone(),
                limits,
            }),
            pins: Some(Pins::of(launch)),
        };
        let path = launch.run_dir.join(RECORD);
        let save =
            |record: &Record| reserved::save(&path, record, reserved::SMALL, Durability::Process);
        let needs_witness = launch.config.ephemeral
            || is_meant_to_end(launch.task, launch.allocation.job().job_type());
        let started = async {
            // A container that the next agent could not find must not start.
            reserved::reserve(&launch.run_dir.join(OUTCOME)).map_err(Failure::transient)?;
            let witness = needs_witness
                .then(|| witness::start(engine, &record.id, launch.run_dir, launch.lifetime()));
            let witness = witness.transpose().map_err(Failure::transient)?;
            save(&record).map_err(Failure::transient)?;
            let start = async { engine.client()?.start_container(&record.id, None).await };
            start.await.map_err(|error| failure("start", error))?;
            Ok(witness)
        };
        let witness = match started.await {
            Ok(witness) => witness,
            Err(failure) => {
                let _ = tree::remove_tree(launch.run_dir);
                engine.remove(&record.id).await;
                return Err(failure);
            }
        };
        if let Ok(found) = inspect(engine, &record.id).await {
            record.learn(found);
            let _ = save(&record);
        }
        Ok(Self::watch(engine, record, launch.run_dir, witness))
    }

    pub(super) fn find(engine: &Engine, run_dir: &Path) -> Option<Arc<Self>> {
        let record = reserved::load(&run_dir.join(RECORD))?;
        Some(Self::watch(engine, record, run_dir, witness::find(run_dir)))
    }

    fn watch(
        engine: &Engine,
        record: Record,
        run_dir: &Path,
        witness: Option<Control>,
    ) -> Arc<Self> {
        let (announce, ended) = watch::channel(None);
        let was_signalled = Arc::<AtomicBool>::default();
        let run = Run {
            engine: engine.clone(),
            record: record.clone(),
            directory: run_dir.to_owned(),
            witness,
            was_signalled: was_signalled.clone(),
        };
        let watching = run.run_to_end();
        let watcher = tokio::spawn(
            watching.map(move |exit| announce.send_modify(|ended| *ended = Some(exit))),
        );
        Arc::new(Self {
            engine: engine.clone(),
            record,
            ended,
            was_signalled,
            _watcher: AbortOnDropHandle::new(watcher),
        })
    }

    /// Runs `work` in the background, for no longer than the container.
    fn meanwhile(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut ended = self.ended.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = work => {}
                _ = ended.wait_for(Option::is_some) => {}
            }
        });
    }

    /// Keeps trying while the engine is away.
    fn send(&self, signal: i32) -> impl Future<Output = ()> + use<> {
        let (engine, id) = (self.engine.clone(), self.record.id.clone());
        async move {
            let options = Some(KillContainerOptions {
                signal: signal.to_string(),
            });
            let send = async || engine.client()?.kill_container(&id, options.clone()).await;
            // The engine takes 0 for SIGKILL.
            while signal != 0 && send().await.is_err_and(|error| status(&error).is_none()) {
                sleep(RETRY).await;
            }
        }
    }
}

impl Record {
    fn learn(&mut self, found: ContainerInspectResponse) {
        self.stop_signal = stop_signal(&found);
        let networks = found
            .network_settings
            .and_then(|settings| settings.networks);
        let addresses = networks.unwrap_or_default().into_values();
        self.address = addresses
            .filter_map(|network| network.ip_address?.parse().ok())
            .min();
    }
}

pub(super) fn stop_signal(container: &ContainerInspectResponse) -> i32 {
    let config = container.config.as_ref();
    let named = config.and_then(|config| config.stop_signal.as_ref());
    let number = named.and_then(|name| name.parse().ok().or_else(|| signal_number(name)));
    number.unwrap_or(libc::SIGTERM)
}

/// As Nomad names it. The position keeps apart names that differ only in what the engine refuses.
fn name(launch: &Launch<'_>) -> String {
    let (task, id) = (&launch.task.name, launch.allocation.id());
    let allowed = |each: char| each.is_ascii_alphanumeric() || "_.-".contains(each);
    if task.starts_with(|first: char| first.is_ascii_alphanumeric()) && task.chars().all(allowed) {
        return format!("{task}-{id}");
    }
    format!("task-{id}-{}", launch.position())
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} the container: {cause}")]
struct ContainerError {
    action: &'static str,
    cause: EngineError,
}

/// The engine answers 400 to a definition that it will never take.
fn failure(action: &'static str, error: Error) -> Failure {
    let lasting = status(&error) == Some(400);
    let why = ContainerError {
        action,
        cause: EngineError(error),
    };
    if lasting {
        Failure::driver(why)
    } else {
        Failure::transient(why)
    }
}

pub(super) async fn inspect(engine: &Engine, id: &str) -> Result<ContainerInspectResponse, Error> {
    engine.client()?.inspect_container(id, None).await
}

/// What it takes to see a container through to its end.
struct Run {
    engine: Engine,
    record: Record,
    directory: PathBuf,
    witness: Option<Control>,
    was_signalled: Arc<AtomicBool>,
}

impl Run {
    /// Keeps the container's output and its exit status, and then removes it.
    async fn run_to_end(self) -> Option<Exit> {
        let outcome = self.directory.join(OUTCOME);
        let mut exit = reserved::load(&outcome);
        if exit.is_none() {
            exit = self.follow().await;
            // Finished work must not run again, even after a power cut.
            let save = move || reserved::save(&outcome, &exit, 0, Durability::PowerLoss);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(save).await {
                tracing::error!("{error}; the container is kept as the record of its exit");
                return exit;
            }
        }
        self.engine.remove(&self.record.id).await;
        self.record.pins.iter().for_each(Pins::release);
        exit
    }

    /// Copies the container's output until it ends.
    async fn follow(&self) -> Option<Exit> {
        let (engine, id) = (&self.engine, &self.record.id);
        let is_same_boot = self.record.boot == host::boot();
        let mut copier = self.record.logs.as_ref().and_then(|logs| {
            let opened = Copier::open(logs, &self.directory.join(BOOKMARK));
            (opened.inspect_err(|error| {
                tracing::warn!("cannot keep the output of container {id}: {error}")
            }))
            .ok()
        });
        let copy = async {
            loop {
                if let (Some(copier), Ok(client)) = (&mut copier, engine.client()) {
                    copier.copy(&client, id, true).await;
                }
                sleep(RETRY).await;
            }
        };
        // The engine forgets what a container has used as soon as it ends, so batch work is sampled.
        let mut consumed: Option<Consumed> = None;
        let sample = async {
            let mut pause = FIRST_SAMPLE;
            loop {
                sleep(pause).await;
                pause = (pause * 2).min(SAMPLE_INTERVAL);
                if let Some(usage) = measure(engine, id).await {
                    let so_far = consumed.get_or_insert_default();
                    so_far.cpu_time = so_far.cpu_time.max((usage.user + usage.system).into());
                    so_far.peak_memory = so_far.peak_memory.max(usage.resident);
                }
            }
        };
        let exit = tokio::select! {
            never = sample, if self.witness.is_some() => never,
            exit = end(engine, id, is_same_boot) => exit,
            never = copy => never,
        };
        if let (Some(copier), Ok(client)) = (&mut copier, engine.client()) {
            copier.copy(&client, id, false).await;
        }
        if let Some(witness) = self.witness.as_ref().filter(|_| exit.is_some()) {
            let _ = timeout(WITNESS_TIMEOUT, witness.closed()).await;
        }
        let interrupted = match witness::end_cause(&self.directory) {
            Some(EndCause::Interrupted) => !self.was_signalled.load(Ordering::Relaxed),
            Some(EndCause::EndedByItself) => false,
            None => !is_same_boot,
        };
        exit.map(|exit| Exit {
            interrupted,
            consumed,
            ..exit
        })
    }
}

/// `None` if someone else has removed the container, or it never started and may not.
async fn end(engine: &Engine, id: &str, may_start: bool) -> Option<Exit> {
    loop {
        let state = match inspect(engine, id).await {
            Ok(found) => found.state.unwrap_or_default(),
            Err(error) if is_not_found(&error) => return None,
            Err(_) => {
                sleep(RETRY).await;
                continue;
            }
        };
        if state.status == Some(ContainerStateStatusEnum::CREATED) && !may_start {
            return None;
        }
        let next = async {
            let client = engine.client()?;
            if state.status == Some(ContainerStateStatusEnum::CREATED) {
                // The last agent died just before it would have started it.
                return client.start_container(id, None).await;
            }
            match client
                .wait_container(id, None::<WaitContainerOptions>)
                .next()
                .await
            {
                Some(Err(Error::DockerContainerWaitError { .. }) | Ok(_)) => Ok(()),
                Some(Err(error)) => Err(error),
                None => Err(Error::RequestTimeoutError),
            }
        };
        if state.running != Some(true) && state.status != Some(ContainerStateStatusEnum::CREATED) {
            let code = state
                .exit_code
                .and_then(|code| code.try_into().ok())
                .unwrap_or(-1);
            let finished = state.finished_at.as_deref().and_then(nanoseconds);
            return Some(Exit {
                code,
                signal: 0,
                time: finished.map_or_else(now, Timestamp),
                oom_killed: code != 0 && state.oom_killed == Some(true),
                interrupted: false,
                consumed: None,
            });
        }
        match next.await {
            Ok(()) => {}
            Err(error) if state.running != Some(true) && status(&error).is_some() => return None,
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn measure(engine: &Engine, id: &str) -> Option<Usage> {
    let options = StatsOptions {
        stream: false,
        one_shot: true,
    };
    let measure = async {
        let client = engine.client().ok()?;
        let stats = client.stats(id, Some(options)).next().await?.ok()?;
        let (cpu, memory) = (stats.cpu_stats?, stats.memory_stats?);
        let (time, throttling) = (cpu.cpu_usage?, cpu.throttling_data.unwrap_or_default());
        let span = |nanos: Option<u64>| Duration::from_nanos(nanos.unwrap_or(0));
        // The two versions of cgroups have different names for these.
        let part = |names: [&str; 2]| {
            names
                .iter()
                .find_map(|name| memory.stats.as_ref()?.get(*name).copied())
        };
        Some(Usage {
            user: span(time.usage_in_usermode),
            system: span(time.usage_in_kernelmode),
            throttled: span(throttling.throttled_time),
            throttled_periods: throttling.throttled_periods.unwrap_or(0),
            resident: part(["rss", "anon"]).unwrap_or(0),
            cache: part(["cache", "file"]).unwrap_or(0),
            shared: part(["total_shmem", "shmem"]).unwrap_or(0),
            charged: memory.usage?,
        })
    };
    timeout(STATS_TIMEOUT, measure).await.ok()?
}

impl Process for Container {
    fn start_time(&self) -> Timestamp {
        self.record.time
    }

    fn address(&self) -> Option<IpAddr> {
        self.record.address
    }

    fn stop_signal(&self) -> i32 {
        self.record.stop_signal
    }

    fn signal(&self, signal: i32) {
        if [libc::SIGTERM, self.record.stop_signal].contains(&signal) {
            self.was_signalled.store(true, Ordering::Relaxed);
        }
        self.meanwhile(self.send(signal));
    }

    fn stop(&self, signal: i32, timeout: Duration) {
        let (ask, kill) = (self.send(signal), self.send(libc::SIGKILL));
        self.meanwhile(async move {
            ask.await;
            sleep(timeout).await;
            kill.await;
        });
    }

    fn wait(&self) -> BoxFuture<'_, Option<Exit>> {
        let mut ended = self.ended.clone();
        async move {
            match ended
                .wait_for(Option::is_some)
                .await
                .map(|ended| ended.flatten())
            {
                Ok(exit) => exit,
                // The runtime is shutting down, which says nothing about the task.
                Err(_) => std::future::pending().await,
            }
        }
        .boxed()
    }

    fn usage(&self) -> BoxFuture<'_, Usage> {
        measure(&self.engine, &self.record.id)
            .map(Option::unwrap_or_default)
            .boxed()
    }

    fn enter(&self, command: Command) -> BoxFuture<'_, Result<Session, CommandError>> {
        let begun = super::session::begin(&self.engine, &self.record.id, command);
        let failed = |error| CommandError::Driver(Box::new(EngineError(error)));
        begun.map(move |begun| begun.map_err(failed)).boxed()
    }
}

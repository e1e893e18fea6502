//! One run of a task as a container, from its creation to its removal.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum};
use bollard::query_parameters::{KillContainerOptions, StatsOptions, WaitContainerOptions};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use muster_model::time::Timestamp;
use nix::libc;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::logs::{Copier, Destination, nanoseconds};
use super::{Engine, explain, is_not_found, status};
use crate::driver::command::{Command, Session};
use crate::driver::{Exit, Failure, Launch, Process, Usage, signal_number};
use crate::files::{self, Outlast, PRIVATE};
use crate::{host, now};

// The files in the run's directory.
const RECORD: &str = "container";
const OUTCOME: &str = "container-outcome";
const BOOKMARK: &str = "container-logs";

/// Between attempts to reach an engine that is away. The container may well run on meanwhile.
const RETRY: Duration = Duration::from_secs(1);
const STATS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    id: String,
    /// A container that is found stopped after a reboot did not end of its own accord.
    boot: String,
    time: Timestamp,
    address: Option<IpAddr>,
    stop_signal: i32,
    logs: Option<Destination>,
}

/// `None` while it runs.
type Ended = Option<Option<Exit>>;

pub(super) struct Container {
    engine: Engine,
    record: Record,
    ended: watch::Receiver<Ended>,
    _watcher: AbortOnDropHandle<()>,
}

impl Container {
    pub(super) async fn start(
        engine: &Engine,
        launch: &Launch<'_>,
        definition: ContainerCreateBody,
    ) -> Result<Arc<Self>, Failure> {
        let unsaved = |error: files::FileError| Failure::Setup(error.to_string());
        files::remove_tree(launch.run_dir).map_err(unsaved)?;
        files::create_dir(launch.run_dir, PRIVATE).map_err(unsaved)?;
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
        };
        let save =
            |record: &Record| files::save(&launch.run_dir.join(RECORD), record, Outlast::Process);
        let started = async {
            // A container that the next agent could not find must not start.
            save(&record).map_err(unsaved)?;
            let start = async { engine.client()?.start_container(&record.id, None).await };
            start.await.map_err(|error| failure("start", error))
        };
        if let Err(failure) = started.await {
            let _ = files::remove_tree(launch.run_dir);
            engine.remove(&record.id).await;
            return Err(failure);
        }
        if let Ok(found) = inspect(engine, &record.id).await {
            record.learn(found);
            let _ = save(&record);
        }
        Ok(Self::watch(engine, record, launch.run_dir))
    }

    pub(super) fn find(engine: &Engine, run_dir: &Path) -> Option<Arc<Self>> {
        let record: Record = files::load(&run_dir.join(RECORD)).ok()??;
        (record.boot == host::boot() || run_dir.join(OUTCOME).exists())
            .then(|| Self::watch(engine, record, run_dir))
    }

    fn watch(engine: &Engine, record: Record, run_dir: &Path) -> Arc<Self> {
        let (announce, ended) = watch::channel(None);
        let watching = see_through(engine.clone(), record.clone(), run_dir.to_owned());
        let watcher =
            tokio::spawn(watching.map(move |exit| announce.send_modify(|it| *it = Some(exit))));
        Arc::new(Self {
            engine: engine.clone(),
            record,
            ended,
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
        let networks = found.network_settings.and_then(|it| it.networks);
        let addresses = networks.unwrap_or_default().into_values();
        self.address = addresses.filter_map(|it| it.ip_address?.parse().ok()).min();
        let signal = found
            .config
            .and_then(|it| it.stop_signal)
            .unwrap_or_default();
        let signal = signal.parse().ok().or_else(|| signal_number(&signal));
        self.stop_signal = signal.unwrap_or(libc::SIGTERM);
    }
}

/// As Nomad names it. The position keeps apart names that differ only in what the engine refuses.
fn name(launch: &Launch<'_>) -> String {
    let (task, id) = (&launch.task.name, launch.allocation.id());
    let allowed = |each: char| each.is_ascii_alphanumeric() || "_.-".contains(each);
    if task.starts_with(|first: char| first.is_ascii_alphanumeric()) && task.chars().all(allowed) {
        return format!("{task}-{id}");
    }
    let mut tasks = launch.allocation.group().tasks.iter();
    let position = tasks.position(|each| each.name == *task).unwrap_or(0);
    format!("task-{id}-{position}")
}

/// The engine answers 400 to a definition that it will never take.
fn failure(action: &str, error: Error) -> Failure {
    let lasting = status(&error) == Some(400);
    let why = format!("cannot {action} the container: {}", explain(error));
    if lasting {
        Failure::Driver(why)
    } else {
        Failure::Passing(why)
    }
}

async fn inspect(engine: &Engine, id: &str) -> Result<ContainerInspectResponse, Error> {
    engine.client()?.inspect_container(id, None).await
}

/// Keeps the container's output and its exit status, and then removes it.
async fn see_through(engine: Engine, record: Record, run_dir: PathBuf) -> Option<Exit> {
    let (id, outcome) = (&record.id, run_dir.join(OUTCOME));
    let mut exit = files::load(&outcome).unwrap_or(None);
    if exit.is_none() {
        let mut copier = record.logs.as_ref().and_then(|logs| {
            let opened = Copier::open(logs, &run_dir.join(BOOKMARK));
            (opened.inspect_err(|error| {
                tracing::warn!("cannot keep the output of container {id}: {error}")
            }))
            .ok()
        });
        let follow = async {
            loop {
                if let (Some(copier), Ok(client)) = (&mut copier, engine.client()) {
                    copier.copy(&client, id, true).await;
                }
                sleep(RETRY).await;
            }
        };
        exit = tokio::select! {
            exit = end(&engine, id) => exit,
            never = follow => never,
        };
        if let (Some(copier), Ok(client)) = (&mut copier, engine.client()) {
            copier.copy(&client, id, false).await;
        }
        if let Some(exit) = exit {
            // Finished work must not run again, even after a power cut.
            let save = move || files::save(&outcome, &exit, Outlast::PowerLoss);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(save).await {
                tracing::error!("{error}");
            }
        }
    }
    engine.remove(id).await;
    exit
}

/// `None` if someone else has removed the container.
async fn end(engine: &Engine, id: &str) -> Option<Exit> {
    loop {
        let state = match inspect(engine, id).await {
            Ok(found) => found.state.unwrap_or_default(),
            Err(error) if is_not_found(&error) => return None,
            Err(_) => {
                sleep(RETRY).await;
                continue;
            }
        };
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
                .and_then(|it| it.try_into().ok())
                .unwrap_or(-1);
            let finished = state.finished_at.as_deref().and_then(nanoseconds);
            return Some(Exit {
                code,
                signal: 0,
                time: finished.map_or_else(now, Timestamp),
                oom_killed: code != 0 && state.oom_killed == Some(true),
            });
        }
        match next.await {
            Ok(()) => {}
            Err(error) if state.running != Some(true) && status(&error).is_some() => return None,
            Err(_) => sleep(RETRY).await,
        }
    }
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
            match ended.wait_for(Option::is_some).await.map(|it| it.flatten()) {
                Ok(exit) => exit,
                // The runtime is shutting down, which says nothing about the task.
                Err(_) => std::future::pending().await,
            }
        }
        .boxed()
    }

    fn usage(&self) -> BoxFuture<'_, Usage> {
        let options = StatsOptions {
            stream: false,
            one_shot: true,
        };
        let measure = async {
            let client = self.engine.client().ok()?;
            let stats = client
                .stats(&self.record.id, Some(options))
                .next()
                .await?
                .ok()?;
            let (cpu, memory) = (stats.cpu_stats?, stats.memory_stats?);
            let (time, throttling) = (cpu.cpu_usage?, cpu.throttling_data.unwrap_or_default());
            let span = |nanos: Option<u64>| Duration::from_nanos(nanos.unwrap_or(0));
            // The two versions of cgroups have different names for these.
            let part = |names: [&str; 2]| {
                names
                    .iter()
                    .find_map(|it| memory.stats.as_ref()?.get(*it).copied())
            };
            Some(Usage {
                user: span(time.usage_in_usermode),
                system: span(time.usage_in_kernelmode),
                throttled: span(throttling.throttled_time),
                throttled_periods: throttling.throttled_periods.unwrap_or(0),
                resident: part(["rss", "anon"]).unwrap_or(0),
                cache: part(["cache", "file"]).unwrap_or(0),
                charged: memory.usage?,
            })
        };
        (timeout(STATS_TIMEOUT, measure).map(|it| it.ok().flatten().unwrap_or_default())).boxed()
    }

    fn enter(&self, command: Command) -> BoxFuture<'_, Result<Session, String>> {
        let begun = super::session::begin(&self.engine, &self.record.id, command);
        begun.map(|it| it.map_err(explain)).boxed()
    }
}

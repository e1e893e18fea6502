//! What a node tells Prometheus about its host and its tasks.
//!
//! Runners count events in the `ledger` as they happen. All else is read only because somebody scrapes. Each reading is
//! taken in the background and is never begun twice, so one that hangs delays one scrape and holds one thread.

mod host;
mod ledger;
mod rows;
mod sheet;
mod tasks;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures::future::join_all;
use muster_model::allocation::Allocation;
use prometheus::proto::MetricFamily;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

pub(crate) use self::ledger::{Account, CheckCounts, Setbacks};

use self::ledger::Ledger;
use self::sheet::Sheet;
use crate::alloc_dir::AllocDir;
use crate::config::Config;
use crate::devices::GpuLoad;
use crate::{lock, tree};

/// A scrape makes do with earlier values rather than wait any longer.
const PATIENCE: Duration = Duration::from_secs(2);
/// Of an allocation's directory, no more files than this are added up.
const MAX_FILES: u64 = 100_000;
/// After measuring a directory, the node rests this many times as long as that took.
const REST_FACTOR: u32 = 9;

/// The metrics of the agent that the node is part of.
pub type AgentMetrics = Box<dyn Fn() -> Vec<MetricFamily> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Metrics {
    ledger: Arc<Mutex<Ledger>>,
    pub(crate) of_agent: OnceLock<AgentMetrics>,
    disks: Probe<host::Disks>,
    gpus: Probe<Vec<GpuLoad>>,
    /// Held while a scrape waits for its readings.
    reading: tokio::sync::Mutex<()>,
    /// Held while allocations' directories are measured.
    walking: Arc<tokio::sync::Mutex<()>>,
}

impl Metrics {
    pub(crate) fn account(&self, allocation: Allocation) -> Account {
        Account::new(self.ledger.clone(), allocation)
    }
}

/// The last result of a call that may hang.
#[derive(Default)]
struct Probe<T> {
    last: Arc<Mutex<T>>,
    busy: Arc<tokio::sync::Mutex<()>>,
}

impl<T: Send + 'static> Probe<T> {
    /// `None` if the last call has not returned.
    fn refresh(&self, read: impl FnOnce() -> T + Send + 'static) -> Option<JoinHandle<()>> {
        let (busy, last) = (self.busy.clone().try_lock_owned().ok()?, self.last.clone());
        Some(spawn_blocking(move || {
            let value = read();
            *lock(&last) = value;
            drop(busy);
        }))
    }

    fn is_busy(&self) -> bool {
        self.busy.try_lock().is_err()
    }
}

/// What a scrape needs of the node.
pub(crate) trait Measured: Send + Sync + 'static {
    fn metrics(&self) -> &Metrics;
    fn config(&self) -> &Config;
    /// It may hang.
    fn gpu_loads(&self) -> Vec<GpuLoad>;
    fn mhz_per_core(&self) -> i64;
}

/// `held` is the number of its allocations.
pub(crate) async fn gather(node: &Arc<impl Measured>, held: usize) -> Vec<MetricFamily> {
    let _ = timeout(PATIENCE, take_readings(node)).await;
    tokio::spawn(measure_directories(node.clone()));
    let (metrics, mut sheet) = (node.metrics(), Sheet::default());
    let (gpus, mhz_per_core) = (lock(&metrics.gpus.last).clone(), node.mhz_per_core());
    let snapshot = lock(&metrics.ledger).snapshot(Instant::now());
    let stale = snapshot.stale_readings()
        + usize::from(metrics.disks.is_busy())
        + usize::from(metrics.gpus.is_busy());
    sheet.gauge(
        "client_stale_readings",
        "Tasks, disks and GPU drivers that did not answer this scrape.",
        stale as f64,
    );
    sheet.gauge(
        "client_allocations",
        "Allocations that this node holds.",
        held as f64,
    );
    host::describe(&mut sheet, &lock(&metrics.disks.last), &gpus);
    tasks::describe(&mut sheet, &snapshot, &gpus, mhz_per_core);
    sheet.finish()
}

async fn take_readings(node: &Arc<impl Measured>) {
    let metrics = node.metrics();
    let _alone = metrics.reading.lock().await;
    let (for_disks, for_gpus) = (node.clone(), node.clone());
    let mut readings = Vec::new();
    readings.extend(
        metrics
            .disks
            .refresh(move || host::disks(for_disks.config())),
    );
    readings.extend(metrics.gpus.refresh(move || for_gpus.gpu_loads()));
    let runs = lock(&metrics.ledger).begin_readings();
    for (id, task, process) in runs {
        let ledger = metrics.ledger.clone();
        readings.push(tokio::spawn(async move {
            let usage = process.usage().await;
            lock(&ledger).note_reading(id, &task, &process, usage);
        }));
    }
    join_all(readings).await;
}

/// No scrape waits for this. The next one shows the results.
async fn measure_directories(node: Arc<impl Measured>) {
    let Ok(_alone) = node.metrics().walking.clone().try_lock_owned() else {
        return;
    };
    let due = lock(&node.metrics().ledger).directories_due(Instant::now());
    for id in due {
        let (dir, began) = (AllocDir::new(&node.config().alloc_dir, id), Instant::now());
        if let Ok(size) = spawn_blocking(move || tree::measure_at_most(dir.root(), MAX_FILES)).await
        {
            lock(&node.metrics().ledger).note_directory(id, size.bytes, Instant::now());
        }
        sleep(began.elapsed() * REST_FACTOR).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_hangs_is_not_made_again() {
        let (probe, (release, released)) = (Probe::<u8>::default(), std::sync::mpsc::channel());
        let hanging = probe.refresh(move || released.recv().unwrap()).unwrap();
        assert!(probe.is_busy() && probe.refresh(|| 1).is_none());
        release.send(7).unwrap();
        hanging.await.unwrap();
        assert_eq!((*lock(&probe.last), probe.is_busy()), (7, false));
    }
}

//! What a server tells Prometheus. Events are counted here as they happen; how things stand is
//! looked up at each scrape, by [`crate::scrape`].

pub(crate) mod requests;
pub(crate) mod services;

use std::sync::Arc;
use std::time::Duration;

use muster_model::allocation::StopReason;
use muster_state::{Plan, State};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

use crate::clock::now;
use crate::store::Store;

/// From a disk's sync to a time-out, in seconds.
const LATENCIES: [f64; 12] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0,
];
/// From at once to a week, in seconds.
const WAITS: [f64; 12] = [
    0.002, 0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 21_600.0, 86_400.0, 604_800.0,
];

pub(crate) struct Meters {
    registry: Registry,
    plans: IntCounterVec,
    placements: IntCounterVec,
    waits: HistogramVec,
    evictions: IntCounterVec,
    requests: IntCounterVec,
    request_times: HistogramVec,
    calls: IntCounterVec,
    call_times: HistogramVec,
    pub(crate) recovery: Gauge,
    /// Registered only on a server that saves backups.
    pub(crate) last_backup: Gauge,
}

pub(crate) fn registered<T: Collector + Clone + 'static>(
    registry: &Registry,
    meter: prometheus::Result<T>,
) -> T {
    let meter = meter.expect("a metric's name and labels are valid constants");
    let outcome = registry.register(Box::new(meter.clone()));
    outcome.expect("no two metrics have one name");
    meter
}

impl Meters {
    pub(crate) fn new(saves_backups: bool) -> Self {
        let registry = Registry::new();
        let last_backup = Gauge::new(
            "muster_backup_last_timestamp_seconds",
            "When this server saved its newest backup; 0 if it has none.",
        );
        let elsewhere = Registry::new();
        let counter = |name: &str, help: &str, labels: &[&str]| {
            registered(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name: &str, help: &str, labels: &[&str], buckets: &[f64]| {
            let options = HistogramOpts::new(name, help).buckets(buckets.into());
            registered(&registry, HistogramVec::new(options, labels))
        };
        let recovery = Gauge::new(
            "muster_recovery_seconds",
            "How long this server took to take stock when it last became the leader.",
        );
        Self {
            plans: counter(
                "muster_plans_total",
                "Plans that this server made, by whether they were committed or stale.",
                &["result"],
            ),
            placements: counter("muster_placements_total", "Runs placed.", &["pool"]),
            waits: histogram(
                "muster_wait_seconds",
                "Time from asking to being placed, once for the runs that are placed together.",
                &["pool"],
                &WAITS,
            ),
            evictions: counter(
                "muster_evictions_total",
                "Runs stopped to give their room to others.",
                &["pool", "reason"],
            ),
            requests: counter(
                "muster_http_requests_total",
                "Requests to the HTTP API that this server answered or passed on.",
                &["route", "method", "code"],
            ),
            request_times: histogram(
                "muster_http_request_seconds",
                "Time until an answer begins, blocking queries left out.",
                &["route", "method"],
                &LATENCIES,
            ),
            calls: counter(
                "muster_outside_calls_total",
                "Calls to Kubernetes, Slurm or PBS.",
                &["system", "call", "result"],
            ),
            call_times: histogram(
                "muster_outside_call_seconds",
                "How long those calls took.",
                &["system", "call"],
                &LATENCIES,
            ),
            recovery: registered(&registry, recovery),
            last_backup: registered(
                if saves_backups { &registry } else { &elsewhere },
                last_backup,
            ),
            registry,
        }
    }

    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    pub(crate) fn placed(&self, pool: &str, runs: usize, waited: Duration) {
        let placements = self.placements.with_label_values(&[pool]);
        placements.inc_by(runs as u64);
        let waits = self.waits.with_label_values(&[pool]);
        waits.observe(waited.as_secs_f64());
    }

    pub(crate) fn evicted(&self, pool: &str, reason: StopReason) {
        let reason = match reason {
            StopReason::Preempted(_) => "preempted",
            StopReason::OverQuota => "over-quota",
            StopReason::Revoked => "revoked",
            _ => return,
        };
        self.evictions.with_label_values(&[pool, reason]).inc();
    }

    pub(crate) fn called(&self, system: &str, call: &str, succeeded: bool, took: Duration) {
        let result = if succeeded { "ok" } else { "failed" };
        self.calls.with_label_values(&[system, call, result]).inc();
        let times = self.call_times.with_label_values(&[system, call]);
        times.observe(took.as_secs_f64());
    }

    fn committed(&self, plan: &Plan, state: &State) {
        for step in &plan.steps {
            for starts in &step.starts {
                let record = state.job(&step.job);
                let asked = state.evaluations().get(starts.template.eval);
                if let Some((record, eval)) = record.zip(asked) {
                    let waited = now() - eval.wait_until.unwrap_or(eval.create_time);
                    self.placed(record.job().pool(), starts.rows.len(), waited.to_duration());
                }
            }
            for stop in step.stops.iter().filter(|it| it.reason.is_eviction()) {
                if let Some(victim) = state.allocations().get(stop.id) {
                    self.evicted(victim.job().pool(), stop.reason);
                }
            }
        }
    }
}

/// A leader's duty, so that a sum over all servers counts each plan once.
pub(crate) fn count_plans(store: &Store, meters: Arc<Meters>) -> impl Future<Output = ()> + use<> {
    let (_, mut batches) = store.feed(|batch| batch.entries.iter().any(|it| it.plan.is_some()));
    async move {
        while let Some(batch) = batches.recv().await {
            for entry in &batch.entries {
                let Some(plan) = &entry.plan else { continue };
                let result = entry.result.as_ref().map_or("stale", |_| "committed");
                meters.plans.with_label_values(&[result]).inc();
                if entry.result.is_ok() {
                    meters.committed(plan, &batch.state);
                }
            }
        }
    }
}

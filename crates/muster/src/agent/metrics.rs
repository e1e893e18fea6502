//! `/v1/metrics`: the server's, the node's and the process's, for Prometheus or in Nomad's JSON.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use muster_api::transport::Transport;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::statvfs::statvfs;
use nix::sys::time::TimeValLike;
use nix::unistd::{SysconfVar, sysconf};
use prometheus::proto::{Metric, MetricFamily, MetricType};
use prometheus::{Counter, Gauge, Opts, Registry, TEXT_FORMAT, TextEncoder};
use serde_json::{Map, Value, json};

use super::roles::Roles;

pub(super) async fn serve(State(roles): State<Arc<Roles>>, uri: Uri) -> Response {
    let mut pairs = uri.query().unwrap_or_default().split('&');
    // An agent with both roles may also be scraped as a node, by way of a server.
    let wants_node = !pairs.clone().any(|pair| pair == "type=server");
    let mut families = of_agent(&roles.certificate_holder);
    if let Some(server) = &roles.server {
        families.extend(server.metrics().await);
        families.extend(of_server_disk(&roles.settings.server.data_dir).unwrap_or_default());
    }
    if let Some(node) = roles.node.as_ref().filter(|_| wants_node) {
        families.extend(node.metrics().await);
    }
    match pairs.find_map(|pair| pair.strip_prefix("format=")) {
        Some("prometheus") => match TextEncoder::new().encode_to_string(&families) {
            Ok(text) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        },
        None | Some("" | "json") => Json(as_json(&families)).into_response(),
        Some(_) => (StatusCode::BAD_REQUEST, "format must be prometheus or json").into_response(),
    }
}

pub(super) fn of_agent(certificate_holder: &Transport) -> Vec<MetricFamily> {
    of_process(certificate_holder).unwrap_or_default()
}

fn add_gauge(registry: &Registry, options: Opts, value: f64) -> prometheus::Result<()> {
    let gauge = Gauge::with_opts(options)?;
    gauge.set(value);
    registry.register(Box::new(gauge))
}

fn of_server_disk(directory: &Path) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::new();
    if let Ok(disk) = statvfs(directory) {
        for (name, help, blocks) in [
            (
                "muster_server_disk_bytes",
                "The size of the file system that holds the server's data.",
                disk.blocks(),
            ),
            (
                "muster_server_disk_available_bytes",
                "What is free of it.",
                disk.blocks_available(),
            ),
        ] {
            add_gauge(
                &registry,
                Opts::new(name, help),
                blocks as f64 * disk.fragment_size() as f64,
            )?;
        }
    }
    Ok(registry.gather())
}

fn of_process(certificate_holder: &Transport) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::new();
    let gauge = |options, value| add_gauge(&registry, options, value);
    let build = Opts::new("muster_build_info", "The agent's release.");
    gauge(build.const_label("version", env!("CARGO_PKG_VERSION")), 1.0)?;
    if let Some(certificate) = certificate_holder.certificate() {
        for (name, help, time) in [
            (
                "muster_certificate_issued_timestamp_seconds",
                "Since when the agent's certificate holds.",
                certificate.issued,
            ),
            (
                "muster_certificate_expiry_timestamp_seconds",
                "When it expires.",
                certificate.expiry,
            ),
        ] {
            gauge(Opts::new(name, help), time.0 as f64 / 1e9)?;
        }
    }
    if let Some(bytes) = resident_bytes() {
        gauge(
            Opts::new("process_resident_memory_bytes", "The agent's memory."),
            bytes,
        )?;
    }
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let spent = Counter::new("process_cpu_seconds_total", "The agent's CPU time.")?;
        spent.inc_by((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6);
        registry.register(Box::new(spent))?;
    }
    Ok(registry.gather())
}

fn resident_bytes() -> Option<f64> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: f64 = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * sysconf(SysconfVar::PAGE_SIZE).ok()?? as f64)
}

fn as_json(families: &[MetricFamily]) -> Value {
    let list = |kind, describe: fn(&Metric) -> Value| {
        let families = families.iter().filter(|it| it.get_field_type() == kind);
        let rows = families.flat_map(|family| {
            family.get_metric().iter().map(|metric| {
                let labels = metric.get_label().iter();
                let labels: Map<_, _> = labels
                    .map(|it| (it.name().into(), it.value().into()))
                    .collect();
                let mut row = describe(metric);
                (row["Name"], row["Labels"]) = (family.name().into(), labels.into());
                row
            })
        });
        rows.collect::<Vec<_>>()
    };
    json!({
        "Timestamp": jiff::Timestamp::try_from(SystemTime::now()).ok().map(|it| it.to_string()),
        "Gauges": list(MetricType::GAUGE, |it| json!({"Value": it.get_gauge().get_value()})),
        "Counters": list(MetricType::COUNTER, |it| json!({"Sum": it.get_counter().get_value()})),
        "Samples": list(MetricType::HISTOGRAM, |it| {
            let all = it.get_histogram();
            json!({"Count": all.get_sample_count(), "Sum": all.get_sample_sum()})
        }),
        "Points": [],
    })
}

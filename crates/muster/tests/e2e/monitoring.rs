//! Metrics, the rules and the dashboard that read them, and structured logs.

mod usage;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Agent, Cluster, FOREVER, job, task, until};
use crate::machine::{has, succeeds};
use crate::shell::Run;

const QUEUES: &str = "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [
  {name: default, resources: {guaranteed: {memory: 1Gi}, max: {memory: 2Gi}}}]}]}]";

fn shipped() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/monitoring")
}

fn scrape(agent: &Agent) -> String {
    let (status, text) = agent.request("GET", "/v1/metrics?format=prometheus", "");
    assert_eq!(status, 200, "{text}");
    text
}

fn metrics_named_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !it.is_ascii_lowercase() && it != '_');
    words
        .filter(|it| it.starts_with("muster_") || it.starts_with("process_"))
        .collect()
}

/// A cluster in which one job has evicted another, which now waits.
pub(crate) fn eventful_cluster() -> Cluster {
    let settings =
        "default_scheduler_config {\n preemption_config { service_scheduler_enabled = true }\n}";
    let cluster = Cluster::with_settings(settings, "client { cpu_total_compute = 15 }");
    cluster
        .server
        .change("PUT", "/v1/queues/config", &json!({"Source": QUEUES}));
    for (name, priority) in [("low", 10), ("high", 90)] {
        let mut job = job(
            name,
            "service",
            json!({"Tasks": [task("main", FOREVER, json!({}))]}),
        );
        job["Priority"] = priority.into();
        cluster.launch(&job);
    }
    cluster
}

#[test]
fn metrics_tell_what_happened_and_are_those_that_the_rules_and_the_dashboard_read() {
    let cluster = eventful_cluster();
    for line in [
        "muster_raft_leader 1",
        "muster_placements_total{pool=\"default\"} 2",
        "muster_wait_seconds_count{pool=\"default\"} 2",
        "muster_evictions_total{pool=\"default\",reason=\"preempted\"} 1",
        "muster_allocations{pool=\"default\",status=\"running\"} 1",
        "muster_nodes{pool=\"default\",status=\"ready\"} 1",
        "muster_pool_used{pool=\"default\",resource=\"memory\"} 16777216",
        "muster_queue_used{partition=\"default\",queue=\"root.default\",resource=\"vcore\"} 0.004",
        "muster_queue_jobs{partition=\"default\",queue=\"root\",state=\"waiting\"} 1",
        "muster_http_requests_total{code=\"200\",method=\"PUT\",route=\"jobs\"} 2",
    ] {
        let same_metric = || {
            let (text, name) = (scrape(&cluster.server), line.rsplit_once(' ').unwrap().0);
            text.lines()
                .find(|it| it.starts_with(name))
                .unwrap_or_default()
                .to_owned()
        };
        until(same_metric, line);
    }
    assert!(scrape(&cluster.node).contains("muster_client_allocations 2"));
    let gauges = cluster.server.get("/v1/metrics")["Gauges"].clone();
    let leader = json!({"Name": "muster_raft_leader", "Labels": {}, "Value": 1.0});
    assert!(gauges.as_array().unwrap().contains(&leader), "{gauges}");

    let text = scrape(&cluster.server);
    let of_node = scrape(&cluster.node);
    let served = &metrics_named_in(&text) | &metrics_named_in(&of_node);
    // These take a GPU, a fault or a setting. The tests of `usage` and of the alerts see them.
    let seen_elsewhere = [
        include_str!("monitoring/usage.rs"),
        include_str!("servers/alerts.rs"),
    ]
    .map(metrics_named_in);
    for file in ["alerts.yml", "dashboard.json"] {
        let queries = fs::read_to_string(shipped().join(file)).unwrap();
        let mut read = metrics_named_in(&queries);
        read.retain(|name| !served.contains(name) && !name.starts_with("muster_outside_"));
        read.retain(|name| !seen_elsewhere.iter().any(|names| names.contains(name)));
        assert_eq!(read, [].into(), "{file} reads what is not served");
    }

    if has("promtool", succeeds("promtool", &["--version"])) {
        let promtool = |line: &str, input: &str| {
            let mut command = Command::new("promtool");
            command.args(line.split(' ')).current_dir(shipped());
            Run::of(command, input).exits(0);
        };
        promtool("check metrics", &text);
        promtool("check metrics", &of_node);
        promtool("check config prometheus.yml", "");
        promtool("test rules alerts.test.yml", "");
        promtool("check rules /dev/stdin", &dashboard_as_rules());
    }
}

/// promtool checks the queries of rules, and no others.
fn dashboard_as_rules() -> String {
    let text = fs::read_to_string(shipped().join("dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&text.replace("$__rate_interval", "5m")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.filter_map(|it| it["targets"].as_array()).flatten();
    let rules =
        (queries.zip(0..)).map(|(it, n)| json!({"record": format!("r{n}"), "expr": it["expr"]}));
    json!({"groups": [{"name": "panels", "rules": rules.collect::<Vec<_>>()}]}).to_string()
}

#[test]
fn prometheus_finds_the_nodes_and_reaches_them_through_a_server() {
    if !has("promtool", succeeds("promtool", &["--version"])) {
        return;
    }
    let cluster = Cluster::start();
    let (file, text) = (
        cluster.scratch("prometheus.yml"),
        fs::read_to_string(shipped().join("prometheus.yml")).unwrap(),
    );
    fs::write(
        &file,
        text.replace("127.0.0.1:4646", &cluster.server.address),
    )
    .unwrap();
    let mut command = Command::new("promtool");
    command
        .args(["check", "service-discovery", "--timeout=2s"])
        .arg(&file)
        .arg("muster-nodes");
    let run = Run::of(command, "");
    let found: Value = serde_json::from_str(&run.exits(0).stdout).unwrap();
    let label = |name: &str| {
        found[0]["labels"][name]
            .as_str()
            .unwrap_or_else(|| panic!("no {name} in {found}"))
    };
    assert_eq!(
        ["job", "instance", "pool", "__address__"].map(label),
        ["muster", "n1", "default", &cluster.server.address]
    );
    let path = format!(
        "{}?node_id={}",
        label("__metrics_path__"),
        label("__param_node_id")
    );
    let (status, passed_on) = cluster.server.request("GET", &path, "");
    assert_eq!(status, 200, "{passed_on}");
    assert_eq!(
        metrics_named_in(&passed_on),
        metrics_named_in(&scrape(&cluster.node))
    );
}

#[test]
fn an_agent_with_both_roles_can_be_scraped_as_a_server_alone() {
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "dev", "", &["-dev"]);
    let (_, as_server) = agent.request("GET", "/v1/metrics?format=prometheus&type=server", "");
    assert!(as_server.contains("muster_raft_term") && !as_server.contains("muster_host_"));
    assert!(scrape(&agent).contains("muster_host_memory_bytes"));
}

#[test]
fn with_acls_metrics_take_a_token() {
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "dev", "", &["-dev", "-acl-enabled"]);
    for path in ["/v1/metrics", "/v1/client/metrics", "/v1/nodes/targets"] {
        assert_eq!(agent.request("GET", path, "").0, 403, "{path}");
    }
}

#[test]
fn every_line_of_a_structured_log_is_an_object() {
    let directory = tempfile::tempdir().unwrap();
    let config = "log_json = true\ntelemetry { statsd_address = \"x\" }";
    let mut agent = Agent::start(
        directory.path(),
        "dev",
        config,
        &["-dev", "-log-level=info"],
    );
    let log = directory.path().join("log");
    agent.end(Signal::SIGINT);
    agent.log_to(&log);
    agent.start_again();
    agent.end(Signal::SIGINT);
    let text = fs::read_to_string(log).unwrap();
    let lines: Vec<Value> = text
        .lines()
        .map(|it| serde_json::from_str(it).expect(it))
        .collect();
    let leading = lines
        .iter()
        .find(|it| it["message"] == "leading the cluster");
    assert!(leading.unwrap()["term"].is_u64(), "{text}");
    assert!(lines.iter().any(|it| it["level"] == "WARN"), "{text}");
}

//! Each shipped alert, on the metrics of real agents that have its fault.
//!
//! The rules wait for minutes or hours. So the agents are scraped twice, and `promtool` is given
//! series that go on as they changed between the two scrapes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use nix::libc;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::quorum::{Quorum, gauge, put_variable, start_server, write_keys};
use crate::cluster::{Agent, Cluster, FOREVER, is_alive, job, task, until};
use crate::harness::in_this_test;
use crate::machine::{has, succeeds};
use crate::shell::Run;

fn rules() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/monitoring/alerts.yml")
}

struct Scrape {
    time: Instant,
    values: BTreeMap<String, f64>,
}

/// As Prometheus would, with the labels `job` and `instance`, and the series `up`.
fn scrape<'a>(agents: impl IntoIterator<Item = &'a Agent>) -> Scrape {
    let (rules, mut values) = (fs::read_to_string(rules()).unwrap(), BTreeMap::new());
    for (number, agent) in agents.into_iter().enumerate() {
        let target = format!("job=\"muster\",instance=\"{number}\"");
        let text = match is_alive(&agent.pid()) {
            true => agent.request("GET", "/v1/metrics?format=prometheus", "").1,
            false => String::new(),
        };
        values.insert(format!("up{{{target}}}"), (!text.is_empty()).into());
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
            if rules.contains(name) {
                values.insert(format!("{name}{{{target},{labels}"), value.parse().unwrap());
            }
        }
    }
    let time = Instant::now();
    Scrape { time, values }
}

/// Checks which alerts fire once things have gone on for `minutes` as between the two scrapes.
#[track_caller]
fn assert_firing(first: &Scrape, second: &Scrape, minutes: u32, expected: &[&str]) {
    if !has("promtool", succeeds("promtool", &["--version"])) {
        return;
    }
    let seconds = (second.time - first.time).as_secs_f64();
    let continued = |(series, value): (&String, &f64)| {
        let rise = (value - first.values.get(series).unwrap_or(&0.0)).max(0.0);
        json!({"series": series, "values": format!("{value}+{}x{minutes}", rise * 60.0 / seconds)})
    };
    let sample = |name| json!({"labels": format!("{{alertname={name:?}}}"), "value": 1});
    let test = json!({"rule_files": [rules()], "tests": [{
        "interval": "1m",
        "input_series": second.values.iter().map(continued).collect::<Vec<_>>(),
        "promql_expr_test": [{
            "expr": "group by (alertname) (ALERTS{alertstate=\"firing\"})",
            "eval_time": format!("{minutes}m"),
            "exp_samples": expected.iter().map(sample).collect::<Vec<_>>(),
        }],
    }]});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, test.to_string()).unwrap();
    let mut command = Command::new("promtool");
    command.args(["test", "rules"]).arg(file.path());
    Run::of(command, "").exits(0);
}

#[track_caller]
fn assert_steadily_firing<'a>(
    agents: impl IntoIterator<Item = &'a Agent> + Copy,
    minutes: u32,
    expected: &[&str],
) {
    assert_firing(&scrape(agents), &scrape(agents), minutes, expected);
}

fn service(name: &str, priority: u32, count: u32) -> Value {
    let group = json!({"Count": count, "Tasks": [task("main", FOREVER, json!({}))]});
    let mut job = job(name, "service", group);
    job["Priority"] = priority.into();
    job
}

#[test]
fn every_alert_has_a_test_here() {
    let rules = fs::read_to_string(rules()).unwrap();
    let names = rules
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "));
    let mut untested: BTreeSet<_> = names.collect();
    untested.retain(|name| !include_str!("alerts.rs").contains(&format!("{name:?}")));
    assert_eq!(untested, [].into());
}

#[test]
fn dead_servers() {
    let mut quorum = Quorum::start();
    let [leader, first, second] = quorum.roles();
    let answering =
        |quorum: &Quorum| gauge(&quorum.servers[leader], "muster_raft_answering_servers");
    until(|| answering(&quorum), Some(3.0));
    assert_steadily_firing(&quorum.servers, 60, &[]);

    quorum.kill(first);
    until(|| answering(&quorum), Some(2.0));
    assert_steadily_firing(
        &quorum.servers,
        6,
        &["MusterAgentDown", "MusterServerMissing"],
    );

    quorum.kill(leader);
    let before = scrape(&quorum.servers);
    assert_eq!(put_variable(&quorum.servers[second], "a", "x").0, 503);
    let expected = [
        "MusterAgentDown",
        "MusterNoLeader",
        "MusterRequestsTurnedAway",
    ];
    assert_firing(&before, &scrape(&quorum.servers), 10, &expected);

    quorum.kill(second);
    assert_steadily_firing(&quorum.servers, 3, &["MusterAgentDown", "MusterNoLeader"]);
}

#[test]
fn a_leader_that_keeps_changing() {
    let mut quorum = Quorum::start();
    let (leader, before) = (quorum.roles()[0], scrape(&quorum.servers));
    quorum.servers[leader].end(Signal::SIGTERM);
    quorum.revive(leader);
    let leader = &quorum.servers[quorum.roles()[0]];
    until(|| gauge(leader, "muster_raft_answering_servers"), Some(3.0));
    let mut after = scrape(&quorum.servers);
    // The series of whichever server leads come and go, and do not grow.
    after
        .values
        .retain(|series, _| series.starts_with("muster_raft_term"));
    assert_firing(&before, &after, 5, &["MusterFrequentElections"]);
}

#[test]
fn a_server_with_the_wrong_key() {
    let directory = tempfile::tempdir().unwrap();
    write_keys(directory.path(), "s", "a");
    let mut server = start_server(directory.path(), "s", &[]);
    assert_eq!(put_variable(&server, "a", "x").0, 200);
    server.end(Signal::SIGKILL);
    write_keys(directory.path(), "s", "b");
    server.start_again();
    assert_steadily_firing([&server], 16, &["MusterVariablesKeyDiffers"]);
}

/// Of the threads that wake for questions about the queues, the planner's was started last.
fn planner_thread(server: &Agent) -> libc::pid_t {
    let sleeps = || -> BTreeMap<libc::pid_t, u64> {
        let threads = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap();
        let count = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status")).ok()?;
            let count = status
                .lines()
                .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?;
            Some((
                thread.file_name().to_str()?.parse().ok()?,
                count.trim().parse().ok()?,
            ))
        };
        threads.flatten().filter_map(count).collect()
    };
    let before = sleeps();
    (0..60).for_each(|_| assert_eq!(server.request("GET", "/v1/queues", "").0, 200));
    let mut woken = sleeps();
    woken.retain(|thread, count| {
        before
            .get(thread)
            .is_some_and(|before| *count >= before + 30)
    });
    woken.into_keys().max().unwrap()
}

#[test]
fn a_planner_that_is_stuck() {
    let directory = tempfile::tempdir().unwrap();
    let server = start_server(directory.path(), "s", &[]);
    until(|| gauge(&server, "muster_planner_up"), Some(1.0));
    let planner = planner_thread(&server);
    // Only a debugger can stop one thread of a process. It is let go when the tracing thread ends.
    std::thread::scope(|threads| {
        threads.spawn(in_this_test(|| {
            // SAFETY: neither request reads or writes memory, and the thread is that of this test's own child.
            let is_stopped = unsafe {
                libc::ptrace(libc::PTRACE_SEIZE, planner, 0usize, 0usize) == 0
                    && libc::ptrace(libc::PTRACE_INTERRUPT, planner, 0usize, 0usize) == 0
            };
            if has("ptrace", is_stopped) {
                let stuck = scrape([&server]);
                let later = Scrape {
                    time: Instant::now(),
                    values: stuck.values.clone(),
                };
                assert_firing(&stuck, &later, 3, &["MusterPlannerStalled"]);
                assert_eq!(server.request("GET", "/v1/queues", "").0, 429);
            }
        }));
    });
}

#[test]
fn a_silent_node() {
    let mut cluster =
        Cluster::with_server_settings("min_heartbeat_ttl = \"1s\"\nheartbeat_grace = \"1s\"");
    cluster.node.end(Signal::SIGKILL);
    until(
        || cluster.server.get("/v1/nodes")[0]["Status"].clone(),
        "down",
    );
    assert_steadily_firing([&cluster.server], 6, &["MusterNodesDown"]);
}

#[test]
fn a_kubernetes_that_hangs_up() {
    let directory = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {}}],
    });
    std::thread::spawn(move || {
        listener
            .incoming()
            .for_each(drop::<std::io::Result<TcpStream>>)
    });
    let file = directory.path().join("kubeconfig");
    fs::write(&file, kubeconfig.to_string()).unwrap();
    let config = format!(
        "data_dir = {:?}\nkubernetes \"k\" {{ kubeconfig = {file:?} }}",
        directory.path().join("s")
    );
    let server = Agent::start(directory.path(), "s", &config, &["-server"]);
    until(
        || gauge(&server, "muster_outside_up{system=\"k\"}"),
        Some(0.0),
    );
    assert_steadily_firing([&server], 6, &["MusterOutsideSystemInTrouble"]);
}

#[test]
fn a_queue_that_waits_for_its_guarantee() {
    let cluster = Cluster::with_settings("", "client { cpu_total_compute = 15 }");
    let queues = "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [
      {name: default, resources: {guaranteed: {memory: 32Mi}}}]}]}]";
    let server = &cluster.server;
    server.change("PUT", "/v1/queues/config", &json!({"Source": queues}));
    cluster.submit(&service("starved", 50, 2));
    let wait = "muster_queue_longest_wait_seconds{partition=\"default\",queue=\"root.default\"}";
    until(|| gauge(server, wait).is_some(), true);
    let before = scrape([server]);
    let waited = gauge(server, wait).unwrap();
    until(|| gauge(server, wait) > Some(waited + 1.0), true);
    let after = scrape([server]);
    assert_firing(&before, &after, 31, &["MusterGuaranteeNotMet"]);
    assert_firing(
        &before,
        &after,
        12 * 60,
        &["MusterGuaranteeNotMet", "MusterLongWait"],
    );
}

#[test]
fn work_that_starts_only_by_evicting() {
    let settings =
        "default_scheduler_config {\n preemption_config { service_scheduler_enabled = true }\n}";
    let cluster = Cluster::with_settings(settings, "client { cpu_total_compute = 15 }");
    let server = &cluster.server;
    let placed = || gauge(server, "muster_placements_total{pool=\"default\"}");
    cluster.place(&service("low", 10, 1));
    until(placed, Some(1.0));
    let before = scrape([server]);
    cluster.place(&service("high", 90, 1));
    until(placed, Some(2.0));
    let evicted = "muster_evictions_total{pool=\"default\",reason=\"preempted\"}";
    until(|| gauge(server, evicted), Some(1.0));
    assert_firing(&before, &scrape([server]), 60, &["MusterEvictionChurn"]);
}

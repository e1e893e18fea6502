//! Each shipped alert, on the metrics of real agents that have its fault.
//!
//! The rules wait for minutes or hours. So the agents are scraped twice, and `promtool` is given
//! series that go on as they changed between the two scrapes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Instant, SystemTime};

use muster_api::transport::{Authority, NewKey, Subject};
use muster_model::time::{Span, Timestamp};
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::quorum::{Quorum, gauge, put_variable, start_server, write_keys};
use crate::cluster::{Agent, Cluster, FOREVER, is_alive, job, task, until};
use crate::exec::{Isolating, jailed};
use crate::harness::in_this_test;
use crate::machine::{has, succeeds, unmount_below};
use crate::shell::Run;

fn rules() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/monitoring/alerts.yml")
}

struct Scrape {
    time: Instant,
    values: BTreeMap<String, f64>,
}

/// Without the disks, which are those of whatever machine runs the test.
fn scrape<'a>(agents: impl IntoIterator<Item = &'a Agent>) -> Scrape {
    let mut all = scrape_with_disks(agents);
    all.values
        .retain(|series, _| !series.contains("_disk_available_"));
    all
}

/// As Prometheus would, with the labels `job` and `instance`, and the series `up`.
fn scrape_with_disks<'a>(agents: impl IntoIterator<Item = &'a Agent>) -> Scrape {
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
                // promtool's clock starts at 0.
                let start = if name.ends_with("_timestamp_seconds") {
                    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
                } else {
                    0.0
                };
                values.insert(
                    format!("{name}{{{target},{labels}"),
                    value.parse::<f64>().unwrap() - start,
                );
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
        let change = (value - first.values.get(series).unwrap_or(&0.0)) * 60.0 / seconds;
        let step = if series.starts_with("muster_host_disk_available_bytes") {
            change
        } else {
            change.max(0.0)
        };
        json!({"series": series, "values": format!("{value}{step:+}x{minutes}")})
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

#[track_caller]
fn await_healthy(cluster: &Cluster, job: &str, copies: f64) {
    let series =
        format!("muster_service_healthy{{group=\"g\",job_id={job:?},namespace=\"default\"}}");
    until(|| gauge(&cluster.server, &series), Some(copies));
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
    let tolerance =
        |quorum: &Quorum| gauge(&quorum.servers[leader], "muster_raft_failure_tolerance");
    until(|| answering(&quorum), Some(3.0));
    until(|| tolerance(&quorum), Some(1.0));
    assert_steadily_firing(&quorum.servers, 60, &[]);

    quorum.kill(first);
    until(|| answering(&quorum), Some(2.0));
    assert_steadily_firing(
        &quorum.servers,
        6,
        &["MusterAgentDown", "MusterServerMissing"],
    );

    until(|| tolerance(&quorum), Some(0.0));
    let expected = [
        "MusterAgentDown",
        "MusterServerMissing",
        "MusterNoFailureTolerance",
    ];
    assert_steadily_firing(&quorum.servers, 16, &expected);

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
    let cluster =
        Cluster::with_server_settings("min_heartbeat_ttl = \"1s\"\nheartbeat_grace = \"1s\"");
    cluster.launch(&service("web", 50, 1));
    await_healthy(&cluster, "web", 1.0);
    assert_steadily_firing([&cluster.server, &cluster.node], 60, &[]);
    cluster.node.freeze();
    until(
        || cluster.server.get("/v1/nodes")[0]["Status"].clone(),
        "down",
    );
    assert_eq!(cluster.server.get("/v1/nodes/targets"), json!([]));
    assert_steadily_firing(
        [&cluster.server],
        6,
        &["MusterNodesDown", "MusterServiceDown"],
    );
    cluster.node.signal(Signal::SIGCONT);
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
    await_healthy(&cluster, "starved", 1.0);
    let wait = "muster_queue_longest_wait_seconds{partition=\"default\",queue=\"root.default\"}";
    until(|| gauge(server, wait).is_some(), true);
    let before = scrape([server]);
    let waited = gauge(server, wait).unwrap();
    until(|| gauge(server, wait) > Some(waited + 1.0), true);
    let after = scrape([server]);
    assert_firing(
        &before,
        &after,
        31,
        &["MusterGuaranteeNotMet", "MusterServiceDegraded"],
    );
    assert_firing(
        &before,
        &after,
        12 * 60,
        &[
            "MusterGuaranteeNotMet",
            "MusterLongWait",
            "MusterServiceDegraded",
        ],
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
    await_healthy(&cluster, "high", 1.0);
    let mut after = scrape([server]);
    // Only the counters go on rising.
    after.values.retain(|series, _| series.contains("_total{"));
    assert_firing(&before, &after, 60, &["MusterEvictionChurn"]);
}

#[test]
fn services_that_cannot_be_placed() {
    let cluster = Cluster::with_settings("", "client { cpu_total_compute = 15 }");
    let queues = "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [
      {name: default, resources: {guaranteed: {memory: 1Gi}}}]}]}]";
    let server = &cluster.server;
    server.change("PUT", "/v1/queues/config", &json!({"Source": queues}));
    let mut huge = service("huge", 50, 1);
    huge["TaskGroups"][0]["Tasks"][0]["Resources"]["CPU"] = 100.into();
    cluster.submit(&huge);
    assert_steadily_firing([server], 6, &["MusterServiceDown"]);
    server.change("DELETE", "/v1/job/huge", &json!({}));

    cluster.submit(&service("web", 50, 2));
    await_healthy(&cluster, "web", 1.0);
    let wait = "muster_queue_longest_wait_seconds{partition=\"default\",queue=\"root.default\"}";
    until(|| gauge(server, wait).is_some(), true);
    let (before, waited) = (scrape([server]), gauge(server, wait).unwrap());
    until(|| gauge(server, wait) > Some(waited + 1.0), true);
    assert_firing(
        &before,
        &scrape([server]),
        30,
        &["MusterServiceDegraded", "MusterOwedWorkWaits"],
    );

    server.change("DELETE", "/v1/job/web", &json!({}));
    until(|| gauge(server, wait), None);
    assert_steadily_firing([server], 30, &[]);
}

#[test]
fn a_service_that_is_killed_for_memory_and_given_up() {
    let Some(Isolating { cluster, .. }) = &Isolating::start("alert", "") else {
        return;
    };
    let before = scrape([&cluster.server, &cluster.node]);
    let greedy = jailed(
        "exec dd if=/dev/zero of=/dev/null bs=64M count=1",
        json!({}),
    );
    cluster.finish(
        &job("greedy", "service", json!({"Tasks": [greedy]})),
        "failed",
    );
    // The first scrape shows the new counters as zero.
    scrape([&cluster.node]);
    let mut after = scrape([&cluster.server, &cluster.node]);
    after
        .values
        .retain(|series, _| !series.starts_with("muster_raft_term"));
    let expected = [
        "MusterServiceDown",
        "MusterTaskKeepsFailing",
        "MusterTaskKilledForMemory",
    ];
    assert_firing(&before, &after, 15, &expected);
}

#[test]
fn a_node_that_fails_its_health_check() {
    let cluster = Cluster::with_settings(
        "",
        "client {\n health_check { command = [\"/bin/false\"] }\n}",
    );
    until(
        || {
            gauge(
                &cluster.server,
                "muster_node_quarantines{node=\"n1\",pool=\"default\"}",
            )
        },
        Some(1.0),
    );
    assert_steadily_firing([&cluster.server], 16, &["MusterNodeQuarantined"]);
}

#[test]
fn a_node_that_a_server_cannot_reach() {
    let mut cluster = Cluster::start();
    let id = cluster.server.get("/v1/nodes/targets")[0]["targets"][0].clone();
    let path = format!("/v1/client/metrics?node_id={}", id.as_str().unwrap());
    cluster.node.end(Signal::SIGKILL);
    let is_up = cluster.server.request("GET", &path, "").0 == 200;
    let [before, after] = [(); 2].map(|()| {
        let mut all = scrape([&cluster.server]);
        all.values
            .insert(format!("up{{job=\"muster\",node_id={id}}}"), is_up.into());
        all
    });
    assert_firing(&before, &after, 16, &["MusterNodesNotScraped"]);
}

/// Takes away what is mounted in it, also after a failure.
struct MountPoint(tempfile::TempDir);

impl Drop for MountPoint {
    fn drop(&mut self) {
        unmount_below(self.0.path());
    }
}

#[test]
fn a_disk_that_fills_up() {
    let directory = MountPoint(tempfile::tempdir().unwrap());
    let (kind, data) = (Some("tmpfs"), directory.0.path().join("data"));
    fs::create_dir(&data).unwrap();
    if !has(
        "the right to mount",
        mount(kind, &data, kind, MsFlags::empty(), Some("size=100m")).is_ok(),
    ) {
        return;
    }
    let agent = Agent::start(
        directory.0.path(),
        "a",
        &format!("data_dir = {data:?}"),
        &["-server", "-client", "-network-interface=lo"],
    );
    until(|| agent.get("/v1/nodes")[0]["Status"].clone(), "ready");
    let before = scrape_with_disks([&agent]);
    let free = gauge(&agent, "muster_server_disk_available_bytes").unwrap();
    let ballast = fs::File::create(data.join("ballast")).unwrap();
    nix::fcntl::posix_fallocate(
        &ballast,
        0,
        format!("{free:.0}").parse::<i64>().unwrap() - (3 << 20),
    )
    .unwrap();
    until(
        || gauge(&agent, "muster_node_disk_full{node=\"a\",pool=\"default\"}"),
        Some(1.0),
    );
    let mut after = scrape_with_disks([&agent]);
    after
        .values
        .retain(|series, _| series.contains("_disk_") && !series.contains("_inodes"));
    assert_firing(
        &before,
        &after,
        20,
        &[
            "MusterNodeDiskFilling",
            "MusterNodeDiskFull",
            "MusterServerDiskLow",
        ],
    );
}

#[test]
fn backups_that_cannot_be_saved() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("file"), "").unwrap();
    let start = |name: &str, backups: &str| {
        let [data, backups] = [name, backups].map(|name| directory.path().join(name));
        let config = format!(
            "data_dir = {data:?}\nserver {{\n backups {{\n directory = {backups:?}\n interval = \"1h\"\n}}\n}}"
        );
        let server = Agent::start(directory.path(), name, &config, &["-server"]);
        until(|| gauge(&server, "muster_planner_up"), Some(1.0));
        server
    };
    let (saving, failing) = (start("a", "backups"), start("b", "file/backups"));
    until(
        || gauge(&saving, "muster_backup_last_timestamp_seconds") > Some(0.0),
        true,
    );
    assert_eq!(
        gauge(&saving, "muster_backup_interval_seconds"),
        Some(3600.0)
    );
    assert_steadily_firing([&saving], 100, &[]);
    assert_steadily_firing([&failing], 16, &["MusterBackupStale"]);
}

/// Writes a server's certificate for 365 days, of which `age` have passed. Returns the keys for its `tls` block.
fn write_certificate(directory: &Path, age: i64) -> String {
    let (pair, key) = (Authority::create().unwrap(), NewKey::generate().unwrap());
    let subject = Subject {
        agent: "s".into(),
        names: vec!["server.global.nomad".into()],
        pool: None,
    };
    let issued = Timestamp::from(SystemTime::now()) + Span::hours(-24 * age);
    let certificate =
        Authority::open(&pair)
            .unwrap()
            .issue(&subject, &key.public, issued, Span::hours(365 * 24));
    fs::write(directory.join("authority_key"), pair.key).unwrap();
    let files = [
        ("ca_file", pair.certificate),
        ("cert_file", certificate.unwrap()),
        ("key_file", key.private),
    ];
    let write = |(name, text): (&str, String)| {
        fs::write(directory.join(name), text).unwrap();
        format!("{name} = {:?}\n", directory.join(name))
    };
    files.map(write).concat()
}

#[test]
fn a_certificate_that_nobody_renews() {
    let directory = tempfile::tempdir().unwrap();
    let files = write_certificate(directory.path(), 345);
    let start = |name: &str, port: &str| {
        let config = format!(
            "data_dir = {:?}\ntls {{\n{port} = true\n{files}}}",
            directory.path().join(name)
        );
        Agent::start(directory.path(), name, &config, &["-server"])
    };
    let server = start("s", "rpc");
    until(|| gauge(&server, "muster_planner_up"), Some(1.0));
    assert_steadily_firing(
        [&server],
        6,
        &["MusterCertificateExpiring", "MusterCertificateNotRenewed"],
    );

    let (https_only, mut curl) = (start("h", "http"), Command::new("curl"));
    curl.arg("-sf")
        .arg("--cacert")
        .arg(directory.path().join("ca_file"));
    curl.arg(format!(
        "{}/v1/metrics?format=prometheus",
        https_only.fact("API")
    ));
    let run = Run::of(curl, "");
    for name in [
        "muster_certificate_issued_timestamp_seconds",
        "muster_certificate_expiry_timestamp_seconds",
    ] {
        run.prints(&format!("{name} {}", gauge(&server, name).unwrap()));
    }
}

#[test]
fn an_authority_near_the_end_of_its_ten_years() {
    let directory = tempfile::tempdir().unwrap();
    let (files, [data, key]) = (
        write_certificate(directory.path(), 0),
        ["s", "authority_key"].map(|name| directory.path().join(name)),
    );
    let config = format!(
        "data_dir = {data:?}\ntls {{\nrpc = true\n{files}}}\nserver {{ authority_key_file = {key:?} }}"
    );
    let server = Agent::start(directory.path(), "s", &config, &["-server"]);
    let is_expiry =
        |series: &String| series.starts_with("muster_authority_expiry_timestamp_seconds");
    until(|| scrape([&server]).values.keys().any(is_expiry), true);
    assert_steadily_firing([&server], 6, &[]);
    let [before, after] = [(); 2].map(|()| {
        let mut all = scrape([&server]);
        all.values
            .iter_mut()
            .filter(|(series, _)| is_expiry(series))
            .for_each(|(_, left)| *left -= 3500.0 * 86400.0);
        all
    });
    assert_firing(&before, &after, 1, &["MusterAuthorityExpiring"]);
}

//! Looking into a cluster: `monitor`, `operator debug`, `operator api` and the smaller commands.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Agent, Cluster, FOREVER, job, send, task, until};
use crate::shell::{Run, muster};

const TOKEN: &str = "22222222-2222-2222-2222-222222222222";
/// What an agent logs, at the debug level, when [`knock`] is called.
const REFUSAL: &str = "refused a connection";

/// Sends a server's RPC port something that is not muster's protocol.
fn knock(server: &Agent) {
    let mut socket = std::net::TcpStream::connect(server.fact("Server")).unwrap();
    io::Write::write_all(&mut socket, &[b'x'; 64]).unwrap();
}

/// The text of the first entry of a log stream that has `wanted`.
fn entry_with(frames: impl BufRead, wanted: &str) -> String {
    let entries = frames.lines().map(|line| {
        let frame: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let data = BASE64_STANDARD.decode(frame["Data"].as_str().unwrap_or_default());
        String::from_utf8(data.unwrap()).unwrap()
    });
    // Signs of life come every 10 seconds, so this ends.
    entries
        .take(12)
        .find(|entry| entry.contains(wanted))
        .expect(wanted)
}

fn with_token(agent: &Agent, token: &str, line: &str) -> std::process::Command {
    let mut command = muster(line);
    command.envs([("MUSTER_ADDR", &*agent.address), ("MUSTER_TOKEN", token)]);
    command
}

struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_nodes_log_is_followed_from_either_agent_below_the_configured_level() {
    let cluster = Cluster::start();
    let id = cluster.place(&job(
        "shop",
        "service",
        json!({"Tasks": [task("main", FOREVER, json!({}))]}),
    ));
    cluster.await_status(&id, "running");
    let of_node = format!(
        "/v1/agent/monitor?log_json=true&node_id={}",
        cluster.node.fact("Node")
    );
    let through_server = cluster.server.open("GET", &of_node, "").1;
    let own = cluster
        .node
        .open("GET", "/v1/agent/monitor?log_include_location=true", "")
        .1;
    let of_server = cluster
        .node
        .open(
            "GET",
            "/v1/agent/monitor?server_id=leader&log_level=DEBUG",
            "",
        )
        .1;
    cluster.enter("-i=false", &id, "true", "").exits(0);
    knock(&cluster.server);

    let entry: Value =
        serde_json::from_str(&entry_with(through_server, "running a command")).unwrap();
    assert_eq!(entry["@level"], "info");
    assert!(entry_with(own, "running a command").contains("exec.rs:"));
    assert!(entry_with(of_server, REFUSAL).contains("[DEBUG]"));
    for (query, status) in [
        ("log_level=loud", 400),
        ("node_id=a&server_id=b", 400),
        ("server_id=s9", 404),
    ] {
        let answer = cluster
            .node
            .request("GET", &format!("/v1/agent/monitor?{query}"), "");
        assert_eq!(answer.0, status, "{query}: {}", answer.1);
    }
}

#[test]
fn each_server_streams_the_log_of_any_other() {
    let directory = tempfile::tempdir().unwrap();
    let start = |name: &str| {
        let config = format!("data_dir = {:?}\n", directory.path().join(name));
        Agent::start(
            directory.path(),
            name,
            &config,
            &["-server", "-bootstrap-expect=2"],
        )
    };
    let (a, b) = (start("a"), start("b"));
    a.change(
        "PUT",
        &format!("/v1/agent/join?address={}", b.fact("Server")),
        &json!({}),
    );
    for (asked, followed, name) in [(&a, &b, "b"), (&b, &a, "a.global")] {
        until(
            || asked.get("/v1/status/peers").as_array().map(Vec::len),
            Some(2),
        );
        let path = format!("/v1/agent/monitor?log_level=debug&server_id={name}");
        let (status, frames) = asked.open("GET", &path, "");
        assert_eq!(status, 200, "{}", io::read_to_string(frames).unwrap());
        knock(followed);
        entry_with(frames, REFUSAL);
    }
}

#[test]
fn a_log_needs_agent_read_for_as_long_as_it_is_followed() {
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "dev", "", &["-dev", "-acl-enabled"]);
    agent.change(
        "PUT",
        "/v1/acl/bootstrap",
        &json!({"BootstrapSecret": TOKEN}),
    );
    let run = |token: &str, line: &str, input| Run::of(with_token(&agent, token, line), input);
    run(
        TOKEN,
        "acl policy apply logs -",
        "agent { policy = \"read\" }",
    )
    .exits(0);
    let created = run(TOKEN, "acl token create -policy logs -json", "");
    let token: Value = serde_json::from_str(&created.exits(0).stdout).unwrap();
    run("", "monitor", "")
        .exits(1)
        .complains("Permission denied");

    let mut command = with_token(
        &agent,
        token["SecretID"].as_str().unwrap(),
        "monitor -log-level debug",
    );
    let output = directory.path().join("output");
    command
        .stdout(File::create(&output).unwrap())
        .stderr(Stdio::null());
    let mut monitor = Background(command.spawn().unwrap());
    let has_heard = || {
        knock(&agent);
        fs::read_to_string(&output).unwrap().contains(REFUSAL)
    };
    until(has_heard, true);
    run(
        TOKEN,
        &format!("acl token delete {}", token["AccessorID"].as_str().unwrap()),
        "",
    )
    .exits(0);
    until(
        || {
            monitor
                .0
                .try_wait()
                .unwrap()
                .and_then(|status| status.code())
        },
        Some(1),
    );
}

#[test]
fn a_debug_bundle_has_state_and_logs_and_none_of_the_planted_secrets() {
    let directory = tempfile::tempdir().unwrap();
    let config =
        "client { meta { key = \"PLANTED-node\" } }\nconsul { token = \"PLANTED-consul\" }";
    let agent = Agent::start(directory.path(), "dev", config, &["-dev", "-acl-enabled"]);
    agent.change(
        "PUT",
        "/v1/acl/bootstrap",
        &json!({"BootstrapSecret": TOKEN}),
    );
    let run = |line: &str, input: &str| Run::of(with_token(&agent, TOKEN, line), input);
    let meta = json!({"key": "PLANTED-meta"});
    let mut failing = task(
        "t",
        "",
        json!({
            "Env": {"KEY": "PLANTED-env"}, "Meta": meta,
            "Templates": [{"DestPath": "local/f", "EmbeddedTmpl": "PLANTED-template"}],
        }),
    );
    failing["Config"] = json!({"command": "/PLANTED-command", "args": ["PLANTED-argument"]});
    let mut planted = job("leaky", "batch", json!({"Tasks": [failing], "Meta": meta}));
    planted["Meta"] = meta.clone();
    for (path, body) in [
        ("jobs", json!({"Job": planted})),
        (
            "var/nomad/jobs/leaky",
            json!({"Items": {"key": "PLANTED-variable"}}),
        ),
        ("kv/key", json!("PLANTED-kv")),
        ("namespace", json!({"Name": "team", "Meta": meta})),
        ("node/pools", json!({"Name": "edge", "Meta": meta})),
    ] {
        run(
            &format!("operator api -X PUT /v1/{path}"),
            &body.to_string(),
        )
        .exits(0);
    }
    // The list itself has the secret, in the event that says why the task failed.
    until(
        || {
            run("operator api /v1/allocations", "")
                .stdout
                .contains("PLANTED-command")
        },
        true,
    );
    run(
        "node drain -self -enable -detach -meta key=PLANTED-drain",
        "",
    )
    .exits(0);

    let output = directory.path().join("out");
    fs::create_dir(&output).unwrap();
    let line = format!(
        "operator debug -duration 1h -interval 50ms -output {}",
        output.display()
    );
    let mut capture = Background(
        with_token(&agent, TOKEN, &line)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut said = BufReader::new(capture.0.stdout.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("2 agents"));
    let only_file = || {
        fs::read_dir(&output)
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path()
    };
    // The compressor writes only after many intervals.
    let has_grown = || {
        knock(&agent);
        only_file().metadata().unwrap().len() > 1000
    };
    until(has_grown, true);
    send(Signal::SIGINT, &capture.0.id().to_string());
    assert!(capture.0.wait().unwrap().success());

    assert_eq!(
        only_file().metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(
        File::open(only_file()).unwrap(),
    ));
    let mut files = BTreeMap::new();
    for entry in archive.entries().unwrap().map(Result::unwrap) {
        let path = entry.path().unwrap().display().to_string();
        let text = io::read_to_string(entry).unwrap();
        assert!(
            !text.contains("PLANTED") && !text.contains(TOKEN),
            "{path}: {text}"
        );
        files.insert(path.split_once('/').unwrap().1.to_owned(), text);
    }
    assert_eq!(files["errors.txt"], "");
    for (name, text) in [
        ("interval/0000/jobs.json", "leaky"),
        ("interval/0000/allocations.json", "Driver Failure"),
        ("interval/0000/metrics.json", "muster_build_info"),
        ("cluster/namespaces.json", "team"),
        ("logs/server-dev.global.log", REFUSAL),
    ] {
        assert!(files[name].contains(text), "{name}: {}", files[name]);
    }
}

#[test]
fn operator_api_sends_what_it_is_given_and_only_to_the_agent() {
    let cluster = Cluster::start();
    cluster
        .run("operator api /v1/namespace", r#"{"Name": "team"}"#)
        .exits(0);
    let put = "operator api -namespace nowhere -X PUT /v1/var/a?namespace=team";
    cluster.run(put, r#"{"Items": {"k": "v"}}"#).exits(0);
    cluster
        .run("operator api -namespace team -verbose /v1/var/a", "")
        .exits(0)
        .prints("\"k\"")
        .complains("x-nomad-index");
    let filtered = cluster.run("operator api -filter Name==\"team\" /v1/namespaces", "");
    assert!(!filtered.prints("team").stdout.contains("default"));
    cluster
        .run("operator api /v1/job/none", "")
        .exits(1)
        .prints("not found")
        .complains("404");
    cluster
        .run("operator api -H Origin:http://elsewhere.test /v1/jobs", "")
        .exits(1)
        .complains("403");
    cluster
        .run("operator api http://127.0.0.1:0/v1/jobs", "")
        .exits(1)
        .complains("must start with /");
}

#[test]
fn the_smaller_commands_read_and_change_what_they_name() {
    let mut cluster = Cluster::start();
    let group = json!({"Tasks": [task("main", FOREVER, json!({}))], "Scaling": {"Max": 7}});
    cluster.submit(&job("a/b", "service", group));
    until(
        || cluster.server.get("/v1/allocations")[0]["ClientStatus"].clone(),
        "running",
    );
    let policy = cluster.server.get("/v1/scaling/policies")[0]["ID"]
        .as_str()
        .unwrap()[..4]
        .to_owned();
    let on_node = |line| Run::of(with_token(&cluster.node, "", line), "");
    on_node("node config -servers")
        .exits(0)
        .prints(&cluster.server.fact("Server"));
    for (line, text) in [
        ("agent-info", "leader = true"),
        ("operator metrics", "\"Gauges\""),
        (
            "operator metrics -format prometheus",
            "# TYPE muster_build_info",
        ),
        ("scaling policy list -job a/b", "Job:a/b,Group:g"),
        (&format!("scaling policy info {policy}"), "Max     = 7"),
        ("namespace inspect def", "\"Name\": \"default\""),
        ("ui -show-url a/", "/ui/jobs/a%2Fb@default"),
        ("system reconcile summaries", ""),
    ] {
        cluster.run(line, "").exits(0).prints(text);
    }

    let delete = "eval delete -filter JobID==\"a/b\"";
    cluster
        .run(delete, "y\n")
        .exits(1)
        .complains("must be paused");
    cluster
        .run("operator scheduler set-config -pause-eval-broker=true", "")
        .exits(0);
    cluster
        .run(delete, "n\n")
        .exits(1)
        .complains("not confirmed");
    cluster
        .run(delete, "y\n")
        .exits(0)
        .prints("Successfully deleted");
    assert_eq!(cluster.server.get("/v1/evaluations"), json!([]));

    cluster.node.end(Signal::SIGKILL);
    cluster
        .run("node purge n1", "")
        .exits(1)
        .complains("not confirmed");
    cluster.run("node purge -yes n1", "").exits(0);
    assert_eq!(cluster.server.get("/v1/nodes"), json!([]));
}

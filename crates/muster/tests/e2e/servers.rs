//! Several servers, and the operator's commands for them.

mod alerts;
mod autopilot;
mod backups;
mod frozen;
mod history;
mod older_disks;
mod quorum;
mod variables_keys;

use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::tempdir;

use crate::cluster::{Agent, until};
use crate::shell::{Run, muster};

fn server(directory: &Path, name: &str, flags: &[&str]) -> Agent {
    let config = format!("data_dir = {:?}\n", directory.join(name));
    Agent::start(directory, name, &config, &[&["-server"], flags].concat())
}

fn ask(agent: &Agent, line: &str, file: Option<&Path>) -> Run {
    let mut command = muster(line);
    command.env("MUSTER_ADDR", &agent.address).args(file);
    Run::of(command, "")
}

fn voters(agent: &Agent) -> usize {
    agent.get("/v1/status/peers").as_array().map_or(0, Vec::len)
}

fn create_namespace(agent: &Agent, name: &str) {
    let body = json!({"Name": name}).to_string();
    until(|| agent.request("PUT", "/v1/namespace", &body).0, 200);
}

#[test]
fn servers_join_outlive_their_leader_and_recover_from_losing_the_majority() {
    let directory = tempdir().unwrap();
    let start = |name| server(directory.path(), name, &["-bootstrap-expect=3"]);
    let mut servers = Vec::from(["a", "b", "c"].map(|name| (name, start(name))));
    let others = [1, 2].map(|it| servers[it].1.fact("Server")).join(" ");
    ask(&servers[0].1, &format!("server join {others}"), None).prints("Joined 2 servers");
    for (_, server) in &servers {
        create_namespace(server, "before");
    }
    let leader = servers[0].1.get("/v1/status/leader");
    servers.sort_by_key(|(_, server)| server.fact("Server") != leader);

    let (name, mut killed) = servers.remove(0);
    killed.end(Signal::SIGKILL);
    let survivor = &servers[0].1;
    create_namespace(survivor, "after");
    ask(survivor, "server members", None).prints("failed");
    let remove = format!(
        "operator raft remove-peer -peer-address {}",
        killed.fact("Server")
    );
    until(|| ask(survivor, &remove, None).code, Some(0));
    until(|| voters(survivor), 2);
    let peers = ask(survivor, "operator raft list-peers -stale", None);
    assert!(!peers.exits(0).stdout.contains(&format!("{name}.global")));

    let (name, mut last) = servers.remove(0);
    let data = directory.path().join(name);
    let recover = |flags| {
        ask(
            &killed,
            &format!("operator raft recover{flags} -data-dir"),
            Some(&data),
        )
    };
    recover(" -yes").exits(1).complains("locked");
    drop(servers);
    last.end(Signal::SIGKILL);
    recover("").exits(1).prints("The log ends in term");
    recover(" -yes").exits(0);
    last.start_again();
    assert_eq!(last.get("/v1/namespace/after")["Name"], "after");
    let _new = server(
        directory.path(),
        "d",
        &["-retry-join", &last.fact("Server")],
    );
    until(|| voters(&last), 2);
}

#[test]
fn a_blocking_query_is_answered_when_its_server_shuts_down() {
    let directory = tempdir().unwrap();
    let mut agent = server(directory.path(), "a", &[]);
    let mut query = std::net::TcpStream::connect(&agent.address).unwrap();
    // The first answer shows that the server has the second request too.
    let request = |path| format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let both = request("/v1/regions") + &request("/v1/jobs?index=9999");
    std::io::Write::write_all(&mut query, both.as_bytes()).unwrap();
    query.peek(&mut [0]).unwrap();
    assert!(agent.end(Signal::SIGTERM).success());
    let answers = std::io::read_to_string(query).unwrap();
    assert_eq!(answers.matches("HTTP/1.1 200").count(), 2, "{answers}");
}

//! The servers' health, handing the lead over, replacing a dead server, and scheduled backups.

use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::{fs, io, thread};

use nix::sys::signal::Signal;
use tempfile::tempdir;

use super::{ask, create_namespace, server, voters};
use crate::cluster::{Agent, until};

#[test]
fn a_dead_server_counts_until_it_is_replaced_and_the_lead_goes_only_to_a_healthy_one() {
    let directory = tempdir().unwrap();
    let first = server(directory.path(), "a", &["-bootstrap-expect=3"]);
    let join = |name, expect| {
        server(
            directory.path(),
            name,
            &["-retry-join", &first.fact("Server"), expect],
        )
    };
    let (second, mut third) = (
        join("b", "-bootstrap-expect=3"),
        join("c", "-bootstrap-expect=3"),
    );
    let health = || first.get("/v1/operator/autopilot/health");
    let transfer = |to: &Agent| {
        ask(
            &first,
            &format!(
                "operator raft transfer-leadership -peer-address {}",
                to.fact("Server")
            ),
            None,
        )
    };
    for target in [&second, &first] {
        until(|| health()["FailureTolerance"].clone(), 1);
        until(|| transfer(target).code, Some(0));
        until(|| first.get("/v1/status/leader"), target.fact("Server"));
    }
    ask(
        &first,
        "operator autopilot set-config -server-stabilization-time=1s",
        None,
    )
    .exits(0);
    ask(&second, "operator autopilot get-config", None).prints("= 1s");
    until(
        || ask(&first, "operator autopilot health", None).code,
        Some(0),
    );

    third.end(Signal::SIGKILL);
    ask(&first, "operator autopilot health", None)
        .exits(2)
        .prints("Failure Tolerance = 0");
    assert_eq!(
        first.request("GET", "/v1/operator/autopilot/health", "").0,
        429
    );
    transfer(&third).exits(1).complains("it is not healthy");
    let has_been_dead_for_seconds = || {
        let contact = health()["Servers"][2]["LastContact"]
            .as_str()
            .map(String::from);
        contact.and_then(|text| text.strip_suffix('s')?.parse::<f64>().ok()) > Some(4.0)
    };
    until(has_been_dead_for_seconds, true);
    assert_eq!(voters(&first), 3);

    let _fourth = join("d", "-bootstrap-expect=0");
    let names = || {
        Vec::from_iter(
            health()["Servers"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|each| each["Name"].clone()),
        )
    };
    until(names, ["a.global", "b.global", "d.global"]);
    until(|| health()["FailureTolerance"].clone(), 1);
}

#[test]
fn a_server_keeps_its_newest_backups_and_no_other_clusters_push_them_out() {
    let directory = tempdir().unwrap();
    let backups = directory.path().join("backups");
    let start = |data: &str| {
        let data = directory.path().join(data);
        let block =
            format!("backups {{\n directory = {backups:?}\n interval = \"1s\"\n retain = 2\n}}");
        Agent::start(
            directory.path(),
            "a",
            &format!("data_dir = {data:?}\nserver {{\n{block}\n}}"),
            &["-server"],
        )
    };
    let files = || {
        let all = fs::read_dir(&backups)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        let mut all: Vec<_> = all
            .filter(|path| path.extension().is_some_and(|end| end == "snap"))
            .collect();
        all.sort();
        all
    };
    let mut agent = start("first");
    create_namespace(&agent, "kept");
    until(|| files().len(), 2);
    let early = files();
    until(|| early.iter().any(|path| path.exists()), false);
    let metrics = agent.request("GET", "/v1/metrics?format=prometheus", "").1;
    assert!(
        metrics.contains("\nmuster_backup_last_timestamp_seconds 1"),
        "{metrics}"
    );
    assert!(agent.end(Signal::SIGTERM).success());

    let (saved, wiped) = (files(), start("second"));
    until(|| files().len(), saved.len() + 2);
    assert!(saved.len() >= 2 && saved.iter().all(|path| path.exists()));
    ask(
        &wiped,
        "operator snapshot restore",
        saved.last().map(AsRef::as_ref),
    )
    .exits(0);
    until(|| wiped.get("/v1/namespace/kept")["Name"].clone(), "kept");
}

#[test]
fn a_leader_that_can_call_but_cannot_be_called_hands_over() {
    let (directory, listener) = (
        tempdir().unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (relay, data) = (
        listener.local_addr().unwrap().to_string(),
        directory.path().join("a"),
    );
    let config = format!("data_dir = {data:?}\nadvertise {{ rpc = {relay:?} }}");
    let first = Agent::start(directory.path(), "a", &config, &["-server"]);
    let (target, firewall) = (first.fact("Server"), Arc::new(OnceLock::new()));
    let is_shut = firewall.clone();
    thread::spawn(move || {
        let mut unanswered = Vec::new();
        for caller in listener.incoming().flatten() {
            let Some(callee) = TcpStream::connect(&target)
                .ok()
                .filter(|_| is_shut.get().is_none())
            else {
                unanswered.push(caller);
                continue;
            };
            for (mut from, mut to) in [
                (caller.try_clone().unwrap(), callee.try_clone().unwrap()),
                (callee, caller),
            ] {
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(std::net::Shutdown::Both))
                });
            }
        }
    });
    let others = ["b", "c"].map(|name| server(directory.path(), name, &["-retry-join", &relay]));
    until(|| voters(&others[0]), 3);
    until(|| others[0].get("/v1/status/leader"), relay.as_str());

    firewall.set(()).unwrap();
    until(
        || {
            others
                .iter()
                .any(|other| others[0].get("/v1/status/leader") == other.fact("Server"))
        },
        true,
    );
    create_namespace(&others[1], "after");
}

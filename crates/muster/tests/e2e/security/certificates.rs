//! Joining by token, renewing, revoking, and rotating the authority.

use std::fs;

use serde_json::Value;

use super::{Process, RAW_EXEC, Site};
use crate::cluster::until;
use crate::shell::Run;

impl Site {
    fn status(&self) -> Value {
        serde_json::from_str(&self.run("cluster status -json").stdout).unwrap_or_default()
    }

    fn agent(&self, name: &str) -> Value {
        let status = self.status();
        let mut all = status["Agents"].as_array().into_iter().flatten();
        all.find(|agent| agent["Name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    fn await_state(&self, name: &str, state: &str) {
        until(|| self.agent(name)["State"].clone(), state);
    }

    fn token(&self, flags: &str) -> String {
        let line = format!("cluster token create {flags}");
        until(|| self.status()["Trouble"].clone(), "");
        self.run(line.trim()).exits(0).stdout.trim().into()
    }

    /// As on a machine that has nothing but the token. `home` names its directory among the agents'.
    fn join(&self, token: &str, name: &str, home: &str) -> Run {
        let (ip, port) = (&self.ip, self.port + 9);
        let places = format!("-config-dir c/agents/{home} -data-dir c/agents/{home}/data");
        self.local(&format!(
            "cluster join -name {name} -bind {ip} -port {port} {places} {token}"
        ))
    }

    fn start_node(&self, name: &str) -> Process {
        self.start(name, RAW_EXEC)
    }
}

#[test]
fn a_token_admits_so_many_nodes_to_one_pool_of_one_cluster() {
    let (site, other) = (Site::new(), Site::new());
    let _agents = [
        site.start("s1", ""),
        site.start_node("n1"),
        other.start("s1", ""),
    ];
    site.awaits("node status", "ready");
    let token = site.token("-pool gpu");
    other.token("");
    let impostor = format!("-address https://{} {token}", other.address(0));
    for (token, name, complaint) in [
        (&token[..token.len() - 1], "n3", "not a whole join token"),
        (&impostor, "n3", "is not of the cluster"),
        (&token, "s1", "a server is called s1"),
        (&token, "n1", "a node is called n1 already"),
    ] {
        site.join(token, name, "n3").exits(1).complains(complaint);
    }
    site.run("cluster token list").prints("gpu");
    site.join(&token, "n3", "n3").exits(0);
    site.join(&token, "n4", "n4").exits(1).complains("used up");
    site.run("cluster token list").prints("No join tokens");

    let straying = site.start("n3", "client { node_pool = \"default\" }");
    straying.logs("admits it only to the pool \"gpu\"");
    drop(straying);
    let _joined = site.start_node("n3");
    site.awaits("node pool nodes gpu", "n3");
    let audit = fs::read_to_string(site.path("agents/s1/data/audit/audit.log")).unwrap();
    assert!(audit.contains("/v1/trust/join") && !audit.contains(token.rsplit('.').next().unwrap()));
}

#[test]
fn a_revoked_node_stays_out_through_a_restore_until_it_is_invited_by_name() {
    let site = Site::new();
    let (_server, node) = (site.start("s1", ""), site.start_node("n1"));
    site.await_state("n1", "ok");
    site.run("operator snapshot save before.snap").exits(0);
    site.run("operator snapshot inspect before.snap").exits(0);
    assert!(
        !String::from_utf8_lossy(&fs::read(site.path("before.snap")).unwrap())
            .contains("CERTIFICATE")
    );
    site.run("cluster revoke s1")
        .exits(1)
        .complains("remove it first");
    site.run("cluster revoke n9")
        .exits(1)
        .complains("no node is called");
    site.run("cluster revoke N1").exits(0);
    node.logs("its certificate has been revoked");

    site.run("operator snapshot restore before.snap").exits(0);
    drop(node);
    site.start_node("n1")
        .logs("its certificate has been revoked");
    site.await_state("n1", "revoked");
    site.join(&site.token("-name n1"), "n1", "n1").exits(0);
    let node = site.start_node("n1");
    node.logs("node is registered");
    site.await_state("n1", "ok");
}

#[test]
fn certificates_renew_and_the_authority_rotates_under_running_agents() {
    let site = Site::new();
    // As the first release wrote it.
    let file = site.path("agents/s1/agent.hcl");
    let lines = fs::read_to_string(&file).unwrap();
    let lines = lines
        .lines()
        .filter(|line| !line.contains("authority_key_file"));
    fs::write(&file, Vec::from_iter(lines).join("\n")).unwrap();
    let (server, first, second) = (
        site.start("s1", ""),
        site.start_node("n1"),
        site.start_node("n2"),
    );
    site.await_state("n1", "ok");
    site.await_state("n2", "ok");
    site.run("cluster token create")
        .exits(1)
        .complains("cluster adopt");
    let expiry = |name| site.agent(name)["Expiry"].as_i64().unwrap_or(i64::MAX);
    let long = expiry("n1");
    site.run("cluster adopt -lifetime 1h .").exits(0);
    for name in ["s1", "n1", "n2"] {
        until(|| expiry(name) < long - 1_000_000_000_000_000, true);
    }

    drop(second);
    let old = site.status()["Authorities"][0]["ID"].clone();
    fs::copy(site.path("admin/ca.pem"), site.path("old.pem")).unwrap();
    site.run("cluster rotate -finish .")
        .exits(1)
        .complains("no rotation has been begun");
    site.run("cluster rotate .").exits(0);
    site.await_state("n1", "ok");
    let early = site.run("cluster rotate -finish -timeout 1s .");
    early.exits(1).complains("n2 (lacks the next authority)");
    site.run("node status -ca-cert old.pem").exits(0);
    site.run("cluster rotate -finish -force -timeout 10s .")
        .exits(0);
    let status = site.status();
    assert_eq!(status["Authorities"].as_array().unwrap().len(), 1);
    assert_ne!(status["Authorities"][0]["ID"], old);
    assert_eq!(
        site.agent("n1")["Authority"],
        status["Authorities"][0]["ID"]
    );
    site.run("node status -ca-cert old.pem").exits(1);

    drop((server, first));
    let (_server, first, second) = (
        site.start("s1", ""),
        site.start_node("n1"),
        site.start_node("n2"),
    );
    first.logs("node is registered");
    second.logs("no contact with the servers");
    site.run("cluster add -node n2 .").exits(0);
    second.reload();
    second.logs("node is registered");
}

#[test]
fn a_server_that_is_rebuilt_from_files_older_than_a_rotation_is_brought_up_to_date() {
    let site = Site::new();
    let server = site.start("s1", "");
    site.token("");
    site.run("cluster rotate .").exits(0);
    site.run("cluster rotate -finish .").exits(0);
    let rotated = site.status()["Authorities"][0]["ID"].clone();
    drop(server);
    fs::remove_dir_all(site.path("agents/s1/data")).unwrap();
    let server = site.start("s1", "");
    let with_old_authority = "cluster status -ca-cert agents/s1/ca.pem";
    site.awaits(with_old_authority, "signing");

    site.run("cluster add -server s1 .").exits(0);
    server.reload();
    until(|| site.run("cluster adopt .").code, Some(0));
    site.run("cluster rotate -finish .").exits(0);
    assert_eq!(site.status()["Authorities"].as_array().unwrap().len(), 1);
    assert_eq!(site.agent("s1")["Authority"], rotated);
}

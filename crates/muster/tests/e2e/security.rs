//! Clusters from `muster cluster init`: TLS, ACLs and the commands for them.

mod certificates;
mod enforcement;
mod tenants;
pub(crate) mod tokens;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use muster_api::link::{self, Purpose};
use muster_api::transport::{Configured, Credentials, Peer, Role, TlsSettings, Transport};
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::cluster::{send, until};
use crate::shell::{NO_RETRIES, Run, job, muster};

const RAW_EXEC: &str = "plugin \"raw_exec\" {\n config { enabled = true }\n}\n\
    client { network_interface = \"lo\" }";

/// The files of three agents, on an address of their own.
struct Site {
    directory: TempDir,
    ip: String,
    port: u16,
}

struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    #[track_caller]
    fn logs(&self, text: &str) {
        let seen = || fs::read_to_string(&self.log).unwrap();
        until(|| Some(seen()).filter(|log| !log.contains(text)), None);
    }

    fn reload(&self) {
        send(Signal::SIGHUP, &self.child.id().to_string());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        crate::machine::unmount_below(self.directory.path());
    }
}

impl Site {
    fn new() -> Self {
        Self::of(["server s1", "node n1", "node n2"])
    }

    fn of(agents: [&str; 3]) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(14_000);
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let site = Self {
            // A quote and a space, which the files must carry as text.
            directory: TempDir::with_prefix("it's a ").unwrap(),
            ip: format!("127.{}.{b}.{c}", a + 64),
            port: NEXT_PORT.fetch_add(10, Ordering::Relaxed),
        };
        let flags = agents.iter().zip([0, 3, 6]);
        let flags = flags.map(|(agent, offset)| format!(" -{agent}={}", site.address(offset)));
        let line = format!("cluster init -in-place c{}", String::from_iter(flags));
        site.local(&line).exits(0);
        site
    }

    fn address(&self, offset: u16) -> String {
        format!("{}:{}", self.ip, self.port + offset)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join("c").join(name)
    }

    fn local(&self, line: &str) -> Run {
        let mut command = muster(line);
        command.current_dir(self.directory.path());
        Run::of(command, "")
    }

    fn start(&self, name: &str, more: &str) -> Process {
        let home = self.path("agents").join(name);
        fs::write(home.join("more.hcl"), more).unwrap();
        let log = home.join("log");
        let mut command = muster("agent -config");
        command.arg(home).stdout(Stdio::null());
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Process { child, log }
    }

    /// Runs a command as the administrator would, after `. admin/env.sh`.
    fn feed(&self, line: &str, input: &str) -> Run {
        let mut command = std::process::Command::new("/bin/sh");
        command.args(["-c", ". \"$0\" && exec \"$@\""]).env_clear();
        command
            .arg(self.path("admin/env.sh"))
            .arg(env!("CARGO_BIN_EXE_muster"));
        command.args(line.split(' ')).current_dir(self.path(""));
        Run::of(command, input)
    }

    fn run(&self, line: &str) -> Run {
        self.feed(line, "")
    }

    #[track_caller]
    fn awaits(&self, line: &str, text: &str) {
        until(
            || {
                Some(self.run(line))
                    .filter(|run| !run.stdout.contains(text))
                    .map(|run| run.stderr)
            },
            None,
        );
    }

    fn settings(&self, name: &str) -> TlsSettings {
        let file = |file| self.path("agents").join(name).join(file);
        TlsSettings {
            ca_file: file("ca.pem"),
            cert_file: file("cert.pem"),
            key_file: file("key.pem"),
            ..TlsSettings::default()
        }
    }
}

#[test]
fn one_command_makes_a_cluster_in_which_tokens_decide() {
    let site = Site::new();
    for secret in ["authority/ca-key.pem", "admin/env.sh", "agents/n1/key.pem"] {
        let mode = fs::metadata(site.path(secret))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0, "{secret}");
    }
    let _agents = [site.start("s1", ""), site.start("n1", RAW_EXEC)];
    site.awaits("node status", "ready");
    site.run("acl bootstrap").exits(1).complains("already done");

    let rules = "namespace \"default\" { policy = \"write\" }";
    site.feed("acl policy apply dev -", rules).exits(0);
    site.run("acl policy info dev").prints(rules);
    site.run("acl role create -name web -policy dev").exits(0);
    let created = site.run("acl token create -json -name ada -role-name web -ttl 1h");
    let token: Value = serde_json::from_str(&created.exits(0).stdout).unwrap();
    let [secret, accessor] = ["SecretID", "AccessorID"].map(|key| token[key].as_str().unwrap());
    assert!(
        !site
            .run("acl token list -json")
            .prints("ada")
            .stdout
            .contains(secret)
    );

    let (node, ada) = (
        format!("-address https://{}", site.address(3)),
        format!("-token {secret}"),
    );
    let file = job("hi", "batch", NO_RETRIES, "echo hello");
    site.feed(&format!("job run {ada} {node} -"), &file)
        .exits(0);
    site.awaits(&format!("alloc logs -job hi {ada} {node}"), "hello");
    site.awaits(&format!("job status hi {ada}"), "complete");
    let id = site.run("job allocs -t {{range.}}{{.ID}}{{end}} hi").stdout;
    for line in ["alloc status", "status", "alloc logs", "alloc fs"] {
        site.run(&format!("{line} {} {ada}", id.trim())).exits(0);
    }
    site.run(&format!("node meta read {node}")).exits(0);
    for line in [
        "node status",
        "node meta read",
        "node status -self",
        "acl token list",
    ] {
        let denied = site.run(&format!("{line} {ada} {node}"));
        denied.exits(1).complains("Permission denied");
    }
    site.run(&format!("acl token delete {accessor}")).exits(0);
    site.run(&format!("job status {ada}"))
        .exits(1)
        .complains("the token is not known");
    let audit = fs::read_to_string(site.path("agents/s1/data/audit/audit.log")).unwrap();
    let line = audit
        .lines()
        .find(|line| line.contains(r#""job":"hi""#))
        .unwrap();
    assert!(
        line.contains(r#""user":"ada""#) && line.contains(r#""address":"127."#),
        "{line}"
    );

    let plain = format!("job status -address http://{}", site.address(0));
    site.run(&plain).exits(1).complains("use https://");
    let misnamed = "job status -tls-server-name client.global.nomad";
    site.run(misnamed)
        .exits(1)
        .complains("no secure connection");
    site.run(&format!("{misnamed} -tls-skip-verify")).exits(0);
}

#[test]
fn a_task_is_given_a_token_for_its_own_variables_while_it_runs() {
    let site = Site::new();
    let _agents = [site.start("s1", ""), site.start("n1", RAW_EXEC)];
    site.awaits("node status", "ready");
    for name in ["own", "other"] {
        site.run(&format!("var put nomad/jobs/{name} word=hush"))
            .exits(0);
    }
    let script =
        "[ $NOMAD_TOKEN = $(cat secrets/nomad_token) ] && echo $NOMAD_TOKEN.; exec sleep 60";
    let file = job("own", "batch", NO_RETRIES, script);
    let file = file.replace(
        "config {",
        "identity {\nenv = true\nfile = true\n}\nconfig {",
    );
    site.feed("job run -", &file).exits(0);
    site.awaits("alloc logs -job own", ".\n");
    let printed = site.run("alloc logs -job own").stdout;
    let as_task = |line| {
        site.run(&format!(
            "var {line} -token {}",
            printed.trim_end_matches(['.', '\n'])
        ))
    };
    as_task("get nomad/jobs/own").prints("hush");
    for line in ["get nomad/jobs/other", "put -force nomad/jobs/own word=x"] {
        as_task(line).exits(1).complains("Permission denied");
    }
    site.run("job stop own").exits(0);
    until(
        || {
            as_task("get nomad/jobs/own")
                .stderr
                .contains("task has ended")
        },
        true,
    );
}

#[test]
fn a_request_keeps_its_token_on_the_way_to_the_leader() {
    let site = Site::of(["server s1", "server s2", "server s3"]);
    let _servers = ["s1", "s2", "s3"].map(|name| site.start(name, ""));
    for offset in [0, 3, 6] {
        let address = format!("-address https://{}", site.address(offset));
        site.awaits(&format!("acl token self {address}"), "management");
        let apply = format!("namespace apply n{offset} {address}");
        site.run(&format!("{apply} -token wrong"))
            .exits(1)
            .complains("Permission denied");
        site.run(&apply).exits(0);
    }
}

#[test]
fn a_nodes_certificate_serves_no_other_node_and_no_server() {
    let site = Site::new();
    let _server = site.start("s1", "");
    let node = site.start("n1", "name = \"n2\"");
    node.logs("its certificate is for the node \"n1\"");
    assert!(!site.run("node status").exits(0).stdout.contains("n2"));
    let pretender = site.start("n2", "server { enabled = true }");
    pretender.logs("would not take it as server.global.nomad");
}

#[test]
#[tokio::main(flavor = "current_thread")]
async fn only_a_servers_certificate_of_the_same_authority_passes_for_a_server() {
    let (site, foreign) = (Site::new(), Site::new());
    let transport = |settings: TlsSettings| {
        // It trusts this cluster, whoever vouches for it.
        let settings = TlsSettings {
            ca_file: site.path("admin/ca.pem"),
            ..settings
        };
        let credentials = Credentials::load(
            &Configured::read(&settings).unwrap(),
            &Default::default(),
            Role::Client,
            "global",
        );
        Transport::secured(Arc::new(credentials.unwrap()))
    };
    let [server, node] = ["s1", "n1"].map(|name| transport(site.settings(name)));
    let (stranger, plain) = (transport(foreign.settings("s1")), Transport::default());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    for (caller, callee, seen_as) in [
        (&server, &server, Some(Peer::Server)),
        (&node, &server, Some(Peer::Node(Some("n1".into())))),
        (&stranger, &server, None),
        (&plain, &server, None),
        (&server, &node, None),
        (&node, &stranger, None),
    ] {
        let accepted = async { callee.accept(listener.accept().await?.0).await };
        let dialled = async {
            caller
                .dial(&address)
                .await
                .ok()
                .filter(|_| caller.is_secured())
        };
        let (_socket, accepted) = tokio::join!(dialled, accepted);
        assert_eq!(accepted.ok().map(|it| it.peer().clone()), seen_as);
    }
}

#[test]
#[tokio::main(flavor = "current_thread")]
async fn a_node_can_neither_replicate_nor_forward() {
    let site = Site::new();
    let server = site.start("s1", "");
    server.logs("leading the cluster");
    for (name, is_heard) in [("s1", true), ("n1", false)] {
        let credentials = Credentials::load(
            &Configured::read(&site.settings(name)).unwrap(),
            &Default::default(),
            Role::Client,
            "global",
        );
        let transport = Transport::secured(Arc::new(credentials.unwrap()));
        for (offset, purpose) in [
            (1, Purpose::Raft),
            (2, Purpose::Raft),
            (1, Purpose::Forward),
        ] {
            let call = link::dial(&transport, &site.address(offset), purpose).await;
            assert_eq!(call.is_ok(), is_heard, "{name} {purpose:?}");
        }
    }
}

#[test]
fn sighup_takes_up_a_new_tls_block_but_not_a_broken_one() {
    let site = Site::new();
    site.local("cluster add -server s1 -days 3 c").exits(0);
    let server = site.start("s1", "");
    server.logs("certificate expires in ");
    site.awaits("acl token self", "management");

    fs::write(site.path("agents/s1/key.pem"), "half a file").unwrap();
    server.reload();
    server.logs("nothing was reloaded");
    site.run("job status").exits(0);

    // Only the renewed certificate has this name.
    let roster = site.path("authority/cluster.json");
    let text = fs::read_to_string(&roster).unwrap();
    fs::write(
        roster,
        text.replace("\"dns_names\": []", "\"dns_names\": [\"new.test\"]"),
    )
    .unwrap();
    site.local("cluster add -server s1 c").exits(0);
    let renamed = "job status -tls-server-name new.test";
    site.run(renamed).exits(1);
    fs::write(
        site.path("agents/s1/more.hcl"),
        "tls { verify_https_client = true }",
    )
    .unwrap();
    server.reload();
    server.logs("reloaded the tls block");
    site.run(renamed).exits(1);
    let as_user = |name: &str| {
        site.local(&format!("cluster add-user {name} c")).exits(0);
        format!("-client-cert users/{name}/cert.pem -client-key users/{name}/key.pem")
    };
    let (leaver, stayer) = (as_user("leaver"), as_user("stayer"));
    site.run(&format!("{renamed} {leaver}")).exits(0);
    site.run(&format!("cluster revoke -force {stayer} leaver.user"))
        .exits(0);
    until(|| site.run(&format!("{renamed} {leaver}")).code, Some(1));
    site.run(&format!("{renamed} {stayer}")).exits(0);
}

#[test]
fn a_slip_in_a_clusters_description_writes_nothing() {
    let site = Site::new();
    for (line, complaint) in [
        ("init -server a=127.0.0.1 c", "exists already"),
        ("init -node a new", "needs a server"),
        ("init -server a new", "needs an address"),
        (
            "init -server a=127.0.0.1 -node a new",
            "two agents are called",
        ),
        (
            "init -server a=127.0.0.1 -node b=127.0.0.1:4648 new",
            "share a port",
        ),
        ("add -node ../new c", "must be a host name"),
        ("add -node new -server n1 c", "two agents are called"),
    ] {
        site.local(&format!("cluster {line}"))
            .exits(1)
            .complains(complaint);
    }
    assert_eq!(fs::read_dir(site.directory.path()).unwrap().count(), 1);
    assert_eq!(fs::read_dir(site.path("agents")).unwrap().count(), 3);
}

#[test]
fn a_task_reads_only_its_own_variables_and_its_disk_moves_under_tls() {
    let site = Site::new();
    let _agents = [
        site.start("s1", ""),
        site.start("n1", RAW_EXEC),
        site.start("n2", RAW_EXEC),
    ];
    site.awaits("node status -t {{range.}}{{.Status}}{{end}}", "readyready");
    site.run("var put nomad/jobs/app word=own").exits(0);
    site.run("var put other word=theirs").exits(0);
    let submit = |id, node, more: &str| {
        let group = format!(
            "{NO_RETRIES}\nephemeral_disk {{ migrate = true }}\nupdate {{ max_parallel = 0 }}
            constraint {{\n attribute = \"${{node.unique.name}}\"\n value = \"{node}\"\n}}"
        );
        let script = "cat local/word >> ../alloc/data/diary; cat ../alloc/data/diary; trap exit INT; sleep 60 & wait";
        let file =
            job(id, "service", &group, script).replace("driver =", &format!("{more}\ndriver ="));
        site.feed("job run -detach -", &file).exits(0);
    };
    let reading = |path| {
        format!(
            "template {{\n data = \"{{{{ (nomadVar `{path}`).word }}}};\"\n destination = \"local/word\"\n}}"
        )
    };
    let status = |id| {
        let ids = site
            .run(&format!(
                "job allocs -t {{{{range.}}}}{{{{println(.ID)}}}}{{{{end}}}} {id}"
            ))
            .stdout;
        ids.split_whitespace()
            .map(|id| site.run(&format!("alloc status {id}")).stdout)
            .collect::<String>()
    };
    submit("app", "n1", &reading("nomad/jobs/app"));
    site.awaits("alloc logs -job app", "own;");
    submit("app", "n2", &reading("nomad/jobs/app"));
    until(|| status("app").contains("Received 2 files directly"), true);
    site.awaits("alloc logs -job app", "own;own;");
    submit("nosy", "n1", &reading("other"));
    until(|| status("nosy").contains("Permission denied"), true);

    // The cluster's own authority is not among the machine's.
    let fetching = |more| {
        format!(
            "artifact {{\n source = \"https://{}/v1/agent/health\"\n{more}\n}}",
            site.address(3)
        )
    };
    submit("wary", "n1", &fetching(""));
    until(|| status("wary").contains("invalid peer certificate"), true);
    submit(
        "bold",
        "n1",
        &fetching("insecure = true\nmode = \"file\"\ndestination = \"local/word\""),
    );
    site.awaits("alloc logs -job bold", "\"ok\"");
    for id in ["app", "nosy", "bold"] {
        site.run(&format!("job stop -detach {id}")).exits(0);
        until(
            || status(id).contains("= running") || status(id).contains("= pending"),
            false,
        );
    }
}

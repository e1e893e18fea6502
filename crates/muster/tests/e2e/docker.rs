//! The `docker` driver, against a real engine and a real registry on loopback.

mod hazards;
mod images;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::{Cluster, job, until};
use crate::machine::{Bridge, fetch, has, has_network_for_bridges, mounts_below, succeeds, unique};

const ENGINE: &str = "unix:///var/run/docker.sock";
const SOCKET: &str = "/var/run/docker.sock";
const BUSYBOX: &str = "/bin/busybox";

#[track_caller]
fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker")
        .args(["-H", ENGINE])
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A cluster whose node has the engine, and an image of busybox. Both are removed afterwards.
struct Dock {
    cluster: Cluster,
    images: Vec<String>,
    /// Holds the link through which the node reaches the engine.
    socket: TempDir,
}

impl Dock {
    /// `plugin` goes inside the plugin's `config`.
    fn start(test: &str, plugin: &str, settings: &str) -> Option<Self> {
        let is_static = Path::new(BUSYBOX).exists() && !succeeds("ldd", &[BUSYBOX]);
        let engine = succeeds("docker", &["-H", ENGINE, "version"]);
        if !has("Docker and a static busybox", is_static && engine) {
            return None;
        }
        let socket = tempfile::tempdir().unwrap();
        symlink(SOCKET, socket.path().join("socket")).unwrap();
        let endpoint = format!("unix://{}/socket", socket.path().display());
        let plugin = format!(
            "plugin \"docker\" {{\n config {{\n endpoint = {endpoint:?}\n{plugin}\n}}\n}}\n"
        );
        let dock = Self {
            cluster: Cluster::with_settings("", &(plugin + settings)),
            images: vec![format!("{}:1", unique(test))],
            socket,
        };
        let script = format!(
            "cd \"$0\" && mkdir -p image/bin image/tmp && cd image && echo {test} > name && cp {BUSYBOX} bin/ \
            && for name in $({BUSYBOX} --list); do [ -e bin/$name ] || echo $name; done \
            | (cd bin && xargs -n1 ln -s busybox) && tar -cf ../image.tar ."
        );
        let [scratch, archive] = ["", "image.tar"].map(|name| dock.cluster.scratch(name));
        assert!(succeeds("sh", &["-c", &script, scratch.to_str().unwrap()]));
        docker(&["import", archive.to_str().unwrap(), &dock.images[0]]);
        Some(dock)
    }

    /// A task that runs a script. It has no network unless `config` gives it one.
    fn task(&self, script: &str, mut config: Value) -> Value {
        config["command"] = "sh".into();
        config["args"] = json!(["-c", script]);
        for (key, default) in [("image", self.images[0].as_str()), ("network_mode", "none")] {
            config
                .as_object_mut()
                .unwrap()
                .entry(key)
                .or_insert(default.into());
        }
        json!({"Name": "main", "Driver": "docker", "Config": config, "Resources": {"CPU": 50, "MemoryMB": 32}})
    }

    fn job(&self, id: &str, job_type: &str, script: &str, config: Value) -> Value {
        job(id, job_type, json!({"Tasks": [self.task(script, config)]}))
    }

    fn containers(&self) -> Vec<String> {
        let ours = format!("label=muster.node_id={}", self.cluster.node.fact("Node"));
        docker(&["ps", "-aq", "--filter", &ours])
            .lines()
            .map(String::from)
            .collect()
    }
}

impl Drop for Dock {
    fn drop(&mut self) {
        self.cluster.node.end(Signal::SIGKILL);
        for container in self.containers() {
            succeeds("docker", &["-H", ENGINE, "rm", "-fv", &container]);
        }
        for image in &self.images {
            succeeds("docker", &["-H", ENGINE, "rmi", "-f", image]);
        }
    }
}

#[test]
fn a_container_gets_what_its_task_asks_for() {
    let volume = tempfile::tempdir().unwrap();
    fs::write(volume.path().join("given"), "given\n").unwrap();
    let settings = format!(
        "client {{\n host_volume \"v\" {{ path = {:?} }}\n}}",
        volume.path()
    );
    let Some(dock) = &Dock::start("asks", "", &settings) else {
        return;
    };
    let script = "echo $(hostname) $(id -u) $(pwd) $NOMAD_TASK_DIR $(ulimit -n) $NOMAD_PORT_web $(cat /v/given) \
        $(grep -c -e 127.0.0.8 /etc/hosts) $(grep -c 192.0.2.9 /etc/resolv.conf) $(stat -fc %T /secrets /scratch) \
        > /local/index.html; touch /secrets/a /alloc/data/a && exec httpd -f -p 8080 -h /www";
    let config = json!({
        "network_mode": "bridge", "ports": ["web"], "hostname": "h-${NOMAD_ALLOC_INDEX}", "work_dir": "/tmp",
        "entrypoint": ["env"], "volumes": ["local:/www:ro"], "extra_hosts": ["db:127.0.0.8"],
        "dns_servers": ["192.0.2.9"], "dns_search_domains": ["example.test"], "ulimit": [{"nofile": "77:99"}], "cap_drop": ["all"], "cap_add": ["chown"],
        "mount": [{"type": "tmpfs", "target": "/scratch"}], "labels": {"team": "a"}, "interactive": true,
        "cpu_hard_limit": true, "init": false,
    });
    let mut task = dock.task(script, config);
    task["User"] = "1234".into();
    task["KillSignal"] = "SIGKILL".into();
    task["VolumeMounts"] = json!([{"Volume": "v", "Destination": "/v", "ReadOnly": true}]);
    let group = json!({
        "Tasks": [task], "Networks": [{"DynamicPorts": [{"Label": "web", "To": 8080}]}],
        "Volumes": {"v": {"Name": "v", "Type": "host", "Source": "v"}},
    });
    fs::set_permissions(volume.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let cluster = &dock.cluster;
    let id = cluster.launch(&job("web", "service", group));
    let secrets = if nix::unistd::Uid::effective().is_root() {
        "tmpfs"
    } else {
        ""
    };
    until(|| fetch(cluster.port(&id), "/").is_empty(), false);
    let page = fetch(cluster.port(&id), "/");
    assert!(
        page.starts_with(&format!("h-0 1234 /tmp /local 77 8080 given 1 1 {secrets}")),
        "{page}"
    );
    assert!(page.ends_with(" tmpfs\n"), "{page}");
    let found: Value = serde_json::from_str(&docker(&["inspect", &format!("main-{id}")])).unwrap();
    let host = &found[0]["HostConfig"];
    assert_eq!(
        (&host["Memory"], &host["CpuShares"]),
        (&json!(32 << 20), &json!(50))
    );
    assert_eq!(host["CapAdd"].as_array().unwrap().len(), 1);
    assert!(host["CpuQuota"].as_i64() > Some(0));
    assert_eq!(host["DnsSearch"], json!(["example.test"]));
    assert_eq!(found[0]["Config"]["Labels"]["team"], "a");
    let usage = cluster
        .server
        .get(&format!("/v1/client/allocation/{id}/stats"));
    assert!(
        usage["ResourceUsage"]["MemoryStats"]["Usage"].as_u64() > Some(0),
        "{usage}"
    );

    let run = cluster.enter("-t=false", &id, "cat; echo $(id -u) >&2; exit 5", "piped");
    assert_eq!(run.exits(5).complains("1234").stdout, "piped");
    cluster
        .enter("-t", &id, "test -t 1 && echo terminal", "")
        .exits(0)
        .prints("terminal\r\n");
    cluster.halt("web", &id);
    assert_eq!(dock.containers(), [""; 0]);

    let greedy = dock.job(
        "greedy",
        "batch",
        "exec dd if=/dev/zero of=/dev/null bs=128M count=1",
        json!({}),
    );
    let (id, _) = cluster.finish(&greedy, "failed");
    assert!(
        cluster.story(&id).contains("Exit Code: 137"),
        "{}",
        cluster.story(&id)
    );
}

#[test]
fn reaching_into_the_host_takes_the_nodes_consent() {
    let consent = "allow_privileged = true\nvolumes { enabled = true }";
    let (Some(wary), Some(willing)) = (
        &Dock::start("wary", "", ""),
        &Dock::start("willing", consent, ""),
    ) else {
        return;
    };
    let outside = willing.cluster.scratch("image");
    let bind = json!({"type": "bind", "source": outside, "target": "/two"});
    let wishes = [
        ("privileged", json!(true), "allow_privileged = true"),
        ("ipc_mode", json!("host"), "allow_privileged = true"),
        (
            "security_opt",
            json!(["seccomp=unconfined"]),
            "allow_privileged = true",
        ),
        (
            "volumes",
            json!([format!("{}:/one:ro", outside.display())]),
            "volumes { enabled = true }",
        ),
        ("mounts", json!([bind]), "volumes { enabled = true }"),
        (
            "devices",
            json!([{"host_path": "/dev/zero", "container_path": "/dev/own"}]),
            "volumes { enabled = true }",
        ),
    ];
    let others = [
        ("cap_add", json!(["NET_ADMIN"]), "allow_caps"),
        ("runtime", json!("other"), "allow_runtimes"),
        (
            "volumes",
            json!(["../..:/all"]),
            "volumes { enabled = true }",
        ),
        (
            "mount",
            json!([{"target": "/v", "source": "named"}]),
            "volumes { enabled = true }",
        ),
    ];
    for (number, (key, value, setting)) in wishes.iter().chain(&others).enumerate() {
        let job = wary.job(&format!("j{number}"), "batch", "true", json!({*key: value}));
        let story = wary.cluster.story(&wary.cluster.finish(&job, "failed").0);
        assert!(
            story.contains(&format!("config.{key}: ")) && story.contains(setting),
            "{story}"
        );
    }
    // An engine that lacks a capability itself cannot start a privileged container, but it is asked to.
    let job = willing.job("privileged", "batch", "true", json!({"privileged": true}));
    let id = willing.cluster.place(&job);
    let is_asked =
        |story: String| story.contains("started") || story.contains("cannot start the container");
    until(|| is_asked(willing.cluster.story(&id)), true);
    let all = wishes
        .into_iter()
        .skip(1)
        .map(|(key, value, _)| (key, value))
        .collect();
    let job = willing.job("all", "batch", "cat /one/name /two/name", all);
    assert_eq!(
        willing.cluster.finish(&job, "complete").1,
        "willing\nwilling\n"
    );
}

#[test]
fn a_container_outlives_its_agent_and_loses_no_output() {
    let Some(dock) = &mut Dock::start("outlive", "", "") else {
        return;
    };
    let script = "trap 'echo hup' HUP; seq 1 3; echo oops >&2; until [ -e /local/go ]; do sleep 0.05; done; \
        seq 4 3000; head -c 40000 /dev/zero | tr '\\0' x; echo; exit 7";
    let id = dock
        .cluster
        .launch(&dock.job("kept", "batch", script, json!({})));
    until(|| dock.cluster.log(&id, "stdout"), "1\n2\n3\n");
    // The next agent finds no engine at first, which says nothing about the container.
    let socket = dock.socket.path().join("socket");
    dock.cluster.node.end(Signal::SIGKILL);
    fs::remove_file(&socket).unwrap();
    dock.cluster.node.start_again();
    until(
        || dock.cluster.described_node()["Drivers"]["docker"]["Healthy"].clone(),
        false,
    );
    let path = format!("/v1/client/allocation/{id}/signal");
    until(
        || {
            dock.cluster
                .server
                .request("PUT", &path, r#"{"Signal": "SIGHUP"}"#)
                .0
        },
        200,
    );
    symlink(SOCKET, &socket).unwrap();
    until(|| dock.cluster.log(&id, "stdout"), "1\n2\n3\nhup\n");

    dock.cluster.node.end(Signal::SIGKILL);
    dock.cluster
        .touch(&format!("node/alloc/{id}/main/local/go"));
    assert_eq!(docker(&["wait", &format!("main-{id}")]), "7\n");
    // One container is this node's and forgotten; the other is somebody else's.
    let leave = |node: &str| {
        let labels = [
            format!("muster.node_id={node}"),
            format!("muster.alloc_id={node}"),
        ];
        docker(&[
            "create",
            "-l",
            &labels[0],
            "-l",
            &labels[1],
            &dock.images[0],
            "true",
        ])
    };
    leave(&dock.cluster.node.fact("Node"));
    let foreign = leave(&id);
    dock.cluster.node.start_again();
    dock.cluster.await_status(&id, "failed");
    until(|| dock.containers(), [""; 0]);
    docker(&["rm", foreign.trim()]);
    assert!(dock.cluster.story(&id).contains("Exit Code: 7"));
    let rest: String = (4..=3000).map(|number| format!("{number}\n")).collect();
    let expected = format!("1\n2\n3\nhup\n{rest}{}\n", "x".repeat(40_000));
    assert!(
        dock.cluster.log(&id, "stdout") == expected,
        "{}",
        dock.cluster.log(&id, "stdout")
    );
    assert_eq!(dock.cluster.log(&id, "stderr"), "oops\n");
}

struct Registry {
    process: Child,
    address: String,
    directory: TempDir,
}

impl Registry {
    /// Its one user is `me`, whose password is `hush`. `config.json` in its directory says so.
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let free = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let (address, path) = (free.to_string(), |name| directory.path().join(name));
        let config = json!({
            "version": "0.1", "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": path("images")}},
            "auth": {"htpasswd": {"realm": "test", "path": path("users")}},
        });
        let login = json!({"auths": {&address: {"auth": "bWU6aHVzaA=="}}});
        fs::write(
            path("users"),
            "me:$2b$04$abcdefghijklmnopqrstuuppZFpU9n.F.R29ic//YRPBUgRHbgy9m",
        )
        .unwrap();
        fs::write(path("registry.yml"), config.to_string()).unwrap();
        fs::write(path("config.json"), login.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path("registry.yml"));
        let process = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let registry = Self {
            process,
            address,
            directory,
        };
        until(
            || fetch(free.port().into(), "/v2/").contains("UNAUTHORIZED"),
            true,
        );
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn an_image_is_pulled_with_credentials() {
    if !has(
        "docker-registry",
        succeeds("docker-registry", &["--version"]),
    ) {
        return;
    }
    let registry = Registry::start();
    let login = registry.directory.path().join("config.json");
    let Some(dock) = &mut Dock::start("pull", &format!("auth {{ config = {login:?} }}"), "") else {
        return;
    };
    let image = format!("{}/team/app:1", registry.address);
    dock.images.push(image.clone());
    docker(&["tag", &dock.images[0], &image]);
    docker(&[
        "--config",
        registry.directory.path().to_str().unwrap(),
        "push",
        &image,
    ]);
    docker(&["rmi", &dock.images[0], &image]);
    let cluster = &dock.cluster;
    let pulling = |id, mut config: Value| {
        config["image"] = image.clone().into();
        dock.job(id, "batch", "cat /name", config)
    };
    let with =
        |password| json!({"auth": [{"username": "me", "password": password}], "force_pull": true});

    let mut wrong = pulling("wrong", with("other"));
    wrong["TaskGroups"][0]["RestartPolicy"] =
        json!({"Attempts": 1, "Mode": "fail", "Delay": 1_000_000});
    let story = cluster.story(&cluster.finish(&wrong, "failed").0);
    assert_eq!(story.matches("Failed to pull").count(), 2, "{story}");
    assert!(!story.contains("other"), "{story}");

    let (id, output) = cluster.finish(&pulling("of-node", json!({})), "complete");
    assert_eq!(output, "pull\n");
    assert!(
        cluster.story(&id).contains("pulled 1/1 layers"),
        "{}",
        cluster.story(&id)
    );

    fs::remove_file(login).unwrap();
    let pulled = |job| {
        cluster
            .story(&cluster.finish(&job, "complete").0)
            .contains("Downloading image")
    };
    assert!(pulled(pulling("own", with("hush"))));
    assert!(!pulled(pulling("present", json!({}))));
    for (id, soft, why) in [
        ("hard", false, "cannot find credentials"),
        ("soft", true, "Failed to pull"),
    ] {
        let job = pulling(id, json!({"force_pull": true, "auth_soft_fail": soft}));
        assert!(
            cluster
                .story(&cluster.finish(&job, "failed").0)
                .contains(why)
        );
    }
}

#[test]
fn a_web_service_on_a_bridge_rolls_out_through_a_canary() {
    if !has_network_for_bridges() {
        return;
    }
    let bridge = Bridge(unique("web"));
    let Some(dock) = &Dock::start("web", "", &bridge.setting()) else {
        return;
    };
    let cluster = &dock.cluster;
    let version = |page: &str| {
        let script = "trap exit TERM; httpd -f -p ${NOMAD_PORT_http} -h /local/www & wait";
        let mut task = dock.task(script, json!({"network_mode": "", "ports": ["http"]}));
        let text = page.to_owned()
            + r#" {{ with nomadVar "nomad/jobs/web" }}{{ .colour }}{{ end }} {{ env "NOMAD_TASK_DIR" }}"#;
        task["Templates"] = json!([{"EmbeddedTmpl": text, "DestPath": "local/www/index.html", "ChangeMode": "noop"}]);
        let second = 1_000_000_000;
        let check =
            json!({"Type": "http", "Path": "/ready", "Interval": second, "Timeout": second});
        let group = json!({
            "Tasks": [task],
            "Networks": [{"Mode": "bridge", "DynamicPorts": [{"Label": "http", "To": 80}]}],
            "Services": [{"Name": "web", "Provider": "nomad", "PortLabel": "http", "Checks": [check]}],
            "Update": {"MaxParallel": 1, "Canary": 1, "AutoPromote": true, "MinHealthyTime": 1_000_000},
        });
        job("web", "service", group)
    };
    let deployment = || cluster.server.get("/v1/job/web/deployment");
    let checked = |id: &str| {
        let results = cluster
            .server
            .get(&format!("/v1/client/allocation/{id}/checks"));
        results
            .as_object()
            .and_then(|all| Some(all.values().next()?["StatusCode"].clone()))
            .unwrap_or_default()
    };
    let make_ready = |id: &str| {
        cluster
            .enter("-t=false", id, "touch /local/www/ready", "")
            .exits(0)
            .code
    };
    cluster.server.change(
        "PUT",
        "/v1/var/nomad/jobs/web",
        &json!({"Items": {"colour": "red"}}),
    );

    let old = cluster.launch(&version("one"));
    until(|| fetch(cluster.port(&old), "/"), "one red /local");
    make_ready(&old);
    until(|| deployment()["Status"].clone(), "successful");

    let new = cluster.launch(&version("two"));
    until(|| fetch(cluster.port(&new), "/"), "two red /local");
    until(|| checked(&new), 404);
    assert_eq!(
        deployment()["TaskGroups"]["g"]["PlacedCanaries"],
        json!([new])
    );
    assert_eq!(deployment()["TaskGroups"]["g"]["Promoted"], false);
    assert_eq!(fetch(cluster.port(&old), "/"), "one red /local");

    make_ready(&new);
    until(|| deployment()["Status"].clone(), "successful");
    cluster.await_status(&old, "complete");
    assert_eq!(fetch(cluster.port(&old), "/"), "");
    let registered = cluster.server.get("/v1/service/web");
    assert_eq!(registered.as_array().unwrap().len(), 1);
    assert_eq!(registered[0]["Port"], cluster.port(&new));

    cluster.halt("web", &new);
    assert_eq!((dock.containers().len(), bridge.leases()), (0, 0));
    assert_eq!(mounts_below(&cluster.scratch("node")), [""; 0]);
}

#[test]
fn a_container_can_read_the_logs_but_not_change_them() {
    let Some(dock) = Dock::start("logs", "", "") else {
        return;
    };
    let script = "echo first; until grep -q first /alloc/logs/main.stdout.0; do sleep 0.05; done
        for logs in /alloc/logs /shared/logs /direct; do ln -s /etc/hostname $logs/x.stdout.0 2>&1 | grep -o Read-only; done
        mv /alloc/logs /alloc/old || echo fixed; touch /alloc/data/file";
    let main = dock.task(
        script,
        json!({"volumes": ["../alloc:/shared", "../alloc/logs:/direct:rw"]}),
    );
    let mut sibling = dock.task("true", json!({}));
    sibling["Name"] = "sibling".into();
    for (id, tasks) in [
        ("alone", json!([main])),
        ("together", json!([main, sibling])),
    ] {
        let (_, output) = dock
            .cluster
            .finish(&job(id, "batch", json!({"Tasks": tasks})), "complete");
        assert_eq!(output, "first\nRead-only\nRead-only\nRead-only\nfixed\n");
    }
}

#[test]
fn a_container_has_metrics() {
    let Some(dock) = Dock::start("metrics", "", "") else {
        return;
    };
    let script = "dd if=/dev/zero bs=10M | sleep 600";
    dock.cluster
        .launch(&dock.job("web", "service", script, json!({})));
    let mebibytes = || {
        let (_, text) = dock.cluster.node.request("GET", "/v1/client/metrics", "");
        let line = text
            .lines()
            .find(|line| line.starts_with("muster_task_memory_bytes"))?;
        Some(line.rsplit(' ').next()?.parse::<u64>().ok()? >> 20)
    };
    until(
        || mebibytes().is_some_and(|held| (10..14).contains(&held)),
        true,
    );
}

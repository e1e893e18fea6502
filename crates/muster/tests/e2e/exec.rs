//! The `exec` driver's isolation and limits, groups' networks, and commands inside tasks.

mod addresses;
mod confinement;
mod kin;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Agent, Cluster, FOREVER, is_alive, job, task, until};
use crate::machine::{Bridge, fetch, has, has_network_for_bridges, mounts_below, succeeds, unique};

/// A cluster whose node has `exec`, under a cgroup of its own.
pub(crate) struct Isolating {
    pub(crate) cluster: Cluster,
    pub(crate) parent: Parent,
}

pub(crate) struct Parent(String);

impl Parent {
    pub(crate) fn new(test: &str) -> Self {
        Self(unique(test))
    }

    pub(crate) fn setting(&self) -> String {
        format!("client {{ cgroup_parent = {:?} }}", self.0)
    }

    fn directories(&self) -> Vec<PathBuf> {
        let all = ["", "memory", "cpu", "cpuacct", "cpuset", "devices"];
        let all = all.map(|controller| Path::new("/sys/fs/cgroup").join(controller).join(&self.0));
        all.into_iter().filter(|path| path.exists()).collect()
    }

    fn children(&self) -> Vec<PathBuf> {
        let entries = self
            .directories()
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten();
        let paths = entries.flatten().map(|entry| entry.path());
        paths.filter(|path| path.is_dir()).collect()
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        // The tasks of a test that failed may need a moment to die.
        for _ in 0..100 {
            let mut all = self.children().into_iter().chain(self.directories());
            if all.all(|path| fs::remove_dir(path).is_ok()) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}

impl Isolating {
    pub(crate) fn start(test: &str, settings: &str) -> Option<Self> {
        let parent = Parent::new(test);
        let settings = format!("{}\n{settings}", parent.setting());
        let cluster = Cluster::with_settings("", &settings);
        let driver = &cluster.described_node()["Drivers"]["exec"];
        let need = format!("the exec driver ({})", driver["HealthDescription"]);
        has(&need, driver["Healthy"] == true).then_some(Self { cluster, parent })
    }
}

pub(crate) fn jailed(script: &str, more: Value) -> Value {
    let mut task = task("main", script, more);
    task["Driver"] = "exec".into();
    task
}

fn single(id: &str, job_type: &str, task: Value) -> Value {
    job(id, job_type, json!({"Tasks": [task]}))
}

#[test]
fn an_exec_task_is_shut_in() {
    let volume = tempfile::tempdir().unwrap();
    fs::set_permissions(volume.path(), fs::Permissions::from_mode(0o777)).unwrap();
    fs::write(volume.path().join("given"), "given\n").unwrap();
    let settings = format!(
        "client {{\n host_volume \"v\" {{ path = {:?} }}\n}}",
        volume.path()
    );
    let Some(Isolating { cluster, parent }) = &Isolating::start("shut", &settings) else {
        return;
    };
    let script = r#"
        id -un
        grep -E '^(NoNewPrivs|CapEff)' /proc/self/status | cut -f2
        echo $$
        for kind in mnt pid ipc; do readlink /proc/self/ns/$kind; done
        for dir in /usr /etc /sys /proc/sys; do grep " $dir " /proc/self/mounts | cut -d' ' -f4 | cut -c1-2; done
        test -e $SCRATCH || echo hidden
        stat -fc %T $NOMAD_SECRETS_DIR
        touch /own $NOMAD_TASK_DIR/a $NOMAD_ALLOC_DIR/data/a $NOMAD_SECRETS_DIR/a /tmp/a /dev/shm/a && echo writable
        cat /etc/app/given
        touch /etc/app/new 2>/dev/null || echo refused
        echo written > /data/written
        setsid sleep 600 &"#;
    let mounts = json!({"VolumeMounts": [
        {"Volume": "v", "Destination": "/etc/app", "ReadOnly": true},
        {"Volume": "v", "Destination": "data"},
    ]});
    let group = json!({
        "Tasks": [jailed(script, mounts)],
        "Volumes": {"v": {"Name": "v", "Type": "host", "Source": "v"}},
    });
    let (_, output) = cluster.finish(&job("shut", "batch", group), "complete");
    let mut lines: Vec<_> = output.lines().collect();
    for (kind, inside) in ["mnt", "pid", "ipc"].iter().zip(lines.drain(4..7)) {
        assert!(inside.starts_with(kind), "{output}");
        assert_ne!(
            fs::read_link(format!("/proc/self/ns/{kind}")).unwrap(),
            Path::new(inside)
        );
    }
    let expected = "nobody 0000000000000400 1 2 ro ro ro ro hidden tmpfs writable given refused";
    assert_eq!(lines.join(" "), expected);
    assert_eq!(
        fs::read_to_string(volume.path().join("written")).unwrap(),
        "written\n"
    );
    assert_eq!(parent.children(), [] as [PathBuf; 0]);
    assert_eq!(mounts_below(&cluster.scratch("node")), [""; 0]);

    let mut capable = jailed("true", json!({}));
    capable["Config"]["cap_add"] = json!(["sys_admin"]);
    let mut prying = jailed("true", json!({}));
    prying["Config"]["pid_mode"] = "host".into();
    for number in 3..12 {
        let mut task = jailed("true", json!({}));
        task["Config"]["work_dir"] = format!("/proc/self/fd/{number}").into();
        cluster.finish(&single(&format!("fd-{number}"), "batch", task), "failed");
    }
    for (id, task, why) in [
        ("prying", prying, "needs `default_pid_mode = \"host\"`"),
        (
            "root",
            jailed("true", json!({"User": "root"})),
            "user.denylist",
        ),
        (
            "zero",
            jailed("true", json!({"User": "0"})),
            "user.denylist",
        ),
        ("capable", capable, "allow_caps does not include SYS_ADMIN"),
    ] {
        let (id, _) = cluster.finish(&single(id, "batch", task), "failed");
        assert!(cluster.story(&id).contains(why), "{}", cluster.story(&id));
    }
}

#[test]
fn an_exec_task_can_read_the_logs_but_not_change_them() {
    let Some(Isolating { cluster, .. }) = &Isolating::start("logs", "") else {
        return;
    };
    let script = "echo first; until grep -q first /alloc/logs/main.stdout.0; do sleep 0.05; done
        ln -s /etc/hostname /alloc/logs/x.stdout.0 2>&1 | grep -o Read-only
        mv /alloc/logs /alloc/old || echo fixed; touch /alloc/data/file";
    let (_, output) = cluster.finish(&single("j", "batch", jailed(script, json!({}))), "complete");
    assert_eq!(output, "first\nRead-only\nfixed\n");
}

#[test]
fn an_exec_task_is_held_to_its_limits() {
    let Some(Isolating { cluster, .. }) = &Isolating::start("limit", "") else {
        return;
    };
    let fill = |mb| {
        jailed(
            &format!("exec dd if=/dev/zero of=/dev/null bs={mb}M count=1"),
            json!({}),
        )
    };
    cluster.finish(&single("modest", "batch", fill(4)), "complete");
    let (id, _) = cluster.finish(&single("greedy", "batch", fill(64)), "failed");
    let story = cluster.story(&id);
    assert!(
        story.contains("Exit Code: 137, Exit Message: \"OOM Killed\""),
        "{story}"
    );

    let mut busy = jailed("while :; do :; done", json!({}));
    busy["Config"]["cpu_hard_limit"] = true.into();
    let id = cluster.launch(&single("busy", "service", busy));
    let usage = || {
        cluster
            .server
            .get(&format!("/v1/client/allocation/{id}/stats"))["ResourceUsage"]
            .clone()
    };
    until(
        || usage()["CpuStats"]["ThrottledPeriods"].as_u64() > Some(0),
        true,
    );
    assert!(usage()["MemoryStats"]["Usage"].as_u64() > Some(0));
    cluster.halt("busy", &id);
    // It is not the namespace's first process, so the stop signal itself ends it.
    assert!(
        cluster.story(&id).contains("Signal: 2"),
        "{}",
        cluster.story(&id)
    );
}

#[test]
fn an_exec_task_outlives_its_agent_and_can_be_entered() {
    let Some(Isolating { cluster, parent }) = &mut Isolating::start("enter", "") else {
        return;
    };
    let script = "trap 'echo hup' HUP; echo $$ > /tmp/pid; echo up; while :; do sleep 0.1; done";
    let id = cluster.launch(&single(
        "kept",
        "service",
        jailed(script, json!({"Env": {"WORD": "in"}})),
    ));
    until(|| cluster.log(&id, "stdout"), "up\n");
    cluster.node.end(Signal::SIGKILL);
    cluster.node.start_again();
    let path = format!("/v1/client/allocation/{id}/signal");
    until(
        || {
            cluster
                .server
                .request("PUT", &path, r#"{"Signal": "SIGHUP"}"#)
                .0
        },
        200,
    );
    until(|| cluster.log(&id, "stdout"), "up\nhup\n");

    let script = "read x; echo $WORD $x $(id -un); cmp /proc/self/cgroup /proc/$(cat /tmp/pid)/cgroup >&2 && exit 5";
    let run = cluster.enter("-t=false", &id, script, "piped\n");
    assert_eq!(run.exits(5).stdout, "in piped nobody\n");
    cluster
        .enter("-t", &id, "tty", "")
        .exits(0)
        .prints("/dev/pts/0");
    cluster.server.change(
        "PUT",
        &format!("/v1/client/allocation/{id}/restart"),
        &json!({}),
    );
    until(|| cluster.log(&id, "stdout"), "up\nhup\nup\n");
    cluster.halt("kept", &id);
    assert_eq!(parent.children(), [] as [PathBuf; 0]);
}

#[test]
fn a_command_runs_inside_a_raw_task() {
    let cluster = Cluster::start();
    let id = cluster.launch(&single("host", "service", task("main", FOREVER, json!({}))));
    let much = "0123456789\n".repeat(5000);
    let run = cluster.enter("-t=false", &id, "cat; echo $NOMAD_JOB_ID >&2", &much);
    assert!(run.exits(0).complains("host").stdout == much);
    let run = cluster.enter(
        "-t",
        &id,
        "test -t 0 && cat > /dev/null && echo done > /dev/tty",
        "",
    );
    run.exits(0).prints("done\r\n");
    cluster
        .enter("-i=false", &id, "cat; kill $$", "unread")
        .exits(143);
    cluster.halt("host", &id);
    cluster
        .enter("-t=false", &id, "true", "")
        .exits(1)
        .complains("is not running");
}

#[test]
fn a_command_inside_a_raw_task_leaves_nothing_behind() {
    let cluster = Cluster::start();
    let id = cluster.launch(&single("host", "service", task("main", FOREVER, json!({}))));
    let script = "sleep 600 & echo $! > $SCRATCH/pid";
    cluster.enter("-t=false", &id, script, "").exits(0);
    until(|| is_alive(&cluster.words("pid")[0]), false);
}

#[test]
fn exec_is_unhealthy_and_says_why_where_it_cannot_isolate() {
    let directory = tempfile::tempdir().unwrap();
    // Root has to be kept from it: this thread and its children see no cgroups.
    if nix::unistd::Uid::effective().is_root() {
        let hidden = nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).is_ok()
            && succeeds("mount", &["--make-rprivate", "/"])
            && succeeds("mount", &["-t", "tmpfs", "none", "/sys/fs/cgroup"]);
        if !has("a mount namespace", hidden) {
            return;
        }
    }
    let agent = Agent::start(directory.path(), "dev", "", &["-dev"]);
    until(|| agent.get("/v1/nodes")[0]["Status"].clone(), "ready");
    let drivers = &agent.get("/v1/nodes")[0]["Drivers"];
    let why = drivers["exec"]["HealthDescription"].as_str().unwrap();
    assert_eq!(drivers["exec"]["Healthy"], false);
    assert!(
        why.ends_with("no memory controller") || why.ends_with("as root"),
        "{why}"
    );
    assert_eq!(drivers["docker"]["Detected"], false);
}

#[test]
fn a_group_gets_a_network_of_its_own() {
    if !has("busybox", succeeds("busybox", &["true"])) || !has_network_for_bridges() {
        return;
    }
    let bridge = Bridge(unique("own"));
    let Some(Isolating { cluster, .. }) = &mut Isolating::start("own", &bridge.setting()) else {
        return;
    };
    let script = "echo $(hostname) $NOMAD_ALLOC_IP_web $(grep ^nameserver /etc/resolv.conf) > local/index.html
        exec busybox httpd -f -p $NOMAD_PORT_web -h local";
    let beside = "until busybox wget -qO $SCRATCH/beside http://127.0.0.1:80; do sleep 0.05; done; exec sleep 600";
    let group = json!({
        "Meta": {"site": "web"},
        "Tasks": [jailed(script, json!({"Meta": {"site": "own"}})), task("raw", beside, json!({}))],
        "Networks": [{
            "Mode": "bridge", "Hostname": "${NOMAD_META_site}-${NOMAD_ALLOC_INDEX}", "DNS": {"Servers": ["127.0.0.9"]},
            "DynamicPorts": [{"Label": "web", "To": 80}],
        }],
    });
    let id = cluster.launch(&job("web", "service", group));
    let (port, page) = (
        cluster.port(&id),
        "web-0 172.26.64.2 nameserver 127.0.0.9\n",
    );
    until(|| fetch(port, "/"), page);
    until(|| cluster.words("beside").join(" "), page.trim());
    assert_eq!(fetch(80, "/"), "");

    cluster.node.end(Signal::SIGKILL);
    cluster.node.start_again();
    assert_eq!(fetch(port, "/"), page);
    assert_eq!(bridge.leases(), 1);
    cluster.halt("web", &id);
    assert_eq!((bridge.leases(), fetch(port, "/").as_str()), (0, ""));
    assert_eq!(mounts_below(&cluster.scratch("node")), [""; 0]);

    let group =
        json!({"Tasks": [jailed("ls /sys/class/net", json!({}))], "Networks": [{"Mode": "none"}]});
    let (_, interfaces) = cluster.finish(&job("cut-off", "batch", group), "complete");
    assert!(
        interfaces.contains("lo\n") && !interfaces.contains("eth"),
        "{interfaces}"
    );
}

#[test]
fn a_group_joins_a_network_that_the_operator_defined() {
    if !has_network_for_bridges() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let ipam = json!({"type": "host-local", "subnet": "10.99.0.0/24", "dataDir": directory.path()});
    let define = |name: &str, plugin: Value| {
        let list = json!({"cniVersion": "0.4.0", "name": name, "plugins": [plugin]});
        fs::write(
            directory.path().join(format!("{name}.conflist")),
            list.to_string(),
        )
        .unwrap();
    };
    define("lab", json!({"type": "ptp", "ipam": ipam}));
    define(
        "broken",
        json!({"type": "ptp", "ipam": {"type": "host-local"}}),
    );
    let settings = format!("client {{ cni_config_dir = {:?} }}", directory.path());
    let cluster = Cluster::with_settings("", &settings);
    let on = |mode: &str| {
        let network = json!({"Mode": format!("cni/{mode}"), "CNI": {"Args": {"IP": "10.99.0.7"}}});
        let show = task("main", "ip -br -4 address show eth0", json!({}));
        job(
            mode,
            "batch",
            json!({"Tasks": [show], "Networks": [network]}),
        )
    };
    let (_, address) = cluster.finish(&on("lab"), "complete");
    assert!(address.contains("10.99.0.7/24"), "{address}");
    let story = cluster.story(&cluster.finish(&on("broken"), "failed").0);
    assert!(
        story.contains("cannot set up the cni/broken network: CNI plugin \"ptp\""),
        "{story}"
    );
    assert_eq!(mounts_below(&cluster.scratch("node")), [""; 0]);
    cluster.submit(&on("absent"));
    let evaluations = || cluster.server.get("/v1/job/absent/evaluations").to_string();
    until(|| evaluations().contains("missing network mode"), true);
}

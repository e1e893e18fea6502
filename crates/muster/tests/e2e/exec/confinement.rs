//! The ways out of an `exec` task that a node with default settings keeps shut.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;

use super::{Isolating, jailed, single};
use crate::cluster::{Cluster, FOREVER, task, until};
use crate::machine::{has, succeeds};

#[test]
fn capabilities_that_lead_out_need_the_nodes_consent() {
    let consent = "plugin \"exec\" {\n config { allow_caps = [\"setuid\"] }\n}";
    let (Some(wary), Some(willing)) = (
        Isolating::start("nocaps", ""),
        Isolating::start("caps", consent),
    ) else {
        return;
    };
    let asking = |name: &str| {
        let mut task = jailed("grep CapEff /proc/self/status", json!({}));
        task["Config"]["cap_add"] = json!([name]);
        single(name, "batch", task)
    };
    for name in "setuid setgid dac_override chown fowner setfcap mknod kill".split(' ') {
        let id = wary.cluster.place(&asking(name));
        until(|| wary.cluster.events(&id, "main", "Type").len() > 2, true);
        let story = wary.cluster.story(&id);
        assert!(story.contains("allow_caps does not include"), "{story}");
    }
    let (_, held) = willing.cluster.finish(&asking("setuid"), "complete");
    assert_eq!(held, "CapEff:\t0000000000000080\n");
}

#[test]
fn a_task_does_not_see_the_agents_configuration_or_keys() {
    let shown = tempfile::tempdir().unwrap();
    fs::set_permissions(shown.path(), fs::Permissions::from_mode(0o755)).unwrap();
    for name in ["key", "other"] {
        fs::write(shown.path().join(name), name).unwrap();
    }
    let system = ["/bin", "/lib", "/lib64", "/usr"].map(|path| format!("{path:?} = {path:?}\n"));
    let settings = format!(
        "tls {{ key_file = {:?} }}\nclient {{\n chroot_env {{\n{}{:?} = \"/etc\"\n}}\n}}",
        shown.path().join("key"),
        system.concat(),
        shown.path(),
    );
    let Some(Isolating { cluster, .. }) = &Isolating::start("keys", &settings) else {
        return;
    };
    let reader = jailed("cat /etc/key /etc/other", json!({}));
    let (_, seen) = cluster.finish(&single("reader", "batch", reader), "complete");
    assert_eq!(seen, "other");
}

#[test]
fn system_calls_are_filtered_for_a_task_and_for_commands_inside_it() {
    let volume = tempfile::tempdir().unwrap();
    fs::set_permissions(volume.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/exec/calls.c");
    let program = volume.path().join("calls");
    let flags = ["-pthread", "-o", program.to_str().unwrap(), source];
    if !has("a C compiler", succeeds("cc", &flags)) {
        return;
    }
    let settings = format!(
        "client {{\n host_volume \"v\" {{ path = {:?} }}\n}}",
        volume.path()
    );
    let Some(Isolating { cluster, .. }) = &Isolating::start("calls", &settings) else {
        return;
    };
    let mounts = json!({"VolumeMounts": [{"Volume": "v", "Destination": "/v"}]});
    let task = jailed(&format!("/v/calls; {FOREVER}"), mounts);
    let mut job = single("calls", "service", task);
    job["TaskGroups"][0]["Volumes"] = json!({"v": {"Name": "v", "Type": "host", "Source": "v"}});
    let id = cluster.launch(&job);
    let expected = "thread=ok ioctl=ok files=ok namespace=refused keyring=refused \
        crypto=refused socketcall=shut fixed-addresses=refused clone3=absent ";
    until(|| cluster.log(&id, "stdout").is_empty(), false);
    assert_eq!(cluster.log(&id, "stdout"), expected);
    let run = cluster.enter("-t=false", &id, "/v/calls", "");
    assert_eq!(run.exits(0).stdout, expected);
    cluster.halt("calls", &id);
}

#[test]
fn a_template_makes_no_set_user_id_file() {
    let cluster = Cluster::start();
    let template = json!({"EmbeddedTmpl": "text", "DestPath": "local/tool", "Perms": "6755"});
    let task = task("main", "true", json!({"Templates": [template]}));
    let (id, _) = cluster.finish(&single("tool", "batch", task), "complete");
    let file = cluster.scratch(&format!("node/alloc/{id}/main/local/tool"));
    assert_eq!(file.metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn the_binary_is_position_independent() {
    const SHARED_OBJECT: u16 = 3;
    let mut header = [0; 18];
    let mut binary = fs::File::open(env!("CARGO_BIN_EXE_muster")).unwrap();
    std::io::Read::read_exact(&mut binary, &mut header).unwrap();
    assert_eq!(u16::from_ne_bytes([header[16], header[17]]), SHARED_OBJECT);
}

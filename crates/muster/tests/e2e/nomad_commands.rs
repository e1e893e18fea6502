//! Every subcommand of the real `nomad`, against a muster agent. They are listed in `nomad_commands.txt`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use crate::cluster::Agent;
use crate::machine::{has, succeeds};
use crate::shell::{Run, job, muster};

const TOKEN: &str = "22222222-2222-2222-2222-222222222222";
const WEB: &str = r#"job "web" {
  update {
    health_check     = "task_states"
    min_healthy_time = "10ms"
  }
  group "g" {
    scaling { max = 2 }
    service {
      name     = "web"
      provider = "nomad"
    }
    task "t" {
      driver = "raw_exec"
      config {
        command = "sleep"
        args    = ["600"]
      }
      action "greet" { command = "true" }
    }
  }
}"#;
/// Each placeholder, the list in which it is found, and a JSON pointer to it.
const IDS: [(&str, &str, &str); 7] = [
    ("$ALLOC", "allocations?filter=DesiredStatus==run", "/0/ID"),
    ("$NODE", "nodes", "/0/ID"),
    ("$EVAL", "evaluations", "/0/ID"),
    ("$DEPLOYMENT", "deployments", "/0/ID"),
    ("$POLICY", "scaling/policies", "/0/ID"),
    ("$ROLE", "acl/roles", "/0/ID"),
    (
        "$ACCESSOR",
        "acl/tokens?filter=Type==client",
        "/0/AccessorID",
    ),
];

/// Each command's name, arguments and outcome.
fn cases() -> impl Iterator<Item = [&'static str; 3]> {
    let lines = include_str!("nomad_commands.txt").lines();
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| {
        Vec::from_iter(line.split('|').map(str::trim))
            .try_into()
            .unwrap()
    })
}

fn nomad(line: &str) -> Command {
    let mut command = Command::new("nomad");
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command.args(line.split_whitespace());
    command
}

fn write_files(directory: &Path) {
    let batch = |id, block: &str| {
        job(id, "batch", "", "true").replacen("group", &format!("{block}\ngroup"), 1)
    };
    for (name, text) in [
        ("web", WEB),
        (
            "periodic",
            &batch("periodic", "periodic { crons = [\"@yearly\"] }"),
        ),
        ("parameterized", &batch("parameterized", "parameterized {}")),
        ("pool", "node_pool \"edge\" {}"),
        ("policy", "node { policy = \"read\" }"),
        ("quota", "name = \"q\""),
        (
            "existing",
            &format!("type = \"host\"\nname = \"e\"\nhost_path = \"/srv\"\nnode_id = \"{TOKEN}\""),
        ),
        (
            "volume",
            "type = \"host\"\nname = \"v\"\nplugin_id = \"mkdir\"",
        ),
    ] {
        fs::write(directory.join(format!("{name}.hcl")), text).unwrap();
    }
}

#[test]
fn each_command_works_or_is_told_what_is_left_out() {
    // Some commands look for Consul and Vault at their default addresses.
    let is_isolated = || {
        unshare(CloneFlags::CLONE_NEWNET).is_ok() && succeeds("ip", &["link", "set", "lo", "up"])
    };
    if !has("nomad", succeeds("nomad", &["version"]))
        || !has("a network namespace, and ip", is_isolated())
    {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    write_files(directory.path());
    let agent = Agent::start(directory.path(), "dev", "", &["-dev", "-acl-enabled"]);
    agent.change(
        "PUT",
        "/v1/acl/bootstrap",
        &json!({"BootstrapSecret": TOKEN}),
    );
    let address = format!("http://{}", agent.address);
    let run = |mut command: Command| {
        command
            .env_remove("MUSTER_ADDR")
            .current_dir(directory.path());
        command.envs([("NOMAD_ADDR", &*address), ("NOMAD_TOKEN", TOKEN)]);
        Run::of(command, "")
    };
    run(muster("run web.hcl")).exits(0);

    let mut faults = Vec::new();
    for [name, arguments, outcome] in cases().filter(|[.., outcome]| *outcome != "local") {
        let mut line = format!("{name} {arguments}");
        for (placeholder, list, pointer) in IDS
            .iter()
            .filter(|(placeholder, ..)| arguments.contains(placeholder))
        {
            let listed = run(muster(&format!("operator api /v1/{list}")));
            let listed: Value = serde_json::from_str(&listed.exits(0).stdout).unwrap();
            line = line.replace(
                placeholder,
                listed.pointer(pointer).and_then(Value::as_str).expect(list),
            );
        }
        let Run {
            code,
            stdout,
            stderr,
        } = run(nomad(&line));
        let text = stdout + &stderr;
        let is_as_listed = match outcome {
            "ok" => code == Some(0),
            "left out" => {
                text.contains("501 (muster has no ")
                    && run(muster(line.trim())).stderr.contains("muster has no ")
            }
            words => text.contains(words),
        };
        let has_bare_404 =
            text.contains("no such route") || text.lines().any(|line| line.ends_with("code: 404"));
        if has_bare_404 || !is_as_listed {
            faults.push(format!(
                "nomad {line}: expected {outcome:?}, and got {code:?}:\n{text}"
            ));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn muster_has_each_command_or_names_it_as_left_out() {
    for [name, ..] in cases() {
        let run = Run::of(muster(&format!("{name} -help")), "");
        assert!(
            run.code == Some(0) || run.stderr.contains("muster has no "),
            "{name}: {}",
            run.stderr
        );
    }
}

#[test]
fn the_list_has_every_command_that_nomads_help_shows() {
    if !has("nomad", succeeds("nomad", &["version"])) {
        return;
    }
    let names: BTreeSet<_> = cases().map(|[name, ..]| name).collect();
    let above = |name: &'static str| name.match_indices(' ').map(move |(at, _)| &name[..at]);
    let groups: BTreeSet<_> = names.iter().copied().flat_map(above).chain([""]).collect();
    for group in &groups {
        let help = Run::of(nomad(&format!("{group} -h")), "");
        let text = help.stdout + &help.stderr;
        let list = text
            .lines()
            .skip_while(|line| !line.trim_end().ends_with("commands:"));
        let shown = list.filter_map(|line| line.strip_prefix("    ")?.split(' ').next());
        let shown: Vec<_> = shown.map(|word| format!("{group} {word}")).collect();
        assert!(!shown.is_empty(), "{group}: {text}");
        for name in shown.iter().map(|name| name.trim()) {
            assert!(
                names.contains(name) || groups.contains(name),
                "{name} is not listed"
            );
        }
    }
}

//! The examples in `docs/`. Blocks marked `sh` are run, and those marked `hcl` or `yaml` are checked.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::Agent;
use crate::machine::{has, succeeds};
use crate::shell::{Run, muster};

const TOKEN: &str = "22222222-2222-2222-2222-222222222222";
const TASK: &str = "task \"t\" {\n driver = \"docker\"\n config { image = \"i\" }";
const PORT: &str = "network {\n port \"http\" {}\n}";

struct Example {
    page: PathBuf,
    language: String,
    text: String,
}

fn pages() -> Vec<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let files = fs::read_dir(checkout.join("docs"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let pages = files.filter(|it| it.extension().is_some_and(|it| it == "md"));
    pages.chain([checkout.join("README.md")]).collect()
}

fn examples() -> Vec<Example> {
    let mut examples = Vec::new();
    for page in pages() {
        for block in fs::read_to_string(&page)
            .unwrap()
            .split("\n```")
            .skip(1)
            .step_by(2)
        {
            let (language, text) = block.split_once('\n').unwrap();
            examples.push(Example {
                page: page.clone(),
                language: language.into(),
                text: format!("{text}\n"),
            });
        }
    }
    examples
}

impl Example {
    /// A whole file has its name in a comment on its first line.
    fn file_name(&self) -> Option<&str> {
        let comment = self.text.lines().next()?.strip_prefix("# ")?;
        (!comment.contains(' ')).then_some(comment)
    }

    /// The command that checks it, and the whole file of which it is a part.
    fn check(&self) -> Option<(&str, String)> {
        let text = &self.text;
        let mut lines = text
            .lines()
            .filter(|it| !it.is_empty() && !it.starts_with('#'));
        let first_word = lines.next()?.split([' ', ':']).next()?;
        let in_job = |part: &str| format!("job \"j\" {{\n type = \"batch\"\n{part}\n}}");
        let in_group = |part: &str| in_job(&format!("group \"g\" {{\n{part}\n}}"));
        Some(match (self.language.as_str(), first_word) {
            ("yaml", "partitions" | "scheduler") => ("queue apply -dry-run", text.clone()),
            ("hcl", "job" | "variable") => ("job validate", text.clone()),
            ("hcl", "group") => ("job validate", in_job(text)),
            ("hcl", "task") => ("job validate", in_group(&format!("{PORT}\n{text}"))),
            ("hcl", "network" | "ephemeral_disk") => {
                ("job validate", in_group(&format!("{text}\n{TASK}\n}}")))
            }
            ("hcl", "artifact" | "identity" | "template" | "service") => (
                "job validate",
                in_group(&format!("{PORT}\n{TASK}\n{text}\n}}")),
            ),
            ("hcl", "namespace") => ("acl policy apply example", text.clone()),
            ("hcl", _) => ("config validate server.hcl", text.clone()),
            _ => return None,
        })
    }
}

#[test]
fn every_file_in_the_manual_is_accepted() {
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "dev", "", &["-dev", "-acl-enabled"]);
    agent.change(
        "PUT",
        "/v1/acl/bootstrap",
        &json!({"BootstrapSecret": TOKEN}),
    );
    let server = "data_dir = \"/data\"\nserver { enabled = true }";
    fs::write(directory.path().join("server.hcl"), server).unwrap();
    let mut checked = 0;
    for example in examples() {
        let Some((line, file)) = example.check() else {
            continue;
        };
        fs::write(directory.path().join("example.hcl"), &file).unwrap();
        let mut command = muster(&format!("{line} example.hcl"));
        // A job's queue and pool are those of its page's cluster.
        if line != "job validate" {
            command.envs([("MUSTER_ADDR", &*agent.address), ("MUSTER_TOKEN", TOKEN)]);
        }
        command.current_dir(directory.path());
        let run = Run::of(command, "");
        assert_eq!(
            run.code,
            Some(0),
            "{}:\n{file}\n{}",
            example.page.display(),
            run.stderr
        );
        checked += 1;
    }
    assert!(checked > 10, "only {checked} examples were found");
}

/// Writes a page's files, and runs its commands in one shell against an agent of its own.
fn follow(page: &Path) -> Run {
    // Short, since a task's socket lies deep below it.
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let mut agent = Agent::start(
        directory.path(),
        "dev",
        "client { cpu_total_compute = 8000 }",
        &["-dev"],
    );
    let (work, mut script) = (directory.path().join("work"), String::new());
    fs::create_dir(&work).unwrap();
    for example in examples().iter().filter(|example| example.page == page) {
        match example.file_name() {
            Some(name) => fs::write(work.join(name), &example.text).unwrap(),
            None if example.language == "sh" => script += &example.text,
            None => {}
        }
    }
    let programs = Path::new(env!("CARGO_BIN_EXE_muster")).parent().unwrap();
    let mut command = Command::new("timeout");
    command
        .args(["300", "sh", "-exc", &script])
        .current_dir(work);
    command.env(
        "PATH",
        format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()),
    );
    command.env("MUSTER_ADDR", format!("http://{}", agent.address));
    let run = Run::of(command, "");
    agent.end(Signal::SIGTERM);
    assert_eq!(
        run.code,
        Some(0),
        "{}:\n{}\n{}",
        page.display(),
        run.stdout,
        run.stderr
    );
    run
}

fn is_first(page: &Path) -> bool {
    page.ends_with("getting-started.md")
}

#[test]
fn getting_started_can_be_followed() {
    let page = pages().into_iter().find(|page| is_first(page)).unwrap();
    follow(&page).prints("Hello from port").prints("Blocked by");
}

#[test]
fn the_commands_of_every_other_page_can_be_followed() {
    let programs = ["busybox", "curl", "jq", "openssl", "python3", "traefik"];
    let is_installed = |program| succeeds("sh", &["-c", &format!("command -v {program}")]);
    if !has("root", nix::unistd::geteuid().is_root())
        || !programs
            .into_iter()
            .all(|program| has(program, is_installed(program)))
    {
        return;
    }
    let with_commands = examples()
        .into_iter()
        .filter(|example| example.language == "sh");
    let pages: BTreeSet<_> = with_commands
        .map(|example| example.page)
        .filter(|page| !is_first(page))
        .collect();
    assert!(pages.len() > 15, "only {pages:?} have commands");
    for page in pages {
        follow(&page);
    }
}

#[test]
fn every_link_leads_to_a_file() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|it| it.split([')', '#']).next());
        for link in links.filter(|it| !it.contains(':')) {
            assert!(
                page.parent().unwrap().join(link).exists(),
                "{}: {link}",
                page.display()
            );
        }
    }
}

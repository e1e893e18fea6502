//! `muster job run -dev`, and the commands that need no cluster.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::cluster::{is_alive, send};
use crate::shell::{NO_RETRIES, Run, job, muster};

/// A directory for job files, with the command's temporary directory inside.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        fs::create_dir(scratch.0.path().join("tmp")).unwrap();
        scratch
    }

    fn command(&self, jobs: &[String]) -> Command {
        let mut command = muster("job run -dev");
        command
            .env("TMPDIR", self.0.path().join("tmp"))
            .current_dir(self.0.path());
        for (number, text) in jobs.iter().enumerate() {
            let name = format!("{number}.hcl");
            fs::write(self.0.path().join(&name), text).unwrap();
            command.arg(name);
        }
        command
    }

    fn is_clean(&self) -> bool {
        fs::read_dir(self.0.path().join("tmp")).unwrap().count() == 0
    }
}

fn run(jobs: &[String]) -> Run {
    let scratch = Scratch::new();
    let run = Run::of(scratch.command(jobs), "");
    assert!(scratch.is_clean(), "a directory was left behind");
    run
}

/// Starts a job whose task prints `pid N`, and returns once it has.
fn start(scratch: &Scratch, job: String) -> (Child, Lines<BufReader<ChildStdout>>, String) {
    let mut child = scratch
        .command(&[job])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let pid = lines.find_map(|line| Some(line.unwrap().split_once("| pid ")?.1.to_owned()));
    (child, lines, pid.expect("the task prints its pid"))
}

#[test]
fn every_example_is_valid_and_hello_runs() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let files = fs::read_dir(&examples)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.to_string_lossy().ends_with(".nomad.hcl")) {
        let mut command = muster("job validate");
        command.arg(file);
        Run::of(command, "").exits(0).prints("successful");
    }
    let mut command = muster("job run -dev hello.nomad.hcl");
    command.current_dir(examples);
    Run::of(command, "")
        .exits(0)
        .prints("| Hello from")
        .prints("succeeded");
}

#[test]
fn no_output_is_lost_from_tasks_that_end_at_once() {
    let run = run(&[
        job("many", "batch", "count = 3", "seq 5000; printf unfinished"),
        job("other", "batch", "", "echo oops >&2"),
    ]);
    run.exits(0).complains("other.g[0]/main | oops");
    for index in 0..3 {
        let prefix = format!("many.g[{index}]/main | ");
        let lines: Vec<_> = run
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix(&prefix))
            .collect();
        let expected = (1..=5000)
            .map(|number| number.to_string())
            .chain(["unfinished".into()]);
        assert_eq!(lines, expected.collect::<Vec<_>>());
    }
}

#[test]
fn one_failed_job_fails_the_run() {
    let run = run(&[
        job("good", "batch", "", "true"),
        job("bad", "batch", NO_RETRIES, "exit 7"),
    ]);
    run.exits(1)
        .prints("Exit Code: 7")
        .prints("\"good\" succeeded")
        .prints("\"bad\" failed");
}

#[test]
fn work_that_waits_for_room_gets_its_turn() {
    let run = run(&[job(
        "queue",
        "batch",
        "count = 3\nnetwork {\nport \"p\" { static = 28731 }\n}",
        "echo ran",
    )]);
    run.exits(0);
    assert_eq!(run.stdout.matches("| ran").count(), 3, "{}", run.stdout);
}

#[test]
fn work_that_can_never_run_ends_the_run_with_the_reason() {
    let huge = job("huge", "batch", "", "true").replace("memory = 16", "memory = 999999999");
    let foreign = job("foreign", "service", "", "true").replace("raw_exec", "docker");
    run(&[huge, foreign])
        .exits(2)
        .prints("\"memory\" exhausted")
        .prints("needs the docker driver");
}

#[test]
fn nothing_starts_unless_every_file_is_good() {
    let run = run(&[
        job("fine", "batch", "", "true"),
        job("typo", "batch", "cuont = 2", "true"),
    ]);
    run.exits(1).complains("1.hcl:").complains("count");
    assert_eq!(run.stdout, "");
}

#[test]
fn a_signal_stops_services_gently_and_leaves_nothing() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let scratch = Scratch::new();
        let script = "trap 'echo goodbye; exit' INT TERM; echo pid $$; while :; do sleep 0.1; done";
        let (mut child, lines, pid) = start(&scratch, job("web", "service", "", script));
        send(signal, &child.id().to_string());
        let rest: String = lines.map(Result::unwrap).collect();
        assert_eq!(child.wait().unwrap().code(), Some(0), "{rest}");
        assert!(rest.contains("| goodbye"), "{rest}");
        assert!(!is_alive(&pid) && scratch.is_clean());
    }
}

#[test]
fn an_interrupted_batch_job_is_no_success() {
    let scratch = Scratch::new();
    let (mut child, _lines, _) = start(
        &scratch,
        job("slow", "batch", "", "echo pid $$; exec sleep 600"),
    );
    send(Signal::SIGINT, &child.id().to_string());
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn a_closed_pipe_ends_the_run_and_leaves_nothing() {
    let scratch = Scratch::new();
    let script = "while :; do echo pid $$; sleep 0.05; done";
    let (mut child, lines, pid) = start(&scratch, job("chatty", "service", "", script));
    drop(lines);
    assert_eq!(child.wait().unwrap().code(), Some(141));
    assert!(!is_alive(&pid) && scratch.is_clean());
}

#[test]
fn init_writes_a_valid_job_and_overwrites_nothing() {
    let scratch = TempDir::new().unwrap();
    let here = |line| {
        let mut command = muster(line);
        command.current_dir(scratch.path());
        Run::of(command, "")
    };
    here("init").exits(0);
    here("validate example.nomad.hcl").exits(0);
    here("run example.nomad.hcl -var greeting=-Hi --output")
        .exits(0)
        .prints("\"GREETING\": \"-Hi\"");
    here("init -short").exits(1).complains("exists");
}

#[test]
fn mistakes_never_look_like_answers_about_placement() {
    let spec = job("web", "service", "", "true");
    Run::of(muster("job run -detch -"), &spec)
        .exits(1)
        .complains("--detach");
    Run::of(muster("plan -nonsense -"), &spec).exits(255);
    Run::of(muster("plan -"), &spec)
        .exits(255)
        .complains("no agent answers");
}

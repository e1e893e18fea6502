//! A real Slurm, and a server that dispatches to it. `crates/hpc/peers/slurm.py` describes the cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::{Agent, job, send, task, until};
use crate::harness::in_this_test;
use crate::machine::{has, succeeds};
use crate::shell::{Run, muster};

pub(crate) fn peer(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../hpc/peers")
        .join(name)
}

/// Other users have to reach what is in it.
pub(crate) fn open_directory() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
    directory
}

/// Runs scenarios that mostly wait, all at once.
pub(crate) fn side_by_side(scenarios: &[&(dyn Fn() + Sync)]) {
    std::thread::scope(|scope| {
        for scenario in scenarios {
            scope.spawn(in_this_test(scenario));
        }
    });
}

pub(crate) struct Slurm {
    directory: TempDir,
}

impl Slurm {
    /// One for a test that disturbs it. `lines` go at the end of its `slurm.conf`.
    pub(crate) fn own(lines: &str) -> Option<Arc<Self>> {
        let is_installed = succeeds("sh", &["-c", "command -v sinfo"]);
        has(
            "Slurm, munge and Python",
            is_installed && succeeds("python3", &["-V"]),
        )
        .then(|| {
            let slurm = Self {
                directory: tempfile::tempdir().unwrap(),
            };
            let mut up = slurm.script("up");
            up.env("SLURM_PEER_CONF", lines)
                .env("SLURM_PEER_GRACE", "30");
            assert!(up.status().unwrap().success());
            Arc::new(slurm)
        })
    }

    /// The one that tests use at the same time, each for a few small jobs.
    pub(crate) fn shared() -> Option<Arc<Self>> {
        static SHARED: Mutex<Weak<Slurm>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let slurm = shared.upgrade().or_else(|| Self::own(""))?;
        *shared = Arc::downgrade(&slurm);
        Some(slurm)
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new("python3");
        command
            .arg(peer("slurm.py"))
            .arg(verb)
            .arg(self.directory.path());
        command
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn signal_controller(&self, signal: Signal) {
        send(
            signal,
            fs::read_to_string(self.file("run/slurmctld.pid"))
                .unwrap()
                .trim(),
        );
    }

    /// What a line of shell prints, trimmed.
    #[track_caller]
    pub(crate) fn run(&self, line: &str) -> String {
        let mut command = Command::new("sh");
        command
            .args(["-c", line])
            .current_dir(self.directory.path());
        command.env("SLURM_CONF", self.file("slurm.conf"));
        Run::of(command, "").exits(0).stdout.trim().into()
    }

    /// One field, as `squeue -O` names it, of each job that was submitted for an allocation.
    pub(crate) fn field(&self, allocation: &str, field: &str) -> String {
        let listing = self.run(&format!("squeue -h -a -t all -O 'Name:|,{field}:'"));
        let rows = listing
            .lines()
            .filter_map(|line| line.split_once(&format!("{allocation}|")));
        rows.map(|(_, value)| value.trim())
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// A server with the block `slurm "hpc"`, which `settings` go in.
    pub(crate) fn site(self: &Arc<Self>, settings: &str) -> Site {
        self.site_with(settings, "", &[])
    }

    /// `rest` goes at the top of the server's file.
    pub(crate) fn site_with(self: &Arc<Self>, settings: &str, rest: &str, flags: &[&str]) -> Site {
        let conf = self.file("slurm.conf");
        let settings = format!("env {{ SLURM_CONF = {conf:?} }}\n{settings}");
        let mut site = Site::start("slurm", open_directory(), &settings, rest, flags);
        site.slurm = Some(self.clone());
        site
    }
}

impl Drop for Slurm {
    /// A test that fails may have left the controller paused.
    fn drop(&mut self) {
        let pid = fs::read_to_string(self.file("run/slurmctld.pid")).unwrap_or_default();
        let arguments = fs::read_to_string(format!("/proc/{}/cmdline", pid.trim()));
        if arguments.is_ok_and(|it| it.contains(self.directory.path().to_str().unwrap())) {
            self.signal_controller(Signal::SIGCONT);
        }
        let _ = self.script("down").status();
    }
}

/// A server that dispatches to a batch system named `hpc`. Its commands, and Slurm's jobs, have `$SCRATCH`.
pub(crate) struct Site {
    pub(crate) server: Agent,
    slurm: Option<Arc<Slurm>>,
    directory: TempDir,
}

/// A batch job for a pool, whose one task `main` runs a script.
pub(crate) fn hpc_job(id: &str, pool: &str, script: &str) -> Value {
    let mut job = job(
        id,
        "batch",
        json!({"Tasks": [task("main", script, json!({}))]}),
    );
    job["NodePool"] = pool.into();
    job
}

impl Site {
    /// Without ACLs, it returns once the server has its pools.
    pub(crate) fn start(
        kind: &str,
        directory: TempDir,
        settings: &str,
        rest: &str,
        flags: &[&str],
    ) -> Self {
        let root = directory.path();
        let (data, jobs) = (root.join("server"), root.join("jobs"));
        fs::create_dir_all(root.join("bin")).unwrap();
        fs::create_dir(&jobs).unwrap();
        fs::set_permissions(&jobs, Permissions::from_mode(0o1777)).unwrap();
        let path = format!("{}/bin:{}", root.display(), std::env::var("PATH").unwrap());
        let config = format!(
            r#"data_dir = {data:?}
            server {{ enabled = true }}
            {kind} "hpc" {{
              job_dir = {jobs:?}
              allow_root = true
              poll_interval = "400ms"
              env {{
                PATH = {path:?}
                SCRATCH = {root:?}
              }}
            }}
            {kind} "hpc" {{
              {settings}
            }}
            {rest}"#
        );
        let server = Agent::start(root, "s1", &config, flags);
        let site = Self {
            server,
            slurm: None,
            directory,
        };
        let has_pools = || site.server.request("GET", "/v1/node/pools", "");
        until(
            || Some(has_pools()).filter(|it| it.0 != 403 && !it.1.contains("hpc-")),
            None,
        );
        site
    }

    /// What is wrong with the server's batch systems; empty if nothing is.
    pub(crate) fn health(&self) -> String {
        match self
            .server
            .request("GET", "/v1/agent/health?type=pools", "")
        {
            (200, _) => String::new(),
            (_, text) => text,
        }
    }

    pub(crate) fn scratch(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A file in `$SCRATCH`; empty if there is none.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.scratch(name)).unwrap_or_default()
    }

    pub(crate) fn touch(&self, name: &str) {
        fs::write(self.scratch(name), "").unwrap();
    }

    pub(crate) fn remove(&self, name: &str) {
        fs::remove_file(self.scratch(name)).unwrap();
    }

    /// Puts a site's wrapper in front of one of the batch system's commands. In it, `real` is that command.
    pub(crate) fn wrap(&self, command: &str, script: &str) {
        let text =
            format!("#!/bin/sh\nreal() {{ PATH=${{PATH#*:}} {command} \"$@\"; }}\n{script}\n");
        // Written by another process, as a file that any thread of this one has open cannot be run.
        let mut install = Command::new("sh");
        install.args([
            "-c",
            "cat >\"$0.new\" && chmod 755 \"$0.new\" && mv \"$0.new\" \"$0\"",
        ]);
        install.arg(self.scratch("bin").join(command));
        Run::of(install, &text).exits(0);
    }

    /// The dispatches' directories.
    pub(crate) fn directories(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.scratch("jobs")).unwrap();
        entries.map(|it| it.unwrap().path()).collect()
    }

    /// `muster` with these space-separated words.
    pub(crate) fn run(&self, line: &str) -> Run {
        let mut command = muster(line);
        command.env("MUSTER_ADDR", &self.server.address);
        Run::of(command, "")
    }

    /// The status and the text of the answer.
    pub(crate) fn offer(&self, job: &Value) -> (u16, String) {
        self.server
            .request("PUT", "/v1/jobs", &json!({"Job": job}).to_string())
    }

    #[track_caller]
    pub(crate) fn submit(&self, job: &Value) {
        self.server.change("PUT", "/v1/jobs", &json!({"Job": job}));
    }

    /// The ids of a job's allocations, oldest first and then by name, once there are `count`.
    #[track_caller]
    pub(crate) fn allocations(&self, job: &str, count: usize) -> Vec<String> {
        let list = || {
            let list = self.server.get(&format!("/v1/job/{job}/allocations"));
            list.as_array().cloned().unwrap_or_default()
        };
        until(|| list().len(), count);
        let mut all = list();
        all.sort_by_key(|it| (it["CreateIndex"].as_u64(), it["Name"].to_string()));
        all.iter()
            .map(|it| it["ID"].as_str().unwrap().into())
            .collect()
    }

    /// Submits a new job, and returns the id of its one allocation.
    #[track_caller]
    pub(crate) fn place(&self, job: &Value) -> String {
        self.submit(job);
        self.allocations(job["ID"].as_str().unwrap(), 1).remove(0)
    }

    pub(crate) fn allocation(&self, id: &str) -> Value {
        self.server.get(&format!("/v1/allocation/{id}"))
    }

    pub(crate) fn status(&self, id: &str) -> String {
        self.allocation(id)["ClientStatus"]
            .as_str()
            .unwrap_or_default()
            .into()
    }

    /// Fails at once if the allocation ends in another way.
    #[track_caller]
    pub(crate) fn await_status(&self, id: &str, status: &str) {
        let settled = || {
            let seen = self.status(id);
            let is_over = [status, "complete", "failed", "lost"].contains(&seen.as_str());
            (!is_over).then(|| (seen, self.story(id)))
        };
        until(settled, None);
        assert_eq!(
            self.status(id),
            status,
            "{}\n{}",
            self.story(id),
            self.log(id, "main.stderr")
        );
    }

    /// The events of the task `main`, one on each line.
    pub(crate) fn story(&self, id: &str) -> String {
        let allocation = self.allocation(id);
        let events = allocation["TaskStates"]["main"]["Events"].as_array();
        let messages = events
            .into_iter()
            .flatten()
            .filter_map(|it| it["DisplayMessage"].as_str());
        messages.collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub(crate) fn await_event(&self, id: &str, text: &str) {
        until(
            || Some(self.story(id)).filter(|it| !it.contains(text)),
            None,
        );
    }

    /// `name` is such as `main.stdout`.
    pub(crate) fn log(&self, id: &str, name: &str) -> String {
        let (task, stream) = name.split_once('.').unwrap();
        let path = format!("/v1/client/fs/logs/{id}?task={task}&type={stream}&plain=true");
        self.server.request("GET", &path, "").1
    }

    /// Runs a new job to its end, and returns its allocation's id and what `main` printed.
    #[track_caller]
    pub(crate) fn finish(&self, job: &Value, status: &str) -> (String, String) {
        let id = self.place(job);
        self.await_status(&id, status);
        let output = self.log(&id, "main.stdout");
        (id, output)
    }

    #[track_caller]
    pub(crate) fn stop(&self, job: &str, purge: bool) {
        let path = format!("/v1/job/{job}?purge={purge}");
        self.server.change("DELETE", &path, &Value::Null);
    }
}

//! The web console, in a real browser.

mod access;
mod browser;
mod fleet;
mod inspecting;
mod looking;
mod steering;
mod terminal;

use std::ops::Deref;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::browser::{Browser, exchange};
use crate::cluster::{Agent, FOREVER, job, task, until};
use crate::machine::{has, succeeds};

/// A dev agent, and a browser that can reach nothing else.
struct Console {
    browser: Browser,
    agent: Agent,
    directory: TempDir,
}

impl Deref for Console {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}

/// Whether there is a browser. If so, the test goes on in a network of its own.
fn may_browse() -> bool {
    let is_installed = succeeds("chromedriver", &["--version"]);
    if !has("chromium and chromium-driver", is_installed) {
        return false;
    }
    // Without the right to do this, only the browser's flags keep it to loopback.
    if succeeds("ip", &["-V"]) && unshare(CloneFlags::CLONE_NEWNET).is_ok() {
        assert!(succeeds("ip", &["link", "set", "lo", "up"]));
    }
    true
}

impl Console {
    /// `None` if the test has to be skipped.
    fn start(settings: &str) -> Option<Self> {
        if !may_browse() {
            return None;
        }
        let directory = tempfile::tempdir().unwrap();
        let size = "client {\n cpu_total_compute = 10000\n memory_total_mb = 4096\n}";
        let config = format!("{size}\n{settings}");
        let agent = Agent::start(directory.path(), "hub", &config, &["-dev"]);
        Some(Self {
            browser: Browser::start(&agent.address),
            agent,
            directory,
        })
    }

    fn submit(&self, job: &Value) {
        self.agent.change("PUT", "/v1/jobs", &json!({"Job": job}));
    }

    /// The id of a job's one allocation, once it runs.
    fn running(&self, job: &str) -> String {
        let path = format!("/v1/overview/allocations?state=running&search={job}");
        until(|| self.agent.get(&path)["Total"].clone(), 1);
        self.agent.get(&path)["Rows"][0]["ID"]
            .as_str()
            .unwrap()
            .into()
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if self.agent.has_exited().is_none() {
            self.agent.end(Signal::SIGINT);
        }
    }
}

fn service(id: &str) -> Value {
    let group = json!({"Tasks": [task("main", FOREVER, json!({}))]});
    job(id, "service", group)
}

#[test]
fn the_agent_leads_to_its_console_unless_that_is_turned_off() {
    let directory = tempfile::tempdir().unwrap();
    let agent = Agent::start(directory.path(), "on", "", &["-dev"]);
    assert_eq!(agent.fact("Console"), format!("{}/ui/", agent.fact("API")));
    let foreign = "Origin: http://elsewhere.test\r\n";
    for (path, headers, status) in [
        ("/", "", 307),
        ("/ui/jobs/a.js@default", "", 200),
        ("/ui/assets/main.js", "", 200),
        ("/ui/assets/none.js", "", 404),
        ("/ui/assets/main.js", foreign, 403),
    ] {
        let answer = exchange(
            &agent.address,
            &format!("GET {path}"),
            headers,
            &Value::Null,
        );
        assert_eq!(answer.0, status, "{path} {headers}");
    }
    let off = Agent::start(directory.path(), "off", "ui { enabled = false }", &["-dev"]);
    for path in ["/", "/ui/", "/ui/assets/main.js"] {
        assert_eq!(off.request("GET", path, "").0, 404, "{path}");
    }
    assert_eq!(off.get("/v1/agent/self")["config"]["UI"]["Enabled"], false);
}

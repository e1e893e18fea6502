//! Chromium, driven over WebDriver as a person would use it.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::until;

pub(super) const TAB: &str = "\u{e004}";
pub(super) const ENTER: &str = "\u{e007}";
pub(super) const ESCAPE: &str = "\u{e00c}";
pub(super) const SHIFT: &str = "\u{e008}";
pub(super) const CONTROL: &str = "\u{e009}";
pub(super) const DOWN: &str = "\u{e015}";
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// No name resolves, and nothing is fetched but what a page asks for.
const FLAGS: [&str; 10] = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--force-prefers-reduced-motion",
    "--window-size=1400,1000",
];

/// One request on a connection of its own. `headers` are whole lines.
pub(super) fn exchange(address: &str, request: &str, headers: &str, body: &Value) -> (u16, String) {
    let mut socket = TcpStream::connect(address).unwrap();
    let patience = Some(Duration::from_mins(2));
    socket.set_read_timeout(patience).unwrap();
    let body = Some(body).filter(|it| !it.is_null());
    let body = body.map(Value::to_string).unwrap_or_default();
    let head = format!("{request} HTTP/1.1\r\nHost: {address}\r\n{headers}");
    let message = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(message.as_bytes()).unwrap();
    let mut response = BufReader::new(socket);
    let lines = response
        .by_ref()
        .lines()
        .map(|it| it.unwrap().to_lowercase());
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|it| it.strip_prefix("content-length:"));
    let body = response.take(length.unwrap().trim().parse().unwrap());
    let status = head[0][9..12].parse().unwrap();
    (status, std::io::read_to_string(body).unwrap())
}

pub(super) struct Browser {
    driver: Child,
    address: String,
    session: String,
    /// Of the only agent that it may talk to.
    origin: String,
    _profile: TempDir,
}

/// For [`until`]: equal to any text that contains it.
#[derive(Debug)]
struct Containing<'a>(&'a str);

impl PartialEq<Containing<'_>> for String {
    fn eq(&self, part: &Containing<'_>) -> bool {
        self.contains(part.0)
    }
}

impl Browser {
    pub(super) fn start(agent_address: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").process_group(0);
        command.env("HOME", profile.path());
        command.env("TMPDIR", profile.path());
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut browser = Self {
            driver: command.spawn().unwrap(),
            address: String::new(),
            session: "/session".into(),
            origin: format!("http://{agent_address}"),
            _profile: profile,
        };
        let mut lines = BufReader::new(browser.driver.stdout.as_mut().unwrap()).lines();
        let port = lines.find_map(|line| {
            let line = line.unwrap();
            let (_, port) = line.split_once("started successfully on port ")?;
            Some(port.trim_end_matches('.').to_owned())
        });
        browser.address = format!("127.0.0.1:{}", port.expect("chromedriver should start"));
        let wishes = json!({
            "goog:chromeOptions": {"args": FLAGS},
            "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
        });
        let session = browser.command("", json!({"capabilities": {"alwaysMatch": wishes}}));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn attempt(&self, path: &str, body: Value) -> Result<Value, String> {
        let request = format!("POST {}{path}", self.session);
        match exchange(&self.address, &request, "", &body) {
            (200, text) => Ok(serde_json::from_str::<Value>(&text).unwrap()["value"].take()),
            (_, text) => Err(text),
        }
    }

    #[track_caller]
    fn command(&self, path: &str, body: Value) -> Value {
        self.attempt(path, body).unwrap()
    }

    /// Sends a command of the developer tools' protocol.
    pub(super) fn emulate(&self, what: &str, parameters: Value) {
        let command = json!({"cmd": format!("Emulation.{what}"), "params": parameters});
        self.command("/goog/cdp/execute", command);
    }

    /// The value of a JavaScript expression, in which `$$` finds elements.
    #[track_caller]
    pub(super) fn value(&self, expression: &str) -> Value {
        let prelude = "const $$ = (selector) => [...document.querySelectorAll(selector)]";
        let script = format!("{prelude}; return {expression}");
        self.command("/execute/sync", json!({"script": script, "args": []}))
    }

    #[track_caller]
    pub(super) fn awaits<W: Debug>(&self, expression: &str, wanted: W)
    where
        Value: PartialEq<W>,
    {
        until(|| self.value(expression), wanted);
    }

    /// Loads a page anew, and waits until it has its data or has failed.
    #[track_caller]
    pub(super) fn open(&self, path: &str) {
        self.command("/url", json!({"url": format!("{}{path}", self.origin)}));
        self.awaits("$$('main[aria-busy=false]').length", 1);
    }

    /// What the elements show, with single spaces.
    pub(super) fn text(&self, selector: &str) -> String {
        let text = self.value(&format!(
            "$$({selector:?}).map(it => it.innerText).join(' ')"
        ));
        let words: Vec<_> = text.as_str().unwrap().split_whitespace().collect();
        words.join(" ")
    }

    #[track_caller]
    pub(super) fn shows(&self, selector: &str, text: &str) {
        until(|| self.text(selector), Containing(text));
    }

    #[track_caller]
    fn act_on(&self, expression: &str, action: &str, body: &Value) {
        let attempt = || {
            let element = self.value(expression);
            let Some(id) = element[ELEMENT].as_str() else {
                return Err(format!("no {expression} in: {}", self.text("body")));
            };
            self.attempt(&format!("/element/{id}/{action}"), body.clone())
        };
        until(attempt, Ok(Value::Null));
    }

    /// Clicks the link or button whose text starts so, once there is one that can be used.
    #[track_caller]
    pub(super) fn click(&self, within: &str, label: &str) {
        let all = json!(format!("{within} :is(a, button:enabled)"));
        let found = format!(
            "$$({all}).find(it => it.innerText.startsWith({}))",
            json!(label)
        );
        self.act_on(&found, "click", &json!({}));
    }

    /// Clicks a button, and then the same one in the dialog that it opens.
    #[track_caller]
    pub(super) fn confirm(&self, label: &str) {
        // A live update may move the button between the driver's aim and its click.
        let is_open = || {
            self.click("main", label);
            !self.text("dialog").is_empty()
        };
        until(is_open, true);
        self.click("dialog", label);
        until(|| self.text("dialog"), "");
    }

    /// Types over what a field holds.
    #[track_caller]
    pub(super) fn fill(&self, selector: &str, text: &str) {
        let select_all = "\u{e009}a\u{e000}";
        self.type_in(selector, &format!("{select_all}{text}"));
    }

    /// For a field that takes a file, `text` is its path.
    #[track_caller]
    pub(super) fn type_in(&self, selector: &str, text: &str) {
        let found = format!("$$({selector:?})[0]");
        self.act_on(&found, "value", &json!({"text": text}));
    }

    /// Presses keys, wherever the focus is.
    pub(super) fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let strokes: Vec<_> = keys.chars().flat_map(stroke).collect();
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes});
        self.command("/actions", json!({"actions": [keyboard]}));
    }

    /// Presses a key while another is held.
    pub(super) fn chord(&self, held: &str, key: &str) {
        let strokes = [
            ("keyDown", held),
            ("keyDown", key),
            ("keyUp", key),
            ("keyUp", held),
        ];
        let strokes = strokes.map(|(kind, key)| json!({"type": kind, "value": key}));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes});
        self.command("/actions", json!({"actions": [keyboard]}));
    }

    pub(super) fn download_to(&self, directory: &Path) {
        let parameters = json!({"behavior": "allow", "downloadPath": directory});
        let command = json!({"cmd": "Browser.setDownloadBehavior", "params": parameters});
        self.command("/goog/cdp/execute", command);
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let entries = self.command("/se/log", json!({"type": kind}));
        let entries = entries.as_array().unwrap().iter();
        entries
            .map(|it| it["message"].as_str().unwrap().into())
            .collect()
    }

    /// Checks that no request went elsewhere, and that the browser's console has only messages
    /// with one of `expected` in them: it notes every request that is refused.
    #[track_caller]
    pub(super) fn was_quiet_but_for(&self, expected: &[&str]) {
        let mut messages = self.log("browser");
        messages.retain(|message| !expected.iter().any(|it| message.contains(it)));
        assert_eq!(messages, [""; 0]);
        let events = self.log("performance").into_iter();
        let urls = events.filter_map(|event| {
            let event = serde_json::from_str::<Value>(&event).unwrap();
            let url = event["message"]["params"]["request"]["url"].as_str()?;
            Some(url.to_owned())
        });
        let own = format!("{}/", self.origin);
        let (own, mut others): (Vec<_>, Vec<_>) = urls.partition(|url| url.starts_with(&own));
        // The browser's own first page, and its pictures for controls.
        others.retain(|url| !url.starts_with("data:") && !url.starts_with("chrome://"));
        assert!(!own.is_empty() && others.is_empty(), "{others:?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if let Ok(id) = self.driver.id().try_into() {
            let _ = killpg(Pid::from_raw(id), Signal::SIGKILL);
        }
        let _ = self.driver.wait();
    }
}

//! The terminal: real programs in it, the sequences that they seldom use, and who may open one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::access::{ROOT, administer, token_with};
use super::browser::{Browser, CONTROL, DOWN, ENTER, ESCAPE, SHIFT, TAB};
use super::{Console, may_browse, service};
use crate::cluster::{Agent, until};

const ROWS: &str = "$$('.terminal .screen > div')";

impl Browser {
    /// Waits until a row of the terminal's screen holds exactly this.
    #[track_caller]
    fn prints(&self, row: &str) {
        let rows = format!("{ROWS}.map(row => row.textContent.trim())");
        let found = format!("{rows}.includes({}) || {rows}.join('|')", json!(row));
        self.awaits(&found, true);
    }

    fn enter(&self, line: &str) {
        self.press(&format!("{line}{ENTER}"));
    }

    #[track_caller]
    fn connect(&self) {
        self.click("main", "Connect");
        self.shows(".log-state", "Connected to main");
    }
}

#[test]
fn a_shell_and_an_editor_work_in_the_terminal() {
    let Some(console) = Console::start("") else {
        return;
    };
    console.submit(&service("web"));
    console.open(&format!("/ui/allocations/{}", console.running("web")));
    console.click(".tabs", "Terminal");
    console.shows("main", "Not connected");
    console.connect();
    console.enter("cd $SCRATCH; PS1='> '; printf '\\033[31m%s\\033[0m\\n' '<u>'é$((6 * 7))");
    console.prints("<u>é42");
    let red = "$$('.screen span').find(span => span.textContent == '<u>').style.color";
    assert_eq!(console.value(red), "rgb(238, 99, 89)");

    // The program learns the size, and learns it again.
    let mut heights = Vec::new();
    for height in [900, 700] {
        let window =
            json!({"width": 1200, "height": height, "deviceScaleFactor": 1, "mobile": false});
        console.emulate("setDeviceMetricsOverride", window);
        let fitting = "Math.round($$('.terminal')[0].clientHeight / 17)";
        console.awaits(&format!("{ROWS}.length == {fitting}"), true);
        let rows = console.value(fitting);
        console.enter("echo rows $(stty size | cut -d' ' -f1)");
        console.prints(&format!("rows {rows}"));
        heights.push(rows);
    }
    assert_ne!(heights[0], heights[1]);

    console.enter("sh -c 'echo $((1 + 1))nd; exec sleep 600'");
    console.prints("2nd");
    console.chord(CONTROL, "c");
    console.prints(">");
    console.enter("echo status $?");
    console.prints("status 130");

    // An editor takes the alternate screen, and gives the shell's back.
    let file = console.directory.path().join("notes");
    fs::write(&file, "one\ntwo\n").unwrap();
    console.enter("busybox vi notes");
    console.prints("two");
    assert!(!console.text(".terminal").contains("status 130"));
    console.press(&format!("{DOWN}A and a half"));
    console.prints("two and a half");
    console.press(ESCAPE);
    console.awaits(&format!("{ROWS}.at(-1).textContent[0]"), "-");
    console.enter(":wq");
    console.prints("status 130");
    assert_eq!(fs::read_to_string(&file).unwrap(), "one\ntwo and a half\n");

    // A line that was wrapped goes through the clipboard in one piece.
    console.enter("clear; printf '%0300d\\n' 7; echo counted $(head -1 | wc -c)");
    console.awaits(
        "$$('.screen .wraps').length > 0 && $$('.screen')[0].textContent.includes('07')",
        true,
    );
    let last = format!("{ROWS}.find(row => row.textContent.endsWith('07'))");
    console.value(&format!(
        "getSelection().setBaseAndExtent({ROWS}[0], 0, {last}, 1)"
    ));
    console.chord(CONTROL, "c");
    console.chord(CONTROL, "v");
    console.press(ENTER);
    console.prints("counted 301");

    console.enter("seq 5000");
    console.prints("5000");
    console.awaits("$$('.scrollback > div').length", 2000);
    console.enter("exit 3");
    console.shows(".log-state", "The command ended with status 3.");
    console.chord(SHIFT, TAB);
    assert_eq!(console.value("document.activeElement.innerText"), "Connect");

    // Leaving the page ends the command.
    console.connect();
    console.enter("echo $$ > $SCRATCH/shell; echo $((2 + 2))th");
    console.prints("4th");
    let shell = fs::read_to_string(console.directory.path().join("shell")).unwrap();
    console.click(".tabs", "Overview");
    until(|| crate::cluster::is_alive(shell.trim()), false);
    console.was_quiet_but_for(&[]);
}

#[test]
fn the_emulator_draws_what_xterm_would() {
    let Some(console) = Console::start("") else {
        return;
    };
    console.open("/ui/");
    // On 3 rows of 5 columns, a byte at a time. The program's answers follow the rows.
    let draw = |output: &str| {
        console.value(&format!(
            "import('/ui/assets/terminal/emulator.js').then(({{ Emulator }}) => {{
                let answers = '';
                const emulator = new Emulator(3, 5, text => answers += text);
                for (const byte of new TextEncoder().encode({})) emulator.write(Uint8Array.of(byte));
                const text = ({{ cells }}) => cells.map(cell => cell.text).join('').trimEnd();
                return emulator.screen.lines.map(text).join('|') + answers;
            }})",
            json!(output.replace('^', "\x1b"))
        ))
    };
    for (output, rows) in [
        ("abcde\r\nf", "abcde|f|"),
        ("abcdefg", "abcde|fg|"),
        ("^[?7labcdefg", "abcdg||"),
        ("a\r\nb\r\nc\r\nd", "b|c|d"),
        ("^[2;3Hx^[Ay^[9Bz", "   y|  x|    z"),
        ("abcde^[1;2H^[2P", "ade||"),
        ("abcde^[1;2H^[2@", "a  bc||"),
        ("abcde^[1;2H^[2X", "a  de||"),
        ("abcde^[1;3H^[1K", "   de||"),
        ("abc\r^[4hx", "xabc||"),
        ("a\r\nbbb\r\nc^[2;2H^[J", "a|b|"),
        ("a\r\nb\r\nc^[1;2r^[2H\nx", "b|x|c"),
        ("a\r\nb\r\nc^[2;3r^[2H^Mx", "a|x|b"),
        ("a\r\nb\r\nc^[2H^[L", "a||b"),
        ("a\r\nb\r\nc^[H^[M", "b|c|"),
        ("ab^[?1049h^[Hother^[?1049lc", "abc||"),
        ("a^7^[3Hb^8c", "ac||b"),
        ("^(0lqk^(Bq", "┌─┐q||"),
        ("a^[3b", "aaaa||"),
        ("a\tb", "a   b||"),
        ("abcd語e\u{301}", "abcd|語e\u{301}|"),
        ("語語^[1;2Hx", " x語||"),
        ("^]0;title\x07a^]8;;http://x^\\b^P1$r^\\c", "abc||"),
        ("^[38;2;1;2;3ma^[38:5:9mb^[>4;2mc", "abc||"),
        ("^[99999999999999999999;0Hx^[999999999L", "||"),
        ("a^[6n^[21t", "a||\x1b[1;2R"),
    ] {
        assert_eq!(draw(output), rows, "{output:?}");
    }
    let paste = "import('/ui/assets/terminal/keys.js').then(keys => keys.encodePaste('a\\x1b[201~\\nb', true))";
    assert_eq!(console.value(paste), "\x1b[200~a[201~\rb\x1b[201~");
}

/// The head of the answer to a browser's handshake.
fn handshake(agent: &Agent, allocation: &str, token: &str, origin: &str) -> String {
    let mut socket = TcpStream::connect(&agent.address).unwrap();
    write!(
        socket,
        "GET /v1/client/allocation/{allocation}/exec?task=main&command=%5B%22true%22%5D HTTP/1.1\r\n\
         Host: {}\r\nOrigin: http://{origin}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
         Sec-WebSocket-Protocol: muster.exec, muster.token.{}\r\n\r\n",
        agent.address,
        BASE64_URL_SAFE_NO_PAD.encode(token),
    )
    .unwrap();
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n") + "\n"
}

#[test]
fn a_terminal_needs_the_right_and_is_audited_through_followers_and_nodes() {
    if !may_browse() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let start = |name: &str, flags: &[&str]| {
        let settings =
            "acl { enabled = true }\nplugin \"raw_exec\" {\n config { enabled = true }\n}";
        let config = format!("data_dir = {:?}\n{settings}", directory.path().join(name));
        Agent::start(directory.path(), name, &config, flags)
    };
    let first = start("a", &["-server", "-bootstrap-expect=2"]);
    let rpc = first.fact("Server");
    let second = start("b", &["-server", "-bootstrap-expect=2", "-join", &rpc]);
    let leader = || first.get("/v1/status/leader");
    until(
        || leader().as_str().is_some_and(|address| !address.is_empty()),
        true,
    );
    let (leader_name, follower) = match leader() == rpc.as_str() {
        true => ("a", &second),
        false => ("b", &first),
    };
    let node = start("n", &["-client", "-servers", &rpc, "-network-interface=lo"]);
    administer(
        &first,
        "PUT /v1/acl/bootstrap",
        json!({"BootstrapSecret": ROOT}),
    );
    administer(&first, "PUT /v1/jobs", json!({"Job": service("web")}));
    let running = "GET /v1/overview/allocations?state=running";
    let row = || administer(&first, running, Value::Null)["Rows"][0].clone();
    until(|| row().is_null(), false);
    let allocation = row()["ID"].as_str().unwrap().to_owned();
    let token = |name, capabilities| {
        let rules =
            format!("namespace \"default\" {{ capabilities = [\"read-job\", {capabilities}] }}");
        token_with(&first, name, &rules)
    };
    // A raw_exec task has the run of its node, which takes a right of its own.
    let allowed = token("ada", "\"alloc-exec\", \"alloc-node-exec\"");
    let refused = token("bob", "\"alloc-exec\"");

    for agent in [&first, &second, &node] {
        let answer = handshake(agent, &allocation, &allowed, &agent.address);
        assert!(answer.starts_with("HTTP/1.1 101"), "{answer}");
        assert!(
            answer.contains("Sec-Websocket-Protocol: muster.exec\n"),
            "{answer}"
        );
        for (token, origin) in [
            (allowed.as_str(), "elsewhere.test"),
            (&refused, &agent.address),
            ("unknown", &agent.address),
            ("", &agent.address),
        ] {
            let answer = handshake(agent, &allocation, token, origin);
            assert!(answer.starts_with("HTTP/1.1 403"), "{origin} {answer}");
        }
    }
    let audit =
        fs::read_to_string(directory.path().join(leader_name).join("audit/audit.log")).unwrap();
    let entries = audit
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let sessions = entries.filter(|entry| {
        entry["stage"] == "complete" && entry["path"].as_str().unwrap().ends_with("/exec")
    });
    let outcomes: Vec<_> = sessions
        .map(|entry| json!([entry["user"], entry["status"]]))
        .collect();
    let of_one_agent = [json!(["ada", 101]), json!(["bob", 403])];
    assert_eq!(outcomes, [of_one_agent.as_slice(); 3].concat());
    assert!(!audit.contains(&allowed));

    let browser = Browser::start(&follower.address);
    let page = format!("/ui/allocations/{allocation}/terminal");
    browser.open(&page);
    browser.sign_in(&refused);
    browser.click("main", "Connect");
    browser.shows(".log-state", "this needs alloc-node-exec");
    browser.type_in("[aria-label='Sign out']", ENTER);
    browser.shows("h1", "Sign in");
    browser.open(&page);
    browser.sign_in(&allowed);
    browser.connect();
    browser.enter("echo; echo $((6 * 7))");
    browser.prints("42");
    assert_eq!(browser.value("document.cookie"), "");

    // A session does not outlast its right.
    administer(&first, "DELETE /v1/acl/policy/ada", Value::Null);
    browser.awaits("$$('.log-state.following').length", 0);
    // The task would outlive its node's agent.
    administer(&first, "DELETE /v1/job/web", Value::Null);
    let stopped = format!("GET /v1/allocation/{allocation}");
    until(
        || administer(&first, &stopped, Value::Null)["ClientStatus"].take(),
        "complete",
    );
}

//! Looking into work: services and their checks, real use, files, arrays and volumes.

use std::fs;

use serde_json::json;

use super::{Console, service};
use crate::cluster::{FOREVER, job, task, until, wait_for};

#[test]
fn a_failing_check_shows_from_the_overview_down_to_its_output() {
    let Some(console) = Console::start("") else {
        return;
    };
    let script = "test -e $SCRATCH/well-$NOMAD_ALLOC_INDEX || { echo '<u>no database'; exit 2; }";
    let check = json!({
        "Name": "database", "Type": "script", "Command": "/bin/sh", "Args": ["-c", script],
        "Interval": 1_000_000_000, "Timeout": 20_000_000_000_u64,
    });
    let services =
        json!([{"Name": "shop", "Tags": ["public"], "Checks": [check]}, {"Name": "plain"}]);
    let tasks = [task("main", FOREVER, json!({"Services": services}))];
    let heal =
        |index| fs::write(console.directory.path().join(format!("well-{index}")), "").unwrap();
    heal(0);
    console.submit(&job("web", "service", json!({"Count": 2, "Tasks": tasks})));

    console.open("/ui/");
    console.click(".attention", "1 service degraded");
    until(|| console.text("tbody"), "shop Degraded 1/2 web public");
    console.click("tbody", "shop");
    console.shows(".lead", "1 of 2 instances healthy");
    console.shows(".instances > :first-child", "Unhealthy Failing database");
    console.shows(".instances > :first-child pre", "<u>no database");
    console.shows(".instances > :last-child", "Healthy Passing database");
    console.click(".instances", "");
    console.shows("h1", "web.g[1]");
    console.shows("[aria-label=Services]", "<u>no database");
    console.shows("[aria-label=Services]", "It has no checks.");
    heal(1);
    console.shows("[aria-label=Services]", "Healthy Passing database");
    console.click(".trail", "web");
    console.shows(
        "[aria-label=Services]",
        "plain Healthy 2/2 shop Healthy 2/2",
    );
    console.was_quiet_but_for(&[]);
}

#[test]
fn real_use_stands_beside_what_was_asked_for_and_stays_in_the_history() {
    let Some(console) = Console::start("") else {
        return;
    };
    // dd holds its block for as long as nobody reads it.
    let script = format!(
        "dd if=/dev/zero bs=100M count=1 | {{ {}; cat >/dev/null; }}",
        wait_for("done")
    );
    let mut hungry = task("main", &script, json!({}));
    hungry["Resources"] = json!({"CPU": 300, "MemoryMB": 400});
    console.submit(&job("fit", "batch", json!({"Tasks": [hungry]})));
    let allocation = console.running("fit");
    let uses_a_quarter = |within: &str| {
        let bar = format!("$$('{within} .use').find(bar => bar.innerText.includes('of 400 MiB'))");
        let used = format!("parseFloat({bar}?.innerText)");
        console.awaits(&format!("{used} >= 100 && {used} < 130 || {used}"), true);
    };

    console.open("/ui/jobs/fit@default");
    console.click(".tabs", "Use");
    uses_a_quarter("tbody");
    console.shows("tbody", "of 300 MHz");
    console.click("tbody", "hub");
    console.shows("[aria-label='Real use']", "Disk of allocations");
    console.open(&format!("/ui/allocations/{allocation}"));
    uses_a_quarter("tbody");
    console.shows("[aria-label='Use of main']", "Asked for 400 MiB");
    fs::write(console.directory.path().join("done"), "").unwrap();
    uses_a_quarter("[aria-label=\"What it used\"]");

    let failing = json!({"Tasks": [task("main", "exit 3", json!({}))]});
    console.submit(&job("broken", "batch", failing));
    console.click(".sidebar", "History");
    console.shows(
        "[aria-label='Runs that ended'] .legend",
        "Succeeded 1 Failed 1",
    );
    console.shows("tbody", "exit code 3");
    uses_a_quarter("tbody");
    let dot = "$$('[aria-label=\"Peak memory\"] .dot.good')[0].style";
    let slope = format!("Math.round(parseFloat({dot}.left) / parseFloat({dot}.bottom))");
    assert_eq!(console.value(&slope), 4);
    console.type_in("select[aria-label=Outcome]", "Failed");
    until(|| console.text("tbody .subject"), "broken");

    console.click(".sidebar", "Usage");
    console.shows(".stats", "Runs started 2");
    console.click("main", "Memory");
    console.shows("main", "GiB-hours by queue");
    console.awaits("$$('.stacks > div').length", 24);
    console.awaits("$$('.stacks i').length > 0", true);
    console.shows(".legend", "root.default");
    console.click("tbody", "root.default");
    until(|| console.text("tbody .subject"), "broken fit");
    console.was_quiet_but_for(&[]);
}

#[test]
fn files_are_shown_whatever_their_names_and_sizes() {
    let Some(console) = Console::start("") else {
        return;
    };
    let script = format!(
        r#"cd $NOMAD_TASK_DIR
        echo '<u>text</u>' > '<u>a+b&c#?%2F'; echo turned > "$(printf 'x\342\200\256txt\nexe')"
        printf '\0\1\377AB' > binary; truncate -s 40G huge; printf end >> huge
        {{ head -c 65535 /dev/zero | tr '\0' a; printf 'éb'; }} > split
        mkfifo pipe; ln -s $SCRATCH/hub.hcl outside; touch zz; {FOREVER}"#
    );
    let group = json!({"Tasks": [task("main", &script, json!({}))]});
    console.submit(&job("web", "service", group));
    console.open(&format!("/ui/allocations/{}", console.running("web")));
    console.click(".tabs", "Files");
    console.click("tbody", "main");
    console.click("tbody", "local");
    console.shows("tbody", "zz");
    let open = |name: &str| {
        console.click(".directories", "local");
        console.click("tbody", name);
        console.shows(".directories", name);
    };

    open("<u>a+b&c#?%2F");
    until(|| console.text(".file"), "<u>text</u>");
    assert_eq!(console.value("$$('#console u').length"), 0);
    open("x\\u{202e}txt\\u{a}exe");
    until(|| console.text(".file"), "turned");
    open("split");
    console.awaits("$$('.file')[0].textContent.slice(-2)", "aé");
    console.click(".pager", "Next");
    until(|| console.text(".file"), "b");
    open("huge");
    console.shows("main button:disabled", "Download");
    console.click(".pager", "Last");
    until(|| console.text(".file"), "end");
    for name in ["pipe", "outside"] {
        open(name);
        console.shows("main", "This cannot be shown");
    }
    open("binary");
    until(|| console.text(".file"), "00000000 00 01 ff 41 42 ...AB");
    console.download_to(console.directory.path());
    console.click("main", "Download");
    let saved = || fs::read(console.directory.path().join("binary")).unwrap_or_default();
    until(saved, b"\0\x01\xffAB");
    console.was_quiet_but_for(&[
        "path=%2Fmain%2Flocal%2Fpipe",
        "path=%2Fmain%2Flocal%2Foutside",
    ]);
}

#[test]
fn an_array_of_a_million_is_a_map_that_opens_down_to_one_element() {
    let Some(console) = Console::start("") else {
        return;
    };
    let script = format!("case $MUSTER_ARRAY_INDEX in 14) exit 3;; 1?) exit 0;; esac; {FOREVER}");
    let mut sweep = job(
        "sweep",
        "batch",
        json!({"Tasks": [task("main", &script, json!({}))]}),
    );
    sweep["Array"] = json!({"Indexes": "10-2000008:2", "MaxParallel": 2});
    console.submit(&sweep);
    let cancel = json!({"Indexes": "2000008"});
    console.agent.change("PUT", "/v1/job/sweep/cancel", &cancel);

    console.open("/ui/jobs/sweep@default");
    let counts = "Succeeded 4 Failed 1 Cancelled 1 Running 2 Waiting 999,992";
    console.shows(".elements .legend", counts);
    console.shows(
        "[aria-label='1,000,000 elements'] tbody",
        "Exit code 3 1 14",
    );
    assert_eq!(console.value("$$('.squares a').length"), 1000);
    let title = |position: i32| format!("$$('.squares a').at({position}).title");
    console.awaits(
        &title(0),
        "10–2008: 4 succeeded, 1 failed, 2 running, 993 waiting",
    );
    console.awaits(&title(-1), "1998010–2000008: 1 cancelled, 999 waiting");
    console.click(".squares", "");
    console.awaits(&title(2), "14: exit code 3");
    console.awaits(&title(5), "20: running");
    console.value("$$('.squares a')[2].click()");
    console.shows(".title", "Failed");
    console.was_quiet_but_for(&[]);

    console.submit(&service("web"));
    for (query, status) in [
        ("job=web", 400),
        ("job=none", 404),
        ("job=sweep&from=5&to=5", 400),
        ("job=sweep&from=4294967294", 200),
        ("", 400),
    ] {
        let path = format!("/v1/overview/elements?{query}");
        assert_eq!(console.agent.request("GET", &path, "").0, status, "{query}");
    }
}

#[test]
fn volumes_are_listed_with_their_state() {
    let Some(console) = Console::start("") else {
        return;
    };
    console.open("/ui/volumes");
    console.shows("main", "No volumes");
    let host = json!({"Volume": {"Name": "db", "PluginID": "mkdir"}}).to_string();
    until(
        || {
            console
                .agent
                .request("PUT", "/v1/volume/host/create", &host)
                .0
        },
        200,
    );
    let modes = json!([{"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}]);
    let csi = json!({"ID": "shared", "PluginID": "nfs", "ExternalID": "vol-1", "RequestedCapabilities": modes});
    console
        .agent
        .change("PUT", "/v1/volume/csi/shared", &json!({"Volumes": [csi]}));
    console.shows(
        "tbody",
        "db Host Ready mkdir hub shared CSI Unavailable nfs",
    );
    console.shows("[aria-label='CSI plugins']", "0 of 0 healthy");
    console.click("tbody", "shared");
    console.shows("[role=alert]", "No new work can use this volume.");
    console.shows(".facts", "vol-1");

    let mut user = service("store");
    user["TaskGroups"][0]["Volumes"] = json!({"data": {"Type": "host", "Source": "db"}});
    console.submit(&user);
    console.click(".trail", "Volumes");
    console.click("tbody", "db");
    console.shows("[aria-label='Used by']", "store.g[0] Running hub");
    console.was_quiet_but_for(&[]);
}

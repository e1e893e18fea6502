//! Reading pages: users' text, live updates, paging, the keyboard, themes and narrow screens.

use serde_json::json;

use super::browser::{ENTER, ESCAPE, TAB};
use super::{Console, service};
use crate::cluster::{FOREVER, job, task, until, wait_for};

/// A job's id may not hold a space.
const MARKUP: &str = "<img/src=x/onerror=alert(1)>\"'&amp;@é#?%</a><u>";
const QUEUES: &str = "
partitions:
  - name: default
    queues:
      - name: lab
        resources: {guaranteed: {memory: 64Mi}, max: {memory: 128Mi}}
        queues:
          - {name: small, resources: {guaranteed: {memory: 32Mi}}}
";

#[test]
fn a_job_named_with_html_is_text_on_every_page_and_its_logs_are_live() {
    let Some(console) = Console::start("") else {
        return;
    };
    let script = format!(
        "echo '<u>first</u>'; {}; printf '\\033[31msecond\\033[0m\\n'; echo oops >&2; {FOREVER}",
        wait_for("more")
    );
    let group = json!({"Tasks": [task("main", &script, json!({}))]});
    let mut hostile = job(MARKUP, "service", group);
    hostile["Name"] = "<script>alert(1)</script> <u>name".into();
    console.submit(&hostile);
    let allocation = console.running("onerror");
    let is_text = |page: &str| {
        console.shows("main", MARKUP);
        let made = "$$('#console u, dialog u, main img, body script').length";
        assert_eq!(console.value(made), 0, "{page}");
    };

    console.open("/ui/events");
    for page in ["Events", "Rollouts", "Allocations", "Jobs"] {
        console.click(".sidebar", page);
        console.shows("h1", page);
        is_text(page);
    }
    console.shows("main", "<script>alert(1)</script> <u>name");
    console.click("main", MARKUP);
    console.shows("h1", MARKUP);
    for tab in ["Rollouts", "Versions", "Evaluations", "Definition"] {
        console.click(".tabs", tab);
        console.shows(".tabs [aria-current]", tab);
        is_text(tab);
    }
    console.open(console.value("location.pathname").as_str().unwrap());
    assert_eq!(
        console.value("document.title"),
        format!("{MARKUP} · muster")
    );
    let assigned =
        "(() => { try { document.body.innerHTML = '<u>' } catch { return 'refused' } })()";
    console.was_quiet_but_for(&[]);
    assert_eq!(console.value(assigned), "refused");

    console.open(&format!("/ui/allocations/{allocation}"));
    console.shows(".log", "<u>first</u>");
    std::fs::write(console.directory.path().join("more"), "").unwrap();
    until(|| console.text(".log"), "<u>first</u> second");
    console.click("main", "stderr");
    until(|| console.text(".log"), "oops");
    is_text("an allocation");

    console.click(".trail", MARKUP);
    console.shows(".tabs", "Overview");
    console.click(".heading", "Stop");
    console.shows("dialog", &format!("Stop {MARKUP}?"));
    is_text("a dialog");
    console.click("dialog", "Stop");
    console.shows(".title", "Stopped");
    console.was_quiet_but_for(&["TrustedHTML"]);
}

#[test]
fn queues_are_drawn_to_scale_and_follow_the_cluster() {
    let Some(console) = Console::start("") else {
        return;
    };
    let file = json!({"Source": QUEUES});
    console.agent.change("PUT", "/v1/queues/config", &file);
    console.open("/ui/queues?resource=memory");
    console.shows(".tree", "small");
    console.value("window.isSamePage = true");

    // Ten of 16 MiB: eight fit under the max.
    let mut work = service("work");
    work["Queue"] = "root.lab.small".into();
    work["TaskGroups"][0]["Count"] = 10.into();
    console.submit(&work);
    console.shows(".tree", "small 128 MiB 160 MiB 128 MiB 32 MiB 1");
    let width = |level| format!("$$('.share .{level}').at(-1).getBoundingClientRect().width");
    let ratio = format!("Math.round({} / {})", width("borrowed"), width("used"));
    console.awaits(&ratio, 4);
    console.shows("[aria-label$='over time'] .legend", "lab 128 MiB");
    console.click(".sidebar", "Waiting line");
    console.shows(".line", "work");
    console.shows(".line", "Queue limit");
    console.agent.change("DELETE", "/v1/job/work", &json!(null));
    console.shows("main", "Nothing waits");
    assert_eq!(console.value("window.isSamePage"), true);
    console.was_quiet_but_for(&[]);
}

#[test]
fn the_keyboard_pages_through_allocations() {
    let Some(console) = Console::start("server { heartbeat_grace = \"1h\" }") else {
        return;
    };
    // A node that registers and falls silent keeps them launching, at no cost.
    let mut simulate = crate::cluster::muster();
    simulate.args(["sim", "nodes", "--count=1", "--register-only", "--address"]);
    assert!(
        simulate
            .arg(&console.agent.address)
            .status()
            .unwrap()
            .success()
    );
    let mut many = service("many");
    many["Constraints"] = json!([{"LTarget": "${meta.rack}", "Operand": "is_set"}]);
    many["TaskGroups"][0]["Count"] = 120.into();
    console.submit(&many);

    let focused = "document.activeElement.innerText";
    console.open("/ui/");
    console.press(TAB);
    assert_eq!(console.value(focused), "Skip to the page");
    let outline = "getComputedStyle(document.activeElement).outlineStyle";
    assert_eq!(console.value(outline), "solid");
    console.press("?");
    console.shows("dialog", "Next page");
    console.press(ESCAPE);
    until(|| console.text("dialog"), "");

    console.press("ga");
    let mut names = Vec::new();
    for range in ["1–50 of 120", "51–100 of 120", "101–120 of 120"] {
        console.shows(".pager", range);
        names.extend(console.text(".subject").split(' ').map(str::to_owned));
        console.press("]");
    }
    let expected: Vec<_> = (0..120).map(|index| format!("many.g[{index}]")).collect();
    assert_eq!(names, expected);
    console.fill(".pager input", &format!("2{ENTER}"));
    console.shows(".pager", "51–100 of 120");

    console.press("/g[11");
    console.awaits("$$('.subject').length", 11);
    console.press(&format!("{ESCAPE}jjjk"));
    assert_eq!(console.value(focused), "many.g[110]");
    // An update leaves the focus where it is.
    console.agent.change("DELETE", "/v1/job/many", &json!(null));
    console.shows("tbody", "Stopping");
    console.press(ENTER);
    console.shows("h1", "many.g[110]");
    console.value("history.back()");
    console.awaits("$$('[type=search]')[0]?.value ?? null", "g[11");
    console.was_quiet_but_for(&[]);
}

#[test]
fn every_page_opens_on_a_narrow_screen_in_light_and_dark() {
    let Some(console) = Console::start("") else {
        return;
    };
    console.submit(&service("web"));
    let (allocation, node) = (console.running("web"), console.agent.fact("Node"));
    let evaluation = console.agent.get("/v1/evaluations")[0]["ID"].clone();
    let evaluation = evaluation.as_str().unwrap();
    let secret = json!({"Items": {"key": "hush"}});
    console.agent.change("PUT", "/v1/var/a/b", &secret);
    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false});
    console.emulate("setDeviceMetricsOverride", phone);
    console.open("/");
    // Nomad's command line prints the first nine.
    for (path, text) in [
        ("jobs", "web"),
        ("jobs/web@default", "web.g[0]"),
        ("jobs/web/deployments", "Version State"),
        ("jobs/web", "web.g[0]"),
        (&format!("allocations/{allocation}"), "Output of main"),
        (&format!("clients/{node}"), "Properties"),
        (
            &format!("evaluations?currentEval={evaluation}"),
            "Triggered by",
        ),
        ("servers", "hub.global leader"),
        ("variables/var/a/b@default", "key ••••••••"),
        ("", "Next in line"),
        ("queues", "Shares"),
        ("queues/root.default", "Largest running work"),
        ("waiting", "Nothing waits"),
        ("jobs/run", "No plan yet"),
        ("rollouts", "All rollouts"),
        ("allocations", "web.g[0]"),
        ("events", "web.g[0]"),
        ("nodes", "Draining, ineligible"),
        ("nodes?view=list", "hub Ready"),
        ("kubernetes", "No applications"),
        ("hpc", "No batch system"),
        ("variables", "a/b"),
        ("services", "No services"),
        ("services/gone@default", "No instances"),
        ("jobs/web@default/use", "of 16 MiB"),
        (&format!("allocations/{allocation}/fs"), "alloc"),
        (
            &format!("allocations/{allocation}/terminal"),
            "Not connected",
        ),
        ("history", "No run has ended"),
        ("usage", "Core-hours by queue"),
        ("volumes", "No volumes"),
        ("what-if", "No forecast yet"),
        ("nowhere", "No such page"),
    ] {
        // By way of another page, so that what the last one showed cannot pass for this one.
        for (path, text) in [("sign-in", "no token is needed"), (path, text)] {
            let push = format!("history.pushState(null, '', '/ui/{path}')");
            console.value(&format!("{push}, dispatchEvent(new Event('popstate'))"));
            console.shows("main", text);
        }
        let root = "document.documentElement";
        let excess = console.value(&format!("{root}.scrollWidth - {root}.clientWidth"));
        assert_eq!(excess, 0, "{path}");
    }

    let is_dark = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128";
    assert_eq!(console.value(is_dark), false);
    let dark = json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]});
    console.emulate("setEmulatedMedia", dark);
    console.awaits(is_dark, true);
    console.press("t");
    console.open("/ui/");
    assert_eq!(console.value(is_dark), false);
    console.was_quiet_but_for(&[]);

    console.open("/ui/jobs/gone@default");
    console.shows("main", "Job not found");
}

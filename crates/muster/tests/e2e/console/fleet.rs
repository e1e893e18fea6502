//! Planning for the fleet: what-if, quarantines, maintenance, and the servers' health.

use std::fs;

use serde_json::json;

use super::Console;
use crate::cluster::{FOREVER, job, task, until};
use crate::shell;

#[test]
fn what_if_compares_a_change_with_things_as_they_are() {
    let Some(console) = Console::start("") else {
        return;
    };
    let group = json!({"Count": 2, "Tasks": [task("main", FOREVER, json!({}))]});
    let mut big = job("big", "batch", group);
    big["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 3000.into();
    console.submit(&big);
    console.running("big");
    let shows = |text| {
        console.click("main", "Work it out");
        console.shows(".outcome", text);
    };
    console.open("/ui/what-if");
    shows("big root.default 1 still waiting");
    console.fill("[name=added]", "hub");
    shows("as NODE=COUNT");
    console.fill("[name=added]", "nowhere=1");
    shows("There is no node \"nowhere\"");
    console.fill("[name=added]", "hub=1");
    shows("big starts root.default 1 still waiting 1 starts now");
    console.fill("[name=added]", " ");
    console.shows(".outcome", "has been edited");
    console.fill("[name=removed]", "hub");
    shows("1 evicted now");
    console.fill("[name=removed]", " ");
    let file = shell::job("extra", "service", "", FOREVER);
    console.fill(
        "[name=job]",
        &Vec::from_iter(file.lines().map(str::trim)).join("\n"),
    );
    shows("extra starts root.default Nothing happens 1 starts now");
    assert!(!console.text(".outcome").contains("big"));
    assert!(console.agent.get("/v1/job/extra").is_null());
    console.was_quiet_but_for(&["/v1/what-if"]);
}

#[test]
fn quarantines_and_maintenance_show_where_nodes_do() {
    let check = r#"client {
        health_check {
            command = ["/bin/sh", "-c", "! cat $SCRATCH/fault 2>/dev/null"]
            interval = "1s"
        }
    }"#;
    let Some(console) = Console::start(check) else {
        return;
    };
    let fault = console.directory.path().join("fault");
    until(
        || console.agent.get("/v1/nodes")[0]["Status"].clone(),
        "ready",
    );
    let window = json!({"Nodes": ["hub"], "Start": "2200-01-01T00:00:00Z", "End": "2200-01-02T00:00:00Z", "Reason": "New BIOS"});
    console
        .agent
        .change("PUT", "/v1/maintenance/firmware", &window);
    fs::write(&fault, "the fan has stopped").unwrap();

    console.open("/ui/");
    console.shows(".attention", "1 maintenance window ahead");
    console.click(".attention", "1 node in quarantine");
    console.shows("[aria-label=Quarantine]", "the fan has stopped");
    console.shows(
        "[aria-label=Maintenance]",
        "firmware New BIOS hub Starts in",
    );
    console.shows(".map", "hub quarantined");
    console.click(".map", "hub");
    console.shows(".title", "hub Quarantined");
    console.shows("main", "This node is in the maintenance window firmware.");
    fs::remove_file(&fault).unwrap();
    let node = format!("/v1/node/{}", console.agent.fact("Node"));
    until(
        || {
            console.agent.get(&node)["Attributes"]
                .to_string()
                .contains("fan has")
        },
        false,
    );
    console.confirm("Release");
    console.shows(".title", "hub Ready");
    assert_eq!(console.agent.get("/v1/quarantines"), json!([]));
    console.was_quiet_but_for(&[]);
}

#[test]
fn the_servers_page_says_how_many_can_be_lost() {
    let Some(console) = Console::start("") else {
        return;
    };
    console.open("/ui/servers");
    // One agent cannot be in these states, so the page is given the answers.
    let answer = |status: u16, tolerance: u8| {
        let servers = json!([
            {"ID": "1", "Name": "hub.global", "Healthy": true, "LastContact": "0s"},
            {"ID": "2", "Name": "far.global", "Healthy": status == 200, "LastContact": "9s"},
        ]);
        let body =
            json!({"Healthy": status == 200, "FailureTolerance": tolerance, "Servers": servers});
        console.value(&format!(
            "void (window.ask ??= fetch, window.fetch = async (address, options) => address.includes('autopilot')
                ? new Response(JSON.stringify({body}), {{ status: {status} }}) : ask(address, options))"
        ));
    };
    answer(200, 2);
    console.shows(".notice.good", "The cluster can lose 2 servers and go on.");
    console.shows("tbody", "Alive Healthy 0s");
    answer(429, 0);
    console.shows(
        ".notice.bad",
        "cannot lose a server and go on. Not healthy: far.global",
    );
    answer(403, 0);
    until(|| console.text(".notice"), "");
    console.shows("tbody", "hub.global leader");
}

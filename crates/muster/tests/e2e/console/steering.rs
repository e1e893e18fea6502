//! Changing things: submitting, promoting, stopping and draining.

use std::fs;

use serde_json::json;

use super::{Console, service};
use crate::cluster::{FOREVER, until};
use crate::shell;

const UPDATE: &str = "update {
    canary = 1
    health_check = \"task_states\"
    min_healthy_time = \"1ms\"
}";

#[test]
fn a_job_is_planned_run_updated_promoted_and_stopped() {
    let Some(console) = Console::start("") else {
        return;
    };
    let job = || console.agent.get("/v1/job/web");
    let rollout = || console.agent.get("/v1/job/web/deployment");
    until(
        || console.agent.get("/v1/nodes")[0]["Status"].clone(),
        "ready",
    );
    console.open("/ui/jobs");
    console.shows("main", "No jobs yet");
    console.click("main", "Run a job");
    console.fill(".editor", "job \"web\" { tpye = 1 }");
    console.click("main", "Plan");
    console.shows("[role=alert]", "tpye");

    // As an editor on Windows saves it.
    let file = console.directory.path().join("web.nomad.hcl");
    let source = shell::job("web", "service", UPDATE, FOREVER);
    fs::write(&file, format!("\u{feff}{}", source.replace('\n', "\r\n"))).unwrap();
    console.type_in("[type=file]", file.to_str().unwrap());
    console.shows(".outcome", "No plan yet");
    console.click("main", "Plan");
    console.shows(".outcome", "1 to create");
    assert!(job().is_null());
    console.click("main", "Run web");
    console.shows(".title", "web Running");
    until(|| rollout()["Status"].clone(), "successful");

    console.click("main", "Edit");
    console.awaits("$$('.editor')[0]?.value ?? null", source.as_str());
    fs::write(&file, source.replace("600", "601")).unwrap();
    console.type_in("[type=file]", file.to_str().unwrap());
    console.awaits("$$('.editor')[0].value.includes('601')", true);
    console.click("main", "Plan");
    console.shows(".diff", "\"exec sleep 600\" → \"exec sleep 601\"");
    console.shows(".outcome", "1 as canaries");

    // Someone else gets in between the plan and the run.
    let mut other = job();
    other["Priority"] = 60.into();
    console.submit(&other);
    console.click("main", "Run web");
    console.shows("[role=alert]", "modify index");
    assert_eq!(job()["Version"], 1);
    until(|| rollout()["Status"].clone(), "successful");
    console.click("main", "Plan");
    console.click("main", "Run web");

    console.shows("main", "Awaits promotion");
    until(|| rollout()["TaskGroups"]["g"]["HealthyAllocs"].clone(), 1);
    console.confirm("Promote");
    assert_eq!(rollout()["TaskGroups"]["g"]["Promoted"], true);

    console.click(".heading", "Stop");
    console.click("dialog", "Cancel");
    assert_eq!(job()["Stop"], false);
    console.confirm("Stop");
    assert_eq!(job()["Stop"], true);
    console.shows(".title", "web Stopped");
    console.was_quiet_but_for(&["jobs/parse", "/v1/jobs?namespace=default"]);
}

#[test]
fn a_job_whose_variables_overlap_is_edited_as_json() {
    let Some(console) = Console::start("") else {
        return;
    };
    let source = shell::job("web", "service", "", FOREVER);
    let submission = json!({
        "Source": format!("variable \"tag\" {{}}\n{source}"),
        "Format": "hcl2",
        "Variables": "tag = 1",
        "VariableFlags": {"tag": "2"},
    });
    let request = json!({"Job": service("web"), "Submission": submission});
    console.agent.change("PUT", "/v1/jobs", &request);
    console.running("web");
    console.open("/ui/jobs/web@default");
    console.click("main", "Edit");
    console.awaits("$$('.editor')[0]?.value[0] ?? null", "{");
    console.click("main", "Plan");
    console.shows(".outcome", "Run web");
    console.was_quiet_but_for(&["jobs/parse"]);
}

#[test]
fn a_node_is_drained_and_its_work_waits_with_a_reason() {
    let Some(mut console) = Console::start("") else {
        return;
    };
    console.submit(&service("web"));
    console.running("web");
    console.open("/ui/nodes");
    console.shows(".pool", "default 1 node");
    console.click(".map", "hub");
    console.shows("main", "web.g[0]");
    console.click("main", "Drain");
    console.type_in("dialog select", "At once");
    console.click("dialog", "Drain");
    console.shows(".title", "hub Ineligible");
    let node = console.agent.get("/v1/nodes")[0].clone();
    assert_eq!(node["SchedulingEligibility"], json!("ineligible"));

    console.click(".sidebar", "Waiting line");
    console.click(".line", "web");
    console.shows("main", "Why is it waiting?");
    let why = console.agent.get("/v1/job/web/why");
    console.shows(".reason", &why["Reason"].as_str().unwrap()[1..]);
    console.open(&format!("/ui/clients/{}", node["ID"].as_str().unwrap()));
    console.confirm("Mark eligible");
    console.shows("tbody", "Running");
    console.was_quiet_but_for(&[]);

    console.agent.end(nix::sys::signal::Signal::SIGINT);
    console.shows(".pulse", "Offline");
    console.shows("main", "This page is out of date");
    console.shows("h1", "hub");
}

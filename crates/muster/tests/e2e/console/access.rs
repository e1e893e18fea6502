//! Signing in, and what a token may see and do.

use serde_json::{Value, json};

use super::browser::{Browser, ENTER, exchange};
use super::{Console, service};
use crate::cluster::{Agent, job, task, until};

pub(super) const ROOT: &str = "00000000-0000-0000-0000-00000000beef";

#[track_caller]
pub(super) fn administer(agent: &Agent, request: &str, body: Value) -> Value {
    let token = format!("X-Nomad-Token: {ROOT}\r\n");
    let (status, text) = exchange(&agent.address, request, &token, &body);
    assert_eq!(status, 200, "{request}: {text}");
    serde_json::from_str(&text).unwrap_or_default()
}

/// The secret of a new token, which has a policy of its own name.
pub(super) fn token_with(agent: &Agent, name: &str, rules: &str) -> String {
    let policy = json!({"Name": name, "Rules": rules});
    administer(agent, &format!("PUT /v1/acl/policy/{name}"), policy);
    let terms = json!({"Name": name, "Type": "client", "Policies": [name]});
    let token = administer(agent, "PUT /v1/acl/token", terms);
    token["SecretID"].as_str().unwrap().into()
}

impl Browser {
    pub(super) fn sign_in(&self, token: &str) {
        self.fill("[name=token]", &format!("{token}{ENTER}"));
    }
}

impl Console {
    #[track_caller]
    fn administer(&self, request: &str, body: Value) -> Value {
        administer(&self.agent, request, body)
    }

    fn usable_buttons(&self) -> String {
        self.text("main .heading :is(button:enabled, a.button)")
    }
}

#[test]
fn a_token_that_may_only_read_sees_its_own_and_changes_nothing() {
    let Some(console) = Console::start("acl { enabled = true }") else {
        return;
    };
    console.administer("PUT /v1/acl/bootstrap", json!({"BootstrapSecret": ROOT}));
    let rules = "namespace \"default\" { policy = \"read\" }\nnode { policy = \"read\" }";
    let policy = json!({"Name": "read", "Rules": rules});
    console.administer("PUT /v1/acl/policy/read", policy);
    let terms = json!({"Name": "reader", "Type": "client", "Policies": ["read"]});
    let reader = console.administer("PUT /v1/acl/token", terms);
    console.administer("PUT /v1/namespace", json!({"Name": "other"}));
    console.administer("PUT /v1/jobs", json!({"Job": service("shop")}));
    let mut hidden = service("payroll");
    hidden["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 1_000_000.into();
    console.administer("PUT /v1/jobs?namespace=other", json!({"Job": hidden}));

    console.open("/ui/jobs/shop@default");
    console.shows("h1", "Sign in");
    console.sign_in("not-a-token");
    console.shows("[role=alert]", "The token is not known");
    console.sign_in(reader["SecretID"].as_str().unwrap());
    console.shows("h1", "shop");
    console.shows(".account", "reader");
    console.shows("main button:disabled", "Stop");
    assert_eq!(console.usable_buttons(), "");
    assert_eq!(console.value("localStorage.length"), 0);

    console.click("main", "shop.g[0]");
    console.shows("main", "You may not read logs");
    assert_eq!(console.usable_buttons(), "");
    console.click("main", "hub");
    console.shows("main button:disabled", "Drain");
    assert_eq!(console.usable_buttons(), "");
    for (page, text) in [
        ("Jobs", "shop"),
        ("Waiting line", "Someone else's job"),
        ("Overview", "Someone else's job"),
        ("Events", "shop.g[0]"),
    ] {
        console.click(".sidebar", page);
        console.shows("h1", page);
        console.shows("main", text);
        let holds_secret = "document.body.outerHTML.includes('payroll')";
        assert_eq!(console.value(holds_secret), false, "{page}");
    }
    console.open("/ui/jobs/run");
    console.shows("main", "This page needs submit-job");
    console.was_quiet_but_for(&[]);

    console.open("/ui/jobs/payroll@other");
    console.shows("main", "read-job in namespace \"other\"");
    console.open("/ui/jobs");
    let accessor = reader["AccessorID"].as_str().unwrap();
    console.administer(&format!("DELETE /v1/acl/token/{accessor}"), Value::Null);
    console.shows("h1", "Sign in");
    assert!(!console.text("body").contains("shop"));

    console.sign_in(ROOT);
    console.click("main", "payroll");
    console.shows("h1", "payroll");
    assert_eq!(console.usable_buttons(), "Edit Stop");
    console.type_in("[aria-label='Sign out']", ENTER);
    console.shows("h1", "Sign in");
    assert_eq!(console.value("sessionStorage.length"), 0);
    console.was_quiet_but_for(&["403 (Forbidden)"]);
}

#[test]
fn services_arrays_history_and_volumes_of_other_namespaces_are_left_out() {
    let Some(console) = Console::start("acl { enabled = true }") else {
        return;
    };
    console.administer("PUT /v1/acl/bootstrap", json!({"BootstrapSecret": ROOT}));
    console.administer("PUT /v1/namespace", json!({"Name": "other"}));
    let modes = json!([{"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}]);
    for (name, namespace) in [("shop", "default"), ("payroll", "other")] {
        let mut offering = service(name);
        offering["TaskGroups"][0]["Services"] = json!([{"Name": name, "Provider": "nomad"}]);
        let mut array = job(
            &format!("{name}-sweep"),
            "batch",
            json!({"Tasks": [task("main", "true", json!({}))]}),
        );
        array["Array"] = json!({"Indexes": "0-1"});
        for job in [offering, array] {
            console.administer(
                &format!("PUT /v1/jobs?namespace={namespace}"),
                json!({"Job": job}),
            );
        }
        let volume = json!({"ID": name, "PluginID": "nfs", "ExternalID": name, "RequestedCapabilities": modes});
        let request = format!("PUT /v1/volume/csi/{name}?namespace={namespace}");
        console.administer(&request, json!({"Volumes": [volume]}));
    }
    let read = |path: &str| console.administer(&format!("GET /v1/{path}"), Value::Null);
    until(|| read("overview/services?namespace=*")["Total"].take(), 2);
    until(
        || read("overview/jobs?namespace=*&state=succeeded")["Total"].take(),
        2,
    );
    let reader = token_with(
        &console.agent,
        "reader",
        "namespace \"default\" { policy = \"read\" }",
    );

    console.open("/ui/");
    console.sign_in(&reader);
    for (page, text) in [
        ("Volumes", "shop"),
        ("History", "shop-sweep[1]"),
        ("Usage", "Runs started 3"),
        ("What-if", "No forecast yet"),
        ("Servers", "This page needs node:read"),
        ("Services", "shop Healthy"),
    ] {
        console.click(".sidebar", page);
        console.shows("main", text);
        assert!(!console.text("main").contains("payroll"), "{page}");
        assert_eq!(console.value("$$('main .field').length"), 0, "{page}");
    }
    console.click("tbody", "shop");
    console.click(".instances", "");
    console.shows("main", "Use of main");
    assert_eq!(console.text(".tabs"), "");
    let allocation = console.value("location.pathname");
    for (tab, right) in [("fs", "read-fs"), ("terminal", "alloc-exec")] {
        console.open(&format!("{}/{tab}", allocation.as_str().unwrap()));
        console.shows("main", &format!("This page needs {right}"));
    }
    console.was_quiet_but_for(&[]);

    let token = format!("X-Nomad-Token: {reader}\r\n");
    for (path, status) in [
        ("services?namespace=other", 403),
        ("elements?job=shop-sweep", 200),
        ("elements?job=payroll-sweep&namespace=other", 403),
        ("elements?job=payroll-sweep&namespace=*", 404),
    ] {
        let request = format!("GET /v1/overview/{path}");
        let answer = exchange(&console.agent.address, &request, &token, &Value::Null);
        assert_eq!(answer.0, status, "{path}");
    }
}

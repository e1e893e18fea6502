//! Signing in, and what a token may see and do.

use serde_json::{Value, json};

use super::browser::{ENTER, exchange};
use super::{Console, service};

const ROOT: &str = "00000000-0000-0000-0000-00000000beef";

impl Console {
    #[track_caller]
    fn administer(&self, request: &str, body: Value) -> Value {
        let token = format!("X-Nomad-Token: {ROOT}\r\n");
        let (status, text) = exchange(&self.agent.address, request, &token, &body);
        assert_eq!(status, 200, "{request}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn sign_in(&self, token: &str) {
        self.fill("[name=token]", &format!("{token}{ENTER}"));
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

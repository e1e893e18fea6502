//! The routes that serve the console.

use serde_json::{Value, json};
use tempfile::tempdir;

use super::nodes::FakeNode;
use super::{ids, job, start, until};

fn with_copies(id: &str, count: u32) -> Value {
    let mut job = job(id);
    job["TaskGroups"][0]["Count"] = count.into();
    job
}

#[tokio::test]
async fn pages_hold_each_allocation_once_and_loads_add_them_up() {
    let directory = tempdir().unwrap();
    let server = start(directory.path()).await;
    let _node = FakeNode::join(&server).await;
    let get = async |path: &str| server.get(&format!("/v1/overview/{path}")).await;
    for (id, count, total) in [("Old", 9, 9), ("new", 2, 11)] {
        server.register(with_copies(id, count)).await;
        until(async || get("allocations").await["Total"] == total).await;
    }
    let mut names = Vec::new();
    for page in 1..=3 {
        let answer = get(&format!("allocations?per_page=4&page={page}")).await;
        let rows = answer["Rows"].as_array().unwrap().iter();
        names.extend(rows.map(|it| it["Name"].as_str().unwrap().to_owned()));
    }
    let copies = |id, count| (0..count).map(move |index| format!("{id}.g[{index}]"));
    let expected: Vec<_> = copies("new", 2).chain(copies("Old", 9)).collect();
    assert_eq!(names, expected);

    let last = get("allocations?per_page=4&page=99").await;
    assert_eq!(last["Page"], 3);
    let by_id = format!("search={}", &ids(&last["Rows"])[0][..13]);
    for (query, total) in [
        ("search=oLD.g", 9),
        (&by_id, 1),
        ("job=new", 2),
        ("queue=root.default", 11),
        ("queue=root.other", 0),
        ("state=running", 0),
        ("dispatched=true", 0),
    ] {
        let answer = get(&format!("allocations?{query}")).await;
        assert_eq!(answer["Total"], total, "{query}");
    }
    let states = get("allocations?state=running").await["States"].clone();
    assert_eq!(states, json!({"launching": 11}));

    let used = json!({"vcore": 11 * 40, "memory": (11 * 300_i64) << 20, "gpu": 0});
    for path in ["nodes", "pools"] {
        let load = &get(path).await[0];
        assert_eq!(load["Used"], used);
        assert_eq!(load["Capacity"]["vcore"], 4000);
    }
}

#[tokio::test]
async fn jobs_are_told_apart_by_their_state_and_changes_wake_a_reader() {
    let directory = tempdir().unwrap();
    let server = start(directory.path()).await;
    let get = async |path: &str| server.get(&format!("/v1/overview{path}")).await;
    let index = get("/changes").await["Index"].clone();
    let next = format!("/changes?index={index}");
    let (woken, _) = tokio::join!(get(&next), server.register(job("waits")));
    assert!(woken["Index"].as_u64() > index.as_u64());
    server.register(job("stops")).await;
    server.send("DELETE", "/v1/job/stops", "").await.json();
    until(async || get("").await["Jobs"] == json!({"waiting": 1, "stopped": 1})).await;
    assert_eq!(ids(&get("/jobs").await["Rows"]), ["stops", "waits"]);
    assert_eq!(ids(&get("/jobs?state=waiting").await["Rows"]), ["waits"]);
    assert_eq!(get("/jobs?job=wait").await["Total"], 0);
    until(async || get("/usage").await["Times"][0].is_i64()).await;
}

#[tokio::test]
async fn a_bad_parameter_is_named() {
    let directory = tempdir().unwrap();
    let server = start(directory.path()).await;
    for (path, complaint) in [
        ("jobs?per_page=0", "per_page must be"),
        ("jobs?page=-1", "Invalid page"),
        ("allocations?node=n1", "Invalid node"),
        ("allocations?job=web&namespace=*", "one namespace"),
        ("usage?resource=disk", "resource must be"),
        ("usage?span=long", "Invalid span"),
    ] {
        let path = format!("/v1/overview/{path}");
        let answer = server.send("GET", &path, "").await;
        assert_eq!(answer.status, 400, "{path}");
        assert!(answer.text.contains(complaint), "{}", answer.text);
    }
}

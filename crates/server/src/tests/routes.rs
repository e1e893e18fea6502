//! The routes that need no node.

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{config, ids, job, pages, start, until};
use crate::Server;

async fn server() -> (Server, TempDir) {
    let directory = tempdir().unwrap();
    (start(directory.path()).await, directory)
}

fn with(mut job: Value, key: &str, value: Value) -> Value {
    job[key] = value;
    job
}

/// It has no evaluations, so it changes only when the test changes it.
fn parent(id: &str) -> Value {
    with(job(id), "ParameterizedJob", json!({}))
}

#[tokio::test]
async fn bad_requests_are_told_why_and_change_nothing() {
    let (server, _directory) = server().await;
    let wrapped = |key, value| json!({"Job": with(job("j"), key, value)}).to_string();
    let deep = format!(
        r#"{{"Job":{{"TaskGroups":[{{"Tasks":[{{"Config":{{"a":{}"#,
        "[".repeat(10_000)
    );
    for (method, path, body, status, words) in [
        ("PUT", "/v1/jobs", String::new(), 400, "body is empty"),
        ("PUT", "/v1/jobs", "{}".into(), 400, "Job must be specified"),
        ("PUT", "/v1/jobs", "{\n\"Job\": x".into(), 400, "line 2"),
        ("PUT", "/v1/jobs", deep, 400, "recursion limit"),
        (
            "PUT",
            "/v1/jobs",
            " ".repeat(17 << 20),
            413,
            "limit of 16777216",
        ),
        (
            "PUT",
            "/v1/jobs",
            wrapped("Priorty", json!(1)),
            400,
            "Priorty",
        ),
        (
            "POST",
            "/v1/jobs",
            wrapped("Priority", json!(101)),
            500,
            "100",
        ),
        (
            "PUT",
            "/v1/jobs",
            wrapped("Namespace", json!("x")),
            500,
            "nonexistent namespace",
        ),
        (
            "PUT",
            "/v1/jobs",
            wrapped("NodePool", json!("x")),
            500,
            "nonexistent node pool",
        ),
        (
            "PUT",
            "/v1/jobs",
            wrapped("Region", json!("mars")),
            500,
            "No path to region",
        ),
        (
            "PUT",
            "/v1/job/k",
            wrapped("Name", json!("j")),
            400,
            "does not match",
        ),
        (
            "PUT",
            "/v1/namespace",
            r#"{"Name":"a b"}"#.into(),
            500,
            "invalid name",
        ),
        (
            "PUT",
            "/v1/namespace",
            r#"{"Name":"a","Quota":"q"}"#.into(),
            500,
            "Quota",
        ),
        (
            "PUT",
            "/v1/node/pools",
            r#"{"Name":"all"}"#.into(),
            400,
            "not allowed",
        ),
        ("DELETE", "/v1/jobs", String::new(), 405, "Invalid method"),
        ("GET", "/v1/job/j", String::new(), 404, "job not found"),
        ("GET", "/v1/job/%ff", String::new(), 400, "UTF-8"),
        (
            "GET",
            "/v1/allocation/abc",
            String::new(),
            400,
            "not a UUID",
        ),
        (
            "GET",
            "/v1/jobs?index=x",
            String::new(),
            400,
            "Invalid index",
        ),
        (
            "GET",
            "/v1/jobs?index=1&wait=x",
            String::new(),
            400,
            "Invalid wait",
        ),
        (
            "GET",
            "/v1/nodes?next_token=x",
            String::new(),
            400,
            "Invalid next_token",
        ),
        (
            "GET",
            "/v1/client/stats",
            String::new(),
            400,
            "node_id not provided",
        ),
        ("GET", "/v1/nothing", String::new(), 404, "no such route"),
    ] {
        let answer = server.send(method, path, body).await;
        assert_eq!(answer.status, status, "{path}: {}", answer.text);
        assert!(answer.text.contains(words), "{path}: {}", answer.text);
    }
    assert_eq!(server.get("/v1/jobs?namespace=*").await, json!([]));
}

#[tokio::test]
async fn pages_cover_a_list_once_in_either_direction() {
    let (server, _directory) = server().await;
    let mut evals = Vec::new();
    for id in ["a.b", "a/summary", "a%41", "añ", "b"] {
        evals.push(
            server.register(job(id)).await["EvalID"]
                .as_str()
                .unwrap()
                .to_owned(),
        );
    }
    let forward = pages(&server, "/v1/jobs?per_page=1&prefix=a").await;
    assert_eq!(forward, [["a%41"], ["a.b"], ["a/summary"], ["añ"]]);
    let backward = pages(&server, "/v1/jobs?per_page=3&reverse=true&namespace=*").await;
    assert_eq!(backward, [&["b", "añ", "a/summary"][..], &["a.b", "a%41"]]);
    assert_eq!(server.get("/v1/job/a%2Fsummary").await["ID"], "a/summary");
    assert_eq!(
        server.get("/v1/job/a/summary/summary").await["JobID"],
        "a/summary"
    );

    until(async || server.get("/v1/evaluations?status=pending").await == json!([])).await;
    evals.reverse();
    let newest_first = pages(
        &server,
        "/v1/evaluations?per_page=2&reverse=true&status=complete",
    )
    .await;
    assert_eq!(newest_first.concat(), evals);
}

#[tokio::test]
async fn a_long_list_is_streamed_from_one_snapshot() {
    let (server, _directory) = server().await;
    for number in 0..8 {
        let meta = json!({"padding": "x".repeat(50_000)});
        server
            .register(with(parent(&format!("job-{number}")), "Meta", meta))
            .await;
    }
    let body = server
        .open("GET", "/v1/jobs?meta=true", String::new())
        .await
        .into_body();
    server
        .send("DELETE", "/v1/job/job-7?purge=true", "")
        .await
        .json();
    let chunks: Vec<_> = body.into_data_stream().map(Result::unwrap).collect().await;
    assert!(chunks.len() > 2);
    assert_eq!(
        ids(&serde_json::from_slice(&chunks.concat()).unwrap()).len(),
        8
    );
}

#[tokio::test]
async fn a_blocking_query_waits_for_its_own_object() {
    let (server, _directory) = server().await;
    let index = server.register(parent("watched")).await["Index"].clone();
    let timed_out = server
        .send(
            "GET",
            &format!("/v1/job/watched?index={index}&wait=1ms"),
            "",
        )
        .await;
    assert_eq!(
        timed_out.header("x-nomad-index"),
        Some(index.to_string().as_str())
    );

    let path = format!("/v1/job/watched?index={index}");
    let mut waiting = Box::pin(server.get(&path));
    assert!((&mut waiting).now_or_never().is_none());
    server.register(parent("other")).await;
    assert!((&mut waiting).now_or_never().is_none());
    server
        .register(with(parent("watched"), "Priority", json!(7)))
        .await;
    assert_eq!(waiting.await["Priority"], 7);
}

#[tokio::test]
async fn writes_can_be_guarded_by_an_index() {
    let (server, _directory) = server().await;
    let create = json!({"Job": job("j"), "EnforceIndex": true, "JobModifyIndex": 0});
    server.put("/v1/jobs", create.clone()).await;
    assert!(
        server
            .send("PUT", "/v1/jobs", create)
            .await
            .text
            .contains("Enforcing job modify index 0")
    );

    let path = "/v1/operator/scheduler/configuration";
    let guarded = format!(
        "{path}?cas={}",
        server.get(path).await["SchedulerConfig"]["ModifyIndex"]
    );
    assert_eq!(
        server
            .put(&guarded, json!({"RejectJobRegistration": true}))
            .await["Updated"],
        true
    );
    assert_eq!(server.put(&guarded, json!({})).await["Updated"], false);
    assert_eq!(
        server
            .send("PUT", "/v1/jobs", json!({"Job": job("k")}))
            .await
            .status,
        403
    );
}

#[tokio::test]
async fn scaling_keeps_to_the_cluster_s_limit() {
    let directory = tempdir().unwrap();
    let mut config = config(directory.path());
    config.jobs.max_count = 5;
    let server = Server::start(config).await.unwrap();
    server.register(job("j")).await;
    for (count, status) in [(5, 200), (6, 400), (-1, 400)] {
        let request = json!({"Count": count, "Target": {"Group": "g"}});
        assert_eq!(
            server.send("PUT", "/v1/job/j/scale", request).await.status,
            status
        );
    }
    assert_eq!(
        server.get("/v1/job/j/scale").await["TaskGroups"]["g"]["Desired"],
        5
    );
}

#[tokio::test]
async fn a_namespace_can_forbid_a_driver() {
    let (server, _directory) = server().await;
    assert_eq!(
        server.send("GET", "/v1/namespace/safe", "").await.status,
        404
    );
    let rules = json!({"DisabledTaskDrivers": ["raw_exec"]});
    server
        .put(
            "/v1/namespace/safe",
            json!({"Name": "safe", "Capabilities": rules}),
        )
        .await;
    assert_eq!(
        server.get("/v1/namespaces?prefix=s").await,
        json!([server.get("/v1/namespace/safe").await])
    );
    let answer = server
        .send("PUT", "/v1/jobs?namespace=safe", json!({"Job": job("j")}))
        .await;
    assert!(
        answer.text.contains(r#"driver "raw_exec" is not allowed"#),
        "{}",
        answer.text
    );
}

#[tokio::test]
async fn a_repeated_dispatch_finds_its_child() {
    let (server, _directory) = server().await;
    server.register(parent("p")).await;
    let dispatch = async |token| {
        let path = format!("/v1/job/p/dispatch?idempotency_token={token}");
        server.put(&path, json!({"Payload": "aGk="})).await["DispatchedJobID"].clone()
    };
    let child = dispatch("a").await;
    assert_eq!(dispatch("a").await, child);
    assert_ne!(dispatch("b").await, child);
    assert_eq!(
        server
            .get(&format!("/v1/job/{}", child.as_str().unwrap()))
            .await["Payload"],
        "aGk="
    );
}

#[tokio::test]
async fn a_periodic_job_that_was_dispatched_with_a_token_launches_more_than_once() {
    let (server, _directory) = server().await;
    let every_second = json!({"Spec": "* * * * * * *"});
    server
        .register(with(parent("p"), "Periodic", every_second))
        .await;
    server
        .put("/v1/job/p/dispatch?idempotency_token=a", json!({}))
        .await;
    until(async || ids(&server.get("/v1/jobs?prefix=p/dispatch-").await).len() > 2).await;
}

#[tokio::test]
async fn kept_counts_are_held_to_the_limit_too() {
    let (server, _directory) = server().await;
    let with_counts = |counts: [u32; 2]| {
        let group = |at: usize| {
            let group = with(job("j")["TaskGroups"][0].take(), "Count", counts[at].into());
            with(group, "Name", format!("g{at}").into())
        };
        with(job("j"), "TaskGroups", json!([group(0), group(1)]))
    };
    let mut first = with_counts([50_000, 0]);
    first["TaskGroups"].as_array_mut().unwrap().pop();
    server.register(first).await;
    let request = json!({"Job": with_counts([0, 50_000]), "PreserveCounts": true});
    let answer = server.send("PUT", "/v1/jobs", request).await;
    assert!(
        answer.status == 500 && answer.text.contains("50000"),
        "{}",
        answer.text
    );
}

#[tokio::test]
async fn a_revert_takes_a_job_back_to_the_queue_that_it_named() {
    let (server, _directory) = server().await;
    let file =
        "partitions: [{name: default, queues: [{name: root, queues: [{name: a}, {name: b}]}]}]";
    server
        .put("/v1/queues/config", json!({"Source": file}))
        .await;
    for queue in ["a", "b"] {
        server.register(with(job("j"), "Queue", queue.into())).await;
    }
    server
        .put("/v1/job/j/revert", json!({"JobID": "j", "JobVersion": 0}))
        .await;
    assert_eq!(server.get("/v1/job/j/why").await["Queue"], "root.a");
}

#[tokio::test]
async fn a_job_whose_evaluation_was_deleted_has_not_succeeded() {
    let (server, _directory) = server().await;
    let pause = json!({"PauseEvalBroker": true, "SchedulerAlgorithm": "binpack"});
    server
        .put("/v1/operator/scheduler/configuration", pause)
        .await;
    let eval = server.register(job("first")).await["EvalID"].take();
    server
        .send("DELETE", "/v1/evaluations", json!({"EvalIDs": [eval]}))
        .await
        .json();
    let answer = server
        .register(with(job("second"), "After", json!(["first"])))
        .await;
    assert!(
        answer["Warnings"].to_string().contains("failed"),
        "{answer}"
    );
}

#[tokio::test]
async fn a_summary_forgets_the_groups_of_versions_that_are_gone() {
    let (server, _directory) = server().await;
    for release in 0..20 {
        let mut job = parent("j");
        job["TaskGroups"][0]["Name"] = format!("web-{release}").into();
        server.register(job).await;
    }
    let versions = server.get("/v1/job/j/versions").await["Versions"].take();
    let summary = server.get("/v1/job/j/summary").await["Summary"].take();
    assert_eq!(
        summary.as_object().unwrap().len(),
        versions.as_array().unwrap().len()
    );
}

#[tokio::test]
async fn a_periodic_job_launches_by_itself() {
    let (server, _directory) = server().await;
    server
        .register(with(job("p"), "Periodic", json!({"Spec": "* * * * * * *"})))
        .await;
    until(async || !ids(&server.get("/v1/jobs?prefix=p/periodic-").await).is_empty()).await;
}

#[tokio::test]
async fn search_finds_ids_by_their_start_and_names_by_any_part() {
    let (server, _directory) = server().await;
    for number in 10..31 {
        server.register(parent(&format!("Shop-{number}"))).await;
    }
    let found = server
        .put("/v1/search", json!({"Prefix": "Shop", "Context": "all"}))
        .await;
    assert_eq!(
        (&found["Matches"]["jobs"][19], &found["Truncations"]["jobs"]),
        (&json!("Shop-29"), &json!(true))
    );
    let found = server
        .put(
            "/v1/search/fuzzy",
            json!({"Text": "OP-3", "Context": "jobs"}),
        )
        .await;
    assert_eq!(
        found["Matches"],
        json!({"jobs": [{"ID": "Shop-30", "Scope": ["default", "Shop-30"]}]})
    );
}

#[tokio::test]
async fn the_event_stream_replays_and_then_follows_what_is_asked_for() {
    let (server, _directory) = server().await;
    server.register(parent("wanted")).await;
    let stream = server
        .open(
            "GET",
            "/v1/event/stream?topic=Job:wanted&index=1",
            String::new(),
        )
        .await;
    server.register(parent("other")).await;
    server
        .send("DELETE", "/v1/job/wanted?purge=true", "")
        .await
        .json();

    let event =
        |line: bytes::Bytes| serde_json::from_slice::<Value>(&line).unwrap()["Events"][0].take();
    let mut lines = stream.into_body().into_data_stream();
    assert_eq!(lines.next().await.unwrap().unwrap(), "{}\n");
    let events: Vec<_> = lines
        .take(2)
        .map(|line| event(line.unwrap()))
        .collect()
        .await;
    assert_eq!(
        (&events[0]["Type"], &events[0]["Key"]),
        (&json!("JobRegistered"), &json!("wanted"))
    );
    assert_eq!(
        (&events[1]["Type"], &events[1]["Payload"]["Deleted"]),
        (&json!("JobDeregistered"), &json!(true))
    );
}

#[tokio::test]
async fn parse_and_plan_store_nothing() {
    let (server, _directory) = server().await;
    let source = r#"
        variable "n" {}
        job "j" {
          group "g" {
            count = var.n
            task "t" {
              driver = "raw_exec"
              config { command = "true" }
            }
          }
        }"#;
    let job = server
        .put(
            "/v1/jobs/parse",
            json!({"JobHCL": source, "Variables": "n = 3"}),
        )
        .await;
    let plan = server
        .put("/v1/job/j/plan", json!({"Job": job, "Diff": true}))
        .await;
    assert_eq!(plan["Annotations"]["DesiredTGUpdates"]["g"]["Place"], 3);
    assert_eq!(
        plan["Diff"]["TaskGroups"][0]["Updates"],
        json!({"create": 3})
    );
    assert_eq!(plan["FailedTGAllocs"]["g"]["CoalescedFailures"], 2);
    assert_eq!(server.get("/v1/jobs").await, json!([]));

    let reading_files = r#"job "j" { meta { a = file("Cargo.toml") } }"#;
    assert_eq!(
        server
            .send("PUT", "/v1/jobs/parse", json!({"JobHCL": reading_files}))
            .await
            .status,
        400
    );
}

#[tokio::test]
async fn a_filter_sees_the_whole_object() {
    let (server, _directory) = server().await;
    for (id, team) in [("a", "red"), ("b", "blue"), ("c", "red")] {
        server
            .register(with(parent(id), "Meta", json!({"team": team})))
            .await;
    }
    assert_eq!(
        pages(&server, "/v1/jobs?per_page=1&filter=Meta.team+==+%22red%22").await,
        [["a"], ["c"]]
    );
    assert_eq!(
        server.send("GET", "/v1/jobs?filter=Meta", "").await.status,
        400
    );
}

#[tokio::test]
async fn versions_are_compared_with_the_one_before_or_with_a_tag() {
    let (server, _directory) = server().await;
    for priority in 1..=3 {
        server
            .register(with(parent("j"), "Priority", json!(priority)))
            .await;
    }
    server
        .put("/v1/job/j/versions/first/tag", json!({"Version": 0}))
        .await;
    for (base, old) in [("", "2"), ("diff_tag=first", "1"), ("diff_version=0", "1")] {
        let history = server
            .get(&format!("/v1/job/j/versions?diffs=true&{base}"))
            .await;
        let mut fields = history["Diffs"][0]["Fields"].as_array().unwrap().iter();
        let priority = fields.find(|field| field["Name"] == "Priority").unwrap();
        assert_eq!(
            (&priority["Old"], &priority["New"]),
            (&json!(old), &json!("3"))
        );
    }
}

#[tokio::test]
async fn statuses_come_newest_first_and_leave_children_to_their_parents() {
    let (server, _directory) = server().await;
    for id in ["b", "a.1", "c"] {
        server.register(parent(id)).await;
    }
    server.put("/v1/job/b/dispatch", json!({})).await;
    let paged = pages(&server, "/v1/jobs/statuses?per_page=2").await;
    assert_eq!(paged, [vec!["c", "a.1"], vec!["b"]]);
    let all = server.get("/v1/jobs/statuses?include_children=true").await;
    assert_eq!(ids(&all).len(), 4);
    let named = json!({"jobs": [{"id": "b", "namespace": "default"}]});
    let named = server.put("/v1/jobs/statuses", named).await;
    assert_eq!(ids(&named), ["b"]);
    assert_eq!(named[0]["ChildStatuses"], json!(["pending"]));
}

#[tokio::test]
async fn stopping_takes_a_priority_and_a_disabled_schedule_cannot_be_forced() {
    let (server, _directory) = server().await;
    server.register(job("j")).await;
    let stopped = server
        .send("DELETE", "/v1/job/j?eval_priority=70", "")
        .await
        .json();
    let eval = format!("/v1/evaluation/{}", stopped["EvalID"].as_str().unwrap());
    assert_eq!(server.get(&eval).await["Priority"], 70);

    let schedule = json!({"Specs": ["@daily"], "Enabled": false});
    server.register(with(job("p"), "Periodic", schedule)).await;
    let forced = server.send("PUT", "/v1/job/p/periodic/force", "").await;
    assert!(
        forced.status == 500 && forced.text.contains("disabled"),
        "{}",
        forced.text
    );
}

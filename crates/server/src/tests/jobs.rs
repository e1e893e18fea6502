//! Registering, changing and launching jobs, without any node.

use serde_json::json;
use tempfile::tempdir;

use super::routes::{parent, server, with};
use super::{config, ids, job, until};
use crate::Server;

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

//! What is kept of who changed what.

use super::*;

#[tokio::test]
async fn the_audit_log_says_who_changed_what() {
    let cluster = Guarded::start().await;
    cluster
        .policy("p", r#"namespace "default" { policy = "write" }"#)
        .await;
    let role = json!({"Name": "web", "Policies": [{"Name": "p"}]});
    cluster.admin("PUT acl/role", role).await;
    let token = cluster
        .token(json!({"Name": "a\nb", "Roles": [{"Name": "web"}]}))
        .await;
    let before = cluster.audit().len();
    let registered = cluster
        .ask(&token, "PUT jobs", json!({"Job": job("j")}))
        .await;
    for (token, request) in [
        (&*token, "GET jobs"),
        ("", "PUT jobs"),
        ("", "PUT acl/bootstrap"),
        (&token, "PUT system/gc"),
        (&token, "GET operator/%73napshot"),
    ] {
        cluster.status(token, request).await;
    }
    let lines = &cluster.audit()[before..];
    let keys = ["stage", "user", "groups", "path", "job", "status"];
    let seen: Vec<_> = lines
        .iter()
        .map(|line| json!(keys.map(|key| &line[key])))
        .collect();
    let expected = json!([
        ["received", "a\nb", ["web"], "/v1/jobs", null, null],
        ["complete", "a\nb", ["web"], "/v1/jobs", "j", 200],
        ["complete", "a\nb", ["web"], "/v1/system/gc", null, 403],
        [
            "complete",
            "a\nb",
            ["web"],
            "/v1/operator/%73napshot",
            null,
            403
        ],
    ]);
    assert_eq!(json!(seen), expected);
    assert_eq!(lines[1]["index"], registered.json()["Index"]);
}

#[tokio::test]
async fn a_change_that_cannot_be_recorded_is_not_made() {
    let directory = tempdir().unwrap();
    let mut config = config(directory.path());
    config.audit = Some(Audit::at("/dev/full"));
    let server = Server::start(config).await.unwrap();
    let answer = server
        .send("PUT", "/v1/jobs", json!({"Job": job("j")}))
        .await;
    assert!(
        answer.text.contains("cannot write the audit log"),
        "{}",
        answer.text
    );
    assert!(ids(&server.get("/v1/jobs").await).is_empty());
}

//! Who may do what, and what they are shown.

mod audit;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request};
use axum::response::Response;
use futures::{StreamExt, stream};
use muster_api::identity::{TOKEN_HEADER, task_token};
use muster_api::link::{self, NodeEnd, Registration, Secret, ToNode, ToServer};
use muster_model::allocation::Allocation;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::time::timeout;
use tower::ServiceExt;

use super::nodes::fingerprint;
use super::{Answer, PATIENCE, config, ids, job, until};
use crate::{Audit, Config, Server};

const ROOT: &str = "00000000-0000-0000-0000-00000000beef";
const NODE_SECRET: &str = "secret";

pub(super) struct Guarded {
    server: Server,
    directory: TempDir,
}

fn guarded_config(directory: &Path) -> Config {
    let mut config = config(&directory.join("server"));
    config.acl.enabled = true;
    config.acl.min_lifetime = Duration::from_nanos(1);
    config.audit = Some(Audit::at(directory.join("audit.log")));
    config
}

impl Guarded {
    async fn start() -> Self {
        Self::start_with(|_| ()).await
    }

    pub(super) async fn start_with(change: impl FnOnce(&mut Config)) -> Self {
        let directory = tempdir().unwrap();
        let mut config = guarded_config(directory.path());
        change(&mut config);
        let server = Server::start(config).await.unwrap();
        let request = json!({"BootstrapSecret": ROOT});
        server.put("/v1/acl/bootstrap", request).await;
        Self { server, directory }
    }

    /// `request` is a method and what follows `/v1/`.
    async fn open(&self, token: &str, request: &str, body: &Value) -> Response {
        let (method, path) = request.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("/v1/{path}"));
        let request = request.header(TOKEN_HEADER, token);
        let request = request.body(Body::from(body.to_string())).unwrap();
        self.server.router().oneshot(request).await.unwrap()
    }

    pub(super) async fn ask(&self, token: &str, request: &str, body: Value) -> Answer {
        let (head, body) = self.open(token, request, &body).await.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8(body.into()).unwrap(),
        }
    }

    pub(super) async fn status(&self, token: &str, request: &str) -> u16 {
        let response = self.open(token, request, &Value::Null).await;
        response.status().as_u16()
    }

    pub(super) async fn admin(&self, request: &str, body: Value) -> Value {
        self.ask(ROOT, request, body).await.json()
    }

    async fn policy(&self, name: &str, rules: &str) {
        let policy = json!({"Name": name, "Rules": rules});
        self.admin(&format!("PUT acl/policy/{name}"), policy).await;
    }

    async fn token(&self, mut terms: Value) -> String {
        terms["Type"] = "client".into();
        let token = self.admin("PUT acl/token", terms).await;
        token["SecretID"].as_str().unwrap().into()
    }

    /// A token called `name`, with a policy of that name.
    pub(super) async fn grant(&self, name: &str, rules: &str) -> String {
        self.policy(name, rules).await;
        self.token(json!({"Name": name, "Policies": [name]})).await
    }

    async fn revoke(&self, token: &str) {
        let own = self
            .ask(token, "GET acl/token/self", Value::Null)
            .await
            .json();
        let request = format!("DELETE acl/token/{}", own["AccessorID"].as_str().unwrap());
        self.admin(&request, Value::Null).await;
    }

    /// Its routes say whether they were given a token, and then never end.
    async fn dial(&self, open_api: bool) -> NodeEnd {
        let routes = Router::new().fallback(async |headers: HeaderMap| {
            let first = std::io::Result::Ok(headers.contains_key(TOKEN_HEADER).to_string());
            let body = Body::from_stream(stream::iter([first]).chain(stream::pending()));
            ([("location", "/elsewhere")], body)
        });
        let (plain, address) = (Default::default(), self.server.rpc_address().to_string());
        let (mut node, _) = link::connect(&plain, &address, routes).await.unwrap();
        let registration = Registration {
            fingerprint: Arc::new(fingerprint()),
            secret: Secret::new(NODE_SECRET.into()),
            open_api,
            affiliation: None,
        };
        let message = ToServer::Register(registration);
        node.sender.send(&message).await.unwrap();
        node
    }

    async fn place(&self, node: &mut NodeEnd, namespace: &str, id: &str) -> Allocation {
        self.admin("PUT namespace", json!({"Name": namespace}))
            .await;
        let request = format!("PUT jobs?namespace={namespace}");
        self.admin(&request, json!({"Job": job(id)})).await;
        loop {
            if let ToNode::Assignments(mut news) = receive(node).await
                && let Some(allocation) = news.allocations.pop()
            {
                return allocation;
            }
        }
    }

    fn audit(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.directory.path().join("audit.log")).unwrap();
        let lines = text.lines();
        lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

async fn receive(node: &mut NodeEnd) -> ToNode {
    let message = timeout(PATIENCE, node.receiver.receive()).await;
    message.unwrap().unwrap()
}

async fn whole(response: Response) -> String {
    assert_eq!(response.status(), 200);
    let body = timeout(PATIENCE, to_bytes(response.into_body(), usize::MAX)).await;
    String::from_utf8(body.expect("the stream should end").unwrap().into()).unwrap()
}

/// The least that each request needs: a capability in its namespace, a level, or management.
const ROUTES: &str = "
    list-jobs: GET jobs, GET overview/jobs
    read-job: GET job/j, GET job/j/versions, GET job/j/submission, GET job/j/allocations,
        GET job/j/services, GET jobs/statuses, PUT validate/job, GET allocations, GET allocation/A,
        GET allocation/A/checks, GET allocation/A/services, GET evaluations, GET evaluations/count,
        GET evaluation/E, GET evaluation/E/allocations, GET deployments, GET services,
        GET job/j/why, GET runs, GET overview, GET overview/allocations,
        GET client/allocation/A/stats, GET event/stream, GET event/stream?topic=Job
    read-job-scaling: GET job/j/scale
    list-scaling-policies: GET scaling/policies
    parse-job: PUT jobs/parse
    register-job: PUT jobs, PUT job/k, PUT job/k/priority
    plan-job: PUT job/k/plan
    scale-job: PUT job/k/scale
    evaluate-job: PUT job/k/evaluate
    revert-job: PUT job/k/revert
    stable-job: PUT job/k/stable
    tag-job-version: PUT job/k/versions/v/tag, DELETE job/k/versions/v/tag
    dispatch-job: PUT job/k/dispatch
    force-periodic-job: PUT job/k/periodic/force
    deregister-job: DELETE job/k
    purge-job: DELETE job/k?purge=true, PUT allocation/A/release
    alloc-exec: GET job/j/action
    read-logs: GET client/fs/logs/A
    read-fs: GET client/fs/ls/A, GET client/fs/cat/A, GET client/fs/stream/A
    gc-allocation: GET client/allocation/A/gc
    alloc-lifecycle: PUT client/allocation/A/signal, PUT client/allocation/A/restart,
        PUT allocation/A/stop
    node=read: GET nodes, GET node/N, GET node/N/allocations, GET agent/members,
        GET client/stats?node_id=N, GET event/stream?topic=Node, GET overview/nodes,
        GET overview/pools
    node=write: PUT node/N/eligibility, PUT node/N/evaluate, GET client/gc?node_id=N,
        PUT client/metadata?node_id=N
    agent=read: GET nodes/targets, GET client/metrics?node_id=N,
        GET acl/check/agent
    agent=write: PUT acl/check/agent, PUT agent/join
    operator=read: GET operator/scheduler/configuration, GET queues/config
    operator=write: PUT operator/scheduler/configuration, GET operator/snapshot, PUT queues/config
    management: PUT namespace, DELETE namespace/x, DELETE evaluations, PUT system/gc,
        PUT operator/snapshot, DELETE operator/raft/peer, PUT agent/force-leave,
        GET operator/raft/configuration, GET acl/tokens, PUT acl/token, PUT acl/policy/x,
        GET acl/policy/x, DELETE acl/policy/x, PUT acl/role, GET acl/role/name/x";

#[tokio::test]
async fn each_route_needs_its_own_right_and_no_other() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    let allocation = cluster.place(&mut node, "default", "j").await;
    let elsewhere = r#"namespace "other" { policy = "write" }"#;
    let elsewhere = cluster.grant("elsewhere", elsewhere).await;
    let bystander = r#"namespace "*" { capabilities = ["csi-list-volume"] }"#;
    let bystander = cluster.grant("bystander", bystander).await;
    let almost = r#"namespace "*" { policy = "write" }
        node { policy = "write" } agent { policy = "write" } operator { policy = "write" }"#;
    let almost = cluster.grant("almost", almost).await;
    let reader = r#"namespace "*" { policy = "read" }
        node { policy = "read" } agent { policy = "read" } operator { policy = "read" }"#;
    let reader = cluster.grant("reader", reader).await;
    let routes = ROUTES.trim().replace(",\n       ", ",");
    for (need, requests) in routes
        .lines()
        .map(|line| line.trim().split_once(": ").unwrap())
    {
        let rules = match need.split_once('=') {
            Some((block, level)) => format!("{block} {{ policy = {level:?} }}"),
            None => format!("namespace \"default\" {{ capabilities = [{need:?}] }}"),
        };
        let holder = match need {
            "management" => ROOT.into(),
            _ => cluster.grant(&need.replace('=', "-"), &rules).await,
        };
        let mut others = vec!["", "not-a-token", &bystander];
        others.extend((need == "management").then_some(&*almost));
        let reads = ["read-job", "read-job-scaling", "parse-job"].contains(&need)
            || need.starts_with("list-")
            || need.ends_with("=read");
        others.extend((!reads).then_some(&*reader));
        others.extend((need != "parse-job").then_some(&*elsewhere));
        for request in requests.split(", ") {
            let request = request
                .replace("/A", &format!("/{}", allocation.id()))
                .replace("/E", &format!("/{}", allocation.template.eval))
                .replace("/N", &format!("/{}", allocation.node()))
                .replace("id=N", &format!("id={}", allocation.node()));
            let status = async |token| {
                let body = json!({"Job": job("k")});
                cluster.open(token, &request, &body).await.status()
            };
            for token in &others {
                assert_eq!(status(token).await, 403, "{request} with {token:?}");
            }
            assert_ne!(status(&holder).await, 403, "{request}");
        }
    }
}

#[tokio::test]
async fn overviews_count_only_what_may_be_read_and_tell_a_caller_its_rights() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    cluster.place(&mut node, "hidden", "job-hidden").await;
    cluster.place(&mut node, "team-a", "job-shown").await;
    let rules = r#"namespace "team-*" { policy = "read" } node { policy = "read" }"#;
    let token = cluster.grant("reader", rules).await;
    let get = async |token: &str, path: &str| {
        let request = format!("GET overview{path}?namespace=*");
        cluster.ask(token, &request, Value::Null).await.json()
    };
    for (token, count) in [(ROOT, 2), (&token, 1)] {
        assert_eq!(get(token, "").await["Copies"]["Starting"], count);
        assert_eq!(get(token, "/jobs").await["Total"], count);
        let states = json!({"launching": count});
        assert_eq!(get(token, "/allocations").await["States"], states);
    }
    let rights = json!({
        "ACL": true, "User": "reader", "Refusal": null, "Management": false, "Node": "read", "Operator": null,
        "Namespaces": {"team-a": [
            "csi-list-volume", "csi-read-volume", "host-volume-read", "list-jobs", "parse-job", "read-job",
        ]},
    });
    assert_eq!(get(&token, "/rights").await, rights);
    for (stranger, why) in [("", "has no token"), ("not-a-token", "is not known")] {
        let rights = get(stranger, "/rights").await;
        assert!(rights["Refusal"].as_str().unwrap().ends_with(why));
        assert_eq!(rights["Namespaces"], json!({}));
        for request in ["GET overview/changes", "GET overview/usage"] {
            assert_eq!(cluster.status(stranger, request).await, 403);
        }
    }
}

#[tokio::test]
async fn lists_searches_and_events_show_only_what_may_be_read() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    cluster.place(&mut node, "hidden", "job-hidden").await;
    let shown = cluster.place(&mut node, "team-a", "job-shown").await;
    let rules = r#"namespace "*" { policy = "read" } namespace "hid*" { policy = "deny" }
        node { policy = "read" }"#;
    let token = cluster.grant("team", rules).await;
    let named = json!([{"ID": "job-hidden", "Namespace": "hidden"}, {"ID": "job-shown", "Namespace": "team-a"}]);
    let body = json!({"Context": "all", "Text": "job-", "Jobs": named});
    for request in [
        "GET jobs?namespace=*",
        "PUT jobs/statuses",
        "GET allocations?namespace=*",
        "GET evaluations?namespace=*",
        "GET runs?namespace=*",
        "GET queue/root.default",
        &format!("GET node/{}/allocations", shown.node()),
        "PUT search?namespace=*",
        "PUT search/fuzzy?namespace=*",
    ] {
        let text = cluster.ask(&token, request, body.clone()).await.text;
        assert!(
            text.contains("job-shown") && !text.contains("hidden"),
            "{request}: {text}"
        );
    }
    for request in ["GET namespaces", "PUT search?namespace=hidden"] {
        let text = cluster.ask(&token, request, body.clone()).await.text;
        assert!(
            text.contains("team-a") && !text.contains("hidden"),
            "{request}: {text}"
        );
    }
    let request = "GET event/stream?namespace=*&index=1";
    let mut lines = cluster
        .open(&token, request, &Value::Null)
        .await
        .into_body()
        .into_data_stream();
    let mut text = String::new();
    while !text.contains("job-shown") {
        let line = timeout(PATIENCE, lines.next())
            .await
            .unwrap()
            .unwrap()
            .unwrap();
        text += str::from_utf8(&line).unwrap();
    }
    assert!(!text.contains("hidden"), "{text}");
}

#[tokio::test]
async fn variables_go_by_their_own_paths() {
    let cluster = Guarded::start().await;
    for path in ["a/open", "a/shut", "b"] {
        let items = json!({"Items": {"key": "value"}});
        cluster.admin(&format!("PUT var/{path}"), items).await;
    }
    let rules = r#"namespace "default" { policy = "write" variables {
        path "a/*" { capabilities = ["read"] } path "a/shut" { capabilities = ["deny"] } } }"#;
    let token = cluster.grant("reader", rules).await;
    for (request, status) in [
        ("GET var/a/open", 200),
        ("GET var/a/shut", 403),
        ("GET var/a%2Fshut/", 403),
        ("GET var/b", 403),
        ("PUT var/a/open", 403),
        ("DELETE var/a/open", 403),
    ] {
        assert_eq!(cluster.status(&token, request).await, status, "{request}");
    }
    let listed = cluster.ask(&token, "GET vars", Value::Null).await.json();
    assert_eq!(
        (&listed[0]["Path"], &listed[1]),
        (&json!("a/open"), &Value::Null)
    );
    assert_eq!(cluster.status("", "GET vars").await, 403);
}

#[tokio::test]
async fn queues_know_a_token_by_its_name_and_its_roles() {
    let cluster = Guarded::start().await;
    let rules = r#"namespace "default" { policy = "write" }"#;
    cluster.policy("p", rules).await;
    let role = json!({"Name": "vision", "Policies": [{"Name": "p"}]});
    cluster.admin("PUT acl/role", role).await;
    let tree = "partitions: [{name: default, queues: [{name: root, \
        queues: [{name: ml, submitacl: ada vision}]}]}]";
    cluster
        .admin("PUT queues/config", json!({"Source": tree}))
        .await;
    for (name, roles, is_admitted) in [
        ("ada", json!([]), true),
        ("bob", json!([{"Name": "vision"}]), true),
        ("vision", json!([]), false),
    ] {
        let terms = json!({"Name": name, "Policies": ["p"], "Roles": roles});
        let (token, mut job) = (cluster.token(terms).await, job(name));
        job["Queue"] = "root.ml".into();
        let answer = cluster.ask(&token, "PUT jobs", json!({"Job": job})).await;
        assert_eq!(answer.status == 200, is_admitted, "{name}: {}", answer.text);
    }
}

#[tokio::test]
async fn a_job_needs_rights_in_its_own_namespace_and_on_its_volumes() {
    let cluster = Guarded::start().await;
    cluster
        .admin("PUT namespace", json!({"Name": "other"}))
        .await;
    let rules =
        r#"namespace "default" { policy = "write" } host_volume "logs-*" { policy = "read" }"#;
    let token = cluster.grant("writer", rules).await;
    for (namespace, source, read_only, status) in [
        ("default", "logs-web", true, 200),
        ("other", "logs-web", true, 403),
        ("default", "logs-web", false, 403),
        ("default", "etc", true, 403),
    ] {
        let mut job = job("j");
        job["Namespace"] = namespace.into();
        job["TaskGroups"][0]["Volumes"] =
            json!({"v": {"Name": "v", "Type": "host", "Source": source, "ReadOnly": read_only}});
        let answer = cluster.ask(&token, "PUT jobs", json!({"Job": job})).await;
        assert_eq!(
            answer.status, status,
            "{namespace} {source}: {}",
            answer.text
        );
    }
}

#[tokio::test]
async fn streams_end_with_their_right_and_nodes_see_no_token() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    let id = cluster.place(&mut node, "default", "j").await.id();
    let rules = r#"namespace "default" { policy = "write" }"#;
    let (logs, exec) = (
        format!("GET client/fs/logs/{id}"),
        format!("GET client/allocation/{id}/exec?task=t"),
    );

    let token = cluster.grant("writer", rules).await;
    assert_eq!(
        cluster.status(&token, &exec).await,
        403,
        "raw_exec is the node itself"
    );
    let events = cluster.open(&token, "GET event/stream", &Value::Null).await;
    let mut output = cluster
        .open(&token, &logs, &Value::Null)
        .await
        .into_body()
        .into_data_stream();
    assert_eq!(output.next().await.unwrap().unwrap(), "false");
    cluster.revoke(&token).await;
    whole(events).await;
    assert!(timeout(PATIENCE, output.next()).await.unwrap().is_none());

    let rules = r#"namespace "default" { capabilities = ["alloc-exec", "alloc-node-exec"] }"#;
    let token = cluster.grant("shell", rules).await;
    let session = cluster.open(&token, &exec, &Value::Null).await;
    assert!(!session.headers().contains_key("location"));
    let rules = r#"namespace "default" { capabilities = ["alloc-exec"] }"#;
    cluster.policy("shell", rules).await;
    whole(session).await;
}

#[tokio::test]
async fn a_blocking_query_does_not_outlast_its_token() {
    let cluster = Guarded::start().await;
    let rules = r#"namespace "default" {
        policy = "read"
        variables {
          path "db" { capabilities = ["read"] }
        }
    }"#;
    let (revoked, narrowed) = (
        cluster.grant("a", rules).await,
        cluster.grant("b", rules).await,
    );
    let put = async |value| {
        cluster
            .admin("PUT var/db", json!({"Items": {"key": value}}))
            .await
    };
    let index = put("old").await["ModifyIndex"].clone();
    let (variable, jobs) = (
        format!("GET var/db?index={index}"),
        format!("GET jobs?index={index}"),
    );
    let changes = async {
        cluster.revoke(&revoked).await;
        cluster.policy("b", "").await;
        put("new").await;
        cluster.admin("PUT jobs", json!({"Job": job("j")})).await;
    };
    let (first, second, third, ()) = tokio::join!(
        biased;
        cluster.status(&revoked, &variable),
        cluster.status(&revoked, &jobs),
        cluster.status(&narrowed, &variable),
        changes
    );
    assert_eq!([first, second, third], [403; 3]);
}

#[tokio::test]
async fn runs_are_paged() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    for name in ["a", "b"] {
        cluster.place(&mut node, "default", name).await;
    }
    let first = cluster.ask(ROOT, "GET runs?per_page=1", Value::Null).await;
    let token = first.header("x-nomad-nexttoken").unwrap();
    let request = format!("GET runs?per_page=1&next_token={token}");
    assert_eq!(ids(&cluster.admin(&request, Value::Null).await), [token]);
}

#[tokio::test]
async fn a_token_expires_and_is_then_collected() {
    let cluster = Guarded::start().await;
    cluster
        .policy("anonymous", r#"node { policy = "read" }"#)
        .await;
    let lasting = |ttl| json!({"Policies": ["anonymous"], "ExpirationTTL": ttl});
    let (brief, long) = (
        cluster.token(lasting("50ms")).await,
        cluster.token(lasting("1h")).await,
    );
    until(async || cluster.status(&brief, "GET nodes").await == 403).await;
    let complaint = cluster.ask(&brief, "GET nodes", Value::Null).await.text;
    assert_eq!(complaint, "Permission denied: the token has expired");
    cluster.admin("PUT system/gc", Value::Null).await;
    let tokens = cluster.admin("GET acl/tokens", Value::Null).await;
    assert_eq!(tokens.as_array().unwrap().len(), 2);
    for token in ["", &long] {
        assert_eq!(cluster.status(token, "GET nodes").await, 200);
    }
}

#[tokio::test]
async fn a_task_has_its_jobs_policies_under_its_own_nodes_signature() {
    let cluster = Guarded::start().await;
    let mut node = cluster.dial(false).await;
    let own = cluster.place(&mut node, "default", "own").await;
    let other = cluster.place(&mut node, "default", "other").await;
    let workload = json!({"Namespace": "default", "JobID": "own"});
    let policy = json!({"Name": "p", "Rules": r#"node { policy = "read" }"#, "JobACL": workload});
    cluster.admin("PUT acl/policy/p", policy).await;
    for (secret, allocation, task, statuses) in [
        (NODE_SECRET, &own, "t", [200, 200]),
        (NODE_SECRET, &other, "t", [403, 200]),
        (NODE_SECRET, &own, "no-such-task", [403, 403]),
        ("another node's", &own, "t", [403, 403]),
    ] {
        let token = task_token(&Secret::new(secret.into()), allocation, task);
        let status = async |request| cluster.status(&token, request).await;
        assert_eq!(
            [status("GET nodes").await, status("GET services").await],
            statuses
        );
        assert_eq!(status("GET jobs").await, 403);
    }
    let token = task_token(&Secret::new(NODE_SECRET.into()), &own, "t");
    cluster
        .admin(&format!("PUT node/{}/purge", own.node()), Value::Null)
        .await;
    assert_eq!(cluster.status(&token, "GET nodes").await, 403);
}

#[tokio::test]
async fn a_node_has_no_rights_of_its_own_and_must_guard_its_port() {
    let cluster = Guarded::start().await;
    let refusal = receive(&mut cluster.dial(true).await).await;
    assert!(matches!(refusal, ToNode::Refused { reason } if reason.contains("acl.enabled")));
    assert!(ids(&cluster.admin("GET nodes", Value::Null).await).is_empty());
    let node = cluster.dial(false).await;
    let request = Request::get("/v1/allocations").body(Body::empty()).unwrap();
    assert_eq!(node.tunnel.forward(request).await.unwrap().status(), 403);
}

fn holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| holds(&entry.unwrap().path(), text)),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).contains(text),
    }
}

#[tokio::test]
async fn everything_but_secrets_is_kept_and_a_reset_takes_the_servers_disk() {
    let cluster = Guarded::start().await;
    cluster.policy("p", r#"node { policy = "read" }"#).await;
    let role = json!({"Name": "r", "Policies": [{"Name": "p"}]});
    cluster.admin("PUT acl/role", role).await;
    let token = cluster
        .token(json!({"Name": "marker", "Roles": [{"Name": "r"}]}))
        .await;
    let Guarded { server, directory } = cluster;
    server.shutdown().await;
    assert!(holds(&directory.path().join("server"), "marker"));
    assert!(!holds(directory.path(), &token) && !holds(directory.path(), ROOT));

    let server = Server::start(guarded_config(directory.path()))
        .await
        .unwrap();
    let cluster = Guarded { server, directory };
    assert_eq!(cluster.status(&token, "GET nodes").await, 200);
    let refusal = cluster.ask("", "PUT acl/bootstrap", Value::Null).await.text;
    let index = refusal.trim_end_matches(')').rsplit(' ').next().unwrap();
    let file = cluster.directory.path().join("server/acl-bootstrap-reset");
    for (text, status) in [("1", 400), (index, 200), (index, 400)] {
        fs::write(&file, format!("{text}\r\n")).unwrap();
        assert_eq!(cluster.status("", "PUT acl/bootstrap").await, status);
    }
}

//! A real server, reached through its routes.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::response::Response;
use muster_api::link::{self, NodeEnd, Registration, Secret, ToNode, ToServer};
use muster_backend::nodes::bare_node;
use muster_model::id::NodeId;
use muster_model::node::{Driver, Fingerprint};
use muster_model::recovery::Affiliation;
use muster_model::resources::Resource;
use muster_server::Config;
use serde_json::{Value, json};
use tokio::time::timeout;
use tower::ServiceExt;

/// Only a failing test waits this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn config(directory: &Path) -> Config {
    let mut config = Config::new("test", directory);
    config.heartbeats.failover_ttl = Duration::from_secs(2);
    config.rpc_address.set_port(0);
    config.serf_address.set_port(0);
    config
}

pub(super) fn job(id: &str) -> Value {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}});
    json!({"ID": id, "Type": "batch", "TaskGroups": [{"Name": "g", "Tasks": [task]}]})
}

pub(super) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling)
        .await
        .expect("the condition never held");
}

pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) text: String,
}

impl Answer {
    pub(super) fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

pub(super) struct Server(muster_server::Server);

impl Deref for Server {
    type Target = muster_server::Server;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Server {
    pub(super) async fn start(config: Config) -> Self {
        Self(muster_server::Server::start(config).await.unwrap())
    }

    pub(super) async fn shutdown(self) {
        self.0.shutdown().await;
    }

    /// Registers the node `n` in the default pool, with 10,000 MHz.
    pub(super) async fn join_node(&self) -> NodeEnd {
        let driver = Driver {
            detected: true,
            healthy: true,
            ..Driver::default()
        };
        let total = [Resource::CPU, Resource::MEMORY, Resource::DISK].map(|kind| (kind, 10_000));
        let fingerprint = Fingerprint {
            drivers: [("raw_exec".into(), driver)].into(),
            total: total.into_iter().collect(),
            total_cores: 4,
            ..bare_node(NodeId::from_bits(1), "n", "dc1", "default")
        };
        let (transport, address) = (Default::default(), self.rpc_address().to_string());
        let mut node = link::connect(&transport, &address, Router::new())
            .await
            .unwrap()
            .0;
        let registration = ToServer::Register(Registration {
            fingerprint: Arc::new(fingerprint),
            secret: Secret::new("secret".into()),
            open_api: false,
            affiliation: Some(Affiliation::BLANK),
        });
        node.sender.send(&registration).await.unwrap();
        let answer = timeout(PATIENCE, node.receiver.receive()).await.unwrap();
        assert!(matches!(answer.unwrap(), ToNode::Welcome { .. }));
        node
    }

    pub(super) async fn open(&self, method: &str, path: &str, body: String) -> Response {
        let request = Request::builder().method(method).uri(path);
        self.router()
            .oneshot(request.body(Body::from(body)).unwrap())
            .await
            .unwrap()
    }

    pub(super) async fn send(&self, method: &str, path: &str, body: impl ToString) -> Answer {
        let (head, body) = self.open(method, path, body.to_string()).await.into_parts();
        let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        Answer {
            status: head.status.as_u16(),
            text,
        }
    }

    pub(super) async fn get(&self, path: &str) -> Value {
        self.send("GET", path, "").await.json()
    }

    pub(super) async fn put(&self, path: &str, body: Value) -> Value {
        self.send("PUT", path, body).await.json()
    }

    pub(super) async fn register(&self, job: Value) -> Value {
        self.put("/v1/jobs", json!({"Job": job})).await
    }
}

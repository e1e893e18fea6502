//! Whole servers, seen through their routes, their RPC port and their files.

mod access;
mod damage;
mod formats;
mod jobs;
mod nodes;
mod overload;
mod overview;
mod pods;
mod power_cuts;
mod routes;
mod servers;
mod storage;

use std::path::Path;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request};
use axum::response::Response;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::{Config, Server};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn config(directory: &Path) -> Config {
    let mut config = Config::new("test", directory);
    config.rpc_address.set_port(0);
    config.serf_address.set_port(0);
    config
}

async fn start(directory: &Path) -> Server {
    Server::start(config(directory)).await.unwrap()
}

fn job(id: &str) -> Value {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}});
    json!({"ID": id, "Type": "batch", "TaskGroups": [{"Name": "g", "Tasks": [task]}]})
}

fn ids(list: &Value) -> Vec<&str> {
    let rows = list.as_array().unwrap().iter();
    rows.map(|row| row["ID"].as_str().unwrap()).collect()
}

/// The ids on each page of a list.
async fn pages(server: &Server, path: &str) -> Vec<Vec<String>> {
    let (mut pages, mut token) = (Vec::new(), String::new());
    loop {
        let page = server
            .send("GET", &format!("{path}&next_token={token}"), "")
            .await;
        pages.push(ids(&page.json()).into_iter().map(Into::into).collect());
        let Some(next) = page.header("x-nomad-nexttoken") else {
            return pages;
        };
        token = form_urlencoded::byte_serialize(next.as_bytes()).collect();
    }
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling)
        .await
        .expect("the condition never held");
}

struct Answer {
    status: u16,
    headers: HeaderMap,
    text: String,
}

impl Answer {
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap_or_default()
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Server {
    async fn open(&self, method: &str, path: &str, body: String) -> Response {
        let request = Request::builder().method(method).uri(path);
        self.router()
            .oneshot(request.body(Body::from(body)).unwrap())
            .await
            .unwrap()
    }

    async fn send(&self, method: &str, path: &str, body: impl ToString) -> Answer {
        let (head, body) = self.open(method, path, body.to_string()).await.into_parts();
        let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            text,
        }
    }

    async fn get(&self, path: &str) -> Value {
        self.send("GET", path, "").await.json()
    }

    async fn put(&self, path: &str, body: Value) -> Value {
        self.send("PUT", path, body).await.json()
    }

    async fn register(&self, job: Value) -> Value {
        self.put("/v1/jobs", json!({"Job": job})).await
    }
}

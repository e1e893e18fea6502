//! The nodes that can be scraped, in the form of Prometheus' HTTP service discovery.

use axum::response::Response;
use muster_model::node::NodeStatus;
use serde_json::json;

use super::call::Call;

/// A target is a node's id. The scrape configuration turns that into a request to a server, which passes it on.
pub(super) fn list(call: &Call) -> Response {
    let state = call.state();
    let nodes = state
        .nodes(..)
        .filter(|node| node.status == NodeStatus::Ready && node.fingerprint.partition.is_none());
    let targets = nodes.map(|node| {
        let fingerprint = &node.fingerprint;
        json!({"targets": [fingerprint.id], "labels": {
            "__meta_muster_name": fingerprint.name, "__meta_muster_pool": fingerprint.pool,
            "__meta_muster_datacenter": fingerprint.datacenter, "__meta_muster_class": fingerprint.class,
            "__meta_muster_http_address": fingerprint.http_address,
        }})
    });
    call.json(&targets.collect::<Vec<_>>())
}

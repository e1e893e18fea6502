//! The service registry, and the results of checks.

use muster_model::Index;
use muster_model::allocation::Allocation;
use muster_model::job::TextMap;
use muster_model::node::Fingerprint;
use muster_model::service::Instance;

use super::shape::shapes;

shapes! {
    pub struct ServiceRegistration {
        id as "ID": String,
        service_name: String,
        namespace: String,
        node_id as "NodeID": String,
        node_name: String,
        datacenter: String,
        job_id as "JobID": String,
        alloc_id as "AllocID": String,
        tags: Vec<String>,
        meta: TextMap,
        address: String,
        port: u16,
        /// Whether all of its checks pass.
        healthy: bool,
        create_index: Index,
        modify_index: Index,
    }

    /// The services of one namespace.
    pub struct ServiceList {
        namespace: String,
        services: Vec<ServiceStub>,
    }

    pub struct ServiceStub {
        service_name: String,
        /// Those of all its instances.
        tags: Vec<String>,
    }

    pub struct CheckResult {
        id as "ID": String,
        /// `healthiness`, or `readiness` for one that rollouts ignore.
        mode: String,
        /// `pending`, `success` or `failure`.
        status: String,
        #[serde(skip_serializing_if = "muster_model::is_default")]
        status_code: u16,
        output: String,
        /// In seconds.
        timestamp: i64,
        group: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        task: String,
        service: String,
        check: String,
    }
}

impl ServiceRegistration {
    pub fn new(instance: &Instance, allocation: &Allocation, node: Option<&Fingerprint>) -> Self {
        Self {
            id: instance.id.clone(),
            service_name: instance.name.clone(),
            namespace: allocation.key().namespace().into(),
            node_id: allocation.node().to_string(),
            node_name: node.map(|it| it.name.clone()).unwrap_or_default(),
            datacenter: node.map(|it| it.datacenter.clone()).unwrap_or_default(),
            job_id: allocation.key().id().into(),
            alloc_id: allocation.id().to_string(),
            tags: instance.tags.clone(),
            meta: instance.meta.clone(),
            address: instance.address.clone(),
            port: instance.port,
            healthy: !instance.ailing,
            create_index: allocation.create_index,
            modify_index: allocation.order_index,
        }
    }
}

/// Keeps `count` instances, picked by rendezvous hashing: askers with different keys spread over
/// them, and an instance that comes or goes moves few of the askers.
pub fn choose_instances(instances: &mut Vec<ServiceRegistration>, count: usize, key: &str) {
    instances.sort_by_cached_key(|instance| {
        let text = format!("{key}\0{}", instance.id);
        ring::digest::digest(&ring::digest::SHA256, text.as_bytes())
            .as_ref()
            .to_vec()
    });
    instances.truncate(count);
}

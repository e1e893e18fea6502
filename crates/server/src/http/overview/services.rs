//! Services by name, with how many of their instances pass their checks.

use std::collections::{BTreeMap, BTreeSet};

use axum::response::Response;
use foldhash::HashSet;
use muster_state::State;
use serde_json::json;

use super::page::Search;
use super::survey;
use crate::http::Result;
use crate::http::call::Call;

/// A row names at most this many jobs, and this many tags.
const MAX_NAMED: usize = 20;

#[derive(Default)]
struct Service<'a> {
    instances: usize,
    healthy: usize,
    jobs: BTreeSet<&'a str>,
    tags: BTreeSet<&'a str>,
}

impl Service<'_> {
    fn condition(&self) -> &'static str {
        match self.healthy {
            0 => "unhealthy",
            healthy if healthy < self.instances => "degraded",
            _ => "healthy",
        }
    }
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let search = Search::of(&call)?;
    let job = call.text("job").map(str::to_owned);
    survey(&call, move |state, scope| {
        let names = state.namespaces().map(|namespace| namespace.name.as_str());
        let services = names
            .filter(|namespace| scope.includes(namespace))
            .flat_map(|namespace| {
                let services = services_in(state, namespace, job.as_deref()).into_iter();
                services.map(move |(name, service)| (namespace, name, service))
            });
        let candidates =
            services
                .filter(|(_, name, _)| search.finds(name))
                .map(|(namespace, name, service)| {
                    let place = (service.healthy == service.instances, name, namespace);
                    (service.condition(), place, (namespace, name, service))
                });
        search.page(candidates, |condition, (namespace, name, service)| {
            json!({
                "Name": name,
                "Namespace": namespace,
                "State": condition,
                "Instances": service.instances,
                "Healthy": service.healthy,
                "Jobs": Vec::from_iter(service.jobs.iter().take(MAX_NAMED)),
                "Tags": Vec::from_iter(service.tags.iter().take(MAX_NAMED)),
            })
        })
    })
    .await
}

/// With `job`, only that job's instances count.
fn services_in<'a>(
    state: &'a State,
    namespace: &'a str,
    job: Option<&str>,
) -> BTreeMap<&'a str, Service<'a>> {
    let (mut services, mut counted) = (BTreeMap::<_, Service>::new(), HashSet::default());
    // An allocation comes once for each service that it offers.
    for (_, allocation) in state.allocations().offering(namespace, "") {
        let owner = allocation.key().id();
        if job.is_some_and(|job| job != owner) || !counted.insert(allocation.id()) {
            continue;
        }
        for instance in allocation.services() {
            let service = services.entry(instance.name.as_str()).or_default();
            service.instances += 1;
            service.healthy += usize::from(!instance.ailing);
            service.jobs.insert(owner);
            service
                .tags
                .extend(instance.tags.iter().map(String::as_str));
        }
    }
    services
}

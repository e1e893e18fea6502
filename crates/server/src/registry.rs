//! The service registry, as it follows from the allocations' reports.

use std::collections::{BTreeMap, BTreeSet};

use muster_api::view::{ServiceRegistration, ServiceStub};
use muster_model::allocation::Allocation;
use muster_state::State;

pub(crate) fn of_allocation<'a>(
    state: &'a State,
    allocation: &'a Allocation,
) -> impl Iterator<Item = ServiceRegistration> {
    let node = state.node(allocation.node()).map(|node| &*node.fingerprint);
    let instances = allocation.services().iter();
    instances.map(move |instance| ServiceRegistration::new(instance, allocation, node))
}

pub(crate) fn instances(state: &State, namespace: &str, name: &str) -> Vec<ServiceRegistration> {
    let offering = state.allocations().offering(namespace, name);
    offering
        .take_while(|(offered, _)| *offered == name)
        .flat_map(|(_, allocation)| of_allocation(state, allocation))
        .filter(|instance| instance.service_name == name)
        .collect()
}

pub(crate) fn names(state: &State, namespace: &str) -> Vec<ServiceStub> {
    let mut tags = BTreeMap::<&str, BTreeSet<&String>>::new();
    for (name, allocation) in state.allocations().offering(namespace, "") {
        let named = allocation.services().iter().filter(|it| it.name == name);
        tags.entry(name)
            .or_default()
            .extend(named.flat_map(|it| &it.tags));
    }
    let stubs = tags.into_iter().map(|(name, tags)| ServiceStub {
        service_name: name.into(),
        tags: tags.into_iter().cloned().collect(),
    });
    stubs.collect()
}

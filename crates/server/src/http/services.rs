//! `/v1/services`, `/v1/service/:name`, and the services of a job or an allocation.

use std::sync::Arc;

use axum::response::Response;
use muster_api::view::{ServiceList, ServiceRegistration, choose_instances};
use muster_model::id::{AllocId, JobKey};
use muster_state::State;
use serde::Serialize;

use super::call::{Call, Reading};
use super::list::{self, Cursor, Row, names_from};
use super::{Error, Result};
use crate::publisher::Topic;
use crate::registry;

impl Row for ServiceRegistration {
    fn token(&self) -> String {
        self.id.clone()
    }

    fn filtered_as(&self, _: &State) -> impl Serialize {
        self
    }
}

async fn read(call: &Call, topic: Topic) -> Result<Reading> {
    call.read(topic, |state| state.indexes().services).await
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let (Reading { state, index }, scope) = (read(&call, Topic::Services).await?, call.scope());
    let namespaces = state.namespaces().filter(|it| scope.includes(&it.name));
    let lists = namespaces.map(|namespace| ServiceList {
        namespace: namespace.name.clone(),
        services: registry::names(&state, &namespace.name),
    });
    let lists: Vec<_> = lists.filter(|list| !list.services.is_empty()).collect();
    Ok(call.answer(index, &lists))
}

pub(super) async fn instances(call: Call, name: &str) -> Result<Response> {
    let reading = read(&call, Topic::Service(name.into())).await?;
    let mut instances = registry::instances(&reading.state, call.namespace(), name);
    if let Some(choice) = call.text("choose") {
        let (count, key) = choice
            .split_once('|')
            .and_then(|(count, key)| Some((count.parse().ok()?, key)))
            .ok_or_else(|| Error::bad_request("choose must be written COUNT|KEY"))?;
        choose_instances(&mut instances, count, key);
    }
    let instances: Vec<_> = instances.into_iter().map(Arc::new).collect();
    let ids = Cursor::of(&call)?.ids(Some(names_from("")))?;
    let rows = ids
        .sort(instances.iter(), |it| it.id.clone())
        .cloned()
        .collect();
    list::answer_computed(&call, reading, rows).await
}

pub(super) async fn of_job(call: Call, job: JobKey) -> Result<Response> {
    let reading = read(&call, Topic::Services).await?;
    reading.found("job", reading.state.job(&job))?;
    let allocations = reading.state.allocations().of_job(&job);
    let all = allocations.flat_map(|it| registry::of_allocation(&reading.state, it));
    Ok(call.answer(reading.index, &all.collect::<Vec<_>>()))
}

pub(super) async fn of_allocation(call: Call, id: AllocId) -> Result<Response> {
    let reading = read(&call, Topic::Services).await?;
    let allocation = reading.found("alloc", reading.state.allocations().get(id))?;
    let all = registry::of_allocation(&reading.state, allocation);
    Ok(call.answer(reading.index, &all.collect::<Vec<_>>()))
}

pub(super) fn refuse_deletion() -> Error {
    Error::bad_request(
        "an instance of a service leaves the registry with its allocation; stop that instead",
    )
}

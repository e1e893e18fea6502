//! Namespaces, node pools and the scheduler's configuration.

use std::ops::RangeBounds;
use std::sync::Arc;

use axum::response::Response;
use muster_api::view::{SchedulerConfigResponse, SchedulerConfigUpdate};
use muster_backend::PoolKind;
use muster_model::Index;
use muster_model::acl::{Capability, Level, PoolAction};
use muster_model::namespace::{EnterpriseSettings, Namespace};
use muster_model::pool::Pool;
use muster_state::{Command, Refusal, State};
use serde::Serialize;

use super::call::{Call, Verb, done};
use super::gate::Gate;
use super::list::{self, Cursor, Row, names_from};
use super::{Error, Result, jobs, nodes};
use crate::access::Rule;
use crate::publisher::Topic;
use crate::raft::WriteError;

const MAX_NAME_LENGTH: usize = 128;
const MAX_DESCRIPTION_LENGTH: usize = 256;

/// A small table whose rows have names, and are shown as they are stored.
trait Named: Clone + Serialize + Send + Sync + 'static {
    const KIND: &str;

    fn name(&self) -> &String;
    fn reader(name: &str) -> Rule<'_>;
    fn all(state: &State) -> impl DoubleEndedIterator<Item = &Arc<Self>> + Send;
    fn last_change(state: &State) -> Index;
}

impl Named for Namespace {
    const KIND: &str = "Namespace";

    fn reader(name: &str) -> Rule<'_> {
        Rule::SeesNamespace(name)
    }

    fn name(&self) -> &String {
        &self.name
    }

    fn all(state: &State) -> impl DoubleEndedIterator<Item = &Arc<Self>> {
        state.namespaces()
    }

    fn last_change(state: &State) -> Index {
        state.indexes().namespaces
    }
}

impl Named for Pool {
    const KIND: &str = "node pool";

    fn reader(name: &str) -> Rule<'_> {
        Rule::Pool(name, PoolAction::Read)
    }

    fn name(&self) -> &String {
        &self.name
    }

    fn all(state: &State) -> impl DoubleEndedIterator<Item = &Arc<Self>> {
        state.pools()
    }

    fn last_change(state: &State) -> Index {
        state.indexes().pools
    }
}

impl<T: Named> Row for T {
    fn token(&self) -> String {
        self.name().clone()
    }

    fn filtered_as(&self, _: &State) -> impl Serialize {
        self
    }
}

async fn list<T: Named>(gate: Gate) -> Result<Response> {
    let call = gate.allow(Rule::Filtered)?;
    let scope = call.scope();
    let names = Cursor::of(&call)?.ids(Some(names_from(call.prefix())))?;
    let rows = list::rows(move |state| {
        let visible = T::all(state).filter(move |it| scope.shows(state, T::reader(it.name())));
        names.walk(|names| visible.filter(move |it| names.contains(it.name())))
    });
    let reading = call.read(Topic::Settings, T::last_change).await?;
    list::answer(&call, reading, rows, |_, it| it.clone()).await
}

async fn read<T: Named>(gate: Gate, name: &str) -> Result<Response> {
    let call = gate.allow(T::reader(name))?;
    let reading = call.read(Topic::Settings, T::last_change).await?;
    let found = T::all(&reading.state).find(|it| it.name() == name);
    Ok(call.answer(reading.index, reading.found(T::KIND, found)?))
}

/// What is wrong with a name, which may hold `punctuation` beside letters and digits, or its description.
fn fault(name: &str, punctuation: &str, description: &str, in_path: &[&str]) -> Option<String> {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
    if in_path.first().is_some_and(|in_path| *in_path != name) {
        Some("the name does not match the request's path".into())
    } else if !(1..=MAX_NAME_LENGTH).contains(&name.len()) || !name.chars().all(allowed) {
        Some(format!(
            "invalid name: use 1 to {MAX_NAME_LENGTH} letters, digits and {punctuation:?}"
        ))
    } else if description.len() > MAX_DESCRIPTION_LENGTH {
        Some(format!("description longer than {MAX_DESCRIPTION_LENGTH}"))
    } else {
        None
    }
}

async fn checked_namespace(call: &mut Call, in_path: &[&str]) -> Result<Box<Namespace>> {
    let unsupported = call.body::<EnterpriseSettings>().await?.first();
    let unsupported = unsupported.map(|key| format!("muster does not support {key}"));
    let namespace: Box<Namespace> = call.body().await?;
    match fault(&namespace.name, "-", &namespace.description, in_path).or(unsupported) {
        Some(fault) => Err(Error::refused(format!(
            "Invalid namespace {:?}: {fault}",
            namespace.name
        ))),
        None => Ok(namespace),
    }
}

pub(super) async fn route_namespaces(gate: Gate, rest: &[&str]) -> Result<Response> {
    match (gate.verb(), rest) {
        (Verb::Get, []) => list::<Namespace>(gate).await,
        (Verb::Get, [name]) => read::<Namespace>(gate, name).await,
        (Verb::Put, [] | [_]) => {
            let mut call = gate.allow(Rule::Management)?;
            let namespace = checked_namespace(&mut call, rest).await?;
            call.concerns("namespace", &namespace.name);
            Ok(done(&call.write(Command::PutNamespace(namespace)).await?))
        }
        (Verb::Delete, [name]) => {
            let call = gate.allow(Rule::Management)?;
            Ok(done(
                &call.write(Command::DeleteNamespace((*name).into())).await?,
            ))
        }
        (Verb::Delete, []) => Err(Error::wrong_method()),
        _ => Err(Error::no_route()),
    }
}

pub(super) async fn route_pools(gate: Gate, rest: &[&str]) -> Result<Response> {
    match (gate.verb(), rest) {
        (Verb::Get, []) => list::<Pool>(gate).await,
        (Verb::Get, [name]) => read::<Pool>(gate, name).await,
        (Verb::Get, [name, "nodes"]) => {
            let call = gate.allow(Rule::Node(Level::Read))?;
            call.require(Pool::reader(name))?;
            nodes::list(call, Some(name)).await
        }
        (Verb::Get, [name, "jobs"]) => {
            let call = gate.allow(Rule::Listing(Capability::ListJobs))?;
            call.require(Pool::reader(name))?;
            jobs::list(call, Some(name)).await
        }
        (Verb::Put, [] | [_]) => {
            let mut call = gate.allow(Rule::WritesPools)?;
            let pool: Box<Pool> = call.body().await?;
            call.concerns("pool", &pool.name);
            call.require(Rule::Pool(&pool.name, PoolAction::Write))?;
            if let Some(fault) = fault(&pool.name, "-_", &pool.description, rest) {
                return Err(Error::bad_request(format!(
                    "invalid node pool {:?}: {fault}",
                    pool.name
                )));
            }
            Ok(done(
                &call
                    .write(Command::PutPool(pool))
                    .await
                    .map_err(Error::blaming_request)?,
            ))
        }
        (Verb::Delete, [name]) => {
            let call = gate.allow(Rule::Pool(name, PoolAction::Delete))?;
            if let Some(PoolKind::Dispatcher(system)) = PoolKind::of(&call.state(), name) {
                return Err(Error::refused(format!(
                    "node pool {name:?} comes from the batch system {:?}",
                    system.name
                )));
            }
            Ok(done(
                &call.write(Command::DeletePool((*name).into())).await?,
            ))
        }
        (_, [] | [_, "nodes" | "jobs"]) => Err(Error::wrong_method()),
        _ => Err(Error::no_route()),
    }
}

pub(super) async fn route_scheduler(gate: Gate) -> Result<Response> {
    if gate.verb() == Verb::Get {
        let call = gate.allow(Rule::Operator(Level::Read))?;
        let reading = call
            .read(Topic::Settings, |state| {
                state.scheduler_config().modify_index
            })
            .await?;
        let (scheduler_config, index) = (*reading.state.scheduler_config(), reading.index);
        return Ok(call.answer(
            index,
            &SchedulerConfigResponse {
                scheduler_config,
                index,
                known_leader: true,
            },
        ));
    }
    let mut call = gate.put(Rule::Operator(Level::Write))?;
    let (check_index, config) = (call.parsed("cas")?, call.body().await?);
    let update = match call
        .write(Command::SetSchedulerConfig {
            config,
            check_index,
        })
        .await
    {
        Ok(outcome) => SchedulerConfigUpdate {
            updated: true,
            index: outcome.index,
        },
        Err(WriteError::Refused(Refusal::Conflict(_))) => SchedulerConfigUpdate {
            updated: false,
            index: call.state().index(),
        },
        Err(error) => return Err(error.into()),
    };
    Ok(call.answer(update.index, &update))
}

//! `/v1/vars` and `/v1/var/*path`.

use axum::http::StatusCode;
use axum::response::Response;
use muster_api::view;
use muster_model::Index;
use muster_model::acl::VariableAction;
use muster_model::variable::{Key, Sealed, Variable, check_items, check_path};
use muster_state::{Command, Refusal, State};
use serde::Serialize;

use super::call::{Call, Verb, done};
use super::gate::Gate;
use super::list::{self, Cursor, Row};
use super::{Error, Result};
use crate::access::Rule;
use crate::publisher::Topic;
use crate::raft::WriteError;

const LOCK_OPERATIONS: [&str; 3] = ["lock-acquire", "lock-release", "lock-renew"];

impl Row for Variable {
    fn token(&self) -> String {
        format!("{}.{}", self.namespace, self.path)
    }

    fn filtered_as(&self, _: &State) -> impl Serialize {
        view::Variable::from(self)
    }
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let all = (String::new(), String::new())..=(char::MAX.to_string(), String::new());
    let keys = Cursor::of(&call)?.within(Some(all), |token| {
        let (namespace, path) = token.rsplit_once('.')?;
        Some((namespace.into(), path.into()))
    })?;
    let (scope, prefix) = (call.scope(), call.prefix().to_owned());
    let rows = list::rows(move |state| {
        let is_wanted = move |it: &Variable| {
            scope.only.as_ref().is_none_or(|only| *only == it.namespace)
                && it.path.starts_with(&prefix)
                && scope.shows(
                    state,
                    Rule::VariableIn(&it.namespace, &it.path, VariableAction::List),
                )
        };
        keys.walk(|keys| state.variables(keys).filter(move |it| is_wanted(it)))
    });
    let reading = call
        .read(Topic::Variables, |state| state.indexes().variables)
        .await?;
    list::answer(&call, reading, rows, |_, it| view::Variable::from(it)).await
}

pub(super) async fn route(gate: Gate, path: &str) -> Result<Response> {
    let rule = |action| Rule::Variable(path, action);
    match gate.verb() {
        Verb::Get => read(gate.allow(rule(VariableAction::Read))?, path).await,
        Verb::Put => put(gate.allow(rule(VariableAction::Write))?, path).await,
        Verb::Delete => delete(gate.allow(rule(VariableAction::Destroy))?, path).await,
    }
}

async fn read(call: Call, path: &str) -> Result<Response> {
    let namespace = call.namespace();
    let index = |state: &State| {
        let found = state.variable(namespace, path);
        found.map_or(state.indexes().variables, |it| it.modify_index)
    };
    let reading = call.read(Topic::Variables, index).await?;
    let variable = reading.found("variable", reading.state.variable(namespace, path))?;
    let opened = call.api.config.keyring.open(&reading.state, variable);
    Ok(call.answer(reading.index, &opened.map_err(Error::refused)?))
}

async fn put(mut call: Call, path: &str) -> Result<Response> {
    if LOCK_OPERATIONS
        .iter()
        .any(|name| call.all(name).next().is_some())
    {
        return Err(Error::bad_request(
            "locks on variables are not supported by this release of muster",
        ));
    }
    check_path(path).map_err(Error::bad_request)?;
    let unreadable = "the body must be JSON whose Items map text to text";
    let given: Option<view::Variable> = call.secret_body(unreadable).await?;
    let variable = view::Variable {
        namespace: call.namespace().into(),
        path: path.into(),
        ..given.unwrap_or_default()
    };
    check_items(&variable.items).map_err(Error::bad_request)?;
    let before = call.state().variable(&variable.namespace, path).cloned();
    let index = match write(&call, path, Some(seal(&call, &variable).await?)).await? {
        Ok(outcome) => outcome.index,
        Err(conflict) => return Ok(conflict),
    };
    // Another write may have followed already.
    let stored = call
        .state()
        .variable(&variable.namespace, path)
        .cloned()
        .or(before);
    let written = view::Variable {
        items: variable.items,
        modify_index: index,
        namespace: variable.namespace,
        path: variable.path,
        ..stored.as_deref().map(Into::into).unwrap_or_default()
    };
    Ok(call.answer(index, &written))
}

async fn delete(call: Call, path: &str) -> Result<Response> {
    Ok(match write(&call, path, None).await? {
        Ok(outcome) => with_status(done(&outcome), StatusCode::NO_CONTENT),
        Err(conflict) => conflict,
    })
}

async fn seal(call: &Call, variable: &view::Variable) -> Result<Sealed> {
    let attempt = || call.api.config.keyring.seal(&call.state(), variable);
    if let Some(sealed) = attempt() {
        return Ok(sealed);
    }
    call.write(Command::OfferVariablesKey(Key(rand::random())))
        .await?;
    attempt().ok_or_else(|| Error::refused("cannot seal the variable"))
}

/// A check-and-set that lost is answered with what it lost to, but not with that one's items.
async fn write(
    call: &Call,
    path: &str,
    items: Option<Sealed>,
) -> Result<Result<muster_state::Outcome, Response>> {
    let command = Command::WriteVariable {
        namespace: call.namespace().into(),
        path: path.into(),
        items,
        check_index: call.parsed::<Index>("cas")?,
    };
    match call.write(command).await {
        Err(WriteError::Refused(Refusal::Conflict(_))) => {
            let state = call.state();
            let absent = || view::Variable {
                namespace: call.namespace().into(),
                path: path.into(),
                ..view::Variable::default()
            };
            let current = state.variable(call.namespace(), path);
            let current = current.map_or_else(absent, |it| (&**it).into());
            let answer = call.answer(state.indexes().variables.max(1), &current);
            Ok(Err(with_status(answer, StatusCode::CONFLICT)))
        }
        written => written.map(Ok).map_err(Error::blaming_request),
    }
}

fn with_status(mut response: Response, status: StatusCode) -> Response {
    *response.status_mut() = status;
    response
}

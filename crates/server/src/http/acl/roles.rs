//! Roles. Anyone may read those that they have.

use axum::response::Response;
use muster_api::view::{AclLink, AclRole};
use muster_model::acl::Role;
use muster_model::id::RoleId;
use muster_state::AccessCommand;

use super::{check_name, links, reading, write};
use crate::access::Rule;
use crate::http::call::{Call, done};
use crate::http::{Error, Result};

fn shown(role: &Role) -> AclRole {
    let link = |name: &String| AclLink {
        id: String::new(),
        name: name.clone(),
    };
    AclRole {
        id: role.id.to_string(),
        name: role.name.clone(),
        description: role.description.clone(),
        policies: role.policies.iter().map(link).collect(),
        create_index: role.create_index,
        modify_index: role.modify_index,
    }
}

fn is_visible(call: &Call, role: &Role) -> bool {
    let token = call.caller().token();
    token.is_some_and(|token| token.terms.management || token.terms.roles.contains(&role.id))
}

pub(super) async fn list(call: Call) -> Result<Response> {
    let reading = reading(&call).await?;
    let roles = reading.state.access().roles();
    let roles = roles.filter(|it| is_visible(&call, it)).map(|it| shown(it));
    let roles: Vec<_> = roles
        .filter(|it| it.id.starts_with(call.prefix()))
        .collect();
    Ok(call.answer(reading.index, &roles))
}

pub(super) async fn read(call: Call, wanted: impl Fn(&Role) -> bool) -> Result<Response> {
    let reading = reading(&call).await?;
    let role = reading.state.access().roles().find(|role| wanted(role));
    if !role.is_some_and(|role| is_visible(&call, role)) {
        call.require(Rule::Management)?;
    }
    Ok(call.answer(reading.index, &shown(reading.found("ACL role", role)?)))
}

/// Creates a role, unless the path has the id of one.
pub(super) async fn put(mut call: Call, in_path: Option<RoleId>) -> Result<Response> {
    let given: AclRole = call.body().await?;
    check_name("role", &given.name, &given.description)?;
    if given.id != in_path.map(|id| id.to_string()).unwrap_or_default() && !given.id.is_empty() {
        return Err(Error::bad_request(
            "ACL role ID does not match request path",
        ));
    }
    if given.policies.is_empty() {
        return Err(Error::bad_request("a role needs at least one policy"));
    }
    call.concerns("role", &given.name);
    let names = given.policies.into_iter().map(|link| link.name).collect();
    let role = Role {
        id: in_path.unwrap_or_else(|| RoleId::from_bits(rand::random())),
        name: given.name,
        description: given.description,
        policies: links("policies", names)?,
        create_index: 0,
        modify_index: 0,
    };
    let id = role.id;
    let command = match in_path {
        Some(_) => AccessCommand::UpdateRole(role),
        None => AccessCommand::CreateRole(role),
    };
    let index = write(&call, command).await?.index;
    let stored = call.state().access().role(id).map(|role| shown(role));
    Ok(call.answer(index, &stored.ok_or_else(|| Error::not_found("ACL role"))?))
}

pub(super) async fn delete(call: Call, id: RoleId) -> Result<Response> {
    Ok(done(&write(&call, AccessCommand::DeleteRole(id)).await?))
}

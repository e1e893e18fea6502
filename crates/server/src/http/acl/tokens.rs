//! Tokens. A secret is shown when it is made; after that only its bearer has it.

use std::io::ErrorKind;
use std::sync::Arc;

use axum::response::Response;
use muster_api::identity::hash_secret;
use muster_api::view::{
    AclLink, AclToken, BootstrapRequest, CLIENT_TOKEN, Date, Lifetime, MANAGEMENT_TOKEN,
};
use muster_model::Index;
use muster_model::acl::{ANONYMOUS, Terms, Token};
use muster_model::id::AccessorId;
use muster_model::text::without_bom;
use muster_model::time::{Span, Timestamp};
use muster_state::{AccessCommand, State};
use serde::Serialize;

use super::{check_name, links, reading, write};
use crate::access::Rule;
use crate::http::call::{Call, done, parse_id};
use crate::http::list::{self, Cursor, Row, age_token};
use crate::http::{Error, Result};

const MAX_NAME_BYTES: usize = 256;
/// In the leader's own directory, it allows another bootstrap.
const RESET_FILE: &str = "acl-bootstrap-reset";

impl Row for Token {
    fn token(&self) -> String {
        age_token(self.create_index, self.accessor)
    }

    fn filtered_as(&self, state: &State) -> impl Serialize {
        shown(state, self)
    }
}

fn shown(state: &State, token: &Token) -> AclToken {
    let terms = &token.terms;
    let roles = terms.roles.iter().filter_map(|id| state.access().role(*id));
    let roles = roles.map(|role| AclLink {
        id: role.id.to_string(),
        name: role.name.clone(),
    });
    let kind = match terms.management {
        true => MANAGEMENT_TOKEN,
        false => CLIENT_TOKEN,
    };
    AclToken {
        accessor_id: token.accessor.to_string(),
        secret_id: String::new(),
        name: terms.name.clone(),
        kind: kind.into(),
        policies: terms.policies.clone(),
        roles: roles.collect(),
        global: token.global,
        create_time: token.create_time.into(),
        expiration_time: Date(token.expiry),
        expiration_ttl: Lifetime(token.expiry.map(|expiry| expiry - token.create_time)),
        create_index: token.create_index,
        modify_index: token.modify_index,
    }
}

/// Oldest first.
pub(super) async fn list(call: Call) -> Result<Response> {
    let ages = Cursor::of(&call)?.ages(AccessorId::MIN, AccessorId::MAX)?;
    let (ids, only_global) = (AccessorId::with_prefix(call.prefix()), call.flag("global")?);
    let rows = list::rows(move |state| {
        let chosen = state.access().tokens().filter(|token| {
            (ids.as_ref()).is_some_and(|ids| ids.contains(&token.accessor))
                && (token.global || !only_global)
        });
        ages.sort(chosen, |token| (token.create_index, token.accessor))
    });
    list::answer(&call, reading(&call).await?, rows, shown).await
}

pub(super) fn own(call: &Call) -> Result<Response> {
    if !call.pass.secret().is_empty() {
        call.require(Rule::Token)?;
    }
    let state = call.state();
    let token = match call.caller().token() {
        Some(token) => AclToken {
            secret_id: call.pass.secret().into(),
            ..shown(&state, token)
        },
        None if call.caller().is_authenticated() => AclToken {
            name: call.caller().user().into(),
            kind: CLIENT_TOKEN.into(),
            ..AclToken::default()
        },
        None => AclToken {
            accessor_id: ANONYMOUS.into(),
            name: "Anonymous Token".into(),
            kind: CLIENT_TOKEN.into(),
            policies: vec![ANONYMOUS.into()],
            ..AclToken::default()
        },
    };
    Ok(call.answer(state.access().index().max(1), &token))
}

pub(super) async fn read(call: Call, accessor: AccessorId) -> Result<Response> {
    if call
        .caller()
        .token()
        .is_none_or(|it| it.accessor != accessor)
    {
        call.require(Rule::Management)?;
    }
    let reading = reading(&call).await?;
    let token = reading.found("ACL token", reading.state.access().token(accessor))?;
    Ok(call.answer(reading.index, &shown(&reading.state, token)))
}

pub(super) async fn bootstrap(mut call: Call) -> Result<Response> {
    let reset = reset_index(&call).await?;
    // Asked here too, and before the body is read, so that strangers can tie nothing up.
    let state = call.state();
    (state.access().check_reset(reset)).map_err(Error::bad_request)?;
    if call.api.config.acl.initial_token.is_some() && state.access().check_reset(None).is_ok() {
        let message = "ACL bootstrap already done, by acl.initial_token_sha256";
        return Err(Error::bad_request(message));
    }
    let request: BootstrapRequest = call.optional_body().await?.unwrap_or_default();
    let secret = match request.bootstrap_secret {
        secret if secret.is_empty() => new_secret(),
        secret if secret.parse::<AccessorId>().is_ok() => secret,
        _ => {
            return Err(Error::bad_request(
                "invalid acl token: the secret must be a UUID",
            ));
        }
    };
    call.put_on_record()?;
    let accessor = AccessorId::from_bits(rand::random());
    let token = Token::bootstrap(
        accessor,
        hash_secret(secret.as_bytes()),
        call.api.store.now(),
    );
    let index = write(&call, AccessCommand::Bootstrap { token, reset });
    respond(&call, index.await?.index, accessor, secret)
}

async fn reset_index(call: &Call) -> Result<Option<Index>> {
    let path = call.api.config.data_dir.join(RESET_FILE);
    let text = match tokio::fs::read_to_string(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => {
            read.map_err(|error| Error::refused(format!("cannot read {RESET_FILE}: {error}")))?
        }
    };
    let index = without_bom(&text).trim().parse();
    let unreadable = |_| Error::bad_request(format!("{RESET_FILE} must hold the reset index"));
    index.map(Some).map_err(unreadable)
}

pub(super) async fn create(mut call: Call) -> Result<Response> {
    let given: AclToken = call.body().await?;
    if !given.accessor_id.is_empty() {
        return change(&call, parse_id(&given.accessor_id)?, given).await;
    }
    if !given.secret_id.is_empty() {
        return Err(Error::bad_request("a token's secret cannot be chosen"));
    }
    let secret = new_secret();
    let (accessor, terms) = (
        AccessorId::from_bits(rand::random()),
        terms_of(&call.state(), &given)?,
    );
    let mut token = Token::new(
        accessor,
        hash_secret(secret.as_bytes()),
        terms,
        call.api.store.now(),
    );
    token.global = given.global;
    token.expiry = expiry_of(&call, &given, token.create_time)?;
    let index = write(&call, AccessCommand::CreateToken(token)).await?.index;
    respond(&call, index, accessor, secret)
}

pub(super) async fn update(mut call: Call, accessor: AccessorId) -> Result<Response> {
    let given: AclToken = call.body().await?;
    if given.accessor_id != accessor.to_string() {
        return Err(Error::bad_request(
            "ACL token accessor does not match request path",
        ));
    }
    change(&call, accessor, given).await
}

async fn change(call: &Call, accessor: AccessorId, given: AclToken) -> Result<Response> {
    let state = call.state();
    let old = stored(&state, accessor)?;
    let old = shown(&state, old);
    let (expiry, lifetime) = (given.expiration_time, given.expiration_ttl);
    if given.global != old.global
        || (expiry.0.is_some() && expiry != old.expiration_time)
        || (lifetime.0.is_some() && lifetime != old.expiration_ttl)
    {
        let message = "a token's expiry, and whether it is global, cannot be changed";
        return Err(Error::bad_request(message));
    }
    let terms = terms_of(&state, &given)?;
    let outcome = write(call, AccessCommand::UpdateToken { accessor, terms }).await?;
    respond(call, outcome.index, accessor, String::new())
}

pub(super) async fn delete(call: Call, accessor: AccessorId) -> Result<Response> {
    let command = AccessCommand::DeleteTokens(vec![accessor]);
    Ok(done(&write(&call, command).await?))
}

/// `rand`'s default generator is cryptographic, and seeded by the system.
fn new_secret() -> String {
    AccessorId::from_bits(rand::random()).to_string()
}

fn stored(state: &State, accessor: AccessorId) -> Result<&Arc<Token>> {
    (state.access().token(accessor)).ok_or_else(|| Error::not_found("ACL token"))
}

fn respond(call: &Call, index: Index, accessor: AccessorId, secret_id: String) -> Result<Response> {
    call.concerns("token", &accessor.to_string());
    let state = call.state();
    let token = shown(&state, stored(&state, accessor)?);
    Ok(call.answer(index, &AclToken { secret_id, ..token }))
}

fn terms_of(state: &State, given: &AclToken) -> Result<Terms> {
    let bare = given.policies.is_empty() && given.roles.is_empty();
    let fault = match given.kind.as_str() {
        _ if given.name.len() > MAX_NAME_BYTES => Some(format!(
            "a token's name is limited to {MAX_NAME_BYTES} bytes"
        )),
        CLIENT_TOKEN => bare.then(|| "client token missing policies or roles".into()),
        MANAGEMENT_TOKEN => (!bare).then(|| "a management token has no policies or roles".into()),
        _ => Some("token type must be client or management".into()),
    };
    if let Some(fault) = fault {
        return Err(Error::bad_request(fault));
    }
    (given.policies.iter()).try_for_each(|name| check_name("policy", name, ""))?;
    let role = |AclLink { id, name }: &AclLink| {
        let (role, key) = match id.is_empty() {
            true => (state.access().role_named(name), name),
            false => (state.access().role(parse_id(id)?), id),
        };
        let missing = || Error::bad_request(format!("cannot find role {key:?}"));
        role.map(|role| role.id).ok_or_else(missing)
    };
    Ok(Terms {
        name: given.name.clone(),
        management: given.kind == MANAGEMENT_TOKEN,
        policies: links("policies", given.policies.clone())?,
        roles: links(
            "roles",
            given.roles.iter().map(role).collect::<Result<_>>()?,
        )?,
    })
}

fn expiry_of(call: &Call, given: &AclToken, now: Timestamp) -> Result<Option<Timestamp>> {
    let lifetime = match (given.expiration_time.0, given.expiration_ttl.0) {
        (None, None) => return Ok(None),
        (Some(expiry), None) => expiry - now,
        (None, Some(lifetime)) => lifetime,
        (Some(_), Some(_)) => {
            return Err(Error::bad_request(
                "give ExpirationTime or ExpirationTTL, not both",
            ));
        }
    };
    let acl = &call.api.config.acl;
    let (min, max) = (Span::from(acl.min_lifetime), Span::from(acl.max_lifetime));
    if !(min..=max).contains(&lifetime) {
        return Err(Error::bad_request(format!(
            "a token must expire after {min} to {max}, not {lifetime} \
            (acl.token_min_expiration_ttl, acl.token_max_expiration_ttl)"
        )));
    }
    Ok(Some(now + lifetime))
}

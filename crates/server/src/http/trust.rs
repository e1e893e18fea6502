//! `/v1/trust`: the cluster's authority, revoking agents, and joining by token.

use std::net::{IpAddr, SocketAddr};

use axum::http::StatusCode;
use axum::response::Response;
use muster_api::identity::hash_secret;
use muster_api::transport::{
    Authority, Certificate, Pair, Role, Subject, is_agent_name, node_certificate_name,
};
use muster_api::view;
use muster_model::acl::Level;
use muster_model::node::NodeStatus;
use muster_model::pool::{ALL_POOLS, DEFAULT_POOL};
use muster_model::time::Span;
use muster_model::trust::{JoinToken, Rotation, Signer, check_lifetime};
use muster_state::TrustCommand;

use super::call::{Call, Verb, done};
use super::gate::Gate;
use super::{Error, Result};
use crate::access::Rule;
use crate::certificates::{self, IssueError};
use crate::clock::now;

const MAX_TOKEN_TTL: Span = Span::hours(365 * 24);
const MAX_TOKEN_USES: u32 = 100_000;
const MAX_POOL_NAME: usize = 128;
const TOKEN_ID_BYTES: usize = 6;
/// Of the agents that hold a rotation up.
const MAX_NAMED: usize = 10;

pub(super) async fn route(gate: Gate, rest: &[&str]) -> Result<Response> {
    match rest {
        [] => Ok(status(&gate.get(Rule::Operator(Level::Read))?)),
        ["authorities"] => {
            let call = gate.get(Rule::Anyone)?;
            let certificates = certificates::bundle(call.state().trust());
            Ok(call.json(&view::AuthorityBundle { certificates }))
        }
        ["adopt"] => adopt(gate.put(Rule::Management)?).await,
        ["prepare"] => {
            let mut call = gate.put(Rule::Management)?;
            let signer = read_signer(&mut call).await?;
            change(&call, TrustCommand::Prepare(signer)).await
        }
        ["activate", id] => {
            advance(
                gate.put(Rule::Management)?,
                TrustCommand::Activate((*id).into()),
            )
            .await
        }
        ["finish", id] => {
            advance(
                gate.put(Rule::Management)?,
                TrustCommand::Retire((*id).into()),
            )
            .await
        }
        ["lifetime"] => set_lifetime(gate.put(Rule::Management)?).await,
        ["revoke", agent] => revoke(gate.put(Rule::Management)?, agent.to_lowercase()).await,
        ["tokens"] if gate.verb() == Verb::Put => create_token(gate.put(Rule::Management)?).await,
        ["tokens"] => Ok(list_tokens(&gate.get(Rule::Management)?)),
        ["token", id] => {
            let call = gate.only(Verb::Delete)?.allow(Rule::Management)?;
            change(&call, TrustCommand::DeleteJoinToken((*id).into())).await
        }
        ["join"] => join(gate.put(Rule::Anyone)?).await,
        _ => Err(Error::no_route()),
    }
}

async fn change(call: &Call, command: TrustCommand) -> Result<Response> {
    let changed = call
        .write(muster_state::Command::Trust(command.into()))
        .await;
    Ok(done(&changed.map_err(Error::blaming_request)?))
}

fn status(call: &Call) -> Response {
    let state = call.state();
    let trust = state.trust();
    let second = match trust.rotation {
        Some(Rotation::Next(_)) => "next",
        _ => "previous",
    };
    let authorities = trust
        .authorities()
        .zip(["signing", second])
        .map(|((id, pem), state)| view::AuthorityStatus {
            id: id.clone(),
            state: state.into(),
            expiry: Certificate::all_in(pem)
                .first()
                .map(|own| own.expiry)
                .unwrap_or_default(),
        });
    let revoked = trust.revoked.iter().map(|(agent, time)| view::Revocation {
        agent: agent.clone(),
        time: *time,
    });
    let trouble = call.api.certificates.authority(&state).err();
    call.json(&view::TrustStatus {
        authorities: authorities.collect(),
        lifetime: trust.lifetime(),
        trouble: trouble.map(|why| why.to_string()).unwrap_or_default(),
        agents: call
            .api
            .certificates
            .agents(&state, &call.api.cluster.agent_names()),
        revoked: revoked.collect(),
    })
}

fn own_certificate(call: &Call) -> Result<Certificate> {
    let own = call.api.config.transport.certificate();
    own.ok_or_else(|| Error::bad_request("this cluster has no certificates: tls.rpc is off"))
}

async fn read_signer(call: &mut Call) -> Result<Signer> {
    own_certificate(call)?;
    let pair: Option<Pair> = call
        .secret_body("the body must have a Certificate and a Key")
        .await?;
    let pair = pair.unwrap_or_default();
    let certificate = Authority::open(&pair)
        .map_err(Error::bad_request)?
        .certificate;
    if certificate.expiry <= now() {
        return Err(Error::bad_request("that authority has expired"));
    }
    let id = certificate.id();
    let key = call
        .seal(|keyring, state| keyring.seal_authority(state, &id, &pair.key))
        .await?;
    Ok(Signer {
        id,
        certificate: certificate.pem(),
        key,
    })
}

async fn adopt(mut call: Call) -> Result<Response> {
    let signer = read_signer(&mut call).await?;
    let is_known = call
        .state()
        .trust()
        .signer
        .as_ref()
        .map(|known| known.id == signer.id);
    if is_known != Some(true) && !own_certificate(&call)?.is_signed_by(&signer.certificate) {
        return Err(Error::bad_request(
            "that authority has not signed the leader's certificate",
        ));
    }
    // Servers that were rebuilt from files older than a rotation have adopted the authority from before it.
    let command = if is_known == Some(false) {
        TrustCommand::Supersede
    } else {
        TrustCommand::Adopt
    };
    change(&call, command(signer)).await
}

/// Takes the next step of a rotation, unless it would cut an agent off.
async fn advance(call: Call, step: TrustCommand) -> Result<Response> {
    let state = call.state();
    let is_due = matches!(
        (&step, &state.trust().rotation),
        (TrustCommand::Activate(_), Some(Rotation::Next(_)))
            | (TrustCommand::Retire(_), Some(Rotation::Previous { .. }))
    );
    let mut behind = call
        .api
        .certificates
        .agents(&state, &call.api.cluster.agent_names());
    behind.retain(|agent| {
        is_due && ![certificates::OK, certificates::REVOKED].contains(&&*agent.state)
    });
    if call.flag("force")? {
        behind.retain(|agent| agent.role == "server");
    }
    if behind.is_empty() {
        return change(&call, step).await;
    }
    let named = behind
        .iter()
        .take(MAX_NAMED)
        .map(|agent| format!("{} ({})", agent.name, agent.state));
    let more = (behind.len() > MAX_NAMED).then(|| format!("{} more", behind.len() - MAX_NAMED));
    let names = Vec::from_iter(named.chain(more)).join(", ");
    Err(Error::new(
        StatusCode::CONFLICT,
        format!("these agents would be cut off: {names}"),
    ))
}

async fn set_lifetime(mut call: Call) -> Result<Response> {
    let view::LifetimeRequest { lifetime } = call.body().await?;
    check_lifetime(lifetime).map_err(Error::bad_request)?;
    change(&call, TrustCommand::SetLifetime(lifetime)).await
}

async fn revoke(call: Call, agent: String) -> Result<Response> {
    if !own_certificate(&call)?.names_one_agent() {
        return Err(Error::bad_request(
            "this cluster's certificates name no agents, so none can be revoked",
        ));
    }
    check_name(&agent)?;
    if call.api.cluster.agent_names().contains(&agent) {
        return Err(Error::bad_request(format!(
            "{agent} is one of the servers: remove it first"
        )));
    }
    let state = call.state();
    let mut known = call.api.certificates.agents(&state, &[]).into_iter();
    if !call.flag("force")? && !known.any(|known| known.name == agent) {
        let message =
            format!("no node is called {agent:?}. To revoke an agent that has gone, add -force");
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }
    let until = call.api.certificates.last_issue(&state, &agent);
    change(&call, TrustCommand::Revoke { agent, until }).await
}

fn check_name(name: &str) -> Result<()> {
    if is_agent_name(name) {
        return Ok(());
    }
    Err(Error::bad_request(
        "an agent's name has up to 63 lower-case letters, digits, `-` and `.`",
    ))
}

fn id_of(secret: &str) -> String {
    let hash = hash_secret(&hash_secret(secret.as_bytes()).0).0;
    hash[..TOKEN_ID_BYTES]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn shown(id: &str, token: &JoinToken) -> view::JoinToken {
    view::JoinToken {
        id: id.into(),
        expiry: token.expiry,
        uses_left: token.uses_left,
        pool: token.pool.clone(),
        node: token.node.clone().unwrap_or_default(),
        ..view::JoinToken::default()
    }
}

fn list_tokens(call: &Call) -> Response {
    let state = call.state();
    let live = state
        .trust()
        .join_tokens
        .iter()
        .filter(|(_, token)| token.expiry > now());
    call.json(&live.map(|(id, token)| shown(id, token)).collect::<Vec<_>>())
}

async fn create_token(mut call: Call) -> Result<Response> {
    let request: view::JoinTokenRequest = call.body().await?;
    let authority = call
        .api
        .certificates
        .authority(&call.state())
        .map_err(Error::bad_request)?;
    let pool = if request.pool.is_empty() {
        DEFAULT_POOL.into()
    } else {
        request.pool
    };
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
    if pool == ALL_POOLS || pool.len() > MAX_POOL_NAME || !pool.chars().all(is_plain) {
        return Err(Error::bad_request(format!(
            "a node's pool has up to {MAX_POOL_NAME} letters, digits, `-` and `_`, and is not {ALL_POOLS:?}"
        )));
    }
    if request.ttl <= Span::ZERO || request.ttl > MAX_TOKEN_TTL {
        return Err(Error::bad_request(
            "a join token's TTL must be above zero, and at most 365 days",
        ));
    }
    if !(1..=MAX_TOKEN_USES).contains(&request.uses) {
        return Err(Error::bad_request(format!(
            "a join token has 1 to {MAX_TOKEN_USES} uses"
        )));
    }
    let node = Some(request.node).filter(|name| !name.is_empty());
    node.as_deref().map(check_name).transpose()?;
    let secret = format!("{:032x}", rand::random::<u128>());
    let token = JoinToken {
        secret_hash: hash_secret(secret.as_bytes()),
        expiry: now() + request.ttl,
        uses_left: request.uses,
        pool,
        node,
    };
    let id = id_of(&secret);
    let answer = view::JoinToken {
        secret,
        authority: authority.certificate.id(),
        region: call.api.config.region.clone(),
        ..shown(&id, &token)
    };
    change(
        &call,
        TrustCommand::AddJoinToken {
            id,
            token,
            now: now(),
        },
    )
    .await?;
    Ok(call.json(&answer))
}

async fn join(mut call: Call) -> Result<Response> {
    let request: Option<view::EnrolRequest> = call
        .secret_body("the body must have a Secret, a Node and a PublicKey")
        .await?;
    let (request, state) = (request.unwrap_or_default(), call.state());
    let (id, hash) = (
        id_of(&request.secret),
        hash_secret(request.secret.as_bytes()),
    );
    let void = || {
        Error::new(
            StatusCode::FORBIDDEN,
            "Permission denied: the join token has expired, or is used up or deleted",
        )
    };
    let token = state.trust().join_tokens.get(&id);
    let token = token
        .filter(|token| token.secret_hash == hash && token.expiry > now())
        .ok_or_else(void)?;
    call.concerns("node", &request.node);
    call.concerns("join_token", &id);
    let subject = subject_for(&call, token, &request)?;
    call.put_on_record()?;
    let certificate = match call
        .api
        .certificates
        .issue(&state, &subject, &request.public_key)
    {
        Err(IssueError::Authority(why)) => return Err(Error::bad_request(why)),
        other => other.map_err(Error::refused)?,
    };
    match call
        .write(muster_state::Command::Trust(
            TrustCommand::UseJoinToken(id).into(),
        ))
        .await
    {
        Err(crate::raft::WriteError::Refused(_)) => return Err(void()),
        other => other?,
    };
    Ok(call.json(&view::Enrolment {
        certificate,
        authorities: certificates::bundle(state.trust()),
        pool: token.pool.clone(),
        datacenter: call.api.config.datacenter.clone(),
        servers: call.api.cluster.addresses(),
    }))
}

/// Refuses a name or an address under which the node could pass for another agent.
fn subject_for(call: &Call, token: &JoinToken, request: &view::EnrolRequest) -> Result<Subject> {
    let (name, state, region) = (&request.node, call.state(), &call.api.config.region);
    check_name(name)?;
    let is_live = state
        .nodes_named(name)
        .any(|node| node.status != NodeStatus::Down);
    let objection = match &token.node {
        _ if call.api.cluster.agent_names().contains(name) => {
            Some(format!("a server is called {name}"))
        }
        Some(only) if only != name => Some(format!("the token admits only the node {only}")),
        None if is_live => Some(format!(
            "a node is called {name} already; to take its place, use a token made for that name"
        )),
        None if state.trust().revoked.contains_key(name) => Some(format!(
            "{name} has been revoked; to let it in again, use a token made for that name"
        )),
        _ => None,
    };
    if let Some(why) = objection {
        return Err(Error::new(StatusCode::CONFLICT, why));
    }
    let mut names = vec![
        Role::Client.certificate_name(region),
        node_certificate_name(name, region),
    ];
    if !request.address.is_empty() {
        let ip: IpAddr = request
            .address
            .parse()
            .map_err(|_| Error::bad_request("Address must be an IP address"))?;
        let ip = ip.to_canonical();
        let is_servers = |address: &String| {
            address
                .parse()
                .is_ok_and(|server: SocketAddr| server.ip() == ip)
        };
        let is_leaders = own_certificate(call)?
            .subject
            .names
            .contains(&ip.to_string());
        if !ip.is_loopback() && (is_leaders || call.api.cluster.addresses().iter().any(is_servers))
        {
            return Err(Error::new(
                StatusCode::CONFLICT,
                format!("{ip} is a server's address"),
            ));
        }
        names.push(ip.to_string());
    }
    Ok(Subject {
        agent: name.clone(),
        names,
        pool: Some(token.pool.clone()),
    })
}

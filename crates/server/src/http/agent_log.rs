//! `/v1/agent/monitor`: the log of this server, of another, or of a node.

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use futures::StreamExt;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use muster_api::agent_log::{self, Target};
use muster_api::link::{self, Purpose, Until};
use muster_model::acl::Level;
use tokio::time::{Duration, timeout};

use super::call::{Call, parse_id};
use super::cluster::{full_name, id_of};
use super::{Error, Result, proxy};
use crate::access::Rule;
use crate::raft::ClusterServer;

/// Marks a request that another server has passed on, so that it cannot go round in circles.
const PASSED_ON: HeaderName = HeaderName::from_static("x-muster-passed-on");
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn stream(mut call: Call) -> Result<Response> {
    let uri = call.request().uri().clone();
    let refused = |(status, message): (StatusCode, String)| Error::new(status, message);
    let end = end_of_stream(&call);
    let is_passed_on = call.request().headers().contains_key(PASSED_ON);
    match agent_log::target(&uri).map_err(refused)? {
        Target::ThisAgent => {}
        Target::Node(id) => {
            call.request().extensions_mut().insert(Until::new(end));
            return unless_too_old(proxy::forward(call, parse_id(&id)?).await?, &id);
        }
        // The others know of a joining server before it knows its place.
        Target::Server(_) if is_passed_on && call.api.cluster.servers().is_empty() => {}
        Target::Server(name) => {
            let server = server_named(&call, &name)?;
            if server.id != call.api.cluster.id() {
                let answer = pass_on(call, &server.member.address).await?;
                let ending =
                    |body: Body| Body::from_stream(body.into_data_stream().take_until(end));
                return unless_too_old(answer.map(ending), &name);
            }
        }
    }
    agent_log::serve(&uri, end).map_err(refused)
}

/// Ends when the server stops, or the caller loses the right to listen.
fn end_of_stream(call: &Call) -> impl Future<Output = ()> + Send + use<> {
    let lapse = call.lapse(|caller, state| caller.may(state, "", Rule::Agent(Level::Read)));
    let stopping = call.api.stopping.clone();
    async move {
        match lapse {
            Some(lapse) => stopping.run_until_cancelled(lapse).await.unwrap_or(()),
            None => stopping.cancelled().await,
        }
    }
}

fn server_named(call: &Call, name: &str) -> Result<ClusterServer> {
    let mut servers = call.api.cluster.servers();
    if name == "leader" {
        let leader = call
            .api
            .cluster
            .leader_address()
            .ok_or_else(Error::no_leader)?;
        servers.retain(|server| server.member.address == leader);
    } else {
        servers.retain(|server| {
            server.member.name == name
                || full_name(&call.api, server) == name
                || id_of(server) == name
        });
    }
    if servers.len() > 1 {
        let message = format!(
            "{} servers are called {name:?}: name one by its id",
            servers.len()
        );
        return Err(Error::bad_request(message));
    }
    let unknown = || {
        Error::new(
            StatusCode::NOT_FOUND,
            format!("no server is known as {name:?}"),
        )
    };
    servers.pop().ok_or_else(unknown)
}

async fn pass_on(call: Call, address: &str) -> Result<Response> {
    let transport = call.api.config.transport.clone();
    let failed = |cause: String| {
        let message = format!("the server at {address} did not answer: {cause}");
        Error::new(StatusCode::BAD_GATEWAY, message)
    };
    let mut request = call.into_request();
    let mark = HeaderValue::from_static("true");
    if request.headers_mut().insert(PASSED_ON, mark).is_some() {
        return Err(failed("the request reached another server".into()));
    }
    let answered = async {
        let socket = link::dial(&transport, address, Purpose::Forward).await?;
        let shaken = http1::handshake(TokioIo::new(socket)).await;
        let (mut sender, connection) = shaken.map_err(std::io::Error::other)?;
        tokio::spawn(connection);
        sender
            .send_request(request)
            .await
            .map_err(std::io::Error::other)
    };
    let answer = timeout(ANSWER_TIMEOUT, answered).await;
    let answer = answer.unwrap_or_else(|elapsed| Err(elapsed.into()));
    Ok(answer
        .map_err(|error| failed(error.to_string()))?
        .map(Body::new))
}

fn unless_too_old(answer: Response, agent: &str) -> Result<Response> {
    if answer.status() != StatusCode::NOT_FOUND {
        return Ok(answer);
    }
    let message = format!("{agent} runs a release of muster that does not stream its log");
    Err(Error::new(StatusCode::NOT_IMPLEMENTED, message))
}

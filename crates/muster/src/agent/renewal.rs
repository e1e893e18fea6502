//! Checking in with the leader, which says whom to trust and renews the agent's certificate.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use miette::{IntoDiagnostic, Result, bail, miette};
use muster_api::link::{Tunnel, check_in};
use muster_api::transport::{Certificate, NewKey, Pair};
use muster_server::TrustNews;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::roles::Roles;
use super::tls::Tls;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// The least time between two check-ins that news calls for, and the most by which a node's is put off at random.
const SPREAD: Duration = Duration::from_millis(500);
/// Elections, and servers of a release without check-ins, are no reason to complain.
const QUIET_FAILURES: Duration = Duration::from_hours(1);

/// What tells an agent that the leader, or whom it trusts, may have changed.
enum News {
    Server(TrustNews),
    Node(watch::Receiver<Option<Tunnel>>),
}

impl News {
    async fn next(&mut self) {
        match self {
            Self::Server(news) => news.next().await,
            Self::Node(tunnel) => {
                if tunnel.changed().await.is_err() {
                    pending::<()>().await;
                }
                sleep(SPREAD.mul_f64(rand::random())).await;
            }
        }
    }
}

/// `reloaded` is rung when the operator has had the files read again.
pub(super) async fn run(tls: &Arc<Tls>, roles: &Roles, reloaded: &Notify) -> Infallible {
    let mut news = match (&roles.server, &roles.node) {
        _ if !tls.rpc().is_secured() => return pending().await,
        (Some(server), _) => News::Server(server.trust_news()),
        (None, Some(node)) => News::Node(node.watch_tunnel()),
        (None, None) => return pending().await,
    };
    let (mut retry, mut turn, mut quiet_until) = (FIRST_RETRY, 0, Instant::now() + patience(tls));
    loop {
        let addresses = match (&roles.server, &roles.node) {
            // Behind NAT a server may not reach its own advertised address.
            (Some(server), _) => vec![
                server.rpc_address().to_string(),
                server.advertised_rpc_address().to_owned(),
            ],
            (None, node) => node
                .iter()
                .flat_map(muster_node::Node::known_servers)
                .collect(),
        };
        let address = &addresses[turn % addresses.len()];
        let pause = match check_in(tls, address).await {
            Ok(pause) => {
                (retry, quiet_until) = (FIRST_RETRY, Instant::now() + pause + patience(tls));
                pause
            }
            Err(error) => {
                if Instant::now() < quiet_until {
                    tracing::debug!("cannot check in through {address}: {error}");
                } else {
                    tracing::warn!("the agent's certificate cannot be renewed: {error}");
                    quiet_until = Instant::now() + patience(tls);
                }
                (turn, retry) = (turn + 1, (retry * 2).min(LONGEST_RETRY).min(patience(tls)));
                retry
            }
        };
        let waking = async {
            sleep(SPREAD).await;
            tokio::select! {
                () = news.next() => {}
                () = reloaded.notified() => {}
            }
        };
        if timeout(pause, waking).await.is_ok() {
            // A node that has just connected has the server that works first in its list.
            (retry, turn) = (FIRST_RETRY, 0);
        }
    }
}

/// How long check-ins may fail without a warning: little of the time that is left for a renewal.
fn patience(tls: &Tls) -> Duration {
    let life = tls
        .rpc()
        .certificate()
        .map(|own| (own.expiry - own.issued).to_duration());
    life.map_or(QUIET_FAILURES, |life| {
        (life / 10).clamp(FIRST_RETRY, QUIET_FAILURES)
    })
}

/// Returns the time until the next one.
async fn check_in(tls: &Arc<Tls>, address: &str) -> Result<Duration> {
    let (known, key) = (tls.renewed(), NewKey::generate()?);
    let trusts = Certificate::all_in(&known.published.authorities)
        .iter()
        .map(Certificate::id)
        .collect();
    let request = check_in::Request {
        public_key: key.public,
        trusts,
    };
    let mut answer = check_in::ask(&tls.rpc(), address, &request)
        .await
        .into_diagnostic()?;
    if let Some(refusal) = &answer.refusal {
        tracing::warn!("the servers do not renew the agent's certificate: {refusal}");
    }
    // Servers that have started afresh know of no authority, which is no reason to forget one.
    if answer.published.authorities.is_empty() {
        answer
            .published
            .authorities
            .clone_from(&known.published.authorities);
    }
    answer
        .published
        .retired
        .extend(known.published.retired.iter().cloned());
    let mut renewed = known.clone();
    renewed.published = answer.published;
    renewed.pair = (answer.certificate.map(|certificate| Pair {
        certificate,
        key: key.private,
    }))
    .or(renewed.pair);
    if renewed == known {
        return Ok(answer.again_in.to_duration());
    }
    let (is_new, tls) = (renewed.pair != known.pair, tls.clone());
    let adopted = spawn_blocking(move || tls.adopt(renewed)).await;
    if let Err(error) = adopted.map_err(|panic| miette!("{panic}"))? {
        tracing::error!("cannot take up what the servers have sent about certificates: {error}");
        bail!(error);
    }
    if is_new {
        tracing::info!("the agent's certificate has been renewed");
    }
    // The leader learns of it from the next check-in.
    Ok(FIRST_RETRY)
}

//! Host names and address templates in the configuration: what they stand for, and noticing when that changes.

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use miette::Result;
use muster_jobspec::config::{Node, Value};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::value::{Outcome, Problem};

const INTERVAL: Duration = Duration::from_secs(10);
/// These are bound, so they must come to one IP address.
const BOUND: [&str; 5] = [
    "bind_addr",
    "addresses.http",
    "addresses.rpc",
    "addresses.serf",
    "dns.address",
];
/// In these a host name stays, and is looked up at each connection.
const TEMPLATED: [&str; 12] = [
    "advertise.http",
    "advertise.rpc",
    "advertise.serf",
    "client.host_network.*.interface",
    "client.network_interface",
    "client.server_join.retry_join",
    "client.servers",
    "consul.address",
    "server.retry_join",
    "server.server_join.retry_join",
    "server.server_join.start_join",
    "server.start_join",
];

#[derive(Clone)]
enum Source {
    Template(String),
    HostName(String),
}

impl Source {
    fn of(key: &str, text: &str) -> Option<Self> {
        let is_bound = BOUND.contains(&key);
        if text.contains("{{") {
            return (is_bound || TEMPLATED.contains(&key)).then(|| Self::Template(text.into()));
        }
        let is_literal =
            text == "localhost" || text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_name = text
            .chars()
            .all(|letter| letter.is_alphanumeric() || ".-_".contains(letter))
            && text.contains(char::is_alphabetic);
        (is_bound && is_name && !is_literal).then(|| Self::HostName(text.into()))
    }

    /// All that it may stand for, the best first.
    fn values(&self) -> Result<Vec<String>, String> {
        match self {
            Self::Template(text) => Ok(vec![muster_node::sockaddr::render(text)?]),
            Self::HostName(name) => {
                let found = (name.as_str(), 0).to_socket_addrs();
                let found = found.map_err(|error| format!("cannot resolve {name:?}: {error}"))?;
                let mut all: Vec<_> = found.map(|address| address.ip()).collect();
                // Debian gives a machine's own name a loopback address too.
                all.sort_by_key(|ip| (ip.is_loopback(), *ip));
                Ok(all.iter().map(IpAddr::to_string).collect())
            }
        }
    }
}

/// By key, each name or template with the value that it was given.
#[derive(Clone, Default)]
pub(crate) struct Resolved(BTreeMap<String, Vec<(Source, String)>>);

impl Resolved {
    /// The node with values in the place of names and templates.
    pub(super) fn resolve(&mut self, key: &str, node: &Node) -> Outcome<Node> {
        let mut found = Vec::new();
        let resolved = substitute(key, node, &mut found);
        self.0.insert(key.into(), found);
        resolved
    }

    /// One that cannot be resolved just now has not changed.
    fn first_changed(&self) -> Option<String> {
        let has_changed = |(source, value): &(Source, String)| {
            source.values().is_ok_and(|all| !all.contains(value))
        };
        let changed = self.0.iter().find(|(_, all)| all.iter().any(has_changed));
        changed.map(|(key, _)| key.clone())
    }

    /// Ends, with what `load` gives, once something resolves otherwise and the configuration can be loaded.
    pub(crate) async fn next_change<T>(mut self, load: impl Fn() -> Result<T>) -> T {
        self.0.retain(|_, all| !all.is_empty());
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        loop {
            sleep(INTERVAL).await;
            let known = self.clone();
            let Ok(Some(key)) = spawn_blocking(move || known.first_changed()).await else {
                continue;
            };
            match load() {
                Ok(next) => {
                    tracing::warn!(
                        "{key} stands for another address now, so the agent starts again; tasks keep running"
                    );
                    return next;
                }
                Err(error) => tracing::error!("{key} stands for another address now, but: {error}"),
            }
        }
    }
}

fn substitute(key: &str, node: &Node, found: &mut Vec<(Source, String)>) -> Outcome<Node> {
    let value = match &node.value {
        Value::List(items) => Value::List(
            items
                .iter()
                .map(|item| substitute(key, item, found))
                .collect::<Outcome<_>>()?,
        ),
        Value::Text(text) if let Some(source) = Source::of(key, text) => {
            let value = source
                .values()
                .map_err(Problem::Refused)?
                .into_iter()
                .next()
                .unwrap_or_default();
            found.push((source, value.clone()));
            Value::Text(value)
        }
        other => other.clone(),
    };
    Ok(Node {
        span: node.span.clone(),
        value,
    })
}

//! The parts of Nomad's command line and API that muster leaves out on purpose.

use std::ffi::OsString;

use axum::http::Method;

struct Feature {
    /// Follows "muster has no".
    name: &'static str,
    instead: &'static str,
    /// The first words of command lines.
    commands: &'static [&'static str],
    /// The first segments of paths under `/v1/`. `*` stands for any one, and `PUT ` for any method but GET.
    routes: &'static [&'static str],
}

const FEATURES: &[Feature] = &[
    Feature {
        name: "quotas, which belong to Nomad Enterprise",
        instead: "limit teams with queues: see `muster queue`",
        commands: &["quota"],
        routes: &["quotas", "quota", "quota-usages"],
    },
    Feature {
        name: "Sentinel policies, which belong to Nomad Enterprise",
        instead: "restrict jobs with ACL policies and a namespace's capabilities",
        commands: &["sentinel"],
        routes: &["sentinel"],
    },
    Feature {
        name: "license or utilization reports, which belong to Nomad Enterprise",
        instead: "it needs no license key, and `muster usage` adds up what was used",
        commands: &["license", "operator utilization"],
        routes: &["operator/license", "operator/utilization"],
    },
    Feature {
        name: "sizing recommendations, which belong to Nomad Enterprise",
        instead: "`muster usage` compares what was held with what was used",
        commands: &["recommendation"],
        routes: &["recommendations", "recommendation"],
    },
    Feature {
        name: "task schedules to pause, which belong to Nomad Enterprise",
        instead: "use `muster job stop` and `muster job start`, or a periodic job",
        commands: &["alloc pause"],
        routes: &["client/allocation/*/pause"],
    },
    Feature {
        name: "multi-region deployments, which belong to Nomad Enterprise",
        instead: "a cluster is one region, so run the job in each cluster",
        commands: &["deployment unblock"],
        routes: &["deployment/unblock"],
    },
    Feature {
        name: "auth methods, binding rules or single sign-on",
        instead: "make tokens with `muster acl token create`",
        commands: &["acl auth-method", "acl binding-rule", "login"],
        routes: &[
            "acl/auth-methods",
            "acl/auth-method",
            "acl/binding-rules",
            "acl/binding-rule",
            "acl/login",
            "acl/oidc",
        ],
    },
    Feature {
        name: "one-time tokens",
        instead: "paste your token into the console's sign-in page",
        commands: &["ui --authenticate"],
        routes: &["acl/token/onetime"],
    },
    Feature {
        name: "gossip keyring",
        instead: "servers talk over mutual TLS, which `muster cluster init` sets up",
        commands: &["operator gossip"],
        routes: &["agent/keyring"],
    },
    Feature {
        name: "node identity or introduction tokens",
        instead: "a node gets a certificate with `muster cluster token create` and `muster cluster join`",
        commands: &["node identity", "node intro"],
        routes: &["client/identity", "acl/identity"],
    },
    Feature {
        name: "`tls` command",
        instead: "`muster cluster init`, `add` and `join` make the certificates",
        commands: &["tls"],
        routes: &[],
    },
    Feature {
        name: "`setup` command",
        instead: "configure Consul and Vault as the manual's consul.md and vault.md say",
        commands: &["setup"],
        routes: &[],
    },
    Feature {
        name: "commands that print or redact a data directory or a snapshot's state",
        instead: "use `muster operator snapshot inspect`, or `muster operator debug` for state without secrets",
        commands: &[
            "operator raft info",
            "operator raft logs",
            "operator raft state",
            "operator client-state",
            "operator snapshot state",
            "operator snapshot redact",
        ],
        routes: &[],
    },
    Feature {
        name: "CSI snapshots or lists of a provider's own volumes",
        instead: "use the storage provider's tools",
        commands: &["volume snapshot"],
        routes: &["volumes/snapshot", "volumes/external"],
    },
    Feature {
        name: "pprof profiles or host reports",
        instead: "use `muster operator metrics` and `muster operator debug`",
        commands: &[],
        routes: &["agent/pprof", "agent/host"],
    },
    Feature {
        name: "export of past logs",
        instead: "read them with journalctl on the agent's machine, or follow new ones with `muster monitor`",
        commands: &["monitor export"],
        routes: &["agent/monitor/export"],
    },
    Feature {
        name: "way to replace a running node's servers",
        instead: "a node learns them from the leader, and starts from `servers` in its configuration",
        commands: &["node config --update-servers"],
        routes: &["PUT agent/servers"],
    },
    Feature {
        name: "scheduler workers to list or set",
        instead: "see `muster operator scheduler get-config`",
        commands: &[],
        routes: &["agent/schedulers"],
    },
    // The server refuses this route itself.
    Feature {
        name: "`service delete`",
        instead: "an instance leaves the registry with its allocation, so use `muster alloc stop`",
        commands: &["service delete"],
        routes: &[],
    },
];

fn explain(matches: impl Fn(&Feature) -> bool) -> Option<String> {
    let feature = FEATURES.iter().find(|feature| matches(feature))?;
    Some(format!(
        "muster has no {}; {}",
        feature.name, feature.instead
    ))
}

/// What to say about a command line that could not be parsed, if it is one of Nomad's.
pub(crate) fn command(arguments: &[OsString]) -> Option<String> {
    let words = arguments.iter().skip(1).filter_map(|word| word.to_str());
    let (flags, words): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
    let is_typed = |command: &&str| {
        let mut parts = command.split(' ').enumerate();
        parts.all(|(at, part)| words.get(at) == Some(&part) || flags.contains(&part))
    };
    explain(|feature| feature.commands.iter().any(is_typed))
}

/// What to say about a request, if its route is left out.
pub(crate) fn route(method: &Method, path: &str) -> Option<String> {
    let path = path.strip_prefix("/v1/")?;
    let is_asked = |route: &&str| {
        let route = match route.strip_prefix("PUT ") {
            Some(_) if method == Method::GET => return false,
            rest => rest.unwrap_or(route),
        };
        let mut segments = path.split('/');
        let mut parts = route.split('/');
        parts.all(|part| {
            segments
                .next()
                .is_some_and(|segment| part == segment || part == "*")
        })
    };
    explain(|feature| feature.routes.iter().any(is_asked))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_matches_by_whole_segments_and_by_method() {
        for (method, path, is_left_out) in [
            (Method::GET, "/v1/quota/team", true),
            (Method::GET, "/v1/job/quota", false),
            (Method::GET, "/v1/client/allocation/1/pause", true),
            (Method::GET, "/v1/client/allocation/1/stats", false),
            (Method::GET, "/v1/agent/monitor", false),
            (Method::GET, "/v1/agent/servers", false),
            (Method::POST, "/v1/agent/servers", true),
        ] {
            assert_eq!(
                route(&method, path).is_some(),
                is_left_out,
                "{method} {path}"
            );
        }
    }
}

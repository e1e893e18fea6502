//! The networks and ports of a group and of its tasks.

use super::{MAX_AMOUNT, Place};
use crate::job::{Network, TaskGroup};

const MAX_PORT: i64 = 65_535;

pub(super) fn check_networks(at: &Place<'_>, group: &TaskGroup) {
    let of_tasks = group
        .tasks
        .iter()
        .flat_map(|task| &task.resources().networks);
    let all = group.networks.iter().chain(of_tasks);
    // Two tasks may each have a port of the same label, but neither may repeat one of the group's.
    at.unique("port label", labels(&group.networks));
    for task in group
        .tasks
        .iter()
        .take_while(|_| !group.networks.is_empty())
    {
        let own: std::collections::BTreeSet<_> = labels(&task.resources().networks).collect();
        if own.is_empty() {
            continue;
        }
        for label in labels(&group.networks).filter(|label| own.contains(label)) {
            at.error(format!(
                "port label {label:?} is used by both the group and task {:?}",
                task.name
            ));
        }
    }
    at.unique(
        "static port",
        all.flat_map(|network| &network.static_ports)
            .map(|port| StaticPort(port.value, &port.host_network)),
    );
    for network in &group.networks {
        check_network(&at.block("network"), network);
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StaticPort<'a>(i32, &'a str);

impl std::fmt::Debug for StaticPort<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on host network {:?}", self.0, self.1)
    }
}

pub(super) fn labels(networks: &[Network]) -> impl Iterator<Item = &str> {
    networks
        .iter()
        .flat_map(Network::ports)
        .map(|port| &*port.label)
}

pub(super) fn check_network(at: &Place<'_>, network: &Network) {
    if !network.mode.starts_with("cni/") {
        at.choice("mode", &network.mode, &["", "host", "bridge", "none"]);
    }
    at.range("mbits", network.mbits(), 0, MAX_AMOUNT);
    for port in &network.static_ports {
        at.named("port", &port.label)
            .range("static", port.value.into(), 1, MAX_PORT);
    }
    for port in network.ports() {
        let at = at.named("port", &port.label);
        at.range("to", port.to.into(), -1, MAX_PORT);
        require!(
            at,
            !port.ignore_collision || network.is_host(),
            "ignore_collision needs host networking, not {:?}",
            network.mode
        );
    }
    let hostname = &network.hostname;
    require!(
        at,
        hostname.is_empty()
            || hostname
                .trim_end_matches('.')
                .split('.')
                .all(|label| !label.is_empty()),
        "hostname {hostname:?} is not a valid DNS name"
    );
    for (key, value) in network.cni.iter().flat_map(|cni| &cni.args) {
        require!(
            at,
            !key.contains(';') && !value.contains(';'),
            "CNI argument {key:?} contains a semicolon"
        );
    }
}

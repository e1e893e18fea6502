//! What `pbsnodes` and `qstat` say about nodes and queues.

use std::collections::{BTreeMap, BTreeSet};

use muster_model::inventory::{Machine, Size};
use serde_json::Value;

use super::json::{Printed, number, text};
use crate::system::{Sample, mentions};

const OUT_OF_SERVICE: [&str; 6] = [
    "offline",
    "down",
    "unknown",
    "stale",
    "unresolvable",
    "maintenance",
];

/// A queue that has nodes of its own runs only on those. The others share the nodes that are left.
pub(super) fn read(server: &Printed, queues: &Printed, nodes: &Printed) -> Sample {
    let partitions: BTreeSet<_> = queues.entries("Queue").map(|it| it.0.clone()).collect();
    let tied = nodes.entries("nodes").map(|(_, node)| text(&node["queue"]));
    let sharing = &partitions - &tied.collect();
    // A host may be several vnodes, and a chunk may span them.
    let mut hosts = BTreeMap::<String, Machine>::new();
    for (name, node) in nodes.entries("nodes") {
        let state = text(&node["state"]);
        let host = Some(text(&node["resources_available"]["host"])).filter(|it| !it.is_empty());
        let mut machine = Machine {
            name: host.unwrap_or_else(|| name.clone()),
            partitions: match text(&node["queue"]) {
                queue if queue.is_empty() => sharing.iter().cloned().collect(),
                queue => vec![queue],
            },
            reason: text(&node["comment"]),
            in_service: !mentions(&state, &OUT_OF_SERVICE),
            state,
            total: size(&node["resources_available"]),
            used: size(&node["resources_assigned"]),
            ..Machine::default()
        };
        if let Some(rest) = hosts.remove(&machine.name) {
            machine.total = [machine.total, rest.total].into_iter().sum();
            machine.used = [machine.used, rest.used].into_iter().sum();
            machine.in_service |= rest.in_service;
        }
        hosts.insert(machine.name.clone(), machine);
    }
    let mut defaults = server
        .entries("Server")
        .map(|it| text(&it.1["default_queue"]));
    Sample {
        default_partition: defaults.find(|queue| partitions.contains(queue)),
        machines: hosts.into_values().collect(),
        partitions,
    }
}

fn size(resources: &Value) -> Size {
    let count = |name: &str| number::<u32>(&resources[name]).map_or(0, u64::from);
    Size {
        cpus: count("ncpus"),
        memory_mb: megabytes(&text(&resources["mem"]).to_lowercase()).unwrap_or(0),
        gpus: count("ngpus"),
    }
}

fn megabytes(size: &str) -> Option<u64> {
    let digits = size.trim_end_matches(char::is_alphabetic);
    let unit = size[digits.len()..].trim_end_matches('b');
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit)?;
    Some(digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))? >> 20)
}

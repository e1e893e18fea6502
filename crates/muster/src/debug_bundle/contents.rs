//! What a debug bundle reads, and what it takes out of the answers.
//!
//! It reads lists only. A whole job, allocation, node or volume, any variable and anything under `acl` may hold a
//! secret, and is never asked for.

use serde_json::Value;

/// Read once. Each is a path under `/v1/`.
pub(super) const CLUSTER: [&str; 7] = [
    "agent/self",
    "agent/members",
    "operator/raft/configuration",
    "operator/scheduler/configuration",
    "operator/autopilot/configuration",
    "namespaces",
    "node/pools",
];

/// Read at each interval.
pub(super) const STATE: [&str; 13] = [
    "agent/health",
    "operator/autopilot/health",
    "status/leader",
    "metrics",
    "jobs",
    "allocations",
    "evaluations",
    "deployments",
    "nodes",
    "queues",
    "quarantines",
    "plugins",
    "hpc",
];

/// Keys under which lists have users' own text or a task's output.
const WITHHELD: [&str; 4] = ["Meta", "StderrTail", "Parameters", "Secrets"];
/// What is kept of a task's event. Its messages may quote the task's command, image or artifact address.
const OF_EVENTS: [&str; 5] = ["Type", "Time", "ExitCode", "Signal", "FailsTask"];
/// What is kept of an agent's configuration.
const OF_CONFIG: [&str; 7] = [
    "NodeName",
    "Region",
    "Datacenter",
    "DevMode",
    "LogLevel",
    "Ports",
    "Version",
];

pub(super) fn remove_secrets(value: &mut Value) {
    let keep_only = |value: &mut Value, keys: &[&str]| {
        if let Some(object) = value.as_object_mut() {
            object.retain(|key, _| keys.contains(&key.as_str()));
        }
    };
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_secrets),
        Value::Object(object) => {
            object.retain(|key, _| !WITHHELD.contains(&key.as_str()));
            for (key, value) in object {
                match (key.as_str(), &mut *value) {
                    ("Events", Value::Array(events)) => {
                        events
                            .iter_mut()
                            .for_each(|event| keep_only(event, &OF_EVENTS));
                    }
                    // A task or a group may have this name too.
                    ("config", config) if config.get("NodeName").is_some() => {
                        keep_only(config, &OF_CONFIG)
                    }
                    // Its status may quote a pod's image.
                    ("BatchJob", Value::Object(job)) => drop(job.remove("Status")),
                    _ => {}
                }
                remove_secrets(value);
            }
        }
        _ => {}
    }
}

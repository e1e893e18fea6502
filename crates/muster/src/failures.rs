//! Says why allocations could not be placed.

use std::collections::BTreeMap;

use console::Style;
use muster_api::view::Metrics;

use crate::output::say_in;
use crate::output::units::counted;

pub(crate) fn print(failed_groups: &BTreeMap<String, Metrics>, indent: &str) {
    let yellow = Style::new().yellow();
    for (group, metrics) in failed_groups {
        let count = counted(metrics.coalesced_failures as usize + 1, "allocation");
        say_in(
            &yellow,
            &format!("{indent}Task Group {group:?} (failed to place {count}):"),
        );
        for reason in reasons(metrics) {
            say_in(&yellow, &format!("{indent}  * {reason}"));
        }
    }
}

fn reasons(metrics: &Metrics) -> Vec<String> {
    if let Some(held) = &metrics.quota_exhausted {
        return held.iter().map(|why| format!("Held back: {why}")).collect();
    }
    let mut reasons = Vec::new();
    if metrics.nodes_evaluated == 0 {
        reasons.push("No nodes were eligible for evaluation".to_owned());
    }
    for (datacenter, _) in metrics
        .nodes_available
        .iter()
        .filter(|(_, nodes)| **nodes == 0)
    {
        reasons.push(format!(
            "No nodes are available in datacenter {datacenter:?}"
        ));
    }
    for (what, counts) in [
        ("Class", &metrics.class_filtered),
        ("Constraint", &metrics.constraint_filtered),
    ] {
        let reason = |(name, nodes)| format!("{what} {name:?}: {nodes} nodes excluded by filter");
        reasons.extend(counts.iter().map(reason));
    }
    if metrics.nodes_exhausted > 0 {
        reasons.push(format!(
            "Resources exhausted on {} nodes",
            metrics.nodes_exhausted
        ));
    }
    for (what, counts) in [
        ("Class", &metrics.class_exhausted),
        ("Dimension", &metrics.dimension_exhausted),
    ] {
        let reason = |(name, nodes)| format!("{what} {name:?} exhausted on {nodes} nodes");
        reasons.extend(counts.iter().map(reason));
    }
    reasons
}

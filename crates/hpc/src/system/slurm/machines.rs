//! What `sinfo` says about nodes and partitions.

use std::collections::BTreeMap;

use muster_model::inventory::{Machine, Size};

use super::{format_of, hosts, records};
use crate::shell::CommandError;
use crate::system::{Sample, mentions};

const FIELDS: [&str; 9] = [
    "NodeList",
    "Partition",
    "StateComplete",
    "CPUsState",
    "Memory",
    "AllocMem",
    "Gres",
    "GresUsed",
    "Reason",
];
/// A node that is only powered down comes back for a job.
const OUT_OF_SERVICE: [&str; 7] = [
    "drain",
    "fail",
    "maint",
    "future",
    "inval",
    "not_responding",
    "unknown",
];

pub(super) fn sinfo(divider: &str) -> String {
    format!("sinfo -h -a -N -O {}", format_of(&FIELDS, divider))
}

/// A node has one line for each of its partitions.
pub(super) fn read(text: &str, divider: &str) -> Result<Sample, CommandError> {
    let (mut sample, mut machines) = (Sample::default(), BTreeMap::new());
    for fields in records::<{ FIELDS.len() }>(text, divider)? {
        let (name, mut partition) = (fields[0], fields[1]);
        if let Some(default) = partition.strip_suffix('*') {
            partition = default;
            sample.default_partition = Some(default.into());
        }
        if !name.is_empty() && !partition.is_empty() {
            sample.partitions.insert(partition.into());
            let machine = machines.entry(name).or_insert_with(|| machine(fields));
            machine.partitions.push(partition.into());
        }
    }
    sample.machines = machines.into_values().collect();
    Ok(sample)
}

fn number(text: Option<&str>) -> u64 {
    let number = text.and_then(|it| it.trim_end_matches('+').parse::<u32>().ok());
    number.unwrap_or(0).into()
}

fn machine(fields: [&str; FIELDS.len()]) -> Machine {
    let [
        name,
        _,
        state,
        cpus,
        memory,
        used_memory,
        gres,
        used_gres,
        reason,
    ] = fields;
    let (all, used) = (gpus(gres), gpus(used_gres));
    // Allocated, idle, other and total.
    let cpus = |position| number(cpus.split('/').nth(position));
    let kinds: Vec<_> = all
        .iter()
        .map(|it| it.kind)
        .filter(|it| !it.is_empty())
        .collect();
    let busy = used.iter().flat_map(|it| hosts::numbers(it.indexes));
    Machine {
        name: name.into(),
        partitions: Vec::new(),
        state: state.into(),
        reason: reason.into(),
        in_service: !state.starts_with("down") && !mentions(state, &OUT_OF_SERVICE),
        total: Size {
            cpus: cpus(3),
            memory_mb: number(Some(memory)),
            gpus: all.iter().map(|it| it.count).sum(),
        },
        used: Size {
            cpus: cpus(0),
            memory_mb: number(Some(used_memory)),
            gpus: used.iter().map(|it| it.count).sum(),
        },
        gpu_type: kinds.join(","),
        busy_gpus: busy.filter_map(|index| index.parse().ok()).collect(),
    }
}

struct Gpus<'a> {
    kind: &'a str,
    count: u64,
    indexes: &'a str,
}

/// Such as `gpu:2`, `gpu:a100:4(S:0-1),mps:400` or `gpu:(null):1(IDX:0,2)`.
fn gpus(gres: &str) -> Vec<Gpus<'_>> {
    let each = hosts::parts(gres).filter_map(|part| {
        let part = part.strip_prefix("gpu:")?;
        let part = part.strip_prefix("(null):").unwrap_or(part);
        let (amount, note) = part.split_once('(').unwrap_or((part, ""));
        let (kind, count) = amount.rsplit_once(':').unwrap_or(("", amount));
        Some(Gpus {
            kind,
            count: number(Some(count)),
            indexes: (note.strip_prefix("IDX:").unwrap_or_default()).trim_end_matches(')'),
        })
    });
    each.collect()
}

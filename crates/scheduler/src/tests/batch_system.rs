//! The commands of scenarios that stand for a batch system's dispatcher.

use std::sync::Arc;

use muster_model::allocation::StopReason;
use muster_model::dispatch::{BatchPartition, BatchSystem};
use muster_model::inventory::Size;
use muster_model::node::Fingerprint;
use muster_model::resources::Resource;
use muster_state::{Command, DispatchCommand, DispatchUpdate, Stop};

use super::cluster::Cluster;
use super::script::{Words, fingerprint};

/// A system with one partition, which is named like it.
pub(super) fn partition(name: &str, words: &Words) -> DispatchCommand {
    let number = |key, default| words.text(key, default).parse::<u32>().unwrap();
    let (cpus, gpus) = (number("cpus", "4"), number("gpus", "0"));
    let limit = |count: u32| match words.has("capped") {
        true => i64::from(count) * 1000,
        false => 1 << 40,
    };
    let pools = [name, words.text("virtual", name)].map(str::to_owned);
    let partition = Fingerprint {
        pool: name.to_owned(),
        datacenter: name.to_owned(),
        drivers: Default::default(),
        total: [
            (Resource::VCORE, limit(cpus)),
            (Resource::GPU, limit(gpus)),
            (Resource::CPU, 1 << 40),
            (Resource::MEMORY, 1 << 40),
        ]
        .into_iter()
        .collect(),
        partition: Some(Box::new(BatchPartition {
            system: name.to_owned(),
            pools: pools.clone().into(),
            capacity: Size {
                cpus: cpus.into(),
                memory_mb: 100_000,
                gpus: gpus.into(),
            },
        })),
        ..fingerprint(name, &Words::default())
    };
    DispatchCommand::Announce {
        system: BatchSystem {
            name: name.to_owned(),
            pools: pools.map(|pool| (pool, String::new())).into(),
            ..BatchSystem::default()
        },
        partitions: vec![Arc::new(partition)],
    }
}

impl Cluster {
    pub(super) fn interruption(&self, allocations: &str, how: &str) -> Command {
        let reason = match how {
            "preempted" => StopReason::Displaced,
            "cancelled" => StopReason::Cancelled,
            "lost" => StopReason::Lost,
            "withdrawn" => StopReason::Overflowed,
            _ => panic!("no interruption {how:?}"),
        };
        let live = self
            .select(allocations)
            .into_iter()
            .filter(|it| it.is_live());
        Command::Dispatch(Box::new(DispatchCommand::Update(DispatchUpdate {
            stops: live.map(|it| Stop::new(it.id(), reason)).collect(),
            ..DispatchUpdate::default()
        })))
    }
}

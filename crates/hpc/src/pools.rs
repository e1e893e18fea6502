//! From a sample of the cluster and its configuration to pools.

use muster_model::inventory::{BatchPool, Inventory, OtherJob, SlotKind};
use muster_model::time::Timestamp;

use crate::config::{Config, Defaults};
use crate::system::{Row, Sample, Stage};

/// A pool's name has fewer characters to choose from than a partition's.
fn pool_name(config: &Config, partition: &str) -> String {
    let is_foreign = |each: char| !each.is_ascii_alphanumeric() && !"-_".contains(each);
    format!("{}-{}", config.name, partition.replace(is_foreign, "_"))
}

/// Global, then the partition's, then the virtual pool's.
pub(crate) fn defaults(config: &Config, pool: &BatchPool) -> Defaults {
    let of_partition = config
        .partitions
        .get(&pool.partition)
        .map(|it| &it.defaults);
    let of_pool = config.virtual_pools.get(&pool.name).map(|it| &it.defaults);
    (of_partition.into_iter().chain(of_pool)).fold(config.defaults.clone(), Defaults::overlaid)
}

/// Also gives what the configuration names, and the cluster does not have.
pub(crate) fn inventory(
    config: &Config,
    sample: Sample,
    now: Timestamp,
) -> (Inventory, Vec<String>) {
    let (title, mut faults) = (crate::system::of(config.kind).title(), Vec::new());
    let mut inventory = Inventory {
        sampled: now,
        machines: sample.machines,
        ..Inventory::default()
    };
    for partition in &sample.partitions {
        let set = config
            .partitions
            .get(partition)
            .cloned()
            .unwrap_or_default();
        let has_gpus = inventory.machines_in(partition).any(|it| it.total.gpus > 0);
        let sampled_kind = if has_gpus {
            SlotKind::Cuda
        } else {
            SlotKind::Cpu
        };
        let name = pool_name(config, partition);
        if inventory.pool(&name).is_some() {
            faults.push(format!("two partitions would be the pool {name:?}"));
            continue;
        }
        inventory.pools.push(BatchPool {
            name,
            partition: partition.clone(),
            description: (set.description).unwrap_or_else(|| format!("{partition} in {title}")),
            is_virtual: false,
            slot_kind: set.slot_kind.unwrap_or(sampled_kind),
            capacity: set.capacity,
        });
    }
    let missing = config
        .partitions
        .keys()
        .filter(|it| !sample.partitions.contains(*it));
    faults.extend(missing.map(|name| format!("{title} has no partition {name:?}")));
    choose_defaults(&mut inventory, sample.default_partition.as_deref());
    for (name, pool) in &config.virtual_pools {
        let real = inventory
            .pools
            .iter()
            .find(|it| it.partition == pool.partition);
        match real.cloned() {
            _ if inventory.pool(name).is_some() => {
                faults.push(format!("pool {name:?} has the name of a partition's pool"));
            }
            Some(real) => inventory.pools.push(BatchPool {
                name: name.clone(),
                description: pool.description.clone().unwrap_or(real.description),
                is_virtual: true,
                ..real
            }),
            None => faults.push(format!(
                "pool {name:?}: {title} has no partition {:?}",
                pool.partition
            )),
        }
    }
    for (key, given, chosen) in [
        (
            "compute_pool",
            &config.compute_pool,
            &mut inventory.compute_pool,
        ),
        (
            "auxiliary_pool",
            &config.auxiliary_pool,
            &mut inventory.auxiliary_pool,
        ),
    ] {
        match given {
            Some(name) if inventory.pools.iter().any(|it| it.name == *name) => {
                chosen.clone_from(name)
            }
            Some(name) => faults.push(format!("{key}: there is no pool {name:?}")),
            None => {}
        }
    }
    (inventory, faults)
}

/// What has to do for a pool until there is a sample: its partition, without nodes.
pub(crate) fn assumed(config: &Config, pool: &str) -> Inventory {
    let of_virtual = config
        .virtual_pools
        .get(pool)
        .map(|it| it.partition.as_str());
    let mut configured = config.partitions.keys().map(String::as_str);
    let partition = (of_virtual.or_else(|| configured.find(|it| pool_name(config, it) == pool)))
        .or_else(|| pool.strip_prefix(&config.name)?.strip_prefix('-'));
    let sample = Sample {
        partitions: partition.into_iter().map(String::from).collect(),
        ..Sample::default()
    };
    inventory(config, sample, Timestamp(0)).0
}

fn choose_defaults(inventory: &mut Inventory, default_partition: Option<&str>) {
    let mut pools: Vec<_> = inventory.pools.iter().collect();
    pools.sort_by_key(|pool| Some(pool.partition.as_str()) != default_partition);
    let with_gpus = pools.iter().find(|pool| pool.slot_kind != SlotKind::Cpu);
    let name = |pool: Option<&&BatchPool>| pool.map(|it| it.name.clone()).unwrap_or_default();
    (inventory.compute_pool, inventory.auxiliary_pool) =
        (name(with_gpus.or(pools.first())), name(pools.first()));
}

pub(crate) fn other_jobs<'a>(
    config: &Config,
    inventory: &Inventory,
    rows: impl Iterator<Item = &'a Row>,
) -> Vec<OtherJob> {
    let job = |row: &Row| {
        // A job that waits may name several.
        let pool = pool_name(config, row.partition.split(',').next().unwrap_or_default());
        let kind = inventory
            .pool(&pool)
            .map(|it| it.slot_kind)
            .unwrap_or_default();
        OtherJob {
            id: row.id.clone(),
            name: row.name.replace(char::is_control, " "),
            user: row.user.clone(),
            pool,
            state: row.state.clone(),
            queued: row.stage == Stage::Queued,
            submit_time: row.submitted,
            slots: kind.slots_in(&row.size),
        }
    };
    let live = rows.filter(|row| !row.has_ended());
    live.map(job).collect()
}

#[cfg(test)]
mod tests {
    use muster_model::inventory::Machine;

    use super::*;
    use crate::config::Kind;

    fn sampled(config: &Config, default: &str) -> (Inventory, Vec<String>) {
        let mut machine = Machine {
            partitions: vec!["gpu.a100".into()],
            ..Machine::default()
        };
        machine.total.gpus = 4;
        let sample = Sample {
            partitions: ["cpu", "gpu.a100", "long"].map(String::from).into(),
            default_partition: Some(default.into()),
            machines: vec![machine],
        };
        inventory(config, sample, Timestamp(0))
    }

    #[test]
    fn the_default_pools_follow_the_default_partition_and_the_gpus() {
        let mut config = Config::new(Kind::Slurm, "hpc");
        let defaults = |config: &Config, default| {
            let (inventory, _) = sampled(config, default);
            [inventory.compute_pool, inventory.auxiliary_pool]
        };
        assert_eq!(defaults(&config, "long"), ["hpc-gpu_a100", "hpc-long"]);
        assert_eq!(defaults(&config, "gpu.a100"), ["hpc-gpu_a100"; 2]);
        assert_eq!(defaults(&config, "hidden"), ["hpc-gpu_a100", "hpc-cpu"]);
        config.compute_pool = Some("hpc-cpu".into());
        assert_eq!(defaults(&config, "long"), ["hpc-cpu", "hpc-long"]);
    }

    #[test]
    fn defaults_merge_from_far_to_near_and_what_is_missing_is_named() {
        let mut config = Config::new(Kind::Slurm, "hpc");
        let saying = |text: &str| Defaults {
            options: vec![text.into()],
            project: Some(text.into()),
            ..Defaults::default()
        };
        config.defaults = saying("global");
        config.partitions.entry("cpu".into()).or_default().defaults = saying("partition");
        config.partitions.entry("typo".into()).or_default();
        config.auxiliary_pool = Some("lost".into());
        for (name, partition) in [("quick", "cpu"), ("lost", "gone")] {
            let pool = config.virtual_pools.entry(name.into()).or_default();
            (pool.partition, pool.defaults) = (partition.into(), saying("pool"));
        }
        let (inventory, faults) = sampled(&config, "cpu");
        let merged = defaults(&config, inventory.pool("quick").unwrap());
        assert_eq!(merged.options, ["global", "partition", "pool"]);
        assert_eq!(merged.project.unwrap(), "pool");
        let expected = [
            "Slurm has no partition \"typo\"",
            "pool \"lost\": Slurm has no partition \"gone\"",
            "auxiliary_pool: there is no pool \"lost\"",
        ];
        assert_eq!(faults, expected);
    }
}

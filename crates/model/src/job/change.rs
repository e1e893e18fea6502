//! What a new version of a job changes. Both versions must be canonical.

use std::collections::BTreeMap;

use super::schema::Block;
use super::{Job, Network, Port, Task, TaskGroup, TaskResources};

impl Job {
    /// Whether the two differ only in what the server records: status, version, times and indexes.
    /// A stopped job differs from a running one.
    pub fn same_spec(&self, other: &Self) -> bool {
        self.equal_but_for_status(other)
    }

    /// The `meta` that a task sees: its own over its group's over the job's.
    pub fn meta_for<'a>(
        &'a self,
        group: &'a TaskGroup,
        task: &'a Task,
    ) -> BTreeMap<&'a str, &'a str> {
        [&self.meta, &group.meta, &task.meta]
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect()
    }
}

impl TaskGroup {
    /// Whether allocations of `old_group` must be replaced, rather than updated in place, to become
    /// this group of `new_job`.
    pub fn needs_replacement(&self, old_job: &Job, old_group: &Self, new_job: &Job) -> bool {
        let task_carries_on = |task: &Task| {
            old_group.task(&task.name).is_some_and(|old| {
                task.runs_like(old)
                    && new_job.meta_for(self, task) == old_job.meta_for(old_group, old)
            })
        };
        !(self.tasks.len() == old_group.tasks.len()
            && self.ephemeral_disk == old_group.ephemeral_disk
            && self.volumes == old_group.volumes
            && self.consul == old_group.consul
            && same_networks(&self.networks, &old_group.networks)
            && self.tasks.iter().all(task_carries_on))
    }
}

impl Task {
    fn runs_like(&self, old: &Self) -> bool {
        self.driver == old.driver
            && self.user == old.user
            && self.config == old.config
            && self.env == old.env
            // A lifecycle decides which tasks run together, and so the size of the allocation.
            && self.lifecycle == old.lifecycle
            && self.artifacts == old.artifacts
            && self.templates == old.templates
            && self.secrets == old.secrets
            && self.vault == old.vault
            && self.consul == old.consul
            && self.volume_mounts == old.volume_mounts
            && self.default_identity == old.default_identity
            && self.identities == old.identities
            && self.logs().disabled() == old.logs().disabled()
            && self.restart().render_templates() == old.restart().render_templates()
            && self.resources().same_size(old.resources())
    }
}

impl TaskResources {
    fn same_size(&self, old: &Self) -> bool {
        self.cpu == old.cpu
            && self.cores == old.cores
            && self.memory_mb == old.memory_mb
            && self.memory_max_mb == old.memory_max_mb
            && self.secrets_mb == old.secrets_mb
            && self.devices == old.devices
            && self.numa == old.numa
            && same_networks(&self.networks, &old.networks)
    }
}

/// The order of ports does not matter.
fn same_networks(new: &[Network], old: &[Network]) -> bool {
    fn by_label(ports: &[Port]) -> BTreeMap<&str, &Port> {
        ports.iter().map(|port| (&*port.label, port)).collect()
    }
    new.len() == old.len()
        && new.iter().zip(old).all(|(new, old)| {
            new.mode == old.mode
                && new.mbits == old.mbits
                && new.hostname == old.hostname
                && new.dns == old.dns
                && new.cni == old.cni
                && by_label(&new.static_ports) == by_label(&old.static_ports)
                && by_label(&new.dynamic_ports) == by_label(&old.dynamic_ports)
        })
}

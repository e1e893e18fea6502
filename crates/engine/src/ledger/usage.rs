//! One node's runs, and the ports, cores and devices that are taken there.

use std::sync::Arc;

use muster_model::job::WHOLE_DEVICE;
use muster_model::node::Fingerprint;
use muster_model::resources::{GPU_KIND, Grant};

use super::Run;

#[derive(Clone, Default)]
pub(crate) struct NodeUsage {
    pub(super) runs: Vec<Run>,
    /// Those of the room that is held for runs to come.
    held_grants: Vec<Arc<Grant>>,
    ports_taken: usize,
    /// The thousandths that are taken of each device, numbered through all the node's groups.
    devices_taken: Vec<i32>,
    /// The numbers of its healthy GPUs.
    gpus: Vec<usize>,
}

impl NodeUsage {
    /// The ports, cores and devices that are taken.
    pub(crate) fn grants(&self) -> impl Iterator<Item = &Grant> {
        let present = self.runs.iter().filter(|run| !run.is_lifted);
        let of_runs = present.filter_map(|run| run.grant.as_deref());
        of_runs.chain(self.held_grants.iter().map(|grant| &**grant))
    }

    pub(crate) fn ports_taken(&self) -> usize {
        self.ports_taken
    }

    /// In thousandths.
    pub(crate) fn device_free(&self, number: usize) -> u16 {
        let free = i32::from(WHOLE_DEVICE) - self.devices_taken[number];
        free.try_into().unwrap_or(0)
    }

    pub(crate) fn gpus(&self) -> &[usize] {
        &self.gpus
    }

    /// How much is free of each healthy GPU, in thousandths.
    pub(crate) fn free_gpus(&self) -> impl Iterator<Item = u16> {
        self.gpus.iter().map(|number| self.device_free(*number))
    }

    /// For a node whose devices may have changed.
    pub(super) fn number_devices(&mut self, node: &Fingerprint) {
        let devices = node.devices.iter().flat_map(|group| {
            let is_gpu = group.model.kind == GPU_KIND;
            (group.instances.iter()).map(move |device| is_gpu && device.healthy)
        });
        let is_healthy_gpu: Vec<_> = devices.collect();
        let numbers = 0..is_healthy_gpu.len();
        (self.devices_taken, self.ports_taken) = (vec![0; numbers.len()], 0);
        self.gpus = numbers.filter(|number| is_healthy_gpu[*number]).collect();
        let grants = self.runs.iter().filter_map(|run| run.grant.clone());
        for grant in grants.collect::<Vec<_>>() {
            self.count_grant(node, &grant, 1);
        }
    }

    /// Counts a grant in, with a `sign` of 1, or out, with -1.
    pub(super) fn count_grant(&mut self, node: &Fingerprint, grant: &Grant, sign: i8) {
        let ports = grant.ports.len().cast_signed() * isize::from(sign);
        self.ports_taken = self.ports_taken.saturating_add_signed(ports);
        for granted in &grant.devices {
            let is_granted = node.devices.iter().flat_map(|group| {
                let is_model = group.model == granted.model;
                (group.instances.iter())
                    .map(move |device| is_model && granted.instances.contains(&device.id))
            });
            for (taken, is_granted) in self.devices_taken.iter_mut().zip(is_granted) {
                *taken += i32::from(is_granted) * i32::from(granted.share()) * i32::from(sign);
            }
        }
    }

    /// The same for a grant that no run has.
    pub(super) fn count_held_grant(&mut self, node: &Fingerprint, grant: &Arc<Grant>, sign: i8) {
        self.count_grant(node, grant, sign);
        let mut held = self.held_grants.iter();
        if sign > 0 {
            self.held_grants.push(grant.clone());
        } else if let Some(position) = held.rposition(|other| Arc::ptr_eq(other, grant)) {
            self.held_grants.swap_remove(position);
        }
    }
}

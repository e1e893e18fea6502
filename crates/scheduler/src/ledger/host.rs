//! The particular things that are taken on one node.

use std::sync::Arc;

use muster_model::job::WHOLE_DEVICE;
use muster_model::node::Fingerprint;
use muster_model::resources::{GPU_KIND, Grant};

use super::Run;

#[derive(Default)]
pub(crate) struct Host {
    pub(super) runs: Vec<Run>,
    /// Those of the seats that are occupied.
    pub(super) seated: Vec<Arc<Grant>>,
    ports_held: usize,
    /// The thousandths that are taken of each device, numbered through all the node's groups.
    devices_held: Vec<i32>,
    /// The numbers of its healthy GPUs.
    gpus: Vec<usize>,
}

impl Host {
    /// The ports, cores and devices that are taken.
    pub(crate) fn grants(&self) -> impl Iterator<Item = &Grant> {
        let present = self.runs.iter().filter(|run| !run.lifted);
        let of_runs = present.filter_map(|run| run.grant.as_deref());
        of_runs.chain(self.seated.iter().map(|grant| &**grant))
    }

    pub(crate) fn ports_held(&self) -> usize {
        self.ports_held
    }

    /// In thousandths.
    pub(crate) fn device_free(&self, number: usize) -> u16 {
        let free = i32::from(WHOLE_DEVICE) - self.devices_held[number];
        free.try_into().unwrap_or(0)
    }

    pub(crate) fn gpus(&self) -> &[usize] {
        &self.gpus
    }

    /// Numbers the devices anew, for they may have changed.
    pub(super) fn describe(&mut self, node: &Fingerprint) {
        let devices = node.devices.iter().flat_map(|group| {
            let is_gpu = group.model.kind == GPU_KIND;
            group.instances.iter().map(move |it| is_gpu && it.healthy)
        });
        let devices: Vec<_> = devices.collect();
        self.gpus = (0..devices.len()).filter(|it| devices[*it]).collect();
        (self.devices_held, self.ports_held) = (vec![0; devices.len()], 0);
        let grants: Vec<_> = self.runs.iter().filter_map(|it| it.grant.clone()).collect();
        grants.iter().for_each(|grant| self.hold(node, grant, 1));
    }

    /// Counts a grant in, with a `sign` of 1, or out, with -1.
    pub(super) fn hold(&mut self, node: &Fingerprint, grant: &Grant, sign: i8) {
        let ports = grant.ports.len().cast_signed() * isize::from(sign);
        self.ports_held = self.ports_held.saturating_add_signed(ports);
        for granted in &grant.devices {
            let devices = node.devices.iter().flat_map(|group| {
                let is_model = group.model == granted.model;
                (group.instances.iter())
                    .map(move |it| is_model && granted.instances.contains(&it.id))
            });
            for (held, _) in self.devices_held.iter_mut().zip(devices).filter(|it| it.1) {
                *held += i32::from(granted.share()) * i32::from(sign);
            }
        }
    }
}

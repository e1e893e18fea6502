//! The node's devices: NVIDIA's GPUs, and those that its configuration declares.

mod nvidia;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::job::{Task, TextMap};
use muster_model::node::{DeviceGroup, DeviceInstance};
use muster_model::resources::{DeviceGrant, DeviceModel};
use serde_json::Value;

use self::nvidia::Gpus;
use crate::config::Config;
use crate::plugins::DeclaredDevices;

#[derive(Debug, thiserror::Error)]
#[error("this node no longer has the device {0:?}")]
pub(crate) struct DeviceGone(String);

pub(crate) struct Devices {
    declared: BTreeMap<DeviceModel, DeclaredDevices>,
    gpus: Arc<Gpus>,
}

/// What a task needs in order to use the devices that it was given.
#[derive(Default)]
pub(crate) struct Access {
    pub(crate) variables: TextMap,
    pub(crate) files: Vec<PathBuf>,
    /// A container engine takes GPUs by id, and adds the driver's libraries itself.
    pub(crate) gpu_ids: Vec<String>,
    pub(crate) gpu_files: Vec<PathBuf>,
}

impl Devices {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            declared: config.plugins.devices.clone(),
            gpus: Arc::new(Gpus::new(config.plugins.nvidia.clone())),
        }
    }

    pub(crate) async fn survey(&self) -> Vec<DeviceGroup> {
        let declared = self.declared.iter().map(|(model, devices)| DeviceGroup {
            model: model.clone(),
            attributes: devices.attributes.clone(),
            instances: (devices.instances.iter())
                .map(|(id, file)| DeviceInstance {
                    id: id.clone(),
                    healthy: file.is_empty() || Path::new(file).exists(),
                })
                .collect(),
        });
        let gpus = self.gpus.clone();
        let found = tokio::task::spawn_blocking(move || gpus.survey()).await;
        let found = found.unwrap_or_default().into_iter();
        declared
            .chain(found.filter(|group| !self.declared.contains_key(&group.model)))
            .collect()
    }

    pub(crate) fn access(
        &self,
        allocation: &Allocation,
        task: &Task,
    ) -> Result<Access, DeviceGone> {
        let mut access = Access::default();
        let mut add = |variable: &str, id: &str| {
            let ids = access.variables.entry(variable.into()).or_default();
            *ids = if ids.is_empty() {
                id.into()
            } else {
                format!("{ids},{id}")
            };
        };
        for grant in grants(allocation, &task.name) {
            for id in &grant.instances {
                let gone = || DeviceGone(id.clone());
                if let Some(declared) = self.declared.get(&grant.model) {
                    let file = declared.instances.get(id).ok_or_else(gone)?;
                    access.files.extend((!file.is_empty()).then(|| file.into()));
                    declared.variable.iter().for_each(|name| add(name, id));
                } else {
                    access
                        .gpu_files
                        .extend(self.gpus.files(id).ok_or_else(gone)?);
                    access.gpu_ids.push(id.clone());
                    nvidia::VARIABLES.iter().for_each(|name| add(name, id));
                }
            }
        }
        access.gpu_files.sort();
        access.gpu_files.dedup();
        Ok(access)
    }

    /// How busy the `wanted` instances are, in Nomad's form. This may block.
    pub(crate) fn statistics(&self, wanted: impl Fn(&str) -> bool) -> Vec<Value> {
        self.gpus.statistics(wanted)
    }
}

pub(crate) fn grants<'a>(
    allocation: &'a Allocation,
    task: &'a str,
) -> impl Iterator<Item = &'a DeviceGrant> {
    let all = allocation.grant().devices.iter();
    all.filter(move |grant| grant.task == task)
}

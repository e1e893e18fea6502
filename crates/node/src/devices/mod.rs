//! The node's devices: NVIDIA's GPUs, and those that its configuration declares.

mod nvidia;
mod xid;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::job::{Task, TextMap};
use muster_model::node::{DeviceGroup, DeviceInstance};
use muster_model::resources::{DeviceGrant, DeviceModel};
use serde_json::Value;

pub(crate) use self::nvidia::GpuLoad;

use self::nvidia::Gpus;
use crate::config::Config;
use crate::plugins::DeclaredDevices;

#[derive(Debug, thiserror::Error)]
#[error("this node no longer has the device {0:?}")]
pub(crate) struct DeviceGone(String);

pub(crate) struct Devices {
    declared: BTreeMap<DeviceModel, DeclaredDevices>,
    gpus: Arc<Gpus>,
    errors: Arc<xid::Errors>,
}

/// What a task needs in order to use the devices that it was given.
#[derive(Default)]
pub(crate) struct Access {
    pub(crate) variables: TextMap,
    pub(crate) files: Vec<PathBuf>,
    /// A container engine takes GPUs by id, and adds the driver's libraries itself.
    pub(crate) gpu_ids: Vec<String>,
    pub(crate) gpu_files: Vec<PathBuf>,
    /// Those of the devices that it was not given.
    pub(crate) files_of_others: Vec<PathBuf>,
}

impl Devices {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            declared: config.plugins.devices.clone(),
            gpus: Arc::new(Gpus::new(config.plugins.nvidia.clone())),
            errors: Arc::default(),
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
        if found.len() > 0 {
            self.errors.watch(&self.gpus);
        }
        declared
            .chain(found.filter(|group| !self.declared.contains_key(&group.model)))
            .collect()
    }

    /// By device id.
    pub(crate) fn recent_errors(&self) -> Vec<(String, String)> {
        self.errors.recent()
    }

    /// `hides_others` says that the task cannot open other GPUs, so that CUDA counts its own from 0.
    pub(crate) fn access(
        &self,
        allocation: &Allocation,
        task: &Task,
        hides_others: bool,
    ) -> Result<Access, DeviceGone> {
        let (mut access, mut lists) = (Access::default(), BTreeMap::<&str, Vec<String>>::new());
        let (gpus, mut own_gpus) = (self.gpus.handles(), Vec::new());
        for grant in grants(allocation, &task.name) {
            for id in &grant.instances {
                let gone = || DeviceGone(id.clone());
                if let Some(declared) = self.declared.get(&grant.model) {
                    let file = declared.instances.get(id).ok_or_else(gone)?;
                    access.files.extend((!file.is_empty()).then(|| file.into()));
                    declared
                        .variable
                        .iter()
                        .for_each(|name| lists.entry(name).or_default().push(id.clone()));
                } else {
                    own_gpus.push(gpus.iter().find(|gpu| gpu.id == *id).ok_or_else(gone)?);
                }
            }
        }
        for (name, values) in nvidia::variables(&own_gpus, hides_others) {
            lists.entry(name).or_default().extend(values);
        }
        // For `srun`, which has to keep these to their node and divide them among its tasks.
        let own: Vec<_> = lists
            .keys()
            .filter(|name| !name.starts_with("CUDA_") && !name.starts_with("NVIDIA_"))
            .map(|name| (*name).to_owned())
            .collect();
        lists.extend(
            (task.slurm_variables && !own.is_empty()).then_some(("MUSTER_DEVICE_VARIABLES", own)),
        );
        access.gpu_ids = own_gpus.iter().map(|gpu| gpu.id.clone()).collect();
        access.gpu_files = own_gpus
            .iter()
            .flat_map(|gpu| gpu.files.iter().cloned())
            .collect();
        access.gpu_files.sort();
        access.gpu_files.dedup();
        access.variables = lists
            .into_iter()
            .map(|(name, values)| (name.into(), values.join(",")))
            .collect();

        // A job file that names GPUs itself manages them itself. Other vendors' libraries obey this variable too.
        let names_gpus = !task.verbatim
            && nvidia::VARIABLES
                .iter()
                .any(|name| task.env.contains_key(*name));
        if !names_gpus && grants(allocation, &task.name).all(|grant| grant.model.kind != "gpu") {
            access
                .variables
                .entry(nvidia::VARIABLES[0].into())
                .or_default();
        }
        let declared = self
            .declared
            .values()
            .flat_map(|devices| devices.instances.values());
        let all = (declared.map(PathBuf::from)).chain(self.gpus.files());
        let is_others =
            |file: &PathBuf| !access.files.contains(file) && !access.gpu_files.contains(file);
        access.files_of_others = all.filter(is_others).collect();
        Ok(access)
    }

    /// This may block.
    pub(crate) fn gpu_loads(&self) -> Vec<GpuLoad> {
        self.gpus.loads()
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

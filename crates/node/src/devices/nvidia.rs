//! NVIDIA's GPUs, through its management library, which is loaded if it is installed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use muster_model::node::{DeviceGroup, DeviceInstance};
use muster_model::resources::DeviceModel;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};
use serde_json::{Map, Value, json};

use crate::host::MIB;
use crate::{lock, now, plugins};

pub(super) const VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"];
/// What any use of a GPU goes through.
const SHARED_FILES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

pub(super) struct Gpus {
    settings: plugins::Nvidia,
    library: OnceLock<Box<Nvml>>,
    /// Every GPU seen so far, so that one which stops answering is reported as unhealthy.
    seen: Mutex<BTreeMap<String, DeviceGroup>>,
}

impl Gpus {
    pub(super) fn new(settings: plugins::Nvidia) -> Self {
        Self {
            settings,
            library: OnceLock::new(),
            seen: Mutex::default(),
        }
    }

    /// Tried until it works: the driver may be loaded after the agent has started.
    fn library(&self) -> Option<&Nvml> {
        if self.settings.enabled
            && self.library.get().is_none()
            && let Ok(library) = Nvml::init()
        {
            let _ = self.library.set(Box::new(library));
        }
        self.library.get().map(Box::as_ref)
    }

    /// Those that answer, each with its id and its model's name.
    fn present(&self) -> Vec<(String, String, Device<'_>)> {
        let Some(library) = self.library() else {
            return Vec::new();
        };
        let find = |index| {
            let gpu = library.device_by_index(index).ok()?;
            Some((gpu.uuid().ok()?, gpu.name().ok()?, gpu))
        };
        let all = (0..library.device_count().unwrap_or(0)).filter_map(find);
        all.filter(|(id, ..)| !self.settings.ignored_ids.contains(id))
            .collect()
    }

    pub(super) fn survey(&self) -> Vec<DeviceGroup> {
        let present = self.present();
        let mut seen = lock(&self.seen);
        for instance in seen.values_mut().flat_map(|group| &mut group.instances) {
            instance.healthy = present.iter().any(|(id, ..)| *id == instance.id);
        }
        for (id, name, gpu) in present {
            let group = seen.entry(name.clone()).or_insert_with(|| DeviceGroup {
                model: DeviceModel {
                    vendor: "nvidia".into(),
                    kind: "gpu".into(),
                    name,
                },
                attributes: attributes(&gpu),
                instances: Vec::new(),
            });
            if group.instances.iter().all(|each| each.id != id) {
                group.instances.push(DeviceInstance { id, healthy: true });
            }
        }
        seen.values().cloned().collect()
    }

    pub(super) fn files(&self, id: &str) -> Option<Vec<PathBuf>> {
        let (.., gpu) = self.present().into_iter().find(|(own, ..)| own == id)?;
        let own = gpu
            .minor_number()
            .ok()
            .map(|minor| format!("/dev/nvidia{minor}"));
        let all = SHARED_FILES
            .map(PathBuf::from)
            .into_iter()
            .chain(own.map(PathBuf::from));
        Some(all.filter(|path| path.exists()).collect())
    }

    pub(super) fn statistics(&self, wanted: impl Fn(&str) -> bool) -> Vec<Value> {
        let mut models = BTreeMap::<String, Map<String, Value>>::new();
        for (id, name, gpu) in self.present().into_iter().filter(|(id, ..)| wanted(id)) {
            models.entry(name).or_default().insert(id, readings(&gpu));
        }
        let describe = |(name, instances): (String, Map<String, Value>)| json!({"Vendor": "nvidia", "Type": "gpu", "Name": name, "InstanceStats": instances});
        models.into_iter().map(describe).collect()
    }
}

/// Under the names that Nomad's plugin gives them, which job files constrain on.
fn attributes(gpu: &Device<'_>) -> BTreeMap<String, String> {
    let clock = |kind| gpu.max_clock_info(kind).map(|mhz| format!("{mhz} MHz"));
    let all = [
        ("cores_clock", clock(Clock::Graphics)),
        ("driver_version", gpu.nvml().sys_driver_version()),
        (
            "memory",
            gpu.memory_info()
                .map(|memory| format!("{} MiB", memory.total / MIB)),
        ),
        ("memory_clock", clock(Clock::Memory)),
        (
            "power",
            gpu.power_management_limit()
                .map(|milliwatts| format!("{} W", milliwatts / 1000)),
        ),
    ];
    let known = all.into_iter();
    known
        .filter_map(|(name, value)| Some((name.into(), value.ok()?)))
        .collect()
}

fn readings(gpu: &Device<'_>) -> Value {
    let reading = |value: u32, unit| json!({"IntNumeratorVal": value, "Unit": unit});
    let memory = gpu.memory_info().ok().map(|memory| {
        let (used, total) = (memory.used / MIB, memory.total / MIB);
        json!({"IntNumeratorVal": used, "IntDenominatorVal": total, "Unit": "MiB"})
    });
    let (busy, heat) = (
        gpu.utilization_rates(),
        gpu.temperature(TemperatureSensor::Gpu),
    );
    let all = [
        (
            "GPU utilization",
            busy.ok().map(|rates| reading(rates.gpu, "%")),
        ),
        ("Memory state", memory.clone()),
        (
            "Power usage",
            gpu.power_usage()
                .ok()
                .map(|milliwatts| reading(milliwatts / 1000, "W")),
        ),
        (
            "Temperature",
            heat.ok().map(|degrees| reading(degrees, "C")),
        ),
    ];
    let known: Map<_, _> = (all.into_iter())
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .collect();
    json!({
        "Summary": memory, "Stats": {"Attributes": known},
        "Timestamp": jiff::Timestamp::from_nanosecond(now().0.into()).unwrap_or_default().to_string(),
    })
}

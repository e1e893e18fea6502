//! NVIDIA's GPUs, through its management library, which is loaded if it is installed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use muster_model::node::{DeviceGroup, DeviceInstance};
use muster_model::resources::DeviceModel;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};
use serde_json::{Map, Value, json};

use crate::host::{self, MIB};
use crate::{lock, now, plugins};

pub(super) const VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"];
/// What any use of a GPU goes through.
const SHARED_FILES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

/// What a GPU or a MIG instance is doing, as far as the driver says. Memory is in bytes.
#[derive(Clone)]
pub(crate) struct GpuLoad {
    pub(crate) id: String,
    pub(crate) model: String,
    /// From 0 to 1.
    pub(crate) busy: Option<f64>,
    pub(crate) memory: Option<f64>,
    pub(crate) memory_used: Option<f64>,
    pub(crate) watts: Option<f64>,
    pub(crate) celsius: Option<f64>,
}

pub(super) struct Gpus {
    settings: plugins::Nvidia,
    library: OnceLock<Box<Nvml>>,
    /// Every GPU seen so far, so that one which stops answering is reported as unhealthy.
    seen: Mutex<BTreeMap<String, DeviceGroup>>,
    handles: Mutex<Vec<Handle>>,
}

impl Gpus {
    pub(super) fn new(settings: plugins::Nvidia) -> Self {
        Self {
            settings,
            library: OnceLock::new(),
            seen: Mutex::default(),
            handles: Mutex::default(),
        }
    }

    /// Tried until it works: the driver may be loaded after the agent has started.
    pub(super) fn library(&self) -> Option<&Nvml> {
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
        let whole = (0..library.device_count().unwrap_or(0))
            .filter_map(|index| library.device_by_index(index).ok());
        let is_ignored = |gpu: &Device<'_>| {
            gpu.uuid()
                .is_ok_and(|id| self.settings.ignored_ids.contains(&id))
        };
        let all = whole.filter(|gpu| !is_ignored(gpu)).flat_map(instances_of);
        let named = all
            .filter(|gpu| !is_ignored(gpu))
            .filter_map(|gpu| Some((gpu.uuid().ok()?, gpu.name().ok()?, gpu)));
        named.collect()
    }

    pub(super) fn survey(&self) -> Vec<DeviceGroup> {
        let present = self.present();
        if !present.is_empty() && !Path::new(SHARED_FILES[1]).exists() {
            // CUDA's first user would do this, but a task that is shut in cannot.
            let _ = Command::new("nvidia-modprobe")
                .args(["--unified-memory", "--create-nvidia-device-file=0"])
                .output();
        }
        *lock(&self.handles) = present
            .iter()
            .map(|(id, _, gpu)| Handle::of(id, gpu))
            .collect();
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

    /// Of every GPU and instance, also those that are ignored or do not answer: CUDA would count them all the same.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        match self.library.get() {
            Some(_) => device_files("/dev".as_ref()),
            None => Vec::new(),
        }
    }

    /// As of the last survey.
    pub(super) fn handles(&self) -> Vec<Handle> {
        lock(&self.handles).clone()
    }

    pub(super) fn loads(&self) -> Vec<GpuLoad> {
        // Looking for the library is left to the surveys.
        if self.library.get().is_none() {
            return Vec::new();
        }
        let load = |(id, model, gpu): (String, String, Device<'_>)| {
            let memory = gpu.memory_info().ok();
            GpuLoad {
                id,
                model,
                busy: gpu
                    .utilization_rates()
                    .ok()
                    .map(|rates| f64::from(rates.gpu) / 100.0),
                memory: memory.as_ref().map(|memory| memory.total as f64),
                memory_used: memory.as_ref().map(|memory| memory.used as f64),
                watts: gpu
                    .power_usage()
                    .ok()
                    .map(|milliwatts| f64::from(milliwatts) / 1000.0),
                celsius: gpu.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            }
        };
        self.present().into_iter().map(load).collect()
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

fn device_files(dev: &Path) -> Vec<PathBuf> {
    let numbered = |directory: &Path, prefix: &'static str| {
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        entries.filter_map(move |entry| {
            (entry.file_name().to_str()?.strip_prefix(prefix)?)
                .parse::<u32>()
                .ok()?;
            Some(entry.path())
        })
    };
    numbered(dev, "nvidia")
        .chain(numbered(&dev.join("nvidia-caps"), "nvidia-cap"))
        .collect()
}

/// A GPU that is split by MIG offers its instances, and not itself.
pub(super) fn instances_of(gpu: Device<'_>) -> Vec<Device<'_>> {
    if !gpu.mig_mode().is_ok_and(|mode| mode.current != 0) {
        return vec![gpu];
    }
    let slots = 0..gpu.mig_device_count().unwrap_or(0);
    slots
        .filter_map(|slot| gpu.mig_device_by_index(slot).ok())
        .collect()
}

/// What a task needs to know of a GPU or a MIG instance.
#[derive(Clone)]
pub(super) struct Handle {
    pub(super) id: String,
    /// In the order of the PCI bus. An instance has none.
    index: Option<u32>,
    pub(super) files: Vec<PathBuf>,
}

impl Handle {
    fn of(id: &str, gpu: &Device<'_>) -> Self {
        let parent = gpu.mig_parent_device().ok();
        let minor = parent.as_ref().unwrap_or(gpu).minor_number().ok();
        let own = minor.map(|minor| format!("/dev/nvidia{minor}"));
        let of_instance = minor
            .filter(|_| parent.is_some())
            .and_then(|minor| capabilities(minor, gpu));
        let all = (SHARED_FILES.map(String::from).into_iter())
            .chain(own)
            .chain(of_instance.into_iter().flatten());
        Self {
            id: id.to_owned(),
            index: gpu.index().ok().filter(|_| parent.is_none()),
            files: all
                .map(PathBuf::from)
                .filter(|path| path.exists())
                .collect(),
        }
    }
}

/// The two files that let a process use a MIG instance of the GPU with this minor number.
fn capabilities(minor: u32, instance: &Device<'_>) -> Option<[String; 2]> {
    let library = instance.nvml().lib();
    let ask = [
        &library.nvmlDeviceGetGpuInstanceId,
        &library.nvmlDeviceGetComputeInstanceId,
    ];
    let [outer, inner] = ask.map(|function| {
        let mut id = 0;
        // SAFETY: the handle is of this library, and the call writes one number.
        let status = unsafe { function.as_ref().ok()?(instance.handle(), &raw mut id) };
        (status == 0).then_some(id)
    });
    let directory = format!(
        "/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{}",
        outer?
    );
    let file = |directory: &str| {
        let access = format!("{directory}/access");
        let description = host::read(&access);
        let minor = host::field(&description, "DeviceFileMinor", ':')?;
        let file = format!("/dev/nvidia-caps/nvidia-cap{minor}");
        if !Path::new(&file).exists() {
            let _ = Command::new("nvidia-modprobe")
                .args(["-f", &access])
                .output();
        }
        Some(file)
    };
    Some([
        file(&directory)?,
        file(&format!("{directory}/ci{}", inner?))?,
    ])
}

/// vLLM and Ray read `CUDA_VISIBLE_DEVICES` as numbers. A MIG instance can only be named by its id.
pub(super) fn variables(own: &[&Handle], hides_others: bool) -> Vec<(&'static str, Vec<String>)> {
    if own.is_empty() {
        return Vec::new();
    }
    let ids = || own.iter().map(|gpu| gpu.id.clone()).collect();
    let indexes = (0..).zip(own).map(|(place, gpu)| {
        gpu.index
            .map(|index| if hides_others { place } else { index })
    });
    let indexes: Option<Vec<_>> = indexes.map(|index| Some(index?.to_string())).collect();
    vec![
        (VARIABLES[0], indexes.unwrap_or_else(ids)),
        (VARIABLES[1], ids()),
        ("CUDA_DEVICE_ORDER", vec!["PCI_BUS_ID".into()]),
    ]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuda_is_given_the_numbers_that_it_will_count_by() {
        let handle = |id: &str, index| Handle {
            id: id.into(),
            index,
            files: Vec::new(),
        };
        let (second, fifth, slice) = (
            handle("GPU-b", Some(1)),
            handle("GPU-e", Some(4)),
            handle("MIG-x", None),
        );
        let visible = |own: &[&Handle], hides_others| variables(own, hides_others)[0].1.join(",");
        assert_eq!(visible(&[&second, &fifth], false), "1,4");
        assert_eq!(visible(&[&second, &fifth], true), "0,1");
        assert_eq!(visible(&[&slice], true), "MIG-x");
    }

    #[test]
    fn every_gpu_has_a_file_to_deny_and_none_that_they_share_is_among_them() {
        let dev = tempfile::tempdir().unwrap();
        std::fs::create_dir(dev.path().join("nvidia-caps")).unwrap();
        let own = ["nvidia-caps/nvidia-cap30", "nvidia0", "nvidia12"];
        for name in own.iter().chain(&["nvidiactl", "nvidia-uvm", "null"]) {
            std::fs::write(dev.path().join(name), "").unwrap();
        }
        let mut found = device_files(dev.path());
        found.sort();
        assert_eq!(found, own.map(|name| dev.path().join(name)));
    }
}

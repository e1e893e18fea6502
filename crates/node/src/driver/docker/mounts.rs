//! What a container sees of the host, and whether the node consents to it.

use std::cell::LazyCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bollard::models::{
    DeviceMapping, HostConfig, Mount as EngineMount, MountBindOptions, MountTmpfsOptions,
    MountType, MountVolumeOptions, MountVolumeOptionsDriverConfig,
};

use super::Engine;
use super::pins::{Namespace, Pins};
use crate::alloc_dir::{SHARED, normalize};
use crate::driver::Launch;
use crate::driver::settings::{Block, ConfigError};
use crate::process::{Mount, Propagation};

const MOUNT_KEYS: &str = "bind_options readonly source target tmpfs_options type volume_options";
pub(super) const HOST_PATHS: &str = "volumes { enabled = true }";

pub(super) const PRIVILEGE: &str = "allow_privileged = true";
/// Podman has others, which name paths of the host.
const PLAIN_OPTIONS: &str = "Z bind cached consistent delegated nocopy nodev noexec nosuid private rbind ro rprivate \
    rshared rslave rw shared slave z";

#[derive(Debug, thiserror::Error)]
pub(super) enum MountError {
    #[error(
        "a bidirectional volume_mount, or a CSI node plugin, needs `{PRIVILEGE}` in this node's plugin for the driver"
    )]
    Bidirectional,
    #[error("mounting {0:?} needs `{HOST_PATHS}` in this node's plugin for the driver: {1}")]
    Unsafe(String, Hazard),
    #[error("cannot mount {0:?}: {1}")]
    Pin(String, io::Error),
    #[error("cannot mount {0:?} at {1:?}: the engine takes no `:` there")]
    Colon(String, String),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Hazard {
    #[error("it leads outside")]
    Outside,
    #[error("it holds what another task has mounted")]
    SiblingsMounts,
    #[error(
        "another task could swap it for a link, and the agent cannot enter the engine's mount namespace to prevent that ({0})"
    )]
    Swappable(Arc<io::Error>),
}

impl From<MountError> for ConfigError {
    fn from(error: MountError) -> Self {
        Self::refused(error)
    }
}

pub(super) fn needs_consent(config: &Block, key: &str, what: &str, setting: &str) -> ConfigError {
    config.fault(
        key,
        format!("{what} needs `{setting}` in this node's plugin for the driver"),
    )
}

/// Adds what the task's `config` asks for.
pub(super) fn add_configured(
    launch: &Launch<'_>,
    config: &Block,
    host: &mut HostConfig,
) -> Result<(), ConfigError> {
    let settings = launch.engine_settings();
    let consent = |key, what: &str| match settings.allow_host_paths {
        true => Ok(()),
        false => Err(needs_consent(config, key, what, HOST_PATHS)),
    };
    let source = |key, given: &str| {
        let path = resolve(&launch.dir.task(&launch.task.name), given);
        if below(launch.dir.root(), &path).is_none() {
            consent(key, &format!("the host's path {given:?}"))?;
        }
        Ok::<_, ConfigError>(path.to_string_lossy().into_owned())
    };
    host.volume_driver = config.text("volume_driver")?;
    if host.volume_driver.is_some() {
        consent("volume_driver", "a volume driver")?;
    }
    for volume in config.texts("volumes")? {
        let parts = volume
            .split_once(':')
            .filter(|(from, to)| !from.is_empty() && to.starts_with('/'));
        let malformed = || config.fault("volumes", format!("{volume:?} is not SOURCE:/TARGET"));
        let (from, rest) = parts.ok_or_else(malformed)?;
        let options = rest
            .split_once(':')
            .into_iter()
            .flat_map(|(_, options)| options.split(','));
        for option in
            options.filter(|option| !PLAIN_OPTIONS.split(' ').any(|plain| plain == *option))
        {
            consent("volumes", &format!("the option {option:?}"))?;
        }
        let from = match host.volume_driver {
            Some(_) => from.to_owned(),
            None => source("volumes", from)?,
        };
        let mut bind = format!("{from}:{rest}");
        if !settings.selinux_label.is_empty() {
            bind += if rest.contains(':') { "," } else { ":" };
            bind += &settings.selinux_label;
        }
        host.binds.get_or_insert_default().push(bind);
    }
    for key in ["mount", "mounts"] {
        for block in config.blocks(key, MOUNT_KEYS)? {
            let mut mount = read_mount(&block)?;
            // Podman joins a mount's fields with commas, and takes them apart again.
            for text in [&mount.source, &mount.target]
                .into_iter()
                .flatten()
                .filter(|text| text.contains([',', '"', '\n']))
            {
                consent(key, &format!("the path {text:?}"))?;
            }
            match mount.typ {
                Some(MountType::BIND) => {
                    mount.source = Some(source(key, &block.required("source")?)?)
                }
                // A volume can be another job's, and its options can name any path.
                Some(MountType::VOLUME) => consent(key, "a Docker volume")?,
                _ => {}
            }
            host.mounts.get_or_insert_default().push(mount);
        }
    }
    for device in config.blocks("devices", "cgroup_permissions container_path host_path")? {
        let path = device.required("host_path")?;
        if !settings.allow_privileged {
            consent("devices", &format!("the host's device {path:?}"))?;
        }
        host.devices.get_or_insert_default().push(DeviceMapping {
            path_in_container: Some(device.text("container_path")?.unwrap_or(path.clone())),
            path_on_host: Some(path),
            cgroup_permissions: Some(device.text("cgroup_permissions")?.unwrap_or("rwm".into())),
        });
    }
    Ok(())
}

fn read_mount(block: &Block) -> Result<EngineMount, ConfigError> {
    let mut mount = EngineMount {
        target: Some(block.required("target")?),
        read_only: Some(block.flag("readonly")?),
        ..Default::default()
    };
    match block.text("type")?.as_deref() {
        Some("bind") => {
            let options = block.block("bind_options", "propagation")?;
            let propagation = options
                .text("propagation")?
                .map(|text| text.parse())
                .transpose();
            mount.typ = Some(MountType::BIND);
            mount.bind_options = Some(MountBindOptions {
                propagation: propagation.map_err(|why| options.fault("propagation", why))?,
                ..Default::default()
            });
        }
        Some("tmpfs") => {
            let options = block.block("tmpfs_options", "mode size")?;
            mount.typ = Some(MountType::TMPFS);
            mount.tmpfs_options = Some(MountTmpfsOptions {
                size_bytes: options.number("size", 0..=i64::MAX)?,
                mode: options.number("mode", 0..=0o7777)?,
                options: None,
            });
        }
        Some("volume") | None => {
            let options = block.block("volume_options", "driver_config labels no_copy")?;
            let driver = options.block("driver_config", "name options")?;
            let driver_options = Some(driver.map("options")?.into_iter().collect());
            mount.typ = Some(MountType::VOLUME);
            mount.source = block.text("source")?;
            mount.volume_options = Some(MountVolumeOptions {
                no_copy: Some(options.flag("no_copy")?),
                labels: Some(options.map("labels")?.into_iter().collect()),
                driver_config: driver
                    .text("name")?
                    .map(|name| MountVolumeOptionsDriverConfig {
                        name: Some(name),
                        options: driver_options,
                    }),
                subpath: None,
            });
        }
        Some(_) => return Err(block.fault("type", "must be bind, tmpfs or volume")),
    }
    Ok(mount)
}

fn resolve(task_dir: &Path, source: &str) -> PathBuf {
    Path::new("/").join(normalize(&task_dir.join(source)).unwrap_or_default())
}

/// Where `path` leads, as seen from `root`. `None` if that is outside, or `root` itself, which is not the
/// task's to change. The engine follows links, and creates what is missing.
fn below(root: &Path, path: &Path) -> Option<PathBuf> {
    let mut ancestors = path.ancestors();
    let existing = ancestors.find(|each| each.symlink_metadata().is_ok())?;
    let real = existing.canonicalize().ok()?;
    let inside = real.strip_prefix(root).ok().filter(|_| real != root)?;
    let missing = path.strip_prefix(existing).ok()?;
    Some(inside.iter().chain(missing).collect())
}

/// Sees to it that what [`add_configured`] has judged is what the engine mounts, whatever siblings do meanwhile.
pub(super) fn secure_sources(
    engine: &Engine,
    launch: &Launch<'_>,
    host: &mut HostConfig,
) -> Result<(), ConfigError> {
    let tasks = &launch.allocation.group().tasks;
    if tasks.len() == 1 || launch.engine_settings().allow_host_paths {
        return Ok(());
    }
    let (root, pins) = (launch.dir.root(), Pins::of(launch));
    let namespace = LazyCell::new(|| Namespace::of_engine(engine.socket()).map_err(Arc::new));
    let secure = |source: &str| {
        let refusal = |hazard| MountError::Unsafe(source.into(), hazard);
        let inside = below(root, source.as_ref()).ok_or_else(|| refusal(Hazard::Outside))?;
        let is_own = inside.starts_with(&launch.task.name);
        if !is_own && inside.iter().count() == 1 && !inside.starts_with(SHARED) {
            return Err(refusal(Hazard::SiblingsMounts));
        }
        let path = match &*namespace {
            Ok(namespace) => (pins.add(namespace, root, &inside))
                .map_err(|error| MountError::Pin(source.into(), error))?,
            // Such an agent gives no sibling a way into this task's own directory.
            Err(_) if is_own || inside == Path::new(SHARED) => root.join(inside),
            Err(error) => {
                return Err(refusal(Hazard::Swappable(error.clone())));
            }
        };
        Ok(path.to_string_lossy().into_owned())
    };
    for bind in host.binds.iter_mut().flatten() {
        if let Some((source, rest)) = bind.split_once(':') {
            *bind = format!("{}:{rest}", secure(source)?);
        }
    }
    for mount in host.mounts.iter_mut().flatten() {
        mount.source = mount.source.as_deref().map(secure).transpose()?;
    }
    Ok(())
}

/// Makes the configured mounts of `alloc/logs` read-only: a shipper that runs as root on the host would follow a link
/// that the task put there. Returns the places where the task sees that directory as a part of `alloc/`.
pub(super) fn close_logs(launch: &Launch<'_>, host: &mut HostConfig) -> Vec<PathBuf> {
    let (mut views, logs) = (
        vec![PathBuf::from("/alloc/logs")],
        Path::new(SHARED).join("logs"),
    );
    let mut is_in_logs = |source: &str, target: &str| {
        let inside = below(launch.dir.root(), source.as_ref()).unwrap_or_default();
        if inside == Path::new(SHARED) {
            views.push(Path::new(target).join("logs"));
        }
        inside.starts_with(&logs)
    };
    for bind in host.binds.iter_mut().flatten() {
        let parts: Vec<_> = bind.splitn(3, ':').collect();
        if let [source, target, options @ ..] = &parts[..]
            && is_in_logs(source, target)
        {
            let options = options.iter().flat_map(|options| options.split(','));
            let options: Vec<_> = options
                .filter(|option| !["ro", "rw"].contains(option))
                .chain(["ro"])
                .collect();
            *bind = format!("{source}:{target}:{}", options.join(","));
        }
    }
    for mount in host.mounts.iter_mut().flatten() {
        if let (Some(source), Some(target)) = (&mount.source, &mount.target)
            && is_in_logs(source, target)
        {
            mount.read_only = Some(true);
        }
    }
    views
}

/// The mounts that cover `views`. There are none if a sibling could swap `alloc/logs` for a link while the engine
/// mounts it, which would show the task any directory of the host.
pub(super) fn read_only_logs(
    engine: &Engine,
    launch: &Launch<'_>,
    views: Vec<PathBuf>,
) -> Result<Vec<Mount>, MountError> {
    let (logs, settings) = (launch.dir.logs(), launch.engine_settings());
    let source = if launch.allocation.group().tasks.len() == 1 || settings.allow_host_paths {
        // An earlier run may have left a link there.
        crate::files::open_directory(&logs).map(|_| logs)
    } else if let Ok(namespace) = Namespace::of_engine(engine.socket()) {
        Pins::of(launch).add(
            &namespace,
            launch.dir.root(),
            &Path::new(SHARED).join("logs"),
        )
    } else {
        return Ok(Vec::new());
    };
    let source = source.map_err(|error| MountError::Pin("alloc/logs".into(), error))?;
    let mount = |target: PathBuf| Mount {
        selinux_label: settings.selinux_label.clone(),
        ..Mount::new(source.clone(), target, true)
    };
    Ok(views.into_iter().map(mount).collect())
}

/// Adds a mount of the node's own choosing, unless the task's `config` already uses its target.
pub(super) fn add(mount: &Mount, host: &mut HostConfig) -> Result<(), ConfigError> {
    let is_target = |path: &str| Path::new(path) == mount.target;
    let bound = host
        .binds
        .iter()
        .flatten()
        .filter_map(|bind| bind.split(':').nth(1));
    let mounted = host
        .mounts
        .iter()
        .flatten()
        .filter_map(|mount| mount.target.as_deref());
    if bound.chain(mounted).any(is_target) {
        return Ok(());
    }
    let (source, target) = (
        mount.source.to_string_lossy(),
        mount.target.to_string_lossy(),
    );
    // Only this older form can carry an SELinux label.
    if source.contains(':') || target.contains(':') {
        return Err(MountError::Colon(source.into(), target.into()).into());
    }
    let options = [
        if mount.read_only { "ro" } else { "rw" },
        match mount.propagation {
            Propagation::Private => "",
            Propagation::HostToTask => "rslave",
            Propagation::Bidirectional => "rshared",
        },
        &mount.selinux_label,
    ];
    let options: Vec<_> = options
        .into_iter()
        .filter(|option| !option.is_empty())
        .collect();
    let bind = format!("{source}:{target}:{}", options.join(","));
    host.binds.get_or_insert_default().push(bind);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_source_is_judged_by_where_it_leads() {
        let base = tempfile::tempdir().unwrap();
        let root = base.path().canonicalize().unwrap().join("id");
        let task = root.join("web");
        fs::create_dir_all(task.join("local")).unwrap();
        fs::create_dir(root.join("alloc")).unwrap();
        symlink(base.path(), task.join("local/out")).unwrap();
        symlink(base.path().join("absent"), task.join("local/dangling")).unwrap();
        for (source, inside) in [
            ("local", true),
            ("./local/not/yet", true),
            ("..//alloc/data", true),
            ("..", false),
            ("../../other", false),
            ("/local", false),
            ("local/out/new", false),
            ("local/dangling", false),
        ] {
            assert_eq!(
                below(&root, &resolve(&task, source)).is_some(),
                inside,
                "{source}"
            );
        }
    }
}

//! Turns a task's `volume_mount` blocks into mounts for its driver.

use std::future::ready;
use std::path::Path;

use futures::FutureExt;
use muster_model::environment::Environment;
use muster_model::job::{Task, VolumeMount};

use super::{Hook, HookFuture};
use crate::alloc_dir::normalize;
use crate::driver::FileSystem;
use crate::process::{Failure, Mount, Propagation};
use crate::runner::state::AllocState;

#[derive(Debug, thiserror::Error)]
enum VolumeError {
    #[error("{0} cannot mount volumes; use exec or docker, or the host's own path")]
    Unsupported(String),
    #[error("the group has no volume {0:?}")]
    NotInGroup(String),
    #[error("this node has no volume {0:?}")]
    NotOnNode(String),
    #[error("volume {name:?} cannot be mounted at {destination:?}")]
    BadDestination { name: String, destination: String },
}

pub(super) struct Volumes;

impl Hook for Volumes {
    fn start<'a>(&'a mut self, state: &'a mut AllocState, task: &'a Task) -> HookFuture<'a, ()> {
        ready(mounts(state, task).map(|mounts| state.inputs(task).volumes = mounts)).boxed()
    }
}

/// Parents come before what lies in them.
fn mounts(state: &AllocState, task: &Task) -> Result<Vec<Mount>, Failure> {
    if task.volume_mounts.is_empty() {
        return Ok(Vec::new());
    }
    let capabilities = state.node.drivers.capabilities(task);
    if !capabilities.mounts_volumes {
        return Err(Failure::config(VolumeError::Unsupported(
            task.driver.clone(),
        )));
    }
    let mounts: Result<Vec<_>, _> = state.with_environment(task, |environment| {
        let wanted = task.volume_mounts.iter();
        wanted
            .map(|wanted| resolve(state, wanted, &environment))
            .collect()
    });
    // The kind of failure names the task's event, which users see.
    let mut mounts = mounts.map_err(|error| match capabilities.file_system {
        FileSystem::Image => Failure::setup(error),
        FileSystem::Chroot | FileSystem::Host => Failure::config(error),
    })?;
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(mounts)
}

fn resolve(
    state: &AllocState,
    wanted: &VolumeMount,
    environment: &Environment<'_>,
) -> Result<Mount, VolumeError> {
    let allocation = &state.desired.allocation;
    let name = environment.interpolate(wanted.volume());
    let Some(request) = allocation.group().volumes.get(&name) else {
        return Err(VolumeError::NotInGroup(name));
    };
    let mut source = request.source.clone();
    if request.per_alloc {
        source += &format!("[{}]", allocation.index());
    }
    let Some(volume) = state.node.config.host_volumes.get(&source) else {
        return Err(VolumeError::NotOnNode(source));
    };
    let destination = environment.interpolate(wanted.destination());
    let Some(target) = normalize(destination.as_ref()).filter(|path| path != Path::new("")) else {
        return Err(VolumeError::BadDestination { name, destination });
    };
    Ok(Mount {
        source: volume.path.clone().into(),
        target: Path::new("/").join(target),
        read_only: volume.read_only || request.read_only || wanted.read_only(),
        propagation: match wanted.propagation_mode() {
            "host-to-task" => Propagation::HostToTask,
            "bidirectional" => Propagation::Bidirectional,
            _ => Propagation::Private,
        },
        selinux_label: wanted.selinux_label().into(),
    })
}

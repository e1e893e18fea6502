//! What has to be in place before a task starts.

use muster_model::allocation::Allocation;
use muster_model::job::Task;

use crate::alloc_dir::AllocDir;
use crate::config::Config;
use crate::confined::{Owner, TaskFiles};
use crate::driver;
use crate::sandbox::secrets;

const PAYLOAD_MODE: u32 = 0o644;

/// Builds a task's directories. This is done for every task before the first one starts.
pub(super) fn prepare(
    config: &Config,
    allocation: &Allocation,
    task: &Task,
    dir: &AllocDir,
) -> Result<(), String> {
    let group = allocation.group();
    if let Some(feature) = missing_feature(task) {
        return Err(format!(
            "the task needs {feature}, which muster's nodes do not provide"
        ));
    }
    if !AllocDir::admits(&task.name) {
        return Err(format!("{:?} cannot be a directory's name", task.name));
    }
    let account = driver::owner(config, task)?;
    let several_users = group.tasks.iter().any(|each| !each.user.is_empty());
    dir.create(several_users)
        .and_then(|()| dir.create_task(&task.name, account.as_ref()))
        .and_then(|()| secrets::keep_in_memory(config, dir, task))
        .map_err(|error| error.to_string())?;
    let payload = &allocation.job().payload.0;
    match &task.dispatch_payload {
        Some(wanted) if !wanted.file.is_empty() && !payload.is_empty() => {
            let files = files(config, task, dir)?;
            let place = files.place(&format!("local/{}", wanted.file));
            let written =
                place.and_then(|place| files.write(&place, PAYLOAD_MODE, &mut &payload[..]));
            written
                .map_err(|error| format!("cannot write the payload to {:?}: {error}", wanted.file))
        }
        _ => Ok(()),
    }
}

pub(super) fn files(config: &Config, task: &Task, dir: &AllocDir) -> Result<TaskFiles, String> {
    let account = driver::owner(config, task)?;
    Ok(TaskFiles {
        dir: dir.clone(),
        task: task.name.clone(),
        isolated: driver::is_isolated(task),
        owner: Owner {
            user: account.as_ref().map(|it| it.user),
            group: account.as_ref().map(|it| it.group),
        },
    })
}

/// Something that the task's author counts on, and without which it must not run.
fn missing_feature(task: &Task) -> Option<&'static str> {
    let needs = [
        (!task.secrets.is_empty(), "`secret`"),
        (task.vault.is_some(), "`vault`"),
        (task.csi_plugin.is_some(), "`csi_plugin`"),
        (task.schedule.is_some(), "`schedule`"),
        (
            task.identities.iter().any(|each| each.env || each.file),
            "the token of an `identity` with a name",
        ),
    ];
    needs
        .into_iter()
        .find_map(|(needed, name)| needed.then_some(name))
}

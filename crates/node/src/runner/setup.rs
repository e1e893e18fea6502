//! What has to be in place before a task starts.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{fchown, lchown};
use std::path::Path;

use muster_model::allocation::Allocation;
use muster_model::job::Task;

use crate::alloc_dir::{AllocDir, normalize};
use crate::config::Config;
use crate::driver;
use crate::files::failed;
use crate::sandbox::secrets;
use crate::supervisor::Account;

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
        .and_then(|()| secrets::keep_in_memory(dir, task))
        .map_err(|error| error.to_string())?;
    let payload = &allocation.job().payload.0;
    match &task.dispatch_payload {
        Some(wanted) if !wanted.file.is_empty() && !payload.is_empty() => {
            let file = normalize(&Path::new("local").join(wanted.file.trim_start_matches('/')));
            let file = file.ok_or("dispatch_payload.file escapes the task's directory")?;
            let path = dir.task(&task.name).join(file);
            write_payload(&path, payload, account.as_ref())
                .map_err(|error| failed("write", &path)(error).to_string())
        }
        _ => Ok(()),
    }
}

/// Something that the task's author counts on, and without which it must not run.
fn missing_feature(task: &Task) -> Option<&'static str> {
    let mut identities = task
        .identities
        .iter()
        .chain(task.default_identity.as_deref());
    let needs = [
        (!task.templates.is_empty(), "`template`"),
        (!task.artifacts.is_empty(), "`artifact`"),
        (!task.secrets.is_empty(), "`secret`"),
        (task.vault.is_some(), "`vault`"),
        (task.csi_plugin.is_some(), "`csi_plugin`"),
        (task.schedule.is_some(), "`schedule`"),
        (
            identities.any(|each| each.env || each.file),
            "an `identity` token",
        ),
    ];
    needs
        .into_iter()
        .find_map(|(needed, name)| needed.then_some(name))
}

fn write_payload(path: &Path, payload: &[u8], owner: Option<&Account>) -> std::io::Result<()> {
    let (user, group) = (owner.map(|o| o.user), owner.map(|o| o.group));
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
        lchown(parent, user, group)?;
    }
    let mut file = File::create(path)?;
    fchown(&file, user, group)?;
    file.write_all(payload)
}

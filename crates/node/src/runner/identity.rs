//! The token with which a task that asks for one can call the API.

use muster_api::identity::task_token;
use muster_model::allocation::Allocation;
use muster_model::job::Task;

use super::setup;
use crate::alloc_dir::AllocDir;
use crate::node::Shared;

const VARIABLE: &str = "NOMAD_TOKEN";
const DEFAULT_FILE: &str = "secrets/nomad_token";

pub(super) fn variable(
    node: &Shared,
    allocation: &Allocation,
    task: &Task,
) -> Option<(String, String)> {
    let wanted = task.default_identity.as_ref().is_some_and(|it| it.env);
    wanted.then(|| {
        (
            VARIABLE.into(),
            task_token(&node.secret, allocation, &task.name),
        )
    })
}

/// Before each start, because `secrets/` does not outlast a reboot.
pub(super) fn write_file(
    node: &Shared,
    allocation: &Allocation,
    task: &Task,
    dir: &AllocDir,
) -> Result<(), String> {
    let Some(identity) = task.default_identity.as_ref().filter(|it| it.file) else {
        return Ok(());
    };
    let path = Some(identity.filepath.as_str()).filter(|path| !path.is_empty());
    let (path, files) = (
        path.unwrap_or(DEFAULT_FILE),
        setup::files(&node.config, task, dir)?,
    );
    // An image may name a user of its own.
    let for_anyone = files.isolated && files.owner.user.is_none();
    let mode = if for_anyone { 0o644 } else { 0o600 };
    let token = task_token(&node.secret, allocation, &task.name);
    let place = files.place(path);
    let written = place.and_then(|place| files.write(&place, mode, &mut token.as_bytes()));
    written.map_err(|error| format!("cannot write the task's token to {path:?}: {error}"))
}

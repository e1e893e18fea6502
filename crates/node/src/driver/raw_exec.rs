//! Runs a command on the host, with no isolation.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use muster_model::environment::{Environment, Site};
use muster_model::id::AllocId;
use muster_model::job::{self, TextMap, matches_glob};
use muster_model::suggest::did_you_mean;
use serde_json::Value;

use super::{Driver, Failure, Launch, Process};
use crate::host::MIB;
use crate::log_files::Limits;
use crate::supervisor::{Spec, Supervised, Tether};

const KEYS: [&str; 5] = [
    "args",
    "command",
    "denied_envvars",
    "oom_score_adj",
    "work_dir",
];
const MAX_OOM_SCORE_ADJUSTMENT: u16 = 1000;

pub(super) struct RawExec;

impl Driver for RawExec {
    fn start<'a>(&'a self, launch: Launch<'a>) -> BoxFuture<'a, Result<Arc<dyn Process>, Failure>> {
        async move {
            let tether = if launch.config.ephemeral {
                Tether::DieWithAgent
            } else {
                Tether::Outlive
            };
            let spec = specify(&launch)?;
            match Supervised::start(launch.allocation.id(), launch.run_dir, &spec, tether).await {
                Ok(process) => Ok(Arc::new(process) as _),
                Err(reason) => Err(Failure::Driver(reason)),
            }
        }
        .boxed()
    }

    fn recover(&self, allocation: AllocId, run_dir: &Path) -> Option<Arc<dyn Process>> {
        Some(Arc::new(Supervised::find(allocation, run_dir)?))
    }
}

fn specify(launch: &Launch<'_>) -> Result<Spec, Failure> {
    let (task, dir) = (launch.task, launch.dir);
    let (shared, local, secrets) = (dir.shared(), dir.local(&task.name), dir.secrets(&task.name));
    let site = Site {
        node: launch.node,
        region: &launch.config.region,
        alloc_dir: &shared.to_string_lossy(),
        local_dir: &local.to_string_lossy(),
        secrets_dir: &secrets.to_string_lossy(),
        inherited: inherited(launch),
    };
    let environment = Environment::new(launch.allocation, task, site);
    let fill = |text: &str| {
        environment
            .interpolate_strictly(text)
            .map_err(|e| e.to_string())
    };
    let settings = Settings::read(&task.config, fill).map_err(Failure::Config)?;
    let mut variables = environment.into_variables();
    variables.retain(|name, _| !is_denied(name, &settings.denied_variables));
    let work_dir = settings.work_dir.unwrap_or_else(|| dir.task(&task.name));
    if !work_dir.is_dir() {
        let problem = format!("work_dir {work_dir:?} is not a directory");
        return Err(Failure::Driver(problem));
    }
    let logs = task.logs();
    Ok(Spec {
        task: task.name.clone(),
        program: locate(&settings.command, &[local, dir.task(&task.name)])?,
        arguments: settings.arguments,
        environment: variables.into_iter().collect(),
        work_dir,
        account: launch.login.as_ref().map(|login| login.account.clone()),
        log_dir: dir.logs(),
        log_limits: (!logs.disabled()).then(|| Limits {
            files: logs.max_files().into(),
            file_bytes: u64::from(logs.max_file_size_mb()) * MIB,
        }),
        open_files: launch.config.task_open_files,
        oom_score_adjustment: settings.oom_score_adjustment,
    })
}

fn is_denied(name: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| matches_glob(pattern, name))
}

fn inherited(launch: &Launch<'_>) -> TextMap {
    let mut variables: TextMap = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| !is_denied(name, &launch.config.denied_variables))
        .collect();
    if let Some(login) = &launch.login {
        let own = [
            ("USER", &login.name),
            ("LOGNAME", &login.name),
            ("HOME", &login.home),
        ];
        variables.extend(own.map(|(name, value)| (name.into(), value.clone())));
    }
    variables
}

/// Looks in the task's own directories first, then on the agent's `PATH`.
fn locate(command: &str, task_dirs: &[PathBuf]) -> Result<OsString, Failure> {
    let mut own = task_dirs.iter().map(|dir| dir.join(command));
    if let Some(path) = own.find(|path| path.is_file()) {
        // A dispatch payload, or a file that another task wrote, may lack the permission.
        if task_dirs.iter().any(|dir| path.starts_with(dir)) && !is_executable(&path) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o755));
        }
        return Ok(path.into());
    }
    let search = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search)
        .map(|dir| dir.join(command))
        .find(|path| !command.contains('/') && is_executable(path))
        .map(OsString::from)
        .ok_or_else(|| Failure::Driver(format!("binary {command:?} could not be found")))
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A task's `config` block.
#[derive(Debug, Default, PartialEq)]
struct Settings {
    command: String,
    arguments: Vec<String>,
    work_dir: Option<PathBuf>,
    denied_variables: Vec<String>,
    oom_score_adjustment: Option<u16>,
}

impl Settings {
    fn read(
        config: &job::Config,
        fill: impl Fn(&str) -> Result<String, String>,
    ) -> Result<Self, String> {
        let mut settings = Self::default();
        for (key, value) in config.iter().filter(|(_, value)| !value.is_null()) {
            let set = settings.set(key, value, &fill);
            set.map_err(|problem| format!("config.{key}: {problem}"))?;
        }
        if settings.command.is_empty() {
            return Err("config.command is required".into());
        }
        Ok(settings)
    }

    fn set(
        &mut self,
        key: &str,
        value: &Value,
        fill: impl Fn(&str) -> Result<String, String>,
    ) -> Result<(), String> {
        let text = |value: &Value| match value {
            Value::String(text) => fill(text),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => Err("expected text".into()),
        };
        let list = || -> Result<Vec<String>, String> {
            let items = value.as_array().ok_or("expected a list")?;
            items.iter().map(text).collect()
        };
        match key {
            "command" => self.command = text(value)?,
            "args" => self.arguments = list()?,
            "denied_envvars" => self.denied_variables = list()?,
            "work_dir" => match PathBuf::from(text(value)?) {
                path if path.is_absolute() => self.work_dir = Some(path),
                path if path.as_os_str().is_empty() => {}
                _ => return Err("must be an absolute path".into()),
            },
            "oom_score_adj" => match text(value)?.parse() {
                Ok(0) => {}
                Ok(n @ ..=MAX_OOM_SCORE_ADJUSTMENT) => self.oom_score_adjustment = Some(n),
                _ => return Err(format!("must be from 0 to {MAX_OOM_SCORE_ADJUSTMENT}")),
            },
            "cgroup_v1_override" | "cgroup_v2_override" => {
                return Err("muster does not put tasks into cgroups".into());
            }
            _ => {
                let hint = did_you_mean(key, KEYS);
                let hint = hint.unwrap_or_else(|| format!("it takes {}", KEYS.join(", ")));
                return Err(format!("raw_exec has no such setting; {hint}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(config: Value) -> Result<Settings, String> {
        Settings::read(&serde_json::from_value(config).unwrap(), |text| {
            Ok(text.into())
        })
    }

    #[test]
    fn numbers_among_the_arguments_become_text() {
        let settings = read(json!({"command": "sleep", "args": [5, true, "x"]})).unwrap();
        assert_eq!(settings.arguments, ["5", "true", "x"]);
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (config, expected) in [
            (json!({}), "config.command is required"),
            (
                json!({"argz": []}),
                "config.argz: raw_exec has no such setting; did you mean \"args\"?",
            ),
            (json!({"args": "-v"}), "config.args: expected a list"),
            (
                json!({"work_dir": "local"}),
                "config.work_dir: must be an absolute path",
            ),
        ] {
            assert_eq!(read(config), Err(expected.into()));
        }
    }
}

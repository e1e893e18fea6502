//! A task's `config`, as far as it can be honoured in a batch job.

use muster_model::environment::UnknownReference;
use muster_model::job::{Task, check_driver_keys};
use serde_json::Value;

use super::error::{TaskError, ValueError};

const OF_COMMANDS: &str = "args command work_dir";
/// On the host's network `ports` has nothing to do.
const OF_CONTAINERS: &str =
    "args command entrypoint force_pull image network_mode ports volumes work_dir";

#[derive(Debug, Default)]
pub(crate) struct Settings {
    /// `None` only for an image, which has its own.
    pub(super) command: Option<String>,
    pub(super) args: Vec<String>,
    pub(super) work_dir: Option<String>,
    pub(super) image: Option<String>,
    pub(super) entrypoint: Vec<String>,
    pub(super) force_pull: bool,
    pub(super) volumes: Vec<Volume>,
}

#[derive(Debug)]
pub(super) struct Volume {
    /// Absolute, or from the task's directory.
    pub(super) source: String,
    pub(super) target: String,
    pub(super) read_only: bool,
}

impl Settings {
    /// `fill` deals with each `${…}`.
    pub(crate) fn read(
        task: &Task,
        fill: impl Fn(&str) -> Result<String, UnknownReference>,
    ) -> Result<Self, TaskError> {
        check_driver_keys(&task.driver, &task.config)
            .map_err(|cause| TaskError::Driver(cause.into()))?;
        let has_image = task.driver == "docker";
        let keys = if has_image {
            OF_CONTAINERS
        } else {
            OF_COMMANDS
        };
        let given = || task.config.iter().filter(|(_, value)| !value.is_null());
        if let Some((key, _)) = given().find(|(key, _)| !keys.split(' ').any(|it| it == *key)) {
            let (key, supported) = (key.clone(), keys.replace(' ', ", "));
            return Err(TaskError::UnsupportedKey { key, supported });
        }
        let scalar = |key, value: &Value| {
            let text = match value {
                Value::String(text) if text.contains('\0') => Err(ValueError::Nul),
                Value::String(text) => fill(text).map_err(ValueError::from),
                Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
                _ => Err(ValueError::NotText),
            };
            text.map_err(|source| TaskError::Value { key, source })
        };
        let value = |key: &str| given().find_map(|(name, value)| (name == key).then_some(value));
        let text = |key| {
            let text = value(key).map(|it| scalar(key, it)).transpose();
            text.map(|text| text.filter(|it| !it.is_empty()))
        };
        let texts = |key| match value(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => items.iter().map(|it| scalar(key, it)).collect(),
            Some(_) => Err(TaskError::Value {
                key,
                source: ValueError::NotList,
            }),
        };
        let volumes = texts("volumes")?.into_iter().map(|text| volume(&text));
        let settings = Self {
            command: text("command")?,
            args: texts("args")?,
            work_dir: text("work_dir")?,
            image: text("image")?,
            entrypoint: texts("entrypoint")?,
            force_pull: matches!(text("force_pull")?.as_deref(), Some("true" | "1")),
            volumes: volumes.collect::<Result<_, _>>()?,
        };
        Err(match &settings.image {
            None if has_image => TaskError::MissingKey("image"),
            None if settings.command.is_none() => TaskError::MissingKey("command"),
            Some(image) if image.starts_with('-') => TaskError::ImageLikeOption,
            _ if text("network_mode")?.is_some_and(|mode| mode != "host") => TaskError::Value {
                key: "network_mode",
                source: ValueError::NetworkMode,
            },
            _ => return Ok(settings),
        })
    }
}

fn volume(text: &str) -> Result<Volume, TaskError> {
    let parts: Vec<_> = text.split(':').collect();
    match parts[..] {
        [source, target] | [source, target, "ro" | "rw"]
            if !source.is_empty() && !text.contains(',') =>
        {
            Ok(Volume {
                source: source.into(),
                target: target.into(),
                read_only: parts.get(2) == Some(&"ro"),
            })
        }
        _ => Err(TaskError::Value {
            key: "volumes",
            source: ValueError::Volume(text.into()),
        }),
    }
}

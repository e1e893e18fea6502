//! Why admitted work cannot be turned into files.

use std::error::Error;

use muster_model::environment::UnknownReference;

use super::MAX_BYTES;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ScriptError {
    #[error("task {name:?}: {source}")]
    Task { name: String, source: TaskError },
    #[error("its tasks' scripts exceed {MAX_BYTES} bytes")]
    RankTooLarge,
    #[error("its ranks' scripts and files exceed {MAX_BYTES} bytes")]
    TooLarge,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TaskError {
    #[error(transparent)]
    Driver(Box<dyn Error + Send + Sync>),
    #[error("config.{key} cannot work in a batch job; these can: {supported}")]
    UnsupportedKey { key: String, supported: String },
    #[error("config.{key}: {source}")]
    Value {
        key: &'static str,
        source: ValueError,
    },
    #[error("config.{0} is required")]
    MissingKey(&'static str),
    #[error("config.image cannot start with `-`")]
    ImageLikeOption,
    #[error("{0:?} leads out of the allocation's directory")]
    Escapes(String),
    #[error("a template's perms are not a file's mode")]
    Permissions,
    #[error(transparent)]
    Environment(#[from] UnknownReference),
    #[error("the variable {0} holds a NUL")]
    NulInVariable(String),
    #[error("the pool has no container runtime")]
    NoRuntime,
}

/// What is wrong with a value in a task's `config`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    #[error("holds a NUL")]
    Nul,
    #[error(transparent)]
    Reference(#[from] UnknownReference),
    #[error("expected text")]
    NotText,
    #[error("expected a list")]
    NotList,
    #[error("a batch job has only the host's network")]
    NetworkMode,
    #[error("{0:?} must be SOURCE:TARGET or SOURCE:TARGET:ro, without a comma")]
    Volume(String),
}

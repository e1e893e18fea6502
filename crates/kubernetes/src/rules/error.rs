//! What muster cannot evaluate.

/// Each message completes "muster cannot evaluate".
#[derive(Debug, thiserror::Error)]
pub(super) enum Unsupported {
    #[error("{0}")]
    Feature(&'static str),
    #[error("spec.{field}: {source}")]
    Malformed {
        field: &'static str,
        source: serde_json::Error,
    },
    #[error("{source} in spec.{field}")]
    Selector {
        field: &'static str,
        source: SelectorError,
    },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SelectorError {
    #[error("the operator {0:?}")]
    Operator(String),
    #[error("{operator} with {values:?}, which is not one integer,")]
    NotOneInteger {
        operator: String,
        values: Vec<String>,
    },
    #[error("the field {0:?}")]
    Field(String),
}

//! What binders and dispatchers have in common.

use std::fmt::Debug;

pub trait Backend: Debug + Send + Sync {
    /// The label of its block in the configuration.
    fn name(&self) -> &str;

    /// What keeps it from working, while this server leads.
    fn trouble(&self) -> Option<String>;
}

//! What a task's templates ask of the servers. An answer is sent again whenever it changes.

use muster_model::id::AllocId;
use serde::{Deserialize, Serialize};

use crate::view::{ServiceRegistration, ServiceStub, Variable};

/// For all the templates of one task.
pub const MAX_QUERIES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Variable {
        namespace: String,
        path: String,
    },
    Variables {
        namespace: String,
        prefix: String,
    },
    /// By name, in the allocation's namespace.
    Service(String),
    Services,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// With their items for [`Query::Variable`], which finds one at most.
    Variables(Vec<Variable>),
    Service(Vec<ServiceRegistration>),
    Services(Vec<ServiceStub>),
    Refused(String),
}

/// A task that has templates.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Asker {
    pub allocation: AllocId,
    pub task: String,
}

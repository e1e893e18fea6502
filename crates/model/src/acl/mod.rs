//! Access control: policies, the roles that bundle them, and the tokens that carry them.

mod action;
mod rules;

use serde::{Deserialize, Serialize};

pub use self::action::{Action, Capability, Level, PoolAction, VariableAction, VolumeAction};
pub use self::rules::{Grant, Rules, held, variable_name};
use crate::Index;
use crate::id::{AccessorId, RoleId};
use crate::node::SecretHash;
use crate::time::Timestamp;

/// The policy of requests that bring no token, if there is one of this name.
pub const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub name: String,
    pub description: String,
    /// As it was written.
    pub text: String,
    /// Stored too, so that every release reads a policy as the one that accepted it did.
    pub rules: Rules,
    pub workload: Option<Workload>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The tasks that have a policy without being given a token. An empty part stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Workload {
    pub namespace: String,
    #[serde(rename = "JobID")]
    pub job: String,
    pub group: String,
    pub task: String,
}

impl Workload {
    pub fn includes(&self, task: &Self) -> bool {
        let covers = |wide: &str, narrow: &str| wide.is_empty() || wide == narrow;
        self.namespace == task.namespace
            && covers(&self.job, &task.job)
            && covers(&self.group, &task.group)
            && covers(&self.task, &task.task)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub id: RoleId,
    pub name: String,
    pub description: String,
    pub policies: Vec<String>,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub accessor: AccessorId,
    /// The secret itself is shown once, and kept nowhere.
    pub secret_hash: SecretHash,
    pub terms: Terms,
    pub global: bool,
    pub create_time: Timestamp,
    pub expiry: Option<Timestamp>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The part of a token that can be changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub name: String,
    /// May do everything, and has neither policies nor roles.
    pub management: bool,
    /// A policy that does not exist grants nothing, until it does.
    pub policies: Vec<String>,
    pub roles: Vec<RoleId>,
}

impl Token {
    /// One that never expires.
    pub fn new(
        accessor: AccessorId,
        secret_hash: SecretHash,
        terms: Terms,
        now: Timestamp,
    ) -> Self {
        Self {
            accessor,
            secret_hash,
            terms,
            global: false,
            create_time: now,
            expiry: None,
            create_index: 0,
            modify_index: 0,
        }
    }

    pub fn bootstrap(accessor: AccessorId, secret_hash: SecretHash, now: Timestamp) -> Self {
        let terms = Terms {
            name: "Bootstrap Token".into(),
            management: true,
            ..Terms::default()
        };
        Self {
            global: true,
            ..Self::new(accessor, secret_hash, terms, now)
        }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now)
    }
}

//! The difference between two versions of a job.

mod annotate;
mod compare;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::shape::{or_null, shapes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiffKind {
    #[default]
    None,
    Added,
    Deleted,
    Edited,
}

shapes! {
    /// A job, a group, a task, or a block within one.
    pub struct JobDiff {
        kind as "Type": DiffKind,
        /// Of a job.
        #[serde(skip_serializing_if = "String::is_empty")]
        id as "ID": String,
        /// Of anything else.
        #[serde(skip_serializing_if = "String::is_empty")]
        name: String,
        #[serde(serialize_with = "or_null")]
        fields: Vec<FieldDiff>,
        #[serde(serialize_with = "or_null")]
        objects: Vec<JobDiff>,
        #[serde(serialize_with = "or_null")]
        task_groups: Vec<JobDiff>,
        #[serde(serialize_with = "or_null")]
        tasks: Vec<JobDiff>,
        /// Of a group: how many allocations get each treatment, such as `create`.
        #[serde(serialize_with = "or_null")]
        updates: BTreeMap<String, u32>,
        /// Of a task: what the change forces.
        #[serde(serialize_with = "or_null")]
        annotations: Vec<String>,
    }

    pub struct FieldDiff {
        kind as "Type": DiffKind,
        name: String,
        old: String,
        new: String,
        #[serde(serialize_with = "or_null")]
        annotations: Vec<String>,
    }
}

//! The job: one type, in Nomad's JSON shape.

use serde::{Deserialize, Serialize};

use crate::word::words;

words! {
    pub enum JobType {
        Service = "service",
        Batch = "batch",
        System = "system",
        Sysbatch = "sysbatch",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {}

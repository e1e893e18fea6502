//! What queues have used lately, for fair share.

use std::collections::BTreeMap;

use muster_model::queue::QueuePath;
use muster_model::time::Timestamp;
use serde::{Deserialize, Serialize};

/// Each queue's decayed usage at one time, by partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub time: Timestamp,
    pub queues: BTreeMap<String, BTreeMap<QueuePath, f64>>,
}

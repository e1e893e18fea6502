//! What the scheduler says about applications, in the API's JSON shape.

use serde::{Deserialize, Serialize};

use crate::queue::report::Why;
use crate::queue::{QueuePath, Quota};
use crate::time::Timestamp;
use crate::word::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct AppReport {
    #[serde(rename = "ID")]
    pub id: String,
    pub pool: String,
    pub namespace: String,
    pub state: String,
    /// `None` if it was rejected.
    pub queue: Option<QueuePath>,
    pub user: String,
    pub create_time: Timestamp,
    /// How many tasks are charged to its queue, and what for.
    pub running: u32,
    pub used: Quota,
    /// The same for those that are not.
    pub waiting: u32,
    pub asks: Quota,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AppStatus {
    pub app: AppReport,
    /// Those that wait come first.
    pub tasks: Vec<TaskReport>,
    pub why: Why,
}

words! {
    pub enum TaskState {
        /// It asks for nothing yet.
        Held = "held",
        Waiting = "waiting",
        /// It has a node, where others have yet to stop.
        Reserved = "reserved",
        /// It is being bound.
        Placed = "placed",
        /// Its queue has let it in, and someone else chooses its node.
        Admitted = "admitted",
        Bound = "bound",
        Stopping = "stopping",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct TaskReport {
    pub namespace: String,
    pub name: String,
    pub state: TaskState,
    pub node: String,
    pub priority: i32,
    pub gang: String,
    pub placeholder: bool,
    pub request: Quota,
    pub create_time: Timestamp,
    /// Why it waits.
    pub reason: String,
}

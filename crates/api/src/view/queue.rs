//! muster's own requests about queues. The answers that describe them are the model's reports.

use muster_model::Index;
use muster_model::queue::report::QueueReport;

use super::shape::shapes;

shapes! {
    pub struct QueueFile {
        /// What errors and warnings call it.
        name: String,
        source: String,
        /// In an answer: when it was applied.
        modify_index: Index,
    }

    pub struct QueuesApplied {
        warnings: Vec<String>,
        /// Only for a dry run: the queues as they are, and as they would be.
        before: Vec<QueueReport>,
        after: Vec<QueueReport>,
        index: Index,
    }

    pub struct MoveRequest {
        /// The id of another job of the namespace.
        before: String,
        first: bool,
    }

    pub struct PriorityRequest {
        priority: i32,
    }
}

//! What the watches send to the leader's loop.

use crate::api::ApiError;
use crate::cluster::Cluster;

pub(crate) type Apply = Box<dyn FnOnce(&mut Cluster) + Send>;

pub(crate) struct Message {
    /// What users are told that the feed watches, such as `pods`.
    pub(crate) feed: &'static str,
    /// Set if the feed has caught up, or has fallen behind.
    pub(crate) progress: Option<Result<(), ApiError>>,
    pub(crate) apply: Apply,
}

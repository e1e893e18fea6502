//! Nomad's JSON shapes, which the server writes and the client reads.
//!
//! Ids and statuses are text here, so that a client can read whatever a newer server sends.
//! Jobs, namespaces, pools and the scheduler's configuration need no view: the model has their shape.

mod acl;
mod allocation;
mod autopilot;
mod batch;
mod batch_system;
mod cluster;
mod decisions;
mod deployment;
mod diff;
mod evaluation;
mod fingerprint;
mod hardware;
mod job;
mod job_request;
mod metrics;
mod node;
mod node_agent;
mod queue;
mod recovery;
mod resources;
mod service;
mod shape;
mod signing_key;
mod task_state;
mod trust;
mod variable;
mod volume;

pub use acl::*;
pub use allocation::*;
pub use autopilot::*;
pub use batch::*;
pub use batch_system::*;
pub use cluster::*;
pub use decisions::*;
pub use deployment::*;
pub use diff::*;
pub use evaluation::*;
pub use fingerprint::*;
pub use hardware::*;
pub use job::*;
pub use job_request::*;
pub use metrics::*;
pub use node::*;
pub use node_agent::*;
pub use queue::*;
pub use recovery::*;
pub use resources::*;
pub use service::*;
pub use shape::Date;
pub use signing_key::*;
pub use task_state::*;
pub use trust::*;
pub use variable::*;
pub use volume::*;

//! Job files and agent configuration, in HCL and JSON, and queue files in YAML.
//!
//! A job file goes from [`Source`] through `syntax` to a tree, which `job` decodes along the job's
//! schema, asking `eval` for each value.

mod budget;
pub mod config;
mod error;
mod eval;
mod functions;
mod job;
mod layout;
mod policy;
mod queues;
mod source;
mod syntax;
mod value;
pub mod yaml;

pub use error::Error;
pub use job::{Options, parse_job};
pub use layout::format;
pub use policy::parse_policy;
pub use queues::parse_queues;
pub use source::{MAX_SOURCE_BYTES, Source};

#[cfg(test)]
mod tests;

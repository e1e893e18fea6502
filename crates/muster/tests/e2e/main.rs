//! Tests of the built binary, as a user drives it.

mod agent;
mod cluster;
mod recovery;
mod tasks;

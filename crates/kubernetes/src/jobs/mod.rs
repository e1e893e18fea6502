//! Batch jobs as pods.
//!
//! The cluster is stored as one node without limits, and this module is that node's agent. It makes a pod of each
//! allocation, which then waits for its queue and a node like any other, and it reports what becomes of that pod.
//! `support`, `placement`, `container` and `manifest` say what the pod is. `steps` decides what to do about it and
//! `reports` what to tell; `launcher` is the loop around them.

mod access;
mod container;
mod launcher;
mod manifest;
mod placement;
mod pod;
mod quotas;
mod recovery;
mod reports;
mod requests;
mod steps;
mod support;

pub(crate) use self::access::{exec, logs};
pub(crate) use self::launcher::lead;
pub(crate) use self::support::check;

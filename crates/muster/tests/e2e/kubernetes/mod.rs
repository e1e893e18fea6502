//! muster as the scheduler of a real API server, with only the rights that `deploy/kubernetes` gives.

// Until the parts are joined.
#![allow(dead_code)]

mod basics;
mod plane;
mod scene;

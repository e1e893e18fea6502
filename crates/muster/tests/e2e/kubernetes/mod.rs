//! muster as the scheduler of a real API server, with only the rights that `deploy/kubernetes` gives.

mod basics;
mod binding;
mod config_map;
mod credentials;
mod differential;
mod gangs;
mod gate;
mod plane;
mod recovery;
mod relay;
mod rules;
mod scene;
mod sharing;
mod storage;
mod volumes;

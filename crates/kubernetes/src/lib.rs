//! A Kubernetes cluster as a pool.

// Until the parts are joined.
#![allow(dead_code, unused_imports)]

mod accounting;
mod api;
mod objects;
mod quantity;
mod rules;
mod settings;
mod volumes;
mod watch;

pub use self::settings::Settings;

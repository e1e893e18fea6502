//! What an outside system adds to the server's metrics.

use std::sync::Arc;
use std::time::Duration;

use super::Lead;
use crate::metrics::Meters;

#[derive(Clone)]
pub struct Meter {
    system: Arc<str>,
    meters: Arc<Meters>,
}

impl Lead {
    pub fn meter(&self, system: &str) -> Meter {
        Meter {
            system: system.into(),
            meters: self.tools.meters.clone(),
        }
    }
}

impl Meter {
    /// `call` is a kind of request or a command's name, and never comes from a user.
    pub fn called(&self, call: &'static str, succeeded: bool, took: Duration) {
        self.meters.called(&self.system, call, succeeded, took);
    }
}

//! The servers as the last leader listed them. By a node's next start, all those in its configuration may have been replaced.

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::files::{self, Durability};

const FILE: &str = "servers";

#[derive(Serialize, Deserialize)]
pub(crate) struct KnownServers {
    /// A node that has been given other addresses since may be meant for another cluster.
    configured: Vec<String>,
    learnt: Vec<String>,
}

impl KnownServers {
    pub(crate) fn recall(config: &Config) -> Vec<String> {
        let known = files::load::<Self>(&config.state_dir.join(FILE))
            .ok()
            .flatten();
        known
            .filter(|known| known.configured == config.servers)
            .map(|known| known.learnt)
            .unwrap_or_default()
    }

    pub(crate) fn note(config: &Config, learnt: &[String]) {
        let known = Self {
            configured: config.servers.clone(),
            learnt: learnt.into(),
        };
        if let Err(error) = files::save(&config.state_dir.join(FILE), &known, Durability::PowerLoss)
        {
            tracing::debug!("cannot note the servers' addresses: {error}");
        }
    }
}

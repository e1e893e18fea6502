//! Rules about other runs. Each counts some of them in each *domain*: the nodes that have one value
//! of a label, the rule's key.

use std::fmt;

use super::{Labels, Selector};

/// What other runs' rules see of a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub namespace: String,
    pub namespace_labels: Labels,
    pub labels: Labels,
}

/// Some runs. With neither namespaces nor a selector of them, none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Peers {
    pub labels: Selector,
    pub namespaces: Vec<String>,
    /// Selects further namespaces.
    pub namespace_labels: Option<Selector>,
}

impl Peers {
    pub fn include(&self, run: &Identity) -> bool {
        let selects = |it: &Selector| it.matches(&run.namespace_labels);
        self.labels.matches(&run.labels)
            && (self.namespaces.contains(&run.namespace)
                || self.namespace_labels.as_ref().is_some_and(selects))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeerTerm {
    pub peers: Peers,
    pub key: String,
}

impl fmt::Display for PeerTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peers.labels.0.is_empty() {
            true => write!(f, "by {}", self.key),
            false => write!(f, "{} by {}", self.peers.labels, self.key),
        }
    }
}

/// No domain may get more than `max_skew` peers beyond the one with fewest. Runs that are stopping
/// do not count.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SpreadRule {
    pub term: PeerTerm,
    pub max_skew: u32,
    /// With fewer domains than this, the fewest count as zero.
    pub min_domains: u32,
    /// Otherwise it only counts in the score.
    pub is_hard: bool,
    /// Whether to leave out the nodes that the run does not select.
    pub honours_selector: bool,
    /// Whether to leave out the nodes whose taints it does not tolerate.
    pub honours_taints: bool,
}

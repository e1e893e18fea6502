//! What a run's volumes demand of its node.

use super::{NodeSelector, Shared};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Storage {
    /// The claims that are tied to some nodes, by name.
    pub sites: Vec<(String, Shared<NodeSelector>)>,
    /// The smallest first.
    pub open: Vec<OpenClaim>,
    /// Without repeats.
    pub attachments: Vec<Attachment>,
    /// The claims that only one run may use at a time.
    pub exclusive: Vec<String>,
    /// The nodes for which making a volume has failed. They come last.
    pub refused_by: Option<Shared<NodeSelector>>,
    /// What has to happen before any node will do, as a sentence for its owner.
    pub obstacle: Option<String>,
}

/// A claim that gets its volume once the run has a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OpenClaim {
    /// Unique in its pool.
    pub name: String,
    /// It takes the first of these that its node can reach and that no other claim has taken.
    pub volumes: Shared<Vec<FreeVolume>>,
    /// The nodes for which a volume can be made otherwise.
    pub provisioned_on: Option<Shared<NodeSelector>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FreeVolume {
    pub name: String,
    pub sites: Shared<NodeSelector>,
}

/// A volume that counts once against its node's limit for the driver, however many runs use it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attachment {
    pub driver: String,
    pub volume: String,
}

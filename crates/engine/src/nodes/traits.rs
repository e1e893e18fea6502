//! Tests of a node's labels, taints and cordon.

use muster_model::rules::{NodeSelector, NodeTraits, Profile, Shared, Tolerations};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TraitFilter {
    /// No node passes, for this reason.
    Obstacle(String),
    Uncordoned,
    Tolerated(Shared<Tolerations>),
    /// It tolerates even the taints that only advise against work.
    Welcomed(Shared<Tolerations>),
    Selected(Shared<NodeSelector>),
    /// The nodes that can reach a claim's volume.
    Volume(String, Shared<NodeSelector>),
}

impl TraitFilter {
    /// In the order in which they get the blame.
    pub(super) fn all_of(profile: &Profile) -> impl Iterator<Item = Self> {
        let demands = &profile.demands;
        let own = [
            profile.obstacle().map(|why| Self::Obstacle(why.to_owned())),
            (!demands.tolerations.of_cordon).then_some(Self::Uncordoned),
            Some(Self::Tolerated(demands.tolerations.clone())),
            demands.nodes.clone().map(Self::Selected),
        ];
        let sites = profile.storage.iter().flat_map(|storage| &storage.sites);
        let volumes = sites.map(|(claim, nodes)| Self::Volume(claim.clone(), nodes.clone()));
        own.into_iter().flatten().chain(volumes)
    }

    pub(super) fn admits(&self, name: &str, node: &NodeTraits) -> bool {
        match self {
            Self::Obstacle(_) => false,
            Self::Uncordoned => !node.cordoned,
            Self::Tolerated(tolerations) => tolerations.barred_by(node).is_none(),
            Self::Welcomed(tolerations) => !tolerations.is_discouraged_by(node),
            Self::Selected(nodes) | Self::Volume(_, nodes) => nodes.admits(name, &node.labels),
        }
    }

    pub(super) fn reason(&self) -> String {
        match self {
            Self::Obstacle(text) => text.clone(),
            Self::Uncordoned => "cordoned".to_owned(),
            Self::Tolerated(_) | Self::Welcomed(_) => "untolerated taint".to_owned(),
            Self::Selected(nodes) => format!("node selector {}", **nodes),
            Self::Volume(claim, nodes) => format!("the volume of claim {claim} needs {}", **nodes),
        }
    }

    pub(super) fn reason_on(&self, node: &NodeTraits) -> Option<String> {
        let Self::Tolerated(tolerations) = self else {
            return None;
        };
        let taint = tolerations.barred_by(node)?;
        Some(format!("untolerated taint {taint}"))
    }

    pub(super) fn complaint(&self) -> String {
        match self {
            Self::Obstacle(text) => text.clone(),
            Self::Uncordoned => "every node is cordoned".to_owned(),
            Self::Tolerated(_) | Self::Welcomed(_) => {
                "every open node has a taint that it does not tolerate".to_owned()
            }
            Self::Selected(_) => format!("no node that it may use meets the {}", self.reason()),
            Self::Volume(..) => format!("{}, and no node that it may use has that", self.reason()),
        }
    }
}

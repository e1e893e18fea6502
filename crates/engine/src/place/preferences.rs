//! The terms of the score of a shape that has a profile. Their weights are kube-scheduler's, beside
//! a weight of one for packing.

use std::sync::Arc;

use muster_model::metrics::{Term, Terms};
use muster_model::rules::Profile;

use crate::affinity::Rules;
use crate::ids::{Slot, SlotSet};
use crate::nodes::{Filter, Fleet, TraitFilter};

const TAINTS: f32 = 3.0;
const NODES: f32 = 2.0;
const PEERS: f32 = 2.0;
const SPREAD: f32 = 2.0;

pub(super) struct Preferences {
    /// The nodes with no taint that advises against it.
    welcoming: Arc<SlotSet>,
    /// Those that have failed to make a volume for it, which counts like such a taint.
    refusing: Option<Arc<SlotSet>>,
    liked: Vec<(Arc<SlotSet>, f32)>,
}

impl Preferences {
    pub(super) fn new(profile: &Profile, fleet: &mut Fleet) -> Self {
        let (demands, storage) = (&profile.demands, profile.storage.as_ref());
        let mut passing = |filter| fleet.passing(&Filter::Traits(filter));
        let total: f32 = demands
            .preferred_nodes
            .iter()
            .map(|(_, weight)| *weight as f32)
            .sum();
        let liked = demands.preferred_nodes.iter().map(|(nodes, weight)| {
            let weight = NODES * *weight as f32 / total.max(1.0);
            (passing(TraitFilter::Selected(nodes.clone())), weight)
        });
        Self {
            liked: liked.collect(),
            refusing: (storage.and_then(|storage| storage.refused_by.clone()))
                .map(|nodes| passing(TraitFilter::Selected(nodes))),
            welcoming: passing(TraitFilter::Welcomed(demands.tolerations.clone())),
        }
    }

    /// Every node gets both terms, so that their mean orders nodes as their sum does.
    #[inline]
    pub(super) fn add_terms(&self, rules: Rules<'_>, slot: Slot, terms: &mut Terms) {
        let refuses = self
            .refusing
            .as_ref()
            .is_some_and(|nodes| nodes.contains(slot));
        let unwelcome = f32::from(u8::from(refuses || !self.welcoming.contains(slot)));
        let liked = self.liked.iter().filter(|(nodes, _)| nodes.contains(slot));
        let of_node = liked.fold(-TAINTS * unwelcome, |sum, (_, weight)| sum + weight);
        terms.set(Term::Affinity, of_node);
        let of_peers = PEERS * rules.company(slot) - SPREAD * rules.crowding(slot);
        terms.set(Term::Spread, of_peers);
    }
}

//! A pod's rules about other pods.

use muster_model::rules::{Demands, PeerTerm, Peers, Requirement, SpreadRule};
use serde::Deserialize;

use super::error::{SelectorError, Unsupported};
use super::{LabelSelector, read};
use crate::objects::Template;

/// A `podAffinity` or a `podAntiAffinity`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PeerAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<Term>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WeightedTerm>,
}

impl PeerAffinity {
    pub(super) fn required(&self, namespace: &str) -> Result<Vec<PeerTerm>, SelectorError> {
        let terms = self.required.iter();
        terms.map(|term| term.translate(namespace)).collect()
    }

    pub(super) fn preferred(
        &self,
        namespace: &str,
        sign: i32,
    ) -> impl Iterator<Item = (PeerTerm, i32)> {
        self.preferred.iter().filter_map(move |it| {
            let term = it.pod_affinity_term.translate(namespace).ok()?;
            Some((term, sign * it.weight.clamp(1, 100)))
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WeightedTerm {
    weight: i32,
    pod_affinity_term: Term,
}

/// The API server has merged `matchLabelKeys` and `mismatchLabelKeys` into the selector.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    label_selector: Option<LabelSelector>,
    namespaces: Vec<String>,
    namespace_selector: Option<LabelSelector>,
    topology_key: String,
}

impl Term {
    fn translate(&self, namespace: &str) -> Result<PeerTerm, SelectorError> {
        let namespace_labels = self.namespace_selector.as_ref();
        let names_none = self.namespaces.is_empty() && namespace_labels.is_none();
        let peers = match &self.label_selector {
            None => Peers::default(),
            Some(selector) => Peers {
                labels: selector.translate()?,
                namespaces: match names_none {
                    true => vec![namespace.to_owned()],
                    false => self.namespaces.clone(),
                },
                namespace_labels: namespace_labels.map(|it| it.translate()).transpose()?,
            },
        };
        let key = self.topology_key.clone();
        Ok(PeerTerm { peers, key })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Constraint {
    max_skew: u32,
    topology_key: String,
    when_unsatisfiable: String,
    label_selector: Option<LabelSelector>,
    min_domains: u32,
    match_label_keys: Vec<String>,
    node_affinity_policy: String,
    node_taints_policy: String,
}

impl Constraint {
    fn peers(&self, pod: &Template) -> Result<Peers, SelectorError> {
        let Some(selector) = &self.label_selector else {
            return Ok(Peers::default());
        };
        let mut labels = selector.translate()?;
        for key in &self.match_label_keys {
            let own = pod.labels.get(key).map(|it| Requirement::equal(key, it));
            let new = own.filter(|it| !labels.0.contains(it));
            labels.0.extend(new);
        }
        // Here, unlike anywhere else, kube-scheduler counts no pod for an empty selector.
        let namespace = (!labels.0.is_empty()).then(|| pod.namespace.clone());
        Ok(Peers {
            labels,
            namespaces: namespace.into_iter().collect(),
            namespace_labels: None,
        })
    }
}

pub(super) fn add_spread(pod: &Template, demands: &mut Demands) -> Result<(), Unsupported> {
    const FIELD: &str = "topologySpreadConstraints";
    for constraint in read::<Vec<Constraint>>(pod.spread.as_ref(), FIELD)? {
        let is_hard = constraint.when_unsatisfiable != "ScheduleAnyway";
        let peers = match constraint.peers(pod) {
            Ok(peers) => peers,
            Err(source) if is_hard => {
                return Err(Unsupported::Selector {
                    field: FIELD,
                    source,
                });
            }
            Err(_) => continue,
        };
        demands.spread.push(SpreadRule {
            max_skew: constraint.max_skew,
            min_domains: constraint.min_domains,
            is_hard,
            honours_selector: constraint.node_affinity_policy != "Ignore",
            honours_taints: constraint.node_taints_policy == "Honor",
            term: PeerTerm {
                peers,
                key: constraint.topology_key,
            },
        });
    }
    Ok(())
}

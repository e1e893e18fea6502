//! How a placement was decided, or why none could be.

use std::collections::BTreeMap;

use muster_model::metrics::{self as model, Term};
use muster_model::time::Span;

use super::resources::FlatResources;
use super::shape::{or_null, shapes};

shapes! {
    pub struct Metrics {
        nodes_evaluated: u32,
        nodes_filtered: u32,
        nodes_exhausted: u32,
        nodes_in_pool: u32,
        node_pool: String,
        nodes_available: BTreeMap<String, u32>,
        #[serde(serialize_with = "or_null")]
        class_filtered: BTreeMap<String, u32>,
        #[serde(serialize_with = "or_null")]
        constraint_filtered: BTreeMap<String, u32>,
        #[serde(serialize_with = "or_null")]
        class_exhausted: BTreeMap<String, u32>,
        #[serde(serialize_with = "or_null")]
        dimension_exhausted: BTreeMap<String, u32>,
        quota_exhausted: Option<Vec<String>>,
        resources_exhausted: Option<BTreeMap<String, FlatResources>>,
        scores: Option<BTreeMap<String, f64>>,
        #[serde(serialize_with = "or_null")]
        score_meta_data: Vec<NodeScore>,
        allocation_time: Span,
        coalesced_failures: u32,
    }

    pub struct NodeScore {
        node_id as "NodeID": String,
        scores: BTreeMap<String, f32>,
        norm_score: f32,
    }
}

impl From<&model::Metrics> for Metrics {
    fn from(metrics: &model::Metrics) -> Self {
        Self {
            nodes_evaluated: metrics.nodes_evaluated,
            nodes_filtered: metrics.nodes_filtered,
            nodes_exhausted: metrics.nodes_exhausted,
            nodes_in_pool: metrics.nodes_in_pool,
            nodes_available: metrics.nodes_available.clone(),
            class_filtered: metrics.class_filtered.clone(),
            constraint_filtered: metrics.constraint_filtered.clone(),
            class_exhausted: metrics.class_exhausted.clone(),
            dimension_exhausted: metrics.dimension_exhausted.clone(),
            quota_exhausted: metrics.held.clone().map(|held| vec![held]),
            coalesced_failures: metrics.coalesced_failures,
            ..Self::default()
        }
    }
}

impl Metrics {
    /// The value of `FailedTGAllocs`.
    pub fn by_group(failures: &BTreeMap<String, model::Metrics>) -> BTreeMap<String, Self> {
        let convert = |(group, metrics): (&String, _)| (group.clone(), Self::from(metrics));
        failures.iter().map(convert).collect()
    }
}

impl From<&model::NodeScore> for NodeScore {
    fn from(score: &model::NodeScore) -> Self {
        // Nomad shows these as 0 where they do not apply, and leaves them out of the mean.
        let always = [Term::AntiAffinity, Term::ReschedulePenalty, Term::Affinity];
        let terms = always.map(|term| (term, 0.0)).into_iter();
        Self {
            node_id: score.node.to_string(),
            scores: terms
                .chain(score.terms.iter())
                .map(|(term, value)| (term.to_string(), value))
                .collect(),
            norm_score: score.terms.mean(),
        }
    }
}

//! How a placement was decided, or why none could be.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::id::NodeId;
use crate::is_default;
use crate::job::JobType;
use crate::word::words;

/// What became of the nodes that were considered. Maps count nodes by reason, class or datacenter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub nodes_in_pool: u32,
    pub nodes_evaluated: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub nodes_filtered: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub nodes_exhausted: u32,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub nodes_available: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub class_filtered: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub constraint_filtered: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub class_exhausted: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub dimension_exhausted: BTreeMap<String, u32>,
    /// Further allocations of the group that failed for the same reasons.
    #[serde(skip_serializing_if = "is_default")]
    pub coalesced_failures: u32,
    /// What holds the work back, if that is not a lack of room: a dependency, a rule of its queue,
    /// or another job's reservation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<String>,
}

impl Metrics {
    /// How `held` begins if room is reserved for another job. A holder in the same namespace follows
    /// as `job "ID"`.
    pub const RESERVED: &str = "the room that it fits in is reserved for ";
    /// What stands for a holder in another namespace, whose name the reader may have no right to.
    pub const UNNAMED_HOLDER: &str = "work in another namespace";
    /// In the reason of work for which not even empty nodes would have room.
    pub const NEVER_FITS: &str = "the present nodes could never fit it";

    /// How many allocations a failure leaves waiting. A system job waits only on nodes that are full.
    pub fn queued(&self, job_type: JobType) -> u32 {
        if job_type.is_system() && self.nodes_exhausted == 0 && self.held.is_none() {
            0
        } else {
            self.coalesced_failures + 1
        }
    }
}

words! {
    /// One part of a node's score.
    ///
    /// Stored scores number the terms by their place here, so new ones go last.
    #[derive(VariantArray)]
    pub enum Term {
        Fit = "binpack",
        AntiAffinity = "job-anti-affinity",
        ReschedulePenalty = "node-reschedule-penalty",
        Affinity = "node-affinity",
        Devices = "devices",
        Spread = "allocation-spread",
        Preemption = "preemption",
    }
}

/// The terms that apply to one node. Its score is their mean.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Terms {
    values: [f32; Term::VARIANTS.len()],
    present: u8,
}

impl Terms {
    #[inline]
    pub fn set(&mut self, term: Term, value: f32) {
        self.values[term as usize] = value;
        self.present |= 1 << term as u8;
    }

    pub fn iter(&self) -> impl Iterator<Item = (Term, f32)> {
        let present = |term: &Term| self.present & (1 << *term as u8) != 0;
        Term::VARIANTS
            .iter()
            .copied()
            .filter(present)
            .map(|term| (term, self.values[term as usize]))
    }

    #[inline]
    pub fn count(&self) -> u8 {
        self.present.count_ones().try_into().unwrap_or(u8::MAX)
    }

    #[inline]
    pub fn sum(&self) -> f32 {
        self.values.iter().sum()
    }

    pub fn mean(&self) -> f32 {
        self.sum() / f32::from(self.count().max(1))
    }
}

/// A map from term number to value: every allocation stores a few of these.
impl Serialize for Terms {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(Some(self.count().into()))?;
        for (term, value) in self.iter() {
            map.serialize_entry(&(term as u8), &value)?;
        }
        map.end()
    }
}

impl<'de> Deserialize<'de> for Terms {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut terms = Self::default();
        for (number, value) in BTreeMap::<u8, f32>::deserialize(deserializer)? {
            if let Some(term) = Term::VARIANTS.get(usize::from(number)) {
                terms.set(*term, value);
            }
        }
        Ok(terms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeScore {
    #[serde(rename = "n")]
    pub node: NodeId,
    #[serde(rename = "t")]
    pub terms: Terms,
}

//! The objects that say where volumes are, and can be made.

use std::collections::BTreeMap;

use muster_model::rules::{
    Attachment, Condition, Labels, NodeSelector, NodeTerm, Requirement, Selector, Shared,
};
use serde::{Deserialize, Deserializer};

use crate::objects::Meta;
use crate::quantity;
use crate::rules::{LabelSelector, NodeTerms};

pub(super) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
/// It outranks `storageClassName`.
const OLD_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Each label of a zone or region, and the one that it replaced.
const ZONE_LABELS: [(&str, &str); 2] = [
    (
        "topology.kubernetes.io/zone",
        "failure-domain.beta.kubernetes.io/zone",
    ),
    (
        "topology.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/region",
    ),
];

/// A PersistentVolumeClaim.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Claim {
    pub(super) metadata: Meta,
    pub(super) spec: ClaimSpec,
    pub(super) status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ClaimSpec {
    pub(super) access_modes: Vec<String>,
    pub(super) volume_name: String,
    selector: LabelSelector,
    resources: Requests,
    storage_class_name: Option<String>,
    volume_mode: Option<String>,
    volume_attributes_class_name: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Requests {
    #[serde(deserialize_with = "bytes")]
    requests: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    pub(super) phase: String,
}

/// The `storage` in a list of resources.
fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let all = BTreeMap::<String, String>::deserialize(deserializer)?;
    let parse = |text: &String| quantity::parse(text, 0).unwrap_or(i64::MAX);
    Ok(all.get("storage").map_or(0, parse))
}

fn class_of<'a>(meta: &'a Meta, named: Option<&'a str>) -> &'a str {
    let old = meta.annotations.get(OLD_CLASS).map(String::as_str);
    old.or(named).unwrap_or_default()
}

/// What a claim asks of a volume that exists.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    class: String,
    bytes: i64,
    access_modes: Vec<String>,
    mode: Option<String>,
    attributes: String,
    /// `None` if no volume can be known to match.
    labels: Option<Selector>,
}

impl Claim {
    pub(super) fn key(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub(super) fn class(&self) -> &str {
        class_of(&self.metadata, self.spec.storage_class_name.as_deref())
    }

    pub(super) fn bytes(&self) -> i64 {
        self.spec.resources.requests
    }

    pub(super) fn is_bound(&self) -> bool {
        !self.spec.volume_name.is_empty() && self.metadata.annotations.contains_key(BIND_COMPLETED)
    }

    pub(super) fn selected_node(&self) -> Option<&str> {
        self.metadata.annotation(SELECTED_NODE)
    }

    pub(super) fn wanted(&self) -> Wanted {
        let spec = &self.spec;
        Wanted {
            class: self.class().to_owned(),
            bytes: self.bytes(),
            access_modes: spec.access_modes.clone(),
            mode: spec.volume_mode.clone(),
            attributes: (spec.volume_attributes_class_name.clone()).unwrap_or_default(),
            labels: spec.selector.translate().ok(),
        }
    }
}

/// A PersistentVolume.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Volume {
    pub(super) metadata: Meta,
    pub(super) spec: VolumeSpec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct VolumeSpec {
    #[serde(deserialize_with = "bytes")]
    pub(super) capacity: i64,
    pub(super) claim_ref: Option<Reference>,
    node_affinity: Sites,
    access_modes: Vec<String>,
    storage_class_name: Option<String>,
    volume_mode: Option<String>,
    volume_attributes_class_name: Option<String>,
    csi: Option<Csi>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Reference {
    namespace: String,
    name: String,
    uid: String,
}

impl Reference {
    pub(super) fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Csi {
    driver: String,
    volume_handle: String,
}

/// `None` for any node. If the terms cannot be evaluated, no node meets them.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "WrittenSites")]
struct Sites(Option<Shared<NodeSelector>>);

#[derive(Deserialize)]
struct WrittenSites {
    required: Option<NodeTerms>,
}

impl From<WrittenSites> for Sites {
    fn from(WrittenSites { required }: WrittenSites) -> Self {
        Self(required.map(|it| it.translate().unwrap_or(NodeSelector(Vec::new())).into()))
    }
}

impl Volume {
    pub(super) fn sites(&self) -> Option<&Shared<NodeSelector>> {
        self.spec.node_affinity.0.as_ref()
    }

    /// The nodes of the zones that its labels name, and those that have no zone or region at all.
    pub(super) fn zones(&self) -> Option<NodeSelector> {
        let test = |key: &str, condition| Requirement {
            key: key.to_owned(),
            condition,
        };
        let among = |key: &str| {
            let values = self.metadata.label(key)?.split("__");
            Some(Condition::In(values.map(|it| it.trim().into()).collect()))
        };
        let mut terms = vec![Vec::new()];
        for (new, old) in ZONE_LABELS {
            for term in &mut terms {
                term.extend(among(new).map(|it| test(new, it)));
            }
            if let Some(among) = among(old) {
                let by_old = [test(old, among.clone())];
                let by_new = [test(old, Condition::Absent), test(new, among)];
                let either = |term: &Vec<_>| [&by_old[..], &by_new].map(|it| [term, it].concat());
                terms = terms.iter().flat_map(either).collect();
            }
        }
        if terms[0].is_empty() {
            return None;
        }
        let keys = ZONE_LABELS.iter().flat_map(|it| [it.0, it.1]);
        terms.push(keys.map(|key| test(key, Condition::Absent)).collect());
        Some(any_of(terms))
    }

    pub(super) fn attachment(&self) -> Option<Attachment> {
        self.spec.csi.as_ref().map(|csi| Attachment {
            driver: csi.driver.clone(),
            volume: csi.volume_handle.clone(),
        })
    }

    pub(super) fn is_for(&self, claim: &Claim) -> bool {
        let meta = &claim.metadata;
        self.spec.claim_ref.as_ref().is_some_and(|it| {
            (&it.namespace, &it.name) == (&meta.namespace, &meta.name)
                && (it.uid.is_empty() || it.uid == meta.uid)
        })
    }

    /// All that is asked of a volume that someone has set aside for the claim.
    pub(super) fn could_hold(&self, wanted: &Wanted) -> bool {
        let spec = &self.spec;
        let attributes = spec.volume_attributes_class_name.as_deref();
        self.metadata.deletion_timestamp.is_none()
            && class_of(&self.metadata, spec.storage_class_name.as_deref()) == wanted.class
            && spec.capacity >= wanted.bytes
            && spec.volume_mode == wanted.mode
            && attributes.unwrap_or_default() == wanted.attributes
    }

    pub(super) fn is_free_for(&self, wanted: &Wanted) -> bool {
        self.spec.claim_ref.is_none()
            && self.status.phase == "Available"
            && self.could_hold(wanted)
            && (wanted.access_modes.iter()).all(|it| self.spec.access_modes.contains(it))
            && (wanted.labels.iter()).any(|it| it.matches(&self.metadata.labels))
    }

    pub(super) fn is_reachable_from(&self, node: &str, labels: &Labels) -> bool {
        self.sites().is_none_or(|it| it.admits(node, labels))
    }
}

fn any_of(terms: impl IntoIterator<Item = Vec<Requirement>>) -> NodeSelector {
    let term = |all| NodeTerm {
        labels: Selector(all),
        name: Vec::new(),
    };
    NodeSelector(terms.into_iter().map(term).collect())
}

/// A StorageClass.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Class {
    pub(super) metadata: Meta,
    provisioner: String,
    volume_binding_mode: String,
    allowed_topologies: Vec<Topology>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Topology {
    match_label_expressions: Vec<TopologyLabel>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct TopologyLabel {
    key: String,
    values: Vec<String>,
}

impl Class {
    pub(super) fn waits_for_pod(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }

    pub(super) fn provisioner(&self) -> Option<&str> {
        Some(self.provisioner.as_str()).filter(|it| !["", NO_PROVISIONER].contains(it))
    }

    /// The nodes for which it can make a volume.
    pub(super) fn provisioned_on(&self) -> Option<NodeSelector> {
        self.provisioner()?;
        if self.allowed_topologies.is_empty() {
            return Some(NodeSelector::any_node());
        }
        let test = |label: &TopologyLabel| Requirement {
            key: label.key.clone(),
            condition: Condition::In(label.values.clone()),
        };
        let terms = (self.allowed_topologies.iter()).map(|it| &it.match_label_expressions);
        let terms = terms.filter(|labels| !labels.is_empty());
        Some(any_of(terms.map(|it| it.iter().map(test).collect())))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CsiNode {
    pub(super) metadata: Meta,
    spec: CsiNodeSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct CsiNodeSpec {
    drivers: Option<Vec<Driver>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Driver {
    name: String,
    allocatable: Allocatable,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Allocatable {
    count: Option<u32>,
}

impl CsiNode {
    pub(super) fn attach_limits(&self) -> Vec<(String, u32)> {
        let drivers = self.spec.drivers.iter().flatten();
        let limit = |driver: &Driver| Some((driver.name.clone(), driver.allocatable.count?));
        drivers.filter_map(limit).collect()
    }
}

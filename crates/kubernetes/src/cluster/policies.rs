//! The objects that bear on many pods: namespaces, priority classes and PodGroups.

use foldhash::{HashMap, HashSet};
use muster_model::rules::Labels;

use super::agenda::Agenda;
use super::task::Tasks;
use crate::metadata::{Flavour, GroupKey, Intent, Terms, allows_eviction};
use crate::objects::{self, PodGroupSpec};
use crate::watch::Update;

#[derive(Default)]
pub(super) struct Policies {
    namespaces: HashMap<String, Namespace>,
    /// Whether each priority class lets its pods be evicted.
    classes: HashMap<String, bool>,
    pod_groups: HashMap<GroupKey, PodGroupSpec>,
}

#[derive(PartialEq)]
pub(crate) struct Namespace {
    labels: Labels,
    terms: Terms,
}

pub(crate) fn namespace(object: objects::Namespace) -> (String, Namespace) {
    let terms = Terms::of(&object.metadata);
    let labels = object.metadata.labels;
    (object.metadata.name, Namespace { labels, terms })
}

pub(crate) fn priority_class(object: objects::PriorityClass) -> (String, bool) {
    let opts_out = allows_eviction(&object.metadata) == Ok(Some(false));
    (object.metadata.name, !opts_out)
}

pub(crate) fn pod_group(flavour: Flavour, object: objects::PodGroup) -> (GroupKey, PodGroupSpec) {
    let meta = object.metadata;
    (
        GroupKey::new(flavour, &meta.namespace, &meta.name),
        object.spec,
    )
}

impl Policies {
    pub(super) fn labels_of(&self, namespace: &str) -> Labels {
        let known = self.namespaces.get(namespace);
        known.map(|known| known.labels.clone()).unwrap_or_default()
    }

    pub(super) fn terms_of(&self, namespace: &str) -> Option<&Terms> {
        Some(&self.namespaces.get(namespace)?.terms)
    }

    pub(super) fn pod_group(&self, key: &GroupKey) -> Option<&PodGroupSpec> {
        self.pod_groups.get(key)
    }

    pub(super) fn allows_eviction(&self, intent: &Intent) -> bool {
        let of_class = || self.classes.get(&intent.priority_class).copied();
        intent.allows_eviction.or_else(of_class).unwrap_or(true)
    }

    pub(super) fn take_namespaces(
        &mut self,
        update: Update<(String, Namespace)>,
        tasks: &mut Tasks,
        agenda: &mut Agenda,
    ) {
        let changed = update.apply_to(&mut self.namespaces, |_| true);
        if changed.is_empty() {
            return;
        }
        for task in tasks.iter_mut() {
            if changed.contains(&*task.facts.pod.namespace) {
                task.shape = None;
                agenda.tasks.insert(task.id);
                agenda.apps.extend(task.app);
            }
        }
    }

    pub(super) fn take_priority_classes(
        &mut self,
        update: Update<(String, bool)>,
        tasks: &Tasks,
        agenda: &mut Agenda,
    ) {
        let changed = update.apply_to(&mut self.classes, |_| true);
        for task in tasks.iter() {
            let intent = task.facts.intent.as_ref();
            if intent.is_some_and(|intent| changed.contains(&intent.priority_class)) {
                agenda.tasks.insert(task.id);
            }
        }
    }

    /// Returns the PodGroups that changed.
    pub(super) fn take_pod_groups(
        &mut self,
        flavour: Flavour,
        update: Update<(GroupKey, PodGroupSpec)>,
    ) -> HashSet<GroupKey> {
        update.apply_to(&mut self.pod_groups, |key| key.flavour == flavour)
    }
}

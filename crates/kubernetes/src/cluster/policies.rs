//! Following what bears on many pods: namespaces, priority classes, budgets and PodGroups.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use muster_model::rules::{Labels, Selector};

use super::Cluster;
use crate::metadata::{Flavour, GroupKey, Intent, Terms, allows_eviction};
use crate::objects::{self, PodGroupSpec};
use crate::rules;
use crate::states::TaskState;
use crate::watch::Update;

#[derive(Default)]
pub(super) struct Policies {
    namespaces: HashMap<String, Namespace>,
    /// Whether each priority class lets its pods be evicted.
    classes: HashMap<String, bool>,
    /// By namespace and name.
    budgets: HashMap<(String, String), Budget>,
    with_budgets: HashSet<String>,
    pub(super) pod_groups: HashMap<GroupKey, PodGroupSpec>,
}

#[derive(PartialEq)]
pub(crate) struct Namespace {
    labels: Labels,
    terms: Terms,
}

#[derive(PartialEq)]
pub(crate) struct Budget {
    /// `None` selects no pod.
    selector: Option<Selector>,
    allowed: usize,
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

pub(crate) fn budget(object: objects::Budget) -> ((String, String), Budget) {
    let budget = Budget {
        selector: object.spec.selector.as_ref().and_then(rules::selector),
        allowed: object.status.disruptions_allowed.try_into().unwrap_or(0),
    };
    ((object.metadata.namespace, object.metadata.name), budget)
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
        known.map(|it| it.labels.clone()).unwrap_or_default()
    }

    pub(super) fn terms_of(&self, namespace: &str) -> Option<&Terms> {
        Some(&self.namespaces.get(namespace)?.terms)
    }

    pub(super) fn allows_eviction(&self, intent: &Intent) -> bool {
        let of_class = || self.classes.get(&intent.priority_class).copied();
        intent.allows_eviction.or_else(of_class).unwrap_or(true)
    }

    pub(super) fn has_budgets(&self, namespace: &str) -> bool {
        self.with_budgets.contains(namespace)
    }
}

/// Applies an update to the keys that are `in_scope` for it, and returns those that changed.
fn absorb<K: Clone + Eq + Hash, V: PartialEq>(
    map: &mut HashMap<K, V>,
    update: Update<(K, V)>,
    in_scope: impl Fn(&K) -> bool,
) -> HashSet<K> {
    let (gone, present) = match update {
        Update::Changed(entry) => (Vec::new(), vec![entry]),
        Update::Deleted((key, _)) => (vec![key], Vec::new()),
        Update::Listed(all) => {
            let listed: HashSet<_> = all.iter().map(|it| &it.0).collect();
            let gone = map.keys().filter(|it| in_scope(it) && !listed.contains(it));
            (gone.cloned().collect(), all)
        }
    };
    let mut changed: HashSet<_> =
        (gone.into_iter().filter(|it| map.remove(it).is_some())).collect();
    for (key, value) in present {
        if map.get(&key) != Some(&value) {
            changed.insert(key.clone());
            map.insert(key, value);
        }
    }
    changed
}

impl Cluster {
    pub(crate) fn take_namespaces(&mut self, update: Update<(String, Namespace)>) {
        let changed = absorb(&mut self.policies.namespaces, update, |_| true);
        if changed.is_empty() {
            return;
        }
        for (id, task) in &mut self.tasks {
            if changed.contains(&*task.facts.pod.namespace) {
                task.shape = None;
                self.dirty.tasks.insert(*id);
                self.dirty.apps.extend(task.app);
            }
        }
    }

    pub(crate) fn take_priority_classes(&mut self, update: Update<(String, bool)>) {
        let changed = absorb(&mut self.policies.classes, update, |_| true);
        for (id, task) in &self.tasks {
            if (task.facts.intent.as_ref()).is_some_and(|it| changed.contains(&it.priority_class)) {
                self.dirty.tasks.insert(*id);
            }
        }
    }

    pub(crate) fn take_pod_groups(
        &mut self,
        flavour: Flavour,
        update: Update<(GroupKey, PodGroupSpec)>,
    ) {
        let groups = &mut self.policies.pod_groups;
        let changed = absorb(groups, update, |it| it.flavour == flavour);
        if changed.is_empty() {
            return;
        }
        self.dirty.tasks.extend(&self.strays);
        for (id, app) in &self.apps {
            if changed.iter().any(|it| app.crews.contains_key(&it.path)) {
                self.dirty.apps.insert(*id);
            }
        }
    }

    pub(crate) fn take_budgets(&mut self, update: Update<((String, String), Budget)>) {
        let policies = &mut self.policies;
        if !absorb(&mut policies.budgets, update, |_| true).is_empty() {
            policies.with_budgets = policies.budgets.keys().map(|it| it.0.clone()).collect();
            self.dirty.budgets.is_due = true;
        }
    }

    /// Shelters the pods of each budget, but for as many as it allows: those that would go first.
    pub(super) fn apply_budgets(&mut self) {
        let mut running: HashMap<&str, Vec<_>> = HashMap::default();
        for (id, task) in &self.tasks {
            let (facts, namespace) = (&task.facts, &*task.facts.pod.namespace);
            if let Some(intent) = facts.intent.as_ref().filter(|_| facts.node.is_some())
                && self.policies.has_budgets(namespace)
                && (facts.ends.is_none() || task.state == TaskState::Killing)
            {
                // The budget's status may not yet count those that we are deleting.
                let rank = (
                    task.state != TaskState::Killing,
                    intent.priority,
                    Reverse(*id),
                );
                running
                    .entry(namespace)
                    .or_default()
                    .push((rank, *id, task));
            }
        }
        (running.values_mut()).for_each(|tasks| tasks.sort_unstable_by_key(|it| it.0));
        let mut sheltered = HashSet::default();
        for ((namespace, _), budget) in &self.policies.budgets {
            let (Some(selector), Some(tasks)) = (&budget.selector, running.get(&**namespace))
            else {
                continue;
            };
            let covered = (tasks.iter()).filter(|it| selector.matches(&it.2.facts.template.labels));
            sheltered.extend(covered.skip(budget.allowed).map(|it| it.1));
        }
        for (id, task) in &mut self.tasks {
            if task.is_budgeted != sheltered.contains(id) {
                task.is_budgeted = !task.is_budgeted;
                self.dirty.tasks.insert(*id);
            }
        }
    }
}

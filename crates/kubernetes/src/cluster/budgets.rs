//! Disruption budgets, and which pods they protect from eviction.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use muster_model::rules::Selector;

use super::agenda::Agenda;
use super::task::Tasks;
use crate::states::TaskState;
use crate::watch::Update;
use crate::{objects, rules};

/// By namespace and name.
#[derive(Default)]
pub(super) struct Budgets(HashMap<(String, String), Budget>);

#[derive(PartialEq)]
pub(crate) struct Budget {
    /// `None` selects no pod.
    selector: Option<Selector>,
    allowed: usize,
}

pub(crate) fn budget(object: objects::Budget) -> ((String, String), Budget) {
    let budget = Budget {
        selector: object.spec.selector.as_ref().and_then(rules::selector),
        allowed: object.status.disruptions_allowed.try_into().unwrap_or(0),
    };
    ((object.metadata.namespace, object.metadata.name), budget)
}

impl Budgets {
    pub(super) fn take(&mut self, update: Update<((String, String), Budget)>, agenda: &mut Agenda) {
        if !update.apply_to(&mut self.0, |_| true).is_empty() {
            agenda.budgeted = self
                .0
                .keys()
                .map(|(namespace, _)| namespace.clone())
                .collect();
            agenda.budgets.request();
        }
    }

    /// Protects the pods of each budget, but for as many as it allows: those that would go first.
    pub(super) fn protect(&self, tasks: &mut Tasks, agenda: &mut Agenda) {
        let mut running: HashMap<&str, Vec<_>> = HashMap::default();
        for task in tasks.iter() {
            let (facts, namespace) = (&task.facts, &*task.facts.pod.namespace);
            if let Some(intent) = facts.intent.as_ref().filter(|_| facts.node.is_some())
                && agenda.budgeted.contains(namespace)
                && (facts.ends.is_none() || task.state == TaskState::Killing)
            {
                // The budget's status may not yet count those that we are deleting.
                let rank = (
                    task.state != TaskState::Killing,
                    intent.priority,
                    Reverse(task.id),
                );
                running.entry(namespace).or_default().push((rank, task));
            }
        }
        for ranked in running.values_mut() {
            ranked.sort_unstable_by_key(|(rank, _)| *rank);
        }
        let mut protected = HashSet::default();
        for ((namespace, _), budget) in &self.0 {
            if let Some((selector, ranked)) =
                budget.selector.as_ref().zip(running.get(&**namespace))
            {
                let covered = (ranked.iter())
                    .filter(|(_, task)| selector.matches(&task.facts.template.labels));
                protected.extend(covered.skip(budget.allowed).map(|(_, task)| task.id));
            }
        }
        for task in tasks.iter_mut() {
            if task.is_budgeted != protected.contains(&task.id) {
                task.is_budgeted = !task.is_budgeted;
                agenda.tasks.insert(task.id);
            }
        }
    }
}

//! The nodes, numbered densely, and which of them pass which filters.
//!
//! A filter is evaluated once for each distinct value of its property, kept as a bitset, and from
//! then on evaluated only for nodes that change.

mod column;
mod devices;
mod filter;
mod traits;

use std::collections::BTreeMap;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use muster_model::id::NodeId;
use muster_model::metrics::Metrics;
use muster_model::node::Node;
use muster_model::resources::Resource;

pub(crate) use column::Column;
pub(crate) use devices::{DeviceRule, DeviceSelector, DeviceTest};
pub(crate) use filter::{Comparison, Filter, resolve};
pub(crate) use traits::TraitFilter;

use crate::count_of;

/// A node's number. That of a removed node is given out again.
pub(crate) type Slot = usize;

/// A cache that reaches this many entries starts afresh, which bounds its memory and the work that
/// one node's change causes.
const MAX_CACHED: usize = 1024;

#[derive(Default)]
pub(crate) struct Fleet {
    nodes: Vec<Option<Arc<Node>>>,
    slots: HashMap<NodeId, Slot>,
    vacant: Vec<Slot>,
    columns: HashMap<String, Arc<Column>>,
    verdicts: HashMap<Filter, Verdicts>,
    feasible: HashMap<Vec<Filter>, Arc<Feasible>>,
}

struct Verdicts {
    test: filter::Test,
    passed: Arc<FixedBitSet>,
}

/// The nodes that take work and pass a list of filters, and what became of the others.
pub(crate) struct Feasible {
    pub(crate) slots: FixedBitSet,
    pub(crate) metrics: Arc<Metrics>,
}

impl Fleet {
    /// One more than the highest slot.
    pub(crate) fn width(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn slot(&self, id: NodeId) -> Option<Slot> {
        self.slots.get(&id).copied()
    }

    /// The slot must be in use.
    pub(crate) fn node(&self, slot: Slot) -> &Arc<Node> {
        self.nodes[slot]
            .as_ref()
            .expect("only slots in use are given out")
    }

    /// How much of a resource the node in a slot offers; none if the slot is vacant.
    pub(crate) fn usable(&self, slot: Slot, resource: &Resource) -> i64 {
        self.nodes[slot]
            .as_ref()
            .map_or(0, |node| node.fingerprint.usable(resource))
    }

    pub(crate) fn occupied(&self) -> impl Iterator<Item = (Slot, &Arc<Node>)> {
        self.nodes
            .iter()
            .enumerate()
            .filter_map(|(slot, node)| Some((slot, node.as_ref()?)))
    }

    pub(crate) fn put(&mut self, node: Arc<Node>) -> Slot {
        let slot = *self
            .slots
            .entry(node.id())
            .or_insert_with(|| self.vacant.pop().unwrap_or(self.nodes.len()));
        if slot == self.nodes.len() {
            self.nodes.push(None);
        }
        self.feasible.clear();
        for column in self.columns.values_mut() {
            Arc::make_mut(column).set(slot, &node.fingerprint);
        }
        for Verdicts { test, passed } in self.verdicts.values_mut() {
            let passed = Arc::make_mut(passed);
            passed.grow(slot + 1);
            passed.set(slot, test(&node.fingerprint));
        }
        self.nodes[slot] = Some(node);
        slot
    }

    pub(crate) fn remove(&mut self, id: NodeId) -> Option<Slot> {
        let slot = self.slots.remove(&id)?;
        self.nodes[slot] = None;
        self.vacant.push(slot);
        self.feasible.clear();
        // Otherwise they would keep the names of every node that there ever was.
        self.columns.clear();
        Some(slot)
    }

    pub(crate) fn column(&mut self, operand: &str) -> Arc<Column> {
        if let Some(column) = self.columns.get(operand) {
            return column.clone();
        }
        let mut column = Column::new(operand);
        self.occupied()
            .for_each(|(slot, node)| column.set(slot, &node.fingerprint));
        remember(&mut self.columns, operand.to_owned(), Arc::new(column)).clone()
    }

    /// The slots whose nodes pass a filter, whether or not they take work.
    pub(crate) fn passing(&mut self, filter: &Filter) -> Arc<FixedBitSet> {
        if let Some(verdicts) = self.verdicts.get(filter) {
            return verdicts.passed.clone();
        }
        let test = filter.compile();
        let column = filter.sole_property().map(|operand| self.column(operand));
        let mut by_value = HashMap::default();
        let mut passed = FixedBitSet::with_capacity(self.width());
        for (slot, node) in self.occupied() {
            let verdict = match &column {
                Some(column) => *by_value
                    .entry(column.at(slot))
                    .or_insert_with(|| test(&node.fingerprint)),
                None => test(&node.fingerprint),
            };
            passed.set(slot, verdict);
        }
        remember(
            &mut self.verdicts,
            filter.clone(),
            Verdicts {
                test,
                passed: Arc::new(passed),
            },
        )
        .passed
        .clone()
    }

    /// Each node that fails is counted under the first filter that it fails.
    pub(crate) fn feasible(&mut self, filters: &[Filter]) -> Arc<Feasible> {
        if let Some(feasible) = self.feasible.get(filters) {
            return feasible.clone();
        }
        let mut slots = FixedBitSet::with_capacity(self.width());
        slots.extend(
            self.occupied()
                .filter(|(_, node)| node.takes_work())
                .map(|(slot, _)| slot),
        );
        let mut metrics = Metrics::default();
        for filter in filters.iter().filter(|filter| filter.is_scope()) {
            slots.intersect_with(&self.passing(filter));
            if matches!(filter, Filter::Pool(_) | Filter::GuestPool(_)) {
                metrics.nodes_in_pool = count_of(slots.count_ones(..));
            }
        }
        for slot in slots.ones() {
            metrics.nodes_evaluated += 1;
            tally(
                &mut metrics.nodes_available,
                &self.node(slot).fingerprint.datacenter,
            );
        }
        for filter in filters.iter().filter(|filter| !filter.is_scope()) {
            let (passed, reason) = (self.passing(filter), filter.reason());
            for slot in slots.difference(&passed) {
                let node = self.node(slot);
                let own = filter.reason_on(&node.fingerprint);
                count_filtered(&mut metrics, node, own.as_ref().unwrap_or(&reason));
            }
            slots.intersect_with(&passed);
        }
        let feasible = Arc::new(Feasible {
            slots,
            metrics: Arc::new(metrics),
        });
        remember(&mut self.feasible, filters.to_vec(), feasible).clone()
    }
}

fn remember<K: Eq + std::hash::Hash, V>(cache: &mut HashMap<K, V>, key: K, value: V) -> &V {
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    cache.entry(key).or_insert(value)
}

pub(crate) fn count_filtered(metrics: &mut Metrics, node: &Node, reason: &str) {
    metrics.nodes_filtered += 1;
    tally(&mut metrics.class_filtered, &node.fingerprint.class);
    tally(&mut metrics.constraint_filtered, reason);
}

pub(crate) fn count_exhausted(metrics: &mut Metrics, node: &Node, dimension: &str) {
    metrics.nodes_exhausted += 1;
    tally(&mut metrics.class_exhausted, &node.fingerprint.class);
    tally(&mut metrics.dimension_exhausted, dimension);
}

fn tally(counts: &mut BTreeMap<String, u32>, name: &str) {
    match counts.get_mut(name) {
        Some(count) => *count += 1,
        None if name.is_empty() => (),
        None => drop(counts.insert(name.to_owned(), 1)),
    }
}

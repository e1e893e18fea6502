//! A pool's nodes, divided by their value of one label.

use muster_model::node::Fingerprint;
use muster_model::rules::{NodeSelector, Shared, Tolerations};

use super::table::Table;
use crate::count_of;
use crate::ids::Slot;

pub(super) type Domain = u32;

/// The label, and which nodes take part.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Division {
    pub(super) key: String,
    /// Further labels that a node must have.
    pub(super) other_keys: Vec<String>,
    pub(super) selector: Option<Shared<NodeSelector>>,
    pub(super) tolerations: Option<Shared<Tolerations>>,
}

impl Division {
    pub(super) fn by(key: &str) -> Self {
        Self {
            key: key.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn value_of<'a>(&self, node: &'a Fingerprint) -> Option<&'a str> {
        let traits = node.traits.as_ref()?;
        let labels = &traits.labels;
        let takes_part = self.other_keys.iter().all(|key| labels.get(key).is_some())
            && (self.selector.iter()).all(|selector| selector.admits(&node.name, labels))
            && (self.tolerations.iter()).all(|tolerations| tolerations.barred_by(traits).is_none());
        labels.get(&self.key).filter(|_| takes_part)
    }
}

#[derive(Clone, Default)]
pub(super) struct Domains {
    by_slot: Vec<Option<Domain>>,
    /// How many nodes have each value; never none.
    sizes: Table<String, u32>,
}

impl Domains {
    #[inline]
    pub(super) fn at(&self, slot: Slot) -> Option<Domain> {
        self.by_slot.get(slot.index()).copied().flatten()
    }

    pub(super) fn count(&self) -> usize {
        self.sizes.len()
    }

    /// The other nodes of a node's domain.
    pub(super) fn neighbours(&self, slot: Slot) -> impl Iterator<Item = Slot> {
        let domain = self
            .at(slot)
            .filter(|domain| self.sizes[*domain as usize] > 1);
        let all = Slot::up_to(domain.map_or(0, |_| self.by_slot.len()));
        all.filter(move |other| *other != slot && self.by_slot[*other] == domain)
    }

    /// Nothing on the node may be counted meanwhile, for its old domain's number may be given away.
    pub(super) fn set(&mut self, slot: Slot, value: Option<&str>) {
        if let Some(old) = self.at(slot).map(|domain| domain as usize) {
            self.sizes[old] -= 1;
            if self.sizes[old] == 0 {
                self.sizes.remove(old);
            }
        }
        if self.by_slot.len() <= slot.index() {
            self.by_slot.resize(slot.index() + 1, None);
        }
        self.by_slot[slot] = value.map(str::to_owned).map(|value| {
            let known = self.sizes.number(&value);
            let number = known.unwrap_or_else(|| self.sizes.insert(value, 0));
            self.sizes[number] += 1;
            count_of(number)
        });
    }
}

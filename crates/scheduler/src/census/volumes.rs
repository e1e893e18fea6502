//! Which free volumes the placed runs' open claims will get, so that no two count on the same one.
//!
//! The pool's own system has the last word. It chooses in the same way, and so seldom differs.

use std::collections::BTreeSet;

use foldhash::HashMap;
use muster_model::node::Fingerprint;
use muster_model::rules::{FreeVolume, NodeSelector, OpenClaim, Shared};
use smallvec::SmallVec;

use super::sieve::Sieve;
use crate::fleet::Slot;

type List = Shared<Vec<FreeVolume>>;

/// The volumes of one list, in groups that the same nodes can reach.
#[derive(Default)]
struct Shelf {
    /// The positions in the list of those that are not taken.
    groups: Vec<(Shared<NodeSelector>, BTreeSet<usize>)>,
    sieve: Sieve,
    /// The group and the position, by name.
    places: HashMap<String, (usize, usize)>,
    /// The groups that each node can reach.
    reachable: Vec<SmallVec<[usize; 2]>>,
}

impl Shelf {
    fn new(list: &List) -> Self {
        let (mut shelf, mut numbers) = (Self::default(), HashMap::default());
        for (position, FreeVolume { name, sites }) in list.iter().enumerate() {
            let group = *numbers.entry(sites).or_insert_with(|| {
                let number = shelf.groups.len();
                (sites.0.iter()).for_each(|term| shelf.sieve.insert(&term.labels, number));
                shelf.groups.push((sites.clone(), BTreeSet::new()));
                number
            });
            shelf.groups[group].1.insert(position);
            shelf.places.insert(name.clone(), (group, position));
        }
        shelf
    }

    fn put_node(&mut self, slot: Slot, node: &Fingerprint) {
        if self.reachable.len() <= slot {
            self.reachable.resize(slot + 1, SmallVec::new());
        }
        let near = node.traits.iter().flat_map(|traits| {
            let groups = self.sieve.candidates(&traits.labels);
            groups.filter(|it| self.groups[*it].0.admits(&node.name, &traits.labels))
        });
        self.reachable[slot] = near.collect();
    }

    fn set_taken(&mut self, volume: &str, taken: bool) {
        if let Some(&(group, position)) = self.places.get(volume) {
            let free = &mut self.groups[group].1;
            match taken {
                true => free.remove(&position),
                false => free.insert(position),
            };
        }
    }
}

struct Choice {
    slot: Slot,
    /// `None` if one is to be made.
    volume: Option<String>,
    users: u32,
}

#[derive(Default)]
pub(super) struct Volumes {
    shelves: HashMap<List, Shelf>,
    /// By claim.
    choices: HashMap<String, Choice>,
}

impl Volumes {
    pub(super) fn knows(&self, list: &List) -> bool {
        list.is_empty() || self.shelves.contains_key(list)
    }

    pub(super) fn shelve<'a>(
        &mut self,
        list: &List,
        nodes: impl Iterator<Item = (Slot, &'a Fingerprint)>,
    ) {
        let mut shelf = Shelf::new(list);
        nodes.for_each(|(slot, node)| shelf.put_node(slot, node));
        let taken = self.choices.values().filter_map(|it| it.volume.as_ref());
        taken.for_each(|volume| shelf.set_taken(volume, true));
        self.shelves.insert(list.clone(), shelf);
    }

    pub(super) fn retain_lists(&mut self, keep: impl Fn(&List) -> bool) {
        self.shelves.retain(|list, _| keep(list));
    }

    pub(super) fn put_node(&mut self, slot: Slot, node: &Fingerprint) {
        (self.shelves.values_mut()).for_each(|shelf| shelf.put_node(slot, node));
    }

    /// Changes when a claim's prospects do.
    pub(super) fn outlook(&self, claim: &OpenClaim) -> impl std::hash::Hash {
        let shelf = self.shelves.get(&claim.volumes);
        let free = shelf.map(|it| it.groups.iter().map(|it| it.1.len()).collect::<Vec<_>>());
        (self.choices.get(&claim.name).map(|it| it.slot), free)
    }

    /// The first volume within a node's reach that is neither taken nor `spoken_for`.
    fn first_free<'a>(
        &self,
        claim: &'a OpenClaim,
        slot: Slot,
        spoken_for: &[&str],
    ) -> Option<&'a str> {
        let shelf = self.shelves.get(&claim.volumes)?;
        let name = |position: usize| claim.volumes[position].name.as_str();
        let firsts = shelf.reachable.get(slot)?.iter().filter_map(|group| {
            let mut free = shelf.groups[*group].1.iter().copied();
            free.find(|it| !spoken_for.contains(&name(*it)))
        });
        firsts.min().map(name)
    }

    /// The position of the first claim that would get no volume on a node.
    pub(super) fn unmet(
        &self,
        claims: &[OpenClaim],
        slot: Slot,
        node: &Fingerprint,
    ) -> Option<usize> {
        let labels = &node.traits.as_ref()?.labels;
        let mut spoken_for = SmallVec::<[&str; 4]>::new();
        claims.iter().position(|claim| {
            if let Some(choice) = self.choices.get(&claim.name) {
                return choice.slot != slot;
            }
            let volume = self.first_free(claim, slot, &spoken_for);
            spoken_for.extend(volume);
            let mut provisioned = claim.provisioned_on.iter();
            volume.is_none() && !provisioned.any(|it| it.admits(&node.name, labels))
        })
    }

    pub(super) fn count(&mut self, claims: &[OpenClaim], slot: Slot, change: i32) {
        for claim in claims {
            let mut choice = self.choices.remove(&claim.name).unwrap_or_else(|| Choice {
                slot,
                volume: self.first_free(claim, slot, &[]).map(str::to_owned),
                users: 0,
            });
            choice.users = choice.users.saturating_add_signed(change);
            if let Some(volume) = &choice.volume {
                (self.shelves.values_mut()).for_each(|it| it.set_taken(volume, choice.users > 0));
            }
            if choice.users > 0 {
                self.choices.insert(claim.name.clone(), choice);
            }
        }
    }
}

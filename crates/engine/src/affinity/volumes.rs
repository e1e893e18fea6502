//! Which free volumes the placed runs' open claims will get, so that no two count on the same one.
//!
//! The pool's own system has the last word. It chooses in the same way, and so seldom differs.

use std::collections::BTreeSet;

use foldhash::HashMap;
use muster_model::node::Fingerprint;
use muster_model::rules::{FreeVolume, NodeSelector, OpenClaim, Shared};
use smallvec::SmallVec;

use super::sieve::Sieve;
use crate::ids::Slot;

type List = Shared<Vec<FreeVolume>>;

/// The volumes of one list, in groups that the same nodes can reach.
#[derive(Clone, Default)]
struct VolumeGroups {
    /// The positions in the list of those that are not taken.
    groups: Vec<(Shared<NodeSelector>, BTreeSet<usize>)>,
    sieve: Sieve,
    /// The group and the position, by name.
    places: HashMap<String, (usize, usize)>,
    /// The groups that each node can reach.
    reachable: Vec<SmallVec<[usize; 2]>>,
}

impl VolumeGroups {
    fn new(list: &List) -> Self {
        let (mut grouped, mut numbers) = (Self::default(), HashMap::default());
        for (position, FreeVolume { name, sites }) in list.iter().enumerate() {
            let group = *numbers.entry(sites).or_insert_with(|| {
                let number = grouped.groups.len();
                (sites.0.iter()).for_each(|term| grouped.sieve.insert(&term.labels, number));
                grouped.groups.push((sites.clone(), BTreeSet::new()));
                number
            });
            grouped.groups[group].1.insert(position);
            grouped.places.insert(name.clone(), (group, position));
        }
        grouped
    }

    fn put_node(&mut self, slot: Slot, node: &Fingerprint) {
        if self.reachable.len() <= slot.index() {
            self.reachable.resize(slot.index() + 1, SmallVec::new());
        }
        let near = node.traits.iter().flat_map(|traits| {
            let groups = self.sieve.candidates(&traits.labels);
            groups.filter(|group| self.groups[*group].0.admits(&node.name, &traits.labels))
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

#[derive(Clone)]
struct Choice {
    slot: Slot,
    /// `None` if one is to be made.
    volume: Option<String>,
    users: u32,
}

#[derive(Clone, Default)]
pub(super) struct Volumes {
    by_list: HashMap<List, VolumeGroups>,
    /// By claim.
    choices: HashMap<String, Choice>,
}

impl Volumes {
    pub(super) fn knows(&self, list: &List) -> bool {
        list.is_empty() || self.by_list.contains_key(list)
    }

    pub(super) fn add_list<'a>(
        &mut self,
        list: &List,
        nodes: impl Iterator<Item = (Slot, &'a Fingerprint)>,
    ) {
        let mut grouped = VolumeGroups::new(list);
        nodes.for_each(|(slot, node)| grouped.put_node(slot, node));
        let taken = self
            .choices
            .values()
            .filter_map(|choice| choice.volume.as_ref());
        taken.for_each(|volume| grouped.set_taken(volume, true));
        self.by_list.insert(list.clone(), grouped);
    }

    pub(super) fn retain_lists(&mut self, keep: impl Fn(&List) -> bool) {
        self.by_list.retain(|list, _| keep(list));
    }

    pub(super) fn put_node(&mut self, slot: Slot, node: &Fingerprint) {
        (self.by_list.values_mut()).for_each(|grouped| grouped.put_node(slot, node));
    }

    /// Changes when a claim's prospects do.
    pub(super) fn outlook(&self, claim: &OpenClaim) -> impl std::hash::Hash {
        let grouped = self.by_list.get(&claim.volumes);
        let free = grouped.map(|list| {
            list.groups
                .iter()
                .map(|group| group.1.len())
                .collect::<Vec<_>>()
        });
        (
            self.choices.get(&claim.name).map(|choice| choice.slot),
            free,
        )
    }

    /// The first volume within a node's reach that is neither taken nor `spoken_for`.
    fn first_free<'a>(
        &self,
        claim: &'a OpenClaim,
        slot: Slot,
        spoken_for: &[&str],
    ) -> Option<&'a str> {
        let grouped = self.by_list.get(&claim.volumes)?;
        let name = |position: usize| claim.volumes[position].name.as_str();
        let firsts = grouped
            .reachable
            .get(slot.index())?
            .iter()
            .filter_map(|group| {
                let mut free = grouped.groups[*group].1.iter().copied();
                free.find(|volume| !spoken_for.contains(&name(*volume)))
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
            volume.is_none() && !provisioned.any(|topology| topology.admits(&node.name, labels))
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
                (self.by_list.values_mut())
                    .for_each(|list| list.set_taken(volume, choice.users > 0));
            }
            if choice.users > 0 {
                self.choices.insert(claim.name.clone(), choice);
            }
        }
    }
}

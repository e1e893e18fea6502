//! The blocked jobs of one leaf.
//!
//! Jobs of one [`Kind`] would all give the same answer to an offer, so once the first has declined it
//! the others are not asked. An offer then costs as much as there are kinds, however long the line.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;

use foldhash::HashMap;

use super::Turn;
use crate::ledger::Ledger;
use crate::reservations::Reservations;
use crate::waiting::{Kind, Offer, Waiting};

struct Place {
    waiting: Waiting,
    /// `None` until it has been asked once, and for a job that is like no other.
    kind: Option<Arc<Kind>>,
}

#[derive(Default)]
pub(super) struct Line {
    places: BTreeMap<Turn, Place>,
    kinds: HashMap<Arc<Kind>, BTreeSet<Turn>>,
    /// Those that have to be asked: the first of each kind, those of no kind, and those for whom the
    /// one before them could not speak.
    spokesmen: BTreeSet<Turn>,
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub(super) fn get(&self, turn: &Turn) -> Option<(&Turn, &Waiting)> {
        let (turn, place) = self.places.get_key_value(turn)?;
        Some((turn, &place.waiting))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Turn, &Waiting)> {
        self.places
            .iter()
            .map(|(turn, place)| (turn, &place.waiting))
    }

    pub(super) fn insert(&mut self, turn: Turn, waiting: Waiting) {
        self.spokesmen.insert(turn.clone());
        let kind = None;
        self.places.insert(turn, Place { waiting, kind });
    }

    pub(super) fn remove(&mut self, turn: &Turn) -> Option<(Turn, Waiting)> {
        let (turn, Place { waiting, kind }) = self.places.remove_entry(turn)?;
        let was_spokesman = self.spokesmen.remove(&turn);
        if let Some(kind) = kind
            && let Some(members) = self.kinds.get_mut(&kind)
        {
            members.remove(&turn);
            let successor = next_after(members, &turn).filter(|_| was_spokesman);
            self.spokesmen.extend(successor.cloned());
            if members.is_empty() {
                self.kinds.remove(&kind);
            }
        }
        Some((turn, waiting))
    }

    pub(super) fn next_to_ask(&self, from: Bound<&Turn>) -> Option<&Turn> {
        self.spokesmen.range((from, Unbounded)).next()
    }

    /// Whether a job takes the offer.
    pub(super) fn ask(
        &mut self,
        turn: &Turn,
        offer: &Offer,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let Some(Place { waiting, kind }) = self.places.get_mut(turn) else {
            return false;
        };
        let before = waiting.wants[0].plight();
        let takes = waiting.takes(offer, ledger, reservations);
        if kind.is_none()
            && let Some(own) = waiting.kind(&ledger.queues)
        {
            let known = self.kinds.get_key_value(&own).map(|(it, _)| it.clone());
            let shared = kind.insert(known.unwrap_or_else(|| Arc::new(own)));
            let members = self.kinds.entry(shared.clone()).or_default();
            members.insert(turn.clone());
        }
        let Some(members) = kind.as_ref().and_then(|it| self.kinds.get(it)) else {
            return takes;
        };
        let stands_apart = takes
            || reservations.concerns(&turn.job)
            || (offer.claims && waiting.could_claim_in_time(ledger));
        // What it has just learnt of its obstacle, the next has to learn too.
        if stands_apart || waiting.wants[0].plight() != before {
            self.spokesmen.extend(next_after(members, turn).cloned());
        }
        if !stands_apart && members.first() != Some(turn) {
            self.spokesmen.remove(turn);
        }
        takes
    }
}

fn next_after<'a>(members: &'a BTreeSet<Turn>, turn: &Turn) -> Option<&'a Turn> {
    members.range((Excluded(turn), Unbounded)).next()
}

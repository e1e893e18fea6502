//! The blocked workloads of one leaf.
//!
//! Workloads with the same request form a class. If the first of a class declines an offer, the rest are
//! skipped, since they would decline it too. An offer then costs as much as there are classes, however long the list.
//! Where the classes are many, whole [stretches](super::stretch) of them are passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Unbounded};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use muster_model::time::Timestamp;

use super::Turn;
use super::stretch::{Declines, Stretch};
use crate::blocked::{Blocked, EquivalenceClass, Offer};
use crate::ids::WorkloadId;
use crate::ledger::Ledger;
use crate::reservations::Reservations;

/// How many workloads a stretch sums up.
const STRETCH: RangeInclusive<usize> = 8..=128;

struct Entry {
    blocked: Blocked,
    /// `None` until it has been asked once, and for a workload that is like no other.
    class: Option<Arc<EquivalenceClass>>,
    /// It declined the last offer, and only more room or quota can change that.
    may_be_passed_over: bool,
}

#[derive(Default)]
pub(super) struct WaitList {
    entries: BTreeMap<Turn, Entry>,
    classes: HashMap<Arc<EquivalenceClass>, BTreeSet<Turn>>,
    /// The first of each class, those of no class, and those whose answer may differ from that of the one before them.
    to_ask: BTreeSet<Turn>,
    /// The last workload that was given a turn in order to reclaim, with its class.
    claimant: Option<(WorkloadId, Arc<EquivalenceClass>)>,
    /// The classes of those that were then blocked again. No other member need try before the offer grows.
    failed_claims: HashSet<Arc<EquivalenceClass>>,
    /// By their first members. Each sums up all of `to_ask` from there to its last.
    stretches: BTreeMap<Turn, Stretch>,
    declines: Declines,
}

impl WaitList {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn get(&self, turn: &Turn) -> Option<(&Turn, &Blocked)> {
        let (turn, entry) = self.entries.get_key_value(turn)?;
        Some((turn, &entry.blocked))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Turn, &Blocked)> {
        (self.entries.iter()).map(|(turn, entry)| (turn, &entry.blocked))
    }

    pub(super) fn insert(&mut self, turn: Turn, blocked: Blocked) {
        let failed = self.claimant.take_if(|(id, _)| *id == turn.id);
        self.failed_claims.extend(failed.map(|(_, class)| class));
        let entry = Entry {
            blocked,
            class: None,
            may_be_passed_over: false,
        };
        self.entries.insert(turn.clone(), entry);
        self.list(turn);
    }

    fn list(&mut self, turn: Turn) {
        if !self.to_ask.contains(&turn) {
            if let Some(entry) = self.entries.get_mut(&turn) {
                entry.may_be_passed_over = false;
            }
            self.dissolve_stretch_of(&turn);
            self.to_ask.insert(turn);
        }
    }

    fn unlist(&mut self, turn: &Turn) -> bool {
        let was_listed = self.to_ask.remove(turn);
        if was_listed {
            self.dissolve_stretch_of(turn);
        }
        was_listed
    }

    /// Its first member, and the stretch.
    fn stretch_of(&self, turn: &Turn) -> Option<(&Turn, &Stretch)> {
        let before = self.stretches.range(..=turn).next_back();
        before.filter(|(_, stretch)| stretch.last >= *turn)
    }

    fn dissolve_stretch_of(&mut self, turn: &Turn) {
        if let Some(first) = self.stretch_of(turn).map(|(first, _)| first.clone()) {
            self.stretches.remove(&first);
        }
    }

    pub(super) fn remove(&mut self, turn: &Turn) -> Option<(Turn, Blocked)> {
        let (turn, Entry { blocked, class, .. }) = self.entries.remove_entry(turn)?;
        let was_to_ask = self.unlist(&turn);
        if let Some(class) = class
            && let Some(members) = self.classes.get_mut(&class)
        {
            members.remove(&turn);
            let successor = next_after(members, &turn).filter(|_| was_to_ask).cloned();
            if members.is_empty() {
                self.classes.remove(&class);
            }
            successor.into_iter().for_each(|turn| self.list(turn));
        }
        Some((turn, blocked))
    }

    /// The offer goes to the head of the list again.
    pub(super) fn start_over(&mut self) {
        self.declines = Declines::default();
        self.claimant = None;
        self.failed_claims.clear();
    }

    pub(super) fn next_to_ask(&self, from: Bound<&Turn>) -> Option<&Turn> {
        self.to_ask.range((from, Unbounded)).next()
    }

    /// The last of the workloads from `declined` on that need not be asked, since they would decline too.
    pub(super) fn pass_over(
        &mut self,
        mut declined: Turn,
        offer: &Offer,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> Turn {
        while !offer.invites_reclaim
            && self.to_ask.len() > *STRETCH.end()
            && let Some(next) = self.next_to_ask(Excluded(&declined)).cloned()
        {
            if self.stretch_of(&next).is_none() {
                self.make_stretch_from(&next);
            }
            let offer = (&offer.room, &self.declines);
            match self.stretches.get(&next) {
                Some(stretch) if stretch.declines(offer, ledger, reservations) => {
                    debug_assert!(
                        (self.to_ask.range(&next..=&stretch.last)).all(|turn| self.entries[turn]
                            .blocked
                            .is_kept_from(offer.0, ledger, reservations)),
                        "a workload that could start is passed over"
                    );
                    declined = stretch.last.clone();
                }
                _ => break,
            }
        }
        declined
    }

    fn make_stretch_from(&mut self, first: &Turn) {
        let end = self.stretches.range(first..).next();
        let turns = self.to_ask.range((
            Bound::Included(first),
            end.map_or(Unbounded, |(end, _)| Excluded(end)),
        ));
        let members = turns.take(*STRETCH.end()).map_while(|turn| {
            let entry = self
                .entries
                .get(turn)
                .filter(|entry| entry.may_be_passed_over)?;
            Some((turn, entry.blocked.first()))
        });
        let members: Vec<_> = members.collect();
        if let Some((last, _)) = members.last().filter(|_| STRETCH.contains(&members.len())) {
            let stretch = Stretch::of(Turn::clone(last), members.iter().map(|(_, unmet)| *unmet));
            self.stretches.insert(first.clone(), stretch);
        }
    }

    /// Whether a workload takes the offer.
    pub(super) fn ask(
        &mut self,
        turn: &Turn,
        offer: &Offer,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let Some(Entry {
            blocked,
            class,
            may_be_passed_over,
        }) = self.entries.get_mut(turn)
        else {
            return false;
        };
        let before = (blocked.first().reason(), blocked.first().hopeless_in);
        let is_clear = blocked.takes(&offer.room, ledger, reservations);
        if class.is_none()
            && let Some(own) = blocked.equivalence_class(ledger)
        {
            let known = (self.classes.get_key_value(&own)).map(|(known, _)| known.clone());
            let shared = class.insert(known.unwrap_or_else(|| Arc::new(own)));
            let members = self.classes.entry(shared.clone()).or_default();
            members.insert(turn.clone());
        }
        let is_invited = offer.invites_reclaim
            && (class.as_ref()).is_none_or(|class| !self.failed_claims.contains(class));
        let claims = !is_clear && is_invited && blocked.may_reclaim(ledger, blocked.since());
        if claims {
            self.claimant = class.clone().map(|class| (turn.id.clone(), class));
        }
        let takes = is_clear || claims;
        let Some(members) = class.as_ref().and_then(|class| self.classes.get(class)) else {
            return takes;
        };
        // Members of a class differ in how long they have waited, and so in when they may reclaim.
        let long_ago = Timestamp::default();
        let stands_apart = takes
            || reservations.concerns(&turn.id)
            || (is_invited && blocked.may_reclaim(ledger, long_ago));
        // One of an application's workloads may start, and so free the others of `maxapplications`.
        let has_siblings = blocked.first().unit.workload().application.is_some();
        let is_plain = !stands_apart && !blocked.preemptor.evicts() && !has_siblings;
        if is_plain && self.to_ask.len() > *STRETCH.end() {
            self.declines.add(blocked.first());
        }
        let has_learnt = blocked.first().reason() != before.0;
        let has_changed = std::mem::replace(may_be_passed_over, is_plain) != is_plain
            || has_learnt
            || blocked.first().hopeless_in != before.1;
        let is_first = members.first() == Some(turn);
        // What it has just learnt of its obstacle, the next has to learn too.
        if let Some(next) = next_after(members, turn).filter(|_| stands_apart || has_learnt) {
            self.list(next.clone());
        }
        if !stands_apart && !is_first {
            self.unlist(turn);
        } else if has_changed {
            self.dissolve_stretch_of(turn);
        }
        takes
    }
}

fn next_after<'a>(members: &'a BTreeSet<Turn>, turn: &Turn) -> Option<&'a Turn> {
    members.range((Excluded(turn), Unbounded)).next()
}

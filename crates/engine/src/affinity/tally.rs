//! How many of some runs each domain has.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use muster_model::rules::Peers;

use super::Presence;
use super::domains::Domain;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Counted {
    /// The runs that are among each of these.
    Peers(Vec<Peers>, Presence),
    /// The runs that have a rule about these peers: a preference of some weight, or with `None` a ban.
    Holders(Peers, Option<i32>),
}

/// Sparse, because most groups are on few of the nodes.
#[derive(Clone)]
pub(super) struct Tally {
    /// The number of its division.
    pub(super) division: usize,
    counts: HashMap<Domain, u32>,
    /// How many domains have each count but zero.
    histogram: BTreeMap<u32, u32>,
    /// Depends only on the counts, and so is back where it was after a trial.
    pub(super) digest: u64,
}

impl Tally {
    pub(super) fn new(division: usize) -> Self {
        Self {
            division,
            counts: HashMap::default(),
            histogram: BTreeMap::new(),
            digest: 0,
        }
    }

    #[inline]
    pub(super) fn at(&self, domain: Domain) -> u32 {
        self.counts.get(&domain).copied().unwrap_or(0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// The least that any of so many domains has.
    #[inline]
    pub(super) fn floor(&self, domains: usize) -> u32 {
        match self.counts.len() < domains {
            true => 0,
            false => self
                .histogram
                .first_key_value()
                .map_or(0, |lowest| *lowest.0),
        }
    }

    pub(super) fn add(&mut self, domain: Domain, change: i32) {
        let before = self.counts.remove(&domain).unwrap_or(0);
        if let Some(alike) = self
            .histogram
            .remove(&before)
            .filter(|domains| *domains > 1)
        {
            self.histogram.insert(before, alike - 1);
        }
        let after = before.saturating_add_signed(change);
        if after > 0 {
            self.counts.insert(domain, after);
            *self.histogram.entry(after).or_default() += 1;
        }
        self.digest = self.digest.wrapping_add(step(domain, change));
    }
}

/// What a change to one count adds to a digest. The opposite change takes it away again.
pub(super) fn step(counted: impl Hash, change: i32) -> u64 {
    let one = FixedState::default().hash_one(counted);
    one.wrapping_mul(i64::from(change).cast_unsigned())
}

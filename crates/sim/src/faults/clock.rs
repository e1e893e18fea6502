//! Simulated time, chance, and what is to happen when.

use std::collections::BTreeMap;

use muster_api::link::{ToNode, ToServer};
use muster_model::id::AllocId;
use muster_model::time::{Span, Timestamp};
use muster_state::Command;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{kubernetes, slurm};

pub(super) const START: Timestamp = Timestamp(1_700_000_000_000_000_000);
/// How often the duties run that go by the clock alone.
pub(super) const TICK: Span = Span::seconds(2);

/// One connection between a machine and a leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Connection {
    pub(super) machine: usize,
    pub(super) number: u64,
}

pub(super) enum Event {
    UserActs,
    Request(Box<Command>),
    Fault,
    Elect,
    Commit,
    Plan,
    Upkeep,
    /// The duties that go by the clock alone.
    Tick,
    Dial(usize),
    Heartbeat(Connection),
    ToServer(Connection, ToServer),
    ToNode(Connection, ToNode),
    /// A task has started, finished, failed or stopped.
    Task(usize, AllocId),
    /// A task tries to get its predecessor's disk.
    Fetch(usize, AllocId),
    RoomOnDisk(usize),
    /// Servers that started empty are given the backup.
    Restore,
    Kubernetes(kubernetes::Event),
    Slurm(slurm::Event),
}

impl From<kubernetes::Event> for Event {
    fn from(event: kubernetes::Event) -> Self {
        Self::Kubernetes(event)
    }
}

impl From<slurm::Event> for Event {
    fn from(event: slurm::Event) -> Self {
        Self::Slurm(event)
    }
}

pub(super) struct Clock {
    pub(super) now: Timestamp,
    pub(super) rng: SmallRng,
    agenda: BTreeMap<(Timestamp, u64), Event>,
    added: u64,
}

pub(super) fn milliseconds(count: i64) -> Span {
    Span(count * 1_000_000)
}

impl Clock {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            now: START,
            rng: SmallRng::seed_from_u64(seed),
            agenda: BTreeMap::new(),
            added: 0,
        }
    }

    pub(super) fn at(&mut self, time: Timestamp, event: impl Into<Event>) {
        self.added += 1;
        self.agenda
            .insert((time.max(self.now), self.added), event.into());
    }

    /// Some time within so many milliseconds.
    pub(super) fn within(&mut self, limit: i64) -> Timestamp {
        self.now + milliseconds(self.rng.random_range(1..=limit))
    }

    pub(super) fn soon(&mut self, limit: i64, event: impl Into<Event>) {
        let time = self.within(limit);
        self.at(time, event);
    }

    pub(super) fn one_in(&mut self, count: u32) -> bool {
        self.rng.random_ratio(1, count)
    }

    pub(super) fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Moves on to the next event, or to `end` if none comes before it.
    pub(super) fn next_until(&mut self, end: Timestamp) -> Option<Event> {
        let due = self
            .agenda
            .first_entry()
            .filter(|entry| entry.key().0 <= end);
        let next = due.map(|entry| entry.remove_entry());
        self.now = next.as_ref().map_or(end, |((time, _), _)| *time);
        next.map(|(_, event)| event)
    }
}

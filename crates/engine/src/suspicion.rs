//! Noticing a node or a device on which work fails that does well elsewhere.
//!
//! Each place has a *streak*: the runs that have failed there, and were placed after the last that succeeded. It is suspect once so long
//! a streak could hardly be chance, given how often the same work fails elsewhere.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use muster_model::id::{AllocId, NodeId};
use muster_model::time::{Span, Timestamp};

use crate::ledger::{Ledger, Run};

/// Older outcomes say nothing.
const WINDOW: Span = Span::hours(1);
/// A streak is judged for this long after its last failure, since runs elsewhere may yet succeed or outlast it.
const WATCHED_FOR: Span = Span::minutes(10);
const MIN_STREAK: usize = 3;
/// How many runs must have done well on a few nodes, for all the others to be blamed.
const MIN_WITNESSES: usize = 4;
/// A sweep of a million runs that fail at random raises about one false alarm.
const MAX_CHANCE: f64 = 1e-6;
/// For work that has failed nowhere else. A small sweep has too few runs to reach the other.
const MAX_CHANCE_IF_FLAWLESS: f64 = 1e-3;
/// How many of a streak's last failures are weighed.
const MAX_WEIGHED: usize = 64;
/// Of all streaks together. Beyond it, each keeps only those that are weighed.
const MAX_FAILURES: usize = 200_000;
const MAX_KINDS: usize = 16_384;
/// Work that fails everywhere gives every node a streak, so each look judges only so many nodes, in turn.
const MAX_JUDGED: usize = 32;
/// How many of a kind's outcomes are kept, and as many of its live runs.
const KEPT_OF_KIND: usize = 64;
/// And of those from one place, so that a broken one does not crowd out the rest.
const KEPT_OF_PLACE: usize = 8;
/// A live run has done well once it has lasted twice as long as one that failed, and this much more.
const HEAD_START: Span = Span::seconds(5);
/// A shorter lead is enough to speak for the suspect itself.
const BENEFIT_OF_DOUBT: Span = Span::millis(500);

/// A node, or one of its devices.
pub type Place = (NodeId, Option<String>);

/// One run that ends by itself.
pub struct Sighting {
    pub run: AllocId,
    pub node: NodeId,
    pub devices: Vec<String>,
    /// Equal for runs that do the same work on other inputs.
    pub kind: u64,
    /// Equal for those of one version of one workload.
    pub workload: u64,
    /// Its place in that workload, if it has one.
    pub index: Option<u32>,
    pub placed: Timestamp,
}

pub struct Failure<T> {
    pub sighting: Arc<Sighting>,
    pub time: Timestamp,
    /// The same copy has failed on another node, so this says nothing about the place.
    pub is_repeat: bool,
    /// The caller's.
    pub detail: T,
}

/// How work like a failure's has done in other places.
struct Record {
    /// Of failures.
    rate: f64,
    /// The failure's own workload has done well.
    is_proven: bool,
    is_flawless: bool,
    /// It leaves out most of the nodes, on which the work fails too.
    is_of_a_minority: bool,
}

/// When a live run counts as doing well.
#[derive(Clone, Copy)]
enum Proof {
    Strict,
    /// At once.
    Presumed,
}

/// Why a workload should be slow to return to a node on which it keeps failing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caution {
    DoesWellElsewhere,
    UntriedElsewhere,
}

/// Why a place is suspect.
pub struct Finding {
    pub place: Place,
    /// The longest that one of the failures took.
    pub longest: Span,
}

#[derive(Default)]
struct Kind {
    /// Each with when it ended and whether it failed, the oldest first.
    outcomes: VecDeque<(Arc<Sighting>, Timestamp, bool)>,
    /// Each with when it began.
    live: Vec<(Sighting, Timestamp)>,
}

pub struct Evidence<T> {
    kinds: HashMap<u64, Kind>,
    streaks: BTreeMap<Place, VecDeque<Arc<Failure<T>>>>,
    failures: usize,
    /// The places whose streaks are long and fresh enough to be judged.
    watched: BTreeSet<Place>,
    /// The node at which the next look at them begins.
    next_to_judge: Option<NodeId>,
}

impl Sighting {
    pub fn is_at(&self, (node, device): &Place) -> bool {
        self.node == *node && device.as_ref().is_none_or(|id| self.devices.contains(id))
    }

    fn is_beside(&self, other: &Self) -> bool {
        (self.node, &self.devices) == (other.node, &other.devices)
    }

    fn places(&self) -> impl Iterator<Item = Place> {
        let devices = self.devices.iter().cloned().map(Some);
        [None]
            .into_iter()
            .chain(devices)
            .map(|device| (self.node, device))
    }
}

impl<T> Failure<T> {
    fn duration(&self) -> Span {
        (self.time - self.sighting.placed).max(Span::ZERO)
    }
}

impl<T> Default for Evidence<T> {
    fn default() -> Self {
        Self {
            kinds: HashMap::default(),
            streaks: BTreeMap::new(),
            failures: 0,
            watched: BTreeSet::new(),
            next_to_judge: None,
        }
    }
}

impl<T> Evidence<T> {
    pub fn note_start(&mut self, sighting: Sighting, now: Timestamp) {
        let live = &mut self.kind(sighting.kind, now).live;
        if live.len() < KEPT_OF_KIND
            && live
                .iter()
                .filter(|(other, _)| other.is_beside(&sighting))
                .count()
                < KEPT_OF_PLACE
        {
            live.push((sighting, now));
        }
    }

    /// For a run that has ended in any way, or is no longer doing well.
    pub fn note_gone(&mut self, kind: u64, run: AllocId) {
        if let Some(kind) = self.kinds.get_mut(&kind) {
            kind.live.retain(|(sighting, _)| sighting.run != run);
        }
    }

    pub fn note_success(&mut self, sighting: Arc<Sighting>, now: Timestamp) {
        if !self.streaks.is_empty() {
            // A run that began before a fault says nothing about those that began after it.
            sighting.places().for_each(|place| {
                self.strike(&place, |failure| failure.sighting.placed <= sighting.placed)
            });
        }
        self.note_outcome(sighting, now, false);
    }

    pub fn note_failure(&mut self, failure: Arc<Failure<T>>) {
        for place in failure.sighting.places() {
            let streak = self.streaks.entry(place.clone()).or_default();
            // Back-offs stretch a streak over hours, and all of it is owed attempts back.
            if streak
                .back()
                .is_some_and(|last| last.time + WINDOW < failure.time)
            {
                self.failures -= streak.drain(..).count();
            }
            streak.push_back(failure.clone());
            self.failures += 1;
            while self.failures > MAX_FAILURES && streak.len() > MAX_WEIGHED {
                streak.pop_front();
                self.failures -= 1;
            }
            self.watched
                .extend((streak.len() >= MIN_STREAK).then_some(place));
        }
        self.note_outcome(failure.sighting.clone(), failure.time, true);
    }

    fn note_outcome(&mut self, sighting: Arc<Sighting>, now: Timestamp, has_failed: bool) {
        let outcomes = &mut self.kind(sighting.kind, now).outcomes;
        let mut beside = (0..outcomes.len()).filter(|at| outcomes[*at].0.is_beside(&sighting));
        match beside
            .next()
            .filter(|_| beside.count() + 1 >= KEPT_OF_PLACE)
        {
            Some(oldest) => drop(outcomes.remove(oldest)),
            None if outcomes.len() >= KEPT_OF_KIND => drop(outcomes.pop_front()),
            None => {}
        }
        outcomes.push_back((sighting, now, has_failed));
    }

    fn kind(&mut self, kind: u64, now: Timestamp) -> &mut Kind {
        if self.kinds.len() >= MAX_KINDS && !self.kinds.contains_key(&kind) {
            let mut window = WINDOW;
            while self.kinds.len() > MAX_KINDS / 2 {
                self.kinds.retain(|_, kind| {
                    let last = kind
                        .outcomes
                        .back()
                        .map(|(_, time, _)| *time)
                        .max(kind.live.last().map(|(_, time)| *time));
                    window > Span::ZERO && last.is_some_and(|last| last + window > now)
                });
                window = Span(window.0 / 2);
            }
        }
        self.kinds.entry(kind).or_default()
    }

    /// The oldest first.
    pub fn streak(&self, place: &Place) -> impl Iterator<Item = &Arc<Failure<T>>> {
        self.streaks.get(place).into_iter().flatten()
    }

    /// Takes a place's streak for good: those failures count neither against the node's other places, nor as how their work does.
    pub fn settle(&mut self, place: &Place) -> VecDeque<Arc<Failure<T>>> {
        let streak = self.take_streak(place);
        let others: BTreeSet<_> = streak
            .iter()
            .flat_map(|failure| failure.sighting.places())
            .collect();
        for other in others {
            self.strike(&other, |failure| failure.sighting.is_at(place));
        }
        for failure in &streak {
            if let Some(kind) = self.kinds.get_mut(&failure.sighting.kind) {
                kind.outcomes
                    .retain(|(sighting, _, has_failed)| !(*has_failed && sighting.is_at(place)));
            }
        }
        streak
    }

    /// Takes some failures out of a place's streak.
    fn strike(&mut self, place: &Place, is_void: impl Fn(&Failure<T>) -> bool) {
        let Some(streak) = self.streaks.get_mut(place) else {
            return;
        };
        let before = streak.len();
        streak.retain(|failure| !is_void(failure));
        self.failures -= before - streak.len();
        if streak.len() < MIN_STREAK {
            self.watched.remove(place);
        }
        if streak.is_empty() {
            self.streaks.remove(place);
        }
    }

    fn take_streak(&mut self, place: &Place) -> VecDeque<Arc<Failure<T>>> {
        let streak = self.streaks.remove(place).unwrap_or_default();
        self.failures -= streak.len();
        self.watched.remove(place);
        streak
    }

    /// Whether [`Self::findings`] could have any, now or later.
    pub fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    /// A node comes before its devices.
    pub fn findings(&mut self, ledger: &Ledger, now: Timestamp) -> Vec<Finding> {
        if self.failures > MAX_FAILURES {
            self.streaks.retain(|place, streak| {
                self.watched.contains(place)
                    || streak.back().is_some_and(|last| last.time + WINDOW > now)
            });
            self.failures = self.streaks.values().map(VecDeque::len).sum();
        }
        let streaks = &self.streaks;
        let is_fresh = |place: &Place| {
            streaks[place]
                .back()
                .is_some_and(|last| last.time + WATCHED_FOR > now)
        };
        self.watched.retain(is_fresh);
        let mut nodes: Vec<_> = self.watched.iter().map(|place| place.0).collect();
        nodes.dedup();
        let first = nodes.partition_point(|node| Some(*node) < self.next_to_judge);
        nodes.rotate_left(first);
        self.next_to_judge = nodes.get(MAX_JUDGED).copied();
        let places = nodes.into_iter().take(MAX_JUDGED).flat_map(|node| {
            self.watched
                .range((node, None)..)
                .take_while(move |place| place.0 == node)
        });
        places
            .filter_map(|place| self.judge(place, ledger, now, Proof::Strict))
            .collect()
    }

    /// If a young streak at one of this run's places would be a finding, should the runs elsewhere go on as they are: by when that is known.
    pub fn doubt(&self, sighting: &Sighting, ledger: &Ledger, now: Timestamp) -> Option<Timestamp> {
        let devices = sighting.devices.iter().cloned().map(Some);
        let places = devices.chain([None]).map(|device| (sighting.node, device));
        let is_young = |place: &Place| {
            (self.streaks.get(place))
                .is_some_and(|streak| (MIN_STREAK..=MAX_WEIGHED).contains(&streak.len()))
        };
        let finding = places
            .filter(is_young)
            .find_map(|place| self.judge(&place, ledger, now, Proof::Presumed))?;
        Some(now + finding.longest + finding.longest + HEAD_START)
    }

    /// Set if this run's kind of work has a streak at one of its places, and that is not how such work does elsewhere.
    pub fn caution(&self, sighting: &Sighting, now: Timestamp) -> Option<Caution> {
        sighting.places().find_map(|place| {
            let is_alike = |failure: &&Arc<Failure<T>>| {
                failure.sighting.kind == sighting.kind && !failure.is_repeat
            };
            let alike: Vec<_> = self
                .streaks
                .get(&place)?
                .iter()
                .rev()
                .take(MAX_WEIGHED)
                .filter(is_alike)
                .collect();
            let (last, first) = alike
                .first()
                .zip(alike.last())
                .filter(|_| alike.len() >= MIN_STREAK)?;
            let (others, _) = self.elsewhere(last, &place, now, Proof::Presumed);
            if others
                .iter()
                .any(|(other, has_failed)| *has_failed && other.placed >= first.sighting.placed)
            {
                return None;
            }
            let Some(record) = self.rate_elsewhere(last, &place, now, Proof::Presumed) else {
                let is_untried = others
                    .iter()
                    .all(|(other, _)| other.workload != sighting.workload);
                return is_untried.then_some(Caution::UntriedElsewhere);
            };
            let is_unlikely =
                alike.iter().map(|_| record.rate).product::<f64>() <= MAX_CHANCE_IF_FLAWLESS;
            let caution = if record.is_proven {
                Caution::DoesWellElsewhere
            } else {
                Caution::UntriedElsewhere
            };
            // A workload with many runs can afford the failures that prove a fault, since it gets them back.
            (is_unlikely || (record.is_flawless && !record.is_proven)).then_some(caution)
        })
    }

    /// Whether the failures may all come from one stretch of bad inputs. The place that frees up first takes all of such a
    /// stretch, so they speak against it only once an index between two of them has done well.
    fn is_one_stretch(
        &self,
        failures: &[&Arc<Failure<T>>],
        place: &Place,
        now: Timestamp,
        proof: Proof,
    ) -> bool {
        let workload = failures[0].sighting.workload;
        let indexes = failures.iter().map(|failure| {
            failure
                .sighting
                .index
                .filter(|_| failure.sighting.workload == workload)
        });
        let Some(indexes) = indexes.collect::<Option<BTreeSet<_>>>() else {
            return false;
        };
        let is_between = |index: Option<u32>| {
            indexes.first().copied() < index && index < indexes.last().copied()
        };
        let (others, _) = self.elsewhere(failures[0], place, now, proof);
        !others.iter().any(|(other, has_failed)| {
            !has_failed && other.workload == workload && is_between(other.index)
        })
    }

    fn judge(
        &self,
        place: &Place,
        ledger: &Ledger,
        now: Timestamp,
        proof: Proof,
    ) -> Option<Finding> {
        let slot = ledger.fleet.slot(place.0)?;
        let weighed = self.streaks[place]
            .iter()
            .rev()
            .filter(|failure| !failure.is_repeat);
        let weighed: Vec<_> = weighed.take(MAX_WEIGHED).collect();
        let longest = weighed.iter().map(|failure| failure.duration()).max()?;
        let first = weighed
            .iter()
            .map(|failure| failure.sighting.placed)
            .min()?;

        let does_well_here = |run: &Run| {
            let status = run.status();
            status.has_begun
                && run.is_trial(first)
                && !run.is_stopping()
                && place.1.as_ref().is_none_or(|id| run.has_device(id))
                && status.since + longest + longest + BENEFIT_OF_DOUBT < now
        };
        let devices = ledger
            .fleet
            .node(slot)
            .fingerprint
            .devices
            .iter()
            .map(|group| group.instances.len())
            .sum::<usize>();
        let is_shared = |id: &&String| {
            weighed
                .iter()
                .all(|failure| failure.sighting.devices.contains(id))
        };
        let shared = weighed[0].sighting.devices.iter().filter(is_shared).count();
        // Failures that all had some of a node's devices are those devices' business, and failures that had them all are the node's.
        let is_for_others = match place.1 {
            None => (1..devices).contains(&shared),
            Some(_) => shared == devices && devices > 1,
        };
        if is_for_others
            || ledger.runs(slot).iter().any(does_well_here)
            || self.is_one_stretch(&weighed, place, now, proof)
        {
            return None;
        }

        let (mut chance, mut count, mut unproven) = (1.0, 0, HashSet::default());
        let mut limit = MAX_CHANCE_IF_FLAWLESS;
        for failure in weighed {
            // A workload that has done well nowhere may be at fault itself, so all its failures count as one.
            if let Some(Record {
                rate,
                is_proven,
                is_flawless,
                is_of_a_minority,
            }) = self.rate_elsewhere(failure, place, now, proof)
                && (is_proven || unproven.insert(failure.sighting.workload))
            {
                (chance, count) = (chance * rate, count + 1);
                if !(is_proven && is_flawless) || is_of_a_minority {
                    limit = MAX_CHANCE;
                }
            }
        }
        (count >= MIN_STREAK && chance <= limit).then(|| Finding {
            place: place.clone(),
            longest,
        })
    }

    pub fn does_well_elsewhere(&self, failure: &Failure<T>, place: &Place, now: Timestamp) -> bool {
        self.rate_elsewhere(failure, place, now, Proof::Strict)
            .is_some()
    }

    /// The runs of a failure's kind in other places, each with whether it has failed; and whether most nodes are left out.
    ///
    /// Broken nodes would excuse each other, so other nodes with a streak are left out. If those are most of the nodes, that
    /// takes more: the rest must have done well without fail, also with an index beyond the first one that failed here.
    fn elsewhere(
        &self,
        failure: &Failure<T>,
        place: &Place,
        now: Timestamp,
        proof: Proof,
    ) -> (Vec<(&Sighting, bool)>, bool) {
        let patience = match proof {
            Proof::Strict => failure.duration() + failure.duration() + HEAD_START,
            Proof::Presumed => Span::ZERO,
        };
        let kind = self.kinds.get(&failure.sighting.kind);
        let ended = kind
            .into_iter()
            .flat_map(|kind| &kind.outcomes)
            .filter(move |(_, time, _)| *time + WINDOW > now);
        let outlasting = kind
            .into_iter()
            .flat_map(|kind| &kind.live)
            .filter(move |(_, began)| *began + patience <= now);
        let all = (ended.map(|(sighting, _, has_failed)| (&**sighting, *has_failed)))
            .chain(outlasting.map(|(sighting, _)| (sighting, false)));
        let nodes: BTreeSet<_> = all
            .clone()
            .map(|(other, _)| other.node)
            .chain([place.0])
            .collect();
        let has_streak = |node: &&NodeId| {
            **node != place.0
                && (self.watched.range((**node, None)..).next())
                    .is_some_and(|(next, _)| next == *node)
        };
        let ignored: BTreeSet<_> = nodes.iter().filter(has_streak).copied().collect();
        let all = all.filter(|(other, _)| !other.is_at(place));
        let rest: Vec<_> = all
            .clone()
            .filter(|(other, _)| !ignored.contains(&other.node))
            .collect();
        if ignored.is_empty() || 2 * (ignored.len() + 1) <= nodes.len() {
            return (rest, false);
        }
        let is_own = |other: &Sighting| other.workload == failure.sighting.workload;
        let own = self
            .streak(place)
            .take(MAX_WEIGHED)
            .filter(|failed| is_own(&failed.sighting));
        let first = own.filter_map(|failed| failed.sighting.index).min();
        let is_conclusive = rest.len() >= MIN_WITNESSES
            && rest.iter().all(|(_, has_failed)| !has_failed)
            && rest
                .iter()
                .any(|(other, _)| is_own(other) && first.is_some() && other.index > first);
        if is_conclusive {
            (rest, true)
        } else {
            (all.collect(), false)
        }
    }

    /// `None` if no such work has done well in other places.
    fn rate_elsewhere(
        &self,
        failure: &Failure<T>,
        place: &Place,
        now: Timestamp,
        proof: Proof,
    ) -> Option<Record> {
        let own = &failure.sighting;
        let (mut good, mut bad, mut is_proven) = (0u32, 0u32, false);
        let (others, is_of_a_minority) = self.elsewhere(failure, place, now, proof);
        // An earlier workload may be from before its owner's mistake, unless such work had a streak here by then.
        let alike = (self.streak(place).take(MAX_WEIGHED))
            .filter(|failed| failed.sighting.kind == own.kind);
        let since = (alike
            .map(|failed| failed.sighting.placed)
            .nth(MIN_STREAK - 1))
        .map_or(own.placed, |time| time.min(own.placed));
        // A later one may be from after the mistake was mended, unless the place has failed work since.
        let last = self.streaks.get(place).and_then(VecDeque::back);
        let until = (last.filter(|_| matches!(proof, Proof::Strict)))
            .map_or(Timestamp(i64::MAX), |failed| failed.sighting.placed);
        for (other, has_failed) in others {
            let is_own = other.workload == own.workload;
            if has_failed {
                bad += 1;
            } else if is_own || (since..=until).contains(&other.placed) {
                (good, is_proven) = (good + 1, is_proven || is_own);
            }
        }
        (good > 0).then(|| Record {
            rate: f64::from(bad + 1) / f64::from(good + bad + 2),
            is_proven,
            is_flawless: bad == 0,
            is_of_a_minority,
        })
    }
}

//! Finding the few selectors among many that some labels may match.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use muster_model::rules::{Condition, Labels, Selector};

/// The hash of a label. A collision only lets a candidate through that then fails to match.
pub(super) type Mark = u64;

pub(super) fn marks(labels: &Labels) -> impl Iterator<Item = Mark> {
    labels.iter().map(mark)
}

fn mark(label: (&str, &str)) -> Mark {
    FixedState::default().hash_one(label)
}

/// For each requirement that lists values: the labels of which whatever matches has one.
pub(super) fn anchors(selector: &Selector) -> impl Iterator<Item = Vec<Mark>> {
    selector.0.iter().filter_map(|requirement| {
        let Condition::In(values) = &requirement.condition else {
            return None;
        };
        let marks = values.iter().map(|value| mark((&requirement.key, value)));
        let mut marks: Vec<_> = marks.collect();
        marks.sort_unstable();
        marks.dedup();
        Some(marks)
    })
}

#[derive(Clone, Default)]
pub(super) struct Sieve {
    anchored: HashMap<Mark, Vec<usize>>,
    loose: Vec<usize>,
}

impl Sieve {
    /// Files a selector's number under the labels that fewest others are under.
    pub(super) fn insert(&mut self, selector: &Selector, number: usize) {
        let filed = |mark| self.anchored.get(&mark).map_or(0, Vec::len);
        let crowd = |marks: &Vec<Mark>| marks.iter().copied().map(filed).sum::<usize>();
        match anchors(selector).min_by_key(crowd) {
            Some(marks) => (marks.into_iter())
                .for_each(|mark| self.anchored.entry(mark).or_default().push(number)),
            None => self.loose.push(number),
        }
    }

    /// Gives no insertion twice.
    pub(super) fn candidates(&self, labels: &Labels) -> impl Iterator<Item = usize> {
        let marks = marks(labels).take(if self.anchored.is_empty() {
            0
        } else {
            usize::MAX
        });
        let anchored = marks.filter_map(|mark| self.anchored.get(&mark)).flatten();
        anchored.chain(&self.loose).copied()
    }
}

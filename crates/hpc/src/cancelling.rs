//! When a dispatch that is no longer wanted is told so, and how firmly. Only a poll can show that it
//! has heeded.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// After which a cancel that had no effect is sent again.
const REPEAT: Duration = Duration::from_mins(1);

#[derive(Debug, Default)]
pub(crate) struct Cancelling {
    /// The jobs that have had an order. `None` until the claim is known to be taken.
    told: Option<BTreeSet<String>>,
    first_told: Option<Instant>,
    last_forced: Option<Instant>,
}

/// Take the claim, and stop these jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Order {
    pub(crate) jobs: Vec<String>,
    /// Through the batch system, instead of by asking the job's script.
    pub(crate) forcibly: bool,
}

impl Cancelling {
    /// `live` are the jobs that the last listing showed to be this dispatch's, so that no other is
    /// ever touched. `patience` is how long its tasks may take to stop.
    pub(crate) fn next(&self, live: &[String], patience: Duration, now: Instant) -> Option<Order> {
        let has_lasted = |since: Option<Instant>, span| since.is_some_and(|it| now >= it + span);
        let forcibly = patience.is_zero() || has_lasted(self.first_told, patience);
        let is_news =
            (self.told.as_ref()).is_none_or(|told| live.iter().any(|it| !told.contains(it)));
        let is_unheeded = forcibly
            && !live.is_empty()
            && (self.last_forced.is_none() || has_lasted(self.last_forced, REPEAT));
        (is_news || is_unheeded).then(|| Order {
            jobs: live.to_vec(),
            forcibly,
        })
    }

    pub(crate) fn delivered(&mut self, order: Order, now: Instant) {
        if !order.jobs.is_empty() {
            self.first_told.get_or_insert(now);
            self.last_forced = order.forcibly.then_some(now);
        }
        self.told.get_or_insert_default().extend(order.jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_asked_once_then_forced_and_then_forced_again() {
        let (mut cancelling, start) = (Cancelling::default(), Instant::now());
        let mut at = |seconds, live: &[&str], arrives: bool| {
            let now = start + Duration::from_secs(seconds);
            let live: Vec<_> = live.iter().map(|it| (*it).to_owned()).collect();
            let order = cancelling.next(&live, Duration::from_secs(20), now)?;
            if arrives {
                cancelling.delivered(order.clone(), now);
            }
            Some((order.jobs.len(), order.forcibly))
        };
        // Its submission is under way, so there is only the claim to take.
        assert_eq!(at(0, &[], true), Some((0, false)));
        assert_eq!(at(100, &[], true), None);
        assert_eq!(at(101, &["7"], false), Some((1, false)));
        assert_eq!(at(102, &["7"], true), Some((1, false)));
        assert_eq!(at(121, &["7"], true), None);
        assert_eq!(at(122, &["7"], true), Some((1, true)));
        assert_eq!(at(181, &["7"], true), None);
        assert_eq!(at(182, &["7"], true), Some((1, true)));
    }
}

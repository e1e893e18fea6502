//! Whose work is submitted next, and how the order of what is queued reaches the batch system.

use std::cmp::Reverse;

/// A job that has work to submit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contender {
    pub(crate) priority: i32,
    pub(crate) weight: u32,
    /// The slots that it has in the batch system, queued or running.
    pub(crate) held: u64,
    /// The slots of its next unit.
    pub(crate) wanted: u64,
    pub(crate) max_slots: Option<u32>,
}

impl Contender {
    pub(crate) fn is_capped(&self) -> bool {
        (self.max_slots).is_some_and(|most| self.held + self.wanted > u64::from(most))
    }
}

/// Of the highest priority, the one that holds least for its weight, and of those the first in line.
pub(crate) fn next<T>(in_line: impl Iterator<Item = (T, Contender)>) -> Option<T> {
    let share = |it: &Contender| (u128::from(it.held) << 32) / u128::from(it.weight.max(1));
    let free = in_line.filter(|(_, it)| !it.is_capped());
    let chosen = free.min_by_key(|(_, it)| (Reverse(it.priority), share(it)));
    chosen.map(|(key, _)| key)
}

/// For the jobs of one partition, first in line first, each with its priority and its turn before any
/// `job move`: how many levels behind the first it has to be held.
///
/// Nice values cannot be negative, and put a job behind other people's too. So jobs share a level
/// for as long as the batch system's own order, which is that of submission, will do.
pub(crate) fn levels(in_line: &[(i32, u64)]) -> Vec<u32> {
    let mut level = 0;
    let steps = in_line.windows(2).map(|pair| {
        level += u32::from(pair[0].0 != pair[1].0 || pair[0].1 > pair[1].1);
        level
    });
    [0].into_iter().chain(steps).take(in_line.len()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each job is its priority, weight and cap. Gives the jobs that the first launches go to.
    fn launches(jobs: &[(i32, u32, Option<u32>)], count: usize) -> String {
        let mut held = vec![0; jobs.len()];
        let mut launch = || {
            let contender = |(job, &(priority, weight, max_slots))| {
                let contender = Contender {
                    priority,
                    weight,
                    held: held[job],
                    wanted: 2,
                    max_slots,
                };
                (job, contender)
            };
            let job: usize = next(jobs.iter().enumerate().map(contender))?;
            held[job] += 2;
            Some(job.to_string())
        };
        (0..count).map_while(|_| launch()).collect()
    }

    #[test]
    fn launches_go_by_priority_then_weight_and_pass_a_capped_job_by() {
        assert_eq!(launches(&[(50, 1, None), (50, 3, None)], 8), "01110111");
        assert_eq!(launches(&[(70, 1, Some(5)), (50, 9, None)], 5), "00111");
        assert_eq!(launches(&[(50, 1, Some(2)), (50, 1, Some(4))], 9), "011");
    }

    #[test]
    fn only_work_that_is_out_of_turn_costs_a_level() {
        assert_eq!(levels(&[]), [0; 0]);
        assert_eq!(levels(&[(50, 1), (50, 2), (50, 3)]), [0, 0, 0]);
        assert_eq!(levels(&[(70, 1), (50, 2), (50, 3), (10, 4)]), [0, 1, 1, 2]);
        // The last was moved to the front.
        assert_eq!(levels(&[(50, 3), (50, 1), (50, 2)]), [0, 1, 1]);
    }
}

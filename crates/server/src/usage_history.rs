//! What the queues used and wanted over the last day. It is kept in the leader's memory only.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_model::queue::report::QueueReport;
use muster_model::queue::{QueuePath, Quota};
use muster_model::resources::Resource;
use muster_model::time::{Span, Timestamp};
use muster_state::Clock;
use serde::Serialize;

use crate::duties::Inquiries;
use crate::locking::Lock;
use crate::store::Store;

pub(crate) const RECORDED: [Resource; 4] = [
    Resource::VCORE,
    Resource::MEMORY,
    Resource::GPU,
    Resource::PODS,
];
/// Between the samples of each record, the finest first. They reach back an hour and a day.
const STEPS: [Span; 2] = [Span::seconds(10), Span::minutes(4)];
const MAX_SAMPLES: usize = 361;
/// In one sample. Those nearest the root come first, and idle ones are left out.
const MAX_QUEUES: usize = 256;
/// How soon a server that has no planner looks for one again.
const RETRY: Duration = Duration::from_secs(1);

type Amounts = [i64; RECORDED.len()];

struct Sample {
    time: Timestamp,
    queues: Vec<Level>,
}

struct Level {
    partition: String,
    queue: QueuePath,
    used: Amounts,
    demand: Amounts,
}

#[derive(Default)]
pub(crate) struct UsageHistory {
    /// One for each of [`STEPS`], oldest first.
    records: Mutex<[VecDeque<Arc<Sample>>; STEPS.len()]>,
}

/// One resource of a queue and its children, with a value for each of `times`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Chart {
    /// Times that are much further apart have a gap between them.
    step: Span,
    times: Vec<Timestamp>,
    queues: Vec<Series>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Series {
    name: QueuePath,
    used: Vec<i64>,
    demand: Vec<i64>,
}

impl UsageHistory {
    /// Takes samples for as long as it is polled, whenever this server leads.
    pub(crate) async fn keep(self: Arc<Self>, inquiries: Arc<Inquiries>, store: Store) {
        loop {
            let mut pause = RETRY;
            if let Ok(reports) = inquiries
                .ask(|planner| planner.explainer().queue_reports())
                .await
            {
                self.add(store.clock.steady(&store.state()), reports);
                pause = STEPS[0].to_duration();
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn add(&self, time: Timestamp, mut reports: Vec<QueueReport>) {
        reports.retain(|it| it.demand.values().any(|amount| *amount > 0));
        reports.sort_by_cached_key(|it| it.name.lineage().count());
        let amounts = |quota: &Quota| RECORDED.map(|it| quota.get(&it).copied().unwrap_or(0));
        let levels = reports.into_iter().take(MAX_QUEUES).map(|it| Level {
            used: amounts(&it.used),
            demand: amounts(&it.demand),
            partition: it.partition,
            queue: it.name,
        });
        let queues = levels.collect();
        let sample = Arc::new(Sample { time, queues });
        for (record, step) in self.records.locked().iter_mut().zip(STEPS) {
            // A restored backup has a steady time of its own.
            record.retain(|it| it.time < time);
            if record.back().is_none_or(|last| time - last.time >= step) {
                record.push_back(sample.clone());
            }
            if record.len() > MAX_SAMPLES {
                record.pop_front();
            }
        }
    }

    /// `resource` is a position in [`RECORDED`]. Samples are kept by steady time, and shown by `clock`.
    pub(crate) fn chart(
        &self,
        (partition, top): (&str, &QueuePath),
        resource: usize,
        since: Timestamp,
        clock: &Clock,
    ) -> Chart {
        let (step, samples) = self.since(clock.steady(since));
        let mut queues = Vec::<Series>::new();
        for (position, sample) in samples.iter().enumerate() {
            let levels = sample.queues.iter().filter(|it| {
                it.partition == partition
                    && (it.queue == *top || it.queue.parent().as_ref() == Some(top))
            });
            for level in levels {
                let place = queues.binary_search_by(|it| it.name.cmp(&level.queue));
                let place = place.unwrap_or_else(|place| {
                    queues.insert(place, Series::idle(&level.queue, samples.len()));
                    place
                });
                queues[place].used[position] = level.used[resource];
                queues[place].demand[position] = level.demand[resource];
            }
        }
        let times = samples.iter().map(|it| clock.wall(it.time)).collect();
        Chart {
            step,
            times,
            queues,
        }
    }

    /// From the finest record that has dropped nothing since then.
    fn since(&self, since: Timestamp) -> (Span, Vec<Arc<Sample>>) {
        let records = self.records.locked();
        let reaches = |it: &VecDeque<Arc<Sample>>| it.len() < MAX_SAMPLES || it[0].time <= since;
        let chosen = records.iter().position(reaches).unwrap_or(STEPS.len() - 1);
        let samples = records[chosen].iter().filter(|it| it.time >= since);
        (STEPS[chosen], samples.cloned().collect())
    }
}

impl Series {
    fn idle(name: &QueuePath, length: usize) -> Self {
        Self {
            name: name.clone(),
            used: vec![0; length],
            demand: vec![0; length],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp(0) + Span::seconds(seconds)
    }

    fn report(name: &str, used: i64) -> QueueReport {
        QueueReport {
            partition: "default".into(),
            name: QueuePath::parse(name).unwrap(),
            used: [(Resource::VCORE, used)].into(),
            demand: [(Resource::VCORE, used * 2)].into(),
            ..QueueReport::default()
        }
    }

    fn of_root(history: &UsageHistory, since: i64) -> Chart {
        history.chart(
            ("default", &QueuePath::root()),
            0,
            at(since),
            &Clock::default(),
        )
    }

    #[test]
    fn a_chart_has_a_queue_and_its_children_with_zero_for_idle_times() {
        let history = UsageHistory::default();
        history.add(at(0), vec![report("root", 1), report("root.b", 1)]);
        let later = ["root", "root.a", "root.a.deep"].map(|name| report(name, 5));
        history.add(at(10), later.into());
        let chart = of_root(&history, 0);
        let series = chart.queues.iter();
        let series: Vec<_> = series.map(|it| (it.name.as_str(), &it.used[..])).collect();
        let expected = [("root", [1, 5]), ("root.a", [0, 5]), ("root.b", [1, 0])];
        assert_eq!(series, expected.each_ref().map(|it| (it.0, &it.1[..])));
        assert_eq!(chart.queues[0].demand, [2, 10]);
    }

    #[test]
    fn an_hour_is_kept_finely_and_a_day_coarsely() {
        let (history, end) = (UsageHistory::default(), 2 * 86_400);
        for seconds in (0..=end).step_by(10) {
            history.add(at(seconds), vec![report("root", 1)]);
        }
        for (span, step, reach) in [(3600, 10, 3600), (7200, 240, 7200), (end, 240, 86_400)] {
            let chart = of_root(&history, end - span);
            assert_eq!(chart.step, Span::seconds(step));
            assert_eq!(chart.times[0], at(end - reach));
        }
    }
}

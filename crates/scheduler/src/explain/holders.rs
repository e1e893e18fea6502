//! Runs, summed up by job.

use foldhash::HashMap;
use muster_model::queue::report::Holding;
use muster_model::time::Timestamp;

use crate::ledger::Run;
use crate::queues::{Amounts, Queues};

/// The jobs of some runs, those of most `weight` first. Those of none are left out.
pub(super) fn holdings<'a>(
    runs: impl Iterator<Item = &'a Run>,
    queues: &Queues,
    weight: impl Fn(&Amounts) -> f64,
    limit: usize,
) -> Vec<Holding> {
    let mut jobs = HashMap::default();
    for run in runs {
        let first = (
            &run.account,
            0,
            Amounts::default(),
            Some(Timestamp::default()),
        );
        let (_, count, amounts, until) = jobs.entry(run.account.application()).or_insert(first);
        *count += 1;
        *amounts += run.account.size;
        *until = until.zip(run.end()).map(|(one, other)| one.max(other));
    }
    let weighed = jobs
        .into_iter()
        .map(|(key, sum)| (weight(&sum.2), key, sum));
    let mut jobs: Vec<_> = weighed.filter(|(weight, ..)| *weight > 0.0).collect();
    jobs.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    let each = jobs
        .into_iter()
        .take(limit)
        .map(|(_, key, (account, runs, amounts, until))| Holding {
            namespace: account.job.namespace().to_owned(),
            job: key.id().to_owned(),
            app_pool: account.guest_pool().map(str::to_owned),
            queue: queues[account.leaf].path.clone(),
            runs,
            holds: queues.names.usage(amounts),
            until,
        });
    each.collect()
}

//! Runs, summed up by application.

use foldhash::HashMap;
use muster_model::queue::report::Holding;
use muster_model::time::Timestamp;

use super::View;
use crate::ledger::Run;
use crate::queues::Account;
use crate::resources::Amounts;

impl View<'_> {
    /// The applications of some runs, those of most `weight` first. Those of none are left out.
    pub(super) fn holdings<'a>(
        &self,
        runs: impl Iterator<Item = &'a Run>,
        weight: impl Fn(&Amounts) -> f64,
        limit: usize,
    ) -> Vec<Holding> {
        let mut sums = HashMap::default();
        for run in runs {
            let none = || {
                (
                    &run.account,
                    0,
                    Amounts::default(),
                    Some(Timestamp::default()),
                )
            };
            let sum = sums.entry(run.workload().application());
            let (_, count, amounts, until) = sum.or_insert_with(none);
            *count += 1;
            *amounts += &run.account.size;
            *until = until.zip(run.end()).map(|(one, other)| one.max(other));
        }
        let weighed = sums.into_iter().map(|(id, sum)| (weight(&sum.2), id, sum));
        let mut sums: Vec<_> = weighed.filter(|(weight, ..)| *weight > 0.0).collect();
        sums.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        let heaviest = sums.into_iter().take(limit).map(|(.., sum)| sum);
        heaviest
            .map(|(account, runs, amounts, until)| self.holding(account, runs, &amounts, until))
            .collect()
    }

    pub(super) fn holding(
        &self,
        account: &Account,
        runs: u32,
        amounts: &Amounts,
        until: Option<Timestamp>,
    ) -> Holding {
        let (workload, queues) = (account.workload(), &self.ledger.queues);
        Holding {
            namespace: workload.id.name.namespace().to_owned(),
            job: workload.id.name.id().to_owned(),
            app_pool: self.vocabulary.listed_under(workload),
            queue: queues[account.leaf].path.clone(),
            runs,
            holds: queues.resources.usage(amounts),
            until,
        }
    }
}

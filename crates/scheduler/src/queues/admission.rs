//! The rules of queues that work has to keep in order to start.

use muster_model::job::Job;

use super::{Account, Amounts, Measure, QueueId, Queues, Tally};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Max,
    /// What other queues never lend has to stay free.
    Static,
    Applications,
    /// The limit of a user or a group, which is named.
    Holder(String),
    HolderApplications(String),
    /// Work that is not preemptible has to stay within its leaf's guarantee.
    Guarded,
    Controllers,
    Revocable,
}

impl Rule {
    pub(crate) fn counts_jobs(&self) -> bool {
        matches!(self, Self::Applications | Self::HolderApplications(_))
    }
}

/// A rule that some work would break.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) rule: Rule,
    pub(crate) queue: QueueId,
    /// [`Measure::Pods`] stands for applications in the rules about those.
    pub(crate) measure: Measure,
    pub(crate) limit: i128,
    pub(crate) used: i128,
    pub(crate) asked: i128,
}

impl Refusal {
    pub(crate) fn excess(&self) -> i128 {
        self.used + self.asked - self.limit
    }

    /// Whether the work is too large for a max even when nothing else runs.
    pub(crate) fn is_outright(&self) -> bool {
        self.rule == Rule::Max && self.asked > self.limit
    }

    /// Whether other leaves use up what `leaf`'s work lacks, so that a claim could help.
    pub(crate) fn is_shared(&self, leaf: QueueId) -> bool {
        self.queue != leaf && matches!(self.rule, Rule::Max | Rule::Static)
    }

    pub(crate) fn show(&self, amount: i128, queues: &Queues) -> String {
        match self.rule.counts_jobs() {
            true => amount.to_string(),
            false => queues.names.show(self.measure, amount),
        }
    }

    pub(crate) fn describe(&self, queues: &Queues) -> String {
        let (path, limit) = (
            &queues[self.queue].path,
            self.show(self.limit.max(0), queues),
        );
        let rule = match &self.rule {
            Rule::Applications => return format!("{path} runs its maxapplications of {limit}"),
            Rule::HolderApplications(holder) => {
                return format!("{holder} runs its maxapplications of {limit} in {path}");
            }
            Rule::Guarded if self.measure == Measure::Pods && self.limit == 0 => {
                return format!("it is not preemptible, and {path} has no guarantee");
            }
            Rule::Max => format!("{path} has a max of {limit}"),
            Rule::Static => format!("other queues' static guarantees leave {limit} of {path}"),
            Rule::Holder(holder) => format!("{holder} is limited to {limit} in {path}"),
            Rule::Guarded => format!("{path} guarantees {limit} to work that is not preemptible"),
            Rule::Controllers => format!("controllers are limited to {limit} in {path}"),
            Rule::Revocable => format!("revocable work is limited to {limit} in {path}"),
        };
        let (used, asked) = (self.show(self.used, queues), self.show(self.asked, queues));
        format!("{rule}; {used} is in use, and it asks for {asked}")
    }
}

/// Whether a new version comes under a limit that the old one's runs do not count towards.
pub(crate) fn needs_admission(old: &Job, new: &Job) -> bool {
    (old.is_preemptible() && !new.is_preemptible())
        || (!old.controller && new.controller)
        || old.revocable != new.revocable
}

impl Queues {
    /// The rule that keeps `need` of an account's work from starting: one of its own, if any does,
    /// and otherwise one that it shares with other leaves.
    pub(crate) fn refusal(&self, account: &Account, need: &Amounts) -> Option<Refusal> {
        let mut found: Option<Refusal> = None;
        self.each_bound(account, need, |bound| {
            let may_pass = |it: &Refusal| it.is_shared(account.leaf) && !it.is_outright();
            if bound.excess() > 0 && found.as_ref().is_none_or(may_pass) {
                found = Some(bound);
            }
        });
        found
    }

    /// How many times `size` the rules that are not shared let the account have.
    pub(crate) fn allowance(&self, account: &Account, size: &Amounts) -> i128 {
        let mut copies = i128::MAX;
        self.each_bound(account, size, |bound| {
            if !bound.is_shared(account.leaf) && (!bound.rule.counts_jobs() || bound.excess() > 0) {
                copies = copies.min((bound.limit - bound.used).max(0) / bound.asked);
            }
        });
        copies
    }

    /// How many times `size` all the rules let the account have, given that they let it have one.
    pub(crate) fn headroom(&self, account: &Account, size: &Amounts) -> i128 {
        let mut copies = i128::MAX;
        self.each_bound(account, size, |bound| {
            if !bound.rule.counts_jobs() {
                copies = copies.min((bound.limit - bound.used).max(0) / bound.asked);
            }
        });
        copies
    }

    /// How many more of an account's copies its partition, and the maxes above its leaf, have room for.
    pub(crate) fn shared_room(&self, account: &Account) -> i128 {
        let capacity = self.capacity(account.leaf);
        let rooms = self.lineage(account.leaf).skip(1).map(|id| {
            let ceiling =
                Amounts::from_fn(|it| self[id].max[it].unwrap_or(capacity[it]).min(capacity[it]));
            (ceiling - self[id].all.amounts).copies_of(&account.size)
        });
        rooms.min().unwrap_or(0)
    }

    /// The shared rules that `need` would break even once all stopping runs had ended.
    pub(crate) fn shortfalls(&self, account: &Account, need: &Amounts) -> Vec<Refusal> {
        let mut found = Vec::new();
        self.each_bound(account, need, |mut bound| {
            bound.used -= self[bound.queue].stopping[bound.measure];
            if bound.is_shared(account.leaf) && bound.excess() > 0 {
                found.push(bound);
            }
        });
        found
    }

    /// Visits each bound on something that `need` has some of, whether or not it would be broken.
    fn each_bound(&self, account: &Account, need: &Amounts, mut visit: impl FnMut(Refusal)) {
        if !self.config.has_tree {
            return;
        }
        let counted_in = (self.job(account.application())).and_then(|it| it.counted_in.as_ref());
        let is_new = counted_in.is_none_or(|it| it.leaf != account.leaf);
        let mut bound = |rule: &Rule, queue, measure, limit, used| {
            let asked = match rule.counts_jobs() {
                true => is_new.into(),
                false => need[measure],
            };
            if asked > 0 {
                let rule = rule.clone();
                visit(Refusal {
                    rule,
                    queue,
                    measure,
                    limit,
                    used,
                    asked,
                });
            }
        };
        let (mut withheld, mut below) = (Amounts::default(), None);
        for id in self.lineage(account.leaf) {
            let (
                queue,
                Tally {
                    amounts,
                    applications,
                },
            ) = (&self[id], self[id].all);
            for (measure, max) in queue.max.set() {
                bound(&Rule::Max, id, measure, max, amounts[measure]);
            }
            if let Some(limit) = queue.config.max_applications {
                bound(
                    &Rule::Applications,
                    id,
                    Measure::Pods,
                    limit.into(),
                    applications.into(),
                );
            }
            for other in queue
                .static_children
                .iter()
                .filter(|it| Some(**it) != below)
            {
                withheld += self.unused_static(*other);
            }
            for (measure, amount) in withheld.positive() {
                let capacity = queue.parent.is_none().then(|| self.capacity(id)[measure]);
                if let Some(ceiling) = queue.max[measure].into_iter().chain(capacity).min() {
                    bound(
                        &Rule::Static,
                        id,
                        measure,
                        ceiling - amount,
                        amounts[measure],
                    );
                }
            }
            // Leaves that are made from a template may together be guaranteed more than their parent.
            if below.is_some() && !account.job.is_preemptible() {
                for (measure, guaranteed) in queue.guaranteed.set() {
                    bound(
                        &Rule::Guarded,
                        id,
                        measure,
                        guaranteed,
                        queue.guarded[measure],
                    );
                }
            }
            below = Some(id);
        }
        for limit in &account.limits {
            let tally = self[limit.queue].holders.get(&limit.holder);
            let (tally, holder) = (tally.copied().unwrap_or_default(), &limit.holder);
            for (measure, max) in limit.max.set() {
                let rule = Rule::Holder(holder.clone());
                bound(&rule, limit.queue, measure, max, tally.amounts[measure]);
            }
            if let Some(max) = limit.max_applications {
                let rule = Rule::HolderApplications(holder.clone());
                bound(
                    &rule,
                    limit.queue,
                    Measure::Pods,
                    max.into(),
                    tally.applications.into(),
                );
            }
        }

        let (id, leaf, job) = (account.leaf, &self[account.leaf], &account.job);
        if !job.is_preemptible() && leaf.guaranteed.set().next().is_none() {
            bound(&Rule::Guarded, id, Measure::Pods, 0, 0);
        }
        let limits = &leaf.properties;
        for (rule, percent, used) in [
            (
                Rule::Guarded,
                (!job.is_preemptible()).then_some(100),
                &leaf.guarded,
            ),
            (
                Rule::Controllers,
                limits.controller_limit.filter(|_| job.controller),
                &leaf.controllers,
            ),
            (
                Rule::Revocable,
                job.revocable.then(|| limits.slack_limit()),
                &leaf.revocable,
            ),
        ] {
            let Some(percent) = percent else { continue };
            for (measure, guaranteed) in leaf.guaranteed.set() {
                bound(
                    &rule,
                    id,
                    measure,
                    guaranteed * i128::from(percent) / 100,
                    used[measure],
                );
            }
        }
    }

    pub(crate) fn has_static(&self) -> bool {
        (self.roots.iter()).any(|root| !self[*root].static_children.is_empty())
    }

    /// What a subtree never lends and does not use.
    fn unused_static(&self, id: QueueId) -> Amounts {
        let queue = &self[id];
        let is_fixed =
            |it| (self.names.resource(it)).is_some_and(|it| queue.config.fixed.contains(it));
        let children = queue.static_children.iter();
        let below = children.fold(Amounts::default(), |sum, it| sum + self.unused_static(*it));
        Amounts::from_fn(|measure| match is_fixed(measure) {
            true => below[measure].max(queue.assured[measure] - queue.all.amounts[measure]),
            false => below[measure],
        })
    }
}

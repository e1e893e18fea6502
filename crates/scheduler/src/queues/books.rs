//! Charging runs and waiting work to their queues, users, groups and jobs.

use std::sync::Arc;

use muster_model::allocation::Template;
use muster_model::guest::Guest;
use muster_model::id::{AllocId, JobKey};
use muster_model::job::Job;
use muster_model::queue::{Limit, Membership, Ordering};

use super::{Amounts, Bounds, QueueId, Queues};
use crate::fleet::Slot;

/// What each copy of one group of one job version counts as, and against whom.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) key: JobKey,
    pub(crate) leaf: QueueId,
    pub(crate) size: Amounts,
    pub(crate) is_gang: bool,
    pub(crate) job: Arc<Job>,
    pub(crate) guest: Option<Arc<Guest>>,
    group: usize,
    pub(crate) membership: Arc<Membership>,
    pub(super) limits: Vec<Binding>,
}

/// A user's or a group's limit in one queue.
#[derive(Clone)]
pub(super) struct Binding {
    pub(super) queue: QueueId,
    pub(super) holder: String,
    pub(super) max: Bounds,
    pub(super) max_applications: Option<u32>,
}

impl Account {
    pub(crate) fn is_foreign(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.app.is_none())
    }

    /// What counts as one towards `maxapplications`: its job, or the application of a line of guests.
    pub(crate) fn application(&self) -> &JobKey {
        let of_guest = self.guest.as_ref().and_then(|guest| guest.app.as_ref());
        of_guest.unwrap_or(&self.key)
    }

    /// `None` for a job.
    pub(crate) fn guest_pool(&self) -> Option<&str> {
        self.guest.as_ref().map(|_| self.job.pool())
    }

    /// For booking many copies as one run.
    pub(crate) fn standing_for(&self, size: Amounts) -> Self {
        Self {
            size,
            is_gang: false,
            ..self.clone()
        }
    }

    /// Whether it counts towards a limit of this user or group.
    pub(crate) fn is_held_against(&self, holder: &str) -> bool {
        self.limits.iter().any(|limit| limit.holder == holder)
    }

    pub(crate) fn is_for(&self, template: &Template) -> bool {
        Arc::ptr_eq(&self.job, &template.job)
            && self.group == template.group
            && self.membership == template.membership
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) amounts: Amounts,
    /// Jobs that have a run.
    pub(crate) applications: u32,
}

#[derive(Default)]
pub(crate) struct JobBook {
    pub(crate) runs: u32,
    /// What its runs that are not stopping add up to.
    pub(crate) kept: Amounts,
    /// Where it counts as an application, while it has runs.
    pub(crate) counted_in: Option<Arc<Account>>,
    /// The runs of a gang.
    pub(crate) members: Vec<(Slot, AllocId)>,
    pub(crate) pending: Option<Box<(QueueId, Amounts)>>,
    accounts: Vec<Arc<Account>>,
}

impl Queues {
    pub(crate) fn job(&self, key: &JobKey) -> Option<&JobBook> {
        self.jobs.get(key)
    }

    pub(crate) fn has_runs(&self, key: &JobKey) -> bool {
        self.job(key).is_some_and(|book| book.runs > 0)
    }

    pub(crate) fn account(&mut self, template: &Template) -> Arc<Account> {
        let known = self.jobs.get(&template.key).map(|book| &book.accounts);
        if let Some(account) = (known.into_iter().flatten().rev()).find(|it| it.is_for(template)) {
            return account.clone();
        }
        let (job, membership) = (&template.job, &template.membership);
        let is_foreign = template.guest.as_ref().is_some_and(|it| it.app.is_none());
        let leaf = match is_foreign {
            true => self.roots[self.config.partition_of(job.pool())],
            false => self.leaf_of(job.pool(), membership),
        };
        let names = &self.names;
        let limits = self.lineage(leaf).flat_map(|queue| {
            let binding = Limit::binding(&self[queue].config.limits, &membership.submitter);
            binding.into_iter().map(move |(limit, holder)| Binding {
                queue,
                holder,
                max: Bounds::of(&limit.max, names),
                max_applications: limit.max_applications,
            })
        });
        let copy = (template.task_group(), &template.demand);
        let account = Arc::new(Account {
            key: template.key.clone(),
            leaf,
            size: Amounts::of_shape(copy, template.guest.as_deref(), self),
            is_gang: job.is_gang(),
            job: job.clone(),
            guest: template.guest.clone(),
            group: template.group,
            membership: membership.clone(),
            limits: limits.collect(),
        });
        if is_foreign {
            return account;
        }
        let accounts = &mut self.jobs.entry(template.key.clone()).or_default().accounts;
        accounts.retain(|it| Arc::strong_count(it) > 1);
        accounts.push(account.clone());
        account
    }

    /// Enters a run in one book. If it is the first to come or the last to go, returns where the book's
    /// job counts as an application.
    fn enter(
        &mut self,
        key: &JobKey,
        account: &Arc<Account>,
        member: Option<(Slot, AllocId)>,
        sign: i8,
    ) -> Option<Arc<Account>> {
        let book = self.jobs.entry(key.clone()).or_default();
        book.runs = book.runs.saturating_add_signed(sign.into());
        book.kept += account.size * sign.into();
        if sign > 0 {
            book.members.extend(member);
        } else if let Some(member) = member
            && let Some(position) = book.members.iter().rposition(|it| *it == member)
        {
            book.members.swap_remove(position);
        }
        // A job that has moved counts in its new queue, though runs of its may still be stopping in the old.
        let left = book.counted_in.take_if(|old| {
            sign > 0
                && old.leaf != account.leaf
                && old.job.job_modify_index() < account.job.job_modify_index()
        });
        let application = match (book.runs, &book.counted_in) {
            (0, _) => book.counted_in.take(),
            (_, None) => Some(book.counted_in.insert(account.clone()).clone()),
            (_, Some(_)) => None,
        };
        if book.runs == 0 && book.pending.is_none() {
            self.jobs.remove(key);
        }
        if let Some(old) = left {
            self.tally(&old, |tally| tally.applications -= 1);
        }
        application
    }

    /// Counts a run that is not stopping in, with a `sign` of 1, or out, with -1.
    pub(crate) fn book(&mut self, account: &Arc<Account>, run: (Slot, AllocId), sign: i8) {
        if account.is_foreign() {
            return;
        }
        let (change, member) = (account.size * sign.into(), account.is_gang.then_some(run));
        let mut application = self.enter(&account.key, account, member, sign);
        if account.guest.is_some() {
            application = self.enter(account.application(), account, None, sign);
        }
        if let Some(account) = application {
            self.tally(&account, |tally| {
                tally.applications = tally.applications.saturating_add_signed(sign.into());
            });
        }
        self.tally(account, |tally| tally.amounts += change);
        if !account.job.is_preemptible() {
            self.up_from(account.leaf, |queue| queue.guarded += change);
        }
        let (leaf, job) = (&mut self.queues[account.leaf], &account.job);
        for (counts, total) in [
            (job.controller, &mut leaf.controllers),
            (job.revocable, &mut leaf.revocable),
        ] {
            if counts {
                *total += change;
            }
        }
        self.touch(account);
    }

    /// Counts a run as stopping, with a `sign` of 1, or again as not, with -1.
    pub(crate) fn book_stopping(&mut self, account: &Account, sign: i8) {
        if account.is_foreign() {
            return;
        }
        let change = account.size * sign.into();
        let of_guest = account.guest.as_ref().map(|_| account.application());
        for key in [&account.key].into_iter().chain(of_guest) {
            if let Some(book) = self.jobs.get_mut(key) {
                book.kept = book.kept - change;
            }
        }
        self.up_from(account.leaf, |queue| queue.stopping += change);
        self.touch(account);
    }

    /// Replaces what a job waits for.
    pub(crate) fn set_pending(&mut self, key: &JobKey, pending: Option<(QueueId, Amounts)>) {
        let pending = pending.filter(|(_, amounts)| *amounts != Amounts::default());
        if pending.is_none() && !self.jobs.contains_key(key) {
            return;
        }
        let book = self.jobs.entry(key.clone()).or_default();
        let before = std::mem::replace(&mut book.pending, pending.map(Box::new)).map(|it| *it);
        if book.runs == 0 && book.pending.is_none() {
            self.jobs.remove(key);
        }
        if before != pending {
            let withdrawn = before.map(|(leaf, amounts)| (leaf, amounts * -1));
            for (leaf, change) in withdrawn.into_iter().chain(pending) {
                self.up_from(leaf, |queue| queue.pending += change);
            }
            self.outdated_for.get_or_insert(0);
        }
    }

    /// Has the order look again at the usage of some jobs of fair leaves.
    pub(crate) fn touch_jobs(&mut self, jobs: impl Iterator<Item = JobKey>) {
        self.touched_jobs.extend(jobs);
    }

    pub(crate) fn has_revocable(&self, leaf: QueueId) -> bool {
        self[leaf].revocable != Amounts::default()
    }

    fn tally(&mut self, account: &Account, change: impl Fn(&mut Tally)) {
        self.up_from(account.leaf, |queue| change(&mut queue.all));
        for Binding { queue, holder, .. } in &account.limits {
            let holders = &mut self.queues[*queue].holders;
            let tally = holders.entry(holder.clone()).or_default();
            change(tally);
            if tally.applications == 0 && tally.amounts == Amounts::default() {
                holders.remove(holder);
            }
        }
    }

    fn up_from(&mut self, leaf: QueueId, mut change: impl FnMut(&mut super::Queue)) {
        let mut next = Some(leaf);
        while let Some(id) = next {
            change(&mut self.queues[id]);
            next = self.queues[id].parent;
        }
    }

    fn touch(&mut self, account: &Account) {
        self.outdated_for.get_or_insert(0);
        let leaf = &mut self.queues[account.leaf];
        if !std::mem::replace(&mut leaf.is_touched, true) {
            self.touched.push(account.leaf);
        }
        if leaf.properties.ordering == Some(Ordering::Fair)
            && self.touched_jobs.last() != Some(&account.key)
        {
            self.touched_jobs.push(account.key.clone());
        }
    }
}

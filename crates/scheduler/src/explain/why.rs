//! Why a job waits: the one thing that blocks it, and the smallest change that would let it start.

use std::sync::Arc;

use muster_model::id::JobKey;
use muster_model::metrics::Metrics;
use muster_model::queue::Membership;
use muster_model::queue::report::{Blocker, Holding, RunState, Why};
use muster_model::time::Timestamp;
use muster_state::{JobRecord, JobStatus};

use super::elsewhere::{add_overflow, in_batch_system};
use super::holders::holdings;
use super::shortfall::examine;
use crate::ledger::Run;
use crate::place::Unit;
use crate::queues::{Account, Amounts, Refusal, Rule};
use crate::waiting::Obstacle;
use crate::{Planner, count_of};

const MAX_HOLDERS: usize = 3;

pub(super) fn because(
    membership: &Membership,
    blocker: Blocker,
    reason: String,
    remedy: String,
) -> Why {
    Why {
        queue: membership.queue.clone(),
        blocker,
        reason,
        ahead: None,
        holders: Vec::new(),
        remedy,
        expected_start: None,
    }
}

impl Planner {
    /// `None` if there is no such job.
    pub fn why(&mut self, key: &JobKey, now: Timestamp) -> Option<Why> {
        let record = self.state.job(key)?.clone();
        self.ledger.now = now;
        self.ledger.queues.refresh();
        self.reservations.refresh(&mut self.ledger);
        if let Some(why) = self.dependency(&record) {
            return Some(why);
        }
        if self.state.awaits_recovery(key) && record.status != JobStatus::Dead {
            return Some(self.recovery(&record));
        }
        if let Some(orphan) = self.state.orphan_in_the_way(key) {
            let (name, id) = (orphan.name(), orphan.id().short());
            let status = orphan.run_state().as_str();
            let reason = format!(
                "the orphan {id} ({status}) has the place of {name}, from a version that a restore lost"
            );
            let remedy = if orphan.is_live() {
                format!(
                    "submit the file that it came from, which adopts it; or `muster alloc stop {id}`, \
                     after which its replacement inherits a sticky disk; or `muster node orphans release {id}`"
                )
            } else {
                format!(
                    "submit the file that it came from; or stop the job and start it, to run it again; \
                     or `muster node orphans release -force {id}`, to go on from the backup"
                )
            };
            return Some(because(&record.membership, Blocker::Delay, reason, remedy));
        }
        if self.state.scheduler_config().pause_eval_broker && record.status != JobStatus::Dead {
            let remedy = "muster operator scheduler set-config -pause-eval-broker=false";
            return Some(because(
                &record.membership,
                Blocker::Delay,
                "the scheduler is paused".into(),
                remedy.into(),
            ));
        }
        Some(
            self.in_line(key)
                .unwrap_or_else(|| self.out_of_line(&record)),
        )
    }

    fn recovery(&self, record: &JobRecord) -> Why {
        let awaited: Vec<_> = self.state.awaited_nodes().collect();
        let mut reason = "the servers wait to hear what their nodes have run".to_owned();
        let mut remedy = "wait a few seconds".to_owned();
        if let Some(first) = awaited.first() {
            let (count, name) = (awaited.len(), &first.fingerprint.name);
            reason += &format!(" since the backup; {count} have yet to say, such as {name}");
            remedy =
                "start those nodes; for one that is gone for good, PUT /v1/node/ID/purge".into();
        }
        because(&record.membership, Blocker::Delay, reason, remedy)
    }

    fn dependency(&self, record: &JobRecord) -> Option<Why> {
        if let Some(failure) = &record.failure {
            let remedy = "have that job succeed, then submit this one again".to_owned();
            return Some(because(
                &record.membership,
                Blocker::Dependency,
                format!("it will not start: {failure}"),
                remedy,
            ));
        }
        let key_of = |id: &String| JobKey::new(record.key.namespace(), id);
        let first = record.awaits.first()?;
        let (status, remedy) = match self.state.job(&key_of(first)).map(|it| it.status) {
            None => (
                "has not been submitted",
                format!("submit {first}, or take it out of after"),
            ),
            Some(JobStatus::Running) => (
                "is running",
                format!("let {first} finish, or take it out of after"),
            ),
            Some(_) => ("is waiting too", format!("see why: muster job why {first}")),
        };
        let mut reason = format!("it starts after job {first:?}, which {status}");
        if record.awaits.len() > 1 {
            reason += &format!(", and after {} more", record.awaits.len() - 1);
        }
        let ends = record.awaits.iter().map(|id| {
            let live = self
                .state
                .allocations()
                .of_job(&key_of(id))
                .filter(|it| it.is_live());
            let deadlines: Option<Vec<_>> = live.map(|it| it.deadline()).collect();
            deadlines?.into_iter().max()
        });
        Some(Why {
            expected_start: ends
                .collect::<Option<Vec<_>>>()
                .and_then(|it| it.into_iter().max()),
            ..because(&record.membership, Blocker::Dependency, reason, remedy)
        })
    }

    pub(super) fn in_line(&mut self, key: &JobKey) -> Option<Why> {
        let (turn, waiting) = self.order.waiting(key)?;
        let (want, since) = (&waiting.wants[0], waiting.since);
        let line = self
            .order
            .line(turn.leaf)
            .take_while(|(other, _)| *other < turn);
        let ahead = line.filter(|(_, other)| other.wants.iter().any(|it| it.lacks_only_room()));
        let ahead = count_of(ahead.count());
        let (unit, is_hopeless) = (want.unit.clone(), want.hopeless_in.is_some());
        let claim_time = since + self.ledger.queues[turn.leaf].properties.preemption_delay();
        let standing = self
            .ledger
            .queues
            .standing(&unit.account, &unit.size, unit.priority, true);
        let will_claim = !is_hopeless
            && claim_time > self.ledger.now
            && standing.is_some_and(|it| it.is_guaranteed);
        let refusal = self.ledger.queues.refusal(&unit.account, &want.need);
        let holder = match &want.obstacle {
            Obstacle::Reserved(job) if want.has_room(&waiting.claimant, &mut self.ledger, None) => {
                Some(job.clone())
            }
            _ => None,
        };
        let mut why = match (refusal.filter(|_| !is_hopeless), holder) {
            (Some(refusal), _) => self.by_rule(&unit.account, &refusal),
            (None, Some(holder)) => self.behind(&unit.account, &holder),
            (None, None) => self.short_of_room(&unit, is_hopeless, ahead),
        };
        if will_claim {
            why.remedy = format!(
                "wait, for it is within its guarantee and may reclaim soon; or {}",
                why.remedy
            );
            why.expected_start = Some(
                why.expected_start
                    .map_or(claim_time, |it| it.min(claim_time)),
            );
        }
        if let Some(record) = self.state.job(key) {
            add_overflow(&mut why, record, since, self.ledger.now);
        }
        Some(Why {
            ahead: Some(ahead),
            ..why
        })
    }

    fn by_rule(&self, account: &Account, refusal: &Refusal) -> Why {
        let queues = &self.ledger.queues;
        let counts = |run: &&Run| {
            let job = &run.template.job;
            queues.is_within(run.account.leaf, refusal.queue)
                && match &refusal.rule {
                    Rule::Max | Rule::Static | Rule::Applications => true,
                    Rule::Holder(name) | Rule::HolderApplications(name) => {
                        run.account.is_held_against(name)
                    }
                    Rule::Guarded => !job.is_preemptible(),
                    Rule::Controllers => job.controller,
                    Rule::Revocable => job.revocable,
                }
        };
        let runs = || self.ledger.all_runs().map(|(_, run)| run).filter(counts);
        let (path, needed) = (
            &queues[refusal.queue].path,
            refusal.show(refusal.used + refusal.asked, queues),
        );
        let change = match &refusal.rule {
            Rule::Max => format!("raise the max of {path} to {needed}"),
            Rule::Static => "lower a static guarantee".to_owned(),
            Rule::Applications => format!("raise the maxapplications of {path} to {needed}"),
            Rule::Holder(name) | Rule::HolderApplications(name) => {
                format!("raise the limit of {name} to {needed}")
            }
            Rule::Guarded if refusal.limit == 0 => "make the job preemptible".to_owned(),
            Rule::Guarded => {
                format!("make the job preemptible, or raise the guarantee to {needed}")
            }
            Rule::Controllers => format!("raise controller.limit in {path}"),
            Rule::Revocable => format!("raise slack.limit in {path}"),
        };
        let counts_jobs = refusal.rule.counts_jobs();
        let remedy = match (refusal.asked > refusal.limit, counts_jobs) {
            (true, _) => change,
            (false, true) => format!("let one of the running jobs end, or {change}"),
            (false, false) => format!(
                "free {} in {path}, or {change}",
                refusal.show(refusal.excess(), queues)
            ),
        };
        let weight = |amounts: &Amounts| amounts[refusal.measure] as f64;
        let mut ends: Vec<_> = match counts_jobs {
            true => (holdings(runs(), queues, weight, usize::MAX).iter())
                .filter_map(|it| Some((it.until?, 1)))
                .collect(),
            false => runs()
                .filter_map(|it| Some((it.end()?, it.account.size[refusal.measure])))
                .collect(),
        };
        ends.sort_unstable();
        let mut excess = refusal.excess();
        let enough = ends.into_iter().find(|(_, amount)| {
            excess -= amount;
            excess <= 0
        });
        Why {
            holders: holdings(runs(), queues, weight, MAX_HOLDERS),
            expected_start: enough.map(|(end, _)| end),
            ..because(
                &account.membership,
                Blocker::QueueLimit,
                refusal.describe(queues),
                remedy,
            )
        }
    }

    /// `None` unless the holder of a reservation is in the namespace of the work that `waits`. Words are
    /// shown to every reader of that work, unlike a [`Holding`], which is concealed for each.
    pub(super) fn name_of_holder<'a>(
        &self,
        holder: &'a JobKey,
        waits: &Account,
    ) -> Option<&'a str> {
        let reservation = self.reservations.of(holder);
        let namespace =
            reservation.map_or(holder.namespace(), |held| held.unit.account.job.namespace());
        (namespace == waits.job.namespace()).then(|| holder.id())
    }

    fn behind(&self, account: &Account, holder: &JobKey) -> Why {
        let name = self.name_of_holder(holder, account);
        let (id, other, reservation) =
            (account.key.id(), holder.id(), self.reservations.of(holder));
        let is_same_queue = reservation.is_some_and(|it| {
            self.ledger.queues[it.unit.account.leaf].path == account.membership.queue
        });
        let is_job = account.guest.is_none()
            && reservation.is_some_and(|it| it.unit.account.guest.is_none());
        let overtake = match name {
            Some(name) if is_same_queue && is_job => format!("muster job move {id} -before {name}"),
            Some(name) => format!("give it a higher priority than {name} has"),
            None => "give it a higher priority than that work has".to_owned(),
        };
        let start = reservation.and_then(|it| it.start);
        let window = start
            .map(|it| (it - self.ledger.now).0 / 1_000_000_000)
            .filter(|it| *it > 1 && is_job);
        let remedy = match window.map(|it| muster_model::time::Span::seconds(it * 9 / 10)) {
            Some(limit) => format!(
                "set max_run_duration to {limit} or less, so that it ends before then; or {overtake}"
            ),
            None => overtake,
        };
        let holders = reservation.map(|it| Holding {
            namespace: it.unit.account.job.namespace().to_owned(),
            job: other.to_owned(),
            app_pool: it.unit.account.guest_pool().map(str::to_owned),
            queue: self.ledger.queues[it.unit.account.leaf].path.clone(),
            runs: 0,
            holds: self.ledger.queues.names.usage(it.unit.size),
            until: start
                .zip(it.unit.duration())
                .map(|(start, duration)| start + duration),
        });
        let holder = name.map_or(Metrics::UNNAMED_HOLDER.into(), |name| {
            format!("job {name:?}")
        });
        let reason = format!(
            "{}{holder}, which is ahead of it in line",
            Metrics::RESERVED
        );
        Why {
            expected_start: holders.as_ref().and_then(|it| it.until),
            holders: holders.into_iter().collect(),
            ..because(&account.membership, Blocker::Line, reason, remedy)
        }
    }

    fn short_of_room(&mut self, unit: &Arc<Unit>, is_hopeless: bool, ahead: u32) -> Why {
        let account = &unit.account;
        let mut finding = examine(unit, is_hopeless, &mut self.ledger);
        if ahead > 0 && !is_hopeless && finding.blocker == Blocker::Shortfall {
            finding.blocker = Blocker::Line;
            finding.reason = format!("it is number {} in line, and {}", ahead + 1, finding.reason);
            if account.guest.is_none() {
                let id = account.key.id();
                finding.remedy = format!("muster job move {id} -first, and {}", finding.remedy);
            }
        }
        let expected_start = match self.reservations.of(&account.key) {
            Some(reservation) => reservation.start,
            None if is_hopeless => None,
            None => self.expected_start(unit, ahead),
        };
        let runs = finding
            .slots
            .iter()
            .flat_map(|slot| self.ledger.runs(*slot));
        let measure = finding.measure;
        Why {
            holders: holdings(
                runs,
                &self.ledger.queues,
                |it| it[measure] as f64,
                MAX_HOLDERS,
            ),
            expected_start,
            ..because(
                &account.membership,
                finding.blocker,
                finding.reason,
                finding.remedy,
            )
        }
    }

    /// Plays the leaf's line forward in order, if everything in it has a time limit.
    fn expected_start(&mut self, unit: &Arc<Unit>, ahead: u32) -> Option<Timestamp> {
        const MAX_AHEAD: u32 = 200;
        (ahead <= MAX_AHEAD && !self.ledger.timed().is_empty()).then_some(())?;
        let line = self
            .order
            .line(unit.account.leaf)
            .take_while(|(turn, _)| turn.job != unit.account.key);
        let wants = line
            .flat_map(|(_, waiting)| &waiting.wants)
            .filter(|it| it.lacks_only_room());
        let units = wants.flat_map(|it| std::iter::repeat_n(&it.unit, it.units as usize));
        let units: Vec<_> = units.take(MAX_AHEAD as usize + 1).chain([unit]).collect();
        (units.len() <= MAX_AHEAD as usize + 1).then_some(())?;
        crate::place::forecast(&units, &mut self.ledger)
    }

    /// For a job that does not wait for room.
    fn out_of_line(&self, record: &JobRecord) -> Why {
        let because = |blocker, reason: &str, remedy: &str| {
            because(&record.membership, blocker, reason.into(), remedy.into())
        };
        let live = || {
            self.state
                .allocations()
                .of_job(&record.key)
                .filter(|it| it.is_live())
        };
        let launching: Vec<_> = live()
            .filter(|it| it.run_state() == RunState::Launching)
            .collect();
        let awaited = launching
            .iter()
            .flat_map(|it| it.origin().waits_for.iter().chain(&it.origin().previous));
        let awaited = awaited
            .filter_map(|id| self.state.allocations().get(*id))
            .filter(|it| !it.has_ended());
        let mut open = self.state.evaluations().open_of_job(&record.key);
        if let Some(other) = awaited.min_by_key(|it| it.name()) {
            let other = match other.key().namespace() == record.key.namespace() {
                true => other.name(),
                false => Metrics::UNNAMED_HOLDER.into(),
            };
            let reason = format!("it is placed, and starts when {other} has stopped");
            because(Blocker::Delay, &reason, "")
        } else if let Some((reason, remedy)) = in_batch_system(&self.state, record) {
            because(Blocker::Delay, &reason, &remedy)
        } else if let Some(slow) = launching
            .iter()
            .find(|it| it.awaits_gang() && !it.progress().prepared)
        {
            let reason = format!(
                "it is placed, and its gang waits for {} to be prepared",
                slow.name()
            );
            because(
                Blocker::Delay,
                &reason,
                &format!("see muster alloc status {}", slow.id().short()),
            )
        } else if let Some(eval) = open.next() {
            let reason = match eval.wait_until {
                Some(_) => format!("it is looked at again after a delay ({})", eval.trigger),
                None => "the scheduler is working on it".to_owned(),
            };
            Why {
                expected_start: eval.wait_until,
                ..because(Blocker::Delay, &reason, "")
            }
        } else if let Some(first) = launching.first() {
            let remedy = format!("see muster alloc status {}", first.id().short());
            because(
                Blocker::Delay,
                "it is placed, and its node has yet to start it",
                &remedy,
            )
        } else if let Some(misfit) = super::misfit(&self.state, record.job())
            .filter(|_| record.status != JobStatus::Dead && live().next().is_none())
        {
            because(
                Blocker::Constraint,
                &misfit,
                "change that in the job, or add a node that qualifies",
            )
        } else {
            because(
                Blocker::Nothing,
                &format!("it is {}, and nothing of it waits", record.status.as_str()),
                "",
            )
        }
    }
}

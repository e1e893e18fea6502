//! Keeping an allocation's checks running, and acting on what they find.

use std::collections::BTreeMap;

use muster_api::view::CheckResult;
use muster_model::allocation::Allocation;
use muster_model::time::{Span, Timestamp};

use super::Runner;
use super::errands::{Errand, News};
use super::offers::{Duty, id_prefix};
use crate::check::{Finding, Probe, Verdict};
use crate::now;

/// How long a new agent puts off a running task's checks, for want of its templates' variables.
const VARIABLES_PATIENCE: Span = Span::seconds(30);

/// A check, and what it has found.
pub(super) struct Watch {
    duty: Duty,
    /// What the registry goes by until there is a verdict.
    presumed_passing: bool,
    verdict: Option<Verdict>,
    last: Option<(Finding, Timestamp)>,
    /// How many tries in a row have found what the last one did.
    streak: i64,
    /// Failures in a row that count towards `check_restart`.
    strikes: i64,
    /// Since when its verdict has been good enough for a rollout.
    good_since: Option<Timestamp>,
}

impl Watch {
    fn is_passing(&self) -> bool {
        self.verdict
            .map_or(self.presumed_passing, |verdict| verdict == Verdict::Passing)
    }

    fn gates_rollouts(&self) -> bool {
        self.duty.check.on_update != "ignore"
    }

    /// Says whether the check's tasks have to be restarted.
    fn take(&mut self, finding: Finding, is_regular: bool, now: Timestamp) -> bool {
        let (check, found) = (&self.duty.check, finding.verdict);
        let is_repeat = self
            .last
            .as_ref()
            .is_some_and(|(last, _)| last.verdict == found);
        self.streak = if is_repeat {
            self.streak + i64::from(is_regular)
        } else {
            1
        };
        self.last = Some((finding, now));
        match found {
            Verdict::Passing if self.streak < check.success_before_passing => {}
            Verdict::Critical
                if self.verdict.is_some() && self.streak < check.failures_before_critical =>
            {
                if (1..=self.streak).contains(&check.failures_before_warning) && self.is_passing() {
                    self.verdict = Some(Verdict::Warning);
                }
            }
            _ => self.verdict = Some(found),
        }
        let is_good = |warnings_pass| match self.verdict {
            Some(Verdict::Passing) => true,
            Some(Verdict::Warning) => warnings_pass,
            Some(Verdict::Critical) | None => false,
        };
        self.good_since =
            is_good(check.on_update == "ignore_warnings").then(|| self.good_since.unwrap_or(now));
        let Some((policy, started)) = check.check_restart.as_ref().zip(self.duty.started) else {
            return false;
        };
        if is_good(policy.ignore_warnings) || found == Verdict::Passing {
            self.strikes = 0;
        } else if is_regular && now >= started + policy.grace() {
            self.strikes += 1;
        }
        policy.limit > 0 && self.strikes >= policy.limit
    }
}

impl Runner {
    /// The tasks that an earlier agent started, and whose services cannot be filled in yet.
    fn awaiting_variables<'a>(&mut self, allocation: &'a Allocation) -> Vec<&'a str> {
        let mut held = Vec::new();
        for task in &allocation.group().tasks {
            if !task.services.is_empty()
                && self.is_serving(&task.name)
                && self.lacks_variables(task)
                && !self.is_due(self.opened + VARIABLES_PATIENCE)
            {
                held.push(task.name.as_str());
            }
        }
        held
    }

    /// Says whether every check has begun. A task that awaits its variables keeps the entries that it had.
    pub(super) fn review_services(&mut self, allocation: &Allocation) -> bool {
        let held = self.awaiting_variables(allocation);
        let offers = self.offers(allocation, &held);
        let mut before = std::mem::take(&mut self.checks);
        let mut instances = Vec::new();
        for mut offer in offers {
            // A restart of the agent must not take a healthy service out of the registry for a moment.
            let known = self
                .progress
                .services
                .iter()
                .find(|it| it.id == offer.instance.id);
            let was_healthy = known.is_some_and(|it| !it.ailing);
            for duty in offer.checks {
                let watch = match before.remove(&duty.id) {
                    Some(watch) if watch.duty == duty => watch,
                    _ => self.begin_check(duty, was_healthy),
                };
                offer.instance.ailing |= !watch.is_passing();
                self.checks.insert(watch.duty.id.clone(), watch);
            }
            instances.push(offer.instance);
        }
        before
            .into_keys()
            .for_each(|id| self.errands.stop(&Errand::Check(id)));
        for known in &self.progress.services {
            let is_of = |task: &&str| known.id.starts_with(&id_prefix(allocation, task));
            if held.iter().any(is_of) && instances.iter().all(|it| it.id != known.id) {
                instances.push(known.clone());
            }
        }
        self.progress.services = instances;
        held.is_empty()
    }

    fn begin_check(&mut self, duty: Duty, was_healthy: bool) -> Watch {
        let probe = Probe {
            check: duty.check.clone(),
            address: duty.address.clone(),
            process: self.processes.get(&duty.check.task).cloned(),
        };
        self.errands
            .start(Errand::Check(duty.id.clone()), |teller| async move {
                probe
                    .repeat(|finding, is_regular| teller.tell(News::Check(finding, is_regular)))
                    .await;
            });
        Watch {
            presumed_passing: was_healthy || duty.check.initial_status == "passing",
            duty,
            verdict: None,
            last: None,
            streak: 0,
            strikes: 0,
            good_since: None,
        }
    }

    pub(super) fn hear_of_check(&mut self, id: &str, finding: Finding, is_regular: bool) {
        let Some(watch) = self.checks.get_mut(id) else {
            return;
        };
        if !watch.take(finding, is_regular, now()) || self.progress.teardown.is_some() {
            return;
        }
        watch.strikes = 0;
        let (check, group) = (&watch.duty.check, self.orders.allocation.group());
        let reason = format!("healthcheck: check {:?} unhealthy", check.name);
        for task in group
            .tasks
            .iter()
            .filter(|task| check.task.is_empty() || task.name == check.task)
        {
            let record = self.progress.tasks.get_mut(&task.name);
            if let Some(record) = record.filter(|it| it.is_running() && it.ending.is_none()) {
                record.restart_as_failed(&reason, task, now());
            }
        }
    }

    /// Since when all the checks that rollouts go by have passed, or the name of one that does not.
    pub(super) fn checks_pass_since(&self) -> Result<Timestamp, String> {
        let mut gating = self.checks.values().filter(|watch| watch.gates_rollouts());
        gating.try_fold(Timestamp::default(), |since, watch| {
            Ok(since.max(
                watch
                    .good_since
                    .ok_or_else(|| watch.duty.check.name.clone())?,
            ))
        })
    }

    pub(super) fn check_results(&self) -> BTreeMap<String, CheckResult> {
        let allocation = &self.orders.allocation;
        let result = |watch: &Watch| {
            let (duty, last) = (&watch.duty, watch.last.as_ref());
            let status = match watch.verdict {
                None => "pending",
                Some(Verdict::Passing) => "success",
                Some(Verdict::Warning | Verdict::Critical) => "failure",
            };
            CheckResult {
                id: duty.id.clone(),
                mode: if watch.gates_rollouts() {
                    "healthiness"
                } else {
                    "readiness"
                }
                .into(),
                status: status.into(),
                status_code: last.map_or(0, |(finding, _)| finding.status_code),
                output: last
                    .map_or("waiting to run", |(finding, _)| &finding.output)
                    .into(),
                timestamp: last.map_or_else(now, |(_, time)| *time).0 / Span::seconds(1).0,
                group: allocation.name(),
                task: duty.check.task.clone(),
                service: duty.service.clone(),
                check: duty.check.name.clone(),
            }
        };
        self.checks
            .iter()
            .map(|(id, watch)| (id.clone(), result(watch)))
            .collect()
    }
}

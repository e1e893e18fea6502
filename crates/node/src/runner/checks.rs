//! What an allocation's checks have found, and what follows from that for rollouts and restarts.

use std::collections::BTreeMap;

use muster_api::view::CheckResult;
use muster_model::allocation::Allocation;
use muster_model::job::Check;
use muster_model::time::{Span, Timestamp};

use crate::check::{CheckOutcome, CheckStatus, NoTarget};
use crate::clock::{Clock, Uptime};
use crate::metrics::CheckCounts;

/// One check. It starts afresh whenever any of this changes.
#[derive(Clone, PartialEq)]
pub(super) struct CheckSpec {
    pub(super) id: String,
    pub(super) service: String,
    /// With its `${…}` filled in. Its `task` is the one that it runs in or restarts; if empty, it concerns all.
    pub(super) check: Check,
    pub(super) address: Result<String, NoTarget>,
    /// When the last of the tasks that it concerns started, if any runs.
    pub(super) started: Option<Uptime>,
}

/// A check, and what it has found.
pub(super) struct CheckState {
    pub(super) spec: CheckSpec,
    /// What the registry goes by until it has a status.
    presumed_passing: bool,
    status: Option<CheckStatus>,
    last: Option<(CheckOutcome, Timestamp)>,
    /// How many tries in a row have found what the last one did.
    streak: i64,
    /// Failures in a row that count towards `check_restart`.
    restart_failures: i64,
    /// Since when its status has been good enough for a rollout.
    good_since: Option<Uptime>,
}

impl CheckState {
    pub(super) fn new(spec: CheckSpec, was_healthy: bool) -> Self {
        Self {
            presumed_passing: was_healthy || spec.check.initial_status == "passing",
            spec,
            status: None,
            last: None,
            streak: 0,
            restart_failures: 0,
            good_since: None,
        }
    }

    /// Starts the count towards `check_restart` again.
    pub(super) fn forget_failures(&mut self) {
        self.restart_failures = 0;
    }

    pub(super) fn is_passing(&self) -> bool {
        self.status.map_or(self.presumed_passing, |status| {
            status == CheckStatus::Passing
        })
    }

    fn gates_rollouts(&self) -> bool {
        self.spec.check.on_update != "ignore"
    }

    /// Says whether the check's tasks have to be restarted.
    pub(super) fn record(
        &mut self,
        outcome: CheckOutcome,
        is_regular: bool,
        clock: &dyn Clock,
    ) -> bool {
        let now = clock.uptime();
        let (check, found) = (&self.spec.check, outcome.status);
        let is_repeat = self
            .last
            .as_ref()
            .is_some_and(|(last, _)| last.status == found);
        self.streak = if is_repeat {
            self.streak + i64::from(is_regular)
        } else {
            1
        };
        self.last = Some((outcome, clock.wall()));
        match found {
            CheckStatus::Passing if self.streak < check.success_before_passing => {}
            CheckStatus::Critical
                if self.status.is_some() && self.streak < check.failures_before_critical =>
            {
                if (1..=self.streak).contains(&check.failures_before_warning) && self.is_passing() {
                    self.status = Some(CheckStatus::Warning);
                }
            }
            _ => self.status = Some(found),
        }
        let is_good = |warnings_pass| match self.status {
            Some(CheckStatus::Passing) => true,
            Some(CheckStatus::Warning) => warnings_pass,
            Some(CheckStatus::Critical) | None => false,
        };
        self.good_since =
            is_good(check.on_update == "ignore_warnings").then(|| self.good_since.unwrap_or(now));
        let Some((policy, started)) = check.check_restart.as_ref().zip(self.spec.started) else {
            return false;
        };
        if is_good(policy.ignore_warnings) || found == CheckStatus::Passing {
            self.restart_failures = 0;
        } else if is_regular && now >= started + policy.grace() {
            self.restart_failures += 1;
        }
        policy.limit > 0 && self.restart_failures >= policy.limit
    }
}

/// What the checks that rollouts go by say together.
#[derive(Clone, Copy)]
pub(super) enum CheckGate<'a> {
    PassingSince(Uptime),
    /// With the name of a check that does not pass.
    Failing(&'a str),
}

#[derive(Default)]
pub(super) struct Checks {
    pub(super) by_id: BTreeMap<String, CheckState>,
    /// Some have not begun, because their task's variables are not known yet.
    pub(super) is_incomplete: bool,
    /// Consul does not show all of its services as passing yet.
    pub(super) awaits_consul: bool,
    /// When it last came to.
    pub(super) in_consul_since: Option<Uptime>,
}

impl Checks {
    /// A check that has yet to run is neither passing nor failing.
    pub(super) fn counts(&self) -> CheckCounts {
        let known = || {
            self.by_id
                .values()
                .filter(|tracked| tracked.status.is_some())
        };
        let passing = known().filter(|tracked| tracked.is_passing()).count();
        CheckCounts {
            passing,
            failing: known().count() - passing,
        }
    }

    pub(super) fn gate(&self) -> CheckGate<'_> {
        let mut since = self.in_consul_since.unwrap_or(Uptime(i64::MIN));
        for tracked in self
            .by_id
            .values()
            .filter(|tracked| tracked.gates_rollouts())
        {
            match tracked.good_since {
                Some(good_since) => since = since.max(good_since),
                None => return CheckGate::Failing(&tracked.spec.check.name),
            }
        }
        if self.awaits_consul {
            CheckGate::Failing("the services' state in Consul")
        } else {
            CheckGate::PassingSince(since)
        }
    }

    pub(super) fn results(
        &self,
        allocation: &Allocation,
        now: Timestamp,
    ) -> BTreeMap<String, CheckResult> {
        let result = |tracked: &CheckState| {
            let (spec, last) = (&tracked.spec, tracked.last.as_ref());
            let text = match tracked.status {
                None => "pending",
                Some(CheckStatus::Passing) => "success",
                Some(CheckStatus::Warning | CheckStatus::Critical) => "failure",
            };
            CheckResult {
                id: spec.id.clone(),
                mode: if tracked.gates_rollouts() {
                    "healthiness"
                } else {
                    "readiness"
                }
                .into(),
                status: text.into(),
                status_code: last.map_or(0, |(outcome, _)| outcome.status_code),
                output: last
                    .map_or("waiting to run", |(outcome, _)| &outcome.output)
                    .into(),
                timestamp: last.map_or(now, |(_, time)| *time).0 / Span::seconds(1).0,
                group: allocation.name(),
                task: spec.check.task.clone(),
                service: spec.service.clone(),
                check: spec.check.name.clone(),
            }
        };
        self.by_id
            .iter()
            .map(|(id, tracked)| (id.clone(), result(tracked)))
            .collect()
    }
}

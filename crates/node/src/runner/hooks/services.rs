//! Registers an allocation's services, keeps their checks running, and restarts tasks for `check_restart`.

use std::collections::BTreeMap;

use muster_model::allocation::Allocation;
use muster_model::service::Instance;
use muster_model::time::Span;

use super::Hook;
use crate::check::{CheckOutcome, CheckStatus, Probe};
use crate::clock::Uptime;
use crate::consul::{Service, Standing};
use crate::runner::background::{Background, Wakeup};
use crate::runner::checks::{CheckSpec, CheckState};
use crate::runner::consul_services;
use crate::runner::events;
use crate::runner::registrations::{self, Registration, Withheld, id_prefix};
use crate::runner::state::AllocState;

/// How long a new agent puts off a running task's checks, for want of its templates' variables.
const VARIABLES_TIMEOUT: Span = Span::seconds(30);

pub(super) struct Services {
    /// By the check's id. Each outcome comes with whether it was a try at the check's interval.
    probes: Background<String, (CheckOutcome, bool)>,
    /// When this agent took the allocation up.
    opened: Uptime,
    /// Wakes the runner when its services come to stand otherwise in Consul.
    standings: Background<(), Standing>,
    /// The id in Consul of the service of each check whose results Consul is told.
    reported: BTreeMap<String, String>,
}

impl Hook for Services {
    fn open(&mut self, state: &mut AllocState) {
        self.opened = state.timers.now();
    }

    fn poll(&mut self, state: &mut AllocState) {
        while let Some((id, (mut outcome, is_regular))) = self.probes.take_message() {
            for task in state.progress.tasks.values() {
                task.redactor.clean(&mut outcome.output);
            }
            if let Some((registrar, service)) =
                state.node.consul.as_ref().zip(self.reported.get(&id))
                && let Some(tracked) = state.checks.by_id.get(&id)
            {
                let status = match outcome.status {
                    CheckStatus::Passing => "passing",
                    CheckStatus::Warning => "warning",
                    CheckStatus::Critical => "critical",
                };
                registrar.report(
                    service.clone(),
                    consul_services::check_id(&tracked.spec),
                    status,
                    &outcome.output,
                );
            }
            record_outcome(state, &id, outcome, is_regular);
        }
        while let Some(((), standing)) = self.standings.take_message() {
            if let Standing::Failed(problem) = standing {
                state.log_to_live_tasks(&events::service_not_registered(&problem));
            }
        }
    }

    /// A task whose templates' variables are not known keeps the entries that it had, as new ones could
    /// be filled in wrongly.
    fn update(&mut self, state: &mut AllocState) {
        let allocation = &state.allocation();
        let held = self.awaiting_variables(state, allocation);
        let unsure: Vec<&str> = (allocation.group().tasks.iter())
            .filter(|task| state.is_serving(&task.name) && state.lacks_variables(task))
            .map(|task| task.name.as_str())
            .collect();
        let wanted = registrations::current(state, allocation, &held);
        if unsure.is_empty() || state.is_stopping() {
            self.tell_consul(state, &wanted.made);
        }
        let mut before = std::mem::take(&mut state.checks.by_id);
        let earlier = std::mem::take(&mut state.progress.services);
        let mut unmatched: BTreeMap<_, _> =
            earlier.iter().map(|known| (&known.id, known)).collect();
        let mut instances = Vec::new();
        for registration in wanted.made {
            let known = unmatched.remove(&registration.instance.id);
            let is_unsure = registration
                .task
                .is_some_and(|task| unsure.contains(&task.as_str()));
            let mut instance = match known {
                Some(known) if is_unsure => Instance {
                    ailing: false,
                    ..known.clone()
                },
                None if is_unsure => continue,
                _ => registration.instance,
            };
            // A restart of the agent must not take a healthy service out of the registry for a moment.
            let was_healthy = known.is_some_and(|known| !known.ailing);
            for spec in registration.checks {
                instance.ailing |= !self.keep_checking(state, spec, was_healthy, &mut before);
            }
            instances.push(instance);
        }
        for withheld in wanted.withheld {
            let spec = withheld.failing_check();
            if before
                .get(&spec.id)
                .is_none_or(|tracked| tracked.spec != spec)
            {
                log_withheld(state, allocation, &withheld);
            }
            self.keep_checking(state, spec, false, &mut before);
        }
        before.into_keys().for_each(|id| self.probes.cancel(&id));
        let prefixes: Vec<_> = unsure
            .iter()
            .map(|task| id_prefix(allocation, task))
            .collect();
        let is_kept = |known: &&Instance| {
            unmatched.contains_key(&known.id)
                && prefixes.iter().any(|prefix| known.id.starts_with(prefix))
        };
        instances.extend(earlier.iter().filter(is_kept).cloned());
        state.progress.services = instances;
        state.checks.is_incomplete = !held.is_empty();
    }
}

impl Services {
    pub(super) fn new(wakeup: &Wakeup) -> Self {
        Self {
            probes: Background::new(wakeup),
            opened: Uptime::default(),
            standings: Background::new(wakeup),
            reported: BTreeMap::new(),
        }
    }

    fn tell_consul(&mut self, state: &mut AllocState, registrations: &[Registration]) {
        let (node, group) = (state.node.clone(), state.desired.allocation.group());
        let has_services =
            !group.services.is_empty() || group.tasks.iter().any(|task| !task.services.is_empty());
        let Some(registrar) = node.consul.as_ref().filter(|_| has_services) else {
            return;
        };
        let for_consul = || {
            registrations
                .iter()
                .filter(|registration| registration.in_consul.is_some())
        };
        let reported = for_consul().flat_map(|each| {
            each.checks
                .iter()
                .filter(|spec| consul_services::is_reported(spec))
                .map(|spec| (spec.id.clone(), Service::id_for(&each.instance.id)))
        });
        self.reported = reported.collect();
        let mut standing = registrar.set(
            state.desired.allocation.id(),
            for_consul()
                .filter_map(|each| each.in_consul.clone())
                .collect(),
        );
        let awaits = for_consul().next().is_some() && *standing.borrow() != Standing::Serving;
        if std::mem::replace(&mut state.checks.awaits_consul, awaits) && !awaits {
            state.checks.in_consul_since = Some(state.timers.now());
        }
        if !self.standings.contains(&()) {
            self.standings.start((), |outbox| async move {
                while standing.changed().await.is_ok() {
                    let latest = standing.borrow_and_update().clone();
                    outbox.send(latest).await;
                }
            });
        }
    }

    /// The tasks that an earlier agent started, and whose services cannot be filled in yet.
    fn awaiting_variables<'a>(
        &self,
        state: &mut AllocState,
        allocation: &'a Allocation,
    ) -> Vec<&'a str> {
        let tasks = allocation.group().tasks.iter();
        let held = tasks.filter(|task| {
            !task.services.is_empty()
                && state.is_serving(&task.name)
                && state.lacks_variables(task)
                && !state.timers.is_due(self.opened + VARIABLES_TIMEOUT)
        });
        held.map(|task| task.name.as_str()).collect()
    }

    /// Takes the check over from those that ran `before`, or begins it. Says whether it passes.
    fn keep_checking(
        &mut self,
        state: &mut AllocState,
        spec: CheckSpec,
        was_healthy: bool,
        before: &mut BTreeMap<String, CheckState>,
    ) -> bool {
        let tracked = match before.remove(&spec.id) {
            Some(tracked) if tracked.spec == spec => tracked,
            _ => {
                self.start_probe(state, &spec);
                CheckState::new(spec, was_healthy)
            }
        };
        let is_passing = tracked.is_passing();
        state.checks.by_id.insert(tracked.spec.id.clone(), tracked);
        is_passing
    }

    fn start_probe(&mut self, state: &AllocState, spec: &CheckSpec) {
        let probe = Probe {
            check: spec.check.clone(),
            address: spec.address.clone(),
            process: state.processes.get(&spec.check.task).cloned(),
        };
        self.probes.start(spec.id.clone(), |outbox| async move {
            probe
                .repeat(|outcome, is_regular| outbox.send((outcome, is_regular)))
                .await;
        });
    }
}

fn log_withheld(state: &mut AllocState, allocation: &Allocation, withheld: &Withheld) {
    for task in &allocation.group().tasks {
        if withheld.task.as_ref().is_none_or(|name| *name == task.name) {
            state
                .task(&task.name)
                .log(events::service_not_registered(&withheld.problem));
        }
    }
}

fn record_outcome(state: &mut AllocState, id: &str, outcome: CheckOutcome, is_regular: bool) {
    let is_stopping = state.is_stopping();
    let Some(tracked) = state.checks.by_id.get_mut(id) else {
        return;
    };
    if is_regular && outcome.status != CheckStatus::Passing {
        state.account.check_failed();
    }
    if !tracked.record(outcome, is_regular, &*state.node.clock) || is_stopping {
        return;
    }
    tracked.forget_failures();
    let reason = format!("healthcheck: check {:?} unhealthy", tracked.spec.check.name);
    let only = tracked.spec.check.task.clone();
    for task in &state.allocation().group().tasks {
        if registrations::is_concerned(task, &only) && state.is_serving(&task.name) {
            state.task(&task.name).restart_as_failed(&reason, task);
        }
    }
}

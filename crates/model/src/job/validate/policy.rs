//! Update, migrate, restart, reschedule and disconnect policies.

use strum::VariantNames;

use super::{Limits, MAX_AMOUNT, Place};
use crate::job::{
    DelayFunction, Disconnect, HealthCheck, JobType, MigrateStrategy, Reconcile, ReschedulePolicy,
    RestartMode, RestartPolicy, TaskGroup, UpdateStrategy,
};
use crate::time::Span;

const MIN_RESTART_INTERVAL: Span = Span::seconds(5);
const MIN_RESCHEDULE_DELAY: Span = Span::seconds(5);
const MIN_RESCHEDULE_INTERVAL: Span = Span::seconds(15);

pub(super) fn check_policies(
    at: &Place<'_>,
    job_type: JobType,
    group: &TaskGroup,
    limits: &Limits,
) {
    let allow = |block, allowed: bool| {
        require!(
            at,
            allowed,
            "job type \"{job_type}\" does not allow the {block} block"
        );
        at.block(block)
    };
    if let Some(update) = &group.update {
        check_update(&allow("update", !job_type.is_batch()), update, limits);
    }
    if let Some(migrate) = &group.migrate {
        check_migrate(&allow("migrate", job_type == JobType::Service), migrate);
    }
    if let Some(reschedule) = &group.reschedule {
        check_reschedule(&allow("reschedule", !job_type.is_system()), reschedule);
    }
    if let Some(disconnect) = &group.disconnect {
        check_disconnect(&at.block("disconnect"), job_type, disconnect);
    }
    check_restart(&at.block("restart"), group.restart());
}

fn word(setting: &Option<String>) -> &str {
    setting.as_deref().unwrap_or("")
}

fn check_update(at: &Place<'_>, update: &UpdateStrategy, limits: &Limits) {
    at.choice(
        "health_check",
        word(&update.health_check),
        HealthCheck::VARIANTS,
    );
    at.range(
        "max_parallel",
        update.max_parallel.unwrap_or(0),
        0,
        MAX_AMOUNT,
    );
    at.range("canary", update.canary.unwrap_or(0), 0, limits.max_count());
    require!(
        at,
        !update.auto_promote() || update.canary() > 0,
        "auto_promote requires a canary count greater than zero"
    );
    require!(
        at,
        update.stagger() > Span::ZERO,
        "stagger must be greater than zero"
    );
    let (minimum, healthy, progress) = (
        update.min_healthy_time(),
        update.healthy_deadline(),
        update.progress_deadline(),
    );
    at.at_least("min_healthy_time", minimum, Span::ZERO);
    require!(
        at,
        minimum < healthy,
        "min_healthy_time ({minimum}) must be less than healthy_deadline ({healthy})"
    );
    require!(
        at,
        progress == Span::ZERO || healthy < progress,
        "healthy_deadline ({healthy}) must be less than progress_deadline ({progress})"
    );
}

fn check_migrate(at: &Place<'_>, migrate: &MigrateStrategy) {
    at.choice(
        "health_check",
        word(&migrate.health_check),
        &["checks", "task_states"],
    );
    at.range(
        "max_parallel",
        migrate.max_parallel.unwrap_or(0),
        0,
        MAX_AMOUNT,
    );
    at.at_least("min_healthy_time", migrate.min_healthy_time(), Span::ZERO);
    at.at_least(
        "healthy_deadline",
        migrate.healthy_deadline(),
        migrate.min_healthy_time(),
    );
}

/// All that is asked of a task's own policy.
pub(super) fn check_restart_values(at: &Place<'_>, restart: &RestartPolicy) {
    at.choice("mode", word(&restart.mode), RestartMode::VARIANTS);
    at.range("attempts", restart.attempts.unwrap_or(0), 0, MAX_AMOUNT);
    at.at_least("delay", restart.delay(), Span::ZERO);
}

fn check_restart(at: &Place<'_>, restart: &RestartPolicy) {
    check_restart_values(at, restart);
    let (attempts, delay, interval) = (restart.attempts(), restart.delay(), restart.interval());
    require!(
        at,
        attempts > 0 || restart.mode() == RestartMode::Fail,
        "mode \"delay\" with 0 attempts is ambiguous"
    );
    at.at_least("interval", interval, MIN_RESTART_INTERVAL);
    require!(
        at,
        times(delay, attempts) <= interval,
        "{attempts} attempts with a delay of {delay} do not fit in an interval of {interval}"
    );
}

fn times(span: Span, count: u32) -> Span {
    Span(span.0.saturating_mul(count.into()))
}

fn check_reschedule(at: &Place<'_>, policy: &ReschedulePolicy) {
    at.range("attempts", policy.attempts.unwrap_or(0), 0, MAX_AMOUNT);
    if !policy.is_enabled() {
        return;
    }
    let (attempts, delay, interval) = (policy.attempts(), policy.delay(), policy.interval());
    at.choice(
        "delay_function",
        word(&policy.delay_function),
        DelayFunction::VARIANTS,
    );
    at.at_least("delay", delay, MIN_RESCHEDULE_DELAY);
    if policy.delay_function() != DelayFunction::Constant {
        at.at_least("max_delay", policy.max_delay(), delay);
    }
    if policy.unlimited() {
        require!(
            at,
            attempts == 0,
            "attempts = {attempts} contradicts unlimited = true"
        );
    } else if delay >= MIN_RESCHEDULE_DELAY {
        at.at_least("interval", interval, MIN_RESCHEDULE_INTERVAL);
        let needed = shortest_interval(policy);
        require!(
            at,
            needed <= interval,
            "{attempts} attempts with a {} delay of {delay} need an interval of at least {needed}, not {interval}",
            policy.delay_function()
        );
    }
}

/// Nomad's measure: the last delay below the cap, plus all the capped ones.
fn shortest_interval(policy: &ReschedulePolicy) -> Span {
    let function = policy.delay_function();
    let (mut previous, mut delay) = (Span::ZERO, policy.delay());
    let mut remaining = policy.attempts() - 1;
    loop {
        let next = match function {
            DelayFunction::Constant => return times(delay, policy.attempts()),
            DelayFunction::Fibonacci => previous + delay,
            DelayFunction::Exponential => delay + delay,
        };
        if remaining == 0 || next > policy.max_delay() || next == Span(i64::MAX) {
            return delay + times(policy.max_delay(), remaining);
        }
        (previous, delay, remaining) = (delay, next, remaining - 1);
    }
}

fn check_disconnect(at: &Place<'_>, job_type: JobType, disconnect: &Disconnect) {
    at.at_least("lost_after", disconnect.lost_after(), Span::ZERO);
    if !word(&disconnect.reconcile).is_empty() {
        at.choice(
            "reconcile",
            word(&disconnect.reconcile),
            Reconcile::VARIANTS,
        );
    }
    if let Some(stop_after) = disconnect.stop_on_client_after {
        at.at_least("stop_on_client_after", stop_after, Span::ZERO);
        require!(
            at,
            disconnect.lost_after() == Span::ZERO,
            "only one of lost_after and stop_on_client_after may be set"
        );
        require!(
            at,
            !job_type.is_system(),
            "stop_on_client_after is for service and batch jobs"
        );
    }
}

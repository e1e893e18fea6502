//! What happens when a group changes, fails, is drained or loses its node.

use super::schema::{blocks, choices};
use crate::time::Span;

choices! {
    pub enum HealthCheck {
        Checks = "checks",
        TaskStates = "task_states",
        Manual = "manual",
    }

    /// What follows once a task has used up its attempts.
    pub enum RestartMode {
        Fail = "fail",
        Delay = "delay",
    }

    pub enum DelayFunction {
        Constant = "constant",
        Exponential = "exponential",
        Fibonacci = "fibonacci",
    }

    /// Which of an allocation and its replacement stays when the former's node comes back.
    pub enum Reconcile {
        BestScore = "best_score",
        KeepOriginal = "keep_original",
        KeepReplacement = "keep_replacement",
        LongestRunning = "longest_running",
    }
}

blocks! {
    pub struct UpdateStrategy {
        stagger: Option<Span> = "Stagger" -> Span = Span::seconds(30),
        max_parallel: Option<i64> = "MaxParallel" -> u32 = 1,
        health_check: Option<String> = "HealthCheck" -> HealthCheck = HealthCheck::Checks,
        min_healthy_time: Option<Span> = "MinHealthyTime" -> Span = Span::seconds(10),
        healthy_deadline: Option<Span> = "HealthyDeadline" -> Span = Span::minutes(5),
        /// Zero means that the first unhealthy allocation fails the deployment.
        progress_deadline: Option<Span> = "ProgressDeadline" -> Span = Span::minutes(10),
        /// A percentage of the nodes, in a system job.
        canary: Option<i64> = "Canary" -> u32 = 0,
        auto_revert: Option<bool> = "AutoRevert" -> bool = false,
        auto_promote: Option<bool> = "AutoPromote" -> bool = false,
    }

    pub struct MigrateStrategy {
        max_parallel: Option<i64> = "MaxParallel" -> u32 = 1,
        health_check: Option<String> = "HealthCheck" -> HealthCheck = HealthCheck::Checks,
        min_healthy_time: Option<Span> = "MinHealthyTime" -> Span = Span::seconds(10),
        healthy_deadline: Option<Span> = "HealthyDeadline" -> Span = Span::minutes(5),
    }

    /// The defaults here are a service's.
    pub struct RestartPolicy {
        interval: Option<Span> = "Interval" -> Span = Span::minutes(30),
        attempts: Option<i64> = "Attempts" -> u32 = 2,
        delay: Option<Span> = "Delay" -> Span = Span::seconds(15),
        mode: Option<String> = "Mode" -> RestartMode = RestartMode::Fail,
        render_templates: Option<bool> = "RenderTemplates" -> bool = false,
    }

    /// The defaults here allow no attempt; those of each job type come on top.
    pub struct ReschedulePolicy {
        attempts: Option<i64> = "Attempts" -> u32 = 0,
        interval: Option<Span> = "Interval" -> Span = Span::ZERO,
        delay: Option<Span> = "Delay" -> Span = Span::ZERO,
        delay_function: Option<String> = "DelayFunction" -> DelayFunction = DelayFunction::Constant,
        max_delay: Option<Span> = "MaxDelay" -> Span = Span::ZERO,
        unlimited: Option<bool> = "Unlimited" -> bool = false,
    }

    pub struct Disconnect {
        /// Zero means that allocations are lost as soon as their node is down.
        lost_after: Option<Span> = "LostAfter" -> Span = Span::ZERO,
        stop_on_client_after: Option<Span> = "StopOnClientAfter",
        replace: Option<bool> = "Replace" -> bool = true,
        reconcile: Option<String> = "Reconcile" -> Reconcile = Reconcile::BestScore,
    }
}

impl ReschedulePolicy {
    pub fn is_enabled(&self) -> bool {
        self.unlimited() || self.attempts() > 0
    }
}

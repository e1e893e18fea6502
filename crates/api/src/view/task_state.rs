//! What has happened to a task.

use std::collections::BTreeMap;

use muster_model::task_state as model;
use muster_model::time::{Span, Timestamp};

use super::shape::{Date, shapes};

shapes! {
    pub struct TaskState {
        state: String,
        failed: bool,
        restarts: u64,
        last_restart: Date,
        started_at: Date,
        finished_at: Date,
        paused: String,
        events: Vec<TaskEvent>,
    }

    /// The fields after `details` repeat it, for clients older than that map.
    pub struct TaskEvent {
        kind as "Type": String,
        time: Timestamp,
        display_message: String,
        fails_task: bool,
        details: BTreeMap<String, String>,
        message: String,
        exit_code: i64,
        signal: i64,
        restart_reason: String,
        start_delay: i64,
        setup_error: String,
        driver_error: String,
        driver_message: String,
        download_error: String,
        validation_error: String,
        vault_error: String,
        kill_error: String,
        kill_reason: String,
        kill_timeout: Span,
        disk_limit: i64,
        failed_sibling: String,
        task_signal: String,
        task_signal_reason: String,
        generic_source: String,
    }
}

impl From<&model::TaskState> for TaskState {
    fn from(task: &model::TaskState) -> Self {
        Self {
            state: task.phase.to_string(),
            failed: task.failed,
            restarts: task.restarts,
            last_restart: Date(task.last_restart),
            started_at: Date(task.started),
            finished_at: Date(task.finished),
            paused: String::new(),
            events: task.events.iter().map(TaskEvent::from).collect(),
        }
    }
}

impl From<&model::TaskEvent> for TaskEvent {
    fn from(event: &model::TaskEvent) -> Self {
        let mut view = Self {
            kind: event.kind.clone(),
            time: event.time,
            display_message: event.message.clone(),
            fails_task: event.fails_task,
            details: event.details.clone(),
            ..Self::default()
        };
        for (key, value) in &event.details {
            view.repeat_detail(key, value);
        }
        view
    }
}

impl TaskEvent {
    fn repeat_detail(&mut self, key: &str, value: &str) {
        let number = || value.parse().unwrap_or(0);
        match key {
            "exit_code" => self.exit_code = number(),
            "signal" => self.signal = number(),
            "start_delay" => self.start_delay = number(),
            "message" | "exit_message" => self.message = value.into(),
            "restart_reason" => self.restart_reason = value.into(),
            "setup_error" => self.setup_error = value.into(),
            "driver_error" => self.driver_error = value.into(),
            "driver_message" => self.driver_message = value.into(),
            "download_error" => self.download_error = value.into(),
            "validation_error" => self.validation_error = value.into(),
            "kill_error" => self.kill_error = value.into(),
            "kill_reason" => self.kill_reason = value.into(),
            "failed_sibling" => self.failed_sibling = value.into(),
            "task_signal" => self.task_signal = value.into(),
            "task_signal_reason" => self.task_signal_reason = value.into(),
            _ => {}
        }
    }
}

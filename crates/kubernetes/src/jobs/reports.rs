//! What a pod says of its allocation, as the report that a node would send.

use muster_backend::store::Interruption;
use muster_model::SmallMap;
use muster_model::allocation::{ClientStatus, Report};
use muster_model::history::Outcome;
use muster_model::id::AllocId;
use muster_model::task_state::{TaskEvent, TaskPhase, TaskState};
use muster_model::time::{Span, Timestamp};

use super::pod::JobPod;
use crate::objects::ContainerState;

/// The kind of the events that repeat what Kubernetes says.
const DISPATCH: &str = "Dispatch";
/// A container's reason if its command could not be run.
const START_ERROR: &str = "StartError";
/// The kubelet's reason for a container that it never started, or has lost.
const UNKNOWN: &str = "ContainerStatusUnknown";

/// How an allocation's pod has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Succeeded,
    /// By muster, which is no failure of its tasks.
    Stopped,
    Failed(String),
    Interrupted(Interruption, String),
}

impl Fate {
    /// `None` while anything of it may run.
    pub(super) fn of(pod: &JobPod) -> Option<Self> {
        let (outcome, words) = pod.end.as_ref()?;
        Some(match (pod.verdict.as_deref(), outcome) {
            (Some(""), _) | (None, Outcome::Succeeded) => Self::Succeeded,
            (Some(why), _) => Self::Failed(why.into()),
            (None, Outcome::TimedOut | Outcome::Cancelled) if pod.is_stopped => Self::Stopped,
            (None, Outcome::Preempted) => Self::Interrupted(
                Interruption::Preempted,
                format!("its pod was evicted: {words}"),
            ),
            (None, Outcome::Lost) => {
                Self::Interrupted(Interruption::Lost, format!("its pod was lost: {words}"))
            }
            (None, Outcome::Cancelled) => {
                Self::Interrupted(Interruption::Cancelled, "its pod was deleted".into())
            }
            (None, _) => Self::Failed(words.clone()),
        })
    }

    fn status(&self) -> ClientStatus {
        match self {
            Self::Failed(_)
            | Self::Interrupted(Interruption::Lost | Interruption::Cancelled, _) => {
                ClientStatus::Failed
            }
            _ => ClientStatus::Complete,
        }
    }
}

/// What there is to tell one allocation.
pub(super) enum News<'a> {
    /// With why it has not started, if it has not.
    Ongoing(Option<&'a str>),
    /// Its pod has failed, and another follows after this delay.
    Restart(Span),
    Ended(&'a Fate),
}

fn event(kind: &str, time: Timestamp, message: String, details: &[(&str, &str)]) -> TaskEvent {
    TaskEvent {
        kind: kind.into(),
        time,
        message,
        fails_task: false,
        details: details
            .iter()
            .map(|(key, value)| ((*key).into(), (*value).into()))
            .collect(),
    }
}

fn remark(line: &str, now: Timestamp) -> TaskEvent {
    let mut letters = line.chars();
    let capital = letters.next().into_iter().flat_map(char::to_uppercase);
    event(DISPATCH, now, capital.chain(letters).collect(), &[])
}

/// The exit code of a container that ran and has ended.
pub(super) fn exit_code(state: &ContainerState) -> Option<i32> {
    (state.terminated.as_ref())
        .filter(|end| end.reason != UNKNOWN)
        .map(|end| end.exit_code)
}

/// What a task's name stands for in its group.
pub(super) struct Role<'a> {
    pub(super) name: &'a str,
    /// Kubernetes restarts it, and ends it when the others have ended.
    pub(super) is_sidecar: bool,
}

/// `tasks` and `status` are what was last reported. Times are the leader's, from when it heard, and none is before `placed`.
pub(super) fn report<'a>(
    (id, status, tasks): (AllocId, ClientStatus, &SmallMap<String, TaskState>),
    roles: impl Iterator<Item = Role<'a>>,
    (pod, news): (Option<&JobPod>, &News<'_>),
    (placed, now): (Timestamp, Timestamp),
) -> Report {
    let mut states = Vec::new();
    for role in roles {
        let mut state = tasks.get(role.name).cloned().unwrap_or_default();
        let container = pod.and_then(|pod| Some((pod, pod.container(role.name)?)));
        if let Some((pod, container)) = container {
            follow(&mut state, (pod, container), &role, (placed, now));
        }
        states.push((role, state));
    }
    let has_failed = |role: &Role<'_>| {
        let code = pod.and_then(|pod| exit_code(pod.container(role.name)?));
        !role.is_sidecar && code.is_some_and(|code| code != 0)
    };
    // One task's failure is not also that of those that were stopped for it.
    let failed = states.iter().filter(|(role, _)| has_failed(role));
    let culprit = failed
        .min_by_key(|(_, state)| state.finished)
        .map(|(role, _)| role.name);
    for (role, state) in &mut states {
        match news {
            News::Ongoing(why) => {
                let line = why
                    .filter(|_| state.phase == TaskPhase::Pending)
                    .map(|why| remark(why, now));
                if let Some(line) = line.filter(|line| {
                    state
                        .events
                        .last()
                        .is_none_or(|last| last.message != line.message)
                }) {
                    state.record(line);
                }
            }
            News::Restart(delay) => restart(state, *delay, now),
            News::Ended(fate) => close(
                state,
                fate,
                culprit.is_none_or(|name| name == role.name),
                now,
            ),
        }
    }
    let has_started = states.iter().any(|(_, state)| state.started.is_some());
    Report {
        id,
        status: match news {
            News::Ended(fate) => fate.status(),
            _ if has_started => ClientStatus::Running,
            _ => status,
        },
        prepared: has_started,
        tasks: states
            .into_iter()
            .map(|(role, state)| (role.name.to_owned(), state))
            .collect(),
        health: None,
        services: Vec::new(),
        hand_over: None,
    }
}

fn follow(
    state: &mut TaskState,
    (pod, container): (&JobPod, &ContainerState),
    role: &Role<'_>,
    (placed, now): (Timestamp, Timestamp),
) {
    let end = container
        .terminated
        .as_ref()
        .filter(|end| end.reason != UNKNOWN);
    if let Some(end) = end.filter(|end| end.reason == START_ERROR && state.phase != TaskPhase::Dead)
    {
        (state.phase, state.finished) = (TaskPhase::Dead, Some(now));
        return state.record(event(
            "Driver Failure",
            now,
            end.message.clone(),
            &[("driver_error", &end.message)],
        ));
    }
    // The pod's own times have whole seconds and are by its node's clock, so only the time between them is used, unless
    // nobody was watching when it started.
    let ran_for =
        end.and_then(|end| Some(end.finished_at?.duration_since(end.started_at?).as_secs()));
    if state.phase == TaskPhase::Pending && (container.running.is_some() || end.is_some()) {
        let latest = now + Span::seconds(-ran_for.unwrap_or(0).clamp(0, i32::MAX.into()));
        let own = (container.running.as_ref())
            .and_then(|start| start.started_at)
            .or(end.and_then(|end| end.started_at));
        let own = own.filter(|_| pod.was_listed).map(crate::clock::instant);
        let started = own.map_or(latest, |time| time.max(placed).min(latest));
        (state.phase, state.started) = (TaskPhase::Running, Some(started));
        let node = pod.node.as_deref().unwrap_or_default();
        state.record(event(
            "Started",
            started,
            format!("Task started on {node}, in pod {}", pod.name),
            &[],
        ));
    }
    if let Some(end) =
        end.filter(|_| state.phase == TaskPhase::Running && (!role.is_sidecar || pod.end.is_some()))
    {
        let (code, is_oom) = (end.exit_code.to_string(), end.reason == "OOMKilled");
        let message = format!(
            "Exit Code: {code}{}",
            if is_oom {
                ", Exit Message: \"OOM Killed\""
            } else {
                ""
            }
        );
        let details = [
            ("exit_code", code.as_str()),
            ("signal", "0"),
            ("oom_killed", if is_oom { "true" } else { "false" }),
        ];
        let finished = (state.started.zip(ran_for)).map_or(now, |(start, seconds)| {
            start + Span::seconds(seconds.clamp(0, i32::MAX.into()) + 1)
        });
        (state.phase, state.finished) = (TaskPhase::Dead, Some(finished.min(now)));
        state.record(event("Terminated", finished.min(now), message, &details));
    }
}

fn restart(state: &mut TaskState, delay: Span, now: Timestamp) {
    (state.phase, state.finished) = (TaskPhase::Pending, None);
    (state.restarts, state.last_restart) = (state.restarts + 1, Some(now));
    let details = [
        ("restart_reason", "Restart within policy"),
        ("start_delay", &delay.0.to_string()),
    ];
    state.record(event(
        "Restarting",
        now,
        format!("Task restarting in {delay}"),
        &details,
    ));
}

fn close(state: &mut TaskState, fate: &Fate, is_blamed: bool, now: Timestamp) {
    let killed = event("Killed", now, "Task successfully killed".into(), &[]);
    match fate {
        Fate::Succeeded if state.has_succeeded() => {}
        Fate::Failed(_) if !is_blamed && state.has_succeeded() => {}
        Fate::Failed(why) if is_blamed => {
            let mut last = remark(&format!("its pod has failed: {why}"), now);
            last.fails_task = true;
            last.details.insert("fails_task".into(), "true".into());
            state.record(last);
        }
        Fate::Interrupted(_, why) => state.record(remark(why, now)),
        _ => state.record(killed),
    }
    state.phase = TaskPhase::Dead;
    state.finished.get_or_insert(now);
}

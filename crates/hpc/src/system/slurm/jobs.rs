//! What `squeue` and `sacct` say about jobs.

use muster_model::inventory::Size;
use muster_model::time::{Span, Timestamp};

use super::{format_of, hosts, records};
use crate::shell::{CommandError, quote};
use crate::system::{End, Row, Stage};

/// What `job.bash` exits with when another run has the claim.
const CLAIM_TAKEN: i32 = 75;

const FIELDS: [&str; 14] = [
    "JobID",
    "State",
    "Reason",
    "exit_code",
    "PreemptTime",
    "RestartCnt",
    "Partition",
    "NodeList",
    "UserName",
    "tres-alloc",
    "SubmitTime",
    "Nice",
    "WorkDir",
    "Name",
];

/// Never by partition or id: an administrator may move a job, and one unknown id is an error.
pub(super) fn squeue(divider: &str) -> String {
    let format = format_of(&FIELDS, divider);
    format!("SLURM_TIME_FORMAT=%s squeue -h -a -t all -O {format}")
}

pub(super) fn read_queue(text: &str, divider: &str) -> Result<Vec<Row>, CommandError> {
    let records = records::<{ FIELDS.len() }>(text, divider)?;
    Ok(records.into_iter().map(row).collect())
}

fn row(fields: [&str; FIELDS.len()]) -> Row {
    let [id, state, reason, status, preempt_time, restarts, rest @ ..] = fields;
    let [
        partition,
        machines,
        user,
        tres,
        submitted,
        nice,
        directory,
        name,
    ] = rest;
    // It is a wait status: 1792 is exit 7, and 9 is signal 9.
    let status: i32 = status.parse().unwrap_or(0);
    let stage = stage(state, reason, (status >> 8) & 0xff, status & 0x7f);
    // A job that exits within its grace time ends as any other.
    let preempted = !preempt_time.is_empty();
    let requeued = restarts.parse::<u32>().is_ok_and(|count| count > 0);
    Row {
        // A site's wrapper may print a banner first.
        id: id.lines().last().unwrap_or_default().into(),
        name: name.into(),
        user: user.into(),
        directory: directory.into(),
        partition: partition.into(),
        stage: match stage {
            Stage::Ended(_) if preempted => Stage::Ended(End::Preempted),
            // If an earlier run took the claim, the next is cancelled or finds it taken. Any other
            // end is that of a job which was requeued before its script ran.
            Stage::Ended(End::Cancelled | End::Exited(CLAIM_TAKEN)) if requeued => {
                Stage::Ended(End::Preempted)
            }
            stage => stage,
        },
        state: state.into(),
        reason: reason.into(),
        machines: hosts::expand(machines),
        size: size(tres),
        submitted: Timestamp(0) + Span::seconds(submitted.parse().unwrap_or(0)),
        nice: nice.parse().unwrap_or(0),
        preempted,
        requeued,
    }
}

fn stage(state: &str, reason: &str, code: i32, signal: i32) -> Stage {
    let killed = |why: &str| End::Killed(why.into());
    Stage::Ended(match state {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD"
        | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => return Stage::Queued,
        "RUNNING" if reason == "Prolog" => return Stage::Prolog,
        "RUNNING" | "RESIZING" | "SIGNALING" => return Stage::Running,
        "SUSPENDED" | "STOPPED" => return Stage::Suspended,
        "COMPLETING" | "STAGE_OUT" => return Stage::Stopping,
        "PREEMPTED" => End::Preempted,
        "CANCELLED" => End::Cancelled,
        "COMPLETED" => End::Succeeded,
        "FAILED" if reason == "BadConstraints" => killed("no node can run it (BadConstraints)"),
        "FAILED" if signal == 53 => killed("it could not be launched; is job_dir on every node?"),
        "FAILED" if signal > 0 => End::Exited(128 + signal),
        "FAILED" => End::Exited(code.max(1)),
        "TIMEOUT" => End::TimedOut,
        "OUT_OF_MEMORY" => killed("it ran out of memory (OUT_OF_MEMORY)"),
        "DEADLINE" => killed("it missed its deadline (DEADLINE)"),
        "NODE_FAIL" | "BOOT_FAIL" => End::Lost(format!("its node failed ({state})")),
        _ => return Stage::Unrecognised,
    })
}

/// Such as `cpu=4,mem=1G,node=2,gres/gpu=4,gres/gpu:a100=4`.
fn size(tres: &str) -> Size {
    let amounts = |wanted: fn(&str) -> bool| -> u64 {
        let pairs = tres.split(',').filter_map(|pair| pair.split_once('='));
        let counts = pairs.filter(|(name, _)| wanted(name));
        let counts = counts.filter_map(|(_, count)| count.parse::<u32>().ok());
        counts.map(u64::from).sum()
    };
    let typed = amounts(|name| name.starts_with("gres/gpu:"));
    Size {
        cpus: amounts(|name| name == "cpu"),
        memory_mb: 0,
        gpus: amounts(|name| name == "gres/gpu").max(typed),
    }
}

pub(super) fn sacct(ids: &str) -> String {
    let fields = "JobIDRaw,State,ExitCode,User,JobName";
    format!("sacct -n -P -X -o {fields} -j {}", quote(ids))
}

/// Only of a job that has ended: the accounts may lag, or go on showing a lost job as running.
pub(super) fn read_account(line: &str) -> Option<Row> {
    let fields: Vec<_> = line.splitn(5, '|').collect();
    let [id, state, status, user, name] = fields[..] else {
        return None;
    };
    // As in `CANCELLED by 1000`.
    let state = state.split([' ', '+']).next()?;
    let (code, signal) = status.split_once(':')?;
    let (code, signal) = (code.parse::<u8>().ok()?, signal.parse::<u8>().ok()?);
    let row = Row {
        id: id.into(),
        name: name.into(),
        user: user.into(),
        stage: stage(state, "", code.into(), signal.into()),
        state: state.into(),
        ..Row::default()
    };
    row.has_ended().then_some(row)
}

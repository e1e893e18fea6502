//! The `hpc` and `overflow` blocks, and the `meta` keys that stand for them.

use super::{MAX_NAME_BYTES, Place};
use crate::job::batch_system::{MAX_SLOTS_KEY, OVERFLOW_AFTER_KEY, WEIGHT_KEY};
use crate::job::{Job, JobType};
use crate::pool::ALL_POOLS;
use crate::time::Span;

const MAX_OPTIONS: usize = 100;
const MAX_OPTION_BYTES: usize = 4096;
const MAX_SLOTS: i64 = 1_000_000;
const MAX_WEIGHT: i64 = 1000;

pub(super) fn check_hpc(at: &Place<'_>, job: &Job) {
    let (block, options) = (&at.block("hpc"), job.hpc_options());
    require!(
        block,
        options.len() <= MAX_OPTIONS,
        "there may be at most {MAX_OPTIONS} options"
    );
    let texts = (options.into_iter().take(MAX_OPTIONS))
        .map(|option| ("an option", option, MAX_OPTION_BYTES))
        .chain(job.hpc_project().map(|it| ("project", it, MAX_NAME_BYTES)))
        .chain((job.hpc_gpu_type()).map(|it| ("gpu_type", it, MAX_NAME_BYTES)));
    for (what, text, most) in texts {
        if text.len() > most {
            block.error(format!("{what} may have at most {most} bytes"));
        } else if text.contains(char::is_control) {
            block.error(format!("{what} has a control character: {text:?}"));
        }
    }
    let (max_slots, weight) =
        (job.hpc.as_ref()).map_or((None, None), |it| (it.max_slots, it.weight));
    for (name, given, key, most) in [
        ("max_slots", max_slots, MAX_SLOTS_KEY, MAX_SLOTS),
        ("weight", weight, WEIGHT_KEY, MAX_WEIGHT),
    ] {
        if let Some(count) = given {
            block.range(name, count, 1, most);
        }
        let is_valid = |text: &str| text.parse().is_ok_and(|it| (1..=most).contains(&it));
        require!(
            at,
            job.said(key).is_none_or(is_valid),
            "meta.{key} must be a whole number from 1 to {most}"
        );
    }
}

pub(super) fn check_overflow(at: &Place<'_>, job: &Job) {
    let after = job.said(OVERFLOW_AFTER_KEY);
    if let Some(Err(problem)) = after.map(str::parse::<Span>) {
        at.error(format!("meta.{OVERFLOW_AFTER_KEY}: {problem}"));
    }
    let at = &at.block("overflow");
    let Some(pool) = job.overflow_pool() else {
        let is_absent = job.overflow.is_none() && after.is_none();
        return require!(at, is_absent, "Missing pool");
    };
    require!(
        at,
        job.job_type() == JobType::Batch,
        "only batch jobs can overflow"
    );
    require!(
        at,
        pool != job.pool(),
        "pool must be another than the job's node_pool"
    );
    require!(at, pool != ALL_POOLS, "pool cannot be {ALL_POOLS:?}");
    require!(
        at,
        job.overflow_after() >= Span::ZERO,
        "after cannot be negative"
    );
}

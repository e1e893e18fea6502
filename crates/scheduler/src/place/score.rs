//! The formulas of the terms that make up a node's score.

use muster_model::scheduler_config::Algorithm;

use super::fit::Fit;

pub(crate) const RESCHEDULE_PENALTY: f32 = -1.0;

/// From 0 to 1.
#[inline]
pub(crate) fn fit(algorithm: Algorithm, fit: Fit) -> f32 {
    let emptiness = (ten_to(fit.free_cpu) + ten_to(fit.free_memory) - 2.0) / 18.0;
    match algorithm {
        Algorithm::Binpack => 1.0 - emptiness,
        Algorithm::Spread => emptiness,
    }
    .clamp(0.0, 1.0)
}

/// For a node that already runs `present` of a group that wants `count`.
pub(crate) fn anti_affinity(present: u32, count: u32) -> f32 {
    -(present as f32 + 1.0) / count.max(1) as f32
}

/// Nomad's measure of how little it hurts to evict runs of these priorities.
pub(crate) fn preemption(highest: i32, sum: i32) -> f32 {
    let net = highest as f32 + sum as f32 / highest.max(1) as f32;
    1.0 / (1.0 + (0.0048 * (net - 2048.0)).exp())
}

/// 10^x for x from 0 to 1, to five digits. It runs twice for each node of each search, where a call
/// to `powf` would be most of the cost.
#[inline]
fn ten_to(x: f32) -> f32 {
    // The Taylor series of the fourth root, which converges much faster.
    let y = x * (std::f32::consts::LN_10 / 4.0);
    let root = 1.0
        + y * (1.0
            + y * (1.0 / 2.0
                + y * (1.0 / 6.0
                    + y * (1.0 / 24.0 + y * (1.0 / 120.0 + y * (1.0 / 720.0 + y / 5040.0))))));
    let square = root * root;
    square * square
}

//! How much of the CPU that this node's tasks were given they leave idle. The leader asks while
//! there is revocable work.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use futures::future::join_all;
use muster_model::allocation::Allocation;

use super::{NodeState, RouteState, Target};
use crate::runner::Request;

const WINDOW: Duration = Duration::from_secs(1);

/// In MHz.
pub(super) async fn measure(State(RouteState { node, allocations }): NodeState) -> Json<f64> {
    let owners = allocations
        .live()
        .into_iter()
        .filter(|allocation| !allocation.job().revocable);
    let each = owners.map(|allocation| {
        idle(
            Target {
                node: node.clone(),
                allocations: allocations.clone(),
                id: allocation.id(),
            },
            allocation,
        )
    });
    Json(join_all(each).await.into_iter().sum())
}

/// Only tasks that run count, for one that is about to start has yet to show what it uses.
async fn idle(target: Target, allocation: Allocation) -> f64 {
    let processes = target.ask(Request::Processes).await.unwrap_or_default();
    let tasks = processes
        .keys()
        .filter_map(|name| allocation.group().task(name));
    let given: i64 = tasks.map(|task| task.resources().cpu()).sum();
    let used = async || {
        let usages = join_all(processes.values().map(|process| process.usage())).await;
        usages
            .iter()
            .map(|usage| usage.user + usage.system)
            .sum::<Duration>()
    };
    let (before, began) = (used().await, Instant::now());
    tokio::time::sleep(WINDOW).await;
    let cores = used()
        .await
        .saturating_sub(before)
        .div_duration_f64(began.elapsed());
    let mhz_per_core = target.node.fingerprint.borrow().mhz_per_core();
    (given as f64 - cores * mhz_per_core as f64).max(0.0)
}

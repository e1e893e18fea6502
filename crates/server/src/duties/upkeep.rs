//! Moves rollouts and drains along, by committing what the scheduler says is due.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use muster_scheduler::upkeep;
use muster_state::{Change, Delta};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Tools;
use crate::store::now;

/// A look takes in every node and deployment, so a busy cluster gets no more than one in this time.
const MIN_PAUSE: Duration = Duration::from_millis(50);
/// Deadlines follow the wall clock, which may be set while a timer runs.
const MAX_SLEEP: Duration = Duration::from_secs(5);

fn matters(change: &Change) -> bool {
    matches!(
        change,
        Change::Deployment(_) | Change::Node(_) | Change::Allocation(Delta::Updated { .. })
    )
}

pub(super) async fn run(Tools { store, .. }: Tools) {
    let changed = Arc::new(Notify::new());
    let listener = Arc::downgrade(&changed);
    store.follow(move |batch| {
        let changed = listener.upgrade();
        changed
            .inspect(|changed| {
                if batch.changes().any(matters) {
                    changed.notify_one()
                }
            })
            .is_some()
    });
    loop {
        let due = upkeep::due(&store.state(), now());
        // A refusal means that the state has moved on, and the next look sees where to.
        join_all(due.commands.into_iter().map(|command| store.write(command))).await;
        sleep(MIN_PAUSE).await;
        let limit = due.next.map_or(MAX_SLEEP, |next| {
            (next - now()).to_duration().min(MAX_SLEEP)
        });
        let _ = timeout(limit, changed.notified()).await;
    }
}

//! Stores what each binder's pool uses, so that a new leader can charge it before the pool is listed.

use std::sync::Arc;
use std::time::Duration;

use muster_state::Command;

use super::Tools;

/// A new leader charges usage that is at most about this old.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

/// Makes the configured pools, forgets those that no longer are, and stores their usage as it changes.
pub(super) async fn run(tools: Tools) {
    let Tools {
        store,
        config,
        inquiries,
        ..
    } = tools;
    let binders = config.backends.binders.iter();
    let pools: Vec<_> = binders.map(|binder| binder.name().to_owned()).collect();
    let record = async |pool: &str, checkpoint| {
        let pool = pool.to_owned();
        let written = store.write(Command::RecordCheckpoint { pool, checkpoint });
        written.await.map(drop)
    };
    let state = store.state();
    for (gone, _) in state
        .checkpoints()
        .filter(|(stored, _)| !pools.iter().any(|pool| pool == stored))
    {
        record(gone, None).await.ok();
        let gone = gone.to_owned();
        inquiries.planner_sender()(Box::new(move |planner| planner.drop_checkpoint(&gone)));
    }
    drop(state);
    let mut has_warned = false;
    while !pools.is_empty() {
        for pool in &pools {
            let (name, stored) = (pool.clone(), store.state().checkpoint(pool).cloned());
            let present = inquiries.ask(move |planner| planner.checkpoint(&name));
            let present = present.await.ok().flatten().map(Arc::new);
            let present = present.or_else(|| stored.clone()).unwrap_or_default();
            if stored.is_none_or(|stored| stored != present)
                && let Err(error) = record(pool, Some(present)).await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(pool, %error, "cannot store the pool's usage");
            }
        }
        tokio::time::sleep(CHECKPOINT_INTERVAL).await;
    }
}

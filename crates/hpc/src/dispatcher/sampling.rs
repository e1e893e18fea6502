//! Keeping the inventory fresh.

use std::sync::Arc;

use muster_backend::CommitError;
use tokio::sync::Notify;

use super::link::Link;
use crate::store::Store;
use crate::{now, pools};

/// Ends when this server no longer leads. A sample that fails leaves the last good one in place.
pub(super) async fn keep_sampling(link: &Link, store: &Store, sampled: &Notify) {
    let (cluster, config) = (&link.cluster, link.config());
    loop {
        let sample = link.ask("sample", cluster.shell.own_user(), link.system().sample());
        let mut pause = config.poll_interval.min(config.inventory_interval);
        if let Some(sample) = cluster.note("sampling", sample.await) {
            let (mut inventory, mut faults) = pools::inventory(config, sample, now());
            let inventory = {
                let mut known = cluster.known();
                let others = known.inventory.as_ref().map(|it| it.other_jobs.clone());
                inventory.other_jobs = others.unwrap_or_default();
                known.inventory.insert(Arc::new(inventory)).clone()
            };
            match store.announce(&inventory).await {
                Ok(()) => pause = config.inventory_interval,
                Err(CommitError::Refused(why)) => faults.push(why.to_string()),
                Err(CommitError::NotLeader) => return,
            }
            let faults = Some(faults.join("; ")).filter(|it| !it.is_empty());
            cluster.note("making pools", faults.map_or(Ok(()), Err));
            sampled.notify_one();
        }
        tokio::time::sleep(pause).await;
    }
}

//! Asks nodes how much of their allocated CPU is idle, for as long as there is revocable work.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::Request;
use futures::{StreamExt, stream};
use muster_api::link::Tunnel;
use muster_state::{Change, Command, JobRecord, JobStatus};
use tokio::time::{sleep, timeout};

use super::Tools;

const CONCURRENCY: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(10);
/// Measurements are rounded down to this many MHz, so that noise is not written to the log.
const GRAIN: i64 = 50;
const MAX_ANSWER_BYTES: usize = 64;

fn needs_slack(record: &JobRecord) -> bool {
    record.job().revocable && record.status != JobStatus::Dead && !record.is_parent()
}

pub(super) async fn run(Tools { store, tunnels, .. }: Tools) {
    let concerns = |change: &Change| match change {
        Change::Job(delta) => {
            delta.before().is_some_and(|it| needs_slack(it))
                != delta.after().is_some_and(|it| needs_slack(it))
        }
        _ => false,
    };
    let (state, mut batches) = store.feed(move |batch| batch.changes().any(concerns));
    let records = state.unfinished_jobs().filter(|it| needs_slack(it));
    let mut jobs: BTreeSet<_> = records.map(|it| it.key.clone()).collect();
    drop(state);
    loop {
        let ids: Vec<_> = store.state().nodes(..).map(|node| node.id()).collect();
        let measurements = stream::iter(ids).map(|id| {
            let tunnel = tunnels.to(id).filter(|_| !jobs.is_empty());
            async move { (id, timeout(PATIENCE, ask(tunnel)).await.ok().flatten()) }
        });
        let measured: Vec<_> = measurements.buffer_unordered(CONCURRENCY).collect().await;
        let state = store.state();
        // A node that does not answer keeps its last figure, unless nobody needs that any more.
        let amounts = measured
            .into_iter()
            .filter_map(|(id, mhz)| Some((id, mhz.or(jobs.is_empty().then_some(0))?)));
        let news: Vec<_> = amounts
            .filter(|(id, mhz)| *mhz != state.slack(*id))
            .collect();
        let interval = state.queues().settings.slack_interval.to_duration();
        drop(state);
        if !news.is_empty() {
            store.write(Command::RecordSlack(news)).await.ok();
        }
        let mut next = match jobs.is_empty() {
            true => batches.recv().await,
            false => {
                sleep(interval).await;
                batches.try_recv().ok()
            }
        };
        if jobs.is_empty() && next.is_none() {
            return;
        }
        while let Some(batch) = next {
            for change in batch.changes().filter(|it| concerns(it)) {
                let Change::Job(delta) = change else { continue };
                let key = delta.latest().key.clone();
                if !jobs.remove(&key) {
                    jobs.insert(key);
                }
            }
            next = batches.try_recv().ok();
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "clamped first")]
async fn ask(tunnel: Option<Tunnel>) -> Option<i64> {
    let request = Request::get("/v1/client/slack").body(Body::empty()).ok()?;
    let answer = tunnel?.forward(request).await.ok()?.into_body();
    let mhz: f64 = serde_json::from_slice(&to_bytes(answer, MAX_ANSWER_BYTES).await.ok()?).ok()?;
    Some(mhz.clamp(0.0, u32::MAX.into()) as i64 / GRAIN * GRAIN)
}

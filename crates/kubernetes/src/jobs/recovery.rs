//! Taking pods back into a state that has lost their allocations, as by a restore from a backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_backend::CommitError;
use muster_backend::store::DispatchStore;
use muster_model::SmallMap;
use muster_model::allocation::{Allocation, ClientStatus, StopReason};
use muster_model::dispatch::Dispatch;
use muster_model::recovery::{Holding, Receipt};
use muster_model::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::pod::JobPod;
use super::reports::{self, Fate, News, Role};
use crate::job_pods::{RESTARTS_NOTE, UIDS_NOTE};

/// What a pod carries. It names its job, but holds nothing of it: whoever may read the pod may read this.
#[derive(Serialize, Deserialize)]
struct Signed {
    record: Dispatch,
    receipt: Receipt,
    /// Each with whether it is a sidecar.
    tasks: Vec<(String, bool)>,
}

pub(super) fn receipt(
    store: &DispatchStore,
    record: &Dispatch,
    member: &Allocation,
) -> Option<String> {
    let tasks = member.group().tasks.iter();
    store.sign(&Signed {
        record: record.clone(),
        receipt: Receipt::new(member, None, None),
        tasks: tasks
            .map(|task| (task.name.clone(), task.is_sidecar()))
            .collect(),
    })
}

/// Dispatches that the state has no record of.
#[derive(Default)]
pub(super) struct Found {
    records: Vec<Arc<Dispatch>>,
    receipts: Vec<Receipt>,
}

impl Found {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// `pods` are those of one dispatch. One without a valid receipt is left alone.
    pub(super) fn add<'a>(
        &mut self,
        store: &DispatchStore,
        pods: impl Iterator<Item = &'a JobPod> + Clone,
        now: Timestamp,
    ) {
        let latest = pods.clone().map(|pod| pod.restarts).max().unwrap_or(0);
        let (mut found, mut uids) = (None, BTreeMap::new());
        for pod in pods.filter(|pod| pod.restarts == latest) {
            let signed = pod
                .receipt
                .as_ref()
                .and_then(|line| store.read_signed::<Signed>(line));
            let Some(Signed {
                record,
                mut receipt,
                tasks,
            }) = signed.filter(|signed| signed.receipt.id() == pod.allocation)
            else {
                continue;
            };
            let fate = Fate::of(pod);
            let news = fate.as_ref().map_or(News::Ongoing(None), News::Ended);
            let roles = tasks.iter().map(|(name, is_sidecar)| Role {
                name,
                is_sidecar: *is_sidecar,
            });
            let last = (pod.allocation, ClientStatus::Pending, &SmallMap::new());
            let mut report =
                reports::report(last, roles, (Some(pod), &news), (Timestamp::default(), now));
            report.tasks = (report.tasks.iter())
                .map(|(name, task)| {
                    (
                        name.clone(),
                        muster_model::task_state::TaskState {
                            restarts: latest,
                            ..task.clone()
                        },
                    )
                })
                .collect();
            receipt.report = Some(report);
            // Like work that was evicted, it waits again.
            receipt.stop = matches!(fate, Some(Fate::Stopped | Fate::Interrupted(..)))
                .then_some(StopReason::Displaced);
            self.receipts.push(receipt);
            uids.insert(pod.allocation, pod.uid.as_str());
            found = Some(record);
        }
        if let Some(mut record) = found {
            let by_rank: Vec<_> = record
                .allocations
                .iter()
                .map(|id| uids.get(id).copied().unwrap_or("none"))
                .collect();
            record.notes = [
                (UIDS_NOTE.into(), by_rank.join(" ")),
                (RESTARTS_NOTE.into(), latest.to_string()),
            ]
            .into();
            self.records.push(Arc::new(record));
        }
    }

    pub(super) async fn hand_in(self, store: &DispatchStore) -> Result<(), CommitError> {
        let node = store.partitions(&store.state()).next();
        let by_node = node.map(|node| (node, Holding::of_results(self.receipts)));
        store
            .hand_in(by_node.into_iter().collect(), self.records)
            .await
    }
}

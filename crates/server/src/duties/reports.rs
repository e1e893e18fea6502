//! Gathers the reports of many nodes into shared entries of the log.

use muster_model::allocation::Report;
use muster_model::id::NodeId;
use muster_state::Command;
use tokio::sync::{mpsc, oneshot};

use crate::store::Store;

/// An entry is closed once it has this many reports, so that applying it holds nothing up for long.
const REPORTS_PER_ENTRY: usize = 2048;

struct Delivery {
    node: NodeId,
    reports: Vec<Report>,
    committed: oneshot::Sender<()>,
}

/// Its length is bounded by the sessions, each of which has only a few deliveries outstanding.
#[derive(Clone)]
pub(super) struct Mailbox(mpsc::UnboundedSender<Delivery>);

impl Mailbox {
    /// The future writes what is delivered, one entry at a time; the next gathers meanwhile.
    pub(super) fn new(store: Store) -> (Self, impl Future<Output = ()>) {
        let (sender, deliveries) = mpsc::unbounded_channel();
        (Self(sender), commit(store, deliveries))
    }

    /// The receiver fails unless the reports become durable.
    pub(super) fn deliver(&self, node: NodeId, reports: Vec<Report>) -> oneshot::Receiver<()> {
        let (committed, receipt) = oneshot::channel();
        self.0
            .send(Delivery {
                node,
                reports,
                committed,
            })
            .ok();
        receipt
    }
}

async fn commit(store: Store, mut deliveries: mpsc::UnboundedReceiver<Delivery>) {
    while let Some(first) = deliveries.recv().await {
        let (mut by_node, mut waiting, mut count) = (Vec::new(), Vec::new(), 0);
        let mut next = Some(first);
        while let Some(Delivery {
            node,
            reports,
            committed,
        }) = next
        {
            count += reports.len();
            by_node.push((node, reports));
            waiting.push(committed);
            next = (count < REPORTS_PER_ENTRY)
                .then(|| deliveries.try_recv().ok())
                .flatten();
        }
        if store
            .write(Command::ReportAllocations(by_node))
            .await
            .is_ok()
        {
            for committed in waiting {
                committed.send(()).ok();
            }
        }
    }
}

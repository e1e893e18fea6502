//! Draining the node before its agent shuts down, and making it eligible again at the next start.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use muster_api::link::ToServer;
use muster_model::node::DrainSpec;
use muster_model::time::Span;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::files::{self, Durability};
use crate::lock;

/// Exists from a drain that made the node ineligible until the servers have been told of its return.
const FILE: &str = "drained";
const INTERVAL: Duration = Duration::from_millis(200);
/// Without servers nothing can be moved, so a whole cluster that is being shut down is not held up for longer.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// For the tasks that the deadline stops.
const TIME_TO_STOP: Duration = Duration::from_mins(1);

pub(crate) struct Leaving {
    path: PathBuf,
    /// What the connection is to send next.
    question: Mutex<Option<DrainSpec>>,
    pub(crate) asked: Notify,
    is_done: watch::Sender<bool>,
    is_returning: Mutex<bool>,
}

impl Leaving {
    pub(crate) fn new(state_dir: &Path) -> Self {
        let path = state_dir.join(FILE);
        Self {
            is_returning: path.exists().into(),
            path,
            question: Mutex::default(),
            asked: Notify::new(),
            is_done: watch::Sender::new(false),
        }
    }

    pub(crate) fn take_question(&self) -> Option<ToServer> {
        lock(&self.question).take().map(ToServer::Leave)
    }

    pub(crate) fn is_returning(&self) -> bool {
        *lock(&self.is_returning)
    }

    pub(crate) fn has_returned(&self) {
        if std::mem::take(&mut *lock(&self.is_returning)) {
            std::fs::remove_file(&self.path).ok();
        }
    }

    pub(crate) fn hear(&self, was_eligible: bool, is_done: bool) {
        if was_eligible
            && !self.path.exists()
            && let Err(error) = files::save(&self.path, &true, Durability::PowerLoss)
        {
            tracing::warn!("the node will stay ineligible after its next start: {error}");
        }
        self.is_done.send_replace(is_done);
    }

    /// Ends when the node has been drained, or that has been given up.
    pub(crate) async fn drain(&self, spec: DrainSpec) {
        tracing::info!("draining the node before it shuts down");
        let (mut answers, began) = (self.is_done.subscribe(), Instant::now());
        while began.elapsed() < spec.deadline.max(Span::ZERO).to_duration() + TIME_TO_STOP {
            let asking = async {
                loop {
                    *lock(&self.question) = Some(spec);
                    self.asked.notify_one();
                    sleep(INTERVAL).await;
                    if answers.has_changed().unwrap_or(false) {
                        break *answers.borrow_and_update();
                    }
                }
            };
            match timeout(MAX_SILENCE, asking).await {
                Ok(true) => return tracing::info!("the node is drained"),
                Ok(false) => {}
                Err(_) => {
                    return tracing::warn!(
                        "no server answers, so the node's tasks are left running"
                    );
                }
            }
        }
        tracing::warn!("the drain has passed its deadline");
    }
}

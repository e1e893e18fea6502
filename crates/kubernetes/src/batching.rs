//! Taking the API server's answers in batches while there are many.
//!
//! Waking for each one costs more than reading it, because the caches have gone cold meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// With this many in flight the API server has enough to do while the thread naps.
const MANY_REQUESTS: usize = 16;
const NAP: Duration = Duration::from_millis(4);

#[derive(Clone, Default)]
pub(crate) struct Batching(Arc<AtomicBool>);

impl Batching {
    pub(crate) fn note(&self, requests_in_flight: usize) {
        (self.0).store(requests_in_flight >= MANY_REQUESTS, Ordering::Relaxed);
    }

    /// For when the thread has nothing left to do.
    pub(crate) fn let_answers_gather(&self) {
        if self.0.load(Ordering::Relaxed) {
            std::thread::sleep(NAP);
        }
    }
}

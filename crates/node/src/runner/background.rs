//! Slow work that a hook runs beside its runner's loop, and the messages that the work sends back.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

const MAX_QUEUED: usize = 16;

/// Tells a runner that one of its hooks has a message to take.
#[derive(Clone, Default)]
pub(super) struct Wakeup(Arc<Notify>);

impl Wakeup {
    /// Safe to cancel.
    pub(super) async fn wait(&self) {
        self.0.notified().await;
    }

    /// Whether a message was sent since the last call, or the last wait.
    pub(super) fn take(&self) -> bool {
        self.wait().now_or_never().is_some()
    }
}

/// A message, with the key and the serial number of the work that sent it.
type Envelope<K, M> = (K, u64, M);

/// How one piece of work sends its messages.
pub(super) struct Outbox<K, M> {
    key: K,
    serial: u64,
    sender: mpsc::Sender<Envelope<K, M>>,
    wakeup: Wakeup,
}

impl<K: Clone, M> Outbox<K, M> {
    pub(super) async fn send(&self, message: M) {
        // The runner may have ended.
        let _ = self
            .sender
            .send((self.key.clone(), self.serial, message))
            .await;
        self.wakeup.0.notify_one();
    }

    /// For a message that may be dropped if the runner is behind.
    pub(super) fn try_send(&self, message: M) {
        let _ = self
            .sender
            .try_send((self.key.clone(), self.serial, message));
        self.wakeup.0.notify_one();
    }
}

struct Work {
    serial: u64,
    _task: Option<AbortOnDropHandle<()>>,
}

/// At most one piece of work for each key `K`. It sends messages of type `M`.
pub(super) struct Background<K, M> {
    /// Work stays here until it is cancelled, even if it has finished.
    started: BTreeMap<K, Work>,
    last_serial: u64,
    sender: mpsc::Sender<Envelope<K, M>>,
    messages: mpsc::Receiver<Envelope<K, M>>,
    wakeup: Wakeup,
}

impl<K: Clone + Ord, M> Background<K, M> {
    pub(super) fn new(wakeup: &Wakeup) -> Self {
        let (sender, messages) = mpsc::channel(MAX_QUEUED);
        Self {
            started: BTreeMap::new(),
            last_serial: 0,
            sender,
            messages,
            wakeup: wakeup.clone(),
        }
    }

    pub(super) fn contains(&self, key: &K) -> bool {
        self.started.contains_key(key)
    }

    /// Work that turns out to need no waiting is done on return, so it costs no further report.
    pub(super) fn start<F>(&mut self, key: K, work: impl FnOnce(Outbox<K, M>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.last_serial += 1;
        let serial = self.last_serial;
        let outbox = Outbox {
            key: key.clone(),
            serial,
            sender: self.sender.clone(),
            wakeup: self.wakeup.clone(),
        };
        let mut work = work(outbox).boxed();
        let is_pending = (&mut work).now_or_never().is_none();
        let task = is_pending.then(|| AbortOnDropHandle::new(tokio::spawn(work)));
        self.started.insert(
            key,
            Work {
                serial,
                _task: task,
            },
        );
    }

    /// Also drops the messages that the work has sent already.
    pub(super) fn cancel(&mut self, key: &K) {
        self.started.remove(key);
    }

    pub(super) fn cancel_if(&mut self, matches: impl Fn(&K) -> bool) {
        self.started.retain(|key, _| !matches(key));
    }

    pub(super) fn take_message(&mut self) -> Option<(K, M)> {
        loop {
            let (key, serial, message) = self.messages.try_recv().ok()?;
            if self
                .started
                .get(&key)
                .is_some_and(|work| work.serial == serial)
            {
                return Some((key, message));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_current_work_of_a_key_is_heard() {
        let wakeup = Wakeup::default();
        let mut background = Background::new(&wakeup);
        for (key, message) in [("a", "replaced"), ("b", "cancelled"), ("a", "current")] {
            background.start(key, |outbox| async move { outbox.send(message).await });
        }
        background.cancel(&"b");
        assert!(wakeup.take() && !wakeup.take());
        assert_eq!(background.take_message(), Some(("a", "current")));
        assert_eq!(background.take_message(), None);
    }
}

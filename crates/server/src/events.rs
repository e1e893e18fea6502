//! The recent past and the live changes of the state, kept for the event stream.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use muster_model::Index;
use muster_state::{Change, Delta};
use tokio::sync::mpsc;

use crate::locking::Lock;
use crate::publisher::Applied;
use crate::store::Store;

/// A subscriber that falls this many entries behind is cut off.
const MAX_BACKLOG: usize = 4096;

/// The changes of one entry of the log that make events.
pub(crate) struct EventBatch {
    pub(crate) index: Index,
    pub(crate) event_type: &'static str,
    pub(crate) changes: Vec<Change>,
}

impl EventBatch {
    fn of(entry: &Applied) -> Option<Arc<Self>> {
        let changes: Vec<_> = entry
            .changes
            .iter()
            .filter(|it| makes_event(it))
            .cloned()
            .collect();
        let (index, event_type) = (entry.index, entry.event_type);
        (!changes.is_empty()).then(|| {
            Arc::new(Self {
                index,
                event_type,
                changes,
            })
        })
    }
}

fn makes_event(change: &Change) -> bool {
    match change {
        Change::Job(Delta::Updated { old, new }) => old.modify_index != new.modify_index,
        Change::Job(_) | Change::Node(_) | Change::Pool(_) => true,
        Change::Allocation(delta) => delta.after().is_some(),
        Change::Evaluation(delta) => delta.after().is_some(),
        Change::Deployment(delta) => delta.after().is_some(),
        Change::Access
        | Change::Trust
        | Change::Variable(_)
        | Change::Volumes
        | Change::Namespace(_)
        | Change::SchedulerConfig
        | Change::Queues
        | Change::Restrictions
        | Change::Collected(..)
        | Change::Runs(_)
        | Change::Slack(_) => false,
    }
}

#[derive(Default)]
struct Buffer {
    recent: VecDeque<Arc<EventBatch>>,
    subscribers: Vec<mpsc::Sender<Arc<EventBatch>>>,
}

pub(crate) struct Events {
    capacity: usize,
    buffer: Mutex<Buffer>,
}

impl Events {
    /// Keeps the last `capacity` entries that made events.
    pub(crate) fn record(store: &Store, capacity: usize) -> Arc<Self> {
        let events = Arc::new(Self {
            capacity,
            buffer: Mutex::default(),
        });
        if capacity > 0 {
            let events = Arc::downgrade(&events);
            store.follow(move |batch| {
                let Some(events) = events.upgrade() else {
                    return false;
                };
                // Subscribers are cut off rather than left with a gap.
                if batch.is_jump {
                    *events.buffer.locked() = Buffer::default();
                }
                events.add(batch.entries.iter().filter_map(EventBatch::of));
                true
            });
        }
        events
    }

    fn add(&self, batches: impl IntoIterator<Item = Arc<EventBatch>>) {
        let Buffer {
            recent,
            subscribers,
        } = &mut *self.buffer.locked();
        for batch in batches {
            subscribers.retain(|subscriber| subscriber.try_send(batch.clone()).is_ok());
            if recent.len() == self.capacity {
                recent.pop_front();
            }
            recent.push_back(batch);
        }
    }

    /// What is kept from `index` on (nothing for 0), then the rest as it happens. The channel
    /// closes if its reader falls behind. `None` if the stream is turned off.
    pub(crate) fn subscribe(&self, index: Index) -> Option<mpsc::Receiver<Arc<EventBatch>>> {
        if self.capacity == 0 {
            return None;
        }
        let mut buffer = self.buffer.locked();
        let (sender, batches) = mpsc::channel(MAX_BACKLOG + buffer.recent.len());
        for past in buffer
            .recent
            .iter()
            .filter(|past| index > 0 && past.index >= index)
        {
            sender.try_send(past.clone()).ok()?;
        }
        buffer
            .subscribers
            .retain(|subscriber| !subscriber.is_closed());
        buffer.subscribers.push(sender);
        Some(batches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_that_falls_behind_is_cut_off_and_the_others_are_not() {
        let events = Events {
            capacity: 2,
            buffer: Mutex::default(),
        };
        let (mut slow, mut quick) = (events.subscribe(0).unwrap(), events.subscribe(0).unwrap());
        let last = MAX_BACKLOG as Index + 1;
        for index in 1..=last {
            events.add([Arc::new(EventBatch {
                index,
                event_type: "",
                changes: Vec::new(),
            })]);
            assert_eq!(quick.try_recv().unwrap().index, index);
        }
        assert!(slow.is_closed() && !quick.is_closed());
        assert_eq!(
            std::iter::from_fn(|| slow.try_recv().ok()).count(),
            MAX_BACKLOG
        );
        assert_eq!(
            events.subscribe(last).unwrap().try_recv().unwrap().index,
            last
        );
    }
}
